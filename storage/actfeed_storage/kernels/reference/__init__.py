"""The kernels in NumPy. They say what the C means, and run where it could not be compiled."""

"""`NumpyFeed`, which gives NumPy arrays. Nothing here imports torch."""

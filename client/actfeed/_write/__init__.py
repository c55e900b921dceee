"""`actfeed.Writer` and `actfeed.add_column`, which take tensors without importing torch."""

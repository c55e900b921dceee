"""Only the module path that saved pickles name."""

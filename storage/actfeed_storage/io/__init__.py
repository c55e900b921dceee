"""Reading and writing files, wherever they lie."""

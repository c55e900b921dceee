"""Types, sizes and hashes, which every other folder may use."""

"""Reads any Zarr array by byte range: metadata, shard indexes, codecs and chunk grids.

zarr-python parses metadata and runs the codecs that transform values. It does not fetch or
decompress, because it takes about a millisecond for each chunk, on one thread, and lets a
compressor allocate whatever its input claims.
"""

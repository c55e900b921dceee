"""The two ways in which another program's array can fail to be read."""

REWRITE = (
    "which actfeed does not support; read it with the library that wrote it, and write it again "
    "without that"
)


class Unsupported(Exception):
    """Why actfeed does not read an array that may be valid Zarr, worded to follow its name."""


class Damage(Exception):
    """What is wrong with stored bytes, worded to follow "the chunk"."""

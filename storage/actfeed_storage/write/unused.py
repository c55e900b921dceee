"""Warns of the write options that have no effect."""

import json
import warnings

from actfeed_proto.errors import ActfeedWarning
from actfeed_proto.spelling import option
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.items import COORDS
from actfeed_storage.write.rows import WriteOptions

# Activations come in these when they are quantised, or are the bits of a type that NumPy lacks.
_SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")


def warn_unused(where: str, options: WriteOptions, manifest: Manifest) -> None:
    """Warn of each option that the store does not follow, once its layout is settled."""
    layout = {
        "compression": manifest.compression,
        "chunk_rows": manifest.block_rows,
        "shard_rows": manifest.shard_rows,
    }
    if manifest.finished and manifest.job and options.keep not in (None, manifest.keep):
        _warn("keep", where, "the store is finished")
    arrays = manifest.arrays.values()
    if not arrays:
        for name in ("dtype", "keep", "quantize", *layout):
            if getattr(options, name):
                _warn(name, where, "the store has no rows, so give it again with the first ones")
        return
    for name, own in layout.items():
        if getattr(options, name) not in (None, own):
            _warn(name, where, f"the store keeps its own ({own}); `actfeed convert` can change it")
    casts = any(info.is_activation for info in arrays)
    bits = {a.quantization.bits if a.quantization else 0 for a in arrays if a.is_activation}
    if options.quantize and options.quantize not in bits:
        kept = f"the store keeps its {f'{max(bits)} bits' if any(bits) else 'exact values'}"
        remedy = f"{kept}; `actfeed convert` can change that"
        _warn("quantize", where, remedy if casts else "it is for floats with two axes or more")
    uncast = [
        f"{info.name!r} stays {info.dtype}"
        for info in arrays
        if not casts or (info.row_shape and info.dtype in _SMALL_INTEGERS and info.name != COORDS)
    ]
    if options.dtype and uncast:
        _warn(
            "dtype",
            f"some arrays of {where}" if casts else where,
            f"it casts only floats with two axes or more, so {', '.join(uncast)}. If integers "
            "hold the bits of floats, view them as those floats first",
        )
    given = json.loads(json.dumps(dict(options.provenance)))
    stored = json.loads(json.dumps(dict(manifest.provenance)))
    if lost := [name for name, value in given.items() if stored.get(name) != value]:
        _warn("provenance", where, f"the store is finished, and keeps its own {listing(lost)}")


def warn_overruled(where: str, rank: int, own: WriteOptions, first: WriteOptions) -> None:
    """Warn of each option that this rank set, and rank 0 set otherwise."""
    for name, value in vars(own).items():
        if value and value != getattr(first, name):
            _warn(name, where, f"rank {rank} gave {value!r}, but only rank 0's options count")


def _warn(name: str, where: str, reason: str) -> None:
    warnings.warn(
        f"{option(name)} has no effect on {where}: {reason}", ActfeedWarning, stacklevel=1
    )

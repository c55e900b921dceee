"""A quantised array's centre: each dimension's median over the store's first rows."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.arrays import ArrayInfo
from actfeed_storage.format.centres import Centre, centre_key, centre_name
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.kernels.loops import LEAST
from actfeed_storage.write.job import AnyJob, JobReader
from actfeed_storage.write.rows import WriteOptions, checked_rows
from actfeed_storage.write.sink import Sink

CENTRE_ROWS = 4096

_STRIP_VALUES = 256  # Of each row at a time, so that the float32 copy stays small.

Batch = Mapping[str, Array]


def centre_rows(manifest: Manifest) -> int:
    """How many rows the centres are taken from, or 0 if no array is waiting for one.

    A span is committed as soon as it ends, so a short one cannot wait for more.
    """
    if not any(map(_lacks_centre, manifest.arrays.values())):
        return 0
    return min(CENTRE_ROWS, manifest.span_rows or CENTRE_ROWS)


def with_centres(sink: Sink, manifest: Manifest, batches: Sequence[Batch]) -> Manifest:
    """Store the centres of the rows that these batches begin with, and name them."""
    arrays, wanted = dict(manifest.arrays), centre_rows(manifest)
    for info in filter(_lacks_centre, manifest.arrays.values()):
        assert info.quantization
        data = _median(_first((batch[info.name] for batch in batches), wanted)).tobytes()
        quantization = info.quantization._replace(centre=centre_name(data))
        arrays[info.name] = dataclasses.replace(info, quantization=quantization)
        sink.put(centre_key(arrays[info.name]), data)
    return dataclasses.replace(manifest, arrays=arrays)


def centred_on_job(
    sink: Sink, manifest: Manifest, job: AnyJob, reader: JobReader, options: WriteOptions
) -> Manifest:
    """As `with_centres`. The reader gives the same rows again, so that none is made twice."""
    row, batches, wanted = 0, [], min(job.known, centre_rows(manifest))
    if not wanted:
        return manifest
    reader.seek(0, job.known)
    for batch in reader.look_ahead(wanted):
        batches.append(checked := checked_rows(batch, manifest, options, row))
        row += len(next(iter(checked.values())))
    return with_centres(sink, manifest, batches)


def _lacks_centre(info: ArrayInfo) -> bool:
    return bool(info.quantization and not info.quantization.centre)


def _first(pieces: Iterable[Array], count: int) -> list[Array]:
    first = []
    for piece in pieces:
        if rows := min(count, len(piece)):
            first.append(piece[:rows].reshape(rows, -1))
            count -= rows
    return first


def _median(pieces: Sequence[Array]) -> Centre:
    """The lower of two middle values, so that a constant dimension is its own centre exactly."""
    width, middle = pieces[0].shape[1], (sum(map(len, pieces)) - 1) // 2
    centre = np.empty(width, "<f4")
    for start in range(0, width, _STRIP_VALUES):
        strip = slice(start, start + _STRIP_VALUES)
        values = np.concatenate([piece[:, strip].astype(np.float32) for piece in pieces]).T.copy()
        values.partition(middle)
        centre[strip] = values[:, middle]
    centre[np.abs(centre) < LEAST] = 0  # This also makes -0 and 0 one centre.
    return centre

"""Sums up the moments of activation arrays while their rows are being written."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from actfeed_storage.base.dtypes import Array
from actfeed_storage.derived.moments import Accumulator, load_accumulator, moments_file
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.kernels.loops import Coding
from actfeed_storage.read.expanding import expanded
from actfeed_storage.write.sink import Sink
from actfeed_storage.write.threads import Workers, task_rows

Sums = dict[str, Accumulator]

_EXPANDED_BYTES = 4 << 20


@contextmanager
def adding(
    sums: Sums, stored: Mapping[str, Array], codings: Mapping[str, Coding], workers: Workers
) -> Iterator[None]:
    """Add rows to `sums` on other threads, while the block writes them.

    Quantised rows count as they will be served, like those of any moments computed later.
    """
    tasks = []
    for name, total in sums.items():
        rows, coding = stored[name], codings.get(name)
        if parts := task_rows(len(rows), total.info.row_bytes):
            for part in parts:
                own = Accumulator(total.info), rows[part], coding
                tasks.append((total, workers.submit(_added, *own)))
        else:
            _added(total, rows, coding)
    yield
    for total, task in tasks:  # In order, so that the result does not depend on timing.
        total.merge(task.result())


def new_sums(manifest: Manifest) -> Sums:
    return {name: Accumulator(info) for name, info in manifest.arrays.items() if info.is_activation}


def load_sums(sink: Sink, manifest: Manifest) -> Sums:
    """The sums of the committed rows. An array whose sums were lost is left out from now on."""
    if not manifest.head.rows:
        return new_sums(manifest)
    found = {name: load_accumulator(sink.files, manifest, name) for name in new_sums(manifest)}
    return {name: total for name, total in found.items() if total}


def save_sums(sink: Sink, manifest: Manifest, sums: Sums) -> None:
    for name, total in sums.items():
        sink.put(*moments_file(sink.files, manifest, name, total))


def _added(accumulator: Accumulator, rows: Array, coding: Coding | None) -> Accumulator:
    if not coding:
        accumulator.add(rows)
        return accumulator
    step = max(1, _EXPANDED_BYTES // accumulator.info.row_bytes)
    for start in range(0, len(rows), step):
        accumulator.add(expanded(coding, rows[start : start + step]))
    return accumulator

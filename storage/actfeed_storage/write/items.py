"""The checks on items and their coordinates."""

from collections.abc import Sequence

import numpy as np

from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.dtypes import DTYPES, Array, Ids
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.io.files import Files, close_idle_files
from actfeed_storage.read.native import NativeStore

COORDS = "coords"
"""In a store with items, an integer array of this name and shape `[rows, 3]` places voxels."""

_STEP_ROWS = 1 << 20


def agreed_lengths(by_rank: Sequence[Array | None]) -> Array | None:
    given = [(rank, lengths) for rank, lengths in enumerate(by_rank) if lengths is not None]
    for rank, lengths in given:
        floats = lengths.dtype.kind == given[0][1].dtype.kind == "f"
        if not np.array_equal(lengths, given[0][1], equal_nan=floats):
            raise InvalidArgumentError(
                f"ranks {given[0][0]} and {rank} gave different lengths; "
                "give the items of the global tensor, from one rank or the same from all"
            )
    return given[0][1] if given else None


def appended_item_ends(
    lengths: Array | None, coords: Array | None, rows: int, first_row: int, first_item: int
) -> Ids:
    """The row after each of the items that divide `rows` appended rows, or a refusal."""
    ends = first_row + _ends(lengths, rows)
    if (first_row or first_item) and (rows or len(ends)) and bool(len(ends)) != bool(first_item):
        state, remedy = ("holds", "with") if first_item else ("has no", "without")
        raise InvalidArgumentError(f"the store {state} items; append {remedy} lengths")
    if len(ends) and coords is not None:
        check_coords(coords, ends, first_row, first_item)
    return ends


def _ends(lengths: Array | None, rows: int) -> Ids:
    if lengths is None:
        return np.empty(0, np.int64)
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise InvalidArgumentError(
            f"lengths has type {lengths.dtype} and shape {list(lengths.shape)}; "
            "give a list of integers, one for each item"
        )
    if (wrong := np.flatnonzero((lengths < 0) | (lengths > rows))).size:
        raise InvalidArgumentError(
            f"lengths[{wrong[0]}] is {lengths[wrong[0]]:,}; "
            f"an item has from 0 rows up to the {rows:,} given"
        )
    ends = np.cumsum(lengths, dtype=np.int64)
    if (total := int(ends[-1]) if len(ends) else 0) != rows:
        raise InvalidArgumentError(
            f"lengths add up to {total:,}, but {rows:,} rows were given; append whole items"
        )
    return ends


def check_written_coords(files: Files, manifest: Manifest, first_item: int) -> None:
    """`check_coords` for the items from `first_item` on that `manifest` is about to commit.

    They are read back, because a job's item may span shards, ranks and runs of the job.
    """
    info = manifest.arrays.get(COORDS)
    if info is None or not _are_voxels(DTYPES[info.dtype], info.row_shape):
        return
    store = NativeStore(files, manifest)
    reader = store.open_reader(info)
    start, ends = store.item_bounds(range(first_item, store.items))
    while len(ends):
        step, ends = np.split(ends, [np.searchsorted(ends, start + _STEP_ROWS) + 1])
        check_coords(reader.read_rows(start, int(step[-1])), step, start, first_item)
        start, first_item = int(step[-1]), first_item + len(step)
    close_idle_files()


def check_coords(coords: Array, ends: Ids, first_row: int, first_item: int) -> None:
    """Refuse a negative voxel, and one that an item holds twice."""
    if not _are_voxels(coords.dtype, coords.shape[1:]) or not len(coords):
        return
    items = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=first_row))

    def place(row: int) -> str:
        return (
            f"array {COORDS!r}, row {first_row + row:,} (item {first_item + items[row]:,}) "
            f"is {coords[row].tolist()}"
        )

    if coords.min() < 0:
        row = int((coords < 0).any(axis=1).argmax())
        raise InvalidArgumentError(f"{place(row)}, which is negative; shift the item's voxels")
    order = np.lexsort((*coords.T, items))
    voxels, owners = coords[order], items[order]
    same = (voxels[1:] == voxels[:-1]).all(axis=1) & (owners[1:] == owners[:-1])
    if same.any():
        first, second = order[same.argmax() :][:2]
        raise InvalidArgumentError(
            f"{place(second)}, a duplicate of row {first_row + first:,}; "
            "give each voxel of an item once"
        )


def _are_voxels(dtype: np.dtype[np.generic], row_shape: tuple[int, ...]) -> bool:
    return dtype.kind in "iu" and row_shape == (3,)

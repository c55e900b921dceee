"""Carries a store's items and stored subsets over to its converted copy."""

import numpy as np

from actfeed_storage.base.dtypes import Ids
from actfeed_storage.derived.subsets import list_subsets, load_subset, save_subset
from actfeed_storage.order.permutation import Permutation
from actfeed_storage.order.selection import Prefix, Selection, from_bits, from_sorted_ids
from actfeed_storage.read.opening import open_store
from actfeed_storage.read.store import Store
from actfeed_storage.tools.importers.task import Task

_PIECE = 1 << 18


def kept_item_ends(store: Store, chosen: Selection, task: Task, shuffled: bool) -> Ids | None:
    """Each item keeps those of its rows that are chosen, and goes if it loses them all."""
    if not store.items:
        return None
    if shuffled:
        task.note(f"the shuffle parts the rows of the {store.items:,} items, so the copy has none")
        return None
    ends = store.item_ends(store.items)
    kept = chosen.rank(ends)
    before, after = np.diff(ends, prepend=0), np.diff(kept, prepend=0)
    if chosen.count == store.rows and (before == after).all():
        return ends
    if changed := int((before != after).sum()):
        task.note(
            f"{changed:,} of the {store.items:,} items change in length; "
            f"{int((after == 0).sum()):,} have no rows left and are dropped"
        )
    return kept[after > 0]


def carry_subsets(store: Store, chosen: Selection, order: Permutation | None, task: Task) -> None:
    """Give the copy each subset, as the new rows that came from that subset's rows."""
    present = {info.name for info in list_subsets(open_store(task.root))}
    for info in list_subsets(store):
        if info.name in present:  # From an earlier attempt.
            continue
        subset = _followed(load_subset(store, info.name), chosen, order)
        if not subset.count:
            task.note(f"subset {info.name!r} has none of the chosen rows and is dropped")
            continue
        save_subset(task.root, info.name, subset, where=info.where, overwrite=True)
        if subset.count != info.count:
            task.note(f"subset {info.name!r} now has {subset.count:,} rows, from {info.count:,}")


def _followed(subset: Selection, chosen: Selection, order: Permutation | None) -> Selection:
    if order is None and isinstance(chosen, Prefix) and subset.end <= chosen.count:
        return subset
    listed = subset.form == "ids"  # The only form in which a row can be repeated.
    pieces = []
    for start in range(0, chosen.count, _PIECE):
        rows = np.arange(start, min(chosen.count, start + _PIECE))
        origins = chosen.select(order(rows) if order else rows)
        counts = subset.rank(origins + 1) - subset.rank(origins)
        pieces.append(np.repeat(rows, counts) if listed else np.packbits(counts, bitorder="little"))
    return (from_sorted_ids if listed else from_bits)(np.concatenate(pieces))

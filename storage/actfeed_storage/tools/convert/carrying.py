"""Carries the sources' items, stored subsets and provenance over to their converted copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from actfeed_storage.base.arguments import listing
from actfeed_storage.base.dtypes import Ids
from actfeed_storage.derived.subsets import list_subsets, load_subset, save_subset
from actfeed_storage.order.permutation import Permutation
from actfeed_storage.order.selection import Prefix, Selection, from_bits, from_sorted_ids
from actfeed_storage.read.opening import open_store
from actfeed_storage.tools.convert.sources import Conversion, Source
from actfeed_storage.tools.importers.task import Task

_PIECE = 1 << 18


def kept_item_ends(sources: Sequence[Source], task: Task, shuffled: bool) -> Ids | None:
    """Each item keeps those of its rows that are chosen, and goes if it loses them all."""
    items = sum(source.owner.items for source in sources)
    if not items:
        return None
    if shuffled:
        task.note(f"the shuffle parts the rows of the {items:,} items, so the copy has none")
        return None
    if without := [source.location for source in sources if not source.owner.items]:
        task.note(f"there are no items in {listing(without)}, so the copy has none")
        return None
    pieces, first, changed, emptied = [], 0, 0, 0
    for source in sources:
        store, chosen = source.owner, source.selection
        ends = store.item_ends(store.items)
        kept = chosen.rank(ends)
        before, after = np.diff(ends, prepend=0), np.diff(kept, prepend=0)
        if chosen.count != store.rows or (before != after).any():
            changed += int((before != after).sum())
            emptied += int((after == 0).sum())
            kept = kept[after > 0]
        pieces.append(first + kept)
        first += chosen.count
    if changed:
        task.note(
            f"{changed:,} of the {items:,} items change in length; "
            f"{emptied:,} have no rows left and are dropped"
        )
    return np.concatenate(pieces)


def carry_subsets(sources: Sequence[Source], order: Permutation | None, task: Task) -> None:
    """Give the copy each subset, as the new rows that came from the subsets of that name."""
    present = {
        info.name for info in list_subsets(open_store(task.root))
    }  # From an earlier attempt.
    listed = [{info.name: info for info in list_subsets(source.owner)} for source in sources]
    for name in dict.fromkeys(name for infos in listed for name in infos if name not in present):
        theirs = [
            load_subset(source.owner, name) if name in infos else Prefix(0)
            for source, infos in zip(sources, listed, strict=True)
        ]
        subset = _followed(theirs, [source.selection for source in sources], order)
        if not subset.count:
            task.note(f"subset {name!r} has none of the chosen rows and is dropped")
            continue
        # A filter may mean other rows after a join, which renumbers `doc`.
        where = None if sources[1:] else listed[0][name].where
        save_subset(task.root, name, subset, where=where, overwrite=True)
        if subset.count != (before := sum(each.count for each in theirs)):
            task.note(f"subset {name!r} now has {subset.count:,} rows, from {before:,}")
        if without := [s.location for s, i in zip(sources, listed, strict=True) if name not in i]:
            task.note(f"subset {name!r} has no rows of {listing(without)}, where it is absent")


def _followed(
    subsets: Sequence[Selection], chosen: Sequence[Selection], order: Permutation | None
) -> Selection:
    alone = len(chosen) == 1 and order is None
    if alone and isinstance(chosen[0], Prefix) and subsets[0].end <= chosen[0].count:
        return subsets[0]
    listed = any(each.form == "ids" for each in subsets)  # The only form that can repeat a row.
    starts = np.cumsum([0, *(each.count for each in chosen)])
    pieces = []
    for start in range(0, starts[-1], _PIECE):
        rows = np.arange(start, min(starts[-1], start + _PIECE))
        places = order(rows) if order else rows
        owners, counts = np.searchsorted(starts, places, "right") - 1, np.empty_like(rows)
        for index in np.unique(owners).tolist():
            theirs, subset = owners == index, subsets[index]
            origins = chosen[index].select(places[theirs] - starts[index])
            counts[theirs] = subset.rank(origins + 1) - subset.rank(origins)
        pieces.append(np.repeat(rows, counts) if listed else np.packbits(counts, bitorder="little"))
    return (from_sorted_ids if listed else from_bits)(np.concatenate(pieces))


def provenance_of(
    sources: Sequence[Source], conversion: Conversion, offsets: Sequence[int], task: Task
) -> dict[str, Any]:
    """What all the sources say. What only some say is kept with this conversion's step."""
    said = [dict(source.store.provenance) for source in sources]
    histories = [theirs.pop("converted", None) for theirs in said]
    earlier = [step for steps in histories if isinstance(steps, list) for step in steps]
    shared = {
        key: value
        for key, value in said[0].items()
        if all(key in theirs and theirs[key] == value for theirs in said[1:])
    }
    step: dict[str, Any] = {
        "source": sources[0].location,
        "subset": conversion.subset,
        "where": conversion.where,
        "shuffle_seed": conversion.seed,
        "view_as": conversion.view_as,
    }
    if any(quantized := [source.quantized for source in sources]):
        step["source_quantization"] = quantized if sources[1:] else quantized[0]
    if sources[1:]:
        own = [{key: v for key, v in theirs.items() if key not in shared} for theirs in said]
        step["source"] = [source.location for source in sources]
        step["rows"] = [source.selection.count for source in sources]
        step |= {"doc_offsets": list(offsets), "provenance": own}
        if differing := {key for theirs in own for key in theirs}:
            task.note(
                f"the sources differ in their provenance's {listing(differing)}, which is "
                "kept for each under 'converted'"
            )
    return shared | {"converted": [*earlier, {k: v for k, v in step.items() if v is not None}]}

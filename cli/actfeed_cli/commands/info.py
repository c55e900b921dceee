"""`actfeed info`."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from actfeed_cli.terminal import complain, console, printable, table
from actfeed_proto.errors import CorruptDataError, Error

if TYPE_CHECKING:
    from actfeed_storage.read.store import Store

Facts = dict[str, Any]

_VALUE_WIDTH = 200


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's path or URL.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a store's arrays, subsets and provenance, without scanning its rows."""
    from actfeed_storage.read.opening import open_store

    facts = _store_facts(open_store(store))
    if as_json:
        print(json.dumps(_strict(facts), indent=2))
    else:
        _show(facts)


def _store_facts(store: "Store") -> Facts:
    from actfeed_storage.derived.subsets import list_subsets

    arrays, unreadable = [], {}
    for name in (*store.arrays, *store.left_out):
        try:
            arrays.append(_array_facts(store.for_arrays([name]), name))
        except Error as error:
            unreadable[name] = str(error)
    try:
        subsets = list_subsets(store)
    except CorruptDataError as error:
        subsets = []
        complain("warning", error)
    return {
        "location": store.files.location,
        "rows": store.rows,
        "items": store.items,
        "bytes": sum(array["bytes"] for array in arrays),
        "finished": store.finished,
        "shuffle": {"window_rows": store.window_rows, "block_rows": store.block_rows},
        **_following_facts(store),
        "arrays": arrays,
        "unreadable": unreadable,
        "subsets": [
            {"name": s.name, "rows": s.count, "store_rows": s.store_rows, "where": s.where}
            for s in subsets
        ],
        "provenance": dict(store.provenance),
    }


def _following_facts(store: "Store") -> Facts:
    from actfeed_storage.format.spans import default_span_rows
    from actfeed_storage.write.keeping import keep_status

    if not (manifest := store.manifest) or not manifest.arrays:
        return {"span_rows": None, "keep": None, "dropped": []}
    keep = None
    if manifest.keep:
        keep = {"bytes": manifest.keep, "status": keep_status(store.files.location, manifest)}
    dropped = [[rows.start, rows.stop] for rows in manifest.dropped]
    return {"span_rows": default_span_rows(manifest), "keep": keep, "dropped": dropped}


def _array_facts(store: "Store", name: str) -> Facts:
    from actfeed_storage.derived.moments import cached_moments
    from actfeed_storage.order.selection import Prefix

    info, rows = store.array(name), store.rows
    known = cached_moments(store, name, rows, Prefix(rows)) if info.is_activation else None
    loss = store.manifest and store.manifest.losses.get(name)
    return {
        "name": name,
        "dtype": info.dtype,
        "shape": [rows, *info.row_shape],
        "bytes": rows * info.stored.row_bytes,
        "quantization_bits": info.quantization.bits if info.quantization else None,
        "quantization_error": loss.share if loss else None,
        "chunk_rows": info.chunk_rows,
        "mean_norm": float(known.mean_norm.mean()) if known else None,
        "mean_squared_norm": float(known.mean_squared_norm.mean()) if known else None,
        "advice": store.layout_advice(name),
        "caveat": store.caveat(name),
    }


def _show(facts: Facts) -> None:
    from actfeed_storage.base.sizes import format_size

    out = console()
    rows, shuffle = facts["rows"], facts["shuffle"]
    summary = [
        ("Rows", f"{rows:,}" + (f" in {facts['items']:,} items" if facts["items"] else "")),
        ("Size", f"{format_size(facts['bytes'])} before any compression"),
        ("Write", "finished" if facts["finished"] else "unfinished: still running, or stopped"),
    ]
    if rows:
        window = "windows of {window_rows:,} rows, in blocks of {block_rows:,}".format(**shuffle)
        summary.append(("Shuffle", "global" if rows <= shuffle["window_rows"] else window))
    if facts["keep"]:
        summary.append(("Keep", f"{facts['keep']['status']}; spans of {facts['span_rows']:,} rows"))
    if facts["dropped"]:
        stretches = ", ".join(f"{start:,} to {stop - 1:,}" for start, stop in facts["dropped"])
        summary.append(("Dropped", f"the activations of rows {stretches}"))
    for label, value in [("Store", facts["location"]), *summary]:
        out.print(f"{label:<9}{printable(value)}", soft_wrap=True)
    sections: dict[tuple[str, ...], list[tuple[object, ...]]] = {
        ("Array", "Type", "Shape", "Size", "Chunk rows", "Mean norm"): [
            (
                array["name"],
                array["dtype"],
                array["shape"],
                format_size(array["bytes"]),
                f"{array['chunk_rows']:,}",
                "" if array["mean_norm"] is None else f"{array['mean_norm']:.5g}",
            )
            for array in facts["arrays"]
        ],
        ("Quantised", "Bits", "Variance lost"): [
            (a["name"], a["quantization_bits"], _share(a["quantization_error"]))
            for a in facts["arrays"]
            if a["quantization_bits"]
        ],
        ("Unreadable", "Reason"): list(facts["unreadable"].items()),
        ("Subset", "Rows", "Out of", "Filter"): [
            (s["name"], f"{s['rows']:,}", f"{s['store_rows']:,}", _short(s["where"] or ""))
            for s in facts["subsets"]
        ],
        ("Provenance", ""): list(_flattened(facts["provenance"])),
    }
    for headers, lines in sections.items():
        if lines:
            grid = table(headers, lines)
            for column in grid.columns:
                column.overflow = "fold"  # A name cut short could not be copied.
            out.print("", grid)
    for advice in dict.fromkeys(a[key] for a in facts["arrays"] for key in ("caveat", "advice")):
        if advice:
            out.print(f"\nNote: {printable(advice)}", soft_wrap=True)


def _flattened(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in mapping.items():
        if value and isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{key}", _short(text)


def _share(share: float | None) -> str:
    return "too few rows to tell" if share is None else f"{100 * share:.2g}%"


def _short(text: str) -> str:
    return text if len(text) <= _VALUE_WIDTH else f"{text[:_VALUE_WIDTH]}... (see --json)"


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

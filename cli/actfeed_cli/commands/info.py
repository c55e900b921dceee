"""`actfeed info`."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from actfeed_cli.terminal import complain, console, printable, table
from actfeed_proto.errors import CorruptDataError, Error, InvalidArgumentError

if TYPE_CHECKING:
    from actfeed._remote.replicas import Replicas
    from actfeed_storage.read.store import Store

Facts = dict[str, Any]
Sections = dict[tuple[str, ...], list[tuple[object, ...]]]

_VALUE_WIDTH = 200
_LISTED_ARRAYS = 3


def _file(meaning: str) -> Any:
    return Option(metavar="FILE", help=meaning, show_default=False)


def command(
    store: Annotated[
        str | None,
        Argument(
            metavar="[STORE]",
            help="A path or URL, or a folder of stores; with --server, a store's name.",
            show_default=False,
        ),
    ] = None,
    server: Annotated[
        str | None, Option(metavar="ADDRESS", help="Ask this daemon, with any ACTFEED_TOKEN.")
    ] = None,
    tls: Annotated[bool, Option("--tls", help="Connect over TLS. Implied by a --tls-*.")] = False,
    tls_ca: Annotated[str | None, _file("Trust these, not the public authorities.")] = None,
    tls_cert: Annotated[str | None, _file("A certificate to show to the daemon.")] = None,
    tls_key: Annotated[str | None, _file("That certificate's private key.")] = None,
    tls_server_name: Annotated[
        str | None, Option(metavar="NAME", help="The name in the daemon's certificate.")
    ] = None,
    timeout: Annotated[float | None, Option(help="Seconds to wait for the daemon.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a store's arrays, subsets and provenance, or list a folder's or a daemon's stores.

    No rows are scanned.
    """
    from actfeed_cli import store_lists
    from actfeed_storage.read.opening import open_store

    settings = {"ca": tls_ca, "cert": tls_cert, "key": tls_key, "server_name": tls_server_name}
    tls = tls or any(settings.values())
    if server is not None:
        replicas = _replicas(server, settings if tls else None, timeout)
        if store is None:
            facts = {"server": server, **store_lists.served_stores(replicas)}
        else:
            facts = {"server": server, "name": store, **store_lists.served_facts(replicas, store)}
    elif tls or timeout is not None:
        raise InvalidArgumentError("--tls and --timeout are for a daemon; name it with --server")
    elif store is None:
        raise InvalidArgumentError("give a store, a folder of stores, or a daemon with --server")
    elif paths := {path.name: path for path in store_lists.folder_entries(store)}:
        facts = store_lists.listed(paths, lambda name: _store_facts(open_store(paths[name])))
    else:
        facts = _store_facts(open_store(store))
    if as_json:
        print(json.dumps(_strict(facts), indent=2))
    elif "stores" in facts:
        _show_list(facts)
    else:
        (_show if server is None else _show_served)(facts)


def _replicas(server: str, tls: Mapping[str, Any] | None, timeout: float | None) -> "Replicas":
    from actfeed._core import arguments
    from actfeed._remote.credentials import TLS, Credentials
    from actfeed._remote.replicas import Replicas

    addresses = arguments.addresses(server, None)
    credentials = Credentials(tls=TLS(**tls) if tls else None)
    return Replicas(addresses.copy, credentials, arguments.seconds("timeout", timeout))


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
        "names": list(store.names[name]) if name in store.names else None,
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

    rows, shuffle = facts["rows"], facts["shuffle"]
    summary = [
        ("Rows", _rows(facts)),
        ("Size", f"{format_size(facts['bytes'])} before any compression"),
        ("Write", _progress(facts)),
    ]
    if rows:
        window = "windows of {window_rows:,} rows, in blocks of {block_rows:,}".format(**shuffle)
        summary.append(("Shuffle", "global" if rows <= shuffle["window_rows"] else window))
    if facts["keep"]:
        summary.append(("Keep", f"{facts['keep']['status']}; spans of {facts['span_rows']:,} rows"))
    if facts["dropped"]:
        stretches = ", ".join(f"{start:,} to {stop - 1:,}" for start, stop in facts["dropped"])
        summary.append(("Dropped", f"the activations of rows {stretches}"))
    sections: Sections = {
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
    }
    _print([("Store", facts["location"]), *summary], sections | _described(facts))
    for advice in dict.fromkeys(a[key] for a in facts["arrays"] for key in ("caveat", "advice")):
        if advice:
            console().print(f"\nNote: {printable(advice)}", soft_wrap=True)


def _show_served(facts: Facts) -> None:
    store = f"{facts['name']} at {facts['server']}"
    arrays: Sections = {
        ("Array", "Type", "Shape"): [(a["name"], a["dtype"], a["shape"]) for a in facts["arrays"]]
    }
    summary = [("Store", store), ("Rows", _rows(facts)), ("Write", _progress(facts))]
    _print(summary, arrays | _described(facts))


def _show_list(facts: Facts) -> None:
    from actfeed_storage.base.sizes import format_size

    stores, unreadable = facts["stores"], facts["unreadable"]
    sized = "server" not in facts  # A daemon does not tell how its stores lie on disk.
    lines: list[tuple[object, ...]] = [
        (
            store["name"],
            f"{store['rows']:,}",
            *([format_size(store["bytes"])] if sized else []),
            "finished" if store["finished"] else "unfinished",
            _main_arrays(store["arrays"]),
        )
        for store in stores
    ]
    sections: Sections = {
        ("Store", "Rows", *["Size"] * sized, "Write", "Arrays"): lines,
        ("Unreadable", "Reason"): list(unreadable.items()),
    }
    _print([("Stores", f"{len(stores) + len(unreadable):,}")], sections)


def _main_arrays(arrays: list[Facts]) -> str:
    """The first few that are not columns, and a count of the rest."""
    wide = [array for array in arrays if array["shape"][1:]] or arrays
    shown = [f"{a['name']} {a['dtype']} {a['shape'][1:]}" for a in wide[:_LISTED_ARRAYS]]
    more = len(arrays) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def _rows(facts: Facts) -> str:
    return f"{facts['rows']:,}" + (f" in {facts['items']:,} items" if facts["items"] else "")


def _progress(facts: Facts) -> str:
    return "finished" if facts["finished"] else "unfinished: still running, or stopped"


def _described(facts: Facts) -> Sections:
    return {
        ("Column", "Named values"): [
            (array["name"], _short(json.dumps(array["names"], ensure_ascii=False)))
            for array in facts["arrays"]
            if array["names"]
        ],
        ("Provenance", ""): list(_flattened(facts["provenance"])),
    }


def _print(summary: list[tuple[str, str]], sections: Sections) -> None:
    out = console()
    for label, value in summary:
        out.print(f"{label:<9}{printable(value)}", soft_wrap=True)
    for headers, lines in sections.items():
        if lines:
            grid = table(headers, lines)
            for column in grid.columns:
                column.overflow = "fold"  # A name cut short could not be copied.
            out.print("", grid)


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

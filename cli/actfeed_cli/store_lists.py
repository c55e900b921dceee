"""The stores of a folder or a daemon, each in brief, for `actfeed info`."""

import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actfeed_proto.errors import Error
from actfeed_proto.v1 import actfeed_pb2 as pb
from actfeed_server.engine.folders import is_folder_of_stores, is_store
from actfeed_storage.io.locations import is_url, is_zip, resolved
from actfeed_storage.io.retries import read_error

if TYPE_CHECKING:
    from actfeed._remote.replicas import Replicas

Facts = dict[str, Any]

_THREADS = 8
_STORE_SECONDS = 10.0  # One store on a mount that hangs must not keep the others waiting long.


def folder_entries(location: str) -> list[Path]:
    """The stores directly in a local folder, unless it is one itself. Hidden ones are copies."""
    if is_url(location := resolved(location)) or not is_folder_of_stores(Path(location)):
        return []
    try:
        paths = [Path(location, name) for name in sorted(os.listdir(location)) if name[0] != "."]
    except OSError as error:
        raise read_error(location, error) from error
    # One that is named like a store is listed even if it is broken.
    return [p for p in paths if p.suffix == ".zarr" or is_zip(p.name) or is_store(p)]


def listed(names: Iterable[str], facts_of: Callable[[str], Facts]) -> Facts:
    """A store that cannot be read is given with the reason, and hides no other."""

    def attempt(name: str) -> tuple[str, Facts | Error]:
        try:
            return name, facts_of(name)
        except Error as error:
            return name, error

    with ThreadPoolExecutor(_THREADS) as threads:
        found = list(threads.map(attempt, names))
    return {
        "stores": [{"name": name, **facts} for name, facts in found if isinstance(facts, dict)],
        "unreadable": {name: str(error) for name, error in found if isinstance(error, Error)},
    }


def served_stores(replicas: "Replicas") -> Facts:
    """Those that the token may read."""
    names = replicas.run(lambda link: link.stores(), first_contact=True)
    hasty = replace(replicas, timeout=replicas.timeout or _STORE_SECONDS)
    return listed(names, lambda name: served_facts(hasty, name))


def served_facts(replicas: "Replicas", name: str) -> Facts:
    """What a daemon tells of a store, under the keys that a path's facts have."""
    request = pb.DescribeStoreRequest(store=name, commit_at=0)
    store = replicas.run(
        lambda link: link.reply("DescribeStore", request), first_contact=True
    ).store
    names = {column: list(each.names) for column, each in store.names.columns.items()}
    return {
        "rows": store.rows,
        "items": store.items,
        "finished": store.finished,
        "arrays": [
            {
                "name": array.name,
                "dtype": array.dtype,
                "shape": [store.rows, *array.row_shape],
                "names": names.get(array.name),
            }
            for array in store.arrays
        ],
        "provenance": json.loads(store.provenance or "{}"),
    }

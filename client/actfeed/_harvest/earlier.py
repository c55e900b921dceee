"""What an earlier harvest left at a path, and whether this one may resume it or add to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from actfeed._harvest.hooks import Hook, norm_columns, resolve_hooks
from actfeed._harvest.job import Target
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.base.arguments import listing
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.bulk import refuse_store
from actfeed_storage.write.destination import open_sink
from actfeed_storage.write.job import describe_open, differences
from actfeed_storage.write.metadata import existing_manifest
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import Team, on_rank_0

# An older release fixed the whole corpus beforehand. Now the stored rows are checked against it.
_OF_THE_CORPUS = ("tokens", "samples")
COLUMNS = ("token", "doc", "position", "special")


def hook_specs(hooks: Sequence[Hook]) -> dict[str, str]:
    return {hook.array: f"{hook.module}:{hook.side}" for hook in hooks}


def found_at(root: str, team: Team) -> NativeStore | None:
    """The store, if it has rows."""
    sink = open_sink(root)
    manifest = on_rank_0(team, lambda: existing_manifest(sink))
    return NativeStore(sink.files, manifest) if manifest and manifest.commits else None


def harvest_key(manifest: Manifest) -> Mapping[str, Any] | None:
    key: Mapping[str, Any] = (manifest.job or {}).get("key", {})
    return key if "weights" in key else None


def added_hooks(store: NativeStore | None) -> dict[str, str]:
    return dict(((store and store.manifest and store.manifest.bookmark) or {}).get("added", {}))


def resumable(
    root: str,
    store: NativeStore | None,
    model: torch.nn.Module,
    hooks: Sequence[Hook],
    key: Mapping[str, Any],
    options: WriteOptions,
) -> tuple[Target, list[Hook]]:
    """The target, and `hooks` with those that were added to it, since all arrays grow together."""
    norms, added = norm_columns(hooks), added_hooks(store)
    if store and (manifest := store.manifest):
        if not (manifest.job and (theirs := harvest_key(manifest))):
            refuse_store(root, manifest, "")
        theirs = {name: value for name, value in theirs.items() if name not in _OF_THE_CORPUS}
        job = {**manifest.job, "rows": None, "item_boundaries": None, "key": theirs}
        if found := differences(job, describe_open(key, options)):
            refuse_store(root, manifest, found)
        norms |= {name: f"{name}_norm" for name in added}
    hooks = [*hooks, *(hook for spec in _specs(added) for hook in resolve_hooks(model, spec))]
    return Target(root, store, norms, options.allow_nonfinite), hooks


def require_own_arrays(target: Target, labels: Iterable[str]) -> None:
    """For a harvest that is about to add rows."""
    own = {*COLUMNS, *labels, *target.norms, *target.norms.values()}
    if target.before and (others := [name for name in target.before.arrays if name not in own]):
        raise InvalidArgumentError(
            f"{target.root} cannot grow, because a harvest has no values for {listing(others)}; "
            "harvest the further rows to another store, and read both with a Mixture"
        )


def _specs(hooks: Mapping[str, str]) -> Iterator[str]:
    return (f"{name}={spec}" for name, spec in hooks.items())

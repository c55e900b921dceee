"""Adds the arrays of new hooks to a finished harvest."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from actfeed._core.arguments import no_effect
from actfeed._harvest import models
from actfeed._harvest.batchers import Batch, TextBatcher
from actfeed._harvest.earlier import added_hooks, found_at, harvest_key, hook_specs
from actfeed._harvest.hooks import Hook
from actfeed._harvest.job import Target
from actfeed._harvest.rows import host_rows
from actfeed._harvest.sample_job import SampleJob
from actfeed._harvest.samples import SampleBatcher
from actfeed._harvest.sequences import StoredSequences, batches_over
from actfeed._harvest.settings import DEFAULT_BATCH_SIZE, Settings
from actfeed._harvest.text_inputs import TextInputs
from actfeed_proto.errors import InvalidArgumentError, MismatchError, NotFoundError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import Array
from actfeed_storage.format.manifest import Manifest
from actfeed_storage.write.bulk import Job
from actfeed_storage.write.column import add_arrays, extensible
from actfeed_storage.write.job import differences
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import Team

_AS_HARVESTED = "added hooks see the stored rows as they were harvested"


def add_hooks(
    model: torch.nn.Module,
    root: str,
    hooks: Sequence[Hook],
    samples: Any,
    text: TextInputs | None,
    settings: Settings,
    options: WriteOptions,
    team: Team,
    progress: Callable[[int, int], None] | None,
) -> int:
    """Hooks that the store has already are passed over, so the same call can be made again.

    `text` is the corpus, if the store lacks some of what the model read.
    """
    if not ((store := found_at(root, team)) and (manifest := store.manifest)):
        raise NotFoundError(
            f"there is no store at {root} to add to; leave out {option('add=True')}"
        )
    key, options = _checked(root, manifest, model, samples, settings, options)
    _check_recipe(root, key, text, settings)
    present, specs = {**key["hooks"], **added_hooks(store)}, hook_specs(hooks)
    if not (hooks := [hook for hook in hooks if present.get(hook.array) != specs[hook.array]]):
        return store.rows
    norms = {hook.array: f"{hook.array}_norm" for hook in hooks}
    extensible(root, manifest, [*norms, *norms.values()])
    target = Target(root, store, norms, options.allow_nonfinite)
    batches: Callable[[range], Iterator[Batch]]
    if samples is None:
        stored = StoredSequences(store, target.bookmark, size := key["batch_size"])
        replay = text and text.replay(target, size, store.rows)
        batcher = text.batcher(hooks, size) if text else TextBatcher(model, hooks, [], size)

        def batches(rows: range) -> Iterator[Batch]:
            if replay:
                return map(batcher.run, replay.batches(store, rows))
            return map(
                batcher.run, batches_over(rows, stored.batch_start(rows.start), size, (0, stored))
            )
    else:
        same = {
            "batch_size": key["batch_size"],
            "max_rows": store.rows,
            "feature_axis": key["feature_axis"],
        }
        settings = dataclasses.replace(settings, **same)
        batches = SampleJob(
            target, key, settings, SampleBatcher(model, hooks, samples, settings)
        ).batches

    def read(start: int, stop: int) -> Iterator[Mapping[str, Array]]:
        rows = range(start, stop)
        for arrays in host_rows(batches(rows), rows, norms, options.allow_nonfinite):
            stop = start + len(arrays["doc"])
            for name in ("doc", "position"):
                if not np.array_equal(arrays[name], store.reader(name).read_rows(start, stop)):
                    raise MismatchError(
                        f"the new hooks have other rows for each sample than {root} has; "
                        "harvest them to a store of their own"
                    )
            start = stop
            yield {name: arrays[name] for name in (*norms, *norms.values())}

    added = {**added_hooks(store), **hook_specs(hooks)}
    options = dataclasses.replace(
        options, provenance={"hooks": {**present, **added}, **options.provenance}
    )
    changes = {"bookmark": {**target.bookmark, "added": added}}
    job = Job(store.rows, {"hooks": added}, read)
    add_arrays(root, manifest, job, options, changes=changes, team=team, progress=progress)
    return store.rows


def _check_recipe(
    root: str, key: Mapping[str, Any], text: TextInputs | None, settings: Settings
) -> None:
    if text:
        ours = json.loads(json.dumps(text.key))
        theirs = {name: key[name] for name in key.keys() - {"weights", "hooks", "batch_size"}}
        if found := differences(theirs, ours):
            raise MismatchError(f"{root} was harvested with other settings ({found}); give those")
    elif "where" in key:
        raise InvalidArgumentError(
            f"{root} lacks the tokens that {option('where')} left out, which the model must read; "
            "give that harvest's corpus and options again, with the new hooks"
        )
    elif key.keys() & {"medium", "target_field"}:
        raise InvalidArgumentError(
            f"{root} does not hold the {key.get('medium', 'sources')} that the model read; "
            "give that harvest's corpus and options again, with the new hooks"
        )
    else:
        for name in settings.for_text() + ["max_rows"] * bool(settings.max_rows):
            no_effect(name, _AS_HARVESTED)


def _checked(
    root: str,
    manifest: Manifest,
    model: torch.nn.Module,
    samples: Any,
    settings: Settings,
    options: WriteOptions,
) -> tuple[Mapping[str, Any], WriteOptions]:
    """The harvest's key, and `options` as it had them."""
    if not (manifest.job and (key := harvest_key(manifest))):
        raise InvalidArgumentError(
            f"no harvest wrote all of {root}; harvest the hooks to a new store"
        )
    if manifest.keep:
        raise InvalidArgumentError(
            f"{root} has a disk limit, which more arrays would pass; harvest the hooks to a new "
            "store, and read both with Aligned"
        )
    if key["weights"] != models.fingerprint(model):
        raise MismatchError(
            f"{root} was harvested from other weights; give that model in the same type, or "
            "harvest this one to a new store and read both with Aligned"
        )
    if (samples is None) != bool(key.keys() & {"context", "medium"}):
        wanted = "the same samples= again" if samples is None else "no samples=, as it holds text"
        raise InvalidArgumentError(f"to add to {root}, give {wanted}")
    dtype = manifest.job["dtype"]
    for name, ours, theirs in (
        ("dtype", options.dtype, dtype),
        ("feature_axis", settings.feature_axis, key.get("feature_axis", settings.feature_axis)),
    ):
        if ours not in (None, theirs):
            raise InvalidArgumentError(
                f"{root} was harvested with {option(name)} {theirs or 'unset'}, which holds for "
                "all of its arrays; leave that out, or harvest the hooks to a store of their own"
            )
    unused: dict[str, Any] = {
        name: getattr(options, name) for name in ("compression", "chunk_rows", "shard_rows", "keep")
    }
    unused["batch_size"] = settings.batch_size not in (DEFAULT_BATCH_SIZE, key["batch_size"])
    for name in filter(unused.get, unused):
        no_effect(name, _AS_HARVESTED)
    quantize = options.quantize or manifest.job.get("quantize")
    return key, dataclasses.replace(options, dtype=dtype, quantize=quantize)

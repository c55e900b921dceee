"""`actfeed.harvest`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from actfeed._core.arguments import no_effect, warn
from actfeed._harvest import corpus, models
from actfeed._harvest.adding import add_hooks
from actfeed._harvest.earlier import (
    added_hooks,
    found_at,
    hook_specs,
    require_own_arrays,
    resumable,
)
from actfeed._harvest.given import Given
from actfeed._harvest.hooks import Hook, resolve_hooks
from actfeed._harvest.inputs import Inputs
from actfeed._harvest.job import HarvestJob
from actfeed._harvest.loading import Loaded, Loading
from actfeed._harvest.sample_inputs import SampleInputs
from actfeed._harvest.settings import DEFAULT_BATCH_SIZE, Settings
from actfeed._harvest.text_inputs import TextInputs
from actfeed._hub import origin
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.io.locations import writable
from actfeed_storage.read.native import NativeStore
from actfeed_storage.write.bulk import write_job
from actfeed_storage.write.job import agreed, describe_open
from actfeed_storage.write.rows import WriteOptions
from actfeed_storage.write.team import Team


def harvest(
    model: torch.nn.Module | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    hooks: str | Iterable[str],
    files: corpus.Paths | None = None,
    documents: Any = None,
    images: Any = None,
    audio: Any = None,
    samples: Any = None,
    tokenizer: Any = None,
    processor: Any = None,
    field: str | None = None,
    target_field: str | None = None,
    encoding: str | None = None,
    context: int | None = None,
    bos: bool = False,
    no_special_tokens: bool = False,
    pack: bool = False,
    shuffle_documents: int | None = None,
    where: str | None = None,
    keep_field: str | Iterable[str] = (),
    feature_axis: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    max_rows: int | None = None,
    device: torch.device | str | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    revision: str | None = None,
    model_dtype: object = None,
    trust_remote_code: bool = False,
    dtype: object = None,
    quantize: Literal[8, 6, 4] | None = None,
    allow_nonfinite: bool = False,
    compression: Literal["zstd", "blosc"] | None = None,
    chunk_rows: int | None = None,
    shard_rows: int | None = None,
    provenance: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int], None] | None = None,
    keep: int | str | None = None,
    add: bool = False,
) -> int:
    """Run a model over a corpus, and store what its hooks see. Returns the rows in the store.

    Give one of `files`, `documents`, `images`, `audio` and `samples`. The same call resumes an
    unfinished harvest, and one with more rows extends a finished one. Under torchrun the ranks
    share the work.

    Args:
        model: A module, or the Hugging Face name or folder of one.
        path: The store's folder, or its s3://, gs:// or az:// URL.
        hooks: Each is `[NAME=]MODULE[:input]`. In MODULE, `*` matches within one part of a name.
        files: `.txt` (a document a line), `.jsonl` or `.parquet` files, or folders of them.
        documents: Strings, lists of token ids or records, as in a dataset or a table.
        images: Files or folders, or a list of images. Beside `files` or `documents`, the field
            that has each record's image.
        audio: Likewise, for recordings.
        samples: Inputs that need no processor: a tensor, or a dataset of tensors or dicts of them.
        tokenizer: A Hugging Face tokenizer, or its name. Default: that of a model given by name.
        processor: That of images or audio, or its name. Default: the model's.
        target_field: For an encoder-decoder, the field whose tokens the decoder reads.
        field: The field of a record to read. Default: "text", else "input_ids", else "tokens".
        encoding: That of text files which are neither UTF-8 nor UTF-16.
        context: Tokens in a sequence; longer documents are split. Default: the model's, up to 1024.
        bos: Start each sequence with the BOS token, even if the tokenizer does not.
        no_special_tokens: Leave out the tokens that the tokenizer puts around a text.
        pack: Join documents into full sequences, with the BOS, or else the EOS, between them.
        shuffle_documents: A seed, with which documents are taken from all over the corpus.
        where: A filter, as for `Feed`. Only the rows that pass are stored, and counted.
        keep_field: Each is `[NAME=]FIELD`: a record's field to store as a column.
        feature_axis: For inputs that are not text, the axis of a hook's value that becomes a row.
        batch_size: Sequences or samples in a forward pass.
        max_rows: Stop after this many rows.
        device: Move the model there. "cuda" is this rank's GPU. So is "auto", a named model's
            default, if there is one.
        device_map: Spread a named model over this rank's GPUs, as `from_pretrained` does.
        revision: The branch, tag or commit of a model on the hub. For a module it is recorded.
        model_dtype: The type in which a named model computes. Default: that of its checkpoint.
        trust_remote_code: Let a named model run code from its repository.
        dtype: Store activations in this type. Default: the type that the model gives.
        quantize: As for `Writer`. Added hooks take the harvest's own, unless this is given.
        allow_nonfinite: Accept NaN and infinity.
        compression: As for `Writer`.
        chunk_rows: As for `Writer`.
        shard_rows: As for `Writer`. Ranks divide the work by shard.
        provenance: More JSON-safe facts to keep with the store.
        overwrite: Replace the store at `path` instead of resuming it.
        progress: Called with the rows written and the total, which is an estimate until the end of
            the corpus has been read.
        keep: As for `Writer`. Dropped rows are computed again for a follower that needs them.
        add: Add the arrays of `hooks` to a finished harvest. Text is read from the store itself,
            unless that lacks some of what the model read, as with `where`, `target_field`,
            `images` and `audio`: then give the harvest's corpus and options again.
    """
    if add and overwrite:
        raise InvalidArgumentError(f"give either {option('add')} or {option('overwrite')}")
    if images is not None and audio is not None:
        raise InvalidArgumentError(f"give either {option('images')} or {option('audio')}")
    medium, media = ("audio", audio) if images is None else ("images", images)
    settings = Settings(
        batch_size=batch_size,
        max_rows=max_rows,
        feature_axis=feature_axis,
        field=field,
        encoding=encoding,
        context=context,
        bos=bos,
        no_special_tokens=no_special_tokens,
        pack=pack,
        shuffle_documents=shuffle_documents,
        where=where,
        keep_field=keep_field,
        target_field=target_field,
        medium=None if media is None else medium,
    )
    options = WriteOptions.of(
        dtype, allow_nonfinite, compression, chunk_rows, shard_rows, provenance, keep, quantize
    )
    root = writable(path)
    needs_inputs = not add or settings.needs_corpus
    if not needs_inputs:
        if files is not None or documents is not None or tokenizer is not None:
            warn(f"with {option('add=True')} the stored tokens are used; leave out the corpus")
        files = documents = tokenizer = None
    alone = media if files is None and documents is None else None
    if needs_inputs and sum(x is not None for x in (files, documents, alone, samples)) != 1:
        raise InvalidArgumentError(
            "give exactly one of files=, documents= and samples=, or else images= or audio="
        )
    given = Given.of(files, documents, settings, media)
    _note_unused(settings, samples is not None, tokenizer is not None, processor is not None)
    tokenizer = tokenizer if samples is None else None

    loading = Loading(
        model, tokenizer, device, revision, model_dtype, trust_remote_code, device_map, processor
    )
    loaded = loading.load_model()
    module, team = loaded.value, current_team()
    chosen = resolve_hooks(module, hooks)
    with loading.running(module):
        text = None
        if needs_inputs and samples is None:
            text = TextInputs(module, chosen, loading, given, settings, options)
        if add:
            return add_hooks(module, root, chosen, samples, text, settings, options, team, progress)
        inputs: Inputs = text or SampleInputs(module, samples, settings)
        before = None if overwrite else found_at(root, team)
        job, options = _plan(root, before, loaded, chosen, inputs, settings, options, team)
        rows = write_job(root, job, options, overwrite=overwrite, team=team, progress=progress)
    inputs.note_unused()
    return rows


def _note_unused(settings: Settings, samples: bool, tokenizer: bool, processor: bool) -> None:
    """The flags say which of those were given."""
    for_text = ["tokenizer"] * tokenizer + settings.for_text()
    if processor and not settings.medium:
        no_effect("processor", f"it is for {option('images')} and {option('audio')}")
    if samples:
        for name in for_text:
            no_effect(name, "samples go to the model as they are")
        return
    if settings.has_tokens and settings.feature_axis is not None:
        no_effect("feature_axis", "a row of text holds all of its token's values")
    if settings.medium:
        of_tokens = (
            () if settings.has_tokens else ("tokenizer", "context", "bos", "no_special_tokens")
        )
        for name in ("field", *of_tokens):
            if name in for_text:
                no_effect(name, f"the model reads what {option(settings.medium)} names")


def _plan(
    root: str,
    before: NativeStore | None,
    model: Loaded,
    hooks: Sequence[Hook],
    inputs: Inputs,
    settings: Settings,
    options: WriteOptions,
    team: Team,
) -> tuple[HarvestJob, WriteOptions]:
    """The job that goes on from the store as it was found, and `options` with its provenance."""
    added = added_hooks(before).items()
    hooks = [hook for hook in hooks if not hook_specs([hook]).items() <= added]
    key = {
        "weights": models.fingerprint(model.value),
        "hooks": hook_specs(hooks),
        "batch_size": settings.batch_size,
        **inputs.key,
    }
    agreed(team, lambda: {**describe_open(key, options), "max_rows": settings.max_rows})
    target, hooks = resumable(root, before, model.value, hooks, key, options)
    job = inputs.job(target, key, hooks, team)
    if job.known > job.after.rows:
        require_own_arrays(target, job.labels)
    provenance = {
        "model": origin(model.value) or type(model.value).__name__,
        **({} if model.commit is None else {"revision": model.commit}),
        "hooks": hook_specs(hooks),
        **inputs.provenance,
        **options.provenance,
    }
    return job, dataclasses.replace(options, provenance=provenance)

"""`actfeed.harvest`."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import torch

from actfeed._core.arguments import no_effect, warn
from actfeed._harvest import corpus, models
from actfeed._harvest.adding import add_hooks
from actfeed._harvest.batchers import TextBatcher
from actfeed._harvest.earlier import (
    added_hooks,
    found_at,
    hook_specs,
    require_own_arrays,
    resumable,
)
from actfeed._harvest.hooks import resolve_hooks
from actfeed._harvest.job import HarvestJob
from actfeed._harvest.sample_job import SampleJob
from actfeed._harvest.samples import SampleBatcher
from actfeed._harvest.sequences import TokenStream
from actfeed._harvest.settings import DEFAULT_BATCH_SIZE, Settings
from actfeed._harvest.text_job import CorpusSize, TextJob
from actfeed._harvest.tokens import Splitter
from actfeed._hub import load_tokenizer, origin
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError
from actfeed_proto.spelling import option
from actfeed_storage.base.dtypes import float_name
from actfeed_storage.io.durable import local_root
from actfeed_storage.write.bulk import write_job
from actfeed_storage.write.job import agreed, describe_open
from actfeed_storage.write.rows import WriteOptions

_NAMED_FILES = 20  # Provenance is rewritten at every commit, so it stays small.


def harvest(
    model: torch.nn.Module | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    hooks: str | Iterable[str],
    files: corpus.Paths | None = None,
    documents: Any = None,
    samples: Any = None,
    tokenizer: Any = None,
    field: str | None = None,
    encoding: str | None = None,
    context: int | None = None,
    bos: bool = False,
    feature_axis: int | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    max_rows: int | None = None,
    device: torch.device | str | None = None,
    revision: str | None = None,
    model_dtype: object = None,
    trust_remote_code: bool = False,
    dtype: object = None,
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

    Give one of `files`, `documents` and `samples`. The same call resumes an unfinished harvest,
    and one with more rows extends a finished one. Under torchrun the ranks share the work.

    Args:
        model: A module, or the Hugging Face name or folder of one.
        path: The store's folder.
        hooks: Each is `[NAME=]MODULE[:input]`. In MODULE, `*` matches within one part of a name.
        files: `.txt` (a document a line), `.jsonl` or `.parquet` files, or folders of them.
        documents: Strings, lists of token ids or records, as in a dataset or a table.
        samples: Inputs that are not text: a tensor, or a dataset of tensors or dicts of them.
        tokenizer: A Hugging Face tokenizer, or its name. Default: that of a model given by name.
        field: The field of a record to read. Default: "text", else "input_ids", else "tokens".
        encoding: That of text files which are neither UTF-8 nor UTF-16.
        context: Tokens in a sequence; longer documents are split. Default: the model's, up to 1024.
        bos: Start each sequence with the BOS token, even if the tokenizer does not.
        feature_axis: For samples, the axis of a hook's value that becomes a row.
        batch_size: Sequences or samples in a forward pass.
        max_rows: Stop after this many rows.
        device: Move the model there. "cuda" is this rank's GPU. So is "auto", a named model's
            default, if there is one.
        revision: The branch, tag or commit of a model on the hub. For a module it is recorded.
        model_dtype: The type in which a named model computes. Default: that of its checkpoint.
        trust_remote_code: Let a named model run code from its repository.
        dtype: Store activations in this type. Default: the type that the model gives.
        allow_nonfinite: Accept NaN and infinity.
        compression: As for `Writer`.
        chunk_rows: As for `Writer`.
        shard_rows: As for `Writer`. Ranks divide the work by shard.
        provenance: More JSON-safe facts to keep with the store.
        overwrite: Replace the store at `path` instead of resuming it.
        progress: Called with the rows written and the total, which is an estimate until the end of
            the corpus has been read.
        keep: As for `Writer`. Dropped rows are computed again for a follower that needs them.
        add: Add the arrays of `hooks` to a finished harvest. Text is read from the store itself.
    """
    if add:
        if overwrite:
            raise InvalidArgumentError(f"give either {option('add')} or {option('overwrite')}")
        if files is not None or documents is not None or tokenizer is not None:
            warn(f"with {option('add=True')} the stored tokens are used; leave out the corpus")
        files = documents = tokenizer = None
    elif sum(given is not None for given in (files, documents, samples)) != 1:
        raise InvalidArgumentError("give exactly one of files=, documents= and samples=")
    settings = Settings(batch_size, context, bos, max_rows, field, encoding, feature_axis)
    options = WriteOptions.of(
        dtype, allow_nonfinite, compression, chunk_rows, shard_rows, provenance, keep
    )
    root = str(local_root(os.fspath(path)))
    paths = None if files is None else corpus.find_files(files)
    if samples is None and feature_axis is not None:
        no_effect("feature_axis", "a row of text holds all of its token's values")
    if samples is not None:
        for_text = {"tokenizer": tokenizer, "field": field, "encoding": encoding}
        for name, value in {**for_text, "context": context, "bos": bos or None}.items():
            if value is not None:
                no_effect(name, "samples go to the model as they are")
        tokenizer = None
    _note_unused_loading(model, tokenizer, revision, trust_remote_code)

    # Only what is loaded here is known to be at the commit that the hub's cache points to.
    commit, tokenizer_commit = revision, None
    tokenizer_revision = revision if tokenizer is None else None
    if not isinstance(model, torch.nn.Module):
        name = os.fspath(model)
        precision = None if model_dtype is None else float_name(model_dtype, "model_dtype")
        model = models.load_model(name, revision, precision, trust_remote_code)
        commit = models.cached_commit(name, revision)
        device = "auto" if device is None else device
        tokenizer = name if tokenizer is None and samples is None and not add else tokenizer
    elif model_dtype is not None:
        raise InvalidArgumentError("model_dtype is for a model given by name; cast the module")
    chosen = resolve_hooks(model, hooks)
    if isinstance(tokenizer, str | os.PathLike):
        name = os.fspath(tokenizer)
        tokenizer = load_tokenizer(name, tokenizer_revision, trust_remote_code)
        tokenizer_commit = models.cached_commit(name, tokenizer_revision)
    if device is not None:
        models.place(model, device)

    team = current_team()
    where = models.input_device(model)
    # Pinned memory and tensors made for plain "cuda" go to the thread's current GPU.
    with _evaluating(model), torch.cuda.device(where) if where.type == "cuda" else nullcontext():
        if add:
            return add_hooks(model, root, chosen, samples, settings, options, team, progress)
        before = None if overwrite else found_at(root, team)
        added = added_hooks(before).items()
        chosen = [hook for hook in chosen if not hook_specs([hook]).items() <= added]
        splitter = Splitter(model, tokenizer, settings) if samples is None else None
        key = {
            "weights": models.fingerprint(model),
            "hooks": hook_specs(chosen),
            "batch_size": batch_size,
            **(splitter.facts if splitter else {"feature_axis": feature_axis}),
        }
        agreed(team, lambda: {**describe_open(key, options), "max_rows": max_rows})
        target, chosen = resumable(root, before, model, chosen, key, options)
        made_by = {"tokenizer": origin(tokenizer), "tokenizer_revision": tokenizer_commit}
        cleared: dict[str, None] = {}
        used: set[str] = set()
        job: HarvestJob
        if splitter:
            if paths is None:
                texts = corpus.read_objects(documents, settings, used)
                size = CorpusSize(documents=corpus.count_documents(documents))
            else:
                texts = corpus.read_files(paths, settings, used)
                size = CorpusSize(characters=corpus.plain_bytes(paths))
            stream = TokenStream(texts, splitter, settings, team)
            batcher = TextBatcher(model, chosen, splitter.special, batch_size)
            job = TextJob(target, key, settings, stream, batcher, size, tokenizer, team)
            if splitter.makers != {None}:
                # A resumed store may name the model's tokenizer, so both facts are overwritten.
                cleared = dict.fromkeys(made_by)
                made_by = {"tokenizer": min(filter(None, splitter.makers))}
        else:
            job = SampleJob(target, key, settings, SampleBatcher(model, chosen, samples, settings))
        if job.known > job.after.rows:
            require_own_arrays(target)
        facts = {
            "model": origin(model) or type(model).__name__,
            "revision": commit,
            "hooks": hook_specs(chosen),
            **made_by,
            "context": key.get("context"),
            "corpus": None if paths is None else [str(file) for file in paths[:_NAMED_FILES]],
        }
        known = {name: value for name, value in facts.items() if value is not None}
        options = dataclasses.replace(
            options, provenance={**cleared, **known, **options.provenance}
        )
        rows = write_job(root, job, options, overwrite=overwrite, team=team, progress=progress)
    if splitter and field is not None and "field" not in used:
        no_effect("field", "the documents are not records with fields")
    if splitter and encoding is not None and "encoding" not in used:
        no_effect("encoding", "it is only for text files that have no byte-order mark")
    return rows


def _note_unused_loading(
    model: Any, tokenizer: Any, revision: str | None, trust_remote_code: bool
) -> None:
    if not isinstance(model, torch.nn.Module):
        if revision is not None and os.path.isdir(model):
            no_effect("revision", "the model is a folder")
        return
    if revision is not None:
        warn(
            "revision= is only recorded, as the model is already loaded; give the model by name "
            "to load that revision, or record it with provenance="
        )
    if trust_remote_code and not isinstance(tokenizer, str | os.PathLike):
        no_effect("trust_remote_code", "nothing is loaded by name")


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off, and leaves each module in the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training

"""`actfeed harvest`."""

import contextlib
import math
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import actfeed
from actfeed_cli import store_options as options
from actfeed_cli.terminal import complain, printable, progress_bar
from actfeed_proto.errors import Error, InvalidArgumentError

_LOOK_SECONDS, _LOG_SECONDS = 1.0, 60.0


def command(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face name or a folder.")],
    hook: Annotated[
        list[str],
        Option(
            metavar="[NAME=]MODULE[:input]",
            help="A module whose output, or input, to store. Repeat it, or use * for any layer.",
        ),
    ],
    output: Annotated[str, Option("--output", "-o", metavar="STORE", help="The store to write.")],
    text: Annotated[
        list[Path] | None,
        Option(
            metavar="PATH",
            help="A .txt (one document a line), .jsonl or .parquet file, or a folder of them. "
            "Repeat --text for each.",
        ),
    ] = None,
    dataset: Annotated[
        str | None, Option(help="A Hugging Face dataset's name or folder, instead of --text.")
    ] = None,
    images: Annotated[
        list[str] | None,
        Option(
            metavar="PATH|FIELD",
            help="Images: a folder or a file, repeated for more. With --dataset or --text, the "
            "field that has each record's image.",
        ),
    ] = None,
    audio: Annotated[
        list[str] | None, Option(metavar="PATH|FIELD", help="Recordings, as for --images.")
    ] = None,
    dataset_config: Annotated[str | None, Option(help="The dataset's configuration.")] = None,
    split: Annotated[str | None, Option(help="The dataset's split. Default: train.")] = None,
    field: Annotated[
        str | None,
        Option(help="The field of a record to read. Default: text, input_ids or tokens."),
    ] = None,
    target_field: Annotated[
        str | None, Option(help="For an encoder-decoder, the field that its decoder reads.")
    ] = None,
    encoding: Annotated[
        str | None, Option(help="That of files which are neither UTF-8 nor UTF-16.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="A name or folder. Default: the model's.")] = None,
    processor: Annotated[
        str | None, Option(help="That of images or audio: a name or folder. Default: the model's.")
    ] = None,
    feature_axis: Annotated[
        int | None, Option(help="For images and audio, the axis of a value that becomes a row.")
    ] = None,
    context: Annotated[
        int | None,
        Option(help="Tokens in a sequence; longer documents are split. Default: up to 1024."),
    ] = None,
    bos: Annotated[bool, Option("--bos", help="Start every sequence with the BOS token.")] = False,
    no_special_tokens: Annotated[
        bool,
        Option("--no-special-tokens", help="Leave out the tokens that the tokenizer adds to text."),
    ] = False,
    pack: Annotated[
        bool, Option("--pack", help="Join documents into full sequences, with a separator between.")
    ] = False,
    shuffle_documents: Annotated[
        int | None, Option(metavar="SEED", help="Take documents from all over the corpus.")
    ] = None,
    where: Annotated[
        str | None, Option(metavar="FILTER", help="Store only the rows that pass, as for a feed.")
    ] = None,
    keep_field: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]FIELD",
            help="Store a record's field as a column: one value a document or a token. Repeat it.",
        ),
    ] = None,
    batch_size: Annotated[int, Option(help="Sequences in a forward pass.")] = 16,
    max_rows: Annotated[int | None, Option(help="Stop after this many rows.")] = None,
    device: Annotated[str | None, Option(help="Default: this rank's GPU, else the CPU.")] = None,
    device_map: Annotated[
        str | None,
        Option(metavar="auto", help="Spread a model that is too large for one GPU over several."),
    ] = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    model_dtype: Annotated[
        str | None, Option(help="The type to compute in. Default: the checkpoint's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the model run code from its repository.")
    ] = False,
    dtype: options.Dtype = None,
    quantize: options.Quantize = None,
    compression: options.Compression = "none",
    chunk_rows: options.ChunkRows = None,
    shard_rows: options.ShardRows = None,
    allow_nonfinite: options.AllowNonfinite = False,
    overwrite: options.Overwrite = False,
    keep: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="The most disk for activations, such as 200GiB. Rows that all followers have "
            "passed are dropped, and the harvest waits for the slowest.",
        ),
    ] = None,
    add: Annotated[
        bool, Option("--add", help="Add the hooks' arrays to a finished harvest, over its tokens.")
    ] = False,
) -> None:
    """Run a model over a corpus and store its activations.

    The same command resumes an unfinished harvest, and one with more rows extends a finished one.
    Under torchrun the ranks share the work.
    """
    needs_corpus = not add or bool(images or audio) or where is not None or target_field is not None
    corpora = bool(text) + (dataset is not None)
    if needs_corpus and (corpora or bool(images or audio)) != 1:
        raise InvalidArgumentError(
            "name the corpus with either --text FILE or --dataset NAME, or else with --images or "
            "--audio"
        )
    from actfeed._core.arguments import no_effect
    from actfeed._harvest.corpus import open_dataset
    from actfeed._harvest.job import AtLeast

    corpus: dict[str, Any] = {"files": text or None}
    if dataset is not None and not needs_corpus:
        no_effect("dataset", "--add uses the stored tokens")
    elif dataset is not None:
        origin = {"dataset": dataset, "config": dataset_config, "split": split or "train"}
        documents = open_dataset(dataset, dataset_config, split)
        corpus = {"documents": documents, "provenance": {"corpus": origin}}
    else:
        for name, value in (("dataset_config", dataset_config), ("split", split)):
            if value is not None:
                no_effect(name, "the corpus comes from --text" if text else "there is no --dataset")
    for name, values in (("images", images), ("audio", audio)):
        corpus[name] = values[0] if values and len(values) == 1 else values or None
    # The bars of Hugging Face's loaders would be drawn across this one.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    leads = os.environ.get("RANK", "0") == "0"
    remark = _KeepStatus(output, shown=leads)
    with progress_bar("Harvesting rows", hidden=not leads, remark=remark) as move_bar:

        def progress(done: int, total: int) -> None:
            move_bar(done, None if isinstance(total, AtLeast) else total)

        rows = actfeed.harvest(
            model,
            output,
            hooks=hook,
            tokenizer=tokenizer,
            processor=processor,
            feature_axis=feature_axis,
            field=field,
            target_field=target_field,
            encoding=encoding,
            context=context,
            bos=bos,
            no_special_tokens=no_special_tokens,
            pack=pack,
            shuffle_documents=shuffle_documents,
            where=where,
            keep_field=keep_field or (),
            batch_size=batch_size,
            max_rows=max_rows,
            device=device,
            device_map=device_map,
            revision=revision,
            model_dtype=model_dtype,
            trust_remote_code=trust_remote_code,
            dtype=dtype,
            quantize=quantize,  # type: ignore[arg-type]
            allow_nonfinite=allow_nonfinite,
            compression=None if compression == "none" else compression,  # type: ignore[arg-type]
            chunk_rows=chunk_rows,
            shard_rows=shard_rows,
            overwrite=overwrite,
            progress=progress,
            keep=keep,
            add=add,
            **corpus,
        )
    if leads:
        print(f"{printable(output)} holds {rows:,} rows")


class _KeepStatus:
    """Who waits for whom, as the store shows it. A log has no bar, so it gets a line a minute."""

    def __init__(self, store: str, *, shown: bool) -> None:
        self._store, self._text = store, ""
        self._look_at = self._log_at = 0.0 if shown else math.inf

    def __call__(self) -> str:
        from actfeed_storage.read.opening import open_store
        from actfeed_storage.write.keeping import keep_status

        if (now := time.monotonic()) >= self._look_at:
            self._look_at = now + _LOOK_SECONDS
            with contextlib.suppress(Error, OSError):  # The harvest itself reports any fault.
                store = open_store(self._store)
                if store.manifest and store.manifest.keep:
                    self._text = keep_status(store.files.location, store.manifest)
            if self._text and now >= self._log_at and not sys.stderr.isatty():
                self._log_at = now + _LOG_SECONDS
                complain("note", self._text)
        return self._text

"""`actfeed harvest`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import actfeed
from actfeed_cli import store_options as options
from actfeed_cli.terminal import printable, progress_bar
from actfeed_proto.errors import InvalidArgumentError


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
    dataset_config: Annotated[str | None, Option(help="The dataset's configuration.")] = None,
    split: Annotated[str | None, Option(help="The dataset's split. Default: train.")] = None,
    field: Annotated[
        str | None,
        Option(help="The field of a record to read. Default: text, input_ids or tokens."),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="That of files which are neither UTF-8 nor UTF-16.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="A name or folder. Default: the model's.")] = None,
    context: Annotated[
        int | None,
        Option(help="Tokens in a sequence; longer documents are split. Default: up to 1024."),
    ] = None,
    bos: Annotated[bool, Option("--bos", help="Start every sequence with the BOS token.")] = False,
    batch_size: Annotated[int, Option(help="Sequences in a forward pass.")] = 16,
    max_rows: Annotated[int | None, Option(help="Stop after this many rows.")] = None,
    device: Annotated[str | None, Option(help="Default: this rank's GPU, else the CPU.")] = None,
    revision: Annotated[str | None, Option(help="The model's branch, tag or commit.")] = None,
    model_dtype: Annotated[
        str | None, Option(help="The type to compute in. Default: the checkpoint's.")
    ] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Let the model run code from its repository.")
    ] = False,
    dtype: options.Dtype = None,
    compression: options.Compression = "none",
    chunk_rows: options.ChunkRows = None,
    shard_rows: options.ShardRows = None,
    allow_nonfinite: options.AllowNonfinite = False,
    overwrite: options.Overwrite = False,
) -> None:
    """Run a model over a corpus and store its activations.

    The same command resumes an unfinished harvest. Under torchrun the ranks share the work.
    """
    if bool(text) == (dataset is not None):
        raise InvalidArgumentError("name the corpus with either --text FILE or --dataset NAME")
    from actfeed._core.arguments import no_effect
    from actfeed._harvest.corpus import open_dataset

    corpus: dict[str, Any] = {"files": text}
    if dataset is not None:
        origin = {"dataset": dataset, "config": dataset_config, "split": split or "train"}
        documents = open_dataset(dataset, dataset_config, split)
        corpus = {"documents": documents, "provenance": {"corpus": origin}}
    else:
        for name, value in (("dataset_config", dataset_config), ("split", split)):
            if value is not None:
                no_effect(name, "the corpus comes from --text")
    # The bars of Hugging Face's loaders would be drawn across this one.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    leads = os.environ.get("RANK", "0") == "0"
    with progress_bar("Harvesting rows", hidden=not leads) as progress:
        rows = actfeed.harvest(
            model,
            output,
            hooks=hook,
            tokenizer=tokenizer,
            field=field,
            encoding=encoding,
            context=context,
            bos=bos,
            batch_size=batch_size,
            max_rows=max_rows,
            device=device,
            revision=revision,
            model_dtype=model_dtype,
            trust_remote_code=trust_remote_code,
            dtype=dtype,
            allow_nonfinite=allow_nonfinite,
            compression=None if compression == "none" else compression,  # type: ignore[arg-type]
            chunk_rows=chunk_rows,
            shard_rows=shard_rows,
            overwrite=overwrite,
            progress=progress,
            **corpus,
        )
    if leads:
        print(f"{printable(output)} holds {rows:,} rows")

"""A packed harvest, from text to a durable store, against the forward pass alone and SAELens."""

import argparse
import contextlib
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actfeed
from actfeed_storage.read.opening import open_store
from benchmarks.peers import environments
from benchmarks.report import Result, at_least, show

MODEL = "distilbert/distilgpt2"
LAYER = "transformer.h.2"
CONTEXT = 128
BATCH_SIZE = 16
_SAELENS_HOOKS = {"AutoModelForCausalLM": LAYER, "TransformerBridge": "blocks.2.hook_resid_post"}


class _Reached(Exception):
    """Ends the bare pass at the hooked layer, so that both sides run the same layers."""


def _stop(*_: object) -> None:
    raise _Reached


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _saelens_seconds(documents: list[str], tokens: np.ndarray, width: int) -> dict[str, float]:
    """For each of its ways to wrap a model. Each must cache the tokens that the harvest stored."""
    job = {"model": MODEL, "hooks": _SAELENS_HOOKS, "context": CONTEXT, "batch_size": BATCH_SIZE}
    job |= {"documents": documents, "rows": len(tokens), "width": width}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job))
        environments.run_module("saelens", "benchmarks.peers.saelens_cache", folder)
        for wrapper in _SAELENS_HOOKS:
            np.testing.assert_array_equal(np.load(Path(folder, f"{wrapper}.npy")), tokens)
        return json.loads(Path(folder, "result.json").read_text())


def run(batches: int = 48, repeats: int = 3, saelens: bool = False) -> list[Result]:
    model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = batches * BATCH_SIZE * CONTEXT
    paragraphs = [each for each in "\n\n".join(topics.values()).split("\n\n") if each.strip()]
    documents = paragraphs * (1 + rows // sum(len(each.split()) for each in paragraphs))

    def harvest(path: Path) -> None:
        actfeed.harvest(
            model,
            path,
            hooks=LAYER,
            documents=documents,
            tokenizer=tokenizer,
            pack=True,
            bos=True,
            context=CONTEXT,
            batch_size=BATCH_SIZE,
            max_rows=rows,
        )

    def forward(tokens: np.ndarray) -> None:
        with model.get_submodule(LAYER).register_forward_hook(_stop), torch.no_grad():
            for batch in torch.from_numpy(tokens).long().view(-1, BATCH_SIZE, CONTEXT):
                with contextlib.suppress(_Reached):
                    model(batch, use_cache=False)

    def one_turn() -> dict[str, float]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "acts.zarr")
            seconds = {"harvest": _seconds(lambda: harvest(path))}
            tokens = open_store(path).reader("token").read_rows(0, rows).copy()
        seconds["bare"] = _seconds(lambda: forward(tokens))
        return seconds | (_saelens_seconds(documents, tokens, width) if saelens else {})

    def against(other: str, name: str, target: float) -> Result:
        ours, theirs = ([turn[side] for turn in turns] for side in ("harvest", other))
        rates = (f"{rows / statistics.median(each):,.0f}" for each in (ours, theirs))
        detail = f"{' against '.join(rates)} rows/s; {MODEL} to {LAYER}, {rows:,} rows, CPU"
        ratio = statistics.median(np.divide(theirs, ours))
        return at_least(f"packed harvest / {name}", ratio, target, detail)

    width = model.config.hidden_size
    forward(np.zeros(BATCH_SIZE * CONTEXT, np.int64))
    turns = [one_turn() for _ in range(repeats)]  # So a slow spell of the machine falls on all.
    wrappers = _SAELENS_HOOKS if saelens else ()
    return [
        against("bare", "bare forward pass", 0.95),
        *(against(each, f"SAELens's cache runner, with {each}", 1) for each in wrappers),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.harvest", description=__doc__)
    parser.add_argument("--batches", type=int, default=48, help="of 2,048 tokens, in each sample")
    parser.add_argument("--repeats", type=int, default=3, help="samples of each")
    parser.add_argument(
        "--saelens", action="store_true", help="also SAELens, in an environment under .venv/peers"
    )
    show(run(**vars(parser.parse_args())))

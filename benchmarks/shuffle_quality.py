"""What shuffles and bits are worth: one SAE, trained for one epoch on real activations.

It is trained in several orders, and on quantised rows, and is always scored on exact rows. The
defaults take about twenty minutes on two cores. The stores are kept under build/ between runs.
"""

import argparse
import dataclasses
import functools
import json
import platform
import random
import re
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch

import actfeed
from benchmarks.peers.environments import interpreter
from benchmarks.report import Result, show
from examples.sae import TopKSAE

MODEL, LAYER = "distilbert/distilgpt2", "transformer.h.2"
TRAIN, HELD_OUT = "position > 0 and hash(doc) >= 0.1", "position > 0 and hash(doc) < 0.1"
DOCUMENT_CHARACTERS = 4000


@dataclass(frozen=True)
class Scale:
    rows: int = 400_000
    seeds: int = 3
    batch_size: int = 1024
    features: int = 1536
    k: int = 16
    windows: int = 8
    """The store's default window would hold all these rows, so an epoch is cut into this many."""
    only: str = ""
    """Try only the orders whose names match this regular expression."""
    folder: Path = Path(__file__).resolve().parents[1] / "build" / "shuffle_quality"


def documents() -> list[str]:
    """Prose and code, in a random order, so that stored order is not also sorted by subject."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = ("asyncio", "email", "http", "importlib", "json", "logging", "unittest", "xml")
    files = [*library.glob("*.py"), *(f for p in packages for f in (library / p).rglob("*.py"))]
    texts = [
        file.read_text("utf-8", "replace")[: 3 * DOCUMENT_CHARACTERS] for file in sorted(files)
    ]
    # Topics quote each other, and a repeated paragraph could be on both sides of the split.
    paragraphs = (paragraph for text in topics.values() for paragraph in text.split("\n\n"))
    texts.append("\n".join(dict.fromkeys(" ".join(text.split()) for text in paragraphs)))
    pieces = []
    for text in texts:
        # GPT-2 spends a token on each space of an indent.
        dense = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
        starts = range(0, len(dense), DOCUMENT_CHARACTERS)
        pieces += [dense[start : start + DOCUMENT_CHARACTERS] for start in starts]
    random.Random(0).shuffle(pieces)
    return pieces


def harvest(scale: Scale) -> Path:
    """A finished store is left as it is, and an unfinished one is resumed."""
    store = scale.folder / f"python{platform.python_version()}-{scale.rows}.zarr"
    scale.folder.mkdir(parents=True, exist_ok=True)
    print(f"harvesting {store}", file=sys.stderr)
    actfeed.harvest(
        MODEL,
        store,
        hooks=f"resid={LAYER}",
        documents=documents(),
        context=128,
        max_rows=scale.rows,
        dtype="float16",
    )
    return store


def quantized(store: Path, bits: int) -> Path:
    copy = store.with_suffix(f".{bits}-bits.zarr")
    command = ["convert", store, copy, "--quantize", str(bits)]
    subprocess.run([sys.executable, "-m", "actfeed_cli", *command], check=True, stdout=sys.stderr)
    return copy


def mixing_buffer(batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Shuffle two batches together, serve one, and keep the other to mix with the next."""
    incoming = iter(batches)
    kept = next(incoming)
    for batch in incoming:
        served, kept = torch.cat([kept, batch])[torch.randperm(2 * len(batch))].chunk(2)
        yield served
    yield kept


def saelens_buffer(buffer_rows: int, batches: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The rows in the order that SAELens's own code gives them, seeded from torch's generator."""
    stored = list(batches)
    rows, script = torch.cat(stored), Path(__file__).parent / "peers" / "saelens_order.py"
    sizes = len(rows), buffer_rows, len(stored[0]), torch.initial_seed()
    order = subprocess.check_output([interpreter("saelens"), "-P", script, *map(str, sizes)])
    return (rows[ids] for ids in json.loads(order))


def train(sae: TopKSAE, batches: Iterable[torch.Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(sae.parameters(), lr=2e-3, fused=True)
    # Constant, then down to zero over the last fifth, as SAEs are usually trained.
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, 5 * (1 - n / steps)))
    for x in batches:
        optimizer.zero_grad()
        (sae(x) - x).square().mean().backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def unexplained(sae: TopKSAE, x: torch.Tensor) -> float:
    error = sum((sae(part) - part).square().sum() for part in x.split(4096))
    return float(error / (x - x.mean(dim=0)).square().sum())


def run(scale: Scale | None = None) -> list[Result]:
    scale = scale or Scale()
    store = harvest(scale)
    options = {"batch_size": scale.batch_size, "dtype": torch.float32}
    with actfeed.Feed(store, where=TRAIN, normalize="standardize", **options) as whole:
        options["normalize"] = whole.factors
        with actfeed.Feed(store, where=HELD_OUT, shuffle=False, **options) as feed:
            held_out = torch.cat(list(feed))
        steps = whole.num_rows // scale.batch_size
        window = actfeed.Window(rows=-(-len(whole) // scale.windows) * scale.batch_size)
        # A feed holds two windows, so that is the same memory.
        online = functools.partial(saelens_buffer, 2 * window.rows)
        following = {"shuffle": window, "follow": True, "span_rows": scale.rows // 2}
        orders = {
            "stored order": ({"shuffle": False}, iter),
            "two-batch mixing buffer": ({"shuffle": False}, mixing_buffer),
            f"SAELens's buffer of {2 * window.rows:,} rows": ({"shuffle": False}, online),
            "following, in spans of half the store": (following, iter),
            f"windows of {window.rows:,} rows": ({"shuffle": window}, iter),
            "global order": ({"shuffle": "global"}, iter),
        }
        for bits in (8, 6, 4):
            orders[f"global order, {bits} bits"] = ({"shuffle": "global", "bits": bits}, iter)
        orders = {name: order for name, order in orders.items() if re.search(scale.only, name)}
        results = []
        for name, (order, mix) in orders.items():
            errors, source = [], quantized(store, order.pop("bits")) if "bits" in order else store
            for seed in range(scale.seeds):
                torch.manual_seed(seed)  # Every order starts from the same weights.
                sae = TopKSAE(held_out.shape[1], scale.features, scale.k)
                with actfeed.Feed(
                    source, where=TRAIN, seed=seed * bool(order["shuffle"]), **order, **options
                ) as feed:
                    train(sae, mix(feed.iter_steps(steps)), steps)
                errors.append(unexplained(sae, held_out))
                print(f"{name}, seed {seed}: {errors[-1]:.4f}", file=sys.stderr)
            detail = (
                f"{min(errors):.4f} to {max(errors):.4f} over {scale.seeds} seeds; {steps} steps "
                f"of {scale.batch_size:,}, {scale.features:,} features, k={scale.k}, "
                f"{len(held_out):,} rows held out"
            )
            label = f"variance unexplained, {name}"
            results.append(Result(label, statistics.mean(errors), "", None, detail))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    for field in dataclasses.fields(Scale):
        flag = "--" + field.name.replace("_", "-")
        parser.add_argument(flag, type=field.type, default=field.default, help=" ")
    show(run(Scale(**vars(parser.parse_args()))))

"""From text to features: harvest activations, serve them, and train a sparse autoencoder.

Run it with `make demo`. It takes about three minutes on two cores, and writes under build/demo.
"""

import json
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics

import torch
from rich.progress import Progress
from sae import TopKSAE

import actfeed

MODEL, LAYER = "distilbert/distilgpt2", "transformer.h.2"
FOLDER = Path(__file__).resolve().parents[1] / "build" / "demo"
FEATURES, K, BATCH_SIZE, STEPS = 2048, 16, 1024, 1200

# The first token of a sequence has many times the usual norm, so both sets leave it out. Rows of
# one document are alike, so the split is by document.
TRAIN = "position > 0 and hash(doc) >= 0.1"
HELD_OUT = "position > 0 and hash(doc) < 0.1"

ACTFEED = [sys.executable, "-m", "actfeed_cli"]  # The `actfeed` command of this environment.


def harvest(store: Path) -> None:
    """Store the model's activations on Python's help topics."""
    # Topics quote each other, and a repeated paragraph would be on both sides of the split.
    paragraphs = dict.fromkeys(
        " ".join(paragraph.split()) for text in topics.values() for paragraph in text.split("\n\n")
    )
    # Each paragraph is a document. Those of like length share a forward pass with little padding.
    documents = sorted((text for text in paragraphs if len(text) > 60), key=len)
    corpus = FOLDER / "help.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    source = [MODEL, "--hook", f"resid={LAYER}", "--text", corpus, "--context", "128"]
    output = ["--dtype", "float16", "--overwrite", "-o", store]
    subprocess.run([*ACTFEED, "harvest", *source, *output], check=True)


@contextmanager
def serve(store: Path) -> Iterator[str]:
    """Run a daemon on a free port for the length of a `with`, and give its address."""
    ports = ["--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    command = [*ACTFEED, "serve", f"acts={store}", *ports, "--memory", "1GiB"]
    with (
        open(FOLDER / "daemon.log", "w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as daemon,
    ):
        try:
            for line in daemon.stdout or ():
                if found := re.search(r"listening on ([^\s,]+)", line):
                    print(line, end="")
                    yield found[1]
                    return
            sys.exit(f"The daemon did not start; see {log.name}")
        finally:
            daemon.terminate()
            daemon.wait()


def train(sae: TopKSAE, feed: actfeed.Feed) -> None:
    optimizer = torch.optim.Adam(sae.parameters(), lr=2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    with Progress() as progress:
        task = progress.add_task("Training", total=STEPS)
        for x in feed.iter_steps(STEPS):  # [BATCH_SIZE, 768], shuffled afresh in each epoch.
            loss = (sae(x) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            status = f"Epoch {feed.epoch}, loss {loss.item():.3f}"
            progress.update(task, completed=feed.step, description=status)


@torch.no_grad()
def unexplained(sae: TopKSAE, feed: actfeed.Feed) -> float:
    """The share of the variance of the feed's rows that the reconstruction misses."""
    x = torch.cat(list(feed))
    return float((sae(x) - x).square().sum() / (x - x.mean(dim=0)).square().sum())


def show_features(sae: TopKSAE, feed: actfeed.Feed, count: int = 6) -> None:
    """Print the places that most excite a few features, and save a page of them all."""
    top = actfeed.top_examples(feed, sae.encode, k=12, features=FEATURES)
    # Features that fire everywhere, or hardly ever, are the least telling.
    telling = top[(top.density > 0.002) & (top.density < 0.03)]
    for feature in telling[telling.values[:, -1].argsort(descending=True)[:count]]:
        print(f"\nFeature {feature.features.item()} fires on {feature.density.item():.1%} of rows:")
        for before, token, after in actfeed.text_around(feed, feature.row_ids[0, :4]):
            print(f"  {before[-48:]:>48}[{token}]{after[:24]}")
    page = FOLDER / "features.html"
    top.save_html(page, title=f"{MODEL}, {LAYER}")
    print(f"\nSearch all {FEATURES} features in a browser: {page.as_uri()}")


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    store = FOLDER / "acts.zarr"
    print(f"1. Harvesting {LAYER} of {MODEL}", flush=True)
    harvest(store)

    print("\n2. Starting the daemon", flush=True)
    with (
        serve(store) as server,
        actfeed.Feed(
            "acts",
            server=server,
            arrays="resid",
            where=TRAIN,
            batch_size=BATCH_SIZE,
            normalize="standardize",
            dtype=torch.float32,
        ) as feed,
        actfeed.Feed(
            "acts",
            server=server,
            arrays="resid",
            where=HELD_OUT,
            normalize=feed.factors,  # Scaled exactly as the training rows are.
            dtype=torch.float32,
        ) as held_out,
    ):
        print(f"\n3. Training {FEATURES} features, {K} to a row, on {feed.num_rows:,} rows")
        torch.manual_seed(0)
        sae = TopKSAE(768, FEATURES, K)
        started = time.perf_counter()
        train(sae, feed)
        seconds, stats = time.perf_counter() - started, feed.stats()

        print(f"\n4. Results on {held_out.num_rows:,} held-out rows")
        print(f"Reconstruction error  {unexplained(sae, held_out):.1%} of the variance")
        print(f"Training speed        {stats['rows'] / seconds:,.0f} rows a second")
        print(f"Waiting for data      {stats['wait_seconds'] / seconds:.2%} of the time")
        print(f"Transport             {stats['transport']}")
        show_features(sae, held_out)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` stops the daemon too.
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except subprocess.CalledProcessError as error:  # The command has said what went wrong.
        sys.exit(error.returncode)

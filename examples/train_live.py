"""Harvests distilgpt2 and trains an SAE at the same time, on a disk far smaller than the data.

    python examples/train_live.py

It takes about two minutes on two cores. Without --text, the corpus is Python's help topics.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from sae import TopKSAE

import actfeed

ACTFEED = [sys.executable, "-m", "actfeed_cli"]  # The `actfeed` command of this environment.


def train(store: Path, args: argparse.Namespace) -> None:
    with actfeed.Feed(
        store,
        follow=True,
        where="position > 0",
        batch_size=args.batch_size,
        normalize="standardize",
        dtype=torch.float32,
        timeout=600,  # The model may have to be downloaded before the store appears.
    ) as feed:
        sae = TopKSAE(feed.gather([]).shape[1], features=2048, k=16)
        optimizer = torch.optim.Adam(sae.parameters(), lr=2e-3)
        for step, x in enumerate(feed, 1):
            loss = (sae(x) - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 20 == 0:
                print(f"step {step}, loss {loss.item():.3f}", flush=True)
        print(f"trained on {feed.num_rows:,} rows", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layer", default="transformer.h.2")
    parser.add_argument("--text", type=Path, help="a corpus file or folder")
    parser.add_argument("--keep", default="48MiB", help="the most disk for activations")
    parser.add_argument("--batch-size", type=int, default=512)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store, corpus = Path(folder, "live.zarr"), args.text or Path(folder, "help.txt")
        if not args.text:
            corpus.write_text(
                "\n".join(" ".join(text.split()) for text in topics.values()), "utf-8"
            )
        source = [args.model, "--hook", f"resid={args.layer}", "--text", corpus]
        with subprocess.Popen(
            [*ACTFEED, "harvest", *source, "-o", store, "--keep", args.keep]
        ) as harvest:
            try:
                train(store, args)
            except BaseException:
                harvest.kill()  # It would wait for this follower to come back.
                raise
        subprocess.run([*ACTFEED, "info", store], check=True)


if __name__ == "__main__":
    main()

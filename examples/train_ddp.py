"""Trains a TopK SAE under DDP, and carries on from its last checkpoint when it is run again.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py acts.zarr checkpoints/

It uses NCCL on GPUs and gloo without them. The number of ranks may change between runs.
"""

import argparse
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from sae import TopKSAE
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import actfeed


class Training:
    """The model and its optimiser, in the form that a checkpoint takes."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def checkpoints(folder: Path) -> list[Path]:
    """The complete ones, oldest first: `.metadata` is the last file that a save writes."""
    return sorted(path.parent for path in folder.glob("step-*/.metadata"))


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace, device: torch.device) -> None:
    with actfeed.Feed(
        args.source,
        server=args.server,
        arrays=args.array,
        where=args.where,
        batch_size=args.batch_size,
        normalize="mean_norm_sqrt_d",
        dtype=torch.float32,
        device=device,
        follow=args.follow,
        timeout=args.timeout,
    ) as feed:
        torch.manual_seed(0)
        sae = TopKSAE(feed.gather([]).shape[-1], args.features, args.k).to(device)
        model = DistributedDataParallel(sae)
        optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
        state = {"training": Training(model, optimizer), "feed": feed}
        if saved := checkpoints(args.checkpoints):
            dcp.load(state, checkpoint_id=saved[-1])
            report(f"resumed at step {feed.step}")

        for x in feed.iter_steps(until=args.steps):
            # DDP averages over ranks, whose slices may differ by a row, so weigh rows equally.
            loss = (model(x) - x).square().sum() * feed.world_size / args.batch_size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if feed.step % args.save_every == 0 or feed.step == args.steps:
                dcp.save(state, checkpoint_id=args.checkpoints / f"step-{feed.step:012}")
                report(f"saved step {feed.step}, loss {loss.item():.4g} on rank 0")
                for old in checkpoints(args.checkpoints)[:-2] if feed.rank == 0 else ():
                    shutil.rmtree(old)


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", help="a store's path, or its name on --server")
    parser.add_argument("checkpoints", type=Path, help="a folder that all ranks share")
    parser.add_argument("--server", action="append", help="a daemon; repeat it for replicas")
    parser.add_argument("--array", help="needed if the store has several activation arrays")
    parser.add_argument("--where", help='a filter over the rows, such as "position > 0"')
    parser.add_argument("--follow", action="store_true", help="train while the store is written")
    parser.add_argument("--timeout", type=float, help="seconds to wait for a daemon or a writer")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--save-every", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4096, help="over all ranks")
    parser.add_argument("--features", type=int, default=16_384)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--lr", type=float, default=3e-4)
    return parser.parse_args(arguments)


def main() -> None:
    args, device = parse(), torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Trains a TopK SAE with Ray Train, which goes back to the last checkpoint when a worker dies.

    python examples/train_ray.py /shared/acts.zarr /shared/runs/sae --workers 8 --gpu

It joins the cluster that RAY_ADDRESS names, or starts Ray on this host. Every node must see the
store, the run's folder and this one. Run it again to carry on, with any number of workers.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from sae import TopKSAE

import actfeed


def train(config: dict[str, argparse.Namespace]) -> None:
    args = config["args"]
    # Ray has made the process group by now, so the feed knows this worker's slice.
    with actfeed.Feed(
        args.source,
        server=args.server,
        arrays=args.array,
        where=args.where,
        batch_size=args.batch_size,
        normalize="mean_norm_sqrt_d",
        dtype=torch.float32,
        device=ray.train.torch.get_device(),
    ) as feed:
        torch.manual_seed(0)
        sae = TopKSAE(feed.gather([]).shape[-1], args.features, args.k)
        model = ray.train.torch.prepare_model(sae)
        optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
        parts = {"sae": sae, "optimizer": optimizer, "feed": feed}
        if checkpoint := ray.train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                for name, state in torch.load(Path(folder, "state.pt"), "cpu").items():
                    parts[name].load_state_dict(state)
            print(f"resumed at step {feed.step}")

        for x in feed.iter_steps(until=args.steps):
            # DDP averages over workers, whose slices may differ by a row, so weigh rows equally.
            loss = (model(x) - x).square().sum() * feed.world_size / args.batch_size
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if feed.step % args.save_every == 0 or feed.step == args.steps:
                with tempfile.TemporaryDirectory() as folder:
                    checkpoint = None
                    if feed.rank == 0:  # Every worker's states are the same, the feed's too.
                        states = {name: part.state_dict() for name, part in parts.items()}
                        torch.save(states, Path(folder, "state.pt"))
                        checkpoint = ray.train.Checkpoint.from_directory(folder)
                    metrics = {"step": feed.step, "loss": loss.item()}
                    ray.train.report(metrics, checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a TopK SAE with Ray Train.")
    parser.add_argument("source", help="a store's absolute path or URL, or its name on --server")
    parser.add_argument("run", type=Path, help="a folder for the checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--server", action="append", help="a daemon; repeat it for replicas")
    parser.add_argument("--array", help="needed if the store has several activation arrays")
    parser.add_argument("--where", help='a filter over the rows, such as "position > 0"')
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--save-every", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=4096, help="over all workers")
    parser.add_argument("--features", type=int, default=16_384)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--lr", type=float, default=3e-4)
    args = parser.parse_args()
    run = args.run.resolve()
    result = ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"args": args},
        scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=ray.train.RunConfig(
            name=run.name,
            storage_path=str(run.parent),
            failure_config=ray.train.FailureConfig(max_failures=3),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    print(f"step {result.metrics['step']} is saved in {result.checkpoint.path}")


if __name__ == "__main__":
    main()

"""Train one of sparsify's sparse coders: an SAE, or with --target a skip transcoder.

python examples/trainers/train_sparsify.py acts.zarr resid -o run
python examples/trainers/train_sparsify.py acts.zarr mlp_in --target mlp_out -o run

sparsify's `Trainer` runs the language model itself and cannot be given activations, so the loop is
here. `SparseCoder.load_from_disk` reads the result, which takes rows as they are stored.
"""

import argparse
from pathlib import Path

import torch
from sparsify import SparseCoder, SparseCoderConfig

import actfeed


@torch.no_grad()
def centred_coder(feed: actfeed.Feed, args: argparse.Namespace) -> SparseCoder:
    """A new coder whose biases start from the means of the selected rows."""
    mean_in, mean_out = (
        torch.tensor(feed.moments(name, sample=65_536).mean, dtype=torch.float32).to(args.device)
        for name in (args.array, args.target or args.array)
    )
    transcode = args.target is not None
    config = SparseCoderConfig(
        expansion_factor=args.expansion, k=args.k, transcode=transcode, skip_connection=transcode
    )
    coder = SparseCoder(len(mean_in), config, args.device)
    coder.b_dec.copy_(mean_out)
    if transcode:  # An SAE subtracts `b_dec` from its input, and a transcoder does not.
        coder.encoder.bias.sub_(coder.encoder(mean_in))
    return coder


def train(coder: SparseCoder, feed: actfeed.Feed, steps: int, lr: float) -> None:
    optimizer = torch.optim.Adam(coder.parameters(), lr=lr)
    unit_norm = not coder.cfg.transcode
    for batch in feed.iter_steps(steps):
        unexplained = coder(batch["x"], batch.get("y")).fvu
        optimizer.zero_grad()
        unexplained.backward()
        if unit_norm:
            coder.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        if unit_norm:
            coder.set_decoder_norm_to_unit_norm()
        if feed.step % 100 == 0:
            print(f"step {feed.step}: {unexplained.item():.1%} of the variance is unexplained")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a sparse coder of sparsify.")
    parser.add_argument("store")
    parser.add_argument("array")
    parser.add_argument("--target", help="an array of the same width, to predict from the first")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--expansion", type=int, default=32)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--where")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    with actfeed.Feed(
        args.store,
        arrays={"x": args.array, "y": args.target} if args.target else {"x": args.array},
        batch_size=args.batch_size,
        where=args.where,
        device=args.device,
        dtype=torch.float32,
    ) as feed:
        coder = centred_coder(feed, args)
        train(coder, feed, args.steps, args.lr)
    coder.save_to_disk(args.output)


if __name__ == "__main__":
    main()

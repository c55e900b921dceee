"""Trains a cross-layer transcoder: features read one MLP's input, and predict it and later MLPs.

    actfeed harvest distilbert/distilgpt2 --text corpus.txt -o mlps.zarr \\
        --hook "transformer.h.*.mlp:input" --hook "transformer.h.*.mlp"
    python examples/train_cross_layer.py mlps.zarr \\
        "transformer.h.*.mlp.input" "transformer.h.*.mlp" --where "position > 0" -o run
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import actfeed


class CrossLayerTranscoder(nn.Module):
    """Predicts `[rows, layers, d_out]` from `[rows, layers, d_in]`, with k features a layer."""

    def __init__(self, layers: int, d_in: int, d_out: int, features: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.encoder = nn.Parameter(torch.randn(layers, d_in, features) / d_in**0.5)
        self.encoder_bias = nn.Parameter(torch.zeros(layers, features))
        # One for each output layer, with a direction for every feature up to that layer.
        self.decoders = nn.ParameterList(
            torch.zeros((layer + 1) * features, d_out) for layer in range(layers)
        )
        self.decoder_bias = nn.Parameter(torch.zeros(layers, d_out))

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Strengths and feature numbers, both `[rows, layers * k]`. Numbers run on over layers."""
        layers, features = self.encoder_bias.shape
        strengths = torch.einsum("bld,ldf->blf", x, self.encoder) + self.encoder_bias
        values, indices = strengths.topk(self.k, sorted=False)
        firsts = features * torch.arange(layers, device=x.device)
        return values.relu().flatten(1), (indices + firsts[:, None]).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        values, indices = self.encode(x)
        outputs = []
        for layer, decoder in enumerate(self.decoders):
            seen = (layer + 1) * self.k
            outputs.append(
                nn.functional.embedding_bag(
                    indices[:, :seen], decoder, per_sample_weights=values[:, :seen], mode="sum"
                )
            )
        return torch.stack(outputs, dim=1) + self.decoder_bias


def train(feed: actfeed.Feed, args: argparse.Namespace) -> CrossLayerTranscoder:
    x, y = feed.gather([]).values()
    if x.shape[1] != y.shape[1]:
        raise SystemExit(
            f"There are {x.shape[1]} inputs but {y.shape[1]} outputs; give one a layer"
        )
    model = CrossLayerTranscoder(*x.shape[1:], y.shape[2], args.features, args.k).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
    for batch in feed.iter_steps(args.steps):
        # Every output has variance 1, so this is the share of it that each layer leaves.
        unexplained = (model(batch["x"]) - batch["y"]).square().mean(dim=(0, 2))
        optimizer.zero_grad()
        unexplained.sum().backward()
        optimizer.step()
        if feed.step % 100 == 0:
            print(f"step {feed.step}, unexplained:", *(f"{u:.0%}" for u in unexplained.tolist()))
    return model


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a cross-layer transcoder.")
    parser.add_argument("store")
    parser.add_argument("inputs", help="a glob that matches each layer's MLP input")
    parser.add_argument("outputs", help="a glob that matches each layer's MLP output")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--features", type=int, default=4096, help="in each layer")
    parser.add_argument("--k", type=int, default=16, help="active features in each layer")
    parser.add_argument("--lr", type=float, default=4e-4)
    parser.add_argument("--where")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    with actfeed.Feed(
        args.store,
        arrays={"x": args.inputs, "y": args.outputs},
        # Each layer gets factors of its own, so that the largest does not rule the loss.
        normalize={"x": "mean_norm_sqrt_d", "y": "standardize"},
        batch_size=args.batch_size,
        where=args.where,
        device=args.device,
        dtype=torch.float32,
    ) as feed:
        model = train(feed, args)
        factors = {name: (each.shift, each.scale) for name, each in feed.factors.items()}
    args.output.mkdir(parents=True, exist_ok=True)
    torch.save({"model": model.state_dict(), "factors": factors}, args.output / "transcoder.pt")


if __name__ == "__main__":
    main()

"""Trains a TopK SAE in JAX, on every device of every process. Run it again to resume.

    python examples/train_jax.py acts.zarr run.npz --where "position > 0"

For several processes, add --distributed under Slurm, Open MPI or on TPUs. Elsewhere, give each
--coordinator HOST:PORT, --processes and its own --process. It needs jax and optax, and no torch.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import actfeed

Weights = dict[str, jax.Array]


def initial(d: int, features: int) -> Weights:
    directions = jax.random.normal(jax.random.key(0), (features, d))
    directions /= jnp.linalg.norm(directions, axis=1, keepdims=True)
    return {"encoder": directions, "decoder": directions, "bias": jnp.zeros(d)}


def loss_of(weights: Weights, x: jax.Array, k: int) -> jax.Array:
    values, indices = jax.lax.top_k((x - weights["bias"]) @ weights["encoder"].T, k)
    rebuilt = jnp.einsum("rk,rkd->rd", jax.nn.relu(values), weights["decoder"][indices])
    return jnp.square(rebuilt + weights["bias"] - x).sum(axis=1).mean()


def save(path: Path, state: Any, feed: actfeed.NumpyFeed) -> None:
    """Every process holds the same weights and the same feed state, so one of them saves."""
    if jax.process_index() == 0:
        unfinished = path.with_suffix(".part.npz")
        np.savez(unfinished, *jax.tree.leaves(state), feed=json.dumps(feed.state_dict()))
        unfinished.replace(path)


def load(path: Path, like: Any, feed: actfeed.NumpyFeed) -> Any:
    tree = jax.tree.structure(like)
    with np.load(path) as saved:
        feed.load_state_dict(json.loads(saved["feed"].item()))
        return tree.unflatten(saved[f"arr_{index}"] for index in range(tree.num_leaves))


def train(feed: actfeed.NumpyFeed, args: argparse.Namespace) -> None:
    mesh = Mesh(np.array(jax.devices()), ("rows",))
    over_devices = NamedSharding(mesh, PartitionSpec("rows"))
    optimizer = optax.adam(args.learning_rate)
    weights = initial(feed.gather([0]).shape[1], args.features)
    state = (weights, optimizer.init(weights))
    if args.checkpoint.exists():
        state = load(args.checkpoint, state, feed)

    @jax.jit(out_shardings=NamedSharding(mesh, PartitionSpec()))
    def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(weights, x.astype(jnp.float32), args.k)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    for rows in feed.iter_steps(until=args.steps):
        state, loss = step(state, jax.make_array_from_process_local_data(over_devices, rows))
        if feed.step % args.save_every == 0 or feed.step == args.steps:
            save(args.checkpoint, state, feed)
            if jax.process_index() == 0:
                print(f"step {feed.step}: loss {loss:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("store")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--array")
    parser.add_argument("--where")
    parser.add_argument("--server")
    parser.add_argument("--batch-size", type=int, default=4096)
    parser.add_argument("--features", type=int, default=4096)
    parser.add_argument("--k", type=int, default=32)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--distributed", action="store_true")
    parser.add_argument("--coordinator")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    args = parser.parse_args()

    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator, args.processes, args.process, cluster_detection_method="deactivate"
        )
    elif args.distributed:
        jax.distributed.initialize()
    with actfeed.NumpyFeed(
        args.store,
        server=args.server,
        arrays=args.array,
        where=args.where,
        batch_size=args.batch_size,
        normalize="unit_mean_squared_norm",
        dtype="bfloat16",
    ) as feed:
        train(feed, args)


if __name__ == "__main__":
    main()

"""What every way of installing actfeed must be able to do: write a store, serve it and stream it.

It runs outside the checkout, in an environment that has only actfeed and its dependencies. Its
argument names the kernels that should have been installed: C or NumPy.
"""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
import zarr

import actfeed
from actfeed_storage.kernels import loops

assert Path(actfeed.__file__).is_relative_to(sys.prefix), actfeed.__file__
assert sys.argv[1] == ("C" if loops.COMPILED else "NumPy")
rows = torch.randn(5000, 48).bfloat16()
with actfeed.Writer("own.zarr", "w") as writer:
    writer.append({"resid": rows, "doc": torch.arange(5000) // 50})
bits = rows.view(torch.uint16).numpy()
np.testing.assert_array_equal(zarr.open_group("own.zarr", mode="r")["resid"][:], bits)
zarr.create_array("other.zarr", data=rows.float().numpy(), chunks=(500, 48), overwrite=True)


def check(source, array, count=5000, **options):
    with actfeed.Feed(source, arrays=[array, "row_id"], batch_size=512, **options) as feed:
        batches = list(feed)
    ids = torch.cat([batch["row_id"] for batch in batches])
    assert ids.sort().values.tolist() == list(range(count))
    assert torch.equal(torch.cat([batch[array] for batch in batches]).float(), rows[ids].float())


check("own.zarr", "resid", 500, where="doc < 10")
serve = [Path(sys.executable).with_name("actfeed"), "serve", "own.zarr", "other.zarr"]
flags = ["--listen", "127.0.0.1:0", "--metrics", "off"]
with subprocess.Popen([*serve, *flags], stdout=subprocess.PIPE, text=True) as daemon:
    try:
        address = daemon.stdout.readline().split()[2].rstrip(",")
        check("own", "resid", 4000, server=address, transport="shm", subset=range(4000))
        check("other", "activations", server=address, transport="grpc")
    finally:
        daemon.terminate()
packages = ("torch", "numpy", "zarr", "protobuf", "grpcio")
versions = (f"{name} {version(name)}" for name in packages)
print(f"ok: {sys.argv[1]} kernels, Python", sys.version.split()[0], *versions)

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

from actfeed import Writer
from actfeed._torch.pieces import Pieces
from actfeed._torch.team import current_team
from actfeed_proto.errors import InvalidArgumentError
from actfeed_storage.read.opening import open_store
from actfeed_storage.write.team import ALONE
from tests.ranks import run_ranks
from tests.storage.write.helpers import SMALL, litter, read

FIELDS = {
    "global_shape": (70, 4),
    "global_offsets": [(45, 0), (0, 0), (0, 3)],
    "local_offsets": [(0, 0), (30, 1), (30, 0)],
    "local_sizes": [(25, 4), (45, 3), (45, 1)],
}


def test_pieces_go_to_their_places_and_padding_is_never_read(tmp_path):
    whole = torch.arange(280).reshape(70, 4).bfloat16()
    local = torch.full((80, 4), torch.nan, dtype=torch.bfloat16)
    local[:25], local[30:75, 1:], local[30:75, 0] = whole[45:], whole[:45, :3], whole[:45, 3]
    tagged = local.clone()
    vars(tagged).update(FIELDS)
    with Writer(tmp_path, **SMALL) as writer:
        writer.append({"x": Pieces(local, **FIELDS), "id": np.arange(70)})
        writer.append({"x": tagged, "id": np.arange(70, 140)})
    np.testing.assert_array_equal(read(tmp_path, "x").astype("f4"), whole.repeat(2, 1).float())
    assert read(tmp_path, "id").tolist() == list(range(140))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"local_sizes": [(25, 4)]}, "counts of pieces differ: .* local_sizes has 1"),
        ({"global_shape": (70,)}, "global_shape has 1 dimensions, but the local tensor has 2"),
        ({"local_offsets": [(0, 0), (30,), (30, 0)]}, r"local_offsets\[1\] has 1 dimensions"),
        ({"global_offsets": (45, 0)}, r"global_offsets\[0\] is 45"),
        ({"global_offsets": None}, "global_offsets is None"),
        ({"global_offsets": [(-1, 0), (0, 0), (0, 3)]}, "0 or more"),
        ({"global_shape": (70.0, 4)}, "one integer"),
        ({"global_shape": (69, 4)}, r"piece 0 at \[45:70, 0:4\] lies outside the global shape"),
        ({"local_offsets": [(0, 0), (30, 2), (30, 0)]}, "piece 1 .* outside the local shape"),
        ({"global_offsets": [(45, 0), (0, 0), (0, 2)]}, "piece 1 .* 2 .* overlap in the global"),
        ({"local_offsets": [(6, 0), (30, 1), (30, 0)]}, "overlap in the local"),
        ({"global_shape": (71, 4)}, r"gap: no piece covers index \[70, 0\]"),
    ],
)
def test_each_fault_is_refused_by_name(tmp_path, change, message):
    with Writer(tmp_path) as writer, pytest.raises(InvalidArgumentError, match=message):
        writer.append(Pieces(np.zeros((80, 4)), **{**FIELDS, **change}))
    assert open_store(tmp_path).rows == 0


def test_a_world_size_without_torchrun_is_explained(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert current_team() is ALONE
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InvalidArgumentError, match="lacks RANK"):
        current_team()


def write_from_a_subgroup(path):
    dist.new_group([0, 1])  # Rank 1 now belongs to more groups than rank 2.
    group = dist.new_group([1, 2])
    if dist.get_rank():
        half = np.full((5, 2), dist.get_rank())
        pieces = Pieces(half, (5, 4), [(0, 2 * dist.get_rank(group))], [(0, 0)], [(5, 2)])
        with torch.device("meta"), Writer(path, group=group) as writer:
            writer.append(pieces)
    assert current_team().share("x" * dist.get_rank()) == ["", "x", "xx"]


def test_a_subgroup_writes_whatever_other_groups_its_ranks_have_made(tmp_path):
    run_ranks(3, write_from_a_subgroup, tmp_path)
    assert read(tmp_path, "activations").tolist() == [[1, 1, 2, 2]] * 5


def join_without_torchrun(port):
    """As under srun, where rank 0 serves the rendezvous itself."""
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    assert current_team().share(rank) == [0, 1]
    dist.init_process_group("gloo")
    assert current_team().share(-rank) == [0, -1]


def test_a_program_makes_its_own_group_after_ranks_joined_by_their_environment():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    run_ranks(2, join_without_torchrun, str(port))


RANKS = """
import os, sys
import numpy as np, torch, torch.distributed as dist
from actfeed import Error, Writer
from actfeed._torch.pieces import Pieces
from actfeed._torch.team import current_team
from actfeed_storage.write.bulk import Job, write_job
from actfeed_storage.write.rows import WriteOptions

os.chdir(sys.argv[1])
team = current_team()
whole = torch.arange(800.0).reshape(200, 4)
job = Job(200, {}, lambda start, stop: iter([{"x": whole[start:stop].numpy()}]))
write_job("job", job, WriteOptions(chunk_rows=8, shard_rows=32), team=team)

def columns(width):
    local = whole[:, 2 * team.rank :][:, :2]
    return Pieces(local, (200, 4), [(0, 2 * team.rank)], [(0, 0)], [(200, width)])

assert not dist.is_initialized()
dist.init_process_group("gloo")
with Writer("pieces", group=dist.group.WORLD, chunk_rows=8, shard_rows=32) as writer:
    writer.append(columns(2))
    try:
        writer.append(columns(2 - team.rank))
    except Error as error:
        assert "gap" in str(error)
        writer.append(columns(2))
    assert writer.num_rows == 400

assert current_team(dist.new_group([0, 1])).share(team.rank) == [0, 1]
if team.rank:
    os._exit(0)
try:
    team.share(None)
except ConnectionError:
    open("noticed", "w").close()
"""


@pytest.mark.slow
def test_two_ranks_under_torchrun_share_stores_and_notice_a_death(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, *local, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    whole = np.arange(800.0).reshape(200, 4)
    np.testing.assert_array_equal(read(tmp_path / "job", "x"), whole)
    np.testing.assert_array_equal(read(tmp_path / "pieces", "activations"), [*whole, *whole])
    assert (tmp_path / "noticed").exists()
    assert litter(tmp_path) == []

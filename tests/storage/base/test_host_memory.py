import psutil
import pytest

from actfeed_storage.base.host_memory import cgroup_headroom, default_budget, slurm_limits


@pytest.mark.parametrize(
    ("most", "high", "left"), [("1000", "max", 750), ("max", "600", 350), ("1000", "600", 350)]
)
def test_either_limit_of_a_parent_cgroup_counts(tmp_path, most, high, left):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"max": most, "high": high, "current": "300", "stat": "anon 250\ninactive_file 50\n"}
    for name, text in files.items():
        (tmp_path / f"job/memory.{name}").write_text(text)
    assert min(cgroup_headroom("0::/job/step\n", tmp_path)) == left


@pytest.mark.parametrize(
    ("environ", "mebibytes"),
    [
        ({"SLURM_MEM_PER_NODE": "4096"}, [4096]),
        ({"SLURM_MEM_PER_NODE": "0"}, []),
        ({"SLURM_MEM_PER_CPU": "1000", "SLURM_CPUS_ON_NODE": "8"}, [8000]),
        ({"SLURM_MEM_PER_GPU": "1000", "SLURM_GPUS_ON_NODE": "2"}, [2000]),
        ({"SLURM_CPUS_ON_NODE": "8"}, []),
    ],
)
def test_slurm_states_a_nodes_memory_in_three_ways(environ, mebibytes):
    assert [limit >> 20 for limit in slurm_limits(environ)] == mebibytes


def test_the_default_budget_is_a_quarter_of_what_slurm_leaves(monkeypatch):
    used = psutil.Process().memory_info().rss >> 20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", str(used + 400))
    assert default_budget() == pytest.approx(100 << 20, rel=0.1)

"""How much memory this process may use, within its cgroups and its Slurm allocation."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
# Slurm gives its memory in MiB: for the node, or for each of the node's CPUs or GPUs.
_SLURM = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}


def default_budget() -> int:
    return available_memory() // 4


def available_memory() -> int:
    """The memory that this process could take now."""
    try:
        membership = Path("/proc/self/cgroup").read_text()
    except OSError:
        membership = ""
    used = psutil.Process().memory_info().rss
    slurm = (max(0, limit - used) for limit in slurm_limits(os.environ))
    return min([psutil.virtual_memory().available, *cgroup_headroom(membership, _CGROUPS), *slurm])


def slurm_limits(environ: Mapping[str, str]) -> Iterator[int]:
    """The job's memory on this node. Some clusters enforce it by polling, with no cgroup."""
    for size, count in _SLURM.items():
        factors = environ.get(size, ""), environ.get(count, "") if count else "1"
        if all(factor.isdecimal() and int(factor) for factor in factors):  # --mem=0 means all.
            yield int(factors[0]) * int(factors[1]) << 20


def cgroup_headroom(membership: str, mount: Path) -> Iterator[int]:
    """What is left under each memory limit from this process's cgroup up to the root."""
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            # Above memory.high the kernel does not kill a process, but slows it to a crawl.
            root, limits, usage = mount, ["memory.max", "memory.high"], "memory.current"
        elif "memory" in controllers.split(","):
            root, limits = mount / "memory", ["memory.limit_in_bytes"]
            usage = "memory.usage_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / part for part in (group, *group.parents)):
            for limit in limits:
                try:
                    left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                except (OSError, ValueError):  # No such level in this mount, or "max".
                    continue
                # The page cache counts as usage, but the kernel gives it up on demand.
                for kind in ("inactive_file", "active_file"):
                    left += int(stat.get(f"total_{kind}", stat.get(kind, 0)))
                yield max(0, left)

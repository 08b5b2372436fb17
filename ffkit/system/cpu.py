"""The number of worker processes that this machine supports."""

import os
from contextlib import suppress
from pathlib import Path

_WORKER_BYTES = 600 << 20


def count_usable_cores() -> int:
    """Return the worker count allowed by CPU affinity, and by a container's or Slurm job's quota and memory."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [core_count, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // _WORKER_BYTES]
    for group in _list_cgroup_directories():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if len(quota := _read_integers(*(group / name for name in names))) == 2 and quota[0] > 0:
                limits.append(-(-quota[0] // quota[1]))
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += [limit // _WORKER_BYTES for limit in _read_integers(group / name)]
    return max(1, min(limits))


def _list_cgroup_directories() -> list[Path]:
    """Return the directories of this process's cgroups and their parents, for cgroup v1 and v2."""
    groups: list[Path] = []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            path = Path(name.lstrip("/"))
            groups += [Path("/sys/fs/cgroup", controllers, group) for group in (path, *path.parents)]
    return groups


def _read_integers(*paths: Path) -> list[int]:
    """Return an empty list if a file is missing or contains `max`."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []

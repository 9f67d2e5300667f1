"""How many cores this process can count on."""

import math
import os
from pathlib import Path

# Each holds a container's share of the CPU and the period that it is of: cgroups 2, then cgroups 1.
_QUOTAS = (
    ("/sys/fs/cgroup/cpu.max",),
    ("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
)


def usable_cores() -> int:
    """The ranks on one machine start together, so each has its share."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    cores = min(visible, *map(_quota, _QUOTAS))
    return max(1, int(cores / (max(1, int(ranks)) if ranks.isdecimal() else 1)))


def _quota(files: tuple[str, ...]) -> float:
    try:
        share, period = map(int, " ".join(Path(file).read_text() for file in files).split())
    except (OSError, ValueError):  # no such file, or "max"
        return math.inf
    return share / period if share > 0 else math.inf

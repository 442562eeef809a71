"""The host's memory that this process may still take, under whichever limit is tightest."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For versions 2 and 1: a group's limit, its use, and the part of that which the kernel can reclaim.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available() -> int:
    own = [*_cgroups(), *_process_limits()] if sys.platform == "linux" else []
    return max(0, min([psutil.virtual_memory().available, *own]))


def _cgroups() -> Iterator[int]:
    """A container's or a Slurm job's limit may be on any group above the process's own."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controller, group = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit, used, reclaimable = _FILES[controller]
        for level in (Path(group), *Path(group).parents):
            folder = CGROUPS / controller / level.relative_to("/")
            with suppress(OSError, ValueError):  # not mounted there, or its limit is "max"
                left = int((folder / limit).read_text()) - int((folder / used).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield left + int(stats.get(reclaimable, 0))


def _process_limits() -> Iterator[int]:
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
            yield limit - taken
    # Slurm may instead watch a job's memory, and end it. It gives MiB, and 0 for no limit.
    per_node, per_cpu, cpus = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if granted := per_node or per_cpu * cpus:
        yield (granted << 20) - used.rss

"""How many workers this machine can hold."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

LOG = logging.getLogger(__name__)
MIB = 2**20
RAY_BYTES = 900 * MIB  # its own processes and its object store
WORKER_BYTES = 300 * MIB  # before it loads a model
CACHES = 2  # of the size of --cache-mib: one for activations, and one for the shards of a fit
MODEL_COPIES = 4  # in a worker: the graph, an edited one, and the sessions of both
# The limit, the use, and the part of the use that the system can drop; for cgroup v2, then v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Capacity:
    cpus: int
    free_bytes: int

    def workers(self, model_bytes: int, cache_bytes: int, build_bytes: int) -> int:
        each = WORKER_BYTES + CACHES * cache_bytes + MODEL_COPIES * model_bytes + build_bytes
        LOG.info("%d CPUs and %d MiB are free; a worker takes %d MiB", self.cpus, self.free_bytes // MIB, each // MIB)
        return max(1, min(self.cpus, (self.free_bytes - RAY_BYTES - model_bytes) // each))


def capacity(root: Path = Path("/")) -> Capacity:
    """In a container, the system reports the whole machine, and only the cgroups tell our share of it."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [quota for group in _groups(root, "cpu") for quota in _cpu_quota(group)]
    rooms = [room for group in _groups(root, "memory") for room in _memory_left(group)]
    return Capacity(min([cpus, *quotas]), min([psutil.virtual_memory().available, *rooms]))


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, as the limits of each hold."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(place.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _cpu_quota(group: Path) -> Iterator[int]:
    match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
        case [quota, period] if quota.isdigit():
            yield math.ceil(int(quota) / int(period))


def _memory_left(group: Path) -> Iterator[int]:
    for limit_file, use_file, droppable in MEMORY_FILES:
        match _words(group / limit_file) + _words(group / use_file):
            case [limit, use] if limit.isdigit():
                words = _words(group / "memory.stat")
                yield int(limit) - int(use) + int(dict(zip(words[::2], words[1::2], strict=True)).get(droppable, 0))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []

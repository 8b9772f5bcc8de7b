"""A worker as a Ray actor. This module is light, as the process that only drives Ray imports it too."""

import pickle
import shutil
import socket
import tempfile
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from qbisect_workers.pool.protocol import Kinds, PoolError
from qbisect_workers.pool.scratch import hold, remove_unless_held
from qbisect_workers.runtimes.cpus import kinds_with
from qbisect_workers.runtimes.stopping import Stopped, stopped_when


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    node: str
    blob_cache: str  # unique, so that a blob cache made anew is known to be empty
    kinds: Kinds


class QbisectWorker:
    """It runs one task at a time. A second thread answers meanwhile."""

    def __init__(self, job: str, cache_bytes: int, toolchains: bytes) -> None:
        from threadpoolctl import threadpool_limits

        from qbisect_workers.tasks.worker import Worker

        threadpool_limits(1)  # the caller's Ray may allow more, and sums would then depend on that
        node = ray.get_runtime_context().get_node_id()
        blob_cache, self._hold = _held_blob_cache(session_folder() / "qbisect-blobs", f"{job}-{node[:8]}-")
        self._worker = Worker(blob_cache, cache_bytes, pickle.loads(toolchains))
        self._place = Place(node, str(blob_cache), node_kinds(self._worker.toolchains))
        self._stopped = -1

    def place(self) -> Place:
        return self._place

    def receive(self, key: str, offset: int, piece: bytes) -> None:
        try:
            self._worker.blob_cache.write(key, offset, piece)
        except FileNotFoundError:
            raise
        except OSError as error:
            raise PoolError(
                f"{socket.gethostname()} cannot store its inputs in {self._place.blob_cache}: {error.strerror}. "
                "Free some disk space there"
            ) from None

    def run(self, number: int, task: bytes) -> tuple[bytes, float] | None:
        """The result and its seconds. None if it was stopped."""
        from qbisect_workers.graph.weights import kept_in

        start = time.monotonic()
        try:
            with kept_in(self._worker.blob_cache.folder), stopped_when(lambda: self._stopped == number):
                return pickle.dumps(pickle.loads(task).run(self._worker), protocol=5), time.monotonic() - start
        except Stopped:
            return None

    def stop(self, number: int) -> None:
        self._stopped = number

    def clear(self) -> None:
        shutil.rmtree(self._place.blob_cache, ignore_errors=True)


def own_node() -> dict[str, Any]:
    own = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == own)


def node_kinds(resources: Collection[str]) -> Kinds:
    return kinds_with(own_node()["Resources"].keys() & resources)


def session_folder() -> Path:
    """Ray's own folder on this node. It holds the folder of Ray's sockets."""
    return Path(own_node()["RayletSocketName"]).parents[1]


def _held_blob_cache(caches: Path, prefix: str) -> tuple[Path, object]:
    """The job's blob cache on this node, and its lock. Those of dead jobs are removed."""
    caches.mkdir(mode=0o700, exist_ok=True)
    with FileLock(caches.with_suffix(".lock")):
        own = next(caches.glob(f"{prefix}*"), None) or Path(tempfile.mkdtemp(prefix=prefix, dir=caches))
        lock = hold(own)
        for blob_cache in caches.iterdir():
            remove_unless_held(blob_cache)
    return own, lock

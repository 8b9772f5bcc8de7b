"""A pool of Ray actors that runs tasks. A lost worker or node costs the tasks that it was running, which run again."""

import logging
import shutil
import socket
import tempfile
import time
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qbisect_workers.graph import weights
from qbisect_workers.pool.protocol import Blobs, Done, Offering, PoolError, kinds_of
from qbisect_workers.pool.scratch import hold, remove_unless_held
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.worker import Task, Worker, resource_of

LOG = logging.getLogger(__name__)
PIECE_BYTES = 32 * 2**20
MOST_ATTEMPTS = 6  # a task that keeps losing its worker is what kills it
CPU_SHARE = 0.5  # what a worker reserves, so that a second job starts at once and the two share the cores
TOOLCHAIN_SHARE = 0.001
TOOLCHAIN_WAIT_S = 180  # for a cluster to replace its last node with the toolchain
CLEAR_WAIT_S = 2


@dataclass(frozen=True)
class Place:
    """Where a worker runs."""

    node: str
    blob_cache: str  # unique, so that a blob cache made anew is known to be empty
    resources: frozenset[str]


class QbisectWorker:
    def __init__(self, job: str, cache_bytes: int, toolchains: Sequence[ToolchainSpec]) -> None:
        node = ray.get_runtime_context().get_node_id()
        blob_cache = _hold_blob_cache(session_folder() / "qbisect-shelves", f"{job}-{node[:8]}-")
        self._place = Place(node, str(blob_cache), frozenset(own_node()["Resources"]))
        self._worker = Worker(blob_cache, cache_bytes, toolchains)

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

    def run(self, task: Task) -> tuple[Any, float]:
        start = time.monotonic()
        with weights.kept_in(self._worker.blob_cache.folder):
            return task.run(self._worker), time.monotonic() - start

    def clear(self) -> None:
        shutil.rmtree(self._place.blob_cache, ignore_errors=True)


@dataclass(eq=False)
class WorkerSlot:
    """One share of the pool, and the actor that now fills it."""

    wanted_node: str
    resources: frozenset[str]  # those of that node, of the toolchains
    actor: Any = None
    place: Place | None = None  # known once the actor has started
    failures: int = 0  # since it last finished a task


class Pool(Offering):
    def __init__(self, catalog: Blobs, size: int | None, cache_bytes: int, toolchains: Sequence[ToolchainSpec]) -> None:
        self._catalog = catalog
        self._actors = ray.remote(QbisectWorker)
        self._arguments = (uuid.uuid4().hex[:12], cache_bytes, toolchains)
        self._delivered: dict[str, set[str]] = defaultdict(set)  # by blob cache
        self._idle: dict[WorkerSlot, Place] = {}
        self._busy: dict[ray.ObjectRef, tuple[WorkerSlot, int | None]] = {}  # None: it is asked for its place
        self._worker_slots = _worker_slots(size, frozenset(toolchain.resource for toolchain in toolchains))
        self.resources = {name for worker_slot in self._worker_slots for name in worker_slot.resources}
        for worker_slot in self._worker_slots:
            self._fill(worker_slot)

    @property
    def size(self) -> int:
        return len(self._worker_slots)

    def run(self, tasks: Sequence[Task]) -> Iterator[Done]:
        """Results in the order in which they finish."""
        for reference, (worker_slot, index) in list(self._busy.items()):
            if index is not None:  # from a call that was abandoned: its result must not pass for one of these
                del self._busy[reference]
                self._call(worker_slot)
        if tasks:
            LOG.info("Tasks: %s", kinds_of(tasks))
        waiting, attempts, left = deque(range(len(tasks))), Counter[int](), len(tasks)
        last_hope = time.monotonic()
        while left:
            self._dispatch(tasks, waiting)
            ready, _ = ray.wait(list(self._busy), timeout=1)
            if ready or not (lost := self._lost_resources()):
                last_hope = time.monotonic()
            elif time.monotonic() > last_hope + TOOLCHAIN_WAIT_S:
                raise PoolError(f"The cluster has lost its last node with the resource {min(lost)}. Start one")
            for reference in ready:
                worker_slot, index = self._busy.pop(reference)
                try:
                    answer = ray.get(reference)
                except RayError as error:
                    if index is not None:
                        attempts[index] += 1
                        waiting.appendleft(index)
                    self._replace(worker_slot, error, 0 if index is None else attempts[index])
                    continue
                if index is None:
                    worker_slot.place = self._idle[worker_slot] = answer
                    continue
                assert worker_slot.place
                done = Done(index, answer[0], worker_slot.place.node, answer[1])
                self._idle[worker_slot], worker_slot.failures, left = worker_slot.place, 0, left - 1
                self._dispatch(tasks, waiting)
                yield done

    def close(self) -> None:
        """A blob cache whose workers are all too busy to clear it is left to the node's next job."""
        clearing = [worker_slot.actor.clear.remote() for worker_slot in self._worker_slots if worker_slot.place]
        with suppress(RayError):
            ray.wait(clearing, num_returns=len(clearing), timeout=CLEAR_WAIT_S)
        for worker_slot in self._worker_slots:
            ray.kill(worker_slot.actor)

    def _fill(self, worker_slot: WorkerSlot) -> None:
        actor = self._actors.options(
            num_cpus=CPU_SHARE,
            resources=dict.fromkeys(worker_slot.resources, TOOLCHAIN_SHARE),
            scheduling_strategy=NodeAffinitySchedulingStrategy(worker_slot.wanted_node, soft=True),
        )
        worker_slot.actor, worker_slot.place = actor.remote(*self._arguments), None
        self._call(worker_slot)

    def _call(self, worker_slot: WorkerSlot) -> None:
        """The worker slot gets work once its actor has answered."""
        self._busy[worker_slot.actor.place.remote()] = (worker_slot, None)

    def _replace(self, worker_slot: WorkerSlot, error: RayError, task_attempts: int) -> None:
        """Raises the error of a task that failed by itself, and one for a loss that keeps coming back."""
        if isinstance(error, RayTaskError) and not _is_loss(error.cause, worker_slot):
            self._call(worker_slot)
            raise error.cause from error
        LOG.info("A worker was lost: %s", error)
        worker_slot.failures += 1
        ray.kill(worker_slot.actor)
        self._fill(worker_slot)
        if max(worker_slot.failures, task_attempts) >= MOST_ATTEMPTS:
            raise PoolError("Workers keep dying. If memory is short, lower --workers or --cache-mib") from error
        # Others may have gone with it, and a task would use up its attempts on them.
        while self._idle:
            self._call(self._idle.popitem()[0])

    def _lost_resources(self) -> set[str]:
        """What the cluster no longer has, if nothing runs and the workers that are left wait for it."""
        if any(index is not None for _, index in self._busy.values()):
            return set()
        offered = {name for node in ray.nodes() if node["Alive"] for name in node["Resources"]}
        return {name for worker_slot, _ in self._busy.values() for name in worker_slot.resources} - offered

    def _dispatch(self, tasks: Sequence[Task], waiting: deque[int]) -> None:
        for worker_slot, place in list(self._idle.items()):
            index = next((i for i in waiting if resource_of(tasks[i]) in {None, *place.resources}), None)
            if index is None:
                continue
            del self._idle[worker_slot]
            try:
                self._deliver(worker_slot, self._delivered[place.blob_cache], tasks[index].blobs)
            except RayError as error:
                self._replace(worker_slot, error, 0)
                return
            waiting.remove(index)
            self._busy[worker_slot.actor.run.remote(tasks[index])] = (worker_slot, index)

    def _deliver(self, worker_slot: WorkerSlot, delivered: set[str], blobs: Sequence[str]) -> None:
        for key in blobs:
            if key not in delivered:
                content = self._catalog.read(key)
                if not key.startswith(weights.PREFIX):
                    self._deliver(worker_slot, delivered, weights.keys_in(content))
                for offset in range(0, max(len(content), 1), PIECE_BYTES):
                    ray.get(worker_slot.actor.receive.remote(key, offset, content[offset : offset + PIECE_BYTES]))
                delivered.add(key)


def _is_loss(cause: BaseException, worker_slot: WorkerSlot) -> bool:
    """A worker can outlive its node's files by a moment."""
    blob_cache = worker_slot.place.blob_cache if worker_slot.place else None
    return isinstance(cause, RayError) or (isinstance(cause, FileNotFoundError) and f"{blob_cache}/" in str(cause))


def own_node() -> dict[str, Any]:
    own = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == own)


def session_folder() -> Path:
    """Ray's own folder on this node. It holds the folder of Ray's sockets."""
    return Path(own_node()["RayletSocketName"]).parents[1]


def _worker_slots(size: int | None, resources: frozenset[str]) -> list[WorkerSlot]:
    """A worker slot for each CPU, dealt over the nodes in turn; those with a toolchain come first."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda n: -len(resources & set(n["Resources"])))
    by_node = [[node] * int(node["Resources"].get("CPU", 0)) for node in nodes]
    # A cluster that scales from zero has no CPU yet. Asking for one on any node makes it grow.
    places = [node for node in chain.from_iterable(zip_longest(*by_node)) if node] or nodes[:1]
    chosen = islice(cycle(places), size or len(places))
    return [WorkerSlot(node["NodeID"], resources & set(node["Resources"])) for node in chosen]


def _hold_blob_cache(shelves: Path, prefix: str) -> Path:
    """The job's blob cache on this node, locked for as long as this process lives. Shelves of dead jobs are removed."""
    shelves.mkdir(mode=0o700, exist_ok=True)
    with FileLock(shelves.with_suffix(".lock")):
        own = next(shelves.glob(f"{prefix}*"), None) or Path(tempfile.mkdtemp(prefix=prefix, dir=shelves))
        hold(own)
        for blob_cache in shelves.iterdir():
            remove_unless_held(blob_cache)
    return own

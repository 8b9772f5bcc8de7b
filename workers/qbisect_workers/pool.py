"""A pool of Ray actors that runs tasks. A lost worker or node costs the tasks that it was running, which run again."""

import shutil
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
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qbisect_workers.blobs import Catalog
from qbisect_workers.runtime import ModelError
from qbisect_workers.toolchain import RESOURCE
from qbisect_workers.worker import Task, Worker

PIECE_BYTES = 32 * 2**20
MOST_ATTEMPTS = 6  # a task that keeps losing its worker is what kills it
CPU_SHARE = 0.5  # what a worker reserves, so that a second job starts at once and the two share the cores
TOOLCHAIN_SHARE = 0.001


@dataclass(frozen=True)
class Done:
    index: int
    result: Any
    node: str
    seconds: float


class QbisectWorker:
    def __init__(self, job: str, cache_bytes: int, toolchain: str | None) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._worker = Worker(Path(tempfile.gettempdir()) / f"qbisect-{job}-{self._node[:8]}", cache_bytes, toolchain)

    def node(self) -> str:
        return self._node

    def receive(self, key: str, offset: int, piece: bytes) -> None:
        self._worker.shelf.write(key, offset, piece)

    def run(self, task: Task) -> tuple[Any, float]:
        start = time.monotonic()
        return task.run(self._worker), time.monotonic() - start

    def clear(self) -> None:
        shutil.rmtree(self._worker.shelf.folder, ignore_errors=True)


@dataclass(eq=False)
class Seat:
    """One place in the pool, and the actor that now fills it."""

    wanted_node: str
    has_toolchain: bool
    actor: Any = None
    node: str | None = None  # known once the actor has started


class Pool:
    def __init__(self, catalog: Catalog, size: int | None, cache_bytes: int, toolchain: str | None) -> None:
        self._catalog = catalog
        self._arguments = (uuid.uuid4().hex[:12], cache_bytes, toolchain)
        self._delivered: dict[str | None, set[str]] = defaultdict(set)
        self._idle: list[Seat] = []
        self._busy: dict[ray.ObjectRef, tuple[Seat, int | None]] = {}  # None: it is starting
        self._seats = _seats(size)
        for seat in self._seats:
            self._fill(seat)

    @property
    def size(self) -> int:
        return len(self._seats)

    @property
    def has_toolchain(self) -> bool:
        return any(seat.has_toolchain for seat in self._seats)

    def run(self, tasks: Sequence[Task]) -> Iterator[Done]:
        """Results in the order in which they finish."""
        waiting, attempts, left = deque(range(len(tasks))), Counter[int | None](), len(tasks)
        while left:
            self._dispatch(tasks, waiting)
            ready, _ = ray.wait(list(self._busy), timeout=1)
            for reference in ready:
                seat, index = self._busy.pop(reference)
                try:
                    answer = ray.get(reference)
                except RayError as error:
                    attempts[index] += 1
                    _raise_unless_lost(error, attempts[index] / (self.size if index is None else 1))
                    waiting.extendleft([] if index is None else [index])
                    self._fill(seat)
                    continue
                self._idle.append(seat)
                if index is None:
                    seat.node = answer
                else:
                    left -= 1
                    self._dispatch(tasks, waiting)
                    yield Done(index, answer[0], str(seat.node), answer[1])

    def close(self) -> None:
        with suppress(RayError):
            ray.wait([seat.actor.clear.remote() for seat in self._seats], num_returns=self.size, timeout=2)
        for seat in self._seats:
            ray.kill(seat.actor)

    def _fill(self, seat: Seat) -> None:
        if seat.actor is not None:
            ray.kill(seat.actor)
        actor = ray.remote(QbisectWorker).options(
            num_cpus=CPU_SHARE,
            resources={RESOURCE: TOOLCHAIN_SHARE} if seat.has_toolchain else {},
            scheduling_strategy=NodeAffinitySchedulingStrategy(seat.wanted_node, soft=True, _spill_on_unavailable=True),
        )
        seat.actor, seat.node = actor.remote(*self._arguments), None
        self._busy[seat.actor.node.remote()] = (seat, None)

    def _dispatch(self, tasks: Sequence[Task], waiting: deque[int]) -> None:
        for seat in list(self._idle):
            index = next((i for i in waiting if seat.has_toolchain or not tasks[i].needs_toolchain), None)
            if index is None:
                continue
            self._idle.remove(seat)
            try:
                self._deliver(seat, tasks[index].blobs)
            except RayError as error:
                _raise_unless_lost(error, 1)
                self._fill(seat)
                continue
            waiting.remove(index)
            self._busy[seat.actor.run.remote(tasks[index])] = (seat, index)

    def _deliver(self, seat: Seat, blobs: Sequence[str]) -> None:
        for key in blobs:
            if key not in self._delivered[seat.node]:
                content = self._catalog.read(key)
                for offset in range(0, max(len(content), 1), PIECE_BYTES):
                    ray.get(seat.actor.receive.remote(key, offset, content[offset : offset + PIECE_BYTES]))
                self._delivered[seat.node].add(key)


def _seats(size: int | None) -> list[Seat]:
    """A seat for each CPU, dealt over the nodes in turn; those with the toolchain come first."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: RESOURCE not in node["Resources"])
    by_node = [[node] * int(node["Resources"].get("CPU", 0)) for node in nodes]
    # A cluster that scales from zero has no CPU yet. Asking for one on any node makes it grow.
    places = [node for node in chain.from_iterable(zip_longest(*by_node)) if node] or nodes[:1]
    chosen = islice(cycle(places), size or len(places))
    return [Seat(node["NodeID"], RESOURCE in node["Resources"]) for node in chosen]


def _raise_unless_lost(error: RayError, attempts: float) -> None:
    if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
        raise error.cause from error
    if attempts >= MOST_ATTEMPTS:
        raise ModelError(f"Workers keep dying. If memory is short, lower --workers or --cache-mib. Ray says: {error}")

"""The one way to the workers, for any thread. Each result is stored under a hash of all that it depends on."""

import logging
import math
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import qbisect
import qbisect_workers
from qbisect.job.progress import BUILDS, INFERENCES, Progress
from qbisect_workers.pool.protocol import Done, Pool, Request, Urgency
from qbisect_workers.runtimes.cpus import TIMING
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.runtimes.stopping import POLL_S, Stopped, stopped_when
from qbisect_workers.tasks.blobs import digest, pack, unpack
from qbisect_workers.tasks.probes import Measure, Probe, Scoring, Whole
from qbisect_workers.tasks.worker import Identify, Task, resource_of

LOG = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
TASK_INFERENCES = 32  # small enough to lose, large enough to outweigh its sessions and the float pass
TASKS_FOR_A_WORKER = 2


class OutOfTime(Exception):
    """The executor's deadline has passed, and the call needs work that is not in the cache."""


@dataclass
class Work:
    probes: set[str] = field(default_factory=set)
    inferences: int = 0  # run this time
    reused: int = 0  # found from an earlier run
    nodes: Counter[str] = field(default_factory=Counter)
    batches: list[dict[str, Any]] = field(default_factory=list)  # inferences, and the seconds of each task


@dataclass(eq=False)
class Scope:
    """Some jobs of the driver that end together."""

    is_ahead: bool = False
    parent: "Scope | None" = None
    jobs: int = 1  # that share the workers
    has_ended: bool = False

    @property
    def is_over(self) -> bool:
        return self.has_ended or (self.parent is not None and self.parent.is_over)


@dataclass(eq=False)
class Flight:
    """A task that gives the results of some keys, from when it is asked for until it has ended."""

    request: Request
    keys: Sequence[str]
    values: Callable[[Any], Sequence[Any]]  # from the task's result, one for each key
    inferences: int = 1
    effort: int = 1  # for the progress bar
    keep: Callable[[Any], bool] = lambda _: True
    kind: str = INFERENCES
    waiters: list[Scope] = field(default_factory=list)
    is_expected: bool = False  # by the progress bar
    outcome: dict[str, Any] | BaseException | None = None


_SCOPE = ContextVar[Scope | None]("scope", default=None)


class CachedExecutor:
    def __init__(self, pool: Pool, store: Path, progress: Progress) -> None:
        self.pool, self.progress, self.work = pool, progress, Work()
        self.deadline: float | None = None  # on the clock of time.monotonic
        self._seen: set[str] = set()
        self._flights: dict[str, Flight] = {}
        self._releases: dict[str, str] = {}
        self._changed = threading.Condition()  # guards all of the above, and the database
        self._all = Scope()
        self._ahead, self._threads_ahead = Scope(True, self._all), ThreadPoolExecutor(pool.size)
        self._db = sqlite3.connect(store, check_same_thread=False)
        self._db.execute("PRAGMA synchronous = OFF")  # the journal still makes it survive a killed process
        self._db.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB)")

    def close(self) -> None:
        with self._changed:
            self._all.has_ended = True
            self._changed.notify_all()
        self._threads_ahead.shutdown(cancel_futures=True)
        with self._changed:
            self._db.close()

    def measure(self, scoring: Scoring, probes: Sequence[Probe], samples: Sequence[str]) -> list[np.ndarray]:
        """For each probe, a row for each sample."""
        setting, others = _key(scoring), (scoring.reference, scoring.beside)
        keys = [_key(setting, probe, self._machine(resource_of(probe, *others))) for probe in probes]
        workers = math.ceil(self.pool.size / self._scope.jobs)  # each that takes part must open the same sessions
        if not self._scope.is_ahead:
            self.work.probes.update(keys)

        def plan(missing: set[str]) -> Iterator[Flight]:
            lacking = defaultdict(list)  # probes, by their resource and the samples that they lack
            for key, probe in dict(zip(keys, probes, strict=True)).items():
                if some := tuple(sample for sample in dict.fromkeys(samples) if key + sample in missing):
                    lacking[resource_of(probe), some].append((key, probe))
            for (_, some), waiting in lacking.items():
                # Each piece of a stream would have to run from its start.
                whole = (([one], some) for one in waiting)
                # A task holds a session for each whole model in it.
                most = 1 if any(isinstance(probe, Whole) for _, probe in waiting) else len(waiting)
                for group, share in whole if scoring.stream else share_out(waiting, some, workers, most):
                    own = [key + sample for sample in share for key, _ in group]
                    task = Measure(scoring, tuple(probe for _, probe in group), share)
                    yield Flight(Request(task), own, _rows_as_bytes, len(own), len(own))

        found = self._obtain([key + sample for key in keys for sample in samples], plan)
        return [np.array([np.frombuffer(found[key + sample]) for sample in samples]) for key in keys]

    def perform(
        self, tasks: Sequence[Task], effort: int = 1, keep: Callable[[Arrays], bool] = lambda _: True
    ) -> list[Arrays]:
        """The arrays that each task returns. `effort` is a task's worth in inferences, for the progress bar."""
        keys = [self._task_key(task) for task in tasks]

        def plan(missing: set[str]) -> Iterator[Flight]:
            for key, task in dict(zip(keys, tasks, strict=True)).items():
                if key in missing:
                    kind = BUILDS if resource_of(task) and effort > 1 else INFERENCES
                    yield Flight(Request(task), [key], lambda arrays: [arrays], 1, effort, keep, kind)

        found = self._obtain(keys, plan)
        return [unpack(value) if isinstance(value := found[key], bytes) else dict(value) for key in keys]

    def cached(self, task: Task) -> Arrays | None:
        """What `perform` would give, if that takes no work."""
        key = self._task_key(task)
        with self._changed:
            content = self._load(key)
        return None if content is None else unpack(content)

    def map(self, job: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Jobs of the driver that each wait for tasks, side by side. Results and the first error come in order."""
        items = list(items)
        if self.pool.size == 1 or len(items) < 2:
            return [job(item) for item in items]
        scope = Scope(self._scope.is_ahead, self._scope, self._scope.jobs * len(items))
        with ThreadPoolExecutor(TASKS_FOR_A_WORKER * self.pool.size) as threads:
            try:
                futures = [threads.submit(copy_context().run, _within, scope, partial(job, item)) for item in items]
                return [future.result() for future in futures]
            finally:
                scope.has_ended = True

    def ahead(self, job: Callable[[], object]) -> None:
        """A job whose tasks may be asked for soon. Only workers that are idle run them, into the cache.

        Nobody sees its result or its error. The jobs start in the order in which they were given.
        """
        if self.pool.size > 1 and not self._scope.is_over:
            self._threads_ahead.submit(copy_context().run, _within, self._ahead, job)

    def speculate(self, jobs: Sequence[Callable[[], object]]) -> None:
        """As `ahead`, for jobs of which most will be wasted, the likeliest first. Two workers are left for the rest."""
        for job in jobs[: max(self.pool.size - 2, 0)]:
            self.ahead(job)

    def drop_ahead(self) -> None:
        """Ends the jobs that were given to `ahead` so far. A task of theirs goes on until its worker is needed."""
        self._ahead.has_ended, self._ahead = True, Scope(True, self._all)

    @property
    def _scope(self) -> Scope:
        return _SCOPE.get() or self._all

    @property
    def _is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def _task_key(self, task: Task) -> str:
        return _key(task, self._machine(resource_of(task)))

    def _machine(self, resource: str | None) -> tuple[str, str]:
        """The kind of CPU, and the release of the toolchain: others give other results."""
        if resource is None or resource == TIMING:
            return self.pool.kinds[resource], ""
        if resource not in self._releases:

            def plan(missing: set[str]) -> list[Flight]:
                return [Flight(Request(Identify(name)), [name], lambda text: [text], 0, 0, _never) for name in missing]

            self._releases |= self._obtain([resource], plan)
        return self.pool.kinds[resource], self._releases[resource]

    def _obtain(self, keys: Sequence[str], plan: Callable[[set[str]], Iterable[Flight]]) -> dict[str, Any]:
        """Each key's value: from the cache, from a task that is under way, or from those that `plan` makes."""
        scope, found = self._scope, dict[str, Any]()
        while True:
            with self._changed:
                if scope.is_over:
                    raise Stopped
                lacking = [key for key in dict.fromkeys(keys) if key not in found]
                found |= {key: value for key in lacking if (value := self._load(key)) is not None}
                if not (missing := set(lacking) - found.keys()):
                    return found
                if self._is_late:
                    raise OutOfTime
                joined = {self._flights[key] for key in missing if key in self._flights}
                own = list(plan(missing - self._flights.keys()))
                self._flights |= {key: flight for flight in own for key in flight.keys}
                for flight in (*joined, *own):
                    flight.waiters.append(scope)
            self._await(scope, own, joined)
            # Another's task may have failed for another's part of it, so what it did not give is asked for again.
            for flight in (*joined, *own):
                if isinstance(flight.outcome, dict):
                    found |= flight.outcome

    def _await(self, scope: Scope, own: Sequence[Flight], joined: set[Flight]) -> None:
        flights, unsent = [*joined, *own], list(reversed(own))
        batch = {"inferences": sum(flight.inferences for flight in own), "task_seconds": []}
        if batch["inferences"]:
            kinds = Counter(type(flight.request.task).__name__ for flight in own)
            LOG.info("Tasks%s: %s", " ahead" * scope.is_ahead, ", ".join(f"{n} {kind}" for kind, n in kinds.items()))
            self.work.batches.append(batch)

        def is_settled() -> bool:
            for flight in own:
                if isinstance(flight.outcome, Exception):
                    raise flight.outcome
            if all(flight.outcome is not None for flight in flights):
                return True
            if scope.is_over or self._is_late:
                raise Stopped if scope.is_over else OutOfTime
            return False

        try:
            self._prioritise(flights, unsent)
            with stopped_when(lambda: self._is_late):  # for the worker in this process
                while unsent:
                    flight = unsent.pop()
                    flight.request.future.add_done_callback(_in_this_context(partial(self._land, flight, batch)))
                    try:
                        self.pool.submit(flight.request)
                    except BaseException:
                        unsent.append(flight)
                        raise
                    if flight.outcome is not None:
                        is_settled()
            with self._changed:
                while not is_settled():
                    self._changed.wait(POLL_S)
        finally:
            with self._changed:
                for flight in flights:
                    flight.waiters.remove(scope)
                for flight in unsent:
                    self._end(flight, Stopped())
            self._prioritise(flights, ())

    def _prioritise(self, flights: Sequence[Flight], unsent: Sequence[Flight]) -> None:
        """A task is as urgent as the most urgent job that waits for it."""
        changed = set()
        with self._changed:
            for flight in (flight for flight in flights if flight.outcome is None):
                is_needed = any(not scope.is_ahead for scope in flight.waiters)
                urgency = Urgency.NOW if is_needed else Urgency.AHEAD if flight.waiters else Urgency.DROPPED
                if is_needed != flight.is_expected:
                    self.progress.expect(flight.effort if is_needed else -flight.effort, flight.kind)
                if urgency is not flight.request.urgency:
                    changed.add(flight)
                flight.request.urgency, flight.is_expected = urgency, is_needed
        for flight in changed.difference(unsent):
            self.pool.update(flight.request)

    def _land(self, flight: Flight, batch: dict[str, Any], future: Future[Done]) -> None:
        """In whichever thread ended the task. The result is stored at once, even if nobody waits for it any more."""
        try:
            done = future.result()
            values = dict(zip(flight.keys, flight.values(done.result), strict=True))
            kept = [(k, v if isinstance(v, bytes) else pack(v)) for k, v in values.items() if flight.keep(v)]
            with self._changed:
                with self._db:
                    self._db.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", kept)
                self.work.inferences += flight.inferences
                self.work.nodes[done.node] += 1
                batch["task_seconds"].append(round(done.seconds, 3))
                self._end(flight, values)
        except (Exception, Stopped) as error:
            with self._changed:
                self._end(flight, error)

    def _end(self, flight: Flight, outcome: dict[str, Any] | BaseException) -> None:
        if flight.outcome is not None:
            return
        flight.outcome = outcome
        for key in flight.keys:
            del self._flights[key]
        self._changed.notify_all()
        if flight.is_expected and isinstance(outcome, dict):
            self.progress.advance(flight.effort, flight.kind)
        elif flight.is_expected:
            self.progress.expect(-flight.effort, flight.kind)

    def _load(self, key: str) -> bytes | None:
        row = self._db.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()
        self.work.reused += row is not None and key not in self._seen
        self._seen.add(key)
        return row[0] if row else None


def _within(scope: Scope, job: Callable[[], R]) -> R:
    _SCOPE.set(scope)
    if scope.is_over:
        raise Stopped
    return job()


def _in_this_context(function: Callable[[T], R]) -> Callable[[T], R]:
    context = copy_context()
    return lambda argument: context.run(function, argument)


def _never(_: object) -> bool:
    return False


def _rows_as_bytes(table: Sequence[Sequence[np.ndarray]]) -> list[bytes]:
    return [row.tobytes() for rows in table for row in rows]


def share_out(
    probes: Sequence[T], samples: Sequence[str], workers: int, most: int = TASK_INFERENCES
) -> Iterator[tuple[Sequence[T], tuple[str, ...]]]:
    """Tasks that shrink toward the end, so that all workers finish together.

    Whoever runs a probe must build its sessions, so only those that do not go round are split by samples.
    """
    dealt, start = len(probes) - len(probes) % workers, 0
    while start < len(probes):
        count = max(min(most, TASK_INFERENCES // len(samples), (dealt - start) // (TASKS_FOR_A_WORKER * workers)), 1)
        ways = 1 if start < dealt else min(math.ceil(workers / (len(probes) - dealt)), len(samples))
        ways = max(ways, len(samples) // TASK_INFERENCES)
        yield from ((probes[start : start + count], tuple(samples[first::ways])) for first in range(ways))
        start += count


def _key(*parts: object) -> str:
    """Tasks and probes are frozen dataclasses of plain values, so their repr says all that they depend on."""
    return digest(repr((_code_version(), *parts)).encode())


@cache
def _code_version() -> str:
    return source_digest([Path(package.__path__[0]) for package in (qbisect, qbisect_workers)])


def source_digest(folders: Sequence[Path]) -> str:
    """Any change of code, at any depth, makes another digest."""
    return digest(b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))

"""Record a job as it would be shared out over N workers, and replay it to tell how long it would take on them.

    benchmark_replay.py N -- ARGUMENTS OF `qbisect run`

The job runs in this process, one step at a time, on N workers that each have their own caches. That gives a graph of
the driver's steps and the tasks, with the CPU time of each. In the replay the driver does one step at a time, and so
does the link to the workers. What a task and a byte cost on that link is measured on a real Ray with two workers.
Tasks with a toolchain share one vendor's process while they are recorded, so the replay leaves out its other starts.
"""

import heapq
import itertools
import json
import pickle
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cloudpickle
import psutil

from qbisect import cli, pipeline
from qbisect.evaluate import workers
from qbisect.evaluate.executor import CachedExecutor, Flight
from qbisect.job.options import Job
from qbisect.job.output_folder import STATE
from qbisect.search import drafts
from qbisect_workers.pool.inline import InlinePool
from qbisect_workers.pool.protocol import Request
from qbisect_workers.tasks.blobs import Catalog
from qbisect_workers.tasks.worker import Task, Worker, resource_of

DRIVER, LINK = "driver", "link"


@dataclass(eq=False)
class Step:
    kind: str  # DRIVER, or a task's class
    seconds: float
    after: Sequence["Step"] = ()
    size: int = 0  # the bytes that travel for a task


@dataclass(frozen=True)
class Link:
    start_s: float = 0.0
    task_s: float = 0.0
    byte_s: float = 0.0


def cpu_seconds() -> float:
    """Of this process and of the toolchain's."""
    own, total = psutil.Process(), time.process_time()
    for child in own.children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:4])
    return total + sum(own.cpu_times()[2:4])


@dataclass
class Recording:
    last: Step = field(default_factory=lambda: Step(DRIVER, 0))  # of the job of the driver that now runs
    since: float = 0.0  # so that Python's own start counts
    steps: list[Step] = field(default_factory=list)

    def mark(self, *waited_for: Step) -> Step:
        """Ends the driver's step. Its next one also waits for these."""
        now = time.process_time()
        self.steps.append(step := Step(DRIVER, now - self.since, [self.last]))
        self.last, self.since = Step(DRIVER, 0, [step, *waited_for]), now
        return step

    def forked(self, start: Step, job: Callable[[], Any]) -> tuple[Any, Step]:
        self.last = start
        try:
            return job(), self.mark()
        finally:
            self.last = start


RECORDING = Recording()
MADE_BY: dict[str, Step] = {}  # by the key of a result
STEP_OF: dict[Request, Step] = {}


class RecordingPool(InlinePool):
    count = 1

    def __init__(self, catalog: Catalog, folder: Path, cache_bytes: int, toolchains: Any) -> None:
        super().__init__(catalog, folder, cache_bytes, toolchains)
        self.size, self._turns, self._sent = self.count, itertools.count(), set[str]()
        self._workers = [Worker(folder, cache_bytes, toolchains) for _ in range(self.count)]

    def submit(self, request: Request) -> None:
        task: Task = request.task
        home = 0 if resource_of(task) else getattr(task, "home", None)
        self.worker = self._workers[(next(self._turns) if home is None else home) % self.size]
        new, self._sent = set(task.blobs) - self._sent, self._sent | set(task.blobs)
        size = sum(len(self.catalog.read(key)) for key in new) + len(cloudpickle.dumps(task))
        clock = cpu_seconds if resource_of(task) else time.process_time
        before, start = RECORDING.mark(), clock()
        try:
            done = self._run(task)
        except Exception as error:
            request.future.set_exception(error)
            return
        step = STEP_OF[request] = Step(type(task).__name__, clock() - start, [before], size)
        RECORDING.steps.append(step)
        RECORDING.since = time.process_time()
        step.size += len(pickle.dumps(done.result, protocol=5))
        request.future.set_result(done)


class RecordingExecutor(CachedExecutor):
    def map(self, job: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        start = RECORDING.mark()
        ended = [RECORDING.forked(start, lambda item=item: job(item)) for item in items]  # type: ignore[misc]
        RECORDING.mark(*(step for _, step in ended))
        return [result for result, _ in ended]

    def ahead(self, job: Callable[[], object]) -> None:
        if self.pool.size > 1:
            with suppress(Exception):
                RECORDING.forked(RECORDING.mark(), job)

    def speculate(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Left out, as one machine would take too long over it. So the replay errs on the slow side."""

    def cached(self, task: Task) -> Any:
        if made := MADE_BY.get(self._task_key(task)):
            RECORDING.mark(made)
        return super().cached(task)

    def _obtain(self, keys: Sequence[str], plan: Callable[[set[str]], Iterable[Flight]]) -> dict[str, Any]:
        flights: list[Flight] = []

        def planned(missing: set[str]) -> list[Flight]:
            flights.extend(new := list(plan(missing)))
            return new

        found = super()._obtain(keys, planned)
        MADE_BY.update((key, STEP_OF[flight.request]) for flight in flights for key in flight.keys)
        STEP_OF.clear()
        RECORDING.mark(*{MADE_BY[key] for key in keys if key in MADE_BY})
        return found


class RecordingLock:
    """Whoever takes it waits for the first who held it."""

    first: Step | None = None

    def __enter__(self) -> None:
        RECORDING.mark(*filter(None, [self.first]))

    def __exit__(self, *_: object) -> None:
        self.first = self.first or RECORDING.mark()


def needed_for(end: Step) -> list[Step]:
    """Work ahead that nobody asked for is left out: it gets only idle workers."""
    found, pending = {end: None}, [end]
    while pending:
        new = [step for step in dict.fromkeys(pending.pop().after) if step not in found]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)


def replayed(end: Step, count: int, link: Link) -> float:
    """The seconds until `end`. Each step starts as soon as all before it have ended and there is room for it."""
    steps, followers = needed_for(end), defaultdict(list)
    open_ends = {step: len(set(step.after)) for step in steps}
    for step in steps:
        for earlier in set(step.after):
            followers[earlier].append(step)
    free = {DRIVER: [0.0], LINK: [link.start_s], "workers": [link.start_s] * count}

    def after(kind: str, ready: float, seconds: float) -> float:
        heapq.heapreplace(free[kind], ends := max(ready, free[kind][0]) + seconds)
        return ends

    order, ready_at = itertools.count(), defaultdict[Step, float](float)
    queue = [(0.0, next(order), step) for step in steps if not step.after]
    while queue:
        now, _, step = heapq.heappop(queue)
        if step.kind == DRIVER:
            now = after(DRIVER, now, step.seconds) if step.seconds else now
        else:
            now = after("workers", after(LINK, now, step.size * link.byte_s), link.task_s + step.seconds)
        for later in followers[step]:
            open_ends[later], ready_at[later] = open_ends[later] - 1, max(ready_at[later], now)
            if not open_ends[later]:
                heapq.heappush(queue, (ready_at[later], next(order), later))
    return now


@contextmanager
def _real_pool(catalog: Catalog) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, STATE).mkdir()
        with workers.workers_for(Job.model_construct(output=Path(folder), workers=2), catalog) as pool:
            yield pool


def measured_link() -> Link:
    @dataclass
    class Echo:
        size: int
        blobs = ()

        def run(self, _: Worker) -> bytes:
            return bytes(self.size)

    def seconds(size: int, repeats: int) -> float:
        start = time.monotonic()
        for _ in range(repeats):
            list(pool.run([Echo(size)]))
        return (time.monotonic() - start) / repeats

    with _real_pool(Catalog()) as pool:
        start_s, _, task_s = seconds(0, 1), seconds(0, 100), seconds(0, 200)
        return Link(start_s, task_s, (seconds(2**22, 20) - task_s) / 2**22)


def main() -> None:
    count, _, *arguments = sys.argv[1:]
    RecordingPool.count = int(count)
    with (
        patch.object(workers, "InlinePool", RecordingPool),
        patch.object(pipeline, "CachedExecutor", RecordingExecutor),
        patch.object(drafts, "Lock", RecordingLock),
        patch.object(sys, "argv", ["qbisect", "run", *arguments, "--workers", "1"]),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            if stop.code not in (0, 1):
                raise
    end, seconds, tasks = RECORDING.mark(), defaultdict[str, float](float), Counter[str]()
    for step in needed_for(end):
        seconds[step.kind] += step.seconds
        tasks[step.kind] += step.kind != DRIVER
    link = measured_link() if RecordingPool.count > 1 else Link()
    figures = {
        "wall_s": replayed(end, int(count), link),
        "on_a_running_ray_s": replayed(end, int(count), Link(0, link.task_s, link.byte_s)),
        "longest_task_s": max(step.seconds for step in RECORDING.steps if step.kind != DRIVER),
        "unused_ahead_s": sum(step.seconds for step in RECORDING.steps) - sum(seconds.values()),
        "start_s": link.start_s,
        "task_ms": link.task_s * 1e3,
        "mib_ms": link.byte_s * 2**20 * 1e3,
    }
    by_kind = {kind: [tasks[kind], round(seconds[kind], 1)] for kind in sorted(seconds, key=lambda k: -seconds[k])}
    print(json.dumps({name: round(value, 1) for name, value in figures.items()} | {"tasks_and_seconds": by_kind}))


if __name__ == "__main__":
    main()

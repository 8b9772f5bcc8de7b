"""The one gate for all work on the workers. Each result is stored under a hash of all that it depends on."""

import math
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

import qbisect
import qbisect_workers
from qbisect.job.progress import Progress
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.blobs import digest, pack, unpack
from qbisect_workers.tasks.probes import Measure, Probe, Scoring, Whole
from qbisect_workers.tasks.worker import Identify, Task, resource_of

T = TypeVar("T")
R = TypeVar("R")
TASK_INFERENCES = 32  # small enough to lose, large enough to outweigh its sessions and the float pass
TASKS_FOR_A_WORKER = 2


class Pool(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def has_toolchain(self) -> bool: ...

    def offers(self, resource: str) -> bool: ...

    def run(self, tasks: Sequence[Task]) -> Iterator[Any]:
        """Records with the task's `index`, its `result`, and the `node` and `seconds` that it took."""


@dataclass
class Work:
    probes: set[str] = field(default_factory=set)
    inferences: int = 0  # run this time
    reused: int = 0  # found from an earlier run
    nodes: Counter[str] = field(default_factory=Counter)
    batches: list[dict[str, Any]] = field(default_factory=list)  # inferences, and the seconds of each task


class CachedExecutor:
    def __init__(self, pool: Pool, store: Path, progress: Progress) -> None:
        self.pool, self.progress, self.work = pool, progress, Work()
        self._seen: set[str] = set()
        self._releases: dict[str, str] = {}
        self._db = sqlite3.connect(store)
        self._db.execute("PRAGMA synchronous = OFF")  # the journal still makes it survive a killed process
        self._db.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value BLOB)")

    def close(self) -> None:
        self._db.close()

    def measure(self, scoring: Scoring, probes: Sequence[Probe], samples: Sequence[str]) -> list[np.ndarray]:
        """For each probe, a row for each sample."""
        setting = _key(scoring)
        keys = [_key(setting, probe, self._release(resource_of(probe))) for probe in probes]
        self.work.probes.update(keys)
        lacking = defaultdict(list)  # probes, by the samples that they lack
        for key, probe in dict(zip(keys, probes, strict=True)).items():
            if missing := tuple(sample for sample in dict.fromkeys(samples) if not self._has(key + sample)):
                lacking[missing].append((key, probe))
        shares: list[tuple[Sequence[tuple[str, Probe]], tuple[str, ...]]] = []
        for missing, waiting in lacking.items():
            # Each piece of a stream would have to run from its start.
            whole = (([one], missing) for one in waiting)
            # A task holds a session for each whole model in it.
            most = 1 if any(isinstance(probe, Whole) for _, probe in waiting) else len(waiting)
            shares += whole if scoring.stream else share_out(waiting, missing, self.pool.size, most)
        tasks = [Measure(scoring, tuple(p for _, p in group), some) for group, some in shares]
        for index, table in self._run(tasks, [len(group) * len(some) for group, some in shares]):
            group, some = shares[index]
            self._store(
                (key + sample, row.tobytes())
                for sample, rows in zip(some, table, strict=True)
                for (key, _), row in zip(group, rows, strict=True)
            )
        return [np.array([np.frombuffer(self._load(key + sample)) for sample in samples]) for key in keys]

    def perform(
        self, tasks: Sequence[Task], effort: int = 1, keep: Callable[[Arrays], bool] = lambda _: True
    ) -> list[Arrays]:
        """The arrays that each task returns. `effort` is a task's worth in inferences, for the progress bar."""
        keys = [_key(task, self._release(resource_of(task))) for task in tasks]
        lacking = list({key: task for key, task in zip(keys, tasks, strict=True) if not self._has(key)}.items())
        fresh = {}
        for index, arrays in self._run([task for _, task in lacking], [1] * len(lacking), effort):
            fresh[lacking[index][0]] = arrays
            if keep(arrays):
                self._store([(lacking[index][0], pack(arrays))])
        return [fresh[key] if key in fresh else unpack(self._load(key)) for key in keys]

    def map(self, job: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Jobs of the driver that each wait for tasks, side by side. The results are in order."""
        return [job(item) for item in items]

    def ahead(self, job: Callable[[], object]) -> None:
        """A job whose tasks may be asked for soon. Only workers that are idle run them, into the cache."""

    def _release(self, resource: str | None) -> str:
        """Of a toolchain, so that another one reuses neither builds nor what its runtime measured."""
        if resource and resource not in self._releases:
            self._releases[resource] = next(self.pool.run([Identify(resource)])).result
        return self._releases[resource] if resource else ""

    def _run(self, tasks: Sequence[Task], inferences: Sequence[int], effort: int = 1) -> Iterator[tuple[int, Any]]:
        if tasks:
            self.progress.expect(sum(inferences) * effort)
            self.work.batches.append({"inferences": sum(inferences), "task_seconds": []})
        for done in self.pool.run(tasks):
            yield done.index, done.result
            self.work.inferences += inferences[done.index]
            self.work.nodes[done.node] += 1
            self.work.batches[-1]["task_seconds"].append(round(done.seconds, 3))
            self.progress.advance(inferences[done.index] * effort)

    def _has(self, key: str) -> bool:
        found = self._db.execute("SELECT 1 FROM results WHERE key = ?", (key,)).fetchone() is not None
        self.work.reused += found and key not in self._seen
        self._seen.add(key)
        return found

    def _load(self, key: str) -> bytes:
        return self._db.execute("SELECT value FROM results WHERE key = ?", (key,)).fetchone()[0]

    def _store(self, entries: Iterable[tuple[str, bytes]]) -> None:
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO results VALUES (?, ?)", entries)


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
    return source_digest([Path(package.__path__[0]) for package in (qbisect, qbisect_workers)]) + version("onnxruntime")


def source_digest(folders: Sequence[Path]) -> str:
    """Any change of code, at any depth, makes another digest."""
    return digest(b"".join(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py"))))

"""The task that times models beside each other."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from qbisect_workers.runtimes.cpus import TIMING
from qbisect_workers.runtimes.sessions import Arrays, OrtSession, default_options
from qbisect_workers.tasks.probes import Whole
from qbisect_workers.tasks.worker import Worker

BATCH, MOST_ROUNDS = 8, 512  # rounds
LEAST_SECONDS, MOST_SECONDS = 0.2, 12.0  # of CPU time
SURE = 4.0  # standard errors


@dataclass(frozen=True)
class Benchmark:
    """Seconds of this thread's CPU time: a row for each round, and a column for each model.

    The models take turns on each sample, so that a busy machine slows them alike.
    """

    models: tuple[Whole, ...]
    samples: tuple[str, ...]
    lines: tuple[float, ...] = ()  # it goes on until the last model's time over the first's is clear of these
    resource = TIMING

    @property
    def blobs(self) -> tuple[str, ...]:
        return (*(probe.model for probe in self.models), *self.samples)

    def run(self, worker: Worker) -> Arrays:
        sessions = [worker.models.get(probe, partial(_open, worker, probe)) for probe in self.models]
        feeds = [worker.arrays(sample) for sample in self.samples]
        for session in sessions:
            session.run(feeds[0])  # the first run allocates
        rounds: list[list[float]] = []
        while not enough(np.array(rounds), self.lines):
            rounds += [[_seconds(session, feeds[turn % len(feeds)]) for session in sessions] for turn in range(BATCH)]
        return {"seconds": np.array(rounds)}


def enough(seconds: np.ndarray, lines: Sequence[float]) -> bool:
    if not len(seconds):
        return False
    if len(seconds) >= MOST_ROUNDS or seconds.sum() >= MOST_SECONDS:
        return True
    low, middle, high = np.quantile(seconds[:, -1] / seconds[:, 0], [0.25, 0.5, 0.75])
    error = (high - low) / np.sqrt(len(seconds))  # about that of a median
    return seconds.sum() >= LEAST_SECONDS and all(abs(middle - line) > SURE * error for line in lines)


def _open(worker: Worker, probe: Whole) -> OrtSession:
    return OrtSession(worker.model(probe.model), default_options())


def _seconds(session: OrtSession, feeds: Arrays) -> float:
    start = time.thread_time_ns()
    session.run(feeds)
    return max(time.thread_time_ns() - start, 1) / 1e9

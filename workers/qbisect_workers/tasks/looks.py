"""The task that shows what some probes make of one sample. Outputs can be huge, so only a view of them returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.probes import Measure, Outputs, Probe, Scoring
from qbisect_workers.tasks.worker import Worker


class Viewer(Protocol):
    def view(self, outputs: Sequence[Outputs]) -> Arrays:
        """From the outputs of the reference, and then of each probe."""


@dataclass(frozen=True)
class Look:
    """It sees the outputs as they are scored: with the state of a stream, and without padding."""

    scoring: Scoring
    probes: tuple[Probe, ...]
    sample: str
    viewer: Viewer

    @property
    def blobs(self) -> tuple[str, ...]:
        return Measure(self.scoring, self.probes, (self.sample,)).blobs

    @property
    def resource(self) -> str | None:
        return Measure(self.scoring, self.probes, ()).resource

    def run(self, worker: Worker) -> Arrays:
        probes = (self.scoring.reference, *self.probes)
        return self.viewer.view([self.scoring.start(worker, probe)(self.sample) for probe in probes])

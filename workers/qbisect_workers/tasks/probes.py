"""Probes: one variant of a model, run on one sample, gives one row of statistics. Activations never leave a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Protocol

import numpy as np
import onnx

from qbisect_workers.graph.edits import Edit
from qbisect_workers.runtimes.sessions import Arrays, OrtSession, Session, default_options
from qbisect_workers.tasks.blobs import digest
from qbisect_workers.tasks.decoders import Decoder
from qbisect_workers.tasks.padding import Padding
from qbisect_workers.tasks.streams import Player, Stream
from qbisect_workers.tasks.worker import Subject, Worker, resource_of

Outputs = Sequence[np.ndarray]
Runner = Callable[[str, Arrays], Outputs]  # from a sample's blob, and the state that replaces the sample's own


class Scorer(Protocol):
    def row(self, reference: Outputs, outputs: Outputs, beside: Outputs | None) -> np.ndarray: ...


class Probe(Protocol):
    """A variant of a model. Like a task, it may name a `resource`."""

    @property
    def blobs(self) -> tuple[str, ...]: ...

    def prepare(self, worker: Worker, subject: Subject) -> Runner: ...


@dataclass(frozen=True)
class Simulated:
    """The float graph with some edits."""

    edits: tuple[Edit, ...] = ()
    blobs = ()

    def prepare(self, worker: Worker, subject: Subject) -> Runner:
        simulator = worker.simulator(subject)
        placed = simulator.place(self.edits)
        gains = simulator.gains_by_floats(placed)

        def run(sample: str, state: Arrays) -> Outputs:
            uses_floats = gains or worker.has_floats(subject, sample)
            return simulator.run(
                placed, worker.floats(subject, sample) if uses_floats else worker.arrays(sample), state
            )

        return run


@dataclass(frozen=True)
class Whole:
    """A model file as it is, on onnxruntime. For another runtime, a subclass has its own `open`."""

    model: str
    outputs: tuple[str, ...]  # in the order of the float graph's
    as_written: bool = True  # False: in a default session, which fuses and merges nodes

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.model,)

    def open(self, worker: Worker, model: onnx.ModelProto) -> Session:
        return OrtSession(model, None if self.as_written else default_options())

    def prepare(self, worker: Worker, subject: Subject) -> Runner:
        # Opened when it is first needed, and then held, however many others the task opens.
        session = cache(lambda: worker.session(self, self.model, partial(self.open, worker)))

        def run(sample: str, state: Arrays) -> Outputs:
            outputs = session().run(worker.arrays(sample) | state)
            return [outputs[name] for name in self.outputs]

        return run


@dataclass(frozen=True)
class Scoring:
    """What probes of a subject are compared with, and how."""

    subject: Subject
    scorer: Scorer
    reference: Probe
    beside: Probe | None  # a second variant, whose error a probe's may overlap with
    padding: Padding = field(default_factory=Padding)
    stream: Stream | None = None
    decoder: Decoder | None = None

    def start(self, worker: Worker, probe: Probe) -> Callable[[str], Outputs]:
        """From a sample, the probe's outputs as they are scored."""
        run = probe.prepare(worker, self.subject)
        play = Player(self.stream, run) if self.stream else lambda sample: run(sample, {})
        if self.decoder:
            play = self.decoder.player(run, worker.arrays)
        if self.padding.mask is None:
            return play
        return lambda sample: self.padding.removed(play(sample), worker.arrays(sample))


@dataclass(frozen=True)
class Measure:
    """The task that scores some probes on some samples."""

    scoring: Scoring
    probes: tuple[Probe, ...]
    samples: tuple[str, ...]

    @property
    def blobs(self) -> tuple[str, ...]:
        subject, variants = self.scoring.subject, (self.scoring.reference, self.scoring.beside, *self.probes)
        models = (blob for probe in variants if probe for blob in probe.blobs)
        steps = self.scoring.stream.places if self.scoring.stream else self.samples
        return (subject.graph, subject.swaps, *models, *steps)

    @property
    def resource(self) -> str | None:
        return resource_of(self.scoring.reference, self.scoring.beside, *self.probes)

    def run(self, worker: Worker) -> list[list[np.ndarray]]:
        """Rows by sample, then by probe: in that order each float pass serves every probe, however small the cache."""
        scoring = self.scoring
        runners = [scoring.start(worker, probe) for probe in self.probes]
        reference = _remembering(worker, scoring, scoring.reference)
        beside = _remembering(worker, scoring, scoring.beside) if scoring.beside else lambda _: None
        if scoring.stream:
            order = sorted(self.samples, key=scoring.stream.places.__getitem__)
        else:  # cached samples first, before the others push them out
            order = sorted(self.samples, key=lambda sample: not worker.has_floats(scoring.subject, sample))
        rows = {}
        for sample in order:
            expected, others = reference(sample), beside(sample)
            rows[sample] = [scoring.scorer.row(expected, run(sample), others) for run in runners]
        return [rows[sample] for sample in self.samples]


def _remembering(worker: Worker, scoring: Scoring, probe: Probe) -> Callable[[str], Outputs]:
    """For a variant whose outputs many tasks need."""
    run, subject = scoring.start(worker, probe), scoring.subject
    source = None if isinstance(probe, Whole) else subject.graph if probe == Simulated() else subject
    name = digest(repr((source, scoring.padding, scoring.stream, scoring.decoder, probe)).encode())
    return lambda sample: worker.outputs.get(f"{name}-{sample}", lambda: run(sample))

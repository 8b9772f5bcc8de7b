"""The tasks of a fit: one pass through a model, in which each layer sees the output of the fitted layers before it.

    Gather:  shard -> stage -> ... -> stage -> x -+-> sums      Solve:  sums -> new weights -> the next stage
             shard -> float model ------------> y -+

A worker keeps each shard's tensors from one Gather to the next. Where it has none, it runs the stages from the start.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from qbisect_workers.fitting.layers import Layer, Step, error_sums, fit_layer
from qbisect_workers.fitting.rows import by_channel, patches, places
from qbisect_workers.fitting.stash import Kept
from qbisect_workers.fitting.sums import Sums, merged
from qbisect_workers.graph.subgraphs import declare_inputs, fed_inputs
from qbisect_workers.graph.weights import values_of
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.sessions import Arrays, OrtSession
from qbisect_workers.tasks.worker import Subject, Worker

OPEN_SHARDS, KEPT_TARGETS = 256, 48  # in a worker; a fit that was given up leaves its shards until others come


@dataclass(frozen=True)
class Stage:
    """The part of the quantized model from one layer up to the next."""

    model: str  # a blob
    alive: tuple[str, ...]  # the tensors that are needed after it


@dataclass(frozen=True)
class Target:
    """A layer's output in the float model."""

    tensor: str
    axis: int  # of its channels
    places: int  # the most that are taken of a sample


@dataclass(frozen=True)
class Taken:
    """Of one target in one shard."""

    shapes: list[tuple[int, ...]]  # of each sample, without the second axis
    places: list[np.ndarray]
    values: Kept  # (channels, rows)


@dataclass
class Shard:
    tensors: list[dict[str, Kept]]  # of each sample
    targets: dict[str, Taken]
    stages: int = 0  # that it has passed


@dataclass(frozen=True)
class Gather:
    """The sums of one layer on some shards, by their nodes in the tree of sums."""

    subject: Subject
    targets: str  # the blob that lists them, for all layers, so that all fits of a model share one float pass
    stages: tuple[Stage, ...]
    layer: Layer
    shards: tuple[tuple[int, tuple[str, ...]], ...]  # each one's node, and its samples
    is_last: bool
    home: int = field(repr=False)

    @property
    def blobs(self) -> tuple[str, ...]:
        samples = (sample for _, some in self.shards for sample in some)
        return (self.subject.graph, self.subject.swaps, self.targets, *(each.model for each in self.stages), *samples)

    def run(self, worker: Worker) -> dict[Any, Any]:
        kept, sums = worker.state(Gather, lambda: Budgeted[Shard](OPEN_SHARDS)), dict[int, Sums | None]()
        weights, bias = _constants(worker, self.subject, self.layer)
        for node, samples in self.shards:
            own = (self.subject, self.targets, samples)
            earlier = (kept.pop((own, self.stages[:count])) for count in reversed(range(len(self.stages) + 1)))
            shard = next(filter(None, earlier), None) or self._started(worker, samples)
            for stage in self.stages[shard.stages :]:
                _advance(worker, self.subject, shard, stage)
            with np.errstate(all="ignore"):
                sums = merged(sums | {node: self._sums(shard, weights, bias)})
            if not self.is_last:
                kept.get((own, self.stages), lambda: shard)  # noqa: B023
        return sums

    def _started(self, worker: Worker, samples: Sequence[str]) -> Shard:
        known = worker.state(Target, lambda: Budgeted[dict[str, Taken]](KEPT_TARGETS))
        targets = known.get((self.subject.graph, self.targets, samples), lambda: self._float_pass(worker, samples))
        names = [value.name for value in fed_inputs(worker.simulator(self.subject).extractor.model.graph)]
        return Shard([{name: partial(_input, worker, sample, name) for name in names} for sample in samples], targets)

    def _float_pass(self, worker: Worker, samples: Sequence[str]) -> dict[str, Taken]:
        targets = {name: Target(name, *numbers.tolist()) for name, numbers in worker.arrays(self.targets).items()}
        found: dict[str, list[Any]] = {}
        for sample in samples:
            for arrays in worker.simulator(self.subject).trace({}, worker.arrays(sample), targets):
                for name, array in arrays.items():
                    target, values = targets[name], by_channel(array, targets[name].axis)
                    at = places(values.shape[1], target.places, int(sample[:8], 16))
                    shape = array.shape[:1] + array.shape[2:]
                    found.setdefault(name, []).append((shape, at, values[:, at]))
        columns = {name: list(map(list, zip(*each, strict=True))) for name, each in found.items()}
        kept = worker.stash.write([np.hstack(values) for _, _, values in columns.values()])
        return {
            name: Taken(columns[name][0], columns[name][1], values) for name, values in zip(columns, kept, strict=True)
        }

    def _sums(self, shard: Shard, weights: np.ndarray, bias: np.ndarray | None) -> Sums | None:
        layer, taken, x = self.layer, shard.targets.get(self.layer.output), []
        if taken is None:
            return None
        for tensors, shape, at in zip(shard.tensors, taken.shapes, taken.places, strict=True):
            values = tensors[layer.input]()
            if len(at) and layer.window:
                x.append(patches(values, layer.window, weights.shape[2:], shape, at))
            elif len(at):
                x.append(values.reshape(-1, values.shape[-1])[at].T)
        return error_sums(layer, weights, bias, np.hstack(x), taken.values()) if x else None


@dataclass(frozen=True)
class Solve:
    """A layer's new weights and bias by their initializers' names, and under its output the scales and zero points."""

    subject: Subject
    layer: Layer
    steps: tuple[Step, ...]
    source: str  # the digest of all that the sums depend on
    sums: Sequence[Sums] = field(default=(), repr=False)
    home: int = field(default=0, repr=False)

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps)

    def run(self, worker: Worker) -> Arrays:
        fitted = fit_layer(self.layer, self.steps, *_constants(worker, self.subject, self.layer), self.sums)
        return fitted.constants(self.layer) | {
            self.layer.output: np.array([fitted.qparams.scales, fitted.qparams.zero_points])
        }


def _constants(worker: Worker, subject: Subject, layer: Layer) -> tuple[np.ndarray, np.ndarray | None]:
    constants = {tensor.name: tensor for tensor in worker.simulator(subject).extractor.model.graph.initializer}
    return values_of(constants[layer.weights]), values_of(constants[layer.bias]) if layer.bias else None


def _input(worker: Worker, sample: str, name: str) -> np.ndarray:
    return worker.arrays(sample)[name]


def _advance(worker: Worker, subject: Subject, shard: Shard, stage: Stage) -> None:
    """Known sizes make a faster session; open ones let it serve samples that differ in size."""
    is_static = worker.simulator(subject).is_static
    sessions = worker.state(Stage, lambda: Budgeted[Any](2))
    model = sessions.get(stage.model, lambda: worker.model(stage.model))
    for index, kept in enumerate(shard.tensors):
        feeds = {value.name: kept[value.name]() for value in model.graph.input}
        shapes = {name: array.shape if is_static else None for name, array in feeds.items()}

        def opened(feeds: Arrays = feeds, shapes: Any = shapes) -> OrtSession:
            declare_inputs(model, feeds, shapes)
            return OrtSession(model)

        made = sessions.get((stage.model, *shapes.values()), opened).run(feeds)
        kept = shard.tensors[index] = {name: array for name, array in kept.items() if name in stage.alive}
        kept |= {name: worker.stash.keep(array) for name, array in made.items()}
    shard.stages += 1

"""Work on the layers that a CPU can run in int8."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from qbisect_workers.fitting.solve import gptq
from qbisect_workers.fitting.sums import RunningSums, Sums
from qbisect_workers.graph.cpu_layers import Layer, linear_maps
from qbisect_workers.graph.cpu_nodes import as_edits
from qbisect_workers.graph.cpu_weights import with_weights
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.probes import Runner
from qbisect_workers.tasks.surveys import Survey
from qbisect_workers.tasks.worker import Subject, Worker


@dataclass(frozen=True)
class ChannelMoments(Survey):
    """For each tensor, five rows over its channels: the lowest value, the highest, the sum, its squares, the count."""

    tensors: tuple[tuple[str, int], ...]  # each with the axis of its channels

    def run(self, worker: Worker) -> Arrays:
        found = {}
        for arrays in worker.simulator(self.subject).trace({}, worker.arrays(self.sample), dict(self.tensors)):
            # A branch that did not run gives an empty row, and a Loop gives one row of all its values.
            for name, axis in (each for each in self.tensors if each[0] in arrays and arrays[each[0]].ndim > 1):
                rows = _rows(arrays[name], axis)
                sums = rows.sum(0, dtype=float), np.einsum("ij,ij->j", rows, rows, dtype=float)
                ends = rows.min(0, initial=np.inf), rows.max(0, initial=-np.inf)
                found[f"{axis} {name}"] = np.stack([*ends, *sums, np.full(rows.shape[1], len(rows))])
        return found


@dataclass(frozen=True)
class Int8Alone:
    """The float graph with one layer in int8, as this CPU's kernels compute it."""

    subject: Subject  # the user's float model: a quantized model's graph may have lost its layers to rewrites
    layer: Layer
    fit: str  # a blob, without the weights

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, self.fit)

    def prepare(self, worker: Worker, subject: Subject) -> Runner:
        simulator = worker.simulator(self.subject)
        model = simulator.extractor.model
        fit = with_weights(worker.arrays(self.fit), linear_maps(model.graph, self.layer))
        placed = simulator.place(list(as_edits(model, self.layer, fit)))
        return lambda sample, state: simulator.run(placed, worker.floats(self.subject, sample), state)


@dataclass(frozen=True)
class Gptq:
    """The fits of some layers, with weights whose rounding errors make up for each other. Keys begin with an index."""

    subject: Subject
    samples: tuple[str, ...]
    layers: tuple[tuple[Layer, str], ...]  # each with the blob of its fit, without the weights

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, *self.samples, *(fit for _, fit in self.layers))

    def run(self, worker: Worker) -> Arrays:
        simulator, found = worker.simulator(self.subject), Arrays()
        fits = {layer: worker.arrays(fit) for layer, fit in self.layers}
        sums = {layer: RunningSums() for layer in fits}
        inputs = [(layer, copy.input) for layer in fits for copy in layer.copies]
        for sample in self.samples:
            for arrays in simulator.trace({}, worker.arrays(sample), {name for _, name in inputs}):
                for layer, name in (each for each in inputs if each[1] in arrays and arrays[each[1]].size):
                    fit = fits[layer]
                    rows = _rows(arrays[name], layer.axis) - fit.get("mean", fit.get("shift", 0))
                    sums[layer].add((rows * fit.get("factor", 1)).T)
        for index, (layer, fit) in enumerate(fits.items()):
            total = sums.pop(layer).total()
            rounding = partial(_rounded, total) if total else np.round
            whole = with_weights(fit, linear_maps(simulator.extractor.model.graph, layer), rounding)
            found |= {f"{index}:{key}": values for key, values in whole.items()}
        return found


def _rounded(sums: Sums, steps: np.ndarray) -> np.ndarray:
    limit = np.broadcast_to(127.0, steps.T[None].shape)
    return gptq(steps.T[None], sums.products(np.zeros((1, sums.inputs))), sums.count, -limit, limit)[0].T


def _rows(values: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])

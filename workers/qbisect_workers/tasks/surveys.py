"""Tasks that describe the tensors inside a graph on one sample. Each returns named arrays of statistics."""

from dataclasses import dataclass

import numpy as np

from qbisect_workers.graph.edits import Edit, Quantize
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.padding import Padding
from qbisect_workers.tasks.worker import Subject, Worker

GLIMPSE = 4096  # values kept of a tensor
OUTLINE = 256


def power(values: np.ndarray) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64))


def glimpse(values: np.ndarray) -> np.ndarray:
    """A fixed random choice of a tensor's values; a stride would land on the same columns again and again."""
    return values.ravel()[np.random.default_rng(0).integers(values.size, size=GLIMPSE)]


@dataclass(frozen=True)
class Survey:
    subject: Subject
    sample: str

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, self.sample)


@dataclass(frozen=True)
class Outline(Survey):
    """Whether the outputs are finite, and a few values by which two samples' outputs differ."""

    def run(self, worker: Worker) -> Arrays:
        outputs = worker.simulator(self.subject).run({}, worker.floats(self.subject, self.sample))
        finite = all(np.isfinite(output).all() for output in outputs)
        filled = (output if output.size and finite else np.zeros(1) for output in outputs)
        values = [[*glimpse(array)[:OUTLINE], array.min(), array.max(), array.mean(dtype=float)] for array in filled]
        return {"finite": np.array(finite), "values": np.array(values, float)}


@dataclass(frozen=True)
class Channels(Survey):
    """For each output, its power, and the lowest value, the highest and the power at each index of two axes."""

    padding: Padding

    def run(self, worker: Worker) -> Arrays:
        found, floats = {}, worker.floats(self.subject, self.sample)
        outputs = self.padding.removed(worker.simulator(self.subject).run({}, floats), floats)
        for index, output in enumerate(outputs):
            found[f"{index} power"] = np.array(power(output))
            for axis in (1, -1) if output.ndim > 1 and output.size else ():
                rows = np.moveaxis(output, axis, 0).reshape(output.shape[axis], -1)
                found[f"{index} {axis}"] = np.stack([rows.min(1), rows.max(1), np.square(rows, dtype=float).sum(1)])
        return found


@dataclass(frozen=True)
class Extremes(Survey):
    """A row for each tensor: its lowest and its highest value."""

    tensors: tuple[str, ...]

    def run(self, worker: Worker) -> Arrays:
        traced = worker.simulator(self.subject).trace({}, worker.arrays(self.sample), set(self.tensors))
        found = {name: (array.min(), array.max()) for arrays in traced for name, array in arrays.items() if array.size}
        return {"extremes": np.array([found.get(name, (0, 0)) for name in self.tensors], float)}


@dataclass(frozen=True)
class Glimpses(Survey):
    """For each tensor, some of its values."""

    tensors: tuple[str, ...]

    def run(self, worker: Worker) -> Arrays:
        traced = worker.simulator(self.subject).trace({}, worker.arrays(self.sample), set(self.tensors))
        return {name: glimpse(array) for arrays in traced for name, array in arrays.items() if array.size}


@dataclass(frozen=True)
class Drift(Survey):
    """For each quantized tensor: its power, the noise of its own quantizer, and all noise that has reached it."""

    edits: tuple[Edit, ...]

    def run(self, worker: Worker) -> Arrays:
        simulator, sample = worker.simulator(self.subject), worker.arrays(self.sample)
        qparams_by_id = {edit.tensor: edit.qparams for edit in self.edits if isinstance(edit, Quantize)}
        floats, edited = (
            simulator.trace({}, sample, qparams_by_id),
            simulator.trace(simulator.place(self.edits), sample, qparams_by_id),
        )
        found = {}
        for exact, noisy in zip(floats, edited, strict=True):
            for name, values in exact.items():
                own = qparams_by_id[name].decode(qparams_by_id[name].encode(values)) - values
                reached = noisy[name] - values if noisy[name].shape == values.shape else values
                found[name] = np.array([power(values), power(own), power(reached)])
        return found

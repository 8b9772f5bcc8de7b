"""The task that finds the useful share of each part of the outputs."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.parts import Part
from qbisect.metrics.useful import Moments
from qbisect.model.graphs import MOVING_OPS, data_inputs
from qbisect.model.pair import output_names
from qbisect.model.quant_model import QuantModel
from qbisect_workers.graph.subgraphs import varying_tensors
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.padding import Padding
from qbisect_workers.tasks.worker import Subject, Worker

ARITHMETIC = ("Add", "Div", "Mul", "Sub")
MOST_COPIES = 6  # for one output


@dataclass(frozen=True)
class Usefulness:
    subject: Subject
    samples: tuple[str, ...]
    padding: Padding
    parts: tuple[Part, ...]  # in the order of their outputs
    copies: tuple[tuple[str, ...], ...]  # for each output, the tensors that may pass through to it

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, *self.samples)

    def run(self, worker: Worker) -> Arrays:
        simulator, wanted = worker.simulator(self.subject), {name for names in self.copies for name in names}
        moments = {part.output: Moments(p for p in self.parts if p.output == part.output) for part in self.parts}
        for sample in self.samples:
            feed = worker.floats(self.subject, sample)
            outputs = simulator.run({}, feed)
            traced = {name: array for arrays in simulator.trace({}, feed, wanted) for name, array in arrays.items()}
            for index, sums in moments.items():
                arrays = (outputs[index], *(_shaped_as(outputs[index], traced[name]) for name in self.copies[index]))
                sums.add(np.stack([self.padding.cut(index, array, feed) for array in arrays], dtype=float))
        return {"shares": np.array([share for sums in moments.values() for share in sums.shares()])}


def _shaped_as(output: np.ndarray, copy: np.ndarray) -> np.ndarray:
    fits = copy.size == output.size and np.isfinite(copy).all()
    return copy.reshape(output.shape) if fits else np.zeros_like(output)


def copies_of_inputs(quant: QuantModel, inputs: Collection[str]) -> tuple[tuple[str, ...], ...]:
    """For each output, the tensors of its size that are these inputs, or those moved, resized or scaled."""
    graph, topology, outputs = quant.graph.graph, quant.topology, output_names(quant.graph)
    varying, copies, last = varying_tensors(graph), set(inputs), list(inputs)
    for node in graph.node:
        read = [name for name in (node.input if node.op_type in ARITHMETIC else data_inputs(node)) if name in varying]
        moves = node.op_type in MOVING_OPS or node.op_type in ("Cast", "Upsample")
        scales = node.op_type in ARITHMETIC and len(read) == 1 and (node.op_type != "Div" or read[0] == node.input[0])
        if read and copies.issuperset(read) and (moves or scales):
            copies.update(node.output)
        elif node.op_type not in ("Shape", "Size"):
            last += [topology.origin(name) for name in node.input if name in copies]

    def of_size(output: str) -> tuple[str, ...]:
        if output in copies:
            return ()
        size = _size(quant, output)
        fitting = [name for name in dict.fromkeys(last) if len({size, _size(quant, name)} - {None}) < 2]
        return tuple(fitting[:MOST_COPIES])

    return tuple(map(of_size, outputs))


def _size(quant: QuantModel, name: str) -> int | None:
    return None if None in (quant.topology.shape(name) or [None]) else quant.topology.elements(name)

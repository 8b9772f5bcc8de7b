"""Following each channel from the Conv that computes it to those that read it.

A channel that meets only ops with `op(gain * x) == gain * op(x)` on its way may be scaled by its Conv, and scaled
back by its readers. Channels that are added must have the same gain, so they get one number. FIXED is the number of
all that meet any other op.
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from qbisect.model.graphs import Topology, attributes, data_inputs, opset_of
from qbisect_workers.fitting.layers import Layer
from qbisect_workers.graph.subgraphs import reads, varying_tensors

FIXED = 0
BY_CHANNEL = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "MaxPool", "PRelu", "Resize")
SHUFFLING = ("Concat", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def number_channels(model: onnx.ModelProto, layers: Sequence[Layer]) -> dict[str, np.ndarray]:
    """For each tensor with its channels on axis 1, their numbers."""
    return _Follower(model, layers).numbers()


class _Follower:
    def __init__(self, model: onnx.ModelProto, layers: Sequence[Layer]) -> None:
        self._topology, self._opset = Topology(model.graph), opset_of(model)
        self._varying, self._convs = varying_tensors(model.graph), {each.output for each in layers if each.window}
        self._parents = [FIXED]
        self._marks: dict[str, np.ndarray] = {}  # a number for each value, in a shape that broadcasts
        for node in model.graph.node:
            if not self._follow(node):
                self._fix(*reads(node))
        self._fix(*(value.name for value in model.graph.output))

    def numbers(self) -> dict[str, np.ndarray]:
        roots = np.array([self._root(number) for number in range(len(self._parents))])
        return {name: roots[channels] for name in self._marks if (channels := self._channels(name)) is not None}

    def _follow(self, node: onnx.NodeProto) -> bool:
        op, output, marked = node.op_type, node.output[0], [name for name in node.input if name in self._marks]
        shape = self._topology.shape(output) or ()
        if output in self._convs and shape[1:] and shape[1]:
            if self._channels(node.input[0]) is None:
                self._fix(node.input[0])
            self._parents += range(len(self._parents), len(self._parents) + shape[1])
            return self._mark(output, np.array(self._parents[-shape[1] :]))
        if not marked or op == "Shape":
            return True
        if op in ("Identity", "Relu"):
            self._marks[output] = self._marks[marked[0]]
            return True
        sides = [
            self._channels(name) if len(self._topology.shape(name) or ()) == len(shape) else None for name in marked
        ]
        if all(side is not None for side in sides) and shape[1:]:
            if op == "Concat" and attributes(node)["axis"] % len(shape) == 1:
                sizes = [(self._topology.shape(name) or (None, None))[1] for name in node.input]
                parts = zip(map(self._channels, node.input), sizes, strict=True)
                return all(sizes) and self._mark(
                    output,
                    np.concatenate([np.full(size or 0, FIXED) if part is None else part for part, size in parts]),
                )
            if all(len(side) == shape[1] for side in sides if side is not None) and self._passes(node, marked):
                self._join(*sides)
                return self._mark(output, sides[0])
        return op in SHUFFLING and self._shuffle(node)

    def _passes(self, node: onnx.NodeProto, marked: Sequence[str]) -> bool:
        if node.op_type in ("Add", "Sub"):
            return len(marked) == 2
        if node.op_type == "Mul":
            return len(marked) == 1
        averages = node.op_type == "ReduceMean" and min(attributes(node).get("axes", [0])) > 1
        return (averages or node.op_type in (*BY_CHANNEL, "Div")) and marked == node.input[:1]

    def _shuffle(self, node: onnx.NodeProto) -> bool:
        """Run the node on the numbers themselves."""
        feeds = {}
        for name in filter(None, node.input):
            shape, stored = self._topology.shape(name), self._topology.origin(name)
            if name in data_inputs(node) and shape and all(shape):
                feeds[name] = np.broadcast_to(self._marks.get(name, np.int32(FIXED)), shape)  # type: ignore[arg-type]
            elif name not in data_inputs(node) and stored in self._topology.constants:
                feeds[name] = self._topology.array(stored)
            else:
                return False
        moved = ReferenceEvaluator(node, opsets={"": self._opset}).run(None, feeds)
        self._marks.update(zip(node.output, map(np.asarray, moved), strict=True))
        return True

    def _channels(self, name: str) -> np.ndarray | None:
        marks = self._marks.get(name)
        if marks is None or marks.ndim < 2:
            return None
        rows = marks.swapaxes(0, 1).reshape(marks.shape[1], -1)
        return rows[:, 0] if (rows == rows[:, :1]).all() else None

    def _mark(self, name: str, channels: np.ndarray | None) -> bool:
        rank = len(self._topology.shape(name) or ())
        self._marks[name] = np.asarray(channels, np.int32).reshape(1, -1, *(1,) * (rank - 2))
        return True

    def _fix(self, *names: str) -> None:
        for name in (name for name in names if name in self._marks):
            numbers = np.unique(self._marks[name])
            self._join(numbers, np.full(len(numbers), FIXED))

    def _join(self, *sides: np.ndarray | None) -> None:
        for numbers in zip(*sides, strict=True):
            roots = [self._root(number) for number in numbers]
            self._parents[max(roots)] = min(roots)

    def _root(self, number: int) -> int:
        while self._parents[number] != number:
            number = self._parents[number]
        return int(number)

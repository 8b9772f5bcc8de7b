"""Quantizers that round values which lie on their grid already. A third of a model's can, and each takes time.

Conv -> [step s] -> Mul by 3 -> [step 3 s]      the second changes nothing
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from qbisect_workers.graph.edits import Edit, Quantize, QuantParams

PICKING_OPS = ("Flatten", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
SAME_STEP = 1e-6  # relative: float32's own rounding


class Repeats:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._producers = {name: node for node in graph.node if not node.domain for name in node.output}
        single = (
            tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT and set(tensor.dims) <= {1}
        )
        self._numbers = {tensor.name: numpy_helper.to_array(tensor).item() for tensor in single}

    def without(self, edits: Sequence[Edit]) -> list[Edit]:
        by_tensor = {edit.tensor: edit for edit in edits}
        return [edit for edit in edits if not self._repeats(edit, by_tensor)]

    def _repeats(self, edit: Edit, edits: Mapping[str, Edit]) -> bool:
        if not (qparams := _even_qparams(edit)):
            return False
        name, gain = edit.tensor, 1.0
        while step := self._source(name, edits):
            name, gain = step[0], gain * step[1]
            if name in edits:
                first = _even_qparams(edits[name])
                alike = first and replace(first, scales=qparams.scales) == qparams
                return bool(first and alike and math.isclose(first.step * gain, qparams.step, rel_tol=SAME_STEP))
        return False

    def _source(self, name: str, edits: Mapping[str, Edit]) -> tuple[str, float] | None:
        """The tensor whose values this one takes, and their factor."""
        node = self._producers.get(name)
        if node and node.op_type in PICKING_OPS:
            return node.input[0], 1.0
        if node and node.op_type in ("Mul", "Div"):
            left, right = (self._number(operand, edits) for operand in node.input)
            if right:
                return node.input[0], right if node.op_type == "Mul" else 1 / right
            if left and node.op_type == "Mul":
                return node.input[1], left
        return None

    def _number(self, name: str, edits: Mapping[str, Edit]) -> float | None:
        """A constant of one value, with its own edit."""
        node = self._producers.get(name)
        number = self._number(node.input[0], edits) if node and node.op_type == "Identity" else self._numbers.get(name)
        if number is None or name not in edits:
            return number
        qparams = _even_qparams(edits[name])
        return qparams.decode(qparams.encode(np.array(number, np.float32))).item() if qparams else None


def _even_qparams(edit: Edit) -> QuantParams | None:
    """With one step for the whole tensor."""
    return edit.qparams if isinstance(edit, Quantize) and len(edit.qparams.scales) == 1 else None

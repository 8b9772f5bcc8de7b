"""The same float function in fewer passes over its tensors, for the segments that probes only run through.

Exporters spell out scales, shifts and HardSwish with one number in each node. ONNX Runtime fuses none of those, and
leaves its fast layout for each. So an image-like tensor is held as `gain * base + shift` until a node needs it:

    Conv -> Mul -> Add -+-> Add 3 -> Clip 0..6 -+-> Mul -> Div 6 -> Mul -> Add
                        +-----------------------+
    becomes    Conv -> BatchNormalization -+-> HardSigmoid -+-> Mul -> BatchNormalization
                                           +----------------+
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect_workers.graph.subgraphs import reads, shape_of


@dataclass(frozen=True)
class _Affine:
    base: str
    gain: float = 1.0
    shift: float = 0.0


def condensed(model: onnx.ModelProto, values: Mapping[str, onnx.ValueInfoProto]) -> onnx.ModelProto:
    """A copy. `values` tell the types and shapes of its tensors."""
    condenser, graph = _Condenser(model, values), model.graph
    readers = Counter(name for node in graph.node for name in reads(node))
    outputs = {value.name for value in graph.output}
    for node in graph.node:
        condenser.take(node)
        if readers[node.output[0]] > 1 or node.output[0] in outputs:
            condenser.compute(node.output[0])
    return condenser.model


class _Condenser:
    def __init__(self, model: onnx.ModelProto, values: Mapping[str, onnx.ValueInfoProto]) -> None:
        self.model, self._values = onnx.ModelProto(), values
        self.model.CopyFrom(model)
        self.model.graph.ClearField("node")
        single = (t for t in model.graph.initializer if t.data_type == t.FLOAT and set(t.dims) <= {1})
        numbers = {tensor.name: numpy_helper.to_array(tensor).item() for tensor in single}
        self._numbers = {name: number for name, number in numbers.items() if math.isfinite(number)}
        self._owed: dict[str, _Affine] = {}  # the tensors that no node computes yet

    def take(self, node: onnx.NodeProto) -> None:
        if node.op_type == "Identity" and node.input[0] in self._numbers:
            self._numbers[node.output[0]] = self._numbers[node.input[0]]
        if not node.domain and self._channels(node.output[0]) and (affine := self._as_affine(node)):
            self._owed[node.output[0]] = affine
            return
        for name in reads(node):
            self.compute(name)
        self.model.graph.node.append(node)

    def compute(self, name: str) -> None:
        affine = self._owed.pop(name, None)
        if affine and affine == _Affine(affine.base):
            self._add("Identity", [affine.base], name)
        elif affine:
            roles = {"gain": affine.gain, "shift": affine.shift, "mean": 0.0, "variance": 1.0}
            names = [f"{name}::{role}" for role in roles]
            constants = (np.full(self._channels(name), value, np.float32) for value in roles.values())
            self.model.graph.initializer.extend(map(numpy_helper.from_array, constants, names))
            self._add("BatchNormalization", [affine.base, *names], name, epsilon=0.0)

    def _as_affine(self, node: onnx.NodeProto) -> _Affine | None:
        inner = f"{node.output[0]}::base"
        match node.op_type, [self._operand(name) for name in node.input]:
            case "Identity", [_Affine() as x]:
                return x
            case "Add", [_Affine() as x, float(term)] | [float(term), _Affine() as x]:
                return _Affine(x.base, x.gain, x.shift + term)
            case "Mul", [_Affine() as x, float(factor)] | [float(factor), _Affine() as x]:
                return _Affine(x.base, x.gain * factor, x.shift * factor)
            case "Div", [_Affine() as x, float(divisor)] if divisor:
                return _Affine(x.base, x.gain / divisor, x.shift / divisor)
            case "Mul", [_Affine(shift=0) as x, _Affine(shift=0) as y]:
                return _Affine(self._add("Mul", [x.base, y.base], inner), x.gain * y.gain)
            case "Clip", [_Affine() as x, 0.0, float(top)] if x.shift and top > 0:
                executor = self._add("HardSigmoid", [x.base], inner, alpha=x.gain / top, beta=x.shift / top)
                return _Affine(executor, top)
        return None

    def _operand(self, name: str) -> _Affine | float | None:
        if name in self._numbers:
            return self._numbers[name]
        return self._owed.get(name, _Affine(name)) if self._channels(name) else None

    def _channels(self, name: str) -> int:
        """0 for what is no float image."""
        value = self._values.get(name, onnx.ValueInfoProto())
        shape = shape_of(value) or ()
        return shape[1] or 0 if len(shape) == 4 and value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT else 0

    def _add(self, op: str, inputs: list[str], output: str, **attributes: float) -> str:
        self.model.graph.node.append(helper.make_node(op, inputs, [output], None, None, None, None, **attributes))
        return output

"""Two ways to compute a HardSwish or a SiLU so that its channels can be scaled. Each needs a copy of its Conv.

    As x * gate(x):            Conv / 6 ----------------------+-> Mul
                               Conv + 3 -> Clip(0, 6) --------+

    As Relu(x) + dip(x):       Conv -> Relu ------------------+-> Add
                               Conv -> Dip -> gain by channel +

A gate is exact for the narrowest channels, but its product leaves half of the codes unused. With a dip the result can
be asymmetric: the BPU runs the gain and the Add as one, and the bias holds the offset.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qbisect.backends.horizon.restructuring import INT8, narrow_qparams, own_constant, pinned, set_constant
from qbisect.backends.horizon.symmetric import takes_offset
from qbisect.model.dialects.hz_calibration import CALIBRATION
from qbisect.model.dialects.hz_ops import DIP, DOMAIN
from qbisect.model.dialects.hz_writing import calibration_node, qparams_of, set_qparams, weights_node
from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, replace_nodes
from qbisect.model.quant_model import QuantModel

GATE = "/gate"
SIGMOID_RANGE = 5.49897  # that hb_mapper gives the input of a Sigmoid in int8
DIPS = {"HzHardSwish": (3.0, 0.375), "HzSwish": (7.0, 0.28)}  # how far from 0 each reaches, and its depth


def splittable(quant: QuantModel) -> dict[str, tuple[str, ...]]:
    """The HardSwish and SiLU nodes that alone read a Conv, each with the tensor ids around it and those of its gate."""
    topology, found = Topology(quant.source.graph), dict[str, tuple[str, ...]]()
    for node in (node for node in quant.source.graph.node if node.op_type in DIPS):
        before, after = topology.producers.get(node.input[0]), topology.readers[node.output[0]]
        conv = topology.producers.get(before.input[0]) if before and narrow_qparams(before) else None
        if conv and takes_offset(conv) and len(after) == 1 and narrow_qparams(after[0]):
            alone = len(topology.readers[node.input[0]]) == len(topology.readers[conv.output[0]]) == 1
            if alone and len(conv.input) == 3 and all(own_constant(topology, name) for name in conv.input[1:]):
                gate = f"{node.name}{GATE}_calibrated", f"{node.name}{GATE}/input_calibrated"
                found[node.name] = node.input[0], after[0].output[0], *gate
    return found


def dip_quantizers(quant: QuantModel) -> set[str]:
    """The tensor ids on both sides of each dip. Its table is for 8 bits, and its ranges are known."""
    dips = [node for node in quant.source.graph.node if node.op_type == DIP]
    return {name for node in dips for name in (node.input[0], f"{node.output[0]}_calibrated")}


@dataclass(frozen=True)
class Split:
    """One activation function. Either form gives the nodes that replace it and the quantizer before it."""

    model: onnx.ModelProto
    topology: Topology
    node: onnx.NodeProto

    def as_gate(self) -> Iterator[onnx.NodeProto]:
        node, name, is_hard = self.node, self.node.name + GATE, self.node.op_type == "HzHardSwish"
        yield from self._copy(shift=3 * is_hard)
        if is_hard:
            yield helper.make_node("Clip", [f"{name}/input", *self._constants("clip", low=0, high=6)], [name], name)
            for each in self._conv.input[1:]:
                set_constant(self.topology, each, self._values(each) / 6)
            held = {each: qparams_of(self.topology.producers[each]) for each in (self._conv.input[1], node.input[0])}
            sixths = {at: replace(q, scales=tuple(scale / 6 for scale in q.scales)) for at, q in held.items() if q}
            set_qparams(self.model, sixths)
        else:
            yield _rounded(f"{name}/input", SIGMOID_RANGE)
            yield helper.make_node("Sigmoid", [f"{name}/input_calibrated"], [name], name)
        yield _rounded(name, 6 if is_hard else 1)
        yield self._rounding
        yield helper.make_node("Mul", [node.input[0], f"{name}_calibrated"], node.output, node.name)

    def as_dip(self) -> Iterator[onnx.NodeProto]:
        node, name, (reach, depth) = self.node, self.node.name + GATE, DIPS[self.node.op_type]
        count, positive = len(self._values(self._conv.input[2])), f"{node.name}/positive"
        yield from self._copy(shift=0)
        yield _rounded(f"{name}/input", reach)
        yield helper.make_node(DIP, [f"{name}/input_calibrated"], [name], name, domain=DOMAIN, of=node.op_type)
        yield _rounded(name, depth)
        gain = {"name": f"{name}/gain", "group": count, "kernel_shape": [1, 1]}
        yield from self._layer("gain", f"{name}_calibrated", np.ones((count, 1, 1, 1)), np.zeros(count), **gain)
        yield helper.make_node("Relu", self._conv.output, [positive], positive)
        (rounding := self._rounding).input[0] = positive
        yield rounding
        yield helper.make_node("Add", [f"{name}/gain", node.input[0]], node.output, node.name)

    @property
    def _rounding(self) -> onnx.NodeProto:
        return self.topology.producers[self.node.input[0]]

    @property
    def _conv(self) -> onnx.NodeProto:
        return self.topology.producers[self._rounding.input[0]]

    def _copy(self, shift: float) -> Iterator[onnx.NodeProto]:
        conv, (weights, bias) = self._conv, map(self._values, self._conv.input[1:])
        return self._layer("input", conv.input[0], weights, bias + shift, name=conv.name + GATE, **attributes(conv))

    def _layer(
        self, role: str, source: str, weights: np.ndarray, bias: np.ndarray, **given: Any
    ) -> Iterator[onnx.NodeProto]:
        stored = self._constants(role, weights=weights, bias=bias)
        yield (held := weights_node(stored[0], weights, given.get("group", 1)))
        yield helper.make_node("Conv", [source, held.output[0], stored[1]], [f"{self.node.name}{GATE}/{role}"], **given)

    def _constants(self, role: str, **values: np.ndarray | float) -> list[str]:
        start = f"{self.node.name}{GATE}/{role}"
        return [add_constant(self.model.graph, f"{start}/{k}", np.asarray(v, np.float32)) for k, v in values.items()]

    def _values(self, name: str) -> np.ndarray:
        return self.topology.array(self.topology.origin(name, (CALIBRATION,)))


Form = Callable[[Split], Iterator[onnx.NodeProto]]


def with_splits(quant: QuantModel, float_model: onnx.ModelProto, names: Collection[str], form: Form) -> QuantModel:
    model = copy_of(quant.source)
    topology, nodes = Topology(model.graph), list[onnx.NodeProto]()
    moved = {node.input[0] for node in model.graph.node if node.name in names}
    for node in (node for node in model.graph.node if node.output[0] not in moved):
        nodes += form(Split(model, topology, node)) if node.name in names else [node]
    replace_nodes(model.graph, nodes)
    return pinned(model, quant, float_model)


def _rounded(source: str, reach: float) -> onnx.NodeProto:
    return calibration_node(source, f"{source}_calibrated", INT8.holding(0, reach))

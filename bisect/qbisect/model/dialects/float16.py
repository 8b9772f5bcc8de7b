"""A model converted to float16: each of its float16 tensors is a quantizer, and each such constant a weight.

In a mixed model, the nodes that make or read a float32 tensor compute in float32, between Casts:

    a -> Mul -> b -> Sqrt -> c       with b in float32 is       a -> Cast -> Mul -> b -> Sqrt -> Cast -> c

ONNX Runtime has few float16 kernels for CPUs, and keeps the tensors between other nodes in float32. That would hide
an overflow that a GPU has. So these models are measured with Casts around every node.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
import onnx
from onnx import helper

from qbisect.errors import Unreadable
from qbisect.model.by_node import NodeQuantModel, Unit
from qbisect.model.constants import hoist_constants
from qbisect.model.dialects.alignment import FloatModel, Rounded
from qbisect.model.graphs import Topology, copy_of, drop_unused, replace_nodes
from qbisect.model.halves import HALF, SINGLE, half_tensors, has_halves, widen_attributes, with_single_ends
from qbisect.model.quant_model import WEIGHTED_OPS, Alignment, Quantizer, QuantModel, Weight
from qbisect.model.recipe import Recipe
from qbisect_workers.graph.edits import HalfParams
from qbisect_workers.graph.subgraphs import bodies, reads
from qbisect_workers.graph.weights import Stored, tensor_of, values_of

SMALLEST, LARGEST = 1.2e-7, 1e4  # converters move constants into this range
WEIGHTED_COST = 4.0  # such a node does most of the work


def recognises(model: onnx.ModelProto) -> bool:
    return has_halves(model)


def read(model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
    floats, topology, halves = FloatModel(float_model), Topology(model.graph), _halves(model)
    plain = _in_single(model, halves, halves, {})
    graph, ends = plain.graph, {value.name for value in (*model.graph.input, *model.graph.output)}
    quantizers, weights, swaps, found, nodes = [], [], Stored(), 0, []
    # A tensor id keeps its tensor's name, but for an input's.
    tensor_ids = {value.name: f"{value.name}::half" for value in graph.input if value.name in halves}
    for name, tensor_id in tensor_ids.items():
        nodes.append(helper.make_node("Identity", [name], [tensor_id]))
        quantizers.append(Quantizer(tensor_id, name, name, HalfParams(), frozen=True))
    held = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        for name in (name for name in dict.fromkeys(node.input) if name in halves and name in held):
            rounded = topology.array(name).astype(np.float32)
            tensor, exact = floats.constant(name, _as_rounded(rounded), node)
            found += exact is not None
            if exact is not None and not np.array_equal(exact, rounded):
                held[name].CopyFrom(tensor_of(exact, f"{name}::float"))
                nodes.append(helper.make_node("Identity", [held[name].name], [name]))
                weights.append(Weight(name, tensor, floats.node_name(node, node.output[0]), HalfParams(), rounded.size))
                swaps[name] = rounded
            del held[name]
        node.input[:] = [tensor_ids.get(name, name) for name in node.input]
        made = [name for name in node.output if name in halves]
        node.output[:] = [f"{name}::unrounded" if name in made else name for name in node.output]
        nodes += [node, *(helper.make_node("Identity", [f"{name}::unrounded"], [name]) for name in made)]
        for name in made:
            tensor = _user_name(topology, floats, name)
            quantizers.append(
                Quantizer(name, tensor, floats.node_name(node, tensor), HalfParams(), frozen=name in ends)
            )
    replace_nodes(graph, nodes)
    drop_unused(graph)
    constants = sum(name in topology.constants and bool(topology.readers[name]) for name in halves)
    alignment = Alignment(len(quantizers), sum(q.tensor in floats.tensors for q in quantizers), constants, found)
    return HalfModel("float16", plain, tuple(quantizers), tuple(weights), swaps, alignment, model)


@dataclass(frozen=True, eq=False)
class HalfModel(NodeQuantModel):
    @cached_property
    def units(self) -> Sequence[Unit]:
        """A tensor and its copies, with the constants of the nodes that make them."""
        rounded, units = {weight.tensor_id for weight in self.weights}, []
        for group in (group for group in self.copies() if not group[0].frozen):
            nodes = [node for q in group if (node := self.topology.producers.get(f"{q.tensor_id}::unrounded"))]
            # A node that makes an output has no unit of its own.
            last = [node for q in group for node in self.topology.readers[q.tensor_id] if self._makes_frozen(node)]
            constants = dict.fromkeys(name for node in (*nodes, *last) for name in node.input if name in rounded)
            cost = WEIGHTED_COST if any(node.op_type in WEIGHTED_OPS for node in nodes) else 1.0
            units.append(Unit((*(quantizer.tensor_id for quantizer in group), *constants), cost))
        return units

    def mixed(self, recipe: Recipe) -> onnx.ModelProto:
        singles = {q.tensor_id for q in self.quantizers if self.qparams(q, recipe) is None}
        weights = (weight.tensor_id for weight in self.weights if weight.tensor_id in recipe.bits)
        exact = {tensor_id: self.topology.array(f"{tensor_id}::float") for tensor_id in weights}
        return _in_single(self.source, _halves(self.source), singles | exact.keys(), exact)

    def as_measured(self, model: onnx.ModelProto) -> onnx.ModelProto:
        model = copy_of(model)
        hoist_constants(model.graph)
        halves = _halves(model)
        return with_single_ends(_in_single(model, halves, set(), {}, everywhere=True))

    def _makes_frozen(self, node: onnx.NodeProto) -> bool:
        quantizer = self.by_id.get(node.output[0].removesuffix("::unrounded"))
        return quantizer is None or quantizer.frozen


def _halves(model: onnx.ModelProto) -> set[str]:
    halves = half_tensors(model)
    for node in model.graph.node:
        if any(bodies(node)) and not halves.isdisjoint((*reads(node), *node.output)):
            raise Unreadable(f"{node.name} is a {node.op_type} in float16. Convert the model with that node blocked.")
    return halves


def _in_single(
    source: onnx.ModelProto,
    halves: Container[str],
    singles: set[str],
    exact: Mapping[str, np.ndarray],
    everywhere: bool = False,
) -> onnx.ModelProto:
    """With some tensors in float32, and the nodes around them, or all nodes."""
    model, nodes = copy_of(source), list[onnx.NodeProto]()
    graph, taken = model.graph, {name for node in source.graph.node for name in node.output}
    for tensor in (tensor for tensor in graph.initializer if tensor.name in singles):
        values = exact[tensor.name] if tensor.name in exact else values_of(tensor).astype(np.float32)
        tensor.CopyFrom(tensor_of(values, tensor.name))

    def single(name: str) -> str:
        if name not in halves or name in singles:
            return name
        wide = next(new for index in count() if (new := f"{name}_single{index}") not in taken)
        taken.add(wide)
        return wide

    def cast(name: str, output: str, kind: int) -> onnx.NodeProto:
        return helper.make_node("Cast", [name], [output], f"Cast({output if kind == SINGLE else name})", to=kind)

    for node in graph.node:
        if not (everywhere or singles.intersection([*node.input, *node.output])):
            nodes.append(node)
            continue
        inputs, outputs = ({name: single(name) for name in names} for names in (node.input, node.output))
        nodes += [cast(old, new, SINGLE) for old, new in inputs.items() if old != new]
        node.input[:], node.output[:] = [inputs[name] for name in node.input], [outputs[name] for name in node.output]
        widen_attributes(node)
        nodes += [node, *(cast(new, old, HALF) for old, new in outputs.items() if old != new)]
    replace_nodes(graph, nodes)
    graph.ClearField("value_info")
    for value in (value for value in (*graph.input, *graph.output) if value.name in singles):
        value.type.tensor_type.elem_type = SINGLE
    return model


def _as_rounded(values: np.ndarray) -> Rounded:
    magnitudes = np.abs(values)
    return Rounded(values, np.maximum(magnitudes * 2.0**-10, SMALLEST), magnitudes >= LARGEST)


def _user_name(topology: Topology, floats: FloatModel, name: str) -> str:
    """A converter moves the user's name to the other side of a Cast that it adds."""
    node = topology.producers[name]
    before = node.input[:1] if node.op_type == "Cast" else []
    after = [reader.output[0] for reader in topology.readers[name] if reader.op_type == "Cast"]
    return next((other for other in (name, *before, *after) if other in floats.tensors), name)

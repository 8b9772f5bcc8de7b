"""A quantized model whose scales and other floats are float16, as is usual for a GPU.

It is read and changed in float32, and goes back to float16 when it is written.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, drop_unused
from qbisect_workers.graph.subgraphs import all_graphs, all_nodes
from qbisect_workers.graph.weights import tensor_of, values_of

HALF, SINGLE = TensorProto.FLOAT16, TensorProto.FLOAT


@dataclass(frozen=True)
class Halves:
    tensors: frozenset[str]  # that were float16
    others: frozenset[str]  # all the other tensors of the user's model
    nodes: Mapping[str, onnx.NodeProto]  # by output, as they were: those that name float16 in an attribute

    def narrowed(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Changes the model. A tensor that a plan added gets the type of the tensors that it meets."""
        graph, topology = model.graph, Topology(model.graph)
        halves, pending = set(self.tensors), list(self.tensors)
        for name in pending:
            for node in (*topology.readers[name], *filter(None, [topology.producers.get(name)])):
                pending += (new := {*node.input, *node.output} - self.others - halves - {""})
                halves |= new
        for node in all_nodes(graph):
            if node.output[0] in self.nodes:
                node.ClearField("attribute")
                node.attribute.extend(self.nodes[node.output[0]].attribute)
            elif node.op_type == "DequantizeLinear" and node.input[1] in halves - self.tensors:
                _keep_exact(graph, topology, node)
        for tensor in graph.initializer:
            if tensor.name in halves and tensor.data_type == SINGLE:
                tensor.CopyFrom(tensor_of(values_of(tensor).astype(np.float16), tensor.name))
        _retype(graph, self.tensors, HALF)
        drop_unused(graph)
        return model


def widened(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Halves]:
    halves, topology, model = half_tensors(model), Topology(model.graph), copy_of(model)
    nodes = {}
    for node in all_nodes(model.graph):
        if widen_attributes(node):
            nodes[node.output[0]] = topology.producers[node.output[0]]
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in halves):
        tensor.CopyFrom(tensor_of(values_of(tensor).astype(np.float32), tensor.name))
    _retype(model.graph, frozenset(halves), SINGLE)
    others = {*topology.producers, *topology.constants, *topology.values} - halves
    return model, Halves(frozenset(halves), frozenset(others), nodes)


def has_halves(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == HALF for tensor in model.graph.initializer) or any(
        attribute.name == "to" and attribute.i == HALF for node in model.graph.node for attribute in node.attribute
    )


def half_tensors(model: onnx.ModelProto) -> set[str]:
    """A node whose types cannot be inferred is taken to give what it gets first, and a DQ what its scale is."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    kinds = {name: value.type.tensor_type.elem_type for name, value in Topology(graph).values.items()}
    kinds |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in all_nodes(graph):
        like = {"QuantizeLinear": 2, "DequantizeLinear": 1, "GatherBlockQuantized": 2}.get(node.op_type, 0)
        for name in (name for name in node.output if name and not kinds.get(name)):
            kinds[name] = kinds.get("".join(node.input[like : like + 1]), 0)
    return {name for name, kind in kinds.items() if kind == HALF}


def widen_attributes(node: onnx.NodeProto) -> bool:
    """Whether it had any in float16."""
    types = [each for each in node.attribute if each.name in ("to", "dtype", "output_dtype") and each.i == HALF]
    tensors = [each.t for each in node.attribute if each.t.data_type == HALF]
    for attribute in types:
        attribute.i = SINGLE
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32)))
    return bool(types or tensors)


def with_single_ends(model: onnx.ModelProto) -> onnx.ModelProto:
    """It takes the float model's samples. Its float16 outputs become float32, under the same names."""
    graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
    for values in (graph.input, graph.output):
        for value in (v for v in values if v.type.tensor_type.elem_type == HALF and v.name not in constants):
            name, inner, value.type.tensor_type.elem_type = value.name, f"{value.name}::half", SINGLE
            for names in (names for node in all_nodes(graph) for names in (node.input, node.output) if name in names):
                names[:] = [inner if old == name else old for old in names]
            if value in graph.input:
                graph.node.insert(0, helper.make_node("Cast", [name], [inner], to=HALF))
            else:
                graph.node.append(helper.make_node("Cast", [inner], [name], to=SINGLE))
    return model


def _retype(graph: onnx.GraphProto, names: frozenset[str], kind: int) -> None:
    for each in all_graphs(graph):
        each.ClearField("value_info")
        for value in (value for value in (*each.input, *each.output) if value.name in names):
            value.type.tensor_type.elem_type = kind


def _keep_exact(graph: onnx.GraphProto, topology: Topology, node: onnx.NodeProto) -> None:
    """For a DQ with a new scale, which may be too small for float16.

    A bias or 16-bit weights are then stored in float16. An activation's scale is rounded up, so that nothing clips.
    """
    scale = topology.array(node.input[1])
    if node.input[0] not in topology.constants:
        low = scale.astype(np.float16)
        above = np.where(low < scale, np.nextafter(low, np.float16(np.inf)), low).astype(np.float32)
        topology.constants[node.input[1]].CopyFrom(tensor_of(above, node.input[1]))
    elif (codes := topology.array(node.input[0])).itemsize > 1:
        axis = attributes(node).get("axis", 1) % max(codes.ndim, 1) if scale.size > 1 else 0
        values = codes * scale.reshape(-1, *[1] * (codes.ndim - 1 - axis))  # these are symmetric
        stored = add_constant(graph, f"{node.output[0]}_half", values.astype(np.float16).reshape(codes.shape))
        node.CopyFrom(helper.make_node("Identity", [stored], node.output, node.name))

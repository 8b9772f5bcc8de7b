"""The layers that a CPU can run in int8. All else stays in float."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from qbisect_workers.graph.subgraphs import all_graphs, all_nodes, varying_tensors
from qbisect_workers.graph.weights import values_of


@dataclass(frozen=True)
class Layer:
    """One Conv, with the Relu behind it. Or all MatMuls and Gemms with weights that read one tensor."""

    input: str
    nodes: tuple[str, ...]
    outputs: tuple[str, ...]
    conv: bool
    # The node and the input of the factor and the offset that end a LayerNorm, if nothing else reads its result.
    norm: tuple[tuple[str, int], ...] = ()
    body: int = 0  # which of the model's graphs holds it
    twins: tuple["Layer", ...] = ()  # with its weights, in other bodies, as in a merged decoder. They share a fit.

    @property
    def copies(self) -> tuple["Layer", ...]:
        return (self, *self.twins)

    @property
    def all_nodes(self) -> list[str]:
        return [name for each in self.copies for name in each.nodes]

    @property
    def axis(self) -> int:
        """Of its input's channels."""
        return 1 if self.conv else -1


def find_layers(graph: onnx.GraphProto) -> list[Layer]:
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT}
    graphs, varying = all_graphs(graph), varying_tensors(graph)
    shown = {value.name for each in graphs for value in each.output}
    producers = {name: node for node in all_nodes(graph) for name in node.output}
    readers, groups = defaultdict(list), defaultdict(list)
    for body, each in enumerate(graphs):
        for node in each.node:
            for name in dict.fromkeys(node.input):
                readers[name].append(node)
            if _has_kernel(node, constants) and (node.input[0] in varying or body):
                groups[node.input[0], node.op_type == "Conv" and node.name, body].append(node)

    def end(node: onnx.NodeProto) -> str:
        after = readers[node.output[0]]
        clamped = node.op_type == "Conv" and [each.op_type for each in after] == ["Relu"]
        return after[0].output[0] if clamped and node.output[0] not in shown else node.output[0]

    def source(name: str, count: int = 1) -> onnx.NodeProto:
        """The node that makes a tensor which has just this many readers. Else one that matches nothing."""
        alone = len(readers[name]) == count and name not in shown
        return producers[name] if alone and name in producers else onnx.NodeProto()

    def norm(nodes: list[onnx.NodeProto]) -> tuple[tuple[str, int], ...]:
        last = source(nodes[0].input[0], len(nodes))
        last = source(last.input[0]) if last.op_type == "Reshape" else last
        if last.op_type == "LayerNormalization" and len(last.input) == 3:
            places = [(last, 1), (last, 2)]
        elif last.op_type == "Add" and source(last.input[0]).op_type == "Mul":
            places = [(source(last.input[0]), 1), (last, 1)]
        else:
            return ()
        width = constants[nodes[0].input[1]].dims[settings(nodes[0]).get("transB", 0)]
        fits = all(node.input[at] in constants and constants[node.input[at]].dims == [width] for node, at in places)
        return tuple((node.name, at) for node, at in places if fits)

    by_name, alike = {node.name: node for node in producers.values()}, dict[object, list[Layer]]()
    for (name, conv, body), nodes in groups.items():
        before = () if conv else norm(nodes)
        layer = Layer(name, tuple(node.name for node in nodes), tuple(map(end, nodes)), bool(conv), before, body)
        stored = [by_name[node].input[at] for node, at in before]
        key = repr(([(node.op_type, node.input[1:], settings(node)) for node in nodes], stored))
        is_twin = body and not conv and all(other.body != body for other in alike.get(key, ()))
        alike.setdefault(key if is_twin else layer, []).append(layer)
    return [replace(first, twins=tuple(others)) for first, *others in alike.values()]


def settings(node: onnx.NodeProto) -> dict:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _has_kernel(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> bool:
    if node.domain not in ("", "ai.onnx") or node.op_type not in ("MatMul", "Gemm", "Conv"):
        return False
    if not all(name in constants for name in node.input[1:] if name):
        return False
    weights, *bias = (tuple(constants[name].dims) for name in node.input[1:] if name)
    if node.op_type == "Conv":
        return len(weights) in (3, 4) and settings(node).get("group", 1) == 1
    one_row = all(size == 1 for shape in bias for size in shape[:-1])
    return len(weights) == 2 and 0 not in weights and one_row and not settings(node).get("transA")


def linear_maps(graph: onnx.GraphProto, layer: Layer) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each node's weights as [inputs, outputs], and its bias. A Conv's inputs go by place, then by channel."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    return [_linear_map(node, constants) for node in all_nodes(graph) if node.name in layer.nodes]


def _linear_map(node: onnx.NodeProto, constants: Mapping[str, onnx.TensorProto]) -> tuple[np.ndarray, np.ndarray]:
    weights, *bias = (values_of(constants[name]) for name in node.input[1:] if name)
    given = settings(node)
    if node.op_type == "Conv":
        weights = np.moveaxis(weights, (1, 0), (-2, -1)).reshape(-1, len(weights))
    matrix = np.float32(given.get("alpha", 1)) * (weights.T if given.get("transB") else weights)
    offset = given.get("beta", 1) * bias[0].ravel() if bias else 0
    return matrix, np.zeros(matrix.shape[1], np.float32) + offset

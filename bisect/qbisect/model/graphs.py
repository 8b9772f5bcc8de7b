"""Looking things up in an ONNX graph, and small changes to one."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qbisect_workers.graph.subgraphs import all_graphs, all_nodes, drop_unused, shape_of
from qbisect_workers.graph.weights import tensor_of, values_of

# Ops whose outputs hold values of their data inputs, unchanged.
MOVING_OPS = frozenset(
    """Concat DepthToSpace Expand Flatten Gather GlobalMaxPool Identity MaxPool Pad Reshape Resize Slice SpaceToDepth
    Split Squeeze Tile Transpose Unsqueeze""".split()  # noqa: SIM905
)
LEARNED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class Topology:
    """An index of a graph and of the bodies in it, as they were when the index was made."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        graphs = all_graphs(graph)
        nodes = list(all_nodes(graph) if graphs[1:] else graph.node)
        self.producers = {name: node for node in nodes for name in node.output}
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.values = {value.name: value for each in graphs for value in (*each.value_info, *each.input, *each.output)}
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in dict.fromkeys(filter(None, node.input)):
                self.readers[name].append(node)

    def array(self, name: str) -> np.ndarray:
        return values_of(self.constants[name])

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        if name in self.constants:
            return tuple(self.constants[name].dims)
        return shape_of(self.values[name]) if name in self.values else None

    def elements(self, name: str) -> int | None:
        shape = self.shape(name)
        return None if shape is None else math.prod(size or 1 for size in shape)

    def users(self, name: str, through: Iterable[str] = ("Identity",)) -> list[tuple[onnx.NodeProto, int]]:
        """The nodes that use a tensor, looking through some ops, each with the index of that input."""
        found = []
        for node in self.readers[name]:
            if node.op_type in through and node.input[0] == name:
                found += self.users(node.output[0], through)
            else:
                found += [(node, index) for index, other in enumerate(node.input) if other == name]
        return found

    def origin(self, name: str, through: Iterable[str] = ("Identity",)) -> str:
        """The tensor that this one is a copy of, looking through some ops."""
        while name in self.producers and self.producers[name].op_type in through:
            name = self.producers[name].input[0]
        return name


def data_inputs(node: onnx.NodeProto) -> Sequence[str]:
    """The inputs whose values a moving op passes on."""
    return node.input if node.op_type == "Concat" else node.input[:1]


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def opset_of(model: onnx.ModelProto) -> int:
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def replace_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    nodes = list(nodes)
    graph.ClearField("node")
    graph.node.extend(nodes)


def add_constant(graph: onnx.GraphProto, name: str, values: np.ndarray) -> str:
    graph.initializer.append(tensor_of(values, name))
    return name


def showing(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with these tensors as its outputs."""
    shown = copy_of(model)
    shown.graph.ClearField("output")
    shown.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    drop_unused(shown.graph)
    return shown


def with_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the shapes that can be inferred. Its old annotations go: quantizers leave wrong ones."""
    for graph in all_graphs(model.graph):
        graph.ClearField("value_info")
    return onnx.shape_inference.infer_shapes(model, data_prop=True)

"""Cutting a model into subgraphs that run on their own."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

SEGMENTS = 24
LEAST_NODES = 8  # in a segment: below that, calling it costs more than skipping it saves
MOST_NODES = 64  # as each probe builds a session for one
UNKNOWN_ELEMENTS = 2**20

gs.logger.G_LOGGER.severity = gs.logger.G_LOGGER.ERROR


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs inside an If, Loop or Scan."""
    attributes = node.attribute[:]  # far quicker than to walk through the message itself
    return iter([attribute.g for attribute in attributes if attribute.type == onnx.AttributeProto.GRAPH])


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """At any depth. The nodes of a body come before the node that holds it."""
    for node in graph.node:
        for body in bodies(node):
            yield from all_nodes(body)
        yield node


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(body for node in all_nodes(graph) for body in bodies(node))]


def rewrite(graph: onnx.GraphProto, nodes_for: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]]) -> None:
    """Put other nodes in the place of each, in the order of `all_nodes`."""
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        for body in bodies(node):
            rewrite(body, nodes_for)
        nodes += nodes_for(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Tensors, at any depth."""
    for each in all_graphs(graph):
        for value in (*each.input, *each.output, *each.initializer, *each.value_info):
            value.name = names.get(value.name, value.name)
        for tensors in (tensors for node in each.node for tensors in (node.input, node.output)):
            tensors[:] = [names.get(name, name) for name in tensors]


def inner_tensors(node: onnx.NodeProto) -> list[str]:
    """All that the bodies of a node take or compute."""
    graphs = [graph for body in bodies(node) for graph in all_graphs(body)]
    inputs = [value.name for graph in graphs for value in graph.input]
    return inputs + [name for graph in graphs for inner in graph.node for name in inner.output]


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its bodies capture."""
    names = [name for name in node.input[:] if name]
    for body in bodies(node):
        own = {value.name for value in (*body.input, *body.initializer)}
        own.update(tensor.values.name for tensor in body.sparse_initializer)
        own.update(name for inner in body.node for name in inner.output)
        wanted = [name for inner in body.node for name in reads(inner)] + [value.name for value in body.output]
        names += [name for name in wanted if name not in own]
    return list(dict.fromkeys(names))


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and constants that no output needs."""
    needed, kept = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            for body in bodies(node):
                drop_unused(body)
            needed.update(reads(node))
            kept.append(node)
    graph.ClearField("node")
    graph.node.extend(reversed(kept))
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    dropped = {tensor.name for tensor in graph.initializer} - needed
    inputs = [value for value in graph.input if value.name not in dropped]  # old files list their constants there too
    graph.ClearField("initializer")
    graph.initializer.extend(constants)
    graph.ClearField("input")
    graph.input.extend(inputs)


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that samples must supply. Old files list their initializers as inputs too."""
    constants = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in constants]


def shape_of(value: onnx.ValueInfoProto) -> tuple[int | None, ...] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)


def varying_tensors(graph: onnx.GraphProto) -> set[str]:
    """The tensors that depend on the inputs."""
    varying = {value.name for value in fed_inputs(graph)}
    for node in graph.node:
        if not varying.isdisjoint(reads(node)):
            varying.update(name for name in node.output if name)
    return varying


@dataclass(frozen=True)
class Segment:
    """A run of nodes in graph order."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tensors: frozenset[str]  # all that it computes, from constants and inside bodies too
    alive: frozenset[str]  # what it and all later segments need from earlier ones: the cut before it


class Extractor:
    """Extracts subgraphs from one model, whose nodes are in topological order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.values = {value.name: value for value in (*model.graph.value_info, *model.graph.input)}
        self._graph = gs.import_onnx(model)
        self._tensors = self._graph.tensors()
        self._reads = [reads(node) for node in model.graph.node]
        self._producers = {name: index for index, node in enumerate(model.graph.node) for name in node.output}
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}

    def ancestry(self, outputs: Sequence[str], cut: Collection[str]) -> tuple[list[int], list[str]]:
        """The nodes that compute `outputs`, back to the cut, and the tensors that they need to be fed."""
        nodes = {self._producers[name] for name in outputs}
        needed, pending = set(), list(nodes)
        while pending:
            for name in self._reads[pending.pop()]:
                if name in cut or name not in self._producers:
                    needed.add(name)
                elif self._producers[name] not in nodes:
                    nodes.add(self._producers[name])
                    pending.append(self._producers[name])
        return sorted(nodes), sorted(needed - self._constants.keys())

    def extract(self, outputs: Sequence[str], cut: Collection[str]) -> onnx.ModelProto:
        """The subgraph between a cut and some outputs. Its inputs are untyped until `declare_inputs`."""
        nodes, inputs = self.ancestry(outputs, cut)
        subgraph = gs.Graph(
            nodes=[self._graph.nodes[index] for index in nodes],
            inputs=[gs.Variable(name) for name in inputs],
            outputs=[self._tensors[name] for name in outputs],
        )
        model = gs.export_onnx(subgraph, do_type_check=False, opset_imports=self.model.opset_import)
        model.ir_version = self.model.ir_version
        graph = model.graph
        # graphsurgeon does not see what bodies capture, so those nodes and their constants come from the source.
        for node, index in zip(graph.node, nodes, strict=True):
            if any(bodies(node)):
                node.CopyFrom(self.model.graph.node[index])
        captured = {name for index in nodes for name in self._reads[index]} & self._constants.keys()
        captured -= {tensor.name for tensor in graph.initializer}
        graph.initializer.extend(self._constants[name] for name in sorted(captured))
        graph.ClearField("value_info")
        for value in graph.output:
            value.ClearField("type")
        return model

    def segments(self) -> list[Segment]:
        """The model as a chain of segments, cut where little data crosses.

        a -> b -> c -> d -> e       the cut before c holds b and, for the skip connection, a
         \\____________/
        """
        graph = self.model.graph
        varying = varying_tensors(graph)
        order = [index for index, names in enumerate(self._reads) if not varying.isdisjoint(names)]
        born = dict.fromkeys(varying, -1)
        last_read: dict[str, int] = {}
        for place, index in enumerate(order):
            born.update((name, place) for name in graph.node[index].output if name)
            last_read.update((name, place) for name in self._reads[index] if name in varying)
        last_read.update((value.name, len(order)) for value in graph.output if value.name in varying)

        crossing = [0] * (len(order) + 2)
        for name, last in last_read.items():
            crossing[born[name] + 1] += self._cost_to_cross(name)
            crossing[last + 1] -= self._cost_to_cross(name)
        costs = list(accumulate(crossing))
        length = min(max(LEAST_NODES, math.ceil(len(order) / SEGMENTS)), MOST_NODES)
        # Each cut may move within its own stretch. A tie goes to the later place, after a Conv's activation.
        cuts = [
            min(reversed(range(middle - length // 2, middle + length // 2)), key=costs.__getitem__)
            for middle in range(length, len(order) - length // 2, length)
        ]
        segments = []
        for start, end in pairwise([0, *(cut for cut in cuts if costs[cut] < 2**60), len(order)]):
            alive = frozenset(name for name, last in last_read.items() if born[name] < start <= last)
            outputs = [name for name, last in last_read.items() if start <= born[name] < end <= last]
            nodes, inputs = self.ancestry(outputs, alive)
            tensors = frozenset(
                name for at in nodes for name in (*graph.node[at].output, *inner_tensors(graph.node[at]))
            )
            if outputs:
                segments.append(Segment(tuple(inputs), tuple(outputs), tensors, alive))
        return segments

    def _cost_to_cross(self, name: str) -> int:
        value = self.values.get(name, onnx.ValueInfoProto())
        if value.type.WhichOneof("value") not in (None, "tensor_type"):
            return 2**60  # sequences and optionals cannot be fed as arrays
        shape = shape_of(value)
        return UNKNOWN_ELEMENTS if shape is None else math.prod(size or 64 for size in shape)


def declare_inputs(
    model: onnx.ModelProto, feeds: Mapping[str, np.ndarray], shapes: Mapping[str, Sequence[int | None] | None] = {}
) -> None:
    """Type a subgraph's inputs after the arrays that it will be fed; `shapes` may leave dimensions open."""
    for value in model.graph.input:
        array = feeds[value.name]
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        value.CopyFrom(helper.make_tensor_value_info(value.name, kind, shapes.get(value.name, array.shape)))

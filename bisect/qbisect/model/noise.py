"""Random nodes, made to draw the same numbers in every model and session.

A seed is not enough, as a runtime's generator moves on with each run. So each node reads a fixed table of draws,
from a place that depends on the sample alone:

    inputs -> checksum -> table[checksum + 0, 1, 2, ...] -> Reshape -> the node's output
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, opset_of, replace_nodes
from qbisect_workers.graph.subgraphs import bodies

RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
DRAWS = 16381  # a prime, so that the table does not repeat along a tensor's rows
CHECKSUM = "noise::checksum"
LEAST_OPSET = 11  # that has Range


def is_random(node: onnx.NodeProto) -> bool:
    """A Dropout is, if it can be told to train."""
    return node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and any(node.input[2:]))


@dataclass(frozen=True)
class Noise:
    seeds: Mapping[str, int]  # by node name
    inputs: tuple[str, ...]  # that make up the checksum

    @staticmethod
    def shared_by(float_model: onnx.ModelProto, quantized: onnx.ModelProto, inputs: Sequence[str]) -> "Noise":
        """Nodes are paired by name, or else by their order."""
        ours, theirs = ([node.name for node in _random_nodes(model.graph)] for model in (quantized, float_model))
        seeds = {name: seed for seed, name in enumerate(theirs)} if set(ours) <= set(theirs) else {}
        return Noise(seeds, tuple(inputs))

    def pinned(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """The model itself if it has no random node, else a copy."""
        if not any(_random_nodes(model.graph)):
            return model
        old = opset_of(model) < LEAST_OPSET
        model = onnx.version_converter.convert_version(model, LEAST_OPSET) if old else copy_of(model)
        _Pinner(self, model).pin()
        return model


def _random_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        if is_random(node):
            yield node
        for body in bodies(node):
            yield from _random_nodes(body)


class _Pinner:
    def __init__(self, noise: Noise, model: onnx.ModelProto) -> None:
        self._noise, self._graph = noise, model.graph
        self._values = Topology(onnx.shape_inference.infer_shapes(model).graph).values
        self._nodes: list[onnx.NodeProto] = []
        self._names = self._pinned = 0
        names = [node.name for node in _random_nodes(model.graph)]
        self._seeds = noise.seeds if len(set(names)) == len(names) else {}

    def pin(self) -> None:
        total = self._constant(0)
        for name in self._noise.inputs:  # summed as integers, which gives the same in any order
            spread = self._op("Mul", self._op("Cast", name, to=TensorProto.FLOAT), self._constant(4099.0))
            whole = self._op("Mod", self._op("Cast", spread, to=TensorProto.INT64), self._constant(DRAWS))
            total = self._op("Add", total, self._op("ReduceSum", whole, keepdims=0))
        self._nodes.append(helper.make_node("Identity", [total], [CHECKSUM]))
        self._rewrite(self._graph, self._nodes)

    def _rewrite(self, graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
        for node in graph.node:
            for body in bodies(node):
                self._rewrite(body, [])
            self._nodes = nodes
            if not is_random(node):
                nodes.append(node)
                continue
            random = np.random.default_rng(self._seeds.get(node.name, self._pinned))
            self._pinned += 1
            for (value, kind), output in zip(self._results(node, random), node.output, strict=False):
                name = node.name if output == node.output[0] else None
                nodes += [helper.make_node("Cast", [value], [output], name, to=kind)] if output else []
        replace_nodes(graph, nodes)

    def _results(self, node: onnx.NodeProto, random: np.random.Generator) -> list[tuple[str, int]]:
        """The tensors for the node's outputs, each with the type to give it."""
        given, op, constant = attributes(node), self._op, self._constant
        known = self._values.get("".join(node.input[:1]), onnx.ValueInfoProto()).type.tensor_type.elem_type
        kind = given.get("dtype") or known or TensorProto.FLOAT
        shape = op("Shape", node.input[0]) if node.input else constant(np.array(given["shape"], np.int64))
        if node.op_type.startswith("RandomNormal"):
            return [(self._drawn(random.normal(given.get("mean", 0), given.get("scale", 1), DRAWS), shape), kind)]
        if node.op_type.startswith("RandomUniform"):
            return [(self._drawn(random.uniform(given.get("low", 0), given.get("high", 1), DRAWS), shape), kind)]
        x = op("Cast", node.input[0], to=TensorProto.FLOAT)
        if node.op_type == "Bernoulli":
            return [(op("Less", self._drawn(random.random(DRAWS), shape), x), kind)]
        if node.op_type == "Multinomial":  # the largest of the logits, each plus a Gumbel draw
            shape = op("Concat", constant([given.get("sample_size", 1)]), shape, axis=0)
            picks = op("ArgMax", op("Add", x, self._drawn(random.gumbel(size=DRAWS), shape)), axis=2, keepdims=0)
            return [(op("Transpose", picks), given.get("dtype", TensorProto.INT32))]
        # ONNX Runtime removes a Dropout where it can, which is not at the end of a subgraph.
        return [(x, kind), (op("Expand", constant(True), shape), TensorProto.BOOL)]

    def _drawn(self, table: np.ndarray, shape: str) -> str:
        op, constant = self._op, self._constant
        places = op("Range", constant(0), op("ReduceProd", shape, keepdims=0), constant(1))
        return op(
            "Reshape", op("Gather", constant(table), op("Mod", op("Add", places, CHECKSUM), constant(DRAWS))), shape
        )

    def _op(self, op: str, *inputs: str, **given: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [self._name()], **given))
        return self._nodes[-1].output[0]

    def _constant(self, values: Any) -> str:
        array = np.asarray(values)
        return add_constant(self._graph, self._name(), array.astype(np.float32) if array.dtype == float else array)

    def _name(self) -> str:
        self._names += 1
        return f"noise::{self._names}"

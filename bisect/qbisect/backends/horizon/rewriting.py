"""Two things that the X5 lacks, made up for in a rewritten float model that computes the same.

It has only int8 weights, so a Conv is split:

    x -> Conv(w) -> y      becomes      x -+-> Conv(round(w)) -----+-> Add -> y
                                           +-> Conv(w - round(w)) -+

It takes no int16 into a grouped Conv with a stride, so that becomes a dense one, with zeros between the groups.

The weights come from the optimized model, in which BatchNorm is folded already: nothing folds past the Add.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, drop_unused, replace_nodes
from qbisect.model.onnx_files import sort_nodes
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe

REWRITTEN_MODEL = "float_split.onnx"
REMAINDER, SUM = "/remainder", "/sum"


def takes_no_int16(node: onnx.NodeProto) -> bool:
    """The BPU runs an AveragePool as a depthwise Conv."""
    given = attributes(node)
    grouped = node.op_type == "AveragePool" or (node.op_type == "Conv" and given.get("group", 1) > 1)
    return grouped and max(given.get("strides", [1])) > 1


def name_nodes_as(model: onnx.ModelProto, imported: onnx.ModelProto) -> None:
    """hb_mapper names a nameless node after its place, which rewriting moves. The plan uses the names it gave first."""
    theirs = Topology(imported.graph).producers
    for node in model.graph.node:
        node.name = theirs.get(node.output[0], node).name


@dataclass(frozen=True)
class Rewrite:
    """Convs by name. One may be both."""

    split: tuple[str, ...] = ()
    dense: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.split or self.dense)


@dataclass(frozen=True, eq=False)
class Rewriter:
    original: onnx.ModelProto
    optimized: onnx.ModelProto

    @cached_property
    def convs(self) -> frozenset[str]:
        """The optimized model's Convs whose input and output the original has too."""
        ours, theirs = Topology(self.original.graph), Topology(self.optimized.graph)
        return frozenset(
            node.name
            for node in self.optimized.graph.node
            if node.op_type == "Conv"
            and (node.input[0] in ours.producers or node.input[0] in ours.values)
            and len(ours.producers.get(node.output[0], onnx.NodeProto()).output) == 1
            and f"{node.name.removesuffix(REMAINDER)}{REMAINDER}/output"
            not in ours.producers  # split by an earlier plan
            and all(name in theirs.constants for name in node.input[1:])
        )

    def needed_for(self, quant: QuantModel, recipe: Recipe) -> Rewrite:
        if not recipe:
            return Rewrite()
        wide = (q.tensor_id for q in quant.quantizers if recipe.bits.get(q.tensor_id, q.qparams.bits) == WIDE)
        readers = (node for tensor_id in wide for node, _ in quant.topology.users(tensor_id))
        dense = dict.fromkeys(node.name for node in readers if takes_no_int16(node) and node.name in self.convs)
        return Rewrite(tuple(weight.node for weight in quant.weights if weight.tensor_id in recipe.bits), tuple(dense))

    def model(self, rewrite: Rewrite) -> onnx.ModelProto:
        model, theirs = copy_of(self.original), Topology(self.optimized.graph)
        convs = [node for node in self.optimized.graph.node if node.name in (*rewrite.split, *rewrite.dense)]
        replaced = {conv.output[0] for conv in convs}
        nodes = [node for node in model.graph.node if replaced.isdisjoint(node.output)]
        for conv in convs:
            nodes += _rewritten(model.graph, conv, [theirs.array(name) for name in conv.input[1:]], rewrite)
        replace_nodes(model.graph, nodes)
        sort_nodes(model.graph, Path(REWRITTEN_MODEL))
        drop_unused(model.graph)
        model.graph.ClearField("value_info")
        return model


def _rewritten(
    graph: onnx.GraphProto, conv: onnx.NodeProto, constants: Sequence[np.ndarray], rewrite: Rewrite
) -> list[onnx.NodeProto]:
    (weights, *bias), settings = constants, attributes(conv)
    if conv.name in rewrite.dense:
        weights = dense_weights(weights, settings.pop("group"))

    def node(name: str, output: str, *arrays: np.ndarray) -> onnx.NodeProto:
        roles = zip(("weights", "bias"), arrays, strict=False)
        held = [add_constant(graph, f"{output}/{role}", array.astype(np.float32)) for role, array in roles]
        return helper.make_node("Conv", [conv.input[0], *held], [output], name, **settings)

    if conv.name not in rewrite.split:
        return [node(conv.name, conv.output[0], weights, *bias)]
    steps = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / 127
    rounded = np.round(weights / np.where(steps > 0, steps, 1)) * steps
    halves = [f"{conv.name}/output", f"{conv.name}{REMAINDER}/output"]
    return [
        node(conv.name, halves[0], rounded, *bias),
        node(conv.name + REMAINDER, halves[1], weights - rounded),
        helper.make_node("Add", halves, conv.output, conv.name + SUM),
    ]


def dense_weights(weights: np.ndarray, groups: int) -> np.ndarray:
    by_group = weights.reshape(groups, -1, *weights.shape[1:])
    return np.einsum("goi...,gh->gohi...", by_group, np.eye(groups)).reshape(len(weights), -1, *weights.shape[2:])

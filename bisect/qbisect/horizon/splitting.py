"""Finer weights on a BPU that has only int8 ones: a Conv runs twice, in a rewritten float model.

    x -> Conv(w) -> y      becomes      x -+-> Conv(round(w)) -----+-> Add -> y
                                           +-> Conv(w - round(w)) -+

The weights come from the optimized model, in which BatchNorm is folded already: nothing folds past the Add.
"""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from qbisect.graphs import Topology, add_constant, attributes, copy_of, drop_unused, replace_nodes
from qbisect.onnx_files import sort_nodes

SPLIT_MODEL = "float_split.onnx"
REMAINDER, SUM = "/remainder", "/sum"


def splittable(original: onnx.ModelProto, optimized: onnx.ModelProto) -> set[str]:
    """The optimized model's Convs whose input and output the original has too."""
    ours, theirs = Topology(original.graph), Topology(optimized.graph)
    return {
        node.name
        for node in optimized.graph.node
        if node.op_type == "Conv"
        and node.input[0] in ours.producers.keys() | ours.values.keys()
        and len(ours.producers.get(node.output[0], onnx.NodeProto()).output) == 1
        and all(name in theirs.constants for name in node.input[1:])
    }


def split_convs(original: onnx.ModelProto, optimized: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    model, theirs = copy_of(original), Topology(optimized.graph)
    convs = [node for node in optimized.graph.node if node.name in set(names)]
    replaced = {conv.output[0] for conv in convs}
    nodes = [node for node in model.graph.node if replaced.isdisjoint(node.output)]
    for conv in convs:
        weights = theirs.array(conv.input[1])
        steps = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / 127
        rounded = np.round(weights / np.where(steps > 0, steps, 1)) * steps
        bias = [add_constant(model.graph, f"{conv.name}/bias", theirs.array(name)) for name in conv.input[2:]]
        halves = ((conv.name, rounded, bias), (conv.name + REMAINDER, weights - rounded, list[str]()))
        for name, values, rest in halves:
            held = add_constant(model.graph, f"{name}/weights", values.astype(np.float32))
            nodes.append(
                helper.make_node("Conv", [conv.input[0], held, *rest], [f"{name}/output"], name, **attributes(conv))
            )
        nodes.append(helper.make_node("Add", [f"{name}/output" for name, *_ in halves], conv.output, conv.name + SUM))
    replace_nodes(model.graph, nodes)
    sort_nodes(model.graph, Path(SPLIT_MODEL))
    drop_unused(model.graph)
    model.graph.ClearField("value_info")
    return model

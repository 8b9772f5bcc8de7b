"""A transformer that classifies reads one token at its end, so its last layers need to compute no other.

    [B, T, C] -> MatMul -> Gelu -> LayerNorm -> Gather(0)      becomes
    [B, T, C] -> Gather([0]) -> MatMul -> Gelu -> LayerNorm -> Gather(0)

The outputs stay the same. The time that this saves lets those layers, whose error nothing averages out, stay in float.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx
from onnx import helper

from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, replace_nodes, with_shapes

BY_VALUE = frozenset(["Add", "Div", "Erf", "Gelu", "Identity", "Mul", "Pow", "Relu", "Sigmoid", "Sqrt", "Sub", "Tanh"])


def keep_one_token(model: onnx.ModelProto) -> list[str]:
    """Changes the model, and returns the names of the nodes that now compute one token."""
    graph, plain = model.graph, Topology(model.graph)
    picks = [node.name for node in graph.node if _token(node, plain) is not None]
    if not picks:
        return []
    # Each pick has nodes of its own, so all can be looked up in the graph as it was.
    topology, changed = Topology(with_shapes(copy_of(model)).graph), list[str]()
    for name in picks:
        pick = next(node for node in graph.node if node.name == name)
        nodes = list(_by_token_before(pick, topology, {value.name for value in graph.output}))
        if any(node.op_type in ("MatMul", "Gemm") for node in nodes):
            changed += _narrow(graph, nodes, topology, pick)
    if changed:
        graph.ClearField("value_info")
    return changed


def _token(node: onnx.NodeProto, topology: Topology) -> int | None:
    """The first or the last. Those are there still when one token is left, and in an operand that is broadcast."""
    if node.op_type != "Gather" or attributes(node).get("axis") != 1 or node.input[1] not in topology.constants:
        return None
    index = topology.array(node.input[1]).ravel().tolist()
    return index[0] if index in ([0], [-1]) else None


def _by_token_before(pick: onnx.NodeProto, topology: Topology, shown: set[str]) -> Iterator[onnx.NodeProto]:
    """The nodes that treat each token alone, and whose results go nowhere but to the pick."""
    inside, pending = {pick.name}, [pick.input[0]]
    for name in pending:
        node = topology.producers.get(name)
        if node is None or node.name in inside:
            continue
        step = _flattened_gemm(node, topology) or [node] * _by_token(node, topology)
        readers = {reader.name for each in step for output in each.output for reader in topology.readers[output]}
        made, names = {output for each in step for output in each.output}, {each.name for each in step}
        if step and readers <= inside | names and shown.isdisjoint(made):
            inside |= names
            pending += step[0].input
            yield from step


def _by_token(node: onnx.NodeProto, topology: Topology) -> bool:
    shapes = {name: topology.shape(name) for name in node.input if name}
    fixed = [shape or () for name, shape in shapes.items() if name in topology.constants]
    if any(len(shape or ()) != 3 for name, shape in shapes.items() if name not in topology.constants):
        return False
    given = attributes(node)
    match node.op_type:
        case "MatMul":
            return node.input[1] in topology.constants and [len(shape) for shape in fixed] == [2]
        case "ReduceMean":
            axes = given.get("axes") or (topology.array(node.input[1]).tolist() if fixed else None)
            return axes in ([-1], [2]) and bool(given.get("keepdims", 1))
    alone = node.op_type in BY_VALUE or (node.op_type == "LayerNormalization" and given.get("axis", -1) in (-1, 2))
    return alone and len(topology.shape(node.output[0]) or ()) == 3 and all(len(shape) < 2 for shape in fixed)


def _flattened_gemm(last: onnx.NodeProto, topology: Topology) -> list[onnx.NodeProto]:
    """Reshape, Gemm, Reshape: what ONNX Runtime's optimizer makes of a MatMul and an Add of known sizes."""
    gemm = topology.producers.get(last.input[0]) if last.op_type == "Reshape" else None
    first = topology.producers.get(gemm.input[0]) if gemm and gemm.op_type == "Gemm" else None
    if not (gemm and first and first.op_type == "Reshape") or attributes(gemm).get("transA"):
        return []
    before, rows, after = (topology.shape(name) or () for name in (first.input[0], first.output[0], last.output[0]))
    known = len(before) == len(after) == 3 and None not in (*before, *after)
    weights = all(name in topology.constants for name in gemm.input[1:])
    one_row = all(len(topology.shape(name) or ()) < 2 for name in gemm.input[2:])
    return [first, gemm, last] * (known and weights and one_row and (before[:2], before[2:]) == (after[:2], rows[1:]))


def _narrow(
    graph: onnx.GraphProto, last: Sequence[onnx.NodeProto], topology: Topology, pick: onnx.NodeProto
) -> list[str]:
    owner, nodes = pick.name, []
    index = add_constant(graph, f"{owner}::token", np.array([_token(pick, topology)], np.int64))
    inside = {node.name for node in last}
    made = {output for node in last for output in node.output}
    reshapes = {node.name for node in last if node.op_type == "Reshape"}
    for node in graph.node:
        if node.name in reshapes:
            *outer, width = topology.shape(node.output[0]) or ()
            sizes = np.array([-1, *[1] * (len(outer) - 1), width], np.int64)
            node.input[1] = add_constant(graph, f"{node.name}::one_token", sizes)
        for at, name in enumerate(node.input) if node.name in inside else ():
            if name in topology.values and name not in made and name not in topology.constants:
                node.input[at] = f"{name}::{owner}"
                if node.input[at] not in made:
                    made.add(node.input[at])
                    nodes.append(helper.make_node("Gather", [name, index], [node.input[at]], node.input[at], axis=1))
        nodes.append(node)
    replace_nodes(graph, nodes)
    return [node.name for node in graph.node if node.name in inside]

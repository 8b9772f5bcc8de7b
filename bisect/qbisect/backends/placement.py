"""Where a first int8 model gets quantizers, unless its target needs one on every tensor.

    x -> [Q] -> Conv -> SiLU -> Concat -> [Q] -> Conv -> Sigmoid -> decoding

Integer arithmetic pays in the layers with weights, so their inputs are quantized. All that lies between two layers is
fused by a runtime or only moves values, and what lies behind the last ones is post-processing.
"""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import onnx

from qbisect.model.graphs import LEARNED_OPS, MOVING_OPS, Topology
from qbisect_workers.graph.subgraphs import all_nodes, varying_tensors

IN_KERNEL = ("Relu", "Clip")  # an integer kernel applies these through the range of its output


def needed_nodes(graph: onnx.GraphProto, kept: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes whose inputs are quantized: the layers with weights, and the Adds of residual blocks between them."""
    topology, varying = Topology(graph), varying_tensors(graph)
    layers = {
        node.name
        for node in graph.node
        if node.op_type in LEARNED_OPS and node.name not in kept and _has_weights(topology, node)
        if not varying.isdisjoint(node.input) and not _decodes_bins(topology, node)
    }
    chosen = set(layers)
    for node in graph.node:
        if node.op_type == "Add" and node.name not in kept:
            feeds_layer = any(user.name in layers for user, _ in topology.users(node.output[0], IN_KERNEL))
            if feeds_layer and all(is_integer_output(topology, name, chosen) for name in node.input):
                chosen.add(node.name)
    return [node for node in graph.node if node.name in chosen]


def is_integer_output(topology: Topology, name: str, quantized: Collection[str]) -> bool:
    """Whether a runtime can have this tensor as integers from the kernel before it, with no float in between."""
    node = topology.producers.get(topology.origin(name, (*IN_KERNEL, "MaxPool")))
    return node is not None and node.name in quantized


def nodes_matching(patterns: Sequence[str], given: onnx.GraphProto, optimized: onnx.GraphProto) -> set[str]:
    """The nodes of an optimized graph that compute what the user's nodes of these names do."""
    named = [node for node in all_nodes(given) if any(fnmatchcase(node.name, pattern) for pattern in patterns)]
    outputs, fused = {name for node in named for name in node.output}, tuple(f"{node.name}/" for node in named)
    names = {node.name for node in named}
    return {
        node.name
        for node in all_nodes(optimized)
        if node.name in names or (node.name.startswith(fused) and node.op_type == "Gemm") or outputs & {*node.output}
    }


def _has_weights(topology: Topology, node: onnx.NodeProto) -> bool:
    stored = (topology.constants.get(name) for name in node.input[:2])
    return any(tensor and tensor.data_type == tensor.FLOAT for tensor in stored)


def _decodes_bins(topology: Topology, node: onnx.NodeProto) -> bool:
    """One weighted sum of a Softmax's bins, by which detectors turn a distribution into a distance."""
    source = topology.producers.get(topology.origin(node.input[0], MOVING_OPS))
    shape = topology.shape(node.input[1]) or ()
    return source is not None and source.op_type == "Softmax" and sum(size != 1 for size in shape) == 1

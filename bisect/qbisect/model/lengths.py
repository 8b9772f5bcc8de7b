"""The nodes whose values set the length of a tensor, such as the duration predictor of a speech model.

    Conv -> Exp -> Ceil -> ReduceSum -> Range

Any error there changes the length for some samples, and then no later value can be compared with the float model's.
"""

import onnx

from qbisect.model.graphs import LEARNED_OPS, Topology
from qbisect_workers.graph.subgraphs import reads, varying_tensors

SIZE_INPUTS = {
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "SplitToSequence", "Tile"), slice(1, 2)),
    **dict.fromkeys(("ConstantOfShape", "Loop"), slice(0, 1)),
    "Range": slice(0, 3),
    "Resize": slice(2, 4),
    "Slice": slice(1, 3),
}
# A size, or a count of what was picked, such as a detector's boxes. Those are compared before the pick.
NO_LENGTH = """ArgMax ArgMin Equal Greater GreaterOrEqual Less LessOrEqual NonMaxSuppression NonZero Shape Size
TopK""".split()  # noqa: SIM905


def length_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nearest to the length first. None, unless some layers with weights are among them and some are not."""
    producers, varying = Topology(graph).producers, varying_tensors(graph)
    pending = [name for node in graph.node for name in node.input[SIZE_INPUTS.get(node.op_type, slice(0))]]
    found: dict[str, onnx.NodeProto] = {}
    for name in pending:
        node = producers.get(name)
        if node and name in varying and node.op_type not in NO_LENGTH and node.name not in found:
            found[node.name] = node
            pending += reads(node)
    layers = {node.name in found for node in graph.node if node.op_type in LEARNED_OPS}
    return list(found.values()) if layers == {True, False} else []

"""The float ops that hb_mapper adds to ONNX, spelled out in standard ones.

HzLeakyRelu, HzPRelu and HzDepthToSpace take only integers, so only integer models hold them, which the vendor's runtime
runs.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qbisect.errors import Unreadable, listing
from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, replace_nodes

DOMAIN = "horizon"
DIP = "Dip"  # ours, and built as a table: what a HardSwish or a SiLU has less than a Relu
CONTRIB = "com.microsoft"  # onnxruntime has a GridSample there for any opset; ONNX's own needs 16


class _Spelling:
    """The standard nodes for one vendor node, whose first input is `x`."""

    def __init__(self, node: onnx.NodeProto, graph: onnx.GraphProto, topology: Topology) -> None:
        self.node, self.graph = node, graph
        self.x, self.given, self.shape = node.input[0], attributes(node), topology.shape(node.input[0]) or ()
        self.nodes: list[onnx.NodeProto] = []
        self._topology = topology

    def sizes(self, index: int) -> list[int]:
        """The shape of one input, which the spelling needs."""
        shape = self._topology.shape(self.node.input[index])
        if shape is None or None in shape:
            raise Unreadable(f"{self.node.name} has an input of unknown shape. Give the files that hb_mapper wrote.")
        return [size or 1 for size in shape]

    def __call__(self, op: str, *operands: Any, **given: Any) -> str:
        output = f"{self.node.output[0]}::{len(self.nodes)}"
        names = [
            operand if isinstance(operand, str) else add_constant(self.graph, f"{output}::{index}", _array(operand))
            for index, operand in enumerate(operands)
        ]
        self.nodes.append(helper.make_node(op, names, [output], **given))
        return output


def _array(operand: float | list[int] | np.ndarray) -> np.ndarray:
    return np.array(operand, np.int64 if isinstance(operand, list) else np.float32)


def _softmax(op: _Spelling) -> str:
    """Over one axis. The standard op of these opsets flattens all axes from that one on."""
    order = list(range(len(op.shape)))
    axis = op.given.get("axis", 1)
    order[axis], order[-1] = order[-1], order[axis]
    return op("Transpose", op("Softmax", op("Transpose", op.x, perm=order), axis=len(order) - 1), perm=order)


def _gelu(op: _Spelling) -> str:
    if op.given.get("approximate") == "tanh":
        cubic = op("Add", op.x, op("Mul", op("Pow", op.x, 3.0), 0.044715))
        curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op("Erf", op("Div", op.x, math.sqrt(2)))
    return op("Mul", op("Mul", op.x, op("Add", curve, 1.0)), 0.5)


def _dip(op: _Spelling) -> str:
    is_hard = op.given["of"] == "HzHardSwish"
    edge = 3.0 if is_hard else 16.0  # beyond it, the dip is 0
    x = op("Neg", op("Abs", op("Clip", op.x, -edge, edge)))
    return op("Mul", x, op("HardSigmoid", x, alpha=1 / 6, beta=0.5) if is_hard else op("Sigmoid", x))


def _rsqrt(op: _Spelling) -> str:
    epsilon = op.given.get("epsilon", 0.0)
    if op.given.get("is_sqrt_add_reciprocal"):
        return op("Reciprocal", op("Add", op("Sqrt", op.x), epsilon))
    return op("Reciprocal", op("Sqrt", op("Add", op.x, epsilon)))


def _channel_shuffle(op: _Spelling) -> str:
    axis = 3 if op.given.get("data_format") == "NHWC" else 1
    order = np.arange(op.shape[axis] or 0).reshape(op.given["group"], -1).T
    return op("Gather", op.x, order.ravel().tolist(), axis=axis)


def _preprocess(op: _Spelling) -> str:
    """Colour conversion, mean and scale, as one 1x1 Conv. It gets NCHW whatever its data_format says."""
    return op("Conv", *op.node.input, group=op.given.get("channel_group", 1))


def _sampled(op: _Spelling, qparams: str, size: list[int], **given: Any) -> str:
    """ONNX infers nothing for an op that it does not know. The Cast and the Reshape tell it the type and the shape."""
    sampled = op("GridSample", op.x, qparams, domain=CONTRIB, **given)
    return op("Reshape", op("Cast", sampled, to=onnx.TensorProto.FLOAT), [*op.sizes(0)[:2], *size])


def _spatial_transformer(op: _Spelling) -> str:
    """Caffe's. Its grid holds the row before the column, and -1 is the centre of the first pixel, not its edge."""
    (batch, _, height, width), size = op.sizes(0), op.given["sizes"]
    qparams = op("Gather", op("Reshape", op.node.input[1], [batch, *size, 2]), [1, 0], axis=3)
    return _sampled(op, op("Add", qparams, np.array([1 / width, 1 / height])), size)


def _layer_norm(op: _Spelling) -> str:
    rank = len(op.sizes(0))
    axes = list(range(op.given.get("axis", -1) % rank, rank))
    centred, (_, scale, bias) = op("Sub", op.x, op("ReduceMean", op.x, axes=axes)), op.node.input
    variance = op("Add", op("ReduceMean", op("Mul", centred, centred), axes=axes), op.given.get("epsilon", 1e-5))
    return op("Add", op("Mul", op("Div", centred, op("Sqrt", variance)), scale), bias)


def _mean_variance(op: _Spelling) -> str:
    axes = [1, 2, 3] if op.given.get("across_channels") else [2, 3]
    centred = op("Sub", op.x, op("ReduceMean", op.x, axes=axes))
    if not op.given.get("normalize_variance", 1):
        return centred
    deviation = op("Sqrt", op("ReduceMean", op("Mul", centred, centred), axes=axes))
    return op("Div", centred, op("Add", deviation, op.given.get("eps", 1e-9)))


def _normalize(op: _Spelling) -> str:
    squares = op("ReduceSumSquare", op.x, axes=[1, 2, 3] if op.given.get("across_spatial", 1) else [1])
    unit = op("Div", op.x, op("Sqrt", op("Add", squares, op.given.get("eps", 1e-10))))
    return op("Mul", unit, op("Reshape", op.node.input[1], [1, -1, 1, 1]))


def _crop(op: _Spelling) -> str:
    sizes, offsets = op.sizes(1), op.given["offsets"]
    axes = list(range(op.given["axis"] % len(sizes), len(sizes)))
    return op("Slice", op.x, offsets, [start + sizes[axis] for start, axis in zip(offsets, axes, strict=True)], axes)


def _pad(op: _Spelling) -> str:
    pads, value = op.given.get("pads", [0] * 8), op("Reshape", op.node.input[1], [])
    return op("Pad", op.x, pads, value, mode=op.given.get("mode", "constant"))


def _resize(op: _Spelling) -> str:
    """The vendor's runtime aligns the corners and rounds down, whatever the attributes say."""
    fixed = {"coordinate_transformation_mode": "align_corners", "nearest_mode": "floor"}
    return op("Resize", *op.node.input, **(op.given | fixed))


def _space_to_depth(op: _Spelling) -> str:
    """The standard op has only square blocks."""
    (batch, channels, height, width), rows, columns = op.sizes(0), op.given["block_height"], op.given["block_width"]
    blocks = op("Reshape", op.x, [batch, channels, height // rows, rows, width // columns, columns])
    return op(
        "Reshape", op("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4]), [batch, -1, height // rows, width // columns]
    )


def _axpy(op: _Spelling) -> str:
    _, values, addend = op.node.input
    return op("Add", op("Mul", values, op("Reshape", op.x, [*op.sizes(1)[:2], 1, 1])), addend)


SPELLINGS: dict[str, Callable[[_Spelling], str]] = {
    DIP: _dip,
    "GridSample": lambda op: _sampled(op, op.node.input[1], op.sizes(1)[1:3], **op.given),
    "HzAxpy": _axpy,
    "HzChannelShuffle": _channel_shuffle,
    "HzCRelu": lambda op: op("Relu", op("Concat", op.x, op("Neg", op.x), axis=1)),
    "HzCrop": _crop,
    "HzGelu": _gelu,
    "HzGridSample": _spatial_transformer,
    "HzHardSwish": lambda op: op("Mul", op.x, op("HardSigmoid", op.x, alpha=1 / 6, beta=0.5)),
    "HzLayerNorm": _layer_norm,
    "HzMeanVarianceNormalization": _mean_variance,
    "HzMish": lambda op: op("Mul", op.x, op("Tanh", op("Softplus", op.x))),
    "HzNormalize": _normalize,
    "HzPad": _pad,
    "HzPreprocess": _preprocess,
    "HzReluX": lambda op: op("Clip", op.x, 0.0, op.given["clip_value"]),
    "HzResize11": _resize,
    "HzRsqrt": _rsqrt,
    "HzSoftmax": _softmax,
    "HzSpaceToDepth": _space_to_depth,
    "HzSwish": lambda op: op("Mul", op.x, op("Sigmoid", op.x)),
}


def in_standard_ops(model: onnx.ModelProto, keep: str = "") -> onnx.ModelProto:
    """A copy that onnxruntime can run, but for the nodes of the type to `keep`."""
    standard, topology = copy_of(model), Topology(model.graph)
    unknown = [
        f"{node.op_type} ({node.name})"
        for node in model.graph.node
        if node.domain == DOMAIN and node.op_type not in (*SPELLINGS, keep)
    ]
    if unknown:
        raise Unreadable(
            f"these ops run on the vendor's runtime alone: {listing(unknown)}. "
            "End the model before them, with output_nodes in the hb_mapper config, and build it again."
        )
    nodes = []
    for node in model.graph.node:
        if node.domain == DOMAIN and node.op_type in SPELLINGS:
            spelling = _Spelling(node, standard.graph, topology)
            SPELLINGS[node.op_type](spelling)
            # One node stands for the vendor's in plans and reports. The others have no name, and are never shown.
            first = next(each for each in spelling.nodes if spelling.x in each.input)
            first.name, spelling.nodes[-1].output[0] = node.name, node.output[0]
            nodes += spelling.nodes
        else:
            nodes.append(node)
    replace_nodes(standard.graph, nodes)
    if CONTRIB in {node.domain for node in nodes} - {opset.domain for opset in standard.opset_import}:
        standard.opset_import.append(helper.make_opsetid(CONTRIB, 1))
    return standard

"""Layers that hold their weights as integers and give floats: those of weight-only models, and a dynamic LSTM.

ONNX Runtime unpacks the weights for us, so any packing that it can run is read.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from qbisect.model.graphs import LEARNED_OPS, Topology, attributes
from qbisect_workers.graph.edits import BlockGrid, DynamicGrid, ExactGrid, QuantParams
from qbisect_workers.runtimes.sessions import Arrays, OrtSession

PACKED_OPS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeLSTM")
UNPACKING_OPS = ("Add", "Cast", "DequantizeLinear", "Identity", "Mul", "Reshape", "Sub", "Transpose")
CODE_BITS = {
    **dict.fromkeys((TensorProto.INT8, TensorProto.UINT8), 8),
    **dict.fromkeys((TensorProto.INT4, TensorProto.UINT4), 4),
}
INT8_LEVEL = 4  # the accuracy_level at which MatMulNBits rounds its input to int8
UNROUNDED = ExactGrid(bits=32)


@dataclass(frozen=True)
class Unpacked:
    layer: onnx.NodeProto  # in float, but with the names of the codes in the place of its weights
    weights: dict[int, np.ndarray]  # by the layer's input
    bits: int
    rounding: QuantParams  # of its first input; of a Gather, of its output
    bias: str = ""  # to be added behind it


def is_packed(topology: Topology, node: onnx.NodeProto) -> bool:
    return node.op_type in PACKED_OPS or bool(_unpacking(topology, node))


def unpacked(model: onnx.ModelProto, topology: Topology, node: onnx.NodeProto) -> Unpacked:
    given, inputs = attributes(node), [*node.input, *[""] * 12]

    def layer(op: str, names: list[str], **settings: object) -> onnx.NodeProto:
        name = node.name.removesuffix("_quant").removesuffix(f"_Q{given.get('bits')}").removesuffix("_Bnb4")
        made = helper.make_node(op, names, node.output, name)
        made.attribute.extend(helper.make_attribute(key, value) for key, value in settings.items())
        return made

    def run(nodes: list[onnx.NodeProto], feeds: Arrays) -> np.ndarray:
        fed = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in feeds.items()
        ]
        read = {name for each in nodes for name in each.input} - feeds.keys()
        constants = [topology.constants[name] for name in read if name in topology.constants]
        graph = helper.make_graph(nodes, "weights", fed, [onnx.ValueInfoProto(name=nodes[-1].output[0])], constants)
        part = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
        return OrtSession(part).run(feeds)[nodes[-1].output[0]]

    if node.op_type == "DynamicQuantizeLSTM":
        weights = {}
        for index, names in ((1, inputs[8:10]), (2, inputs[10:12])):
            codes = topology.array(inputs[index]).astype(np.float32)
            scale, zero = (topology.array(name).reshape(len(codes), 1, -1) for name in names)
            weights[index] = ((codes - zero) * scale).swapaxes(1, 2)
        return Unpacked(layer("LSTM", inputs[:8], **given), weights, 8, DynamicGrid())
    if node.op_type == "GatherBlockQuantized":
        axis, table = given.get("gather_axis", 0), topology.constants[inputs[0]]
        values = run([node], {inputs[1]: np.arange(table.dims[axis])})
        bits = given.get("bits", 4) if table.data_type == TensorProto.UINT8 else CODE_BITS[table.data_type]
        return Unpacked(layer("Gather", inputs[:2], axis=axis), {0: values}, bits, UNROUNDED)
    if node.op_type in PACKED_OPS:
        exact = helper.make_node(node.op_type, node.input[:5], node.output, domain=node.domain)
        exact.attribute.extend(each for each in node.attribute if each.name != "accuracy_level")
        values = run([exact], {inputs[0]: np.eye(given["K"], dtype=np.float32)})
        rounds = given.get("accuracy_level") == INT8_LEVEL
        rounding = BlockGrid(block=math.gcd(given["block_size"], given["K"])) if rounds else UNROUNDED
        return Unpacked(layer("MatMul", inputs[:2]), {1: values}, given.get("bits", 4), rounding, inputs[5])
    index, nodes = int(node.op_type != "Gather"), _unpacking(topology, node)
    values, made = run(nodes, {}), layer(node.op_type, list(node.input), **given)
    made.input[index], rounding = nodes[0].input[0], UNROUNDED
    if node.op_type == "MatMul" and values.ndim == 2 and nodes[-1].op_type == "DequantizeLinear":
        # A default session makes a MatMulNBits of these two, which rounds the input.
        rounding = BlockGrid(block=math.gcd(attributes(nodes[-1]).get("block_size") or BlockGrid.block, len(values)))
    return Unpacked(made, {index: values}, CODE_BITS[topology.constants[nodes[0].input[0]].data_type], rounding)


def _unpacking(topology: Topology, layer: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes that make a layer's weights from stored codes and scales, if that is where they come from."""
    if layer.op_type not in (*LEARNED_OPS, "Gather"):
        return []
    name, nodes = layer.input[layer.op_type != "Gather"], list[onnx.NodeProto]()
    while (node := topology.producers.get(name)) and node.op_type in UNPACKING_OPS:
        if not all(other in topology.constants for other in node.input[1:] if other):
            return []
        name, nodes = node.input[0], [node, *nodes]
    is_coded = name in topology.constants and topology.constants[name].data_type in CODE_BITS
    return nodes if is_coded and any(node.op_type in ("DequantizeLinear", "Mul") for node in nodes) else []

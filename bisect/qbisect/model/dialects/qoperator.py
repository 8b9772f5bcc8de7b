"""ONNX Runtime's QOperator format, read by spelling each integer op out in QDQ.

codes -> QLinearConv -> codes       is       codes -> DQ -> Conv -> Q -> codes
"""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from qbisect.errors import Unreadable
from qbisect.model.dialects import qdq
from qbisect.model.graphs import MOVING_OPS, Topology, add_constant, attributes, copy_of, data_inputs, opset_of
from qbisect.model.quant_model import QuantModel
from qbisect_workers.graph.edits import CONTRIB, import_contrib
from qbisect_workers.graph.subgraphs import all_nodes, rewrite

# Their inputs are (codes, scale, zero point) for each operand, then the output's scale and zero point.
REGULAR = ("Add", "AveragePool", "GlobalAveragePool", "LeakyRelu", "MatMul", "Mul", "Sigmoid", "Softmax")
PICKING_OPS = ("ArgMax", "ArgMin")
FOREIGN_ATTRIBUTES = ("channels_last", "opset")


def recognises(model: onnx.ModelProto) -> bool:
    """Also true of a QDQ model in which codes pass through a Reshape or the like."""
    codes = {node.output[0] for node in all_nodes(model.graph) if node.op_type in qdq.QUANTIZE}
    for node in all_nodes(model.graph):
        if node.op_type in qdq.BETWEEN and node.input[0] in codes:
            codes.add(node.output[0])
        elif _is_integer_op(node) or (node.op_type in (*MOVING_OPS, *PICKING_OPS) and node.input[0] in codes):
            return True
    return False


def read(model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
    return qdq.read(_Speller(model).spelled(), float_model)


def _is_integer_op(node: onnx.NodeProto) -> bool:
    return node.op_type.startswith("QLinear") or node.op_type == "QGemm"


class _Speller:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.topology = copy_of(model), Topology(model.graph)
        self.nodes: list[onnx.NodeProto] = []
        self.parameters: dict[str, Sequence[str]] = {}  # the scale and the zero point of each tensor of codes
        self.names = {*self.topology.producers, *(value.name for value in model.graph.input)}

    def spelled(self) -> onnx.ModelProto:
        rewrite(self.model.graph, self.nodes_for)
        self.model.graph.ClearField("value_info")
        import_contrib(self.model)
        return self.model

    def nodes_for(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        self.nodes = []
        if _is_integer_op(node):
            self.spell(node)
        elif node.op_type in qdq.BETWEEN and node.input[0] in self.parameters:
            self.nodes.append(node)
            self.parameters[node.output[0]] = self.parameters[node.input[0]]
        elif node.op_type in MOVING_OPS and node.input[0] in self.parameters:
            coded = data_inputs(node)
            operands = [self.dequantize(name, *self.parameters[name]) for name in coded]
            rest = list(node.input[len(coded) :])
            if node.op_type == "Pad" and len(rest) > 1 and rest[1]:
                rest[1] = self.dequantize(rest[1], *self.parameters[node.input[0]])
            self.emit(node, node.op_type, operands + rest, self.parameters[node.input[0]])
        elif node.op_type in PICKING_OPS and node.input[0] in self.parameters:
            self.emit(node, node.op_type, [self.dequantize(node.input[0], *self.parameters[node.input[0]])], ())
        else:
            self.nodes.append(node)
            if node.op_type in qdq.QUANTIZE:
                self.parameters[node.output[0]] = node.input[1:]
        return self.nodes

    def spell(self, node: onnx.NodeProto) -> None:
        op, given = node.op_type.removeprefix("QLinear"), list(node.input)
        if op == "Concat":
            self.emit(node, op, self.operands(given[2:]), given[:2])
        elif op == "Where":
            self.emit(node, op, [given[0], *self.operands(given[1:-2])], given[-2:])
        elif op == "Conv":
            self.emit(node, op, self.operands(given[:6], 0) + self.bias(given, 8), given[6:8])
        elif op == "QGemm":
            axis = 0 if attributes(node).get("transB") else 1
            self.emit(node, "Gemm", self.operands(given[:6], axis) + self.bias(given, 6), given[7:9])
        elif op in REGULAR:
            self.emit(node, op, self.operands(given[:-2], -1), given[-2:])
        else:
            raise Unreadable(f"{node.name} is a {node.op_type}, which cannot be run apart. Quantize in the QDQ format.")

    def operands(self, triples: Sequence[str], axis: int = 1) -> list[str]:
        return [self.dequantize(*triples[start : start + 3], axis=axis) for start in range(0, len(triples), 3)]

    def bias(self, given: Sequence[str], index: int) -> list[str]:
        """A bias has no scale of its own: it is the input's times the weights'."""
        if len(given) <= index or not given[index]:
            return []
        scale = np.asarray(self.topology.array(given[1]) * self.topology.array(given[4]))
        return [
            self.dequantize(
                given[index], add_constant(self.model.graph, self.fresh(f"{given[index]}_scale"), scale), axis=0
            )
        ]

    def dequantize(self, codes: str, *parameters: str, axis: int = 1) -> str:
        output = self.fresh(f"{codes}_dequantized")
        self.nodes.append(self.pair_node("DequantizeLinear", [codes, *parameters], output, axis))
        return output

    def emit(self, node: onnx.NodeProto, op: str, operands: Sequence[str], parameters: Sequence[str]) -> None:
        outputs = [self.fresh(name.removesuffix("_quantized")) if parameters else name for name in node.output]
        spelled = helper.make_node(op, operands, outputs, node.name.removesuffix("_quant"))
        spelled.attribute.extend(attribute for attribute in node.attribute if attribute.name not in FOREIGN_ATTRIBUTES)
        self.nodes.append(spelled)
        for output, codes in zip(outputs, node.output, strict=True) if parameters else ():
            self.nodes.append(self.pair_node("QuantizeLinear", [output, *parameters], codes, 1))
            self.parameters[codes] = parameters

    def pair_node(self, op: str, inputs: Sequence[str], output: str, axis: int) -> onnx.NodeProto:
        domain = "" if opset_of(self.model) >= 13 else CONTRIB  # the standard ops take no axis before that
        return helper.make_node(op, inputs, [output], f"{output}_{op}", domain=domain, axis=axis)

    def fresh(self, name: str) -> str:
        while name in self.names or name in self.topology.constants:
            name += "_"
        self.names.add(name)
        return name

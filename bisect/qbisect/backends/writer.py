"""Writing the Q and DQ nodes of a model anew."""

import numpy as np
import onnx
from onnx import helper

from qbisect.model.graphs import add_constant, attributes, drop_unused, opset_of, replace_nodes
from qbisect.model.mixed import BIAS_CODES, BIAS_ROOM, STANDARD_16_BIT_OPSET, allow_axes
from qbisect.model.recipe import WIDE
from qbisect_workers.graph.edits import CONTRIB, QuantParams, import_contrib


class Writer:
    """It collects the nodes of a float model in order, with Q and DQ nodes between them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self.nodes = model, list[onnx.NodeProto]()

    def quantize(self, source: str, codes: str, qparams: QuantParams) -> str:
        return self._add("QuantizeLinear", source, codes, qparams)

    def dequantize(self, codes: str, output: str, qparams: QuantParams) -> str:
        return self._add("DequantizeLinear", codes, output, qparams)

    def constant(self, name: str, values: np.ndarray, qparams: QuantParams) -> str:
        if qparams.bits > WIDE:
            codes = np.round(values / np.squeeze(qparams.scales)).astype(np.int32)
        else:
            codes = qparams.encode(values)
        return self.dequantize(add_constant(self._model.graph, f"{name}_codes", codes), name, qparams)

    def finished(self) -> onnx.ModelProto:
        replace_nodes(self._model.graph, self.nodes)
        self._model.graph.ClearField("value_info")
        drop_unused(self._model.graph)
        return allow_axes(self._model)

    def _add(self, op: str, source: str, output: str, qparams: QuantParams) -> str:
        scale, zero_point = qparams.parameters()
        parameters = {"scale": scale, "zero_point": zero_point.astype(np.int32) if qparams.bits > WIDE else zero_point}
        names = [add_constant(self._model.graph, f"{output}_{role}", values) for role, values in parameters.items()]
        self.nodes.append(node := helper.make_node(op, [source, *names], [output], f"{output}_{op}"))
        if scale.ndim:
            node.attribute.append(helper.make_attribute("axis", qparams.axis))
        if qparams.bits == WIDE and opset_of(self._model) < STANDARD_16_BIT_OPSET:
            node.domain = CONTRIB
            import_contrib(self._model)
        return output


def with_bias(step: float, weights: QuantParams, bias: np.ndarray) -> tuple[QuantParams, QuantParams]:
    """For weights and their bias, whose scale is the input's `step` times theirs. Coarser where it would overflow."""
    least = np.abs(bias).reshape(len(weights.scales), -1).max(axis=1) / (BIAS_ROOM * BIAS_CODES * step)
    scales = np.maximum(weights.scales, least).astype(np.float32)
    of_bias = QuantParams(tuple((scales * np.float32(step)).tolist()), (0,) * len(scales), 32, True, bias.ndim - 1)
    return QuantParams(tuple(scales.tolist()), weights.zero_points, weights.bits, weights.signed, weights.axis), of_bias


def by_output(layer: onnx.NodeProto, weights: np.ndarray) -> tuple[int, np.ndarray]:
    """The axis of a layer's outputs in its weights, and a row of weights for each."""
    if layer.op_type == "Conv" or attributes(layer).get("transB"):
        axis = 0
    else:
        axis = 1 if layer.op_type == "ConvTranspose" else weights.ndim - 1
    return axis, np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)

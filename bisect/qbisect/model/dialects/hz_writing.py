"""Writing the quantizers of a D-Robotics calibrated model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qbisect.model.dialects.hz_calibration import CALIBRATION, _qparams
from qbisect.model.dialects.hz_ops import DOMAIN
from qbisect.model.graphs import add_constant, attributes
from qbisect_workers.graph.edits import QuantParams

ACTIVATION, WEIGHTS = 69905, 139537  # values of quant_attrs


def calibration_node(
    source: str, output: str, qparams: QuantParams, kind: int = ACTIVATION, **given: Any
) -> onnx.NodeProto:
    """With `constant`, hb_mapper keeps the thresholds that it is given."""
    given |= {"quant_attrs": kind, "constant": 1, "switch": "ON", **_described(qparams)}
    return helper.make_node(CALIBRATION, [source], [output], f"{output}_{CALIBRATION}", domain=DOMAIN, **given)


def quantize_node(graph: onnx.GraphProto, source: str, codes: str, qparams: QuantParams) -> onnx.NodeProto:
    inputs = [source, *_parameters(graph, codes, qparams)]
    return helper.make_node("HzQuantize", inputs, [codes], f"{codes}/quantize", domain=DOMAIN, bits=qparams.bits)


def dequantize_node(graph: onnx.GraphProto, codes: str, output: str, qparams: QuantParams) -> onnx.NodeProto:
    inputs = [codes, *_parameters(graph, output, qparams)]
    return helper.make_node("HzDequantize", inputs, [output], f"{codes}/dequantize", domain=DOMAIN)


def qparams_of(node: onnx.NodeProto) -> QuantParams | None:
    """None for any other node, and for one that is switched off."""
    return _qparams(node) if node.op_type == CALIBRATION else None


def weights_node(source: str, weights: np.ndarray, groups: int) -> onnx.NodeProto:
    return calibration_node(source, f"{source}_calibrated", weights_qparams(weights), WEIGHTS, axis=0, group=groups)


def weights_qparams(weights: np.ndarray) -> QuantParams:
    """The one that hb_mapper finds for a Conv."""
    largest = np.maximum(np.abs(weights).reshape(len(weights), -1).max(axis=1), np.finfo(np.float32).tiny * 127)
    return QuantParams(tuple((largest / 127).tolist()), (0,) * len(weights), 8, True, 0)


def set_qparams(model: onnx.ModelProto, qparams_by_id: Mapping[str, QuantParams]) -> None:
    for node in (node for node in model.graph.node if node.op_type == CALIBRATION and node.output[0] in qparams_by_id):
        given = {name: value for name, value in attributes(node).items() if name != "zero_point"}
        given |= _described(qparams_by_id[node.output[0]])
        node.ClearField("attribute")
        node.attribute.extend(helper.make_attribute(name, value) for name, value in given.items())


def _parameters(graph: onnx.GraphProto, name: str, qparams: QuantParams) -> tuple[str, str]:
    scale, zero_point = np.array(qparams.scales, np.float32), np.zeros(1, qparams.dtype)
    return add_constant(graph, f"{name}/scale", scale), add_constant(graph, f"{name}/zero_point", zero_point)


def _described(qparams: QuantParams) -> dict[str, Any]:
    return ({} if qparams.signed else {"zero_point": list(qparams.zero_points)}) | {
        "qtype": qparams.dtype.name,
        "scales": [float(scale) for scale in qparams.scales],
        "thresholds": [float(scale * qparams.codes[1]) for scale in qparams.scales],
    }

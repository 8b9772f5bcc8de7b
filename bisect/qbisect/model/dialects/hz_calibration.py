"""D-Robotics calibrated models: the optimized float graph with an HzCalibration node at each quantizer."""

import re

import numpy as np
import onnx
from onnx import helper

from qbisect.errors import Unreadable
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.graphs import Topology, add_constant, attributes, replace_nodes
from qbisect.model.quant_model import Alignment, Quantizer, QuantModel, Weight, weight_user
from qbisect_workers.graph.edits import QuantParams

CALIBRATION = "HzCalibration"
PREPROCESSING = "HZ_PREPROCESS_FOR_"  # hb_mapper makes this Conv from the config


def recognises(model: onnx.ModelProto) -> bool:
    return any(node.op_type == CALIBRATION for node in model.graph.node)


def read(model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
    standard = in_standard_ops(model, keep=CALIBRATION)
    graph, topology, floats = standard.graph, Topology(standard.graph), Topology(float_model.graph)
    original = Topology(model.graph)
    nodes, quantizers, weights, swaps = [], [], [], {}
    for node in graph.node:
        if node.op_type != CALIBRATION:
            nodes.append(node)
            continue
        source, tensor_id, given = node.input[0], node.output[0], attributes(node)
        qparams = _qparams(node)
        if qparams and "dequantize_scale" in given:
            # Channels are rounded by their own scales and read back by one; the next weights make up for that.
            tensor_id = f"{tensor_id}::slot"
            gain = given["dequantize_scale"] / qparams.along(qparams.scales, len(topology.shape(source) or "NCHW"))
            rescale = [
                helper.make_node("Mul", [tensor_id, add_constant(graph, f"{tensor_id}::gain", gain)], node.output)
            ]
        else:
            rescale = []
        nodes += [helper.make_node("Identity", [source], [tensor_id], node.name), *rescale]
        if qparams is None:
            continue
        origin = topology.origin(source, (CALIBRATION,))
        user = weight_user(topology, node.output[0]) if source in topology.constants else None
        if user and node.output[0] != user.input[0]:
            swaps[tensor_id] = _rounded_weights(topology.array(source), qparams, given.get("group", 1))
            frozen = user.name.startswith(PREPROCESSING)
            weights.append(Weight(tensor_id, source, user.name, qparams, swaps[tensor_id].size, frozen=frozen))
        else:
            tensor = origin.removesuffix("_before") if origin not in floats.producers else origin
            named = original.producers.get(original.origin(origin, ("Relu",) if _fused(original, origin) else ()))
            reader = next(iter(original.readers[node.output[0]]), node)
            name = reader.name if origin in topology.constants else named.name if named else tensor
            quantizers.append(Quantizer(tensor_id, tensor, name, qparams, constant=origin in topology.constants))
    replace_nodes(graph, nodes)
    known = {*floats.producers, *floats.values, *floats.constants}
    activations = [quantizer.tensor in known for quantizer in quantizers if not quantizer.constant]
    alignment = Alignment(len(activations), sum(activations), len(weights), len(weights))  # it keeps float weights
    return QuantModel("hz_calibration", standard, tuple(quantizers), tuple(weights), swaps, alignment, model)


def _fused(topology: Topology, tensor: str) -> bool:
    """Whether a Relu computes this straight from another node's output, so that the BPU runs the two as one."""
    node = topology.producers.get(topology.origin(tensor, ("Relu",)))
    return node is not None and node.op_type != CALIBRATION


def _qparams(node: onnx.NodeProto) -> QuantParams | None:
    """None for a node that leaves its values as they are."""
    given = attributes(node)
    kind = re.fullmatch(r"(u?)int(8|16)", given.get("qtype", f"int{given.get('bits', 8)}"))
    if kind is None or given.get("switch", "ON") != "ON":
        return None
    bits, signed = int(kind[2]), not kind[1]
    scales = given.get("scales") or [limit / (2 ** (bits - signed) - 1) for limit in given.get("thresholds", ())]
    if not scales:
        raise Unreadable(f"{node.name} has no thresholds. Give the *_calibrated_model.onnx of a finished build.")
    zero_points = np.broadcast_to(given.get("zero_point") or 0, len(scales))
    return QuantParams(
        tuple(scales), tuple(zero_points.tolist()), bits, signed, given.get("axis", 1) if scales[1:] else 1
    )


def _rounded_weights(values: np.ndarray, qparams: QuantParams, groups: int) -> np.ndarray:
    if len(qparams.scales) in (1, values.shape[qparams.axis]):
        return qparams.decode(qparams.encode(values))
    # A grouped ConvTranspose has a scale for each output channel, and each group's are on axis 1.
    parts = np.concatenate(np.split(values, groups), axis=1)
    return np.concatenate(np.split(qparams.decode(qparams.encode(parts)), groups, axis=1))

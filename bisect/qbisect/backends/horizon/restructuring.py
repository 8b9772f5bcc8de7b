"""Rewrites of a calibrated model that keep its float function. Each gives a new quantized model."""

from dataclasses import replace

import numpy as np
import onnx

from qbisect.backends.horizon.chips import Chip
from qbisect.backends.horizon.symmetric import INT16
from qbisect.model.dialects import hz_calibration
from qbisect.model.dialects.hz_calibration import CALIBRATION
from qbisect.model.dialects.hz_writing import calibration_node, qparams_of, set_qparams, weights_qparams
from qbisect.model.graphs import (
    MOVING_OPS,
    Topology,
    add_constant,
    attributes,
    copy_of,
    drop_unused,
    replace_nodes,
    with_shapes,
)
from qbisect.model.pair import output_names, showing
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Format, Recipe
from qbisect_workers.graph.edits import Nv12Params, QuantParams
from qbisect_workers.graph.weights import tensor_of

INT8 = QuantParams((1.0,), (0,), 8, True)
LARGE_OUTPUT = 2**15  # values. Halving a smaller one saves under 10 us.
COPY = "/copy"
PINNED = Format("", "pinned")  # the record of a quantized model that ships as a calibrated model


def is_pinned(quant: QuantModel) -> bool:
    return PINNED in quant.applied.formats


def read_like(calibrated: onnx.ModelProto, before: QuantModel, float_model: onnx.ModelProto) -> QuantModel:
    """A calibrated model, with the outputs and the nv12 inputs of another."""
    quant = hz_calibration.read(calibrated, float_model)
    images = {q.tensor: q.qparams for q in before.quantizers if isinstance(q.qparams, Nv12Params)}
    quantizers = tuple(replace(q, qparams=images.get(q.tensor, q.qparams)) for q in quant.quantizers)
    return replace(quant, graph=with_shapes(showing(quant.graph, output_names(before.graph))), quantizers=quantizers)


def plain(quant: QuantModel, float_model: onnx.ModelProto, chip: Chip, int16_outputs: bool) -> QuantModel:
    """Each activation gets one signed range, each Conv a bias, and each reader that takes no int16 its own quantizer.

    int16 beside a range for each channel, or beside uint8, compiles to ruin. Equalising wins back what those gave.
    """
    model = copy_of(quant.source)
    _undo_channel_ranges(model)
    _merge_quantizers(model)
    if int16_outputs:
        _narrow_outputs(model, quant.topology)
    topology, nodes = Topology(model.graph), []
    for node in model.graph.node:
        if node.op_type == "Conv" and not any(node.input[2:]) and (weights := own_constant(topology, node.input[1])):
            node.input[2:] = [add_constant(model.graph, f"{node.output[0]}/bias", np.zeros(weights.dims[0], "f"))]
        for index, name in enumerate(node.input if node.op_type in chip.no_int16_input else ()):
            feeder = topology.producers.get(topology.origin(name, MOVING_OPS - {"Concat"}))
            qparams = narrow_qparams(feeder) if feeder and feeder.input[0] not in topology.constants else None
            if feeder and qparams and {r.op_type for r in topology.readers[feeder.output[0]]} - {*chip.no_int16_input}:
                nodes.append(calibration_node(name, f"{node.output[0]}{'/' * index}{COPY}", qparams))
                node.input[index] = nodes[-1].output[0]
        nodes.append(node)
    replace_nodes(model.graph, nodes)
    return pinned(model, quant, float_model)


def _undo_channel_ranges(model: onnx.ModelProto) -> None:
    """hb_mapper scaled the weights of each reader by the channels' ranges."""
    topology, qparams_by_id = Topology(model.graph), {}
    for node in (node for node in model.graph.node if "dequantize_scale" in attributes(node)):
        factors = np.divide(attributes(node)["scales"], attributes(node)["dequantize_scale"])
        for conv in topology.readers[node.output[0]]:
            weights = topology.array(topology.origin(conv.input[1], (CALIBRATION,)))
            groups = attributes(conv).get("group", 1)
            by_input = weights.reshape(groups, -1, weights.shape[1], weights[0, 0].size)
            weights = (by_input / factors.reshape(groups, 1, -1, 1)).reshape(weights.shape)
            set_constant(topology, conv.input[1], weights)
            qparams_by_id[conv.input[1]] = weights_qparams(weights)
    set_qparams(model, qparams_by_id)


def _merge_quantizers(model: onnx.ModelProto) -> None:
    """Those of one tensor become one, with the widest range. hb_mapper adds again any that it needs before another."""
    topology, nodes, renamed = Topology(model.graph), [], dict[str, str]()
    kept: dict[
        tuple[str, int], tuple[str, bool]
    ] = {}  # by tensor and bits: its tensor id, and whether it was by channel
    outputs = output_names(model)
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        qparams = None if any(name in topology.constants for name in node.input) else qparams_of(node)
        if qparams is None or node.output[0] in outputs:
            nodes.append(node)
        elif all(reader.op_type == CALIBRATION for reader in topology.readers[node.output[0]]):
            renamed[node.output[0]] = node.input[0]
        elif (key := (node.input[0], qparams.bits)) in kept and (len(qparams.scales) > 1 or kept[key][1]):
            renamed[node.output[0]] = kept[key][0]
        else:
            kept[key] = node.output[0], len(qparams.scales) > 1
            if len(qparams.scales) > 1 or not qparams.signed:
                signed = QuantParams((qparams.bounds[1] / (2 ** (qparams.bits - 1) - 1),), (0,), qparams.bits, True)
                node.CopyFrom(calibration_node(node.input[0], node.output[0], signed))
            nodes.append(node)
    replace_nodes(model.graph, nodes)


def _narrow_outputs(model: onnx.ModelProto, shapes: Topology) -> None:
    """The last Conv before an output writes int32. For a detector's heads that takes a third of the BPU's time."""
    topology, nodes = Topology(model.graph), []
    ends = {topology.origin(name, ("Reshape", "Transpose")) for name in output_names(model)}
    for node in model.graph.node:
        nodes.append(node)
        output, feeder = node.output[0], topology.producers.get(node.input[0]) if node.input else None
        is_large = (shapes.elements(output) or 0) >= LARGE_OUTPUT and len(topology.readers[output]) <= 1
        if node.op_type == "Conv" and output in ends and is_large and feeder and (read := qparams_of(feeder)):
            node.output[0] = f"{output}_before"
            nodes.append(calibration_node(node.output[0], output, INT16.holding(0, reach(topology, node, read))))
    replace_nodes(model.graph, nodes)


def reach(topology: Topology, conv: onnx.NodeProto, read: QuantParams) -> float:
    """No output of a Conv that reads such values is larger."""
    weights = topology.array(topology.origin(conv.input[1], (CALIBRATION,)))
    bias = np.abs(topology.array(conv.input[2])).max() if any(conv.input[2:]) else 0
    return float(np.abs(weights).reshape(len(weights), -1).sum(axis=1).max() * np.abs(read.bounds).max() + bias)


def narrow_qparams(node: onnx.NodeProto) -> QuantParams | None:
    qparams = qparams_of(node)
    return qparams if qparams and qparams.bits == 8 else None


def own_constant(topology: Topology, name: str) -> onnx.TensorProto | None:
    """One that no other node reads."""
    stored = topology.origin(name, (CALIBRATION,))
    return topology.constants.get(stored) if len(topology.users(stored, (CALIBRATION,))) == 1 else None


def set_constant(topology: Topology, name: str, values: np.ndarray) -> None:
    stored = topology.origin(name, (CALIBRATION,))
    topology.constants[stored].CopyFrom(tensor_of(values.astype(np.float32), stored))


def pinned(model: onnx.ModelProto, before: QuantModel, float_model: onnx.ModelProto) -> QuantModel:
    drop_unused(model.graph)
    applied = Recipe.union([before.applied, Recipe.of([PINNED])])
    return replace(read_like(model, before, float_model), applied=applied)

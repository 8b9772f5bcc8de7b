"""A quantized model as a model for hb_mapper that holds all of its own ranges and types.

Each activation is written as an HzQuantize and HzDequantize pair, as after quantization-aware training. So hb_mapper
calibrates nothing, and compiles what was simulated. Given HzCalibration nodes, it would add some of its own: behind a
Sigmoid, where the build then fails, and on each skip connection, which makes the model slower.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper

from qbisect.backends.horizon.config import CALIBRATION, MODEL, HbConfig, changed
from qbisect.backends.horizon.restructuring import COPY, reach
from qbisect.backends.horizon.rewriting import dense_weights, takes_no_int16
from qbisect.backends.horizon.symmetric import CLAMPS, INT16, make_symmetric
from qbisect.job.output_folder import FITTED
from qbisect.model.dialects import hz_calibration
from qbisect.model.dialects.hz_writing import calibration_node, dequantize_node, qparams_of, quantize_node, set_qparams
from qbisect.model.graphs import MOVING_OPS, Topology, attributes, copy_of, drop_unused, replace_nodes
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe
from qbisect_workers.graph.weights import tensor_of

CALIBRATING = ("asymmetric", "bias_correction", "set_all_nodes_int16")  # of `optimization`
ADDED_TRANSPOSE = "TRANSPOSE_FOR_PREPROCESS"  # it stands for the model's own, and each build adds this name anew


def pinned_model(quant: QuantModel, recipe: Recipe) -> onnx.ModelProto:
    model, nodes = copy_of(quant.source), []
    raised = (quantizer for quantizer in quant.quantizers if quantizer.tensor_id in recipe.bits)
    set_qparams(model, {q.tensor_id: qparams for q in raised if (qparams := quant.qparams(q, recipe))})
    topology, dense, renamed = Topology(model.graph), dense_convs(quant, recipe), dict[str, str]()
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        output = node.output[0]
        if node.name in dense:
            _make_dense(topology, node)
        if node.op_type == "Transpose" and output.startswith(ADDED_TRANSPOSE):
            renamed[output] = node.name = node.output[0] = f"{node.input[0]}/channels_first"
        elif node.op_type == "HzPreprocess":  # the config adds it again
            renamed[output] = topology.origin(node.input[0], (hz_calibration.CALIBRATION,))
        elif output.endswith(COPY):
            same = qparams_of(node) == qparams_of(topology.producers[topology.origin(node.input[0], MOVING_OPS)])
            renamed |= {output: node.input[0]} if same else {}
        nodes += [*_unfused(topology, node), node]
    replace_nodes(model.graph, nodes)
    make_symmetric(model)
    topology = Topology(model.graph)
    replace_nodes(model.graph, [each for node in model.graph.node for each in _written(model.graph, topology, node)])
    drop_unused(model.graph)
    model.graph.ClearField("value_info")
    return model


def pinned_config(config: HbConfig, working_dir: str) -> str:
    """Without the settings that the model now holds, and those that would change it."""
    kept = [each for each in config.each(CALIBRATION, "optimization") if each not in CALIBRATING]
    dropped = ("cal_data_dir", "cal_data_type", "preprocess_on", "max_percentile", "per_channel")
    changes: dict[tuple[str, str], Any] = {
        (MODEL, "onnx_model"): FITTED,
        (MODEL, "output_nodes"): None,
        (MODEL, "debug_mode"): None,
        (CALIBRATION, "calibration_type"): "load",
        (CALIBRATION, "optimization"): ";".join(kept) or None,
    }
    return changed(config.portable(working_dir), changes | {(CALIBRATION, key): None for key in dropped})


def dense_convs(quant: QuantModel, recipe: Recipe) -> list[str]:
    wide = (q.tensor_id for q in quant.quantizers if recipe.bits.get(q.tensor_id, q.qparams.bits) == WIDE)
    readers = (node for tensor_id in wide for node in quant.topology.readers[tensor_id] if node.op_type == "Conv")
    return list(dict.fromkeys(node.name for node in readers if takes_no_int16(node)))


def feeds_an_output(quant: QuantModel, tensor_id: str) -> bool:
    """Whether int16 in this tensor would change the integer type in which an output leaves the BPU."""
    moving = ("Identity", "Relu", "Reshape", "Transpose")
    ends = {quant.topology.origin(value.name, moving) for value in quant.graph.graph.output}
    convs = (node.output[0] for node in quant.topology.readers[tensor_id] if node.op_type == "Conv")
    return not ends.isdisjoint([quant.topology.origin(tensor_id, moving), *convs])


def _unfused(topology: Topology, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """A Conv and an Add that run as one take only int8. With an int16 tensor between them, both take int16."""
    sides = [topology.producers.get(name) for name in node.input] if node.op_type == "Add" else []
    for index, (conv, skip) in enumerate(zip(sides, reversed(sides), strict=True)):
        if not (conv and skip and conv.op_type == "Conv" and conv.input[0] in topology.producers):
            continue
        read, added = qparams_of(topology.producers[conv.input[0]]), qparams_of(skip)
        if read and added and max(read.bits, added.bits) == WIDE:
            most = reach(topology, conv, read)
            sums = [qparams_of(user) for user, _ in topology.users(node.output[0], CLAMPS)]
            if sums and all(sums):
                most = min(most, max(np.abs(each.bounds).max() for each in sums if each) + np.abs(added.bounds).max())
            node.input[index] = f"{node.output[0]}/term_{index}"
            yield calibration_node(conv.output[0], node.input[index], INT16.holding(0, float(most)))


def _make_dense(topology: Topology, conv: onnx.NodeProto) -> None:
    rounding = topology.producers[conv.input[1]]
    weights = dense_weights(topology.array(rounding.input[0]), attributes(conv)["group"])
    topology.constants[rounding.input[0]].CopyFrom(tensor_of(weights.astype("f"), rounding.input[0]))
    for attribute in (*conv.attribute, *rounding.attribute):
        if attribute.name == "group":
            attribute.i = 1


def _written(graph: onnx.GraphProto, topology: Topology, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if node.op_type == "GlobalAveragePool":  # hb_mapper would round its output with the scale of its input
        return [helper.make_node("ReduceMean", node.input, node.output, node.name, axes=[2, 3])]
    qparams = qparams_of(node)
    if qparams is None or node.input[0] in topology.constants:
        return [node]
    codes = f"{node.output[0]}/codes"
    return [quantize_node(graph, node.input[0], codes, qparams), dequantize_node(graph, codes, node.output[0], qparams)]

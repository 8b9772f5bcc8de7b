"""A quantized model as a model for hb_mapper that holds all of its own ranges and types.

hb_mapper keeps the HzCalibration nodes that it is given, so it calibrates nothing and compiles what was simulated.
`calibration_type: load` would keep ranges too, but reads every Q/DQ pair as int8, whatever its type.
"""

from typing import Any

import onnx
from onnx import numpy_helper

from qbisect.backends.horizon import config as settings
from qbisect.backends.horizon.config import HbConfig, changed, merged
from qbisect.backends.horizon.restructuring import COPY
from qbisect.backends.horizon.rewriting import dense_weights, takes_no_int16
from qbisect.job.output_folder import FITTED
from qbisect.model.calibrated import calibration_node, qparams_of, set_qparams
from qbisect.model.dialects.hz_calibration import CALIBRATION
from qbisect.model.graphs import Topology, attributes, copy_of, drop_unused, replace_nodes
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe
from qbisect_workers.graph.edits import QuantParams

SATURATING = ("HardSigmoid", "Sigmoid", "Tanh")  # hb_mapper sets the range of their input, by the type asked of them
CALIBRATING = ("asymmetric", "bias_correction", "set_all_nodes_int16")  # of `optimization`
INT16 = QuantParams((1.0,), (0,), WIDE, True)


def pinned_model(quant: QuantModel, recipe: Recipe) -> onnx.ModelProto:
    model, nodes = copy_of(quant.source), []
    raised = (quantizer for quantizer in quant.quantizers if quantizer.tensor_id in recipe.bits)
    set_qparams(model, {q.tensor_id: qparams for q in raised if (qparams := quant.qparams(q, recipe))})
    topology, dense, renamed = Topology(model.graph), dense_convs(quant, recipe), dict[str, str]()
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(node)
        output = node.output[0]
        if node.name in dense:
            _make_dense(topology, node)
        if node.op_type == "HzPreprocess":  # the config adds it again
            renamed[output] = topology.origin(node.input[0], (CALIBRATION, "Transpose"))
        elif output.endswith(COPY) and qparams_of(node) == qparams_of(topology.producers[node.input[0]]):
            renamed[output] = node.input[0]
        elif node.op_type == "Conv" and output in recipe.spans:
            # hb_mapper widens the range behind a Conv that reads int16. With none there, it falls back to int8.
            node.output[0] = f"{output}_before"
            nodes.append(calibration_node(node.output[0], output, INT16.holding(*recipe.spans[output])))
    replace_nodes(model.graph, nodes)
    drop_unused(model.graph)
    model.graph.ClearField("value_info")
    return model


def pinned_config(config: HbConfig, quant: QuantModel, recipe: Recipe) -> str:
    """Without the settings that the model now holds, and those that would change it."""
    kept = [each for each in config.each(settings.CALIBRATION, "optimization") if each not in CALIBRATING]
    changes: dict[tuple[str, str], Any] = {
        (settings.MODEL, "onnx_model"): FITTED,
        (settings.MODEL, "output_nodes"): None,
        (settings.CALIBRATION, "calibration_type"): "max",
        (settings.CALIBRATION, "max_percentile"): None,
        (settings.CALIBRATION, "per_channel"): None,
        (settings.CALIBRATION, "optimization"): ";".join(kept) or None,
    }
    readers = (node for tensor_id in _wide_tensor_ids(quant, recipe) for node, _ in quant.topology.users(tensor_id))
    types = {node.name: {"InputType": "int16"} for node in readers if node.op_type in SATURATING and node.name}
    return merged(changed(config.portable(), changes), types, ())


def dense_convs(quant: QuantModel, recipe: Recipe) -> list[str]:
    readers = (
        node
        for tensor_id in _wide_tensor_ids(quant, recipe)
        for node in quant.topology.readers[tensor_id]
        if node.op_type == "Conv"
    )
    return list(dict.fromkeys(node.name for node in readers if takes_no_int16(node)))


def feeds_an_output(quant: QuantModel, tensor_id: str) -> bool:
    """Whether int16 in this tensor id would change the integer type in which an output leaves the BPU."""
    moving = ("Identity", "Relu", "Reshape", "Transpose")
    ends = {quant.topology.origin(value.name, moving) for value in quant.graph.graph.output}
    convs = (node.output[0] for node in quant.topology.readers[tensor_id] if node.op_type == "Conv")
    return not ends.isdisjoint([quant.topology.origin(tensor_id, moving), *convs])


def _wide_tensor_ids(quant: QuantModel, recipe: Recipe) -> list[str]:
    return [q.tensor_id for q in quant.quantizers if recipe.bits.get(q.tensor_id, q.qparams.bits) == WIDE]


def _make_dense(topology: Topology, conv: onnx.NodeProto) -> None:
    rounding = topology.producers[conv.input[1]]
    weights = dense_weights(topology.array(rounding.input[0]), attributes(conv)["group"])
    topology.constants[rounding.input[0]].CopyFrom(numpy_helper.from_array(weights.astype("f"), rounding.input[0]))
    for attribute in (*conv.attribute, *rounding.attribute):
        if attribute.name == "group":
            attribute.i = 1

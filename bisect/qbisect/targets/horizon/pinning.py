"""A twin as a model for hb_mapper that holds all of its own ranges and types.

hb_mapper keeps the HzCalibration nodes that it is given, so it calibrates nothing and compiles what was simulated.
`calibration_type: load` would keep ranges too, but reads every Q/DQ pair as int8, whatever its type.
"""

from typing import Any

import onnx
from onnx import numpy_helper

from qbisect.job.output_folder import FITTED
from qbisect.targets.horizon import config as settings
from qbisect.targets.horizon.config import HbConfig, changed, merged
from qbisect.targets.horizon.restructuring import COPY
from qbisect.targets.horizon.rewriting import dense_weights, takes_no_int16
from qbisect.twin.calibrated import calibration_node, grid_of, set_grids
from qbisect.twin.dialects.hz_calibration import CALIBRATION
from qbisect.twin.graphs import Topology, attributes, copy_of, drop_unused, replace_nodes
from qbisect.twin.recipe import WIDE, Recipe
from qbisect.twin.twin import Twin
from qbisect_workers.graph.edits import Grid

SATURATING = ("HardSigmoid", "Sigmoid", "Tanh")  # hb_mapper sets the range of their input, by the type asked of them
CALIBRATING = ("asymmetric", "bias_correction", "set_all_nodes_int16")  # of `optimization`
INT16 = Grid((1.0,), (0,), WIDE, True)


def pinned_model(twin: Twin, recipe: Recipe) -> onnx.ModelProto:
    model, nodes = copy_of(twin.source), []
    raised = (quantizer for quantizer in twin.quantizers if quantizer.slot in recipe.bits)
    set_grids(model, {q.slot: grid for q in raised if (grid := twin.grid(q, recipe))})
    topology, dense, renamed = Topology(model.graph), dense_convs(twin, recipe), dict[str, str]()
    for node in model.graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        nodes.append(node)
        output = node.output[0]
        if node.name in dense:
            _make_dense(topology, node)
        if node.op_type == "HzPreprocess":  # the config adds it again
            renamed[output] = topology.origin(node.input[0], (CALIBRATION, "Transpose"))
        elif output.endswith(COPY) and grid_of(node) == grid_of(topology.producers[node.input[0]]):
            renamed[output] = node.input[0]
        elif node.op_type == "Conv" and output in recipe.spans:
            # hb_mapper widens the range behind a Conv that reads int16. With none there, it falls back to int8.
            node.output[0] = f"{output}_before"
            nodes.append(calibration_node(node.output[0], output, INT16.holding(*recipe.spans[output])))
    replace_nodes(model.graph, nodes)
    drop_unused(model.graph)
    model.graph.ClearField("value_info")
    return model


def pinned_config(config: HbConfig, twin: Twin, recipe: Recipe) -> str:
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
    readers = (node for slot in _wide_slots(twin, recipe) for node, _ in twin.topology.users(slot))
    types = {node.name: {"InputType": "int16"} for node in readers if node.op_type in SATURATING and node.name}
    return merged(changed(config.portable(), changes), types, ())


def dense_convs(twin: Twin, recipe: Recipe) -> list[str]:
    readers = (
        node for slot in _wide_slots(twin, recipe) for node in twin.topology.readers[slot] if node.op_type == "Conv"
    )
    return list(dict.fromkeys(node.name for node in readers if takes_no_int16(node)))


def feeds_an_output(twin: Twin, slot: str) -> bool:
    """Whether int16 in this slot would change the integer type in which an output leaves the BPU."""
    moving = ("Identity", "Relu", "Reshape", "Transpose")
    ends = {twin.topology.origin(value.name, moving) for value in twin.graph.graph.output}
    convs = (node.output[0] for node in twin.topology.readers[slot] if node.op_type == "Conv")
    return not ends.isdisjoint([twin.topology.origin(slot, moving), *convs])


def _wide_slots(twin: Twin, recipe: Recipe) -> list[str]:
    return [q.slot for q in twin.quantizers if recipe.bits.get(q.slot, q.grid.bits) == WIDE]


def _make_dense(topology: Topology, conv: onnx.NodeProto) -> None:
    rounding = topology.producers[conv.input[1]]
    weights = dense_weights(topology.array(rounding.input[0]), attributes(conv)["group"])
    topology.constants[rounding.input[0]].CopyFrom(numpy_helper.from_array(weights.astype("f"), rounding.input[0]))
    for attribute in (*conv.attribute, *rounding.attribute):
        if attribute.name == "group":
            attribute.i = 1

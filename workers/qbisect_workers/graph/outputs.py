"""Making any tensors outputs of their model, also those inside an If, a Loop or a Scan.

A tensor of a branch that did not run is empty. One of a Loop has the values of all steps in one row.
"""

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect_workers.graph.subgraphs import bodies, inner_tensors, rename

EMPTY, ROW = "outputs::empty", "outputs::row"


def add_outputs(graph: onnx.GraphProto, names: Iterable[str]) -> None:
    holders = {name: node for node in graph.node for name in inner_tensors(node)}
    if holders:
        graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.float32), EMPTY))
        graph.initializer.append(numpy_helper.from_array(np.array([-1], np.int64), ROW))
    for name in names:
        if name in holders:
            rename(graph, {name: f"{name}::inner"})
            _pass_out(holders[name], f"{name}::inner", name)
        graph.output.append(onnx.ValueInfoProto(name=name))


def _pass_out(holder: onnx.NodeProto, name: str, output: str) -> None:
    """Give the node one more output, with the values of a float tensor in its bodies."""
    place = len(holder.output)
    for side, body in enumerate(bodies(holder)):
        source, end = name, f"{output}::{side}"
        if deeper := next((node for node in body.node if name in inner_tensors(node)), None):
            _pass_out(deeper, name, source := f"{end}::deeper")
        elif name not in (*(value.name for value in body.input), *(each for node in body.node for each in node.output)):
            source = EMPTY
        if holder.op_type != "Loop":
            body.node.append(helper.make_node("Identity", [source], [end]))
            body.output.append(_floats(end))
            continue
        # Its shape may change from step to step, which only a carried value allows.
        place = len(body.input) - 2
        body.input.append(_floats(f"{end}::before"))
        body.node.append(helper.make_node("Reshape", [source, ROW], [f"{end}::row"]))
        body.node.append(helper.make_node("Concat", [f"{end}::before", f"{end}::row"], [end], axis=0))
        body.output.insert(place + 1, _floats(end))
        holder.input.append(EMPTY)
    for attribute in holder.attribute:
        if attribute.name in ("scan_output_axes", "scan_output_directions"):
            attribute.ints.append(0)
    holder.output.insert(place, output)


def _floats(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)

"""The QDQ model that stands for the toolkit's own build, so that it can be bisected."""

from collections.abc import Mapping

import numpy as np
import onnx

from qbisect.backends.rknn.builds import Report
from qbisect.backends.writer import Writer, by_output
from qbisect.model.graphs import LEARNED_OPS, Topology, copy_of
from qbisect_workers.graph.edits import QuantParams

INT8 = QuantParams((1.0,), (0,), 8, signed=True)
WITH_OPERANDS = ("Add", "Concat", "Div", "Mul", "Sub")


def tensor_id_of(tensor: str) -> str:
    return f"{tensor}_quantized"


def qdq_model(float_model: onnx.ModelProto, first: Report, owners: Mapping[str, str]) -> onnx.ModelProto:
    model, found, ranges = copy_of(float_model), first.found, first.ranges
    topology, writer, outputs = Topology(model.graph), Writer(model), {value.name for value in model.graph.output}
    # Where several of its tensors hold the same values, the coarsest counts.
    grids = ((own, INT8.spanning(*ranges[name])) for name, own in owners.items())
    qparams = dict(sorted(grids, key=lambda pair: pair[1].step))
    # The toolkit folds other constants into a layer's weights or bias.
    with_constants = {
        owners.get(node.outputs[0])
        for node in first.nodes
        if node.op in WITH_OPERANDS and set(node.inputs) - set(found)
    }
    rounded: dict[str, str] = {}

    def quantize(name: str, source: str, output: str) -> None:
        rounded[name] = writer.dequantize(
            writer.quantize(source, tensor_id_of(name), qparams[name]), output, qparams[name]
        )

    for name in (value.name for value in model.graph.input if value.name in qparams):
        quantize(name, name, f"{name}_dequantized")
    for node in model.graph.node:
        names = list(node.output)
        for at, name in enumerate(node.input):
            node.input[at] = rounded.get(name, name)
            if name not in topology.constants or (values := topology.array(name)).dtype != np.float32:
                continue
            if at == 1 and node.op_type in LEARNED_OPS:
                node.input[at] = writer.constant(f"{names[0]}_weights", values, _by_channel(node, values))
            elif values.size > 1 and node.op_type in WITH_OPERANDS and names[0] in with_constants:
                grid = INT8.spanning(values.min().item(), values.max().item())
                node.input[at] = writer.constant(f"{names[0]}_operand{at}", values, grid)
        node.output[:] = (f"{name}_real" if name in outputs and name in qparams else name for name in names)
        writer.nodes.append(node)
        for name, source in zip(names, node.output, strict=True):
            if name in qparams:
                quantize(name, source, name if name in outputs else f"{name}_dequantized")
    return writer.finished()


def _by_channel(layer: onnx.NodeProto, weights: np.ndarray) -> QuantParams:
    """The toolkit spans each output's weights from the lowest to the highest. No config can change that."""
    axis, rows = by_output(layer, weights)
    grids = [INT8.spanning(row.min().item(), row.max().item()) for row in rows]
    return QuantParams(tuple(each.step for each in grids), tuple(each.zero_points[0] for each in grids), 8, True, axis)

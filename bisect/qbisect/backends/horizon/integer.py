"""Bisecting an integer model, for the error that it has and its calibrated model lacks."""

from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from qbisect.backends.horizon.build import warnings_by_node
from qbisect.backends.protocols import Faults
from qbisect.diagnose.bisection import Bisection
from qbisect.diagnose.causes import LEAST_SHARE, MOST_CULPRITS, Culprit
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import Topology, attributes
from qbisect.model.pair import output_names
from qbisect.model.quant_model import QuantModel
from qbisect_workers.graph.edits import Nv12Params, QuantParams
from qbisect_workers.horizon.integer import Anchor
from qbisect_workers.horizon.tasks import Compiled, CompilerError

SUFFIX = "_quantized"
# These give their output the scale of the quantizer behind them. Other ops pass their input's scale on.
SCALING_OPS = ("Concat", "HzLut", "HzQuantize", "HzSQuantized", "HzSElementwise", "HzQuantizedConv", "HzElementWiseAdd")
FLOAT_QPARAMS = QuantParams((1e-4,), (0,), 16, True)  # tolerance for an output that leaves the CPU unquantized


def bisect_integer(evaluator: Evaluator, integer: onnx.ModelProto, log: str) -> Faults:
    quant, topology = evaluator.quant, Topology(integer.graph)
    anchors = tuple(find_anchors(quant, integer))
    build = Compiled(evaluator.catalog.add(integer.SerializeToString()), anchors, quant.edits(), nv12_inputs(quant))

    def probe(windows: Sequence[range], effort: int) -> list[float]:
        return evaluator.errors(
            [CompilerError(build, tuple(anchors[index].tensor for index in window)) for window in windows], effort
        )

    bisection = Bisection(len(anchors), probe)
    bisection.expose(LEAST_SHARE, MOST_CULPRITS)
    culprits, names = [], {node.name for node in quant.source.graph.node}
    for index, error in bisection.singles.items():
        if error >= LEAST_SHARE:
            unit = [name for name in _unit_nodes(topology, anchors[index], anchors) if name in names]
            tensor_id = quant.by_id.get(anchors[index].tensor)
            tensor = tensor_id.tensor if tensor_id else anchors[index].tensor
            warnings = warnings_by_node(log, unit)
            node = next((name for name in unit if warnings[name]), unit[0] if unit else tensor)
            culprits.append(Culprit(node, tensor, "compiler", error, warnings=warnings.get(node, ()), basis="compiled"))
    ends = (topology.producers[anchor.integer].name for anchor in anchors)
    units = [end if end in names else anchor.tensor for end, anchor in zip(ends, anchors, strict=True)]
    return Faults(tuple(culprits), {"compiler": bisection.root.described(units)} if units else {})


def find_anchors(quant: QuantModel, integer: onnx.ModelProto) -> Iterator[Anchor]:
    """The integer tensors whose float quantized model, scale and layout are certain."""
    outputs, topology = set(output_names(quant.graph)), Topology(integer.graph)
    for node in integer.graph.node:
        name, tensor = node.output[0], node.output[0].removesuffix(SUFFIX)
        ours, theirs = quant.topology.shape(tensor), topology.shape(name)
        if ours is None or name not in topology.values or tensor not in quant.topology.producers:
            continue
        readers = (quant.by_id.get(reader.output[0]) for reader in quant.topology.readers[tensor])
        qparams_by_id = (
            {quant.by_id[tensor].qparams} if tensor in quant.by_id else {q.qparams if q else None for q in readers}
        )
        qparams = qparams_by_id.pop() if len(qparams_by_id) == 1 else None
        if name in outputs and ours == theirs:
            yield Anchor(
                name, name, qparams if qparams and tensor in quant.by_id else FLOAT_QPARAMS, False, coded=False
            )
            continue
        kind = topology.values[name].type.tensor_type.elem_type
        if not (
            qparams and node.op_type.startswith(SCALING_OPS) and kind == helper.np_dtype_to_tensor_dtype(qparams.dtype)
        ):
            continue
        fits = {"NCHW": ours == theirs, "NHWC": len(ours) == 4 and (ours[0], *ours[2:], ours[1]) == theirs}
        layouts = [layout for layout, fit in fits.items() if fit]
        if len(layouts) > 1:  # channels, height and width are equal
            layouts = [layout for layout in layouts if layout == attributes(node).get("data_format")]
        if len(layouts) == 1:
            yield Anchor(name, tensor, qparams, layouts == ["NHWC"])


def nv12_inputs(quant: QuantModel) -> tuple[str, ...]:
    images = (quantizer for quantizer in quant.quantizers if isinstance(quantizer.qparams, Nv12Params))
    return tuple(quant.topology.origin(image.tensor_id, ("Identity", "Transpose")) for image in images)


def output_scales(integer: onnx.ModelProto) -> dict[str, list[float]]:
    """What turns the integers of each output into floats: one scale, or one for each channel."""
    topology, scales = Topology(integer.graph), {}
    for name in output_names(integer):
        node = topology.producers.get(topology.origin(name, ("Reshape", "Transpose")))
        if node and node.op_type == "HzDequantize":
            scales[name] = topology.array(node.input[1]).ravel().tolist()
    return scales


def _unit_nodes(topology: Topology, anchor: Anchor, anchors: Sequence[Anchor]) -> list[str]:
    """From the anchor backwards."""
    cut, names, pending = {other.integer for other in anchors}, [], [anchor.integer]
    for tensor in pending:
        node = topology.producers[tensor]
        names.append(node.name)
        pending += [
            name for name in node.input if name in topology.producers and name not in cut and name not in pending
        ]
    return names

"""The layers of a quantized model whose weights a remedy may change."""

from collections.abc import Iterator

import numpy as np
import onnx

from qbisect.model.graphs import Topology, attributes
from qbisect.model.quant_model import QuantModel, Weight
from qbisect.model.useful import ALL, useful_ranges
from qbisect_workers.fitting.layers import Layer, Window
from qbisect_workers.graph.subgraphs import varying_tensors


def find_layers(quant: QuantModel) -> Iterator[Layer]:
    """Not those inside an If, a Loop or a Scan."""
    topology, useful, varying = quant.topology, useful_ranges(quant.graph.graph), varying_tensors(quant.graph.graph)
    # A bias that is quantized on a grid of its own cannot follow its weights.
    odd = {
        topology.origin(tensor_id)
        for tensor_id in (*quant.by_id, *(each.tensor_id for each in quant.weights if each.feeder))
    }
    for weight in quant.weights:
        if weight.feeder or weight.qparams.bits != 8 or not (stored := _own_constant(topology, weight.tensor_id)):
            continue
        ((node, index),) = topology.users(weight.tensor_id)
        values, given, qparams = topology.array(stored), attributes(node), weight.qparams
        window = _window(node, values.ndim - 2)
        plain = {"transA": 0, "alpha": 1.0, "beta": 1.0}
        product = node.op_type in ("MatMul", "Gemm") and values.ndim == 2 and plain | given == given | plain
        outputs_first = bool(window or given.get("transB"))
        axis = 0 if outputs_first else 1
        if not (index == 1 and (window or product) and node.output[0] in varying and values.size):
            continue
        by_output = len(qparams.scales) == values.shape[axis] and qparams.axis % values.ndim == axis
        if weight.frozen or not (by_output or len(qparams.scales) == 1):
            continue
        bias = _own_constant(topology, node.input[2]) if any(node.input[2:]) else None
        if any(node.input[2:]) and not (bias and topology.elements(bias) == values.shape[axis] and bias not in odd):
            continue
        yield Layer(
            *(weight.tensor_id, node.input[0], node.output[0], stored, bias, qparams, _limits(weight, values)),
            *(window, outputs_first, useful.get(node.output[0], ALL), may_rescale(quant)),
        )


def may_rescale(quant: QuantModel) -> bool:
    """A model whose scales are all powers of two is for a chip that shifts, and takes no others."""
    return any(np.frexp(quantizer.qparams.step)[0] != 0.5 for quantizer in quant.quantizers)


def _own_constant(topology: Topology, name: str) -> str | None:
    stored = topology.origin(name)
    return stored if stored in topology.constants and len(topology.users(stored)) == 1 else None


def _window(node: onnx.NodeProto, axes: int) -> Window | None:
    given = attributes(node)
    if node.op_type != "Conv" or given.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    strides, dilations = (tuple(given.get(name, (1,) * axes)) for name in ("strides", "dilations"))
    return Window(strides, dilations, tuple(given.get("pads", (0,) * axes))[:axes], given.get("group", 1))


def _limits(weight: Weight, values: np.ndarray) -> tuple[int, int]:
    """The codes in use: a quantizer may have left out the largest on purpose, so that a kernel does not saturate."""
    codes = weight.qparams.encode(values).astype(int)
    most = min(int(np.abs(codes).max()), weight.qparams.codes[1])
    return (-most, most) if weight.qparams.symmetric else (int(codes.min()), int(codes.max()))

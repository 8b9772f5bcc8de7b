"""Whether a quantized model's weights come from a float model, where they cannot be found in it.

Fitting moves weights by several steps, and so does training. So the models that we write name the float weights that
they were made from. For those of other tools there is a test: a fit is there to beat plain rounding.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
import onnx

from qbisect.model.graphs import Topology, copy_of
from qbisect.model.quant_model import QuantModel, weight_user
from qbisect_workers.graph.weights import tensor_of, values_of

KEY = "qbisect.float_weights"


def fingerprint(float_model: onnx.ModelProto) -> str:
    """Of the values of its weights and biases. Names, order, layout and the opset do not count."""
    stored = (values_of(tensor) for tensor in float_model.graph.initializer if tensor.data_type == tensor.FLOAT)
    sums = {values.view(np.uint32).sum(dtype=np.uint64).item() for values in stored if values.size > 1}
    return hashlib.sha256(repr(sorted(sums)).encode()).hexdigest()[:16]


def sources_of(model: onnx.ModelProto) -> list[str]:
    """The fingerprints that it names."""
    return [each for entry in model.metadata_props if entry.key == KEY for each in entry.value.split()]


def name_sources(model: onnx.ModelProto, sources: Iterable[str]) -> None:
    known = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, known | {KEY: " ".join(dict.fromkeys([*sources_of(model), *sources]))})


def plainly_rounded(float_model: onnx.ModelProto, quant: QuantModel) -> onnx.ModelProto:
    """The float model, with each weight tensor that was not found rounded to nearest, as coarsely as those are."""
    model, found = copy_of(float_model), {weight.tensor for weight in quant.weights}
    topology = Topology(model.graph)
    most = 2 ** (min(qparams.bits for qparams in quant.lost) - 1) - 1
    by_channel = all(len(qparams.scales) != 1 for qparams in quant.lost)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.data_type == tensor.FLOAT):
        if tensor.dims[1:] and tensor.name not in found and (user := weight_user(topology, tensor.name)):
            values = values_of(tensor)
            outputs_last = user.op_type == "MatMul" and values.ndim == 2
            axes = (0,) if outputs_last else tuple(range(1, values.ndim))
            steps = np.abs(values).max(axis=axes if by_channel else None, keepdims=True).clip(1e-30) / most
            tensor.CopyFrom(tensor_of((np.round(values / steps) * steps).astype(np.float32), tensor.name))
    return model

"""A quantized model with other values in its constants, and other grids of the same types."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx

from qbisect.model.dialects.hz_writing import set_qparams
from qbisect.model.dialects.qdq import DEQUANTIZE, pair_nodes
from qbisect.model.graphs import Topology, add_constant, copy_of, drop_unused
from qbisect.model.mixed import BIAS_CODES, BIAS_ROOM
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Format, Recipe
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.graph.weights import Stored, tensor_of


def revised(
    quant: QuantModel, constants: Mapping[str, np.ndarray], qparams_by_id: Mapping[str, QuantParams]
) -> QuantModel:
    """`constants` are initializers of its float graph. All names stay."""
    constants = {name: values.astype(np.float32, copy=False) for name, values in constants.items()}
    exact = {tensor_id: constants.get(quant.topology.origin(tensor_id)) for tensor_id in quant.swaps}
    qparams_by_id = dict(qparams_by_id)
    biases = _bias_qparams(quant, exact, qparams_by_id) if quant.is_qdq else {}
    rounded = {
        weight.tensor_id: qparams_by_id.get(weight.tensor_id, weight.qparams)
        for weight in quant.weights
        if not weight.feeder
    } | biases
    swaps, codes = Stored.of(quant.swaps), {}
    for tensor_id, values in exact.items():
        if values is not None or tensor_id in qparams_by_id or tensor_id in biases:
            new = quant.topology.array(quant.topology.origin(tensor_id)) if values is None else values
            if qparams := rounded.get(tensor_id):
                codes[tensor_id] = _encoded(qparams, new)
                new = qparams.decode(codes[tensor_id])
            swaps[tensor_id] = new
    source = _with_constants(quant.source, {**constants, **{s: v for s, v in exact.items() if v is not None}})
    if quant.is_qdq:
        _set_pairs(source, qparams_by_id | {tensor_id: rounded[tensor_id] for tensor_id in codes}, codes)
    else:
        set_qparams(source, qparams_by_id)
    return replace(
        quant,
        graph=_with_constants(quant.graph, constants),
        quantizers=tuple(replace(q, qparams=qparams_by_id.get(q.tensor_id, q.qparams)) for q in quant.quantizers),
        weights=tuple(
            replace(weight, qparams=qparams_by_id.get(weight.tensor_id, weight.qparams)) for weight in quant.weights
        ),
        swaps=swaps,
        source=source,
    )


def noting(quant: QuantModel, remedy: str, tensor_ids: Iterable[str]) -> QuantModel:
    """The quantized model, with a record of what a remedy changed."""
    return replace(
        quant, applied=Recipe.union([quant.applied, Recipe.of(Format(tensor_id, remedy) for tensor_id in tensor_ids)])
    )


def _bias_qparams(
    quant: QuantModel, exact: Mapping[str, np.ndarray | None], qparams_by_id: dict[str, QuantParams]
) -> dict[str, QuantParams]:
    """Integer kernels need a bias's scale to be the input's times the weights'.

    Where the bias would then overflow, the weights are tiny beside it, and get a coarser step in `qparams_by_id`.
    """
    weights, found = {weight.tensor_id: weight for weight in quant.weights}, {}
    for quantizer, bias in [(q, tensor_id) for q in quant.quantizers for tensor_id in q.biases]:
        inputs = (name for node, _ in quant.topology.users(bias) for name in node.input if name != bias)
        weight = next((weights[name] for name in inputs if name in weights), None)
        if weight is None or (
            exact[bias] is None and quantizer.tensor_id not in qparams_by_id and weight.tensor_id not in qparams_by_id
        ):
            continue
        step, qparams = (
            qparams_by_id.get(quantizer.tensor_id, quantizer.qparams).step,
            qparams_by_id.get(weight.tensor_id, weight.qparams),
        )
        values = exact[bias]
        values = np.abs(quant.topology.array(quant.topology.origin(bias)) if values is None else values)
        if 0 < step < np.inf and len(qparams.scales) in (1, values.size):
            least = values.reshape(len(qparams.scales), -1).max(axis=1) / (BIAS_ROOM * BIAS_CODES * step)
            scales = np.maximum(qparams.scales, least).astype(np.float32)
            if (scales > np.array(qparams.scales, np.float32)).any():
                qparams_by_id[weight.tensor_id] = replace(qparams, scales=tuple(scales.tolist()))
            found[bias] = QuantParams(tuple((scales * np.float32(step)).tolist()), (0,) * len(scales), 32, True, -1)
    return found


def _encoded(qparams: QuantParams, values: np.ndarray) -> np.ndarray:
    if qparams.bits < 32:
        return qparams.encode(values)
    steps = qparams.along(qparams.scales, values.ndim).astype(float)
    return np.divide(values, steps, out=np.zeros(values.shape), where=steps > 0).round().astype(np.int32)


def _with_constants(model: onnx.ModelProto, constants: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    model = copy_of(model)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in constants):
        tensor.CopyFrom(tensor_of(constants[tensor.name], tensor.name))
    return model


def _set_pairs(
    model: onnx.ModelProto, qparams_by_id: Mapping[str, QuantParams], codes: Mapping[str, np.ndarray]
) -> None:
    """With new constants, as the old ones may be shared."""
    topology = Topology(model.graph)

    def constant(name: str, values: np.ndarray) -> str:
        while name in topology.constants:
            name += "_"
        return add_constant(model.graph, name, values)

    for tensor_id, qparams in qparams_by_id.items():
        nodes = pair_nodes(topology, tensor_id) if tensor_id in topology.producers else []
        if not nodes or (tensor_id in codes and nodes[0].op_type not in DEQUANTIZE):
            continue
        scale, zero_point = qparams.parameters()
        if tensor_id in codes:
            nodes[0].input[0] = constant(f"{tensor_id}_codes", codes[tensor_id])
            zero_point = zero_point.astype(codes[tensor_id].dtype)
        names = [constant(f"{tensor_id}_scale", scale), constant(f"{tensor_id}_zero_point", zero_point)]
        for node in nodes:
            node.input[1:] = names
    drop_unused(model.graph)

"""Guards: ways to write a QDQ model so that ONNX Runtime's default session computes it as written.

    DQ -> MatMul       becomes       DQ -> Sum -> MatMul

A Sum of one input changes no value. The optimizer removes an Identity but not that, and fuses nothing across it.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper

from qbisect.model.dialects.alignment import CLAMPS
from qbisect.model.dialects.qdq import DEQUANTIZE, clamp_node, is_guard, pair_nodes
from qbisect.model.graphs import Topology, add_constant
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import FLOAT, Recipe
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.graph.subgraphs import rewrite


def add_guards(model: onnx.ModelProto, quant: QuantModel, recipe: Recipe) -> None:
    graph, topology = model.graph, Topology(model.graph)
    unsigned = recipe.guarded("unsigned") - recipe.bits.keys()
    for weight in (weight for weight in quant.weights if weight.tensor_id in unsigned and can_be_unsigned(weight)):
        _store_unsigned(graph, topology, weight, quant.swaps[weight.tensor_id])
    unfused = recipe.guarded("unfused") | automatic_guards(quant, recipe)
    tensor_ids = {*quant.by_id, *(weight.tensor_id for weight in quant.weights)} & topology.producers.keys()
    guarded = {
        node.output[0]
        for tensor_id in unfused & tensor_ids
        for node in pair_nodes(topology, tensor_id)
        if node.op_type in DEQUANTIZE and not any(map(is_guard, topology.readers[node.output[0]]))
    }
    changed = ((q, quant.qparams(q, recipe)) for q in quant.quantizers if q.tensor_id in recipe.spans)
    leaky = {q.tensor_id: q.clamp for q, qparams in changed if qparams and leaks(q, qparams)}

    def nodes_for(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        for tensor_id in leaky.keys() & node.output:
            if (before := topology.producers.get(node.input[0])) is None or before.op_type not in CLAMPS:
                clamp = clamp_node(model, node.input[0], _fresh(topology, f"{tensor_id}_clamped"), *leaky[tensor_id])
                node.input[0] = clamp.output[0]
                yield clamp
        yield node
        if not guarded.isdisjoint(node.output):
            output, node.output[0] = node.output[0], _fresh(topology, f"{node.output[0]}_unfused")
            yield helper.make_node("Sum", node.output, [output], node.output[0])

    if guarded or leaky:
        rewrite(graph, nodes_for)


def leaks(quantizer: Quantizer, qparams: QuantParams) -> bool:
    """Whether a range lets through what the Relu or Clip that was deleted for it would have cut."""
    return (
        qparams.bounds[0] + qparams.step < quantizer.clamp[0] or qparams.bounds[1] - qparams.step > quantizer.clamp[1]
    )


def automatic_guards(quant: QuantModel, recipe: Recipe) -> set[str]:
    """The tensor ids that are kept unfused unasked, as a default session would undo the recipe there."""
    tensor_ids = (tensor_id for weight in quant.weights for tensor_id in _rounded_again(quant, recipe, weight))
    return {tensor_id for tensor_id in tensor_ids if recipe.bits.get(tensor_id) != FLOAT}


def can_be_unsigned(weight: Weight) -> bool:
    return (weight.qparams.bits, weight.qparams.signed) == (8, True)


def _rounded_again(quant: QuantModel, recipe: Recipe, weight: Weight) -> Iterator[str]:
    for node, _ in quant.topology.users(weight.tensor_id):
        source = node.input[0]
        while (
            source not in quant.by_id and (copy := quant.topology.producers.get(source)) and copy.op_type == "Identity"
        ):
            source = copy.input[0]
        if recipe.bits.get(weight.tensor_id) == FLOAT:  # it quantizes float weights that lie between a DQ and a Q
            yield from [source] * (source in quant.by_id)
        elif node.op_type in ("MatMul", "Gemm") and source in recipe.bits:  # a MatMulNBits rounds its input to int8
            yield weight.tensor_id


def _store_unsigned(graph: onnx.GraphProto, topology: Topology, weight: Weight, values: np.ndarray) -> None:
    """The same values. Without VNNI, x86 kernels saturate on uint8 times int8, and not on uint8 times uint8."""
    node = topology.producers[weight.tensor_id]

    def shifted(role: str, codes: np.ndarray) -> str:
        name = _fresh(topology, f"{weight.tensor_id}_{role}_unsigned")
        return add_constant(graph, name, np.asarray(codes.astype(np.int16) + 128, np.uint8))

    codes = topology.array(node.input[0]) if node.input[0] in topology.constants else weight.qparams.encode(values)
    zero_point = topology.array(node.input[2]) if any(node.input[2:]) else np.zeros_like(topology.array(node.input[1]))
    node.input[:] = [shifted("codes", codes), node.input[1], shifted("zero_point", zero_point)]


def _fresh(topology: Topology, name: str) -> str:
    while name in topology.producers or name in topology.constants:
        name += "_"
    return name

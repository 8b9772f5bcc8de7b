"""A QDQ model, taken apart into its float nodes and the quantization parameters of their tensors."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnxruntime.quantization.fusions import FusionGelu
from onnxruntime.quantization.onnx_model import ONNXModel

from qbisect.model.dialects.qdq import BETWEEN, DEQUANTIZE, QUANTIZE, is_guard, qparams_of
from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, drop_unused, replace_nodes, with_shapes
from qbisect_workers.graph.edits import QuantParams, import_contrib


@dataclass(frozen=True)
class Stripped:
    model: onnx.ModelProto  # each of its outputs is an Identity
    qparams: dict[str, QuantParams]  # of activations and constants
    integer_outputs: dict[str, QuantParams]


def stripped(mixed: onnx.ModelProto) -> Stripped:
    """A tensor that is quantized several times keeps the parameters of the first."""
    model, topology = copy_of(mixed), Topology(mixed.graph)
    qparams, codes, sources, nodes = dict[str, QuantParams](), dict[str, QuantParams](), dict[str, str](), []
    for node in model.graph.node:
        first, output = node.input[0] if node.input else "", node.output[0]
        node.input[:] = (sources.get(name, name) for name in node.input)
        if node.op_type in QUANTIZE:
            codes[output], sources[output] = qparams_of(topology.producers[output], topology), node.input[0]
            qparams.setdefault(node.input[0], codes[output])
        elif node.op_type in DEQUANTIZE and first in topology.constants:
            qparams[output] = qparams_of(topology.producers[output], topology)
            add_constant(model.graph, output, qparams[output].decode(topology.array(first)))
        elif node.op_type == "Identity" or is_guard(node) or (first in codes and node.op_type in BETWEEN + DEQUANTIZE):
            sources[output] = node.input[0]
            if first in codes and node.op_type in BETWEEN:
                codes[output] = codes[first]
        else:
            nodes.append(node)
    outputs = [value.name for value in model.graph.output]
    nodes += (onnx.helper.make_node("Identity", [sources[name]], [name]) for name in outputs if name in sources)
    replace_nodes(model.graph, nodes)
    drop_unused(model.graph)
    _fold_biases(model.graph)
    return Stripped(
        _with_gelus(_without_batch_norms(model)), qparams, {name: codes[name] for name in outputs if name in codes}
    )


def _fold_biases(graph: onnx.GraphProto) -> None:
    """The HTP's compiler loses a constant that is added to the output of a ConvTranspose. As its bias, it stays."""
    topology = Topology(graph)
    for layer in (node for node in graph.node if node.op_type == "ConvTranspose"):
        readers, constants = topology.readers[layer.output[0]], topology.constants.keys()
        terms = [name for node in readers if node.op_type == "Add" for name in node.input if name in constants]
        if not (terms and len(readers) == 1 and constants >= set(filter(None, layer.input[1:]))):
            continue
        (add,), term, weights = readers, topology.array(terms[0]), topology.array(layer.input[1])
        shape = (1, weights.shape[1] * attributes(layer).get("group", 1), *[1] * (weights.ndim - 2))
        if np.broadcast_shapes(term.shape, shape) == shape:
            bias = np.broadcast_to(term, shape).ravel() + sum(map(topology.array, filter(None, layer.input[2:])))
            layer.input[2:] = [add_constant(graph, f"{add.output[0]}_bias", bias)]
            layer.output[0], add.output[0] = add.output[0], f"{add.output[0]}_unused"
    drop_unused(graph)


def _with_gelus(model: onnx.ModelProto) -> onnx.ModelProto:
    """The HTP has no Erf."""
    if any(node.op_type == "Erf" for node in model.graph.node) and FusionGelu(whole := ONNXModel(model)).apply():
        import_contrib(model)
        whole.topological_sort()
    return model


def _without_batch_norms(model: onnx.ModelProto) -> onnx.ModelProto:
    """As a depthwise Conv, each channel has a scale of its own, and so its factor is exact."""
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    topology = Topology((with_shapes(model) if norms else model).graph)
    for node in norms:
        rank, (output, *_) = len(topology.shape(node.input[0]) or ()), node.output
        if rank > 2 and topology.constants.keys() >= set(node.input[1:]):
            scale, bias, mean, variance = map(topology.array, node.input[1:])
            factors = scale / np.sqrt(variance + np.float32(attributes(node).get("epsilon", 1e-5)))
            constants = {"weights": factors.reshape(-1, *[1] * (rank - 1)), "bias": bias - factors * mean}
            names = [add_constant(model.graph, f"{output}_{role}", values) for role, values in constants.items()]
            node.CopyFrom(onnx.helper.make_node("Conv", [node.input[0], *names], [output], node.name, group=len(bias)))
    return model

"""Constants in all their forms, made plain initializers."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect.model.graphs import add_constant, replace_nodes
from qbisect.model.noise import is_random
from qbisect_workers.graph.subgraphs import bodies
from qbisect_workers.runtimes.sessions import OrtSession

SIZE_KEEPING_OPS = ("Cast", "Clip", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
# onnx-ir reads these too, but it imports sympy, which costs each process more time and memory than onnx does.
PLAIN_VALUES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def hoist_constants(graph: onnx.GraphProto) -> None:
    """Sparse initializers, Constant nodes, and the Identity nodes by which exporters share equal weights."""
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    graph.ClearField("sparse_initializer")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    kept = []
    for node in graph.node:
        if node.op_type == "Constant":
            graph.initializer.append(_value_of(node))
        elif node.op_type == "Identity" and node.input[0] in constants:
            graph.initializer.append(constants[node.input[0]])
        else:
            kept.append(node)
            continue
        graph.initializer[-1].name = node.output[0]
        constants[node.output[0]] = graph.initializer[-1]
    replace_nodes(graph, kept)


def fold_parameters(model: onnx.ModelProto) -> None:
    """Compute the scales, zero points, bounds and stored codes that an exporter left as small graphs of constants."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    foldable: dict[str, onnx.NodeProto] = {}
    for node in graph.node:
        plain = not (node.domain or _takes_parameters(node) or is_random(node) or any(bodies(node)))
        if plain and all(name in constants or name in foldable for name in node.input if name):
            foldable.update(dict.fromkeys(node.output, node))

    def is_stored(name: str) -> bool:
        node = foldable.get(name)
        return name in constants or (node is not None and node.op_type in SIZE_KEEPING_OPS and is_stored(node.input[0]))

    pending = [
        name
        for node in graph.node
        if _takes_parameters(node) or node.op_type == "Clip"
        for index, name in enumerate(node.input)
        if name in foldable and (index or (node.op_type != "Clip" and is_stored(name)))
    ]
    for name in pending:
        pending += [other for other in foldable[name].input if other in foldable and other not in pending]
    if not (folded := set(pending)):
        return
    nodes = [node for node in graph.node if not folded.isdisjoint(node.output)]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name]
    used = [constants[name] for name in {name for node in nodes for name in node.input} & constants.keys()]
    part = helper.make_graph(nodes, "parameters", [], outputs, used)
    values = OrtSession(helper.make_model(part, ir_version=model.ir_version, opset_imports=model.opset_import)).run({})
    for name, array in values.items():
        add_constant(graph, name, array)
    replace_nodes(graph, [node for node in graph.node if folded.isdisjoint(node.output)])


def _takes_parameters(node: onnx.NodeProto) -> bool:
    return "quantizelinear" in node.op_type.lower() or node.op_type.startswith(("QLinear", "QGemm"))


def _value_of(node: onnx.NodeProto) -> onnx.TensorProto:
    (attribute,) = node.attribute
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor)
    if attribute.name == "value":
        return attribute.t
    kind = PLAIN_VALUES[attribute.name.removesuffix("s")]
    return numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), kind))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[np.ravel_multi_index(tuple(places.T), dense.shape) if places.ndim == 2 else places] = values
    return numpy_helper.from_array(dense, sparse.values.name)

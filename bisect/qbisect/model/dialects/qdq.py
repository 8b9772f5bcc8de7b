"""QDQ: QuantizeLinear and DequantizeLinear pairs around float ops, in any domain and from any quantizer."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qbisect.errors import Unreadable
from qbisect.model.dialects.alignment import CLAMPS, NO_CLAMP, FloatModel, Rounded, clip_bounds
from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, drop_unused, opset_of
from qbisect.model.quant_model import Alignment, Quantizer, QuantModel, Weight, weight_user
from qbisect_workers.graph.edits import QuantParams, steps_of
from qbisect_workers.graph.subgraphs import all_nodes, rewrite
from qbisect_workers.graph.weights import Stored

QUANTIZE = ("QuantizeLinear", "ExtendedQuantizeLinear")  # the second is AMD Quark's, for 16 bits
DEQUANTIZE = ("DequantizeLinear", "ExtendedDequantizeLinear")
PAIR = QUANTIZE + DEQUANTIZE
BETWEEN = ("Cast", "Clip", "Identity", "Relu")  # may act on codes, between a Q and its DQ
COPIES = (*DEQUANTIZE, "Identity")
CODE_TYPES = {
    TensorProto.INT4: (4, True),
    TensorProto.UINT4: (4, False),
    TensorProto.INT8: (8, True),
    TensorProto.UINT8: (8, False),
    TensorProto.INT16: (16, True),
    TensorProto.UINT16: (16, False),
    TensorProto.INT32: (32, True),
}


def recognises(model: onnx.ModelProto) -> bool:
    return any(node.op_type in QUANTIZE for node in all_nodes(model.graph))


def read(model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
    return _Reader(model, FloatModel(float_model)).quant()


def behind(topology: Topology, codes: str) -> list[onnx.NodeProto]:
    """The nodes that read these codes, up to each DQ, nearest first."""
    nodes = list(topology.readers[codes])
    for node in nodes:
        nodes += topology.readers[node.output[0]] if node.op_type in BETWEEN else []
    return nodes


def pair_nodes(topology: Topology, tensor_id: str) -> list[onnx.NodeProto]:
    """The Q and the DQs of an activation, or the DQ of a constant."""
    node = topology.producers[tensor_id]
    readers = behind(topology, tensor_id) if node.op_type in QUANTIZE else []
    return [node, *(reader for reader in readers if reader.op_type in DEQUANTIZE)]


def is_guard(node: onnx.NodeProto) -> bool:
    return node.op_type == "Sum" and len(node.input) == 1


def qparams_of(node: onnx.NodeProto, topology: Topology) -> QuantParams:
    """The grid of a Q, with any Clip behind it, or of a DQ of stored codes."""
    qparams = _own_qparams(node, topology)
    if node.op_type in DEQUANTIZE:
        return qparams
    qparams_by_id = {node.output[0]: qparams}
    readers = behind(topology, node.output[0])
    for reader in readers:
        if reader.op_type in BETWEEN:
            qparams_by_id[reader.output[0]] = _narrowed(qparams_by_id[reader.input[0]], reader, topology)
        elif reader.op_type not in (*DEQUANTIZE, "Shape", "Size"):
            raise Unreadable(
                f"{reader.name} is a {reader.op_type} that computes with the integers from {node.name}. "
                "Export the model in the QDQ format, with a DequantizeLinear before each such node."
            )
    ends = {qparams_by_id[reader.input[0]] for reader in readers if reader.op_type in DEQUANTIZE}
    if len(ends) > 1:
        raise Unreadable(f"{node.name} is clipped in several ways. Export it with a QuantizeLinear for each Clip.")
    return ends.pop() if ends else list(qparams_by_id.values())[-1]


def _narrowed(qparams: QuantParams, node: onnx.NodeProto, topology: Topology) -> QuantParams:
    if node.op_type in CLAMPS:
        if not all(name in topology.constants for name in node.input[1:] if name):
            raise Unreadable(f"{node.name} computes its bounds at run time. Export it with constant bounds.")
        return qparams.clipped(*clip_bounds(node, topology))
    kind = helper.tensor_dtype_to_np_dtype(attributes(node).get("to", TensorProto.INT32))
    if np.array(qparams.codes).astype(kind).astype(int).tolist() != list(qparams.codes):
        raise Unreadable(f"{node.name} casts integers to {kind}, which cannot hold them. Export the model again.")
    return qparams


def _own_qparams(node: onnx.NodeProto, topology: Topology) -> QuantParams:
    parameters = [name for name in node.input[1:] if name]
    if not all(name in topology.constants for name in parameters):
        raise Unreadable(f"{node.name} computes its scale at run time, so it is no static site. Quantize statically.")
    scales, given = topology.array(parameters[0]).ravel(), attributes(node)
    typed = next((name for name in (*parameters[1:], node.input[0]) if name in topology.constants), None)
    kind = topology.constants[typed].data_type if typed else TensorProto.FLOAT
    if kind == TensorProto.FLOAT:
        kind = given.get("output_dtype") or TensorProto.UINT8
    if kind not in CODE_TYPES or scales.dtype != np.float32:
        raise Unreadable(
            f"{node.name} maps {scales.dtype} to {TensorProto.DataType.Name(kind).lower()}. "
            "Only float32 or float16 quantized to integers can be bisected; quantize the model to int8."
        )
    zero_points = topology.array(parameters[1]).ravel().astype(int) if parameters[1:] else 0
    zero_points = np.broadcast_to(zero_points, scales.shape)
    return QuantParams(
        tuple(scales.tolist()),
        tuple(zero_points.tolist()),
        *CODE_TYPES[kind],
        given.get("axis", 1) if scales.size > 1 else 1,
    )


def clamp_node(model: onnx.ModelProto, source: str, output: str, low: float, high: float) -> onnx.NodeProto:
    """Any constants that it needs are added to the model."""
    if (low, high) in (NO_CLAMP, (0, math.inf)):
        return helper.make_node("Identity" if low else "Relu", [source], [output])
    if opset_of(model) < 11:
        return helper.make_node("Clip", [source], [output], min=float(low), max=float(high))
    bounds = {f"{output}::low": low, f"{output}::high": high}
    names = [add_constant(model.graph, name, np.array(value, np.float32)) for name, value in bounds.items()]
    return helper.make_node("Clip", [source, *names], [output])


@dataclass(frozen=True)
class _Constant:
    """A constant as the quantized model has it, and as it was, if that is known."""

    values: np.ndarray
    qparams: QuantParams
    name: str
    exact: np.ndarray | None


class _Reader:
    def __init__(self, model: onnx.ModelProto, floats: FloatModel) -> None:
        self.source, self.floats, self.model = model, floats, copy_of(model)
        for node in all_nodes(self.model.graph):
            if is_guard(node):
                node.op_type = "Identity"
        self.topology = Topology(self.model.graph)
        self.codes = {  # each tensor of codes, and the Q that made them
            each.output[0]: node
            for node in all_nodes(self.model.graph)
            if node.op_type in QUANTIZE
            for each in (node, *behind(self.topology, node.output[0]))
            if each.op_type in (*QUANTIZE, *BETWEEN)
        }
        self.integer_outputs = [value for value in self.model.graph.output if value.name in self.codes]
        self.nodes: list[onnx.NodeProto] = []
        self.quantizers: dict[str, Quantizer] = {}
        self.weights: list[Weight] = []
        self.swaps = Stored()
        self.biases: dict[str, list[str]] = defaultdict(list)
        self.lost: list[QuantParams] = []
        self.node_names = {node.name for node in all_nodes(model.graph)}

    def nodes_for(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        self.nodes = []
        if node.op_type in PAIR and self.stored(node) in self.topology.constants:
            if node.op_type in DEQUANTIZE:
                self.read_constant(node)
        elif node.op_type in QUANTIZE:
            self.read_activation(node)
        elif node.op_type in (*BETWEEN, *DEQUANTIZE) and node.input[0] in self.codes:
            self.nodes.append(helper.make_node("Identity", node.input[:1], node.output, node.name))
        else:
            self.nodes.append(node)  # also the DQ of an integer input
        return self.nodes

    def quant(self) -> QuantModel:
        rewrite(self.model.graph, self.nodes_for)
        for value in self.integer_outputs:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
        drop_unused(self.model.graph)
        alive = {name: place for place, node in enumerate(all_nodes(self.model.graph)) for name in node.output}
        # Files list the DQ of every constant first. Where it is used is a better place for it in a window.
        used = {
            tensor_id: min(
                (alive.get(node.output[0], 0) for node, _ in self.topology.users(tensor_id, COPIES)), default=0
            )
            for tensor_id in (*self.quantizers, *(weight.tensor_id for weight in self.weights))
        }
        quantizers = [
            replace(q, biases=tuple(self.biases[q.tensor_id])) for q in self.quantizers.values() if q.tensor_id in alive
        ]
        quantizers.sort(key=lambda q: used[q.tensor_id] if q.constant else alive[q.tensor_id])
        activations = [q for q in quantizers if not q.constant]
        found = sum(q.tensor in self.floats.tensors for q in activations)
        weights = sorted(self.weights, key=lambda weight: used[weight.tensor_id])
        matched = sum(not weight.feeder for weight in weights)
        alignment = Alignment(len(activations), found, matched + len(self.lost), matched)
        parts = tuple(quantizers), tuple(weights), self.swaps, alignment, self.source
        return QuantModel("qdq", self.model, *parts, lost=tuple(self.lost))

    def stored(self, node: onnx.NodeProto) -> str:
        """What a Q or a DQ starts from."""
        return self.codes.get(node.input[0], node).input[0]

    def quantizer_of(self, name: str) -> str | None:
        """The tensor id of the activation that this tensor is dequantized from."""
        node = self.topology.producers.get(self.topology.origin(name))
        quantize = self.codes.get(node.input[0]) if node and node.op_type in DEQUANTIZE else None
        return quantize.output[0] if quantize else None

    def read_activation(self, node: onnx.NodeProto) -> None:
        source, tensor_id, qparams = node.input[0], node.output[0], qparams_of(node, self.topology)
        if qparams.bits > 16 or attributes(node).get("block_size"):
            raise Unreadable(f"{node.name} is no 8-bit or 16-bit quantizer by tensor or by channel. Quantize to int8.")
        origin = source
        while earlier := self.quantizer_of(origin):  # a conversion between two widths quantizes no new tensor
            origin = self.topology.producers[earlier].input[0]
        producer = self.topology.producers.get(origin)
        # At a graph's output the user's name moves behind the pair.
        frozen = [value.name for value in self.integer_outputs if self.codes[value.name].output[0] == tensor_id]
        ends = [reader.output[0] for reader in behind(self.topology, tensor_id) if reader.op_type in DEQUANTIZE]
        copies = [r.output[0] for end in ends for r in self.topology.readers[end] if r.op_type == "Identity"]
        aliases = [origin, *frozen, *ends, *(name for name in copies if name not in self.floats.copies)]
        tensor = next((name for name in reversed(aliases) if name in self.floats.tensors), origin)
        clamp = NO_CLAMP
        if producer and origin == source:
            tensor = self.floats.past_clamp(tensor, qparams, self.node_names)
            clamp = self.floats.deleted_clamp(producer, tensor, qparams)
        if clamp != NO_CLAMP:
            self.nodes.append(clamp_node(self.model, source, f"{tensor_id}::clamp", *clamp))
            source = self.nodes[-1].output[0]
        self.nodes.append(helper.make_node("Identity", [source], [tensor_id], node.name))
        name = self.floats.node_name(producer, tensor)
        self.quantizers[tensor_id] = Quantizer(tensor_id, tensor, name, qparams, clamp=clamp, frozen=bool(frozen))

    def read_constant(self, node: onnx.NodeProto) -> None:
        tensor_id, user = node.output[0], weight_user(self.topology, node.output[0])
        rounded = self.constant(node, user)
        is_bias = rounded.qparams.bits == 32
        if user and not is_bias and rounded.exact is None:
            self.lost.append(rounded.qparams)
        values = rounded.values if rounded.exact is None else rounded.exact
        held = add_constant(self.model.graph, f"{tensor_id}::float", values)
        self.nodes.append(helper.make_node("Identity", [held], [tensor_id], node.name))
        users = self.topology.users(tensor_id)
        if rounded.exact is None or not users:
            return
        feeder = self.quantizer_of(users[0][0].input[0])
        # The feeder may not have been read yet: AIMET lists a bias before its node's input.
        if is_bias and feeder:
            self.swaps[tensor_id], step = rounded.values, rounded.qparams.along(rounded.qparams.scales, values.ndim)
            if np.all(np.abs(values - rounded.values) <= 1e-3 * np.abs(values) + 2 * step):
                self.biases[feeder].append(tensor_id)
            else:
                name = self.floats.node_name(users[0][0], users[0][0].output[0])
                self.weights.append(Weight(tensor_id, rounded.name, name, rounded.qparams, values.size, feeder=feeder))
        elif user and not is_bias:
            self.swaps[tensor_id] = rounded.values
            name = self.floats.node_name(self.floats.counterpart(user) or user, user.output[0])
            corrected = self.undo_bias_correction(user, values)
            self.weights.append(Weight(tensor_id, rounded.name, name, rounded.qparams, values.size, corrected))
        elif not is_bias and not np.allclose(values, rounded.values, rtol=1e-5, atol=0):
            name = self.floats.node_name(users[0][0], users[0][0].output[0])
            self.quantizers[tensor_id] = Quantizer(tensor_id, rounded.name, name, rounded.qparams, constant=True)

    def undo_bias_correction(self, user: onnx.NodeProto, weights: np.ndarray) -> tuple[str, ...]:
        """NNCF shifts a float bias against the mean error of the rounded weights, so it comes and goes with them."""
        tensor_id, exact = "".join(user.input[2:3]), self.floats.bias(user, weights, self.node_names)
        if exact is None or tensor_id not in self.topology.constants or len(self.topology.readers[tensor_id]) > 1:
            return ()
        if np.array_equal(exact, self.topology.array(tensor_id)):
            return ()
        self.swaps[tensor_id] = self.topology.array(tensor_id)
        held = self.topology.constants[tensor_id]
        held.CopyFrom(numpy_helper.from_array(exact, f"{tensor_id}::float"))
        self.nodes.append(helper.make_node("Identity", [held.name], [tensor_id]))
        return (tensor_id,)

    def constant(self, node: onnx.NodeProto, user: onnx.NodeProto | None) -> _Constant:
        stored, qparams = self.stored(node), qparams_of(self.codes.get(node.input[0], node), self.topology)
        held = self.topology.array(stored)
        scales, zero_points = (
            _spread(values, node, self.topology, qparams, held.shape)
            for values in (qparams.scales, qparams.zero_points)
        )
        is_float = stored != node.input[0]  # kept as floats, behind a Q
        codes = np.clip(steps_of(held, scales) + zero_points, *qparams.codes) if is_float else held.astype(np.float64)
        with np.errstate(invalid="ignore"):  # zero times an infinite scale is NaN in the model too
            values = np.asarray((codes - zero_points) * scales, np.float32)
        if is_float and not np.all(np.abs(held - values) <= 0.01 * scales):  # AIMET's floats are rounded already
            return _Constant(values, qparams, stored, held)
        # Codes that use only every n-th value were rounded n times as coarsely as their scale says.
        used = np.unique(codes if is_float else held).astype(np.int64)
        spacing = np.gcd.reduce(np.diff(used)) if codes.size > 16 else 1
        clipped = (codes <= qparams.codes[0] + 1) | (codes >= qparams.codes[1])
        reader = next(iter(self.topology.users(node.output[0])), None)
        rounded = Rounded(values, scales * max(spacing, 1), clipped)
        return _Constant(values, qparams, *self.floats.constant(stored, rounded, user, reader))


def _spread(
    values: tuple[float, ...], node: onnx.NodeProto, topology: Topology, qparams: QuantParams, shape: tuple[int, ...]
) -> np.ndarray:
    """Scales or zero points, by tensor, by channel or by block, in a form that broadcasts over a constant."""
    block = attributes(node).get("block_size")
    if not block:
        return qparams.along(values, len(shape))
    blocks = np.reshape(values, topology.constants[node.input[1]].dims)
    return blocks.take(np.arange(shape[qparams.axis]) // block, axis=qparams.axis)

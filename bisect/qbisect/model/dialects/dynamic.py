"""Models with no fixed ranges: quantize_dynamic's, which finds them anew for each sample, and weight-only ones.

    x -> DynamicQuantizeLinear -> MatMulInteger -> Cast -> Mul -> y       is       x -> tensor id -> MatMul -> y
    table's codes -> Gather -> DQ -> y                                    is       Gather -> tensor id -> y
    x -> MatMulNBits -> y                                                 is       x -> tensor id -> MatMul -> y

Each such chain is a unit. A mixed model has the nodes on the right in place of some of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import fmean

import numpy as np
import onnx
from onnx import helper

from qbisect.errors import Unreadable
from qbisect.model.by_node import NodeQuantModel, Unit
from qbisect.model.dialects.alignment import FloatModel, Rounded
from qbisect.model.dialects.packed import PACKED_OPS, UNPACKING_OPS, Unpacked, is_packed, unpacked
from qbisect.model.graphs import Topology, add_constant, copy_of, drop_unused
from qbisect.model.guards import can_be_unsigned
from qbisect.model.quant_model import Alignment, Quantizer, QuantModel, Weight
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect_workers.graph.edits import DynamicGrid, Edit, ExactGrid, QuantParams
from qbisect_workers.graph.subgraphs import all_nodes, rewrite
from qbisect_workers.graph.weights import Stored

QUANTIZE = "DynamicQuantizeLinear"
INTEGER_OPS = ("MatMulInteger", "ConvInteger")
FUSED_OPS = ("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
UNREADABLE_OPS = (QUANTIZE, *INTEGER_OPS, *FUSED_OPS, *PACKED_OPS, "QAttention", "QEmbedLayerNormalization")
WIDEST_STEP = 3  # times the largest weight over the number of codes: 2 for even steps, and more for those of NF4
ADVICE = 'Quantize the model as it was exported, with op_types_to_quantize=["MatMul", "Conv", "Gather"].'


def recognises(model: onnx.ModelProto) -> bool:
    topology = Topology(model.graph)
    return any(node.op_type in UNREADABLE_OPS or is_packed(topology, node) for node in all_nodes(model.graph))


def read(model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
    return _Reader(model, FloatModel(float_model)).quant()


@dataclass
class _Chain:
    nodes: list[onnx.NodeProto] = field(default_factory=list)  # that compute its output in float
    tensor_ids: list[str] = field(default_factory=list)
    work: int = 0  # elements of its weights or its table
    stored: dict[str, tuple[str, str]] = field(default_factory=dict)  # by tensor id, the weights' codes and zero point


@dataclass(frozen=True, eq=False, kw_only=True)
class DynamicModel(NodeQuantModel):
    chains: Mapping[str, _Chain]  # by output

    @cached_property
    def units(self) -> Sequence[Unit]:
        chains = [chain for chain in self.chains.values() if not self.by_id.keys().isdisjoint(chain.tensor_ids)]
        usual = fmean(chain.work for chain in chains) or 1
        return [Unit(tuple(chain.tensor_ids), 0.2 + 0.8 * chain.work / usual) for chain in chains]

    def edits(self, recipe: Recipe | None = None) -> tuple[Edit, ...]:
        chains = self._floats(recipe or Recipe()).values()
        return super().edits(
            Recipe.of(Format(tensor_id, "float", FLOAT) for chain in chains for tensor_id in chain.tensor_ids)
        )

    def mixed(self, recipe: Recipe) -> onnx.ModelProto:
        model, floats = copy_of(self.source), self._floats(recipe)
        graph, unsigned = (
            model.graph,
            recipe.guarded("unsigned") & {w.tensor_id for w in self.weights if can_be_unsigned(w)},
        )
        _store_unsigned(
            graph, {c.stored[tensor_id] for c in self.chains.values() for tensor_id in unsigned & c.stored.keys()}
        )
        rewrite(graph, partial(_or_float, chains=floats))
        read = {name for chain in floats.values() for node in chain.nodes for name in node.input}
        read -= {tensor.name for tensor in graph.initializer}
        graph.initializer.extend(tensor for name, tensor in self.topology.constants.items() if name in read)
        graph.ClearField("value_info")
        drop_unused(graph)
        return model

    def _floats(self, recipe: Recipe) -> dict[str, _Chain]:
        return {
            name: chain for name, chain in self.chains.items() if not recipe.bits.keys().isdisjoint(chain.tensor_ids)
        }


def _or_float(node: onnx.NodeProto, chains: Mapping[str, _Chain]) -> Sequence[onnx.NodeProto]:
    return chains[_first_output(node)].nodes if _first_output(node) in chains else [node]


def _first_output(node: onnx.NodeProto) -> str:
    """An LSTM may leave its first ones out."""
    return next(filter(None, node.output), "")


def _with_bias(layer: onnx.NodeProto, bias: str) -> list[onnx.NodeProto]:
    if not bias:
        return [layer]
    output, layer.output[0] = layer.output[0], f"{layer.output[0]}_product"
    return [layer, helper.make_node("Add", [layer.output[0], bias], [output])]


def _store_unsigned(graph: onnx.GraphProto, stored: set[tuple[str, str]]) -> None:
    """The same values, which no x86 kernel saturates on."""
    topology = Topology(graph)
    for node in (node for node in all_nodes(graph) if node.op_type in ("MatMulInteger", *FUSED_OPS)):
        for names in (names for names in stored if set(names) <= set(node.input)):
            for name in names:
                codes = np.asarray(topology.array(name).astype(int) + 128, np.uint8)
                new = add_constant(graph, f"{node.output[0]}_{name}_unsigned", codes)
                node.input[:] = [new if old == name else old for old in node.input]


class _Reader:
    def __init__(self, model: onnx.ModelProto, floats: FloatModel) -> None:
        self.source, self.floats, self.topology, self.model = model, floats, Topology(model.graph), copy_of(model)
        self.chains: dict[str, _Chain] = {}
        self.quantizers: list[Quantizer] = []
        self.weights: list[Weight] = []
        self.swaps = Stored()
        self.lost: list[QuantParams] = []
        self.constants = 0

    def quant(self) -> QuantModel:
        for node in all_nodes(self.source.graph):
            if node.op_type in INTEGER_OPS:
                self.read_integer_op(node)
            elif node.op_type in FUSED_OPS:
                self.read_fused_op(node)
            elif is_packed(self.topology, node):
                self.read_packed(_first_output(node), unpacked(self.source, self.topology, node))
            elif node.op_type == "DequantizeLinear" and self.is_lookup(node):
                self.read_lookup(node)
        graph = self.model.graph
        rewrite(graph, partial(_or_float, chains=self.chains))
        drop_unused(graph)
        for node in all_nodes(graph):
            if node.op_type in UNREADABLE_OPS:
                raise Unreadable(f"{node.name} is a {node.op_type} that cannot be run apart. {ADVICE}")
        found = sum(quantizer.tensor in self.floats.tensors for quantizer in self.quantizers)
        alignment = Alignment(len(self.quantizers), found, self.constants, self.constants - len(self.lost))
        parts = tuple(self.quantizers), tuple(self.weights), self.swaps, alignment, self.source
        return DynamicModel("dynamic", self.model, *parts, lost=tuple(self.lost), chains=self.chains)

    def read_integer_op(self, node: onnx.NodeProto) -> None:
        last = self.topology.users(node.output[0], through=("Cast",))
        end = last[0][0] if len(last) == 1 and last[0][0].op_type == "Mul" else None
        product = self.topology.producers.get(end.input[1 - last[0][1]]) if end else None
        if end is None or product is None or product.op_type != "Mul":
            return
        a, b, a_zero, b_zero = [*node.input, "", ""][:4]
        a_scale, b_scale = sorted(product.input, key=lambda name: name in self.topology.constants)
        self.read_layer(node, end.output[0], [(a, a_scale, a_zero), (b, b_scale, b_zero)])

    def read_fused_op(self, node: onnx.NodeProto) -> None:
        if node.op_type == "DynamicQuantizeMatMul":
            a, b, b_scale, b_zero, bias = [*node.input, "", ""][:5]
            a_scale = a_zero = ""
        else:
            a, b, a_scale, b_scale, a_zero, b_zero, bias = [*node.input, "", "", ""][:7]
        self.read_layer(node, node.output[0], [(a, a_scale, a_zero), (b, b_scale, b_zero)], bias)

    def read_layer(
        self, node: onnx.NodeProto, output: str, operands: Sequence[tuple[str, str, str]], bias: str = ""
    ) -> None:
        op = "Conv" if node.op_type == "ConvInteger" else "MatMul"
        layer = helper.make_node(op, [], [output], node.name.removesuffix("_quant"))
        layer.attribute.extend(node.attribute if op == "Conv" else ())
        # A Gemm was split into a MatMul and an Add.
        name = self.floats.node_name(layer, output.removesuffix("_MatMul").removesuffix("quant_scaled_output"))
        chain = self.chains[output] = _Chain()
        for index, (codes, scale, zero) in enumerate(operands):
            tensor_id = f"{output}_input{index}"
            layer.input.append(tensor_id)
            if codes in self.topology.constants:
                qparams = self.qparams(codes, scale, zero, 0 if op == "Conv" else -1)
                self.read_weights(chain, tensor_id, codes, qparams, self.rounded(codes, qparams), layer, name)
                chain.stored[tensor_id] = codes, zero
            else:
                self.read_input(chain, tensor_id, codes, scale, zero, name)
        chain.nodes += _with_bias(layer, bias)

    def read_packed(self, output: str, packed: Unpacked) -> None:
        layer, chain = packed.layer, self.chains.setdefault(output, _Chain())
        name = self.floats.node_name(layer, output)
        for index, values in packed.weights.items():
            across = (0,) if layer.op_type == "MatMul" else tuple(range(1, values.ndim))
            steps = np.abs(values).max(axis=across, keepdims=True) * WIDEST_STEP / 2**packed.bits
            rounded, tensor_id = Rounded(values, steps, np.zeros(values.shape, bool)), f"{output}::weights{index}"
            qparams = ExactGrid(bits=packed.bits, signed=False)
            self.read_weights(chain, tensor_id, layer.input[index], qparams, rounded, layer, name)
            layer.input[index] = tensor_id
        tensor_id, tensor = f"{output}::input", output if layer.op_type == "Gather" else layer.input[0]
        if layer.op_type == "Gather":
            layer.output[0], ends = f"{output}::rows", [(f"{output}::rows", tensor_id), (tensor_id, output)]
            chain.nodes += [layer, *(helper.make_node("Identity", [one], [other]) for one, other in ends)]
        else:
            chain.nodes.append(helper.make_node("Identity", [tensor], [tensor_id]))
            layer.input[0] = tensor_id
            chain.nodes += _with_bias(layer, packed.bias)
        chain.tensor_ids.append(tensor_id)
        self.quantizers.append(Quantizer(tensor_id, tensor, name, packed.rounding))

    def is_lookup(self, node: onnx.NodeProto) -> bool:
        """Not the DQ of a layer's weights, which is read with that layer, nor one of an integer input."""
        source = self.topology.origin(node.input[0], ("Transpose",))
        users = self.topology.users(node.output[0], UNPACKING_OPS)
        is_weights = source in self.topology.constants and all(is_packed(self.topology, user) for user, _ in users)
        return node.input[0] in self.topology.producers and not is_weights

    def read_lookup(self, node: onnx.NodeProto) -> None:
        codes, scale, zero = [*node.input, ""][:3]
        moved = self.topology.producers.get(codes, node)
        name = self.floats.node_name(moved, node.output[0])
        chain = self.chains[node.output[0]] = _Chain()
        self.read_input(chain, f"{node.output[0]}_input", codes, scale, zero, name, node.output[0])
        chain.nodes.append(helper.make_node("Identity", chain.tensor_ids, node.output))

    def read_input(
        self, chain: _Chain, tensor_id: str, codes: str, scale: str, zero: str, name: str, tensor: str | None = None
    ) -> None:
        """An activation, or rows of a table. A Gather or a Transpose may have moved its codes."""
        moves = []
        while (node := self.topology.producers.get(codes)) and scale and node.op_type in ("Gather", "Transpose"):
            moves.append(node)
            codes = node.input[0]
        qparams: QuantParams = DynamicGrid()
        if codes in self.topology.constants:
            qparams = self.qparams(codes, scale, zero, 0)
            source = f"{tensor_id}_table"
            self.hold(source, codes, qparams, self.rounded(codes, qparams), moves[-1] if moves else None)
            chain.work += self.topology.elements(codes) or 0
        elif scale and not (node and node.op_type == QUANTIZE):
            raise Unreadable(f"{name} takes integers from a node that cannot be run apart. {ADVICE}")
        else:
            source = node.input[0] if node and scale else codes
        tensor = tensor or (moves[0].output[0].removesuffix("_quantized") if moves else source)
        for index, move in enumerate(reversed(moves)):
            chain.nodes.append(helper.make_node(move.op_type, [source, *move.input[1:]], [f"{tensor_id}_moved{index}"]))
            chain.nodes[-1].attribute.extend(move.attribute)
            source = chain.nodes[-1].output[0]
        chain.nodes.append(helper.make_node("Identity", [source], [tensor_id]))
        chain.tensor_ids.append(tensor_id)
        self.quantizers.append(Quantizer(tensor_id, tensor, name, qparams))

    def read_weights(
        self,
        chain: _Chain,
        tensor_id: str,
        codes: str,
        qparams: QuantParams,
        rounded: Rounded,
        user: onnx.NodeProto,
        name: str,
    ) -> None:
        chain.nodes.append(helper.make_node("Identity", [f"{tensor_id}_float"], [tensor_id]))
        if tensor := self.hold(f"{tensor_id}_float", codes, qparams, rounded, user):
            chain.tensor_ids.append(tensor_id)
            self.swaps[tensor_id] = rounded.values
            self.weights.append(Weight(tensor_id, tensor, name, qparams, rounded.values.size))
        chain.work += rounded.values.size

    def rounded(self, codes: str, qparams: QuantParams) -> Rounded:
        stored = self.topology.array(codes)
        ends = (stored <= qparams.codes[0] + 1) | (stored >= qparams.codes[1])
        return Rounded(qparams.decode(stored), qparams.along(qparams.scales, stored.ndim), ends)

    def hold(self, name: str, codes: str, qparams: QuantParams, rounded: Rounded, user: onnx.NodeProto | None) -> str:
        """Adds a constant with the float values. Returns their name in the float model, if that has them."""
        tensor, exact = self.floats.constant(codes, rounded, user)
        self.constants += 1
        if exact is None:
            self.lost.append(qparams)
        add_constant(self.model.graph, name, rounded.values if exact is None else exact)
        return "" if exact is None else tensor

    def qparams(self, codes: str, scale: str, zero: str, axis: int) -> QuantParams:
        if not {scale, zero or scale} <= self.topology.constants.keys():
            raise Unreadable(f"the scale of {codes} is computed at run time. {ADVICE}")
        scales = self.topology.array(scale).ravel()
        zeros = np.broadcast_to(self.topology.array(zero).ravel().astype(int) if zero else 0, scales.shape)
        signed = self.topology.constants[codes].data_type == onnx.TensorProto.INT8
        return QuantParams(tuple(scales.tolist()), tuple(zeros.tolist()), 8, signed, axis)

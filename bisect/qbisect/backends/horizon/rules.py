"""What a chip can raise in a quantized model, and about how many microseconds that adds.

The figures below are from the X5 compiler's own estimates for each layer, at O1.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx

from qbisect.backends.horizon.chips import Chip
from qbisect.backends.horizon.restructuring import is_pinned
from qbisect.backends.horizon.rewriting import takes_no_int16
from qbisect.backends.horizon.splits import GATE
from qbisect.backends.protocols import Int16Option
from qbisect.model.dialects.hz_calibration import PREPROCESSING
from qbisect.model.graphs import Topology, attributes
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.wording import tr

US_FOR_A_MAC = 5e-7  # where the user's build does not tell a Conv's time
US_FOR_A_BYTE = 3.3e-5  # that an op reads, value by value
US_FOR_A_DDR_BYTE = 1.4e-4  # that is stored or loaded
ON_CHIP_BYTES = 2**18  # a tensor up to this size stays in the BPU's memory, and one of twice that never does
LEAST_US = 1.0  # of any further step, however small its tensor
CPU_SLOWDOWN = 100


@dataclass(frozen=True)
class Rules:
    chip: Chip
    quant: QuantModel
    rewritable: Collection[str] = ()  # the Convs that a plan may split, or make dense
    layer_us: Mapping[str, float] = field(default_factory=dict)

    def int16_options(self) -> list[Int16Option]:
        return self._int16_groups() if self.chip.has_int16 else self._cpu_groups()

    def refusal(self, quantizer: Quantizer) -> str | None:
        linked = next(each for each in self.quant.linked_quantizers if quantizer in each)
        return self._own_refusal(quantizer) or next(filter(None, map(self._falls_back, linked)), None)

    def weight_cost(self, weight: Weight) -> float | None:
        """Weights stay int8, but a Conv can run twice: with the rounded weights, and with what rounding left."""
        topology = self.quant.topology
        (node, _), *_ = topology.users(weight.tensor_id)
        if node.name not in self.rewritable:
            return None
        return self._conv_us(node) + _pass_us(4 * self._size(node.output[0]))

    def split_cost(self, tensor_id: str) -> float:
        """Of running the Conv before this tensor twice, and joining the two. One of them waits in DDR."""
        conv, size = self.quant.topology.producers[self.quant.topology.origin(tensor_id)], self._size(tensor_id)
        moved = (2 * size + self._size(conv.input[1])) * US_FOR_A_DDR_BYTE
        return self._conv_us(conv) + moved + LEAST_US + 2 * size * US_FOR_A_BYTE

    def pass_cost(self, tensor_ids: Collection[str]) -> float:
        """Of one more op over each of these tensors, such as a Pad."""
        return sum(_pass_us(self._size(tensor_id)) for tensor_id in tensor_ids)

    def _int16_groups(self) -> list[Int16Option]:
        # The compiler gives one type to all tensors that Concat, Reshape and their kin join, whatever their scales.
        groups = []
        for linked in self._linked():
            raised = tuple(q for q in linked if q.qparams.bits < 16 and not self._own_refusal(q))
            if raised and not any(map(self._falls_back, linked)):
                groups.append(Int16Option(raised, sum(map(self._cost, raised))))
        return groups

    def _linked(self) -> list[tuple[Quantizer, ...]]:
        """The steps of a Softmax go together too: with mixed types, hb_mapper leaves a scale behind as an input."""
        joined: dict[str, tuple[Quantizer, ...]] = {}
        for linked in self.quant.linked_quantizers:
            step = re.fullmatch(r"(.*)_(sub|exp|reducesum|reciprocal)_FROM_QUANTIZED_SOFTMAX", linked[0].node)
            key = step[1] if step else linked[0].tensor_id
            joined[key] = joined.get(key, ()) + linked
        return list(joined.values())

    def _cpu_groups(self) -> list[Int16Option]:
        groups = []
        for group in self.quant.groups:
            nodes = {node.name: node for quantizer in group.quantizers for node in self._neighbours(quantizer)}
            weights = frozenset(weight.tensor_id for weight in self.quant.weights if weight.node in nodes)
            cost = sum(map(self._conv_us, nodes.values())) * CPU_SLOWDOWN
            if group.raisable and nodes and not self._own_refusal(group.head):
                groups.append(Int16Option(group.quantizers, cost, weights))
        return groups

    def _own_refusal(self, quantizer: Quantizer) -> str | None:
        chip, producer, readers = self.chip, self.quant.producer(quantizer), self._readers(quantizer)
        if producer and producer.op_type in chip.no_int16_output:
            named = {"chip": chip.name, "op": producer.op_type, "node": producer.name}
            return tr("the {chip} has no int16 output for {op} ({node}). Try per_channel: true", **named)
        if chip.images_are_int8 and self._is_image(quantizer):
            return tr("an image input has 8 bits")
        if is_pinned(self.quant) and producer and producer.name.startswith(PREPROCESSING):
            return tr("an image input has 8 bits")
        if not chip.int16_by_channel and len(quantizer.qparams.scales) > 1:
            return tr("it is quantized by channel, and int16 breaks the weights that were rescaled for that")
        risky = not (chip.int16_by_channel or is_pinned(self.quant))
        if risky and (conv := next(filter(self._gives_other_than_plain, readers), None)):
            return tr(
                "the output of {node} is asymmetric or quantized by channel, and int16 before that ruins the model. "
                "Try --remedies all",
                node=conv.name,
            )
        if readers and all(node.op_type in chip.no_int16_input for node in readers):
            named = {"chip": chip.name, "op": readers[0].op_type, "node": readers[0].name}
            return tr("the {chip} has no int16 input for {op} ({node}). Try per_channel: true", **named)
        if not chip.has_int16 and any(";" in node.name for node in self._neighbours(quantizer)):
            return tr("run_on_cpu cannot name a node with a semicolon in its name")
        return None

    def _gives_other_than_plain(self, node: onnx.NodeProto) -> bool:
        """Behind a Conv that reads int16, the compiler converts to the output's grid as if that were plain int8."""
        users = self.quant.topology.users(node.output[0], ("Relu", "Clip")) if node.op_type == "Conv" else []
        qparams_by_id = (
            self.quant.by_id[user.output[0]].qparams for user, _ in users if user.output[0] in self.quant.by_id
        )
        return any(len(qparams.scales) > 1 or not qparams.signed for qparams in qparams_by_id)

    def _falls_back(self, quantizer: Quantizer) -> str | None:
        """Unlike a refusal, this comes late, and can leave the tensor's other readers with a wrong scale."""
        for node in self._readers(quantizer):
            if self._must_be_dense(node) and node.name not in self.rewritable:
                reason = tr(
                    "{node} works by channel with a stride, so the compiler sets its input back to int8", node=node.name
                )
                if node.op_type == "Conv" and not self.rewritable:
                    return tr("{reason}. Run with --remedies int16,weights, which makes that Conv dense", reason=reason)
                return tr("{reason}. Try per_channel: true", reason=reason)
        return None

    def _must_be_dense(self, node: onnx.NodeProto) -> bool:
        return not self.chip.int16_into_strided_groups and takes_no_int16(node)

    def _cost(self, quantizer: Quantizer) -> float:
        """Twice the bytes pass through each reader. A Conv runs once for each byte, with its sums in DDR between."""
        readers, size = self._readers(quantizer), self._size(quantizer.tensor_id)
        cost = (_pass_us(2 * size) - _pass_us(size) + LEAST_US) * max(len(readers), 1)
        for conv in (node for node in readers if node.op_type == "Conv"):
            denser = attributes(conv).get("group", 1) if self._must_be_dense(conv) else 0
            cost += 1.5 * self._conv_us(conv) + 2 * denser * macs(self.quant.topology, conv) * US_FOR_A_MAC
            cost += self.chip.sum_bytes * self._size(conv.output[0]) * US_FOR_A_DDR_BYTE
        # A table beside int16 takes no offset, so an Add has to.
        return cost + (0 if quantizer.qparams.signed else _pass_us(2 * size))

    def _conv_us(self, node: onnx.NodeProto) -> float:
        return self.layer_us.get(node.name.removesuffix(GATE)) or macs(self.quant.topology, node) * US_FOR_A_MAC

    def _size(self, name: str) -> int:
        return self.quant.topology.elements(name) or 1

    def _readers(self, quantizer: Quantizer) -> list[onnx.NodeProto]:
        return [node for node, _ in self.quant.topology.users(quantizer.tensor_id)]

    def _neighbours(self, quantizer: Quantizer) -> list[onnx.NodeProto]:
        """The nodes that make and read a quantized tensor."""
        topology = self.quant.topology
        making = topology.producers.get(topology.origin(quantizer.tensor_id, ("Identity", "Relu")))
        return [*([making] if making else []), *self._readers(quantizer)]

    def _is_image(self, quantizer: Quantizer) -> bool:
        topology = self.quant.topology
        is_input = topology.origin(quantizer.tensor_id, ("Identity", "Transpose")) not in topology.producers
        return is_input and quantizer.qparams.step == 1


def _pass_us(size: int) -> float:
    """Of one more op over so many bytes."""
    in_ddr = min(max(size / ON_CHIP_BYTES - 1, 0), 1)
    return LEAST_US + size * (US_FOR_A_BYTE + 2 * in_ddr * US_FOR_A_DDR_BYTE)


def macs(topology: Topology, node: onnx.NodeProto) -> float:
    outputs = topology.elements(node.output[0]) or 1
    weights = topology.shape(node.input[1]) if node.op_type in ("Conv", "ConvTranspose") else None
    return outputs * math.prod(size or 1 for size in (weights or (1,))[1:])

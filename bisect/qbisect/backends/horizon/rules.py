"""What a chip can raise in a quantized model, and at what cost.

An int16 tensor moves twice the bytes, and each Conv that reads it runs twice. The unit is one byte's time.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

import onnx

from qbisect.backends.horizon.chips import Chip
from qbisect.backends.horizon.restructuring import PINNED
from qbisect.backends.horizon.rewriting import takes_no_int16
from qbisect.backends.protocols import Int16Option
from qbisect.model.graphs import Topology, attributes
from qbisect.model.layers import PREPROCESSING
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.wording import tr

MACS_FOR_A_BYTE = 64  # about how many multiplications take as long as moving one byte
CPU_SLOWDOWN = 100


@dataclass(frozen=True)
class Rules:
    chip: Chip
    quant: QuantModel
    rewritable: Collection[str] = ()  # the Convs that a plan may split, or make dense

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
        return 4 * (topology.elements(node.output[0]) or 1) + 2 * macs(topology, node) / MACS_FOR_A_BYTE

    def gate_cost(self, tensor_id: str) -> float:
        """Of running the Conv before this tensor id twice, and multiplying the two."""
        topology = self.quant.topology
        work = macs(topology, topology.producers[topology.origin(tensor_id)]) / MACS_FOR_A_BYTE
        return (topology.elements(tensor_id) or 1) + work

    @property
    def _is_pinned(self) -> bool:
        return PINNED in self.quant.applied.formats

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
            cost = sum(macs(self.quant.topology, node) for node in nodes.values()) * CPU_SLOWDOWN / MACS_FOR_A_BYTE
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
        if self._is_pinned and producer and producer.name.startswith(PREPROCESSING):
            return tr("an image input has 8 bits")
        if not chip.int16_by_channel and len(quantizer.qparams.scales) > 1:
            return tr("it is quantized by channel, and int16 breaks the weights that were rescaled for that")
        risky = not (chip.int16_by_channel or self._is_pinned)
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
        topology, readers = self.quant.topology, self._readers(quantizer)
        moved = (topology.elements(quantizer.tensor_id) or 1) * (1 + len(readers))
        denser = (attributes(node).get("group", 1) if self._must_be_dense(node) else 1 for node in readers)
        further = ((2 * times - 1) * macs(topology, node) for times, node in zip(denser, readers, strict=True))
        sums = sum(topology.elements(node.output[0]) or 1 for node in readers if node.op_type == "Conv")
        return moved + self.chip.sum_bytes * sums + sum(further) / MACS_FOR_A_BYTE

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


def macs(topology: Topology, node: onnx.NodeProto) -> float:
    outputs = topology.elements(node.output[0]) or 1
    weights = topology.shape(node.input[1]) if node.op_type in ("Conv", "ConvTranspose") else None
    return outputs * math.prod(size or 1 for size in (weights or (1,))[1:])

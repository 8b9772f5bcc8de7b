"""Prices for an NPU on which each op has one width. A wide tensor widens its producer and all its readers.

    Conv8 -> convert -> Conv16 -> Conv16 -> convert -> Conv8

Moves that share an op pay for it once, and no conversion lies between them. So connected regions are the cheapest.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import onnx

from qbisect.backends.protocols import Int16Option
from qbisect.model.quant_model import Quantizer, QuantModel


@dataclass(frozen=True, eq=False)
class Op:
    """What computes one quantized tensor from others. With no quantizer between them, nodes count as one op."""

    output: str  # a tensor id
    nodes: tuple[onnx.NodeProto, ...]
    tensor_ids: frozenset[str]  # of its output, and of the activations and constants that it reads
    weights: frozenset[str]


def find_ops(quant: QuantModel) -> list[Op]:
    producers, weights, ops = quant.topology.producers, {weight.tensor_id for weight in quant.weights}, []
    for quantizer in (quantizer for quantizer in quant.quantizers if quant.producer(quantizer)):
        names, nodes = [producers[quantizer.tensor_id].input[0]], {}
        for name in names:
            if name not in quant.by_id and (node := producers.get(name)) and node.op_type != "Shape":
                names += () if node.output[0] in nodes else node.input
                nodes[node.output[0]] = node
        own = tuple(node for node in nodes.values() if node.op_type != "Identity")
        tensor_ids = frozenset([quantizer.tensor_id, *quant.by_id.keys() & names])
        ops.append(Op(quantizer.tensor_id, own, tensor_ids, frozenset(weights.intersection(names))))
    return ops


class Regions:
    def __init__(self, quant: QuantModel, widening: Callable[[Op], float], converting: float) -> None:
        """`widening` is what an op costs more in 16 bits, and `converting` the cost of converting one value."""
        self._conversions = {
            q.tensor_id: 0 if q.constant else converting * (quant.topology.elements(q.tensor_id) or 1)
            for q in quant.quantizers
        }
        self._widening = {op: widening(op) for op in find_ops(quant)}
        self._ops: dict[str, list[Op]] = defaultdict(list)
        for op in self._widening:
            for tensor_id in op.tensor_ids:
                self._ops[tensor_id].append(op)

    @property
    def full_cost(self) -> float:
        return sum(self._widening.values()) or 1

    def ops(self, quantizers: Iterable[Quantizer]) -> list[Op]:
        """Those that make or read these tensors."""
        return list(dict.fromkeys(op for quantizer in quantizers for op in self._ops[quantizer.tensor_id]))

    def option(self, quantizers: Sequence[Quantizer]) -> Int16Option:
        """An op is priced with a conversion on every side. A wide tensor takes off those that it makes needless."""
        shared = {
            op.output: self._widening[op] + sum(self._conversions[name] for name in sorted(op.tensor_ids))
            for op in self.ops(quantizers)
        }
        saved = sum(self._conversions[q.tensor_id] * len(self._ops[q.tensor_id]) for q in quantizers)
        return Int16Option(tuple(quantizers), max(sum(shared.values()) - saved, 1), shared=shared)

"""Models that pick: with an ArgMax, a TopK, NMS or a threshold.

A pick changes in jumps, so it says little about how much error there is, and the models are compared before it. But a
quantizer may lie behind it too. Then the outputs are compared as well, while both models take the float model's picks:

    x -+-> quantized layers -> scores (compared)
       +-> a float copy of them -> ArgMax -> quantized decoding -> output (compared)
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from qbisect.model.graphs import LEARNED_OPS, MOVING_OPS, Topology, attributes, copy_of, data_inputs, showing
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect_workers.graph.subgraphs import all_nodes, inner_tensors, reads, rename, rewrite, varying_tensors

DECIDING_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK", "Multinomial")
FILTERING_OPS = ("Compress", "NonZero")
PICKING_OPS = (*MOVING_OPS, "Compress", "GatherElements", "GatherND", "ReduceMax", "ReduceMin", "TopK")
COPY = "::float copy"


class Decisions:
    def __init__(self, quant: QuantModel) -> None:
        self._quant, self._topology, graph = quant, quant.topology, quant.graph.graph
        self._varying, self._picked = varying_tensors(graph), set[str]()
        self.nodes = [node for node in graph.node if self._decides(node)]
        deciding = {node.name for node in self.nodes}
        for node in graph.node:
            if node.name in deciding or (node.op_type not in LEARNED_OPS and not self._picked.isdisjoint(reads(node))):
                self._picked.update(node.output)

    def before(self, outputs: Iterable[str]) -> list[str]:
        """The outputs, but for one that is picked: the float tensors that it is picked from."""
        found, seen, pending = [], set(), list(outputs)
        for name in pending:
            node = self._topology.producers.get(name)
            if node is None or name in seen or name not in self._varying or node.op_type in ("Shape", "Size"):
                continue
            seen.add(name)
            if self.is_float(name) and name not in self._picked:
                found.append(name)
            else:
                pending += reads(node)
        return found

    def unseen(self, compared: Iterable[str]) -> list[Quantizer]:
        """The quantizers that no compared tensor depends on, but for those that change no value."""
        seen = Topology(showing(self._quant.graph, list(compared)).graph).producers
        used = (q for q in self._quant.quantizers if q.tensor_id in self._topology.producers)
        return [q for q in used if q.tensor_id not in seen and not self._repeats(q)]

    def behind(self, quantizers: Collection[Quantizer]) -> set[str]:
        """The tensors that these quantizers change, even if all picks stay."""
        reached, deciding = {q.tensor_id for q in quantizers}, {node.name for node in self.nodes}
        for node in self._quant.graph.graph.node:
            if node.op_type not in ("Shape", "Size") and not reached.isdisjoint((*reads(node), *inner_tensors(node))):
                reached.update(name for name in node.output if node.name not in deciding or self.is_float(name))
        return reached

    def is_float(self, name: str) -> bool:
        kind = self._topology.values.get(name, onnx.ValueInfoProto()).type.tensor_type.elem_type
        return kind in (TensorProto.FLOAT, TensorProto.UNDEFINED)

    def _decides(self, node: onnx.NodeProto) -> bool:
        decides = node.op_type in FILTERING_OPS or (node.op_type in DECIDING_OPS and self.is_float(node.input[0]))
        return decides and node.output[0] in self._varying

    def _repeats(self, quantizer: Quantizer) -> bool:
        """Whether its values were only moved since a quantizer with the same parameters."""
        pending = list(self._topology.producers[quantizer.tensor_id].input)
        for name in pending:
            node, earlier = self._topology.producers.get(name), self._quant.by_id.get(name)
            if earlier and earlier.qparams == quantizer.qparams:
                continue
            if earlier or node is None or node.op_type not in PICKING_OPS:
                return False
            pending += data_inputs(node)
        return True


@dataclass(frozen=True, eq=False)
class FloatPicks:
    """The part of the float graph that computes the picks. Those are integers, which no quantizer renames."""

    graph: onnx.GraphProto

    @staticmethod
    def of(model: onnx.ModelProto, nodes: Iterable[onnx.NodeProto]) -> "FloatPicks":
        picks = [node.input[1] if node.op_type == "Compress" else node.output[-1] for node in nodes]
        graph = showing(model, list(dict.fromkeys(picks))).graph
        own = {*Topology(graph).producers, *(tensor.name for tensor in graph.initializer)} - {""}
        rename(graph, {name: name + COPY for name in own})
        for node in all_nodes(graph):
            node.name += COPY
        return FloatPicks(graph)

    def given_to(self, model: onnx.ModelProto) -> onnx.ModelProto:
        model, picks = copy_of(model), {value.name.removesuffix(COPY) for value in self.graph.output}

        def nodes_for(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
            if node.output[-1] not in picks:
                yield node
                return
            yield helper.make_node("Identity", [node.output[-1] + COPY], node.output[-1:])
            if node.op_type == "TopK":
                inputs, axis = [node.input[0], node.output[1]], attributes(node).get("axis", -1)
                yield helper.make_node("GatherElements", inputs, node.output[:1], node.name, axis=axis)

        rewrite(model.graph, nodes_for)
        for node in reversed(self.graph.node):
            model.graph.node.insert(0, node)
        model.graph.initializer.extend(self.graph.initializer)
        return model

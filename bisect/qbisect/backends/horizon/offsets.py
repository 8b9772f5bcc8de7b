"""Which tensors can be asymmetric at little cost. Behind a SiLU or a Relu that doubles the codes in use."""

from collections.abc import Iterable, Iterator, Sequence

import onnx

from qbisect.backends.horizon.splits import dip_quantizers
from qbisect.backends.horizon.symmetric import CLAMPS, PASSING, TABLES, takes_offset
from qbisect.model.dialects.hz_calibration import CALIBRATION
from qbisect.model.graphs import Topology, attributes, data_inputs
from qbisect.model.pair import output_names
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.revision import revised
from qbisect.model.useful import possible_range
from qbisect_workers.graph.edits import QuantParams

UINT8 = QuantParams((1.0,), (0,), 8, False)

Linked = Sequence[Quantizer]


def candidates(quant: QuantModel) -> Iterator[tuple[Linked, set[str]]]:
    """The quantizers that would share one range, and those of their tensors that must then be padded."""
    topology, outputs = Topology(quant.source.graph), set(output_names(quant.graph))
    one_sided, kept, dips = set[str](), quant.applied.spans, dip_quantizers(quant)
    for node in quant.source.graph.node:
        inputs = data_inputs(node) if node.op_type in (*PASSING, CALIBRATION) else node.input
        keeps = node.op_type in (*PASSING, CALIBRATION, "Add") and one_sided.issuperset(inputs)
        keeps = keeps or (node.op_type == "Conv" and node.input[0] in dips)  # it is small beside its Relu
        if keeps or (node.op_type in TABLES and node.op_type != "Tanh"):
            one_sided.update(node.output)
    for linked in quant.linked_quantizers:
        ids = [quantizer.tensor_id for quantizer in linked]
        if any(
            q.constant or q.qparams.bits != 8 or q.tensor_id in kept or q.tensor_id not in topology.producers
            for q in linked
        ):
            continue
        readers = [node for name in ids for node, _ in topology.users(name, (*PASSING, CALIBRATION))]
        readers = [node for node in readers if node.op_type != "Concat"]
        sources = [topology.origin(name, (*PASSING - {"Concat"}, CALIBRATION)) for name in ids]
        gains = one_sided.issuperset(ids) or all(node.op_type in TABLES for node in readers)
        ends = {quant.topology.origin(name, PASSING) for name in outputs}
        if gains and ends.isdisjoint(sources) and _all_take_offsets(quant, topology, sources, readers):
            padded = {node.input[0] for node in readers if any(attributes(node).get("pads", ()))}
            yield linked, padded


def with_offsets(quant: QuantModel, chosen: Iterable[Linked]) -> QuantModel:
    """With the widest of their old ranges, until they get new ones."""
    qparams_by_id: dict[str, QuantParams] = {}
    for linked in chosen:
        lows, highs = zip(*(_span(quant, quantizer) for quantizer in linked), strict=True)
        qparams_by_id |= dict.fromkeys((q.tensor_id for q in linked), UINT8.spanning(min(lows), max(highs)))
    return revised(quant, {}, qparams_by_id)


def _span(quant: QuantModel, quantizer: Quantizer) -> tuple[float, float]:
    (low, high), (floor, ceiling) = quantizer.qparams.bounds, possible_range(quant.topology, quantizer.tensor_id)
    return max(low, floor), min(high, ceiling)


def _all_take_offsets(
    quant: QuantModel, topology: Topology, sources: Sequence[str], readers: Sequence[onnx.NodeProto]
) -> bool:
    def adds_alike(node: onnx.NodeProto) -> bool:
        shapes = {quant.topology.shape(name) for name in node.input}
        return node.op_type == "Add" and len(shapes) == 1 and len(shapes.pop() or ()) == 4

    def is_table(node: onnx.NodeProto) -> bool:
        return node.op_type in TABLES and node.input[0] in quant.by_id

    def gives(name: str) -> bool:
        node = topology.producers.get(name)
        if node and node.op_type in CLAMPS and not is_table(node):
            return len(topology.readers[name]) == 1 and gives(node.input[0])
        return bool(node and (node.op_type in ("Concat", "Conv") or is_table(node) or adds_alike(node)))

    made = [topology.producers.get(name) for name in sources]
    fused = {node.op_type in CLAMPS and not is_table(node) for node in made if node and node.op_type != "Concat"}
    takes = (takes_offset(node) or is_table(node) or adds_alike(node) for node in readers)
    return len(fused) == 1 and all(map(gives, sources)) and all(takes)

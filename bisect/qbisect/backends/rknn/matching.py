"""The toolkit rewrites a graph before it quantizes it. This finds its tensors and layers in the user's graph."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import SequenceMatcher

import onnx
from pydantic import BaseModel

from qbisect.backends.rknn.builds import Node, Report
from qbisect.model.dialects.alignment import CLAMPS
from qbisect.model.recipe import Span

KEY = "qbisect.rknn"
SAME = 1e-3  # of a range: two runtimes agree on a tensor's extremes at least this well
CONVERSION = "exDataConvert"


class Matching(BaseModel, frozen=True):
    """The first build, as the later ones need it. It is kept in the QDQ model that stands for that build."""

    samples: tuple[str, ...]  # of its calibration
    owners: dict[str, str]  # for a tensor of the toolkit's, the user's tensor whose range it has
    others: dict[str, Span]  # the ranges of those that the user's graph lacks
    ops: dict[str, str]  # for a tensor of the toolkit's, the user's tensor that its layer computes, or helps to
    costs: dict[str, float]  # by the user's tensor: the cycles that its layers take more when they are wide
    refused: frozenset[str]  # those whose layers would go to the CPU
    cycles_a_kib: float

    @staticmethod
    def of(model: onnx.ModelProto) -> "Matching":
        return Matching.model_validate_json(next(each.value for each in model.metadata_props if each.key == KEY))

    def keep_in(self, model: onnx.ModelProto) -> None:
        model.metadata_props.add(key=KEY, value=self.model_dump_json())


def find_owners(first: Report, extremes: Mapping[str, Span]) -> dict[str, str]:
    """By their lowest and highest values, as names change. Among several, the most alike name wins."""
    ranges, owners = first.ranges, {}
    for name in ranges:
        low, high = min(first.found[name]["ori_min"]), max(first.found[name]["ori_max"])
        near = SAME * (high - low)
        alike = [own for own, span in extremes.items() if abs(span[0] - low) + abs(span[1] - high) <= near]
        if alike and math.isfinite(near):
            owners[name] = max(alike, key=lambda own: SequenceMatcher(None, own, name).ratio())
    for node in reversed(first.nodes):  # a layer and its Relu have one range
        if node.op in CLAMPS and node.outputs[0] in owners and ranges.get(node.inputs[0]) == ranges[node.outputs[0]]:
            owners[node.inputs[0]] = owners[node.outputs[0]]
    return owners


def find_ops(nodes: Sequence[Node], owners: Mapping[str, str]) -> dict[str, str]:
    """A layer whose output the user's graph lacks belongs to the next one."""
    ops, read_by = {}, dict[str, str]()
    for node in reversed([node for node in nodes if node.op != CONVERSION]):
        for name in node.outputs:
            if op := owners.get(name) or read_by.get(name):
                ops[name] = op
                read_by |= {source: op for source in node.inputs if source not in read_by}
    return ops


def ops_of_layers(report: Report, ops: Mapping[str, str]) -> list[str | None]:
    by_node = {node.name: ops.get(node.outputs[0]) for node in report.nodes}
    names = (max(filter(layer.name.startswith, by_node), key=len, default="") for layer in report.layers)
    return [by_node.get(name) for name in names]


def on_cpu(report: Report, ops: Mapping[str, str]) -> set[str]:
    return {op for layer, op in zip(report.layers, ops_of_layers(report, ops), strict=True) if op and layer.on_cpu}


def cycles_by_op(report: Report, ops: Mapping[str, str]) -> dict[str, float]:
    cycles: dict[str, float] = defaultdict(float)
    for layer, op in zip(report.layers, ops_of_layers(report, ops), strict=True):
        if op and "__cvt_" not in layer.name:
            cycles[op] += layer.cycles + layer.uncounted
    return cycles

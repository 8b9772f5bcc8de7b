"""The useful range of each tensor: beyond it, all values have the same effect on the model's outputs.

Below 0 before a Relu, below -3 before a HardSwish and beyond 9 before a Sigmoid, a quantizer needs no range.
"""

import math

import onnx

from qbisect.model.graphs import MOVING_OPS, Topology, attributes, data_inputs
from qbisect.model.recipe import Span
from qbisect_workers.graph.subgraphs import reads

ALL: Span = (-math.inf, math.inf)
FLAT_BEYOND = {"Sigmoid": 9.0, "Tanh": 5.0}  # to about one part in ten thousand
BOUNDED = dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), (0.0, 1.0)) | {"Tanh": (-1.0, 1.0)}
MIXING_OPS = ("Resize",)  # of the moving ops: it may interpolate


def useful_ranges(graph: onnx.GraphProto) -> dict[str, Span]:
    topology, found = Topology(graph), dict.fromkeys((value.name for value in graph.output), ALL)
    for node in reversed(graph.node):
        after = [found.get(name, ALL) for name in node.output]
        for name in reads(node):
            low, high = _needed(topology, node, name, (min(low for low, _ in after), max(high for _, high in after)))
            was_low, was_high = found.get(name, (low, high))
            found[name] = min(low, was_low), max(high, was_high)
    return found


def possible_range(topology: Topology, name: str) -> Span:
    """The values that the op before a tensor can give."""
    node = topology.producers.get(topology.origin(name))
    if node and node.op_type in ("Relu", "Clip"):
        return _unsaturated(topology, node) or ALL
    return BOUNDED.get(node.op_type, ALL) if node else ALL


def _needed(topology: Topology, node: onnx.NodeProto, name: str, after: Span) -> Span:
    if node.op_type in MOVING_OPS and node.op_type not in MIXING_OPS and name in data_inputs(node):
        return after
    if (line := _line(topology, node)) and line[0] == name:
        low, high = sorted((end - line[2]) / line[1] for end in after)
        return low, high
    if name == node.input[0] and (span := _unsaturated(topology, node)):
        clamps = node.op_type in ("Relu", "Clip") and max(span[0], after[0]) < min(span[1], after[1])
        return (max(span[0], after[0]), min(span[1], after[1])) if clamps else span
    if node.op_type == "Mul":
        return _shut_below(topology, node.input[node.input[0] == name], topology.origin(name)), math.inf
    return ALL


def _number(topology: Topology, name: str) -> float | None:
    origin = topology.origin(name)
    return topology.array(origin).item() if origin in topology.constants and topology.elements(origin) == 1 else None


def _line(topology: Topology, node: onnx.NodeProto) -> tuple[str, float, float] | None:
    """The input, gain and offset of a node that adds one number, or multiplies by one."""
    for index in (1, 0) if node.op_type in ("Add", "Mul") else (1,) if node.op_type in ("Sub", "Div") else ():
        if (number := _number(topology, node.input[index])) and math.isfinite(number):
            lines = {"Add": (1, number), "Sub": (1, -number), "Mul": (number, 0), "Div": (1 / number, 0)}
            return node.input[1 - index], *lines[node.op_type]
    return None


def _unsaturated(topology: Topology, node: onnx.NodeProto) -> Span | None:
    """The inputs between which a function still changes."""
    given = attributes(node)
    match node.op_type:
        case "Relu":
            return 0.0, math.inf
        case "HardSwish":
            return -3.0, math.inf
        case "HardSigmoid" if (alpha := given.get("alpha", 0.2)) > 0:
            return -given.get("beta", 0.5) / alpha, (1 - given.get("beta", 0.5)) / alpha
        case "Clip":
            given |= {end: _number(topology, name) for end, name in zip(("min", "max"), node.input[1:], strict=False)}
            low, high = given.get("min"), given.get("max")
            return -math.inf if low is None else low, math.inf if high is None else high
    return (-FLAT_BEYOND[node.op_type], FLAT_BEYOND[node.op_type]) if node.op_type in FLAT_BEYOND else None


def _shut_below(topology: Topology, executor: str, x: str) -> float:
    """In `x * executor(x)`, the x below which the gate is 0."""
    node = topology.producers.get(topology.origin(executor))
    while node and (line := _line(topology, node)) and not line[2]:
        node = topology.producers.get(topology.origin(line[0]))
    span = _unsaturated(topology, node) if node else None
    if not (node and span and (node.op_type in ("HardSigmoid", "Sigmoid") or span[0] == 0)):
        return -math.inf
    name, edge = topology.origin(node.input[0]), span[0]
    while name != x and name in topology.producers and (line := _line(topology, topology.producers[name])):
        name, edge = topology.origin(line[0]), (edge - line[2]) / line[1] if line[1] > 0 else -math.inf
    return edge if name == x else -math.inf

"""A QDQ model in the form that the HTP runs: each op has unsigned integers of one width on all its sides.

    DQ8 -> Conv -> Q16       becomes       DQ8 -> Q16 -> DQ16 -> Conv -> Q16
    DQ16 -> Conv -> Q8       becomes       DQ16 -> Conv -> Q16 -> DQ16 -> Q8

No tensor loses bits by that. Older chips have no float ops, so what the model left in float gets 16 bits.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx

from qbisect.backends.qnn.stripping import stripped
from qbisect.backends.writer import Writer, by_output, with_bias
from qbisect.model.dialects.alignment import CLAMPS
from qbisect.model.graphs import LEARNED_OPS, MOVING_OPS, Topology
from qbisect.model.recipe import WIDE, Span
from qbisect_workers.graph.edits import QuantParams

Measure = Callable[[Collection[str]], Mapping[str, Span]]  # the ranges of those tensors that hold floats

NARROW = 8
# From a layer's sums to its output's codes. Under about 2 ** -31, as in a dead channel, the HTP gives wild values.
LEAST_MULTIPLIER = 2**-22
NORMS = ("InstanceNormalization", "LayerNormalization")
SETTINGS_FOLLOW = ("Clip", "Dropout", "Pad", "Range", "Resize", "Upsample")  # only their first input is data


def for_htp(mixed: onnx.ModelProto, measure: Measure) -> onnx.ModelProto:
    return _Rewriter(mixed, measure).model


def _unsigned(bits: int, low: float = 0.0, high: float = 0.0) -> QuantParams:
    return QuantParams((1.0,), (0,), bits, signed=False).spanning(low, high)


def _per_tensor(qparams: QuantParams) -> QuantParams:
    """Unsigned, and with the same values if it has one scale."""
    whole = qparams.filled()
    if len(whole.scales) > 1:
        return _unsigned(whole.bits, *qparams.bounds)
    return replace(whole, signed=False, zero_points=(whole.zero_points[0] - whole.codes[0],))


def _at(bits: int, qparams: QuantParams) -> QuantParams:
    return qparams if qparams.bits == bits else qparams.promoted()


class _Rewriter:
    def __init__(self, mixed: onnx.ModelProto, measure: Measure) -> None:
        parts = stripped(mixed)
        graph = parts.model.graph
        self._topology, self._writer = Topology(graph), Writer(parts.model)
        self._constants = {name: each for name, each in parts.qparams.items() if name in self._topology.constants}
        self._grids = {name: _per_tensor(each) for name, each in parts.qparams.items() if name not in self._constants}
        self._fill(graph, measure)
        self._codes: dict[str, dict[int, str]] = {}  # of each activation by width, first as its producer made them
        self._read: dict[str, str] = {}
        self._outputs = {value.name for value in graph.output}
        for name in (value.name for value in graph.input if value.name in self._grids):
            widths = (self._width(node) for node in self._topology.readers[name])
            self._quantize(name, name, max(widths, default=NARROW))
        for node in graph.node:
            if node.op_type == "Identity":
                self._output(node, parts.integer_outputs.get(node.output[0]))
            else:
                self._op(node)
        self.model = self._writer.finished()

    def _fill(self, graph: onnx.GraphProto, measure: Measure) -> None:
        """Parameters for the tensors that have none: those of a neighbour with the same values, or measured ones."""
        grids, nodes = self._grids, [node for node in graph.node if node.op_type != "Identity"]
        for node in reversed(nodes):
            if node.op_type in CLAMPS and node.output[0] in grids and len(self._topology.readers[node.input[0]]) == 1:
                grids.setdefault(node.input[0], grids[node.output[0]])
        names = [*(value.name for value in graph.input), *(name for node in nodes for name in node.output)]
        spans = measure([name for name in names if name not in grids])
        for name in (name for name in names if name in spans):
            node = self._topology.producers.get(name)
            moves = node and node.op_type in MOVING_OPS - {"Concat", "Pad"} and node.input[0] in grids
            grids[name] = grids[node.input[0]] if node and moves else _unsigned(WIDE, *spans[name])

    def _width(self, node: onnx.NodeProto) -> int:
        grids = (self._grids.get(name) for name in (*node.input, *node.output))
        others = () if node.op_type in LEARNED_OPS + NORMS else (self._constants.get(name) for name in node.input)
        return max((min(each.filled().bits, WIDE) for each in (*grids, *others) if each), default=0)

    def _op(self, node: onnx.NodeProto) -> None:
        bits, outputs = self._width(node), list(node.output)
        constants = self._constant_qparams(node, bits) if bits else {}
        for at, name in enumerate(node.input):
            if at in constants:
                node.input[at] = self._writer.constant(
                    f"{outputs[0]}_in{at}", self._topology.array(name), constants[at]
                )
            elif name in self._codes:
                node.input[at] = self._dequantized(name, bits)
        node.output[:] = (f"{name}_real" if name in self._grids and name in self._outputs else name for name in outputs)
        self._writer.nodes.append(node)
        for name, source in zip(outputs, node.output, strict=True):
            if name in self._grids:
                self._quantize(name, source, bits)
            if name != source:
                self._writer.dequantize(self._codes[name][bits], name, _at(bits, self._grids[name]))

    def _output(self, copy: onnx.NodeProto, integer: QuantParams | None) -> None:
        (name,), (output,) = copy.input, copy.output
        if name not in self._codes:
            self._writer.nodes.append(copy)
            return
        bits, codes = next(iter(self._codes[name].items()))
        if integer:
            self._writer.quantize(self._dequantized(name, bits), output, integer)
        else:
            self._writer.dequantize(codes, output, _at(bits, self._grids[name]))

    def _quantize(self, name: str, source: str, bits: int) -> None:
        codes = self._writer.quantize(source, f"{name}_u{bits}", _at(bits, self._grids[name]))
        self._codes.setdefault(name, {})[bits] = codes

    def _dequantized(self, name: str, bits: int) -> str:
        if bits not in (made := self._codes[name]):
            self._quantize(name, self._dequantized(name, next(iter(made))), bits)
        if (codes := made[bits]) not in self._read:
            self._read[codes] = self._writer.dequantize(codes, f"{codes}_real", _at(bits, self._grids[name]))
        return self._read[codes]

    def _constant_qparams(self, node: onnx.NodeProto, bits: int) -> dict[int, QuantParams]:
        """By the index of the input. Weights keep their bits, and other constants get the op's."""
        topology, inputs = self._topology, node.input[:1] if node.op_type in SETTINGS_FOLLOW else node.input
        arrays = {at: topology.array(name) for at, name in enumerate(inputs) if name in topology.constants}
        arrays = {at: values for at, values in arrays.items() if values.dtype == np.float32 and values.size}
        found = {}
        for at, values in arrays.items():
            own = self._constants.get(inputs[at])
            if at == 1 and node.op_type in LEARNED_OPS:
                found[at] = own if own and (len(own.scales) == 1 or own.symmetric) else _by_channel(node, values)
                if self._grids.keys() >= {inputs[0], node.output[0]}:
                    read, written = (_at(bits, self._grids[name]).step for name in (inputs[0], node.output[0]))
                    scales = np.maximum(found[at].scales, LEAST_MULTIPLIER * written / read).astype(np.float32)
                    found[at] = replace(found[at], scales=tuple(scales.tolist()))
            elif at == 1 and node.op_type in NORMS:
                found[at] = _unsigned(NARROW, values.min(), values.max())
            elif at == 2 and node.op_type in LEARNED_OPS + NORMS and 1 in found and inputs[0] in self._grids:
                found[1], found[2] = with_bias(_at(bits, self._grids[inputs[0]]).step, found[1], values)
            elif own and len(own.scales) == 1 and own.bits <= bits:
                found[at] = _at(bits, _per_tensor(own))
            else:
                found[at] = _unsigned(bits, values.min(), values.max())
        return found


def _by_channel(node: onnx.NodeProto, weights: np.ndarray) -> QuantParams:
    """Symmetric int8, for weights that were left in float or are in a form that the HTP refuses."""
    axis, rows = by_output(node, weights)
    largest = np.abs(rows).max(axis=1)
    return QuantParams(tuple(np.where(largest > 0, largest / 127, 1).tolist()), (0,) * len(largest), NARROW, True, axis)

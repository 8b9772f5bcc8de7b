"""Asymmetric quantizers on a BPU that has only symmetric ones.

A uint8 tensor with a zero point is stored as int8 with a constant offset. The node before it adds the offset, and the
nodes behind it take it back. A Conv does either in its bias, and an activation function in its table:

    Conv -> uint8 -> SiLU -> uint8 -> Conv    becomes    Conv + a -> int8 -> table -> int8 -> Pad(b) -> Conv - b

Any other node gets an Add of a constant beside it. That is slower, so offsets.py avoids it.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import helper

from qbisect.model.dialects.hz_calibration import CALIBRATION
from qbisect.model.dialects.hz_ops import DIP, DOMAIN, in_standard_ops
from qbisect.model.dialects.hz_writing import calibration_node, dequantize_node, qparams_of, quantize_node, weights_node
from qbisect.model.graphs import MOVING_OPS, Topology, add_constant, attributes, data_inputs, replace_nodes
from qbisect.model.useful import possible_range
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.runtimes.sessions import OrtSession

INT16 = QuantParams((1.0,), (0,), 16, True)
CLAMPS = ("Clip", "Relu")
TABLES = (*CLAMPS, "Elu", "HardSigmoid", "HzGelu", "HzHardSwish", "HzMish", "HzSwish", "LeakyRelu", "Sigmoid", "Tanh")
PASSING = MOVING_OPS - {"Pad"}
UNSHIFTED = "/unshifted"


def make_symmetric(model: onnx.ModelProto) -> None:
    """The model must still have its shapes."""
    replace_nodes(model.graph, _Lowering(model).nodes)


def takes_offset(node: onnx.NodeProto) -> bool:
    """Whether it is a 2-D Conv whose padding is spelled out."""
    given = attributes(node)
    is_2d = len(given.get("kernel_shape", "HW")) == 2
    return node.op_type == "Conv" and is_2d and given.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")


def _offset(qparams: QuantParams) -> float:
    return 0.0 if qparams.signed or qparams.bits > 8 else (qparams.zero_points[0] - 128) * qparams.step


def _stored(qparams: QuantParams) -> QuantParams:
    if qparams.signed:
        return qparams
    return INT16.holding(*qparams.bounds) if qparams.bits > 8 else QuantParams(qparams.scales, (0,), 8, True)


def _has_other_slope(node: onnx.NodeProto) -> bool:
    """hb_mapper compiles every HardSigmoid with an alpha of 1/6 and a beta of 1/2."""
    return node.op_type == "HardSigmoid" and not np.allclose(_slope_and_middle(node), (1 / 6, 1 / 2))


def _slope_and_middle(node: onnx.NodeProto) -> tuple[float, float]:
    return attributes(node).get("alpha", 0.2), attributes(node).get("beta", 0.5)


def _skips_padding(node: onnx.NodeProto) -> bool:
    """hb_mapper compiles every AveragePool as if its padding counted."""
    given = attributes(node)
    return node.op_type == "AveragePool" and any(given.get("pads", ())) and not given.get("count_include_pad")


class _Lowering:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._topology = model, Topology(model.graph)
        found = ((node.output[0], qparams_of(node)) for node in model.graph.node)
        self._qparams = {name: qparams for name, qparams in found if qparams}
        self._offsets: dict[str, float] = defaultdict(float)  # what is stored, less the true value
        self._made: dict[str, onnx.NodeProto] = {}  # by output, in order
        for node in model.graph.node:
            self._lower(node)
        self.nodes = list(self._made.values())

    def _lower(self, node: onnx.NodeProto) -> None:
        offsets = [self._offsets[name] for name in node.input]
        if node.output[0] in self._qparams and node.input[0] not in self._topology.constants:
            self._quantizer(node, self._qparams[node.output[0]])
            return
        if node.op_type in (*TABLES, DIP) and self._table(node):
            return
        if node.op_type in PASSING and len({self._offsets[name] for name in data_inputs(node)}) == 1:
            self._offsets.update(dict.fromkeys(node.output, offsets[0]))
        elif takes_offset(node) and offsets[0] and not any(offsets[1:]):
            self._take_back(node, offsets[0])
        elif not (node.op_type == "Add" and self._sum(node)):
            node.input[:] = [self._without_offset(name) for name in node.input]
        if _has_other_slope(node):
            self._to_usual_slope(node)
        if _skips_padding(node):
            self._counting_padding(node)
        else:
            self._add(node)

    def _quantizer(self, node: onnx.NodeProto, qparams: QuantParams) -> None:
        source, output = node.input[0], node.output[0]
        self._offsets[output] = _offset(qparams)
        if missing := self._offsets[output] - self._offsets[source]:
            unclamped = self._before_clamp(source, qparams)
            if self._shift(unclamped, missing):
                source = unclamped
            else:
                if source not in self._qparams:
                    exact = INT16.holding(*np.add(qparams.bounds, self._offsets[source]))
                    source = self._add(calibration_node(source, f"{output}/exact", exact))
                source = self._plus(source, missing, f"{output}/shifted")
        self._add(calibration_node(source, output, _stored(qparams)))

    def _before_clamp(self, name: str, qparams: QuantParams) -> str:
        """A Relu is needless where the quantizer's range ends at 0."""
        node, (floor, ceiling) = self._made.get(name), possible_range(self._topology, name)
        implied = floor - qparams.step / 2 <= qparams.bounds[0] and qparams.bounds[1] <= ceiling + qparams.step / 2
        return node.input[0] if node and node.op_type in CLAMPS and implied and self._is_private(name) else name

    def _shift(self, name: str, by: float) -> bool:
        """Add a constant to a tensor in the bias of a Conv before it, if there is one that changes nothing else."""
        node = self._made.get(name)
        if node is None or not self._is_private(name):
            return False
        if node.op_type == "Conv":
            self._add_to_bias(node, by)
            return True
        if node.op_type == "Add":
            return any(self._shift(each, by) for each in node.input)
        if (qparams := qparams_of(node)) and qparams.bits > 8 and self._shift(node.input[0], by):
            self._add(calibration_node(node.input[0], name, INT16.holding(0, qparams.bounds[1] + abs(by))))
            return True
        return False

    def _table(self, node: onnx.NodeProto) -> bool:
        source, output = node.input[0], node.output[0]
        before, (after, *others) = self._before(source), self._behind(output) or [None]
        if others or not (before and after and before.bits == after.bits == 8):
            return False
        if not (_offset(before) or _offset(after) or node.op_type == DIP or _has_other_slope(node)):
            return False  # hb_mapper has a table of its own
        values = np.arange(-128, 128) * before.step - _offset(before)
        table = _stored(after).encode(self._computed(node, values) + _offset(after))
        graph, codes, results = self._model.graph, f"{output}/inputs", f"{output}/results"
        self._add(quantize_node(graph, source, codes, _stored(before)))
        inputs, given = [codes, add_constant(graph, f"{output}/table", table)], {"data_format": "NCHW"}
        self._add(helper.make_node("HzLut", inputs, [results], node.name, domain=DOMAIN, lut_type="linear", **given))
        self._offsets[self._add(dequantize_node(graph, results, output, _stored(after)))] = _offset(after)
        return True

    def _to_usual_slope(self, node: onnx.NodeProto) -> None:
        (slope, middle), name, before = _slope_and_middle(node), node.output[0], self._before(node.input[0])
        if before:
            reach, shift = 6 * abs(slope) * np.abs(before.bounds).max(), 6 * (middle - 1 / 2)
            node.input[0] = self._exact(self._times(node.input[0], [6 * slope], f"{name}/scaled"), reach)
            if shift:
                node.input[0] = self._exact(self._plus(node.input[0], shift, f"{name}/moved"), reach + abs(shift))
            del node.attribute[:]
            node.attribute.append(helper.make_attribute("alpha", 1 / 6))

    def _counting_padding(self, pool: onnx.NodeProto) -> None:
        """As a Conv, which takes int16 too. A Mul makes up for the zeros along the border."""
        output, before, given = pool.output[0], self._before(pool.input[0]), attributes(pool)
        shape = self._topology.shape(self._topology.origin(pool.input[0].removesuffix(UNSHIFTED), (CALIBRATION,)))
        sizes = [size or 1 for size in shape or ()]
        if not (before and sizes) or given.get("ceil_mode"):
            self._add(pool)
            return
        window = {key: given[key] for key in ("kernel_shape", "pads", "strides") if key in given}
        counting = helper.make_node(pool.op_type, pool.input, pool.output, count_include_pad=1, **window)
        gains, name = 1 / self._computed(counting, np.ones((1, *sizes[1:]))), f"{output}/padded"
        mean = np.full((sizes[1], 1, *given["kernel_shape"]), 1 / np.prod(given["kernel_shape"]), np.float32)
        weights = self._add(weights_node(self._constant(f"{name}/weights", mean), mean, sizes[1]))
        self._add(helper.make_node("Conv", [pool.input[0], weights], [name], pool.name, group=sizes[1], **window))
        factors = self._exact(name, np.abs(before.bounds).max()), self._constant(f"{output}/gains", gains)
        self._add(helper.make_node("Mul", [factors[0], self._exact(factors[1], gains.max())], [output], output))

    def _computed(self, node: onnx.NodeProto, values: np.ndarray) -> np.ndarray:
        ends = [
            [helper.make_tensor_value_info(name[0], onnx.TensorProto.FLOAT, None)] for name in (node.input, node.output)
        ]
        constants = [self._topology.constants[name] for name in node.input[1:] if name]
        graph = helper.make_graph([node], node.op_type, ends[0], ends[1], constants)
        model = helper.make_model(graph, ir_version=self._model.ir_version, opset_imports=self._model.opset_import)
        return OrtSession(in_standard_ops(model)).run({node.input[0]: values.astype(np.float32)})[node.output[0]]

    def _take_back(self, conv: onnx.NodeProto, offset: float) -> None:
        source, qparams = conv.input[0], self._qparams[conv.input[1]]
        weights = qparams.decode(qparams.encode(self._topology.array(self._made[conv.input[1]].input[0])))
        self._add_to_bias(conv, -offset * weights.sum(axis=(1, 2, 3), dtype=float))
        top, left, bottom, right = attributes(conv).get("pads", [0] * 4)
        if top or left or bottom or right:  # a Conv pads with the code 0, which no longer stands for the value 0
            name, pads = f"{source}/pad_{top}_{left}_{bottom}_{right}", [0, 0, top, left, 0, 0, bottom, right]
            if name not in self._made:
                inputs = [source, self._constant(f"{name}/value", [offset])]
                self._add(
                    helper.make_node(
                        "HzPad", inputs, [name], name, domain=DOMAIN, pads=pads, mode="constant", data_format="NCHW"
                    )
                )
                self._add(calibration_node(name, f"{name}_calibrated", _stored(self._qparams[source])))
            conv.input[0] = f"{name}_calibrated"
            next(each for each in conv.attribute if each.name == "pads").ints[:] = [0] * 4

    def _sum(self, node: onnx.NodeProto) -> bool:
        """An Add has no bias. A Conv that changes nothing has one, and the BPU runs both as fast as the Add."""
        offset, after = sum(self._offsets[name] for name in node.input), self._behind(node.output[0], CLAMPS)
        if not (offset or any(map(_offset, filter(None, after)))) or any(self._shift(n, -offset) for n in node.input):
            return True
        shape, other = (self._topology.shape(self._topology.origin(name, (CALIBRATION,))) for name in node.input)
        narrow = all(name in self._qparams and self._qparams[name].bits == 8 for name in node.input)
        if not (narrow and shape == other and shape and len(shape) == 4 and shape[1]):
            return False
        name, ones = f"{node.output[0]}/identity", np.ones((shape[1], 1, 1, 1), np.float32)
        weights = self._add(weights_node(self._constant(f"{name}/weights", ones), ones, shape[1]))
        inputs = [node.input[1], weights, self._constant(f"{name}/bias", [-offset] * shape[1])]
        node.input[1] = self._add(helper.make_node("Conv", inputs, [name], name, group=shape[1], kernel_shape=[1, 1]))
        return True

    def _without_offset(self, name: str) -> str:
        if not self._offsets[name]:
            return name
        if (plain := name + UNSHIFTED) not in self._made:
            exact = INT16.holding(*self._qparams[self._topology.origin(name, PASSING)].bounds)
            self._add(calibration_node(self._plus(name, -self._offsets[name], f"{plain}/sum"), plain, exact))
        return plain

    def _plus(self, source: str, value: float, output: str) -> str:
        constant = self._constant(f"{output}/value", [value])
        return self._add(helper.make_node("Add", [source, constant], [output], output))

    def _times(self, source: str, values: np.ndarray | list[float], output: str) -> str:
        return self._add(helper.make_node("Mul", [source, self._constant(f"{output}/value", values)], [output], output))

    def _exact(self, source: str, reach: float) -> str:
        return self._add(calibration_node(source, f"{source}/exact", INT16.holding(0, float(reach))))

    def _add_to_bias(self, conv: onnx.NodeProto, values: float | np.ndarray) -> None:
        """As a new constant: the old one may be shared."""
        name = f"{conv.output[0]}/bias_{len(self._topology.constants)}"
        channels = self._topology.constants[self._made[conv.input[1]].input[0]].dims[0]
        bias = self._topology.array(conv.input[2]) if any(conv.input[2:]) else np.zeros(channels)
        conv.input[2:] = [self._constant(name, bias + values)]

    def _constant(self, name: str, values: np.ndarray | list[float]) -> str:
        add_constant(self._model.graph, name, np.asarray(values, np.float32))
        self._topology.constants[name] = self._model.graph.initializer[-1]
        return name

    def _before(self, name: str) -> QuantParams | None:
        return self._qparams.get(self._topology.origin(name.removesuffix(UNSHIFTED), PASSING - {"Concat"}))

    def _behind(self, name: str, through: tuple[str, ...] = ()) -> list[QuantParams | None]:
        return [self._qparams.get(node.output[0]) for node, _ in self._topology.users(name, through)]

    def _is_private(self, name: str) -> bool:
        return len(self._topology.readers[name]) <= 1 and all(name != each.name for each in self._model.graph.output)

    def _add(self, node: onnx.NodeProto) -> str:
        self._made[node.output[0]] = node
        return node.output[0]

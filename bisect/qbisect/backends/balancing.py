"""Two cheap ways to lower a first model's error, from the statistics of each channel at the layers' inputs.

A gain for each channel lets narrow channels use more of the quantizer's range (SmoothQuant, Xiao et al. 2023):

    x -> Conv with W       becomes       x -> Mul by g -> Conv with W / g

A Conv before x takes the place of the Mul where it can. And a bias makes up for the mean error of the rounded weights
(Nagel et al. 2019).
"""

from collections import defaultdict
from collections.abc import MutableMapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect.backends.placement import is_integer_output
from qbisect.model.graphs import Topology, add_constant, attributes, replace_nodes

# The factor by which a Mul must cut the noise: it costs a pass over the tensor, and may part two integer kernels.
WORTH_A_PASS, WORTH_A_KERNEL = 1.25, 16
MOST_GAIN = 256  # a channel that the samples never woke may still wake
LEAST_WEIGHT = 1 / 16  # of its row's largest, for the same reason

Statistics = MutableMapping[str, np.ndarray]  # by tensor, (samples, 3, channels): the lowest, the highest, the mean


class Balancer:
    """Changes the float model that it is given."""

    def __init__(self, model: onnx.ModelProto, quantized: Sequence[onnx.NodeProto]) -> None:
        self._graph, self._topology = model.graph, Topology(model.graph)
        self._quantized = {node.name for node in quantized}
        readers = defaultdict(list)
        for node in quantized:
            if node.op_type != "Add":
                readers[node.input[0]].append(node.name)
        self._readers = {name: names for name, names in readers.items() if self._axis(names)}
        self.axes = {name: self._axis(names) for name, names in self._readers.items()}

    def smooth(self, statistics: Statistics) -> None:
        """The statistics get those of the new tensors."""
        before = {}
        for name in [name for name in self._readers if name in statistics and np.isfinite(statistics[name]).all()]:
            layers = self._nodes(self._readers[name])
            weights = [self._by_input(node) for node in layers]
            gains, saved = _gains(statistics[name], weights)
            is_fused = is_integer_output(self._topology, name, self._quantized)
            if source := self._only_source(name):
                for stored in filter(None, source.input[1:]):
                    self._store(stored, self._topology.array(stored).reshape(len(gains), -1) * gains[:, None])
                scaled = name
            elif saved >= (WORTH_A_KERNEL if is_fused else WORTH_A_PASS):
                scaled, rank = f"{name}_smoothed", len(self._topology.constants[layers[0].input[1]].dims)
                factor = add_constant(self._graph, f"{scaled}_gain", gains.reshape(-1, *[1] * (rank - 2)))
                before[layers[0].name] = helper.make_node("Mul", [name, factor], [scaled], f"{layers[0].name}/input")
            else:
                continue
            statistics[scaled], self._readers[scaled] = statistics[name] * gains, self._readers.pop(name)
            for node, values in zip(layers, weights, strict=True):
                values = (values / gains.reshape(len(values), 1, -1, 1)).reshape(-1, *values.shape[2:])
                self._store(node.input[1], values if _outputs_first(node) else values[..., 0].T)
                node.input[0] = scaled
        replace_nodes(self._graph, (new for node in self._graph.node for new in (before.get(node.name), node) if new))

    def correct_biases(self, statistics: Statistics) -> None:
        """For weights in symmetric int8 with a scale for each output."""
        for name in self._readers.keys() & statistics.keys():
            for node in self._nodes(self._readers[name]):
                weights, means = self._by_input(node), statistics[name][:, 2].mean(axis=0)
                bias, given = "".join(node.input[2:]), attributes(node)
                fits = self._is_own(bias) and self._topology.elements(bias) == len(weights) * weights.shape[1]
                if fits and given.get("alpha", 1) == given.get("beta", 1) and np.isfinite(means).all():
                    steps = _row_peaks(weights) / 127
                    errors = (np.round(weights / steps) * steps - weights) * means.reshape(len(weights), 1, -1, 1)
                    self._store(bias, self._topology.array(bias).ravel() - errors.sum(axis=(2, 3)).ravel())

    def _only_source(self, name: str) -> onnx.NodeProto | None:
        """A Conv that can apply the gains itself, as nothing but the layers reads its result."""
        start = self._topology.origin(name, ("Relu",))
        node, readers = self._topology.producers.get(start), self._topology.readers
        is_shown = any(value.name in (name, start) for value in self._graph.output)
        is_shared = len(readers[name]) > len(self._readers[name]) or (start != name and len(readers[start]) > 1)
        if not node or node.op_type != "Conv" or self.axes[name] != 1 or is_shown or is_shared:
            return None
        return node if node.name in self._quantized and all(map(self._is_own, filter(None, node.input[1:]))) else None

    def _nodes(self, names: Sequence[str]) -> list[onnx.NodeProto]:
        return [node for node in self._graph.node if node.name in names]

    def _is_own(self, name: str) -> bool:
        return name in self._topology.constants and len(self._topology.readers[name]) == 1

    def _axis(self, names: Sequence[str]) -> int | None:
        """Of the channels of the input that these layers share. None if one of them is of an unusual form."""

        def axis(node: onnx.NodeProto) -> int | None:
            if not self._is_own(node.input[1]) or attributes(node).get("transA"):
                return None
            rank = len(self._topology.constants[node.input[1]].dims)
            return 1 if node.op_type == "Conv" else -1 if rank == 2 else None

        axes = set(map(axis, self._nodes(names)))
        return axes.pop() if len(axes) == 1 else None

    def _by_input(self, node: onnx.NodeProto) -> np.ndarray:
        """(groups, outputs, inputs, taps)"""
        weights, groups = self._topology.array(node.input[1]), attributes(node).get("group", 1)
        weights = weights if _outputs_first(node) else weights.T
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)

    def _store(self, name: str, values: np.ndarray) -> None:
        tensor = self._topology.constants[name]
        tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float32).reshape(tensor.dims), name))


def _outputs_first(node: onnx.NodeProto) -> bool:
    return node.op_type == "Conv" or bool(attributes(node).get("transB"))


def _row_peaks(weights: np.ndarray) -> np.ndarray:
    peaks = np.abs(weights).max(axis=(2, 3), keepdims=True)
    return np.where(peaks > 0, peaks, 1)


def _gains(statistics: np.ndarray, weights: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The gain of each channel, and the factor by which those cut the input's rounding noise at the layers' outputs."""
    peaks = np.abs(statistics[:, :2]).max(axis=1).astype(float)
    reach = peaks.max(axis=0) + peaks.std(axis=0)
    reach = np.maximum(reach, reach.max() / MOST_GAIN or 1)
    if all(each.shape[2] == 1 for each in weights):  # depthwise: the scale of each output follows its only input
        gains = 1 / reach
    else:
        largest = np.max([(np.abs(each) / _row_peaks(each)).max(axis=(1, 3)).ravel() for each in weights], axis=0)
        gains = np.sqrt(np.maximum(largest, LEAST_WEIGHT) / reach)
    powers = np.sum([np.square(each, dtype=float).sum(axis=(1, 3)).ravel() for each in weights], axis=0)
    before, after = ((reach * each).max() ** 2 * (powers / each**2).sum() for each in (1, gains))
    return (gains / gains.min()).astype(np.float32), before / (after or 1)

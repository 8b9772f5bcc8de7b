"""Runs a float graph with any edits, as a chain of segments.

    cached float tensors at the cut -> edited segments -> float segments -> outputs

The prefix before the first edit is skipped, and a session is built only for a segment whose edits are new.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
import onnx

from qbisect_workers.graph.condensing import condensed
from qbisect_workers.graph.edits import Edit, Offset, Swap, apply_edits
from qbisect_workers.graph.outputs import add_outputs
from qbisect_workers.graph.repeats import Repeats
from qbisect_workers.graph.subgraphs import Extractor, declare_inputs, fed_inputs, shape_of
from qbisect_workers.graph.weights import bytes_outside
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.sessions import Arrays, OrtSession

# Open sessions may hold this many copies of the weights; of a large model, fewer.
SESSIONS_IN_MODELS, SESSIONS_IN_LARGE_MODELS, SPARE_BYTES = 8, 2, 2**27
SESSION_OVERHEAD_BYTES = 2**19
FEW_SEGMENTS = 1 / 8

Placed = Mapping[int, tuple[Edit, ...]]  # edits by the index of their segment


class Simulator:
    def __init__(self, model: onnx.ModelProto, swaps: Mapping[str, np.ndarray]) -> None:
        self._swaps, self._swaps_key, self._repeats = swaps, "", Repeats(model.graph)
        self.extractor = Extractor(model)
        self.segments = self.extractor.segments()
        self._subgraphs = [self.extractor.extract(segment.outputs, segment.alive) for segment in self.segments]
        self._sizes = [each.ByteSize() + bytes_outside(each) + SESSION_OVERHEAD_BYTES for each in self._subgraphs]
        size = self.size = sum(self._sizes)
        self._sessions = Budgeted[OrtSession](
            min(SESSIONS_IN_MODELS * size, SESSIONS_IN_LARGE_MODELS * size + SPARE_BYTES)
        )
        self._outputs = [value.name for value in model.graph.output]
        self.is_static = all(None not in (shape_of(value) or [None]) for value in fed_inputs(model.graph))
        self._homes = defaultdict(list)  # a shared constant is computed in several segments
        for index, segment in enumerate(self.segments):
            for tensor in segment.tensors:
                self._homes[tensor].append(index)

    def with_swaps(self, key: str, swaps: Mapping[str, np.ndarray]) -> "Simulator":
        """For other rounded weights of the same graph. The two share their segments, and the sessions without any."""
        other = copy.copy(self)
        other._swaps, other._swaps_key = swaps, key
        return other

    def place(self, edits: Sequence[Edit]) -> Placed:
        placed = defaultdict(list)
        for edit in self._repeats.without(edits):
            for index in self._homes[edit.tensor]:
                placed[index].append(edit)
        return {index: tuple(group) for index, group in placed.items()}

    def gains_by_floats(self, placed: Placed) -> bool:
        """Whether enough segments are left as they are for a float pass to be worth its time."""
        changed, left = set[str](), 0
        for index, segment in enumerate(self.segments):
            if index in placed or not changed.isdisjoint(segment.inputs):
                changed.update(segment.outputs)
            else:
                left += 1
        return left > FEW_SEGMENTS * len(self.segments)

    def float_pass(self, sample: Arrays) -> Arrays:
        """The float tensors at every cut, and the outputs."""
        tensors = dict(sample)
        for index in range(len(self.segments)):
            tensors |= self._run_segment(index, (), tensors)
        return tensors

    def run(self, placed: Placed, floats: Arrays, state: Arrays | None = None) -> list[np.ndarray]:
        """The outputs under some edits. `floats` is the sample's float pass, with the feeds of any Offset.

        `state` holds inputs that differ from the sample's. What `floats` lacks is computed.
        """
        tensors, changed = floats | (state or {}), set(state or ())
        for index, segment in enumerate(self.segments):
            if index in placed or not changed.isdisjoint(segment.inputs):
                tensors |= self._run_segment(index, placed.get(index, ()), tensors)
                changed.update(segment.outputs)
            elif segment.outputs[0] not in tensors:
                tensors |= self._run_segment(index, (), tensors)
        return [tensors[name] for name in self._outputs]

    def trace(self, placed: Placed, sample: Arrays, wanted: Collection[str]) -> Iterator[Arrays]:
        """The wanted tensors, a segment at a time, so that a caller never holds them all."""
        tensors = dict(sample)
        yield {name: array for name, array in sample.items() if name in wanted}
        last = max((self._homes[name][0] for name in wanted if self._homes[name]), default=-1)
        for index, segment in enumerate(self.segments[: last + 1]):
            shown = tuple(sorted(name for name in segment.tensors if name in wanted))
            tensors = {name: array for name, array in tensors.items() if name in segment.alive}
            tensors |= self._run_segment(index, placed.get(index, ()), tensors, shown)
            yield {name: tensors[name] for name in shown}

    def _run_segment(self, index: int, edits: tuple[Edit, ...], tensors: Arrays, shown: tuple[str, ...] = ()) -> Arrays:
        segment = self.segments[index]
        names = [*segment.inputs, *(edit.feed for edit in edits if isinstance(edit, Offset))]
        # Known sizes make a faster session; open ones let it serve samples that differ in size.
        shapes = {name: tensors[name].shape if self.is_static else self._declared_shape(name) for name in names}

        def build() -> OrtSession:
            model = onnx.ModelProto()
            model.CopyFrom(self._subgraphs[index])
            apply_edits(model, edits, self._swaps)
            add_outputs(model.graph, [name for name in shown if name not in segment.outputs])
            model = model if edits else condensed(model, self.extractor.values)
            declare_inputs(model, tensors, shapes)
            return OrtSession(model)

        swaps = self._swaps_key if any(isinstance(edit, Swap) for edit in edits) else None
        key = (index, edits, swaps, shown, tuple(shapes.values()))
        return self._sessions.get(key, build, lambda _: self._sizes[index]).run(tensors)

    def _declared_shape(self, name: str) -> tuple[int | None, ...] | None:
        return shape_of(self.extractor.values.get(name, onnx.ValueInfoProto()))

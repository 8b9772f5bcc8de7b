"""Where an integer model departs from the calibrated model that it was compiled from.

An anchor is a tensor that both models have. The nodes between anchors form a unit. Both versions of a unit
get the same float inputs, rounded to the anchors' grids, so what differs in their outputs arose in that unit:

    float tensors -+-> integer unit (vendor's runtime) -----+
                   +-> calibrated unit (onnxruntime) -------+-> difference, the unit's offset
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from qbisect_workers.graph.edits import Edit, QuantParams, apply_edits
from qbisect_workers.graph.subgraphs import Extractor, declare_inputs
from qbisect_workers.runtimes.sessions import Arrays, OrtSession, Session
from qbisect_workers.runtimes.simulator import Simulator

ROUNDING_STEPS = 1.5  # two honest implementations may round a value to neighbouring codes


@dataclass(frozen=True)
class Anchor:
    integer: str  # its name in the integer model
    tensor: str  # and in the float graph
    qparams: QuantParams
    channels_last: bool
    coded: bool = True  # a model's outputs are floats in the integer model too

    def to_integer(self, values: np.ndarray) -> np.ndarray:
        values = self.qparams.encode(values) if self.coded else values
        return values.transpose(0, 2, 3, 1) if self.channels_last else values

    def from_integer(self, values: np.ndarray) -> np.ndarray:
        values = values.transpose(0, 3, 1, 2) if self.channels_last else values
        return self.qparams.decode(values) if self.coded else values

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return self.qparams.decode(self.qparams.encode(values)) if self.coded else values


class Units:
    """The units of one build, each extracted when it is first needed."""

    def __init__(
        self,
        integer: onnx.ModelProto,
        anchors: Sequence[Anchor],
        simulator: Simulator,
        edits: Sequence[Edit],
        swaps: Mapping[str, np.ndarray],
        open_session: Callable[[onnx.ModelProto], Session],
    ) -> None:
        self._anchors = {anchor.tensor: anchor for anchor in anchors}
        self._by_integer = {anchor.integer: anchor for anchor in anchors}
        self._integer, self._simulator, self._open = Extractor(integer), simulator, open_session
        self._integer.values |= {value.name: value for value in integer.graph.output}
        self._edits, self._swaps = edits, swaps
        self._sessions: dict[str, tuple[Session, Session]] = {}

    def offsets(self, sample: Arrays) -> Arrays:
        """For each anchor whose unit departs by more than rounding, the integer values less the calibrated ones."""
        floats: Arrays = {}
        for tensors in self._simulator.trace({}, sample, self._anchors):
            floats |= tensors
        integer_feeds = sample | {
            anchor.integer: anchor.to_integer(floats[name]) for name, anchor in self._anchors.items()
        }
        float_feeds = sample | {name: anchor.rounded(floats[name]) for name, anchor in self._anchors.items()}
        offsets = {}
        for name, anchor in self._anchors.items():
            if name not in self._sessions:
                self._sessions[name] = self._integer_unit(anchor), self._calibrated_unit(anchor, float_feeds)
            integer, calibrated = self._sessions[name]
            compiled = anchor.from_integer(integer.run(integer_feeds)[anchor.integer])
            offset = compiled - anchor.rounded(calibrated.run(float_feeds)[name])
            offset[np.abs(offset) < ROUNDING_STEPS * anchor.qparams.along(anchor.qparams.scales, offset.ndim)] = 0
            if offset.any():
                offsets[name] = offset
        return offsets

    def _integer_unit(self, anchor: Anchor) -> Session:
        model = self._integer.extract([anchor.integer], self._by_integer)
        for value in (*model.graph.input, *model.graph.output):
            value.CopyFrom(self._integer.values[value.name])
        return self._open(model)

    def _calibrated_unit(self, anchor: Anchor, feeds: Arrays) -> Session:
        model = self._simulator.extractor.extract([anchor.tensor], self._anchors)
        apply_edits(model, self._edits, self._swaps)
        declare_inputs(model, feeds)
        return OrtSession(model)

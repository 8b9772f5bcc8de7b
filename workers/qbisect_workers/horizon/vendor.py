"""The vendor's runtime, which alone can run an integer model, behind one long-lived process."""

import itertools
import weakref
from collections.abc import Mapping

import numpy as np
import onnx

from qbisect_workers.graph.subgraphs import fed_inputs, shape_of
from qbisect_workers.horizon import handlers
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.runtimes.sessions import Arrays


class VendorProcess:
    def __init__(self, toolchain: Toolchain) -> None:
        self.channel = toolchain.enter(handlers)
        self.numbers = itertools.count()
        self.closed: list[int] = []


class VendorSession:
    def __init__(self, process: VendorProcess, model: onnx.ModelProto) -> None:
        self._channel, self._number = process.channel, next(process.numbers)
        self._inputs = fed_inputs(model.graph)
        closed = [process.closed.pop() for _ in range(len(process.closed))]
        content = np.frombuffer(model.SerializeToString(), np.uint8)
        self._channel.ask("open_session", {"model": content}, session=self._number, closed=closed)
        weakref.finalize(self, process.closed.append, self._number)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        taken = {value.name: _as_taken(feeds[value.name], value) for value in self._inputs}
        return self._channel.ask("run_session", taken, session=self._number)


def _as_taken(array: np.ndarray, value: onnx.ValueInfoProto) -> np.ndarray:
    """An integer model takes images as int8, and maybe in the other layout than its float model."""
    if array.ndim == 4 and array.shape != shape_of(value):
        channels_last = array.transpose(0, 2, 3, 1)
        array = channels_last if channels_last.shape == shape_of(value) else array.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(array, onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))

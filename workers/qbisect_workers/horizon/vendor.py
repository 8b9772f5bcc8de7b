"""The vendor's runtime, which alone can run an integer model, behind one long-lived process."""

import itertools
import weakref
from collections.abc import Collection, Mapping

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
    def __init__(self, process: VendorProcess, model: onnx.ModelProto, nv12: Collection[str] = ()) -> None:
        self._nv12 = nv12
        self._channel, self._number = process.channel, next(process.numbers)
        self._inputs = fed_inputs(model.graph)
        closed = [process.closed.pop() for _ in range(len(process.closed))]
        content = np.frombuffer(model.SerializeToString(), np.uint8)
        self._channel.ask("open_session", {"model": content}, session=self._number, closed=closed)
        weakref.finalize(self, process.closed.append, self._number)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        taken = {value.name: _as_taken(feeds[value.name], value, value.name in self._nv12) for value in self._inputs}
        return self._channel.ask("run_session", taken, session=self._number)


def _as_taken(array: np.ndarray, value: onnx.ValueInfoProto, is_nv12: bool) -> np.ndarray:
    """An integer model takes images as int8, and maybe in the other layout than its float model."""
    if array.ndim == 4 and array.shape != shape_of(value):
        channels_last = array.transpose(0, 2, 3, 1)
        array = channels_last if channels_last.shape == shape_of(value) else array.transpose(0, 3, 1, 2)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
    if dtype == np.int8 and array.dtype.kind == "f":
        array = array.round().clip(-128, 127)
    array = np.array(array, dtype, order="C")
    if is_nv12:
        halve_colour(array.transpose(0, 2, 3, 1) if array.shape[1] == 3 else array)
    return array


def halve_colour(yuv: np.ndarray) -> None:
    """In place, for NHWC. As in nv12, each 2 by 2 pixels get the colour of the first of them."""
    height, width = yuv.shape[1:3]
    yuv[..., 1:] = yuv[:, ::2, ::2, 1:].repeat(2, axis=1).repeat(2, axis=2)[:, :height, :width]

"""The float model's outputs for some samples, from which their layout and their task are found."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.errors import listing
from qbisect_workers.tasks.probes import Outputs

Size = tuple[int, int]  # width, height
AXIS_ORDERS = ("nchw", "nhwc")
SQUASHING_OPS = frozenset({"HardSigmoid", "Sigmoid", "Softmax"})


@dataclass(frozen=True)
class Examples:
    outputs: Sequence[Outputs]  # of each sample
    size: Size | None = None  # of the model's input, if that is an image
    layout: str | None = None  # as the user named it
    names: Sequence[str] = ()  # of the outputs
    ops: Sequence[frozenset[str]] = ()  # for each output, the ops that last changed its values
    takes_tokens: bool = False  # an input holds integers
    in_stream: bool = False  # the samples are steps in time, so a level may be a signal that moves slowly
    unread: frozenset[int] = frozenset()  # the outputs that need no estimate: fed back, or scored by the user

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """In the first sample."""
        return [output.shape for output in self.outputs[0]]

    def alike(self, most: int) -> "Examples":
        """Some samples whose outputs have the shapes of the first."""
        fitting = [each for each in self.outputs if [output.shape for output in each] == self.shapes]
        return replace(self, outputs=fitting[:most])

    def name(self, index: int) -> str:
        return self.names[index] if self.names else str(index)

    def last_ops(self, index: int) -> frozenset[str]:
        return self.ops[index] if self.ops else frozenset()

    def is_fixed(self, index: int, axis: int) -> bool:
        """Whether an axis of an output has one size in all samples."""
        return len({(each[index].ndim, np.take(each[index].shape, axis, mode="wrap")) for each in self.outputs}) == 1

    def holds_whole_numbers(self, index: int) -> bool:
        """An output that is always 0 may be any kind."""
        arrays = [each[index] for each in self.outputs]
        return all(np.array_equal(array, np.rint(array)) for array in arrays) and any(map(np.any, arrays))

    def joined(self, index: int) -> np.ndarray:
        """One output of all samples, along its batch axis."""
        return np.concatenate([outputs[index] for outputs in self.outputs])

    def channel_axis(self, index: int) -> int:
        """Of an image-like output. It is NCHW, unless only as NHWC does it have the proportions of the input."""
        if len(self.shapes[index]) > 4:
            return 1
        if self.layout in AXIS_ORDERS:
            return self.layout.index("c")
        (width, height), (_, first, second, third) = self.size or (1, 1), self.shapes[index]
        nhwc, nchw = np.abs(np.log(np.array([second / first, third / second]) * height / width))
        return 3 if nhwc < min(nchw, 0.1) else 1

    def mask_axis(self, index: int) -> int | None:
        """Of the classes of a mask. None if it has one channel."""
        shape = self.shapes[index]
        return None if len(shape) == 3 or 1 in (shape[1], shape[-1]) else self.channel_axis(index)

    def __str__(self) -> str:
        return listing((list(shape) for shape in self.shapes), 12)


def as_floats(outputs: Outputs) -> Outputs:
    """Integers and float16 would overflow in sums, and booleans cannot be subtracted."""
    return [output.astype(np.result_type(output, np.float32), copy=False) for output in outputs]

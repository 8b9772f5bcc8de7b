"""What the readers are given, and what they hand back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class InputSpec:
    """A model input. None stands for a dynamic axis, or for an unknown rank."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    @property
    def layout(self) -> str:
        """Of a 4-D input: ONNX's own NCHW, unless only the last axis can be an image's channels."""
        shape = self.shape or ()
        return "nhwc" if len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] not in (1, 3, 4) else "nchw"

    def __str__(self) -> str:
        axes = "any shape" if self.shape is None else ", ".join("?" if n is None else str(n) for n in self.shape)
        return f"input '{self.name}' ({self.dtype} [{axes}])"


@dataclass(frozen=True)
class Sample:
    name: str  # for people: a file name, or "stack.npy[3]"
    read: Callable[[], dict[str, np.ndarray]]
    path: Path | None = None  # of its file, or its image among several; by that it gets its label
    index: int | None = None  # in a stack or an iterable


@dataclass(frozen=True)
class SampleSet:
    samples: tuple[Sample, ...]
    notes: tuple[str, ...]
    files: tuple[Path, ...]  # all that is needed to read the samples, a list file included
    unrun: int = 0  # steps that were cut from the end of a stream

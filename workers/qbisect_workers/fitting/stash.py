"""Arrays that are kept for later: in memory within a budget, and beyond that in files."""

import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

Kept = Callable[[], np.ndarray]  # its memory or its file is freed along with it


class Stash:
    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self._folder, self.free_bytes = folder, budget_bytes

    def keep(self, array: np.ndarray, is_urgent: bool = True) -> Kept:
        """What is not needed soon goes to a file in any case."""
        if array.nbytes <= self.free_bytes and is_urgent:
            kept = lambda: array  # noqa: E731
            self._take(array.nbytes)
            weakref.finalize(kept, self._take, -array.nbytes)
            return kept
        path = self._folder / f"stash-{uuid.uuid4().hex}"
        array.tofile(path)
        dtype, shape = array.dtype, array.shape
        kept = lambda: np.fromfile(path, dtype).reshape(shape)  # noqa: E731
        weakref.finalize(kept, path.unlink, missing_ok=True)
        return kept

    def _take(self, size: int) -> None:
        self.free_bytes -= size

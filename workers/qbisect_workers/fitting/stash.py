"""Arrays that are kept for later: in memory within a budget, and beyond that in files."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np

Kept = Callable[[], np.ndarray]  # its memory or its file is freed along with it


class _File:
    def __init__(self, path: Path, arrays: Sequence[np.ndarray]) -> None:
        self._path = path
        weakref.finalize(self, path.unlink, missing_ok=True)
        with path.open("wb") as file:
            file.writelines(np.ascontiguousarray(array).data for array in arrays if array.size)

    def read(self, offset: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        return np.fromfile(self._path, dtype, int(np.prod(shape)), offset=offset).reshape(shape)


class Stash:
    def __init__(self, folder: Path, budget_bytes: int, make_room: Callable[[int], None]) -> None:
        """`make_room` asks a cache with the same budget to leave so many bytes of it unused."""
        self._folder, self._budget_bytes, self._make_room, self._used_bytes = folder, budget_bytes, make_room, 0

    def keep(self, array: np.ndarray) -> Kept:
        if self._used_bytes + array.nbytes > self._budget_bytes:
            return self.write([array])[0]

        def kept() -> np.ndarray:
            return array

        self._take(array.nbytes)
        self._make_room(self._used_bytes)
        weakref.finalize(kept, self._take, -array.nbytes)
        return kept

    def write(self, arrays: Sequence[np.ndarray]) -> list[Kept]:
        """Into one file."""
        file = _File(self._folder / f"stash-{uuid.uuid4().hex}", arrays)
        offsets = accumulate((array.nbytes for array in arrays), initial=0)
        return [partial(file.read, at, array.dtype, array.shape) for array, at in zip(arrays, offsets, strict=False)]

    def _take(self, size: int) -> None:
        self._used_bytes += size

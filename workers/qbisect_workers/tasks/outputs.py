"""The outputs that many probes are compared with. Large ones are kept in files, which the workers of a node share."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.tasks.blobs import BlobCache, pack

IN_A_FILE_FROM = 2**20  # bytes
IN_MEMORY, ON_DISK = 0.25, 4  # times a worker's memory for activations


class OutputCache:
    def __init__(self, blob_cache: BlobCache, cache_bytes: int) -> None:
        self._blob_cache, self._disk_bytes = blob_cache, ON_DISK * cache_bytes
        self._small = Budgeted[list[np.ndarray]](int(IN_MEMORY * cache_bytes))
        self._written: dict[Path, int] = {}  # by this worker, the one used longest ago first

    def get(self, key: str, make: Callable[[], Sequence[np.ndarray]]) -> list[np.ndarray]:
        path = self._blob_cache.folder / f"outputs-{key}"
        if key not in self._small:
            if path in self._written:
                self._written[path] = self._written.pop(path)
            with suppress(FileNotFoundError):
                return list(self._blob_cache.arrays(path.name).values())
        # In C's order, as from a file: a sum must not depend on where its values came from.
        outputs = self._small.pop(key) or [np.asarray(output, order="C") for output in make()]
        size = sum(output.nbytes for output in outputs)
        if size < IN_A_FILE_FROM or any(output.dtype.hasobject for output in outputs):
            return self._small.get(key, lambda: outputs, lambda _: size)
        while self._written and sum(self._written.values()) + size > self._disk_bytes:
            self._written.pop(oldest := next(iter(self._written)))
            oldest.unlink(missing_ok=True)
        draft = path.with_name(f"outputs-{uuid.uuid4().hex}")
        draft.write_bytes(pack({str(index): output for index, output in enumerate(outputs)}))
        self._written[draft.replace(path)] = size
        return outputs

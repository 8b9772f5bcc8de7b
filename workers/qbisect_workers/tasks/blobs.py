"""Models and samples as bytes that are named by their content, so that each reaches a node once."""

import hashlib
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qbisect_workers.graph import weights
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.server import NPY_LOCK

RECENT_BYTES = 2**25


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def pack(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Named arrays as consecutive .npy records. Equal arrays give equal bytes, which a zip's timestamps would not."""
    stream = io.BytesIO()
    for array in (np.array(list(arrays), str), *arrays.values()):
        np.save(stream, array, allow_pickle=False)
    return stream.getvalue()


def unpack(content: bytes) -> dict[str, np.ndarray]:
    return _records(io.BytesIO(content))


def _records(stream: BinaryIO) -> dict[str, np.ndarray]:
    with NPY_LOCK:
        return {str(name): np.load(stream) for name in np.load(stream)}


class Catalog:
    """The driver's side: how to get each blob. Samples stay in their files until a node needs them."""

    def __init__(self) -> None:
        self._readers: dict[str, Callable[[], bytes]] = {}
        self._recent = Budgeted[bytes](RECENT_BYTES)  # a blob is mostly needed soon after it was added

    def add(self, content: bytes) -> str:
        return self.add_lazily(lambda: content)

    def add_lazily(self, read: Callable[[], bytes]) -> str:
        key = digest(content := read())
        self._recent.get(key, lambda: content, len)
        self._readers[key] = read
        return key

    def add_known(self, key: str, read: Callable[[], bytes]) -> None:
        """For a blob whose digest the caller has."""
        self._readers[key] = read

    def read(self, key: str) -> bytes:
        """A blob, or the weights that one refers to."""
        if key.startswith(weights.PREFIX):
            return (weights.folder() / key).read_bytes()
        return self._recent.get(key, self._readers[key], len)

    def fetch(self, key: str) -> tuple[bytes, list[str]]:
        """A blob, and the weights that it refers to."""
        content = self.read(key)
        return content, [] if key.startswith(weights.PREFIX) else weights.keys_in(content)


class BlobCache:
    """A node's side: a folder that its workers share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def write(self, key: str, offset: int, piece: bytes) -> None:
        with (self.folder / key).open("r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(piece)

    def read(self, key: str) -> bytes:
        return (self.folder / key).read_bytes()

    def arrays(self, key: str) -> dict[str, np.ndarray]:
        with (self.folder / key).open("rb") as file:
            return _records(file)

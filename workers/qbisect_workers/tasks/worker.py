"""One worker's state: what it has loaded and cached, and may lose at any time."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import onnx

from qbisect_workers.graph.weights import Stored, bytes_outside
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.horizon.vendor import VendorProcess
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.sessions import Arrays, Session
from qbisect_workers.runtimes.simulator import Simulator
from qbisect_workers.tasks.blobs import BlobCache, unpack

OPEN_MODELS = 3
MODEL_BYTES = 2**25  # a larger model counts as several


@dataclass(frozen=True)
class Subject:
    """The float graph under test, and the constants that Swap edits bring in. Both are blobs."""

    graph: str
    swaps: str


class Task(Protocol):
    """Work whose result depends on nothing but its fields, so that it can be cached and repeated."""

    @property
    def blobs(self) -> tuple[str, ...]: ...

    @property
    def needs_toolchain(self) -> bool: ...

    def run(self, worker: "Worker") -> Any: ...


class Worker:
    def __init__(self, blob_cache: Path, cache_bytes: int, toolchain: str | None) -> None:
        self.blob_cache = BlobCache(blob_cache)
        self._toolchain = toolchain
        self._simulators = Budgeted[Simulator](2)
        self._activations = Budgeted[Arrays](cache_bytes)
        self.models = Budgeted[Any](OPEN_MODELS)

    @cached_property
    def toolchain(self) -> Toolchain:
        return Toolchain(self._toolchain)

    @cached_property
    def vendor(self) -> VendorProcess:
        return VendorProcess(self.toolchain)

    def model(self, blob: str) -> onnx.ModelProto:
        return onnx.load_from_string(self.blob_cache.read(blob))

    def arrays(self, blob: str) -> Arrays:
        return unpack(self.blob_cache.read(blob))

    def swaps(self, subject: Subject) -> Stored:
        return Stored.from_brief(self.arrays(subject.swaps))

    def session(self, key: Hashable, blob: str, start: Callable[[onnx.ModelProto], Session]) -> Session:
        """Of a whole model. Others are closed before it is opened, which is when it takes the most memory."""
        count = 1
        if key not in self.models:
            model = self.model(blob)
            self.models.make_room(count := 1 + (model.ByteSize() + bytes_outside(model)) // MODEL_BYTES)
        return self.models.get(key, lambda: start(model), lambda _: count)

    def simulator(self, subject: Subject) -> Simulator:
        return self._simulators.get(subject, lambda: Simulator(self.model(subject.graph), self.swaps(subject)))

    def activations(self, key: object, make: Callable[[], Arrays]) -> Arrays:
        return self._activations.get(key, make, lambda arrays: sum(array.nbytes for array in arrays.values()))

    def has_floats(self, subject: Subject, sample: str) -> bool:
        return (subject, sample) in self._activations

    def floats(self, subject: Subject, sample: str) -> Arrays:
        return self.activations((subject, sample), lambda: self.simulator(subject).float_pass(self.arrays(sample)))

"""One worker's state: what it has loaded and cached, and may lose at any time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import onnx

from qbisect_workers.fitting.stash import Stash
from qbisect_workers.graph.weights import Stored, bytes_outside
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.sessions import Arrays, Session, return_free_memory
from qbisect_workers.runtimes.simulator import Simulator
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.blobs import BlobCache
from qbisect_workers.tasks.outputs import OutputCache

T = TypeVar("T")
Spec = TypeVar("Spec", bound=ToolchainSpec)
OPEN_MODELS, OPEN_SIMULATORS = 3, 4
MODEL_BYTES = 2**25  # a larger model counts as several


@dataclass(frozen=True)
class Subject:
    """The float graph under test, and the constants that Swap edits bring in. Both are blobs."""

    graph: str
    swaps: str


class Task(Protocol):
    """Work whose result depends on nothing but its fields, so that it can be cached and repeated.

    One that needs a toolchain has an attribute `resource`: the name of that toolchain's Ray resource.
    One that is quicker where an earlier one ran has a number `home`: equal homes go to the same worker.
    """

    @property
    def blobs(self) -> tuple[str, ...]: ...

    def run(self, worker: "Worker") -> Any: ...


def resource_of(*parts: object) -> str | None:
    """What some tasks or probes need of a node. None: any node will do."""
    return next((resource for part in parts if (resource := getattr(part, "resource", None))), None)


@dataclass(frozen=True)
class Identify:
    """The release of a toolchain."""

    resource: str
    blobs = ()

    def run(self, worker: "Worker") -> str:
        return worker.toolchains[self.resource].release()


class Worker:
    def __init__(self, blob_cache: Path, cache_bytes: int, toolchains: Sequence[ToolchainSpec] = ()) -> None:
        self.blob_cache = BlobCache(blob_cache)
        self.toolchains = {toolchain.resource: toolchain for toolchain in toolchains}
        self._state: dict[Hashable, Any] = {}
        self._simulators = Budgeted[Simulator](OPEN_SIMULATORS)
        self._swaps = Budgeted[Stored](OPEN_SIMULATORS)
        self._activations = Budgeted[Arrays](cache_bytes)
        self.stash = Stash(blob_cache, cache_bytes, self._activations.make_room)
        self.outputs = OutputCache(self.blob_cache, cache_bytes)
        self.models = Budgeted[Any](OPEN_MODELS)

    def toolchain(self, kind: type[Spec]) -> Spec:
        return cast(Spec, self.toolchains[kind.resource])

    def state(self, key: Hashable, make: Callable[[], T]) -> T:
        """What a backend keeps for as long as this worker lives, such as a vendor's process."""
        if key not in self._state:
            self._state[key] = make()
        return self._state[key]

    def free_memory(self) -> None:
        """Before a program that needs much of it. All that goes here can be made again."""
        for cache in (self._activations, self._simulators, self.models):
            cache.clear()
        return_free_memory()

    def model(self, blob: str) -> onnx.ModelProto:
        return onnx.load_from_string(self.blob_cache.read(blob))

    def arrays(self, blob: str) -> Arrays:
        return self.blob_cache.arrays(blob)

    def swaps(self, subject: Subject) -> Stored:
        return self._swaps.get(subject.swaps, lambda: Stored.from_brief(self.arrays(subject.swaps)))

    def session(self, key: Hashable, blob: str, start: Callable[[onnx.ModelProto], Session]) -> Session:
        """Of a whole model. Others are closed before it is opened, which is when it takes the most memory."""
        count = 1
        if key not in self.models:
            model = self.model(blob)
            self.models.make_room(count := 1 + (model.ByteSize() + bytes_outside(model)) // MODEL_BYTES)
        return self.models.get(key, lambda: start(model), lambda _: count)

    def simulator(self, subject: Subject) -> Simulator:
        """Jobs that run side by side take turns with theirs. Of a large model, only two stay open."""
        of_graph = self._simulators.get(
            subject.graph,
            lambda: Simulator(self.model(subject.graph), {}),
            lambda made: 1 if made.size < MODEL_BYTES else OPEN_SIMULATORS // 2,
        )
        return of_graph.with_swaps(subject.swaps, self.swaps(subject))

    def activations(self, key: object, make: Callable[[], Arrays]) -> Arrays:
        return self._activations.get(key, make, lambda arrays: sum(array.nbytes for array in arrays.values()))

    def has_floats(self, subject: Subject, sample: str) -> bool:
        return (subject.graph, sample) in self._activations

    def floats(self, subject: Subject, sample: str) -> Arrays:
        key = (subject.graph, sample)
        return self.activations(key, lambda: self.simulator(subject).float_pass(self.arrays(sample)))

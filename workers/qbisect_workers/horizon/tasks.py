"""The tasks and probes that need the toolchain."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from qbisect_workers.graph.edits import Edit, Offset
from qbisect_workers.horizon.integer import Anchor, Units
from qbisect_workers.horizon.toolchain import BUILD_LOG, RESOURCE, Toolchain
from qbisect_workers.horizon.vendor import VendorProcess, VendorSession
from qbisect_workers.runtimes.sessions import Arrays, Session
from qbisect_workers.tasks.probes import Outputs, Runner, Whole
from qbisect_workers.tasks.worker import Subject, Worker


@dataclass(frozen=True)
class Compile:
    files: tuple[tuple[str, str], ...]  # the place of each blob in the build's folder
    every_stage: bool = False
    EFFORT = 600  # its worth in inferences, for the progress bar
    resource = RESOURCE

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(blob for _, blob in self.files)

    def run(self, worker: Worker) -> Arrays:
        worker.free_memory()
        folder = worker.blob_cache.folder
        files = {place: folder / blob for place, blob in self.files}
        results = worker.toolchain(Toolchain).build(files, folder, self.every_stage)
        return {name: np.frombuffer(content, np.uint8) for name, content in results.items()}


def has_built(results: Arrays) -> bool:
    return results.keys() != {BUILD_LOG}


@dataclass(frozen=True)
class IntegerModel(Whole):
    """A whole model on the vendor's runtime."""

    nv12: tuple[str, ...] = ()  # those of its inputs
    resource = RESOURCE

    def open(self, worker: Worker, model: onnx.ModelProto) -> Session:
        return VendorSession(_process(worker), model, self.nv12)


@dataclass(frozen=True)
class Compiled:
    """An integer model, and the calibrated one that it was made from, as edits of the subject."""

    model: str
    anchors: tuple[Anchor, ...]
    edits: tuple[Edit, ...]
    nv12: tuple[str, ...]

    def offsets(self, worker: Worker, subject: Subject, sample: str) -> Arrays:
        def extract() -> Units:
            simulator, swaps = worker.simulator(subject), worker.swaps(subject)
            open_session = partial(VendorSession, _process(worker), nv12=self.nv12)
            return Units(worker.model(self.model), self.anchors, simulator, self.edits, swaps, open_session)

        key = (self.model, subject)
        return worker.activations(
            (*key, sample), lambda: worker.models.get(key, extract).offsets(worker.arrays(sample))
        )


@dataclass(frozen=True)
class CompilerError:
    """The float graph with the error that compiling added in a window of units, and with no other."""

    build: Compiled
    window: tuple[str, ...]
    resource = RESOURCE

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.build.model,)

    def prepare(self, worker: Worker, subject: Subject) -> Runner:
        simulator = worker.simulator(subject)

        def run(sample: str, state: Arrays) -> Outputs:
            offsets = self.build.offsets(worker, subject, sample)
            edits = [Offset(tensor) for tensor in self.window if tensor in offsets]
            feeds = {edit.feed: offsets[edit.tensor] for edit in edits}
            return simulator.run(simulator.place(edits), worker.floats(subject, sample) | feeds, state)

        return run


def _process(worker: Worker) -> VendorProcess:
    return worker.state(VendorProcess, lambda: VendorProcess(worker.toolchain(Toolchain)))

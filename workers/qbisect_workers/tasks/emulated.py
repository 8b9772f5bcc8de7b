"""A model that a toolchain builds and runs in one process. Each has its own, so a crash there ends nothing else."""

import json
import weakref
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays, ModelError
from qbisect_workers.runtimes.toolchains import ExternalToolchain
from qbisect_workers.tasks.probes import Outputs, Runner
from qbisect_workers.tasks.worker import Subject, Worker

ERROR = "error"


@dataclass(frozen=True)
class Emulated:
    """A probe, and also the task that builds it. A subclass names its toolchain and the handlers that run there.

    Those are `build(arrays, **settings)`, among the files, and `run(sample)`, which gives the outputs by name.
    """

    files: tuple[tuple[str, str], ...]  # the place of each blob in the build's folder
    settings: str  # as JSON
    outputs: tuple[str, ...]  # in the order of the float graph's

    resource: ClassVar[str]
    toolchain: ClassVar[type[ExternalToolchain]]
    handlers: ClassVar[ModuleType]

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(blob for _, blob in self.files)

    def run(self, worker: Worker) -> Arrays:
        """What the build gave, or its `error`."""
        return self._process(worker).report

    def prepare(self, worker: Worker, subject: Subject) -> Runner:
        def run(sample: str, state: Arrays) -> Outputs:
            process = self._process(worker)
            if ERROR in process.report:
                raise ModelError(str(process.report[ERROR]))
            outputs = process.channel.ask("run", worker.arrays(sample) | state)
            return [outputs[name] for name in self.outputs]

        return run

    def _process(self, worker: Worker) -> "_Process":
        return worker.models.get(self, lambda: _Process(self, worker))


class _Process:
    def __init__(self, model: Emulated, worker: Worker) -> None:
        toolchain, folder = worker.toolchain(model.toolchain), worker.blob_cache.folder
        self.channel = toolchain.enter(model.handlers, scratch=folder)
        weakref.finalize(self, self.channel.close)
        toolchain.store(self.channel, {place: folder / blob for place, blob in model.files})
        try:
            self.report = self.channel.ask("build", {}, **json.loads(model.settings))
        except ModelError as error:
            self.report = {ERROR: np.array(str(error))}

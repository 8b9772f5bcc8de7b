"""The task that runs the compiler."""

from dataclasses import dataclass

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.worker import Worker


@dataclass(frozen=True)
class Compile:
    files: tuple[tuple[str, str], ...]  # the place of each blob in the build's folder
    every_stage: bool = False
    needs_toolchain = True

    @property
    def blobs(self) -> tuple[str, ...]:
        return tuple(blob for _, blob in self.files)

    def run(self, worker: Worker) -> Arrays:
        blob_cache = worker.blob_cache.folder
        results = worker.toolchain.build(
            {place: blob_cache / blob for place, blob in self.files}, blob_cache, self.every_stage
        )
        return {name: np.frombuffer(content, np.uint8) for name, content in results.items()}


@dataclass(frozen=True)
class Identify:
    """The releases of the toolchain's packages."""

    blobs = ()
    needs_toolchain = True

    def run(self, worker: Worker) -> str:
        return worker.toolchain.releases()

"""One worker in the driver's own process. It needs no Ray."""

import errno
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.pool.protocol import Blobs, Done, Offering, disk_full, kinds_of
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.worker import Task, Worker

LOG = logging.getLogger(__name__)


class InlinePool(Offering):
    size = 1

    def __init__(
        self, catalog: Blobs, blob_cache: Path, cache_bytes: int, toolchains: Sequence[ToolchainSpec] = (), *old: bool
    ) -> None:
        if old:  # until tests/support/jobs.py passes toolchains
            toolchains = [Toolchain(str(toolchains))] if toolchains else []
        self.resources = {toolchain.resource for toolchain in toolchains if toolchain.is_here()}
        self.catalog, self.worker = catalog, Worker(blob_cache, cache_bytes, toolchains)
        self._delivered: set[str] = set()

    def run(self, tasks: Sequence[Task]) -> Iterator[Done]:
        if tasks:
            LOG.info("Tasks: %s", kinds_of(tasks))
        for index, task in enumerate(tasks):
            try:
                for key in set(task.blobs) - self._delivered:
                    self.worker.blob_cache.write(key, 0, self.catalog.read(key))
                    self._delivered.add(key)
                start = time.monotonic()
                result = task.run(self.worker)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise disk_full(self.worker.blob_cache.folder.parent) from error
                raise
            yield Done(index, result, "local", time.monotonic() - start)

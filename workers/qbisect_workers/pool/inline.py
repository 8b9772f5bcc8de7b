"""One worker in the driver's own process. It needs no Ray, and a task has ended when `submit` returns."""

import errno
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from qbisect_workers.pool.protocol import Blobs, Done, Pool, Request, disk_full
from qbisect_workers.runtimes.cpus import kinds_with
from qbisect_workers.runtimes.stopping import Stopped
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.worker import Task, Worker


class InlinePool(Pool):
    def __init__(
        self, catalog: Blobs, blob_cache: Path, cache_bytes: int, toolchains: Sequence[ToolchainSpec] = ()
    ) -> None:
        self.size, self.kinds = 1, kinds_with(toolchain.resource for toolchain in toolchains if toolchain.is_here())
        self.catalog, self.worker = catalog, Worker(blob_cache, cache_bytes, toolchains)
        self._delivered: set[str] = set()
        self._lock = threading.Lock()

    def submit(self, request: Request) -> None:
        try:
            with self._lock:
                done = self._run(request.task)
        except (Exception, Stopped) as error:
            is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
            request.future.set_exception(disk_full(self.worker.blob_cache.folder.parent) if is_full else error)
        else:
            request.future.set_result(done)

    def update(self, request: Request) -> None:
        """Nothing ever waits here."""

    def _run(self, task: Task) -> Done:
        for key in set(task.blobs) - self._delivered:
            self.worker.blob_cache.write(key, 0, self.catalog.read(key))
            self._delivered.add(key)
        start = time.monotonic()
        return Done(task.run(self.worker), "local", time.monotonic() - start)

"""A pool on Ray, driven from a child process: the host.

Ray reads its settings and its token once in a process, takes over signals, and ends its driver with status 1 when it
loses its node. So it stays out of the user's process, which sees any such end as a closed pipe.

    this process  --- submit, update --->  host  --->  Ray's workers
                  <------- need --------
                  -------- blob ------->
                  <--- done, failed ----
"""

import logging
import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qbisect_workers.pool.protocol import Blobs, Packed, Pool, PoolError, Request, Wire, Workers, disk_full
from qbisect_workers.pool.scratch import is_full, scratch_folder
from qbisect_workers.pool.settings import DRIVER_ENVIRONMENT, private_environment
from qbisect_workers.runtimes.cpus import kinds_with

LOG = logging.getLogger(__name__)
LONGEST_TMPDIR = 22  # in bytes. Ray's sockets lie under it, and a socket's path ends at 107.
START_S = 180  # left to itself, Ray can try for twenty minutes
END_S = 10
LOGGED_LINES = 20  # of each of Ray's own logs, after a failure


@dataclass(frozen=True)
class Order:
    """The first message."""

    workers: Workers
    address: str = "local"
    options: Mapping[str, Any] = field(default_factory=dict)  # for ray.init


class HostedPool(Pool):
    """It takes requests at once. They wait in the host until Ray is up."""

    def __init__(self, catalog: Blobs, order: Order, environment: Mapping[str, str], home: Path | None = None) -> None:
        self.ready: Future[tuple[int, Any]] = Future()  # the size and the kinds
        self._catalog, self._home, self._context = catalog, home, copy_context()
        self._requests: dict[int, Request] = {}
        self._has_joined, self._lock = False, threading.Lock()
        self._failure: BaseException | None = None
        self._readers = ThreadPoolExecutor(2)  # of blobs
        self._host = subprocess.Popen(
            [sys.executable, "-P", "-m", "qbisect_workers.pool.host"],
            env={**environment, "PYTHONPATH": os.pathsep.join(str(Path(place).absolute()) for place in sys.path)},
            stdin=subprocess.PIPE,  # the host ends when this closes, so also when this process is killed
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._host.stdin and self._host.stdout
        self._wire = Wire(self._host.stdout, self._host.stdin)
        self._wire.send(order)
        self._logger = threading.Thread(target=self._log_output, daemon=True)
        for thread in (self._logger, *(threading.Thread(target=f, daemon=True) for f in (self._listen, self._watch))):
            thread.start()

    def submit(self, request: Request) -> None:
        packed, self._context = Packed.of(request.task), request.context
        with self._lock:
            if not (failure := self._failure):
                self._requests[id(request)] = request
        if failure:
            return request.future.set_exception(failure)
        with self._wire.lock:  # or an update could overtake it
            return self._wire.send("submit", id(request), packed, request.urgency)

    def update(self, request: Request) -> None:
        with self._wire.lock:
            self._wire.send("update", id(request), request.urgency)

    def close(self) -> None:
        assert self._host.stdin
        self._fail(PoolError("The workers were closed"))
        self._readers.shutdown(wait=False, cancel_futures=True)
        with suppress(OSError):
            self._host.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._host.wait(END_S)
        self._host.kill()
        if os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._host.pid, signal.SIGKILL)  # what a host that crashed has left
        self._host.wait()
        self._logger.join(1)

    def _listen(self) -> None:
        try:
            for message in self._wire:
                self._receive(message)
        except Exception as error:
            self._fail(error)
        self._fail(self._full_disk() or self._stopped())

    def _receive(self, message: tuple[Any, ...]) -> None:
        match message:
            case ("joined",):
                self._has_joined = True
            case "ready", size, kinds:
                self.ready.set_result((size, kinds))
            case "refused", error:
                self._fail(error)
            case "need", number, key:
                self._readers.submit(self._context.copy().run, self._send_blob, number, key)
            case "done", number, done:
                done = replace(done, result=pickle.loads(done.result))
                if request := self._taken(number):
                    request.future.set_result(done)
            case "failed", number, content:
                error = pickle.loads(content)
                if request := self._taken(number):
                    request.future.set_exception(self._full_disk() or error)

    def _taken(self, number: int) -> Request | None:
        with self._lock:
            return self._requests.pop(number, None)

    def _send_blob(self, number: int, key: str) -> None:
        try:
            self._wire.send("blob", number, *self._catalog.fetch(key))
        except Exception as error:
            self._fail(error)

    def _watch(self) -> None:
        deadline = time.monotonic() + START_S
        while not self._failure:
            if error := self._full_disk():
                self._fail(error)
            elif not self._has_joined and time.monotonic() > deadline:
                self._fail(self._stopped())
            time.sleep(1)

    def _fail(self, error: BaseException) -> None:
        """For good: all requests get the first error."""
        with self._lock:
            if self._failure:
                return
            self._failure, requests, self._requests = error, self._requests, {}
        if not self.ready.done():
            self.ready.set_exception(error)
        for request in requests.values():
            request.future.set_exception(error)

    def _stopped(self) -> PoolError:
        if self._has_joined:
            return PoolError("Ray stopped in the middle of the run. If memory is short, lower --workers")
        if self._home:
            return PoolError("Ray did not start. With --workers 1, qbisect needs no Ray")
        return PoolError("Could not join the cluster. Run this on one of its nodes, or use `qbisect submit`")

    def _full_disk(self) -> PoolError | None:
        """On a full disk, Ray starts workers again and again."""
        with suppress(FileNotFoundError):
            if self._home and is_full(self._home):
                return disk_full(self._home.parent)
        return None

    def _log_output(self) -> None:
        assert self._host.stderr
        with self._host.stderr as lines:
            for line in lines:
                LOG.info("%s", line.decode(errors="replace").rstrip())


@contextmanager
def private_pool(catalog: Blobs, order: Order) -> Iterator[HostedPool]:
    """On a Ray of its own, which starts in the background. The caller's settings for Ray are for another one."""
    parent = Path(tempfile.gettempdir())
    parent = parent if len(bytes(parent)) <= LONGEST_TMPDIR or os.name != "posix" else Path("/tmp")
    if is_full(parent):
        raise disk_full(parent)
    with scratch_folder(parent) as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # other users can reach loopback
        with closing(HostedPool(catalog, order, environment | private_environment(home) | token, home)) as pool:
            pool.size, pool.kinds = order.options["num_cpus"], kinds_with(order.options["resources"])
            try:
                yield pool
            except PoolError:
                _log_rays_errors(home)
                raise


@contextmanager
def cluster_pool(catalog: Blobs, order: Order) -> Iterator[HostedPool]:
    with closing(HostedPool(catalog, order, os.environ | DRIVER_ENVIRONMENT)) as pool:
        pool.size, pool.kinds = pool.ready.result()
        yield pool


def _log_rays_errors(home: Path) -> None:
    for path in sorted(home.glob("ray/session_latest/logs/*.err")):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines()[-LOGGED_LINES:]:
                LOG.info("%s: %s", path.name, line)

"""A pool on Ray, driven from a child process: the host.

Ray reads its settings and its token once in a process, takes over signals, and ends its driver with status 1 when it
loses its node. So it stays out of the user's process, which sees any such end as a closed pipe.

    this process  --- request --->  host  --->  Ray's workers
                  <-- Need(key) --
                  ---   blob  ---->
                  <--  answer  ---
"""

import itertools
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from qbisect_workers.pool.protocol import Blobs, Done, Offering, PoolError, disk_full
from qbisect_workers.pool.scratch import is_full, scratch_folder
from qbisect_workers.pool.settings import DRIVER_ENVIRONMENT, private_environment
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.worker import Task

LOG = logging.getLogger(__name__)
LONGEST_TMPDIR = 22  # in bytes. Ray's sockets lie under it, and a socket's path ends at 107.
START_S = 180  # left to itself, Ray can try for twenty minutes
END_S = 10
LOGGED_LINES = 20  # of each of Ray's own logs, after a failure


@dataclass(frozen=True)
class Order:
    """The first request. It is answered with the pool's size, and the resources that it offers."""

    size: int | None
    cache_bytes: int
    toolchains: Sequence[ToolchainSpec]
    address: str = "local"
    options: Mapping[str, Any] = field(default_factory=dict)  # for ray.init


@dataclass(frozen=True)
class Need:
    key: str


class HostedPool(Offering):
    def __init__(self, catalog: Blobs, environment: Mapping[str, str], home: Path | None = None) -> None:
        self.size, self.resources = 0, set()
        self._catalog, self._home = catalog, home
        self._pipe, theirs = Pipe()
        with theirs:
            self._host = subprocess.Popen(
                [sys.executable, "-P", "-m", "qbisect_workers.pool.host", str(theirs.fileno())],
                env={**environment, "PYTHONPATH": os.pathsep.join(str(Path(place).absolute()) for place in sys.path)},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # the host ends when this closes, so also when this process is killed
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._log_output, daemon=True)
        self._listener.start()

    def start(self, order: Order) -> None:
        self.size, self.resources = self._ask(order, time.monotonic() + START_S)

    def run(self, tasks: Sequence[Task]) -> Iterator[Done]:
        """Results in the order in which they finish. A list starts a batch, and None asks for its next result."""
        for request in itertools.islice(itertools.chain([list(tasks)], itertools.repeat(None)), len(tasks)):
            yield self._ask(request)

    def close(self) -> None:
        assert self._host.stdin
        self._host.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._host.wait(END_S)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._host.pid, signal.SIGKILL)  # what a host that crashed has left
        self._host.wait()
        self._pipe.close()
        self._listener.join(1)

    def _ask(self, request: object, deadline: float = float("inf")) -> Any:
        answer = self._exchange(request, deadline)
        while isinstance(answer, Need):
            answer = self._exchange(self._catalog.read(answer.key), deadline)
        if isinstance(answer, Exception):
            self._check_disk()
            raise answer
        return answer

    def _exchange(self, message: object, deadline: float) -> Any:
        with suppress(EOFError, ConnectionError):
            self._pipe.send(message)
            while not self._pipe.poll(1) and self._host.poll() is None and time.monotonic() < deadline:
                self._check_disk()
            if self._pipe.poll():
                return self._pipe.recv()
        self._check_disk()
        if self.size:
            raise PoolError("Ray stopped in the middle of the run. If memory is short, lower --workers")
        if self._home:
            raise PoolError("Ray did not start. With --workers 1, qbisect needs no Ray")
        raise PoolError("Could not join the cluster. Run this on one of its nodes, or use `qbisect submit`")

    def _check_disk(self) -> None:
        """On a full disk, Ray starts workers again and again."""
        if self._home and is_full(self._home):
            raise disk_full(self._home.parent)

    def _log_output(self) -> None:
        assert self._host.stdout
        with self._host.stdout as lines:
            for line in lines:
                LOG.info("%s", line.decode(errors="replace").rstrip())


@contextmanager
def private_pool(catalog: Blobs, order: Order) -> Iterator[HostedPool]:
    """On a Ray of its own. The caller's settings for Ray are for another one."""
    parent = Path(tempfile.gettempdir())
    parent = parent if len(bytes(parent)) <= LONGEST_TMPDIR else Path("/tmp")
    if is_full(parent):
        raise disk_full(parent)
    with scratch_folder(parent) as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}  # other users can reach loopback
        with closing(HostedPool(catalog, environment | private_environment(home) | token, home)) as pool:
            try:
                pool.start(order)
                yield pool
            except PoolError:
                _log_rays_errors(home)
                raise


@contextmanager
def cluster_pool(catalog: Blobs, order: Order) -> Iterator[HostedPool]:
    with closing(HostedPool(catalog, os.environ | DRIVER_ENVIRONMENT)) as pool:
        pool.start(order)
        yield pool


def _log_rays_errors(home: Path) -> None:
    for path in sorted(home.glob("ray/session_latest/logs/*.err")):
        with suppress(OSError):
            for line in path.read_text(errors="replace").splitlines()[-LOGGED_LINES:]:
                LOG.info("%s: %s", path.name, line)

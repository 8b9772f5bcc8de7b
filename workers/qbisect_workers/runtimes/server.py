"""Works for qbisect inside a vendor's toolchain, which may be a container that shares no file with this machine.

The toolchain's own Python executes this source, so it imports no qbisect and keeps to Python 3.8.
A request is a JSON line followed by .npy records; so is its answer.
"""

from __future__ import annotations

import io
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import numpy as np

GREETING = b"qbisect is ready\n"  # an image may print a banner before it
# numpy reads a header with Python's parser, which before 3.11.8 can fail if two threads use it at once.
NPY_LOCK = threading.Lock()


def send(stream: IO[bytes], head: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    records = {name: io.BytesIO() for name in arrays}
    for name, record in records.items():
        np.save(record, arrays[name], allow_pickle=False)
    sizes = {name: record.tell() for name, record in records.items()}
    stream.write(json.dumps({**head, "sizes": sizes}).encode() + b"\n")
    stream.writelines(record.getvalue() for record in records.values())
    stream.flush()


def receive(stream: IO[bytes]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    line = stream.readline()
    if not line:
        raise EOFError
    head = json.loads(line)
    records = {name: io.BytesIO(stream.read(size)) for name, size in head["sizes"].items()}
    with NPY_LOCK:
        return head, {name: np.load(record) for name, record in records.items()}


class Server:
    """Each request names one of these methods, or a function of the module that `load` brought."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.handlers: dict[str, Any] = {}

    def answer(self, method: str, arrays: dict[str, np.ndarray], arguments: dict[str, Any]) -> dict[str, np.ndarray]:
        return (self.handlers.get(method) or getattr(self, method))(arrays, **arguments)

    def load(self, _: dict[str, np.ndarray], source: str) -> dict[str, np.ndarray]:
        module = sys.modules["handlers"] = ModuleType("handlers")
        self.handlers = vars(module)
        exec(compile(source, "handlers", "exec", dont_inherit=True), self.handlers)
        return {}

    def identify(self, _: dict[str, np.ndarray], packages: list[str]) -> dict[str, np.ndarray]:
        releases = {f"{package.metadata['Name']}-{package.version}" for package in metadata.distributions()}
        found = sorted(name for name in releases if name.startswith(tuple(packages)))
        if not found:
            raise LookupError("its packages are not installed there. Give a command that enters the toolchain")
        return {"releases": np.array(", ".join(found))}

    def store(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        for place, content in arrays.items():
            self._path(place).write_bytes(content.tobytes())
        return {}

    def link(self, _: dict[str, np.ndarray], sources: dict[str, str]) -> dict[str, np.ndarray]:
        for place, source in sources.items():
            self._path(place).symlink_to(source)
        return {}

    def collect(self, _: dict[str, np.ndarray], patterns: list[str]) -> dict[str, np.ndarray]:
        """The files that match, by their names."""
        return {path.name: np.fromfile(path, np.uint8) for pattern in patterns for path in self.folder.glob(pattern)}

    def execute(self, _: dict[str, np.ndarray], command: list[str], timeout_s: float) -> dict[str, np.ndarray]:
        """Run a program among the stored files. Gives its `log` and its `status`."""
        if shutil.which(command[0]) is None:
            raise LookupError(f"{command[0]} is not on its PATH. Give a command that enters the toolchain")
        environment, deadline = {**os.environ, "TMPDIR": str(self._path(""))}, time.monotonic() + timeout_s
        with tempfile.TemporaryFile() as log:
            with subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            ) as process:
                while process.poll() is None:
                    # No request comes meanwhile, so this is the end of the input. No signal enters a container.
                    abandoned = select.select([sys.stdin], [], [], 0.05)[0]
                    if abandoned or time.monotonic() > deadline:
                        os.killpg(process.pid, signal.SIGKILL)
                        raise EOFError if abandoned else TimeoutError(f"{command[0]} took too long. Try --builds 0")
            log.seek(0)
            return {"log": np.frombuffer(log.read(), np.uint8), "status": np.array(process.returncode)}

    def _path(self, place: str) -> Path:
        """The first file makes the folder, and enters it: a server that only runs models leaves nothing if killed."""
        self.folder.mkdir(mode=0o700, exist_ok=True)
        os.chdir(self.folder)
        (self.folder / place).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / place


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the vendor's libraries print
    os.environ["OMP_NUM_THREADS"] = "1"
    answers.write(GREETING)
    answers.flush()
    server = Server(Path(tempfile.gettempdir()) / f"qbisect-build-{os.urandom(8).hex()}")
    try:
        while True:
            head, arrays = receive(sys.stdin.buffer)
            try:
                send(answers, {}, server.answer(head["do"], arrays, head["with"]))
            except EOFError:
                raise
            except Exception as error:
                send(answers, {"error": str(error)}, {})
    except (EOFError, BrokenPipeError):  # the worker is gone, however it ended
        return
    finally:
        shutil.rmtree(server.folder, ignore_errors=True)


if __name__ == "__main__":
    serve()

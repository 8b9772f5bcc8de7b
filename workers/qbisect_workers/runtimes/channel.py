"""Our end of server.py. Everything, its source included, goes through standard input and output."""

import inspect
import json
import select
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from qbisect_workers.runtimes import server
from qbisect_workers.runtimes.sessions import Arrays, ModelError
from qbisect_workers.runtimes.stopping import POLL_S, check_stop

# With -c, the current folder is on Python's path, and a file of the user's could stand in for a library.
BOOTSTRAP = "import sys;sys.path=list(filter(None,sys.path));import json;exec(json.loads(sys.stdin.buffer.readline()))"
EXIT_WAIT_S = 10


class Channel:
    def __init__(
        self, python: Sequence[str], environment: Mapping[str, str], remedy: str, handlers: ModuleType | None = None
    ) -> None:
        """`remedy` is what to tell the user if the server ends.

        The server executes the source of `handlers`. Each function there is a method for `ask`: it takes the arrays
        and the arguments, and returns arrays.
        """
        self._remedy, self._greeted = remedy, False
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        try:
            self._process = subprocess.Popen(
                [*python, "-c", BOOTSTRAP],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
            )
        except OSError as error:
            raise ModelError(f"{python[0]} cannot be started: {error.strerror}. {remedy}") from None
        if handlers:
            self.ask("load", {}, source=inspect.getsource(handlers))

    def ask(self, method: str, arrays: Arrays, **arguments: Any) -> Arrays:
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        check_stop()
        try:
            if not self._greeted:
                requests.write(json.dumps(inspect.getsource(server)).encode() + b"\n")
                requests.flush()
                self._greeted = any(line.endswith(server.GREETING) for line in answers)
            server.send(requests, {"do": method, "with": arguments}, arrays)
            while method == "execute" and not select.select([answers], [], [], POLL_S)[0]:
                check_stop()  # its caller then closes the channel, which ends the program
            head, outputs = server.receive(answers)
        except (EOFError, BrokenPipeError):
            status = self._process.wait()
            self._complaints.seek(0)
            last = self._complaints.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
            said = f" ({last})" if last else ""
            raise ModelError(f"The toolchain's Python ended with status {status}{said}. {self._remedy}") from None
        if "error" in head:
            raise ModelError(f"In the toolchain: {head['error']}")
        return outputs

    def close(self) -> None:
        """At the end of its input the server stops its work and removes its files."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=EXIT_WAIT_S)
        self._process.kill()
        self._complaints.close()

"""A chip maker's tools, which only some machines have: how to find them, and how to run something in them."""

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import ClassVar, Protocol

import numpy as np

from qbisect_workers.runtimes.channel import Channel
from qbisect_workers.runtimes.sessions import ModelError

COMMAND = "command:"
VARIABLE = "QBISECT_TOOLCHAIN"
PROGRAM_TIMEOUT_S = 2 * 3600


class ToolchainSpec(Protocol):
    """A small value that travels to the workers. Its methods answer for the machine on which they are called."""

    resource: ClassVar[str]  # the Ray resource of the nodes that have it
    memory_bytes: ClassVar[int]  # what it adds to a worker

    def is_here(self) -> bool: ...

    def release(self) -> str:
        """Part of the cache key of all that it computes."""


@dataclass(frozen=True)
class ExternalToolchain:
    """One that lives in another Python environment. A backend subclasses this, and sets the class variables.

    A place is the folder of that environment, or `command:` and a prefix that runs a program in it. A node that has no
    toolchain in the job's place looks in QBISECT_TOOLCHAIN_<RESOURCE>, else in QBISECT_TOOLCHAIN, else on PATH.
    """

    place: str | None = None

    resource: ClassVar[str]
    marker: ClassVar[str]  # a glob that matches a file of the toolchain, from its environment's folder
    module: ClassVar[str]  # what its Python can import
    packages: ClassVar[tuple[str, ...]]  # how the names of its packages start
    memory_bytes: ClassVar[int] = 2**30

    def is_here(self) -> bool:
        return bool(self.prefix or self.folder)

    def holds(self, place: str) -> bool:
        """Whether the toolchain is in this place. Of a prefix, only its first word can be checked."""
        if place.startswith(COMMAND):
            return bool((words := _words(place)) and shutil.which(words[0]))
        return any(Path(place).glob(self.marker))

    @property
    def prefix(self) -> list[str]:
        return _words(found) if (found := self._found()) and found.startswith(COMMAND) else []

    @property
    def folder(self) -> Path | None:
        return Path(found).absolute() if (found := self._found()) and not found.startswith(COMMAND) else None

    @property
    def environment(self) -> dict[str, str]:
        # Ray puts its own packages on PYTHONPATH, and they are for another Python.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        path = {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"} if (folder := self.folder) else {}
        return variables | path | {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

    def python(self, folder: Path) -> str:
        return str(folder / "bin" / "python3")

    def enter(self, handlers: ModuleType | None = None, scratch: Path | None = None) -> Channel:
        """Start a server on the toolchain's own Python. Its files go under `scratch`, unless it is behind a prefix."""
        if prefix := self.prefix:
            remedy = (
                f"Check that `echo 'import {self.module}' | {shlex.join(prefix)} python3` works. "
                "The command must pass standard input on: docker needs -i, and no -t"
            )
            return Channel([*prefix, "python3"], self.environment, remedy, handlers)
        if (folder := self.folder) is None:
            raise ModelError(f"A node offers the Ray resource {self.resource} but lacks it. Set {VARIABLE} there")
        remedy = f"Check that it can import {self.module}, then run the same command again"
        environment = self.environment | ({"TMPDIR": str(scratch)} if scratch else {})
        return Channel([self.python(folder), "-I"], environment, remedy, handlers)

    def release(self) -> str:
        with closing(self.enter()) as channel:
            return str(channel.ask("identify", {}, packages=self.packages)["releases"])

    def run(
        self, command: Sequence[str], files: Mapping[str, Path], patterns: Sequence[str], scratch: Path
    ) -> tuple[int, bytes, dict[str, bytes]]:
        """Run a program in a new folder of these files. Gives its status, its output, and the files that match."""
        with closing(self.enter(scratch=scratch)) as channel:
            self.store(channel, files)
            ended = channel.ask("execute", {}, command=command, timeout_s=PROGRAM_TIMEOUT_S)
            if (status := int(ended["status"])) < 0:  # killed, which says nothing of its input
                raise ModelError(f"{command[0]} was ended by signal {-status}. Run the same command again")
            results = channel.ask("collect", {}, patterns=patterns)
        return status, ended["log"].tobytes(), {name: content.tobytes() for name, content in results.items()}

    def store(self, channel: Channel, files: Mapping[str, Path]) -> None:
        """Behind a prefix, the content travels. So a container needs no mounts, and leaves no files that root owns."""
        if not self.prefix:
            channel.ask("link", {}, sources={place: str(source.absolute()) for place, source in files.items()})
            return
        for place, source in files.items():
            channel.ask("store", {place: np.fromfile(source, np.uint8)})

    def _found(self) -> str | None:
        named = os.environ.get(f"{VARIABLE}_{self.resource.upper()}") or os.environ.get(VARIABLE)
        on_path = (str(Path(entry).parent) for entry in os.get_exec_path() if entry)
        places = [self.place, *([named] if named else on_path)]
        return next((place for place in places if place and self.holds(place)), None)


def _words(place: str) -> list[str]:
    """Words are split as a shell does it, but no shell runs."""
    try:
        return shlex.split(place.removeprefix(COMMAND))
    except ValueError:  # an open quote
        return []

"""What all pools have in common."""

import pickle
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import IO, Any, Protocol

import cloudpickle

Kinds = Mapping[str | None, str]  # for each resource, and under None for all other tasks: the kind of CPU


class PoolError(Exception):
    """The workers cannot go on, for a cause that lies outside the model. The message names the cause and the remedy."""


class JoinError(Exception):
    """Ray did not let this process join the user's cluster."""

    def __init__(self, reason: str, is_about_token: bool) -> None:
        super().__init__(reason, is_about_token)
        self.reason, self.is_about_token = reason, is_about_token


class Blobs(Protocol):
    def read(self, key: str) -> bytes: ...

    def fetch(self, key: str) -> tuple[bytes, Sequence[str]]:
        """A blob, and the others that it refers to."""


class Urgency(Enum):
    NOW = 0
    AHEAD = 1  # for idle workers
    DROPPED = 2  # it does not start, and it stops as soon as its worker is needed


@dataclass(frozen=True)
class Done:
    result: Any
    node: str
    seconds: float


@dataclass(eq=False)
class Request:
    """Its future gets a Done, or the task's error, or Stopped."""

    task: Any
    urgency: Urgency = Urgency.NOW
    future: Future[Done] = field(default_factory=Future)
    context: Context = field(default_factory=copy_context)  # in which its blobs are read


@dataclass(frozen=True)
class Packed:
    """A task on its way. Only its worker opens it, and only its sender opens the result."""

    content: bytes
    blobs: tuple[str, ...]
    resource: str | None
    home: int | None

    @staticmethod
    def of(task: Any) -> "Packed":
        return Packed(cloudpickle.dumps(task), task.blobs, getattr(task, "resource", None), getattr(task, "home", None))


@dataclass(frozen=True)
class Workers:
    """What a job asks of Ray."""

    size: int | None  # None: one for each CPU
    cache_bytes: int
    toolchains: bytes  # packed
    resources: tuple[str, ...]

    @staticmethod
    def of(size: int | None, cache_bytes: int, toolchains: Sequence[Any]) -> "Workers":
        return Workers(size, cache_bytes, cloudpickle.dumps(toolchains), tuple(each.resource for each in toolchains))


class Pool(ABC):
    """Any thread may use it. All tasks of one resource run on one kind of CPU, so no result depends on its node."""

    size: int
    kinds: Kinds

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def update(self, request: Request) -> None:
        """To be called after its urgency has changed."""

    def offers(self, resource: str) -> bool:
        """Whether some worker has the toolchain of this name."""
        return resource in self.kinds

    def run(self, tasks: Sequence[Any]) -> Iterator[Done]:
        """Without a cache. Results come in the order in which they finish."""
        requests = [Request(task) for task in tasks]
        for request in requests:
            self.submit(request)
        return (future.result() for future in as_completed(request.future for request in requests))


class Wire:
    """Messages between two of our own processes. Any thread may send, and one receives."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing, self.lock = incoming, outgoing, threading.RLock()

    def send(self, *message: object) -> None:
        """If the other side has ended, the thread that receives finds that out."""
        with self.lock, suppress(OSError, ValueError):
            pickle.dump(message, self._outgoing, protocol=5)
            self._outgoing.flush()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(self._incoming)


def disk_full(folder: Path) -> PoolError:
    return PoolError(f"The temporary folder {folder} is full. Free some disk space, or set TMPDIR to another folder")

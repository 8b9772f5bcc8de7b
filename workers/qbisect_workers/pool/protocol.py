"""What all pools have in common."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


class PoolError(Exception):
    """The workers cannot go on, for a cause that lies outside the model. The message names the cause and the remedy."""


class JoinError(Exception):
    """Ray did not let this process join the user's cluster."""

    def __init__(self, reason: str, is_about_token: bool) -> None:
        super().__init__(reason, is_about_token)
        self.reason, self.is_about_token = reason, is_about_token


class Blobs(Protocol):
    def read(self, key: str) -> bytes: ...


class Offering:
    resources: set[str]

    def offers(self, resource: str) -> bool:
        """Whether some worker has the toolchain of this name."""
        return resource in self.resources

    @property
    def has_toolchain(self) -> bool:
        """Until backends/horizon/backend.py asks `offers`."""
        return bool(self.resources)


@dataclass(frozen=True)
class Done:
    index: int
    result: Any
    node: str
    seconds: float


def kinds_of(tasks: Sequence[object]) -> str:
    """For the log."""
    return ", ".join(f"{count} {kind}" for kind, count in Counter(type(task).__name__ for task in tasks).items())


def disk_full(folder: Path) -> PoolError:
    return PoolError(f"The temporary folder {folder} is full. Free some disk space, or set TMPDIR to another folder")

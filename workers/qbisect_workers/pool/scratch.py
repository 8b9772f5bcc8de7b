"""Temporary folders. They hold the user's models and samples, so what a killed run leaves, the next run removes."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

PREFIX = "qbisect-"
MARK, HELD = ".qbisect-temporary", ".held-by-"
FULL_BYTES = 2**20


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    for mark in parent.glob(f"{PREFIX}*/{MARK}"):
        remove_unless_held(mark.parent)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        stack.callback(hold(folder).release)
        (folder / MARK).touch()  # only now, or another run could remove the folder before it is held
        yield folder


def hold(folder: Path) -> BaseFileLock:
    """Keep a folder until the lock is released, or this process ends. Several processes may hold one."""
    lock = FileLock(folder / f"{HELD}{os.getpid()}", thread_local=False)
    lock.acquire()
    return lock


def remove_unless_held(folder: Path) -> None:
    with suppress(OSError):  # filelock's Timeout is one
        for path in folder.glob(f"{HELD}*"):
            with FileLock(path, timeout=0):
                pass
        shutil.rmtree(folder)


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < FULL_BYTES

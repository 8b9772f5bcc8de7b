"""Ending a task that nobody waits for any more, without ending its worker. The runtimes check before each inference."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

POLL_S = 0.05  # between two looks at a condition that nothing signals

_IS_OVER = ContextVar[Callable[[], bool]]("is_over", default=lambda: False)


class Stopped(BaseException):
    """No `except Exception` of a task may take this for a result."""


@contextmanager
def stopped_when(is_over: Callable[[], bool]) -> Iterator[None]:
    token = _IS_OVER.set(is_over)
    try:
        yield
    finally:
        _IS_OVER.reset(token)


def check_stop() -> None:
    if _IS_OVER.get()():
        raise Stopped

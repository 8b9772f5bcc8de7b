"""Caches that several threads may use. None holds a lock while it computes, so two may compute the same value."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

T = TypeVar("T")

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """As from Python 3.12 on. That of 3.11 locks all objects of a class, which can deadlock jobs that wait."""

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


class Budgeted(Generic[T]):
    """Drops what was used longest ago. The newest entry stays, even if it alone is over the budget."""

    def __init__(self, budget: int) -> None:
        self._budget, self._lock = budget, threading.RLock()
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self.used = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int] = lambda _: 1) -> T:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
                return entry[0]
        value = make()
        with self._lock:
            if key not in self._entries:
                self.make_room(taken := size(value))
                self._entries[key] = (value, taken)
                self.used += taken
            return self._entries[key][0]

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self.used -= size
            return value

    def clear(self) -> None:
        self.make_room(self._budget + 1)

    def make_room(self, size: int) -> None:
        with self._lock:
            while self._entries and self.used + size > self._budget:
                self.used -= self._entries.popitem(last=False)[1][1]

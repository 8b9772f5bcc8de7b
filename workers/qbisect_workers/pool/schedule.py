"""Which worker takes which request, and when. It knows nothing of Ray."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from qbisect_workers.pool.protocol import Request, Urgency
from qbisect_workers.runtimes.stopping import POLL_S

RESERVED_S = 1.0  # after a task with a home, the next one of its chain is about to come


@dataclass(eq=False)
class WorkerSlot:
    """One share of the pool. A worker that is lost is replaced in its slot."""

    wanted_node: str
    wanted_resources: frozenset[str] = frozenset()
    serves: frozenset[str | None] | None = None  # the resources of its worker; None while that is starting
    running: Request | None = None
    reserved_until: float = 0.0


class Schedule:
    def __init__(self, slots: Sequence[WorkerSlot]) -> None:
        self.slots, self.is_closed = slots, False
        self._waiting: list[Request] = []
        self._changed = threading.Condition()

    def add(self, request: Request, first: bool = False) -> None:
        """A task with a home is part of a chain, which goes first: the others can fill its gaps."""
        with self._changed:
            self._waiting.insert(0 if first or request.task.home is not None else len(self._waiting), request)
            self._changed.notify_all()

    def without_dropped(self) -> list[Request]:
        """To be called after any change of a request or a slot. Removes the dropped requests, and returns them."""
        with self._changed:
            self._changed.notify_all()
            return self.remove([request for request in self._waiting if request.urgency is Urgency.DROPPED])

    def remove(self, requests: Sequence[Request]) -> list[Request]:
        with self._changed:
            gone = set(requests).intersection(self._waiting)
            self._waiting = [request for request in self._waiting if request not in gone]
            return list(gone)

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def take(self, slot: WorkerSlot) -> Request | None:
        """Waits for the slot's next request. None when the pool closes."""
        with self._changed:
            slot.running = None
            self._changed.notify_all()
            while not self.is_closed:
                if request := self.next_for(slot):
                    self._waiting.remove(request)
                    slot.running = request
                    return request
                self._changed.wait(POLL_S if self._waiting else None)
        return None

    def release(self, slot: WorkerSlot, request: Request) -> None:
        """Its task has ended."""
        if request.task.home is not None and request.urgency is Urgency.NOW:
            slot.reserved_until = time.monotonic() + RESERVED_S

    def next_for(self, slot: WorkerSlot) -> Request | None:
        """Work ahead never takes the last worker, so work that is needed now can always start."""
        if request := self.needed_of(slot):
            return request
        ahead = sum(other.running is not None and other.running.urgency is not Urgency.NOW for other in self.slots)
        if ahead >= len(self.slots) - 1 or time.monotonic() < slot.reserved_until:
            return None
        return self._first(slot, Urgency.AHEAD)

    def needed_of(self, slot: WorkerSlot) -> Request | None:
        return self._first(slot, Urgency.NOW)

    def unserved(self) -> list[Request]:
        """Those that no worker can take at present."""
        with self._changed:
            return [request for request in self._waiting if not self._able(request)]

    def _first(self, slot: WorkerSlot, urgency: Urgency) -> Request | None:
        with self._changed:
            return next((each for each in self._waiting if each.urgency is urgency and slot in self._able(each)), None)

    def _able(self, request: Request) -> Sequence[WorkerSlot]:
        """Tasks of one home go to one worker, for as long as it lives."""
        able = [slot for slot in self.slots if request.task.resource in (slot.serves or ())]
        if (home := request.task.home) is None or not able:
            return able
        own = self.slots[home % len(self.slots)]
        return [own if own in able else able[home % len(able)]]

"""How far a job is, and how long it may still take."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

TOO_EARLY = 0.05  # to tell the time left
OVERRUN = 0.25  # of a stage's work so far: what it is still expected to do once it has passed its estimate
STARTING, MEASURING, DIAGNOSING = "Starting", "Measuring", "Diagnosing"
PLANNING, BUILDING, REPORTING = "Planning", "Building", "Reporting"


@dataclass(frozen=True)
class Status:
    stage: str = STARTING
    share: float = 0.0
    seconds_left: float | None = None
    round: int = 1  # a job comes back to a stage when it searches again after a repair


class Progress:
    """Stages say how much work they expect; a search finds more as it goes, so the share is an estimate."""

    def __init__(
        self, show: Callable[[Status], None] = lambda _: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._show, self._clock = show, clock
        self._first: tuple[float, int] | None = None
        self._stage, self._share = STARTING, 0.0
        self._stages: dict[str, int] = {}
        self._rounds = Counter([STARTING])
        self._done = self._queued = 0
        self._asked = 0  # in this stage
        self._expected = self._later = 0  # in this stage, and after it

    def schedule(self, groups: int, samples: int, building: int) -> None:
        """Expect the work of a job of this size, in inferences."""
        self._stages = {
            MEASURING: 3 * samples + 20,
            DIAGNOSING: groups + 120,
            PLANNING: 3 * groups + 9 * samples,
            BUILDING: building + 4 * samples,
            REPORTING: 20,
        }

    def enter(self, name: str) -> None:
        """In any order, and more than once. A stage that is not in the schedule is put before those still to come."""
        self._rounds[name] += name != self._stage
        if self._rounds[name] > 1:  # the only time that the share goes back
            self._share = 0.0
        self._stage, self._asked, self._expected = name, 0, self._stages.get(name, 0)
        if name in self._stages:
            self._later = sum(list(self._stages.values())[list(self._stages).index(name) + 1 :])
        self._report()

    def expect(self, work: int) -> None:
        self._queued += work
        self._asked += work

    def advance(self, work: int) -> None:
        self._first = self._first or (self._clock(), work)  # before it, the workers were starting
        self._done += work
        self._queued -= work
        self._report()

    @property
    def _left(self) -> float:
        overrun = OVERRUN * (self._asked - self._queued)
        return self._queued + max(self._expected - self._asked, overrun) + self._later

    def _report(self) -> None:
        self._share = min(max(self._share, self._done / max(self._done + self._left, 1)), 0.99)
        seconds = None
        if self._first and self._share >= TOO_EARLY and self._done > self._first[1]:
            seconds = (self._clock() - self._first[0]) * self._left / (self._done - self._first[1])
        self._show(Status(self._stage, self._share, seconds, self._rounds[self._stage]))

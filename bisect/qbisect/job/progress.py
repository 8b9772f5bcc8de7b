"""How far a job is, and how long it may still take."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

OVERRUN = 0.3  # of a stage's work so far: the least that it is still expected to do
STARTING, MEASURING, DIAGNOSING = "Starting", "Measuring", "Diagnosing"
PLANNING, BUILDING, REPORTING = "Planning", "Building", "Reporting"
INFERENCES, BUILDS = "inferences", "builds"  # the kinds of work. A build counts as the effort of its toolchain.
FIT_PASSES = 4  # a fit's worth in inferences, for each sample


@dataclass(frozen=True)
class Status:
    stage: str = STARTING
    share: float = 0.0
    seconds_left: float | None = None
    round: int = 1  # a job comes back to a stage when it searches again with more remedies


class Progress:
    """Stages expect an amount of work, and what each kind of work takes is measured. Any thread may call it.

    It counts every round that the search may need, so a job that meets its goal ends early.
    """

    def __init__(
        self, show: Callable[[Status], None] = lambda _: None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._show, self._clock, self._lock = show, clock, threading.RLock()
        self._stage, self._share, self._rounds = STARTING, 0.0, Counter([STARTING])
        self._later: list[tuple[str, Counter[str]]] = []
        self._round: Counter[str] = Counter()  # the work of a round with no fit
        self._samples = 0
        self._expected, self._spent = Counter[str](), Counter[str]()  # in this stage
        self._queued, self._done = Counter[str](), Counter[str]()
        self._seconds = dict.fromkeys((INFERENCES, BUILDS), 0.0)
        self._last: float | None = None  # when work last ended

    def schedule(self, groups: int, samples: int, building: int) -> None:
        """Expect a job of this size. `building` is its budget of builds, of which a round tends to use half."""
        self._round, self._samples = Counter({INFERENCES: 3 * groups + 13 * samples, BUILDS: building // 2}), samples
        self._expected, self._spent = Counter({INFERENCES: 3 * samples + 20}), Counter()
        self._later = [
            (DIAGNOSING, Counter({INFERENCES: groups + 120})),
            (PLANNING, self._round),
            (REPORTING, Counter({INFERENCES: 2 * samples + 20})),
        ]

    def expect_rounds(self, fit_samples: Sequence[int]) -> None:
        """For each round that the search may need, the samples that it fits weights on, or 0."""
        with self._lock:
            more = (12 * self._samples + 2 * FIT_PASSES * count if count else 0 for count in fit_samples)
            rounds = [(PLANNING, self._round + Counter({INFERENCES: each})) for each in more]
            others = [each for each in self._later if each[0] != PLANNING]
            self._later = [*others[:-1], *rounds, *others[-1:]]

    def enter(self, name: str) -> None:
        """A stage that is not in the schedule goes on with the work of the one before it, as building does."""
        with self._lock:
            self._rounds[name] += name != self._stage or name == PLANNING
            self._stage, names = name, [later for later, _ in self._later]
            if name in names:
                (_, self._expected), *self._later = self._later[names.index(name) :]
                self._spent = Counter()
            elif name == PLANNING:
                self._expected, self._spent = self._round, Counter()
            self._report()

    def expect(self, work: int, kind: str = INFERENCES) -> None:
        with self._lock:
            self._queued[kind] += work
            self._last = self._clock() if self._last is None else self._last

    def advance(self, work: int, kind: str = INFERENCES) -> None:
        with self._lock:
            now = self._clock()
            self._seconds[kind] += 0 if self._last is None else now - self._last
            self._last = now
            self._done[kind] += work
            self._spent[kind] += work
            self._queued[kind] -= work
            self._report()

    def _seconds_left(self) -> float | None:
        """Until the job is diagnosing, the workers' start outweighs what was measured."""
        if self._stage in (STARTING, MEASURING) or not self._done[INFERENCES]:
            return None
        seconds = 0.0
        for kind in self._seconds:
            measured, spent = kind if self._done[kind] else INFERENCES, self._spent[kind]
            overrun = 0 if self._stage == REPORTING else OVERRUN * spent
            work = max(self._expected[kind] - spent, self._queued[kind], overrun)
            work += sum(later[kind] for _, later in self._later)
            seconds += work * self._seconds[measured] / self._done[measured]
        return seconds

    def _report(self) -> None:
        """The share is that of the time, but it never goes back."""
        if left := self._seconds_left():
            passed = sum(self._seconds.values())
            self._share = min(max(self._share, passed / (passed + left)), 0.99)
        self._show(Status(self._stage, self._share, left, self._rounds[self._stage]))

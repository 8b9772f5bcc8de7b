"""Which plans are fast enough, decided so that the clock's noise seldom changes the answer.

A plan near the limit would pass in one run and fail in the next. So the fastest plan's time first gives each other
plan an expected time, by the work that it saves. That shrinks the noise by the same factor as the saving. A plan's
own time overrules this only if it is over the limit, or far under it.
"""

from collections.abc import Callable, Sequence

from qbisect.evaluate.timing import NOISE, Timing


class Stopwatch:
    def __init__(
        self, savings: Sequence[float], allowed: float, time: Callable[[int, Sequence[float]], Timing]
    ) -> None:
        """`time` takes a plan's index, and the ratios on which a decision turns."""
        self._savings, self._allowed, self._time = savings, allowed, time
        self._timings: dict[int, Timing] = {}

    def timing(self, index: int) -> Timing:
        if index not in self._timings:
            lines = [self.line(index)] if index else list(map(self._needed, range(1, len(self._savings))))
            self._timings[index] = self._time(index, [self._allowed, *lines])
        return self._timings[index]

    def ratio(self, index: int) -> float:
        return self.timing(index).ratios[0]

    def line(self, index: int) -> float:
        """The ratio that this plan must stay within."""
        expected = not index or self.ratio(0) <= self._needed(index)
        return self._allowed if expected else self._allowed - 2 * NOISE

    def _needed(self, index: int) -> float:
        """The fastest plan's ratio, up to which this one is expected to be safely within the limit."""
        return 1 - (1 - self._allowed + NOISE) * self._savings[0] / self._savings[index]

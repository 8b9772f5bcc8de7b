"""Bisection: where in a row of items an error arises. It knows nothing of models, samples or workers."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from qbisect import schema

# Two halvings at once. Four probes find one fault, as two rounds of two would, and they find more in fewer.
WAYS = 4
SPLIT_FULLY = 6
ROUNDS_TO_RANK = 6  # enough to follow one fault down through thousands of items
# A probe's time grows with the model, so their number must not. Past this many windows, only loud ones are split.
MOST_WINDOWS, LOUD = 320, 0.01  # of the error

Prober = Callable[[Sequence[range], int], Sequence[float]]  # the error of each window, at a level of effort


@dataclass(eq=False)
class Window:
    items: range
    error: float
    effort: int = 0
    children: list["Window"] = field(default_factory=list)

    def leaves(self) -> Iterator["Window"]:
        if not self.children:
            yield self
        for child in self.children:
            yield from child.leaves()

    def described(self, names: Sequence[str]) -> schema.Window:
        return schema.Window(
            start=self.items.start,
            stop=self.items.stop,
            first=names[self.items[0]],
            last=names[self.items[-1]],
            error=self.error,
            children=[child.described(names) for child in self.children],
        )


Loudness = Callable[[Window], float]


def _error(window: Window) -> float:
    return window.error


class Bisection:
    """Each round is decided from finished probes alone, so the tree does not depend on who ran them, or when."""

    def __init__(self, count: int, probe: Prober) -> None:
        self._probe = probe
        self.root = Window(range(count), probe([range(count)], 0)[0] if count else 0.0)

    @property
    def leaves(self) -> list[Window]:
        return [leaf for leaf in self.root.leaves() if leaf.items]

    @property
    def singles(self) -> dict[int, float]:
        """The error of each item that was probed alone."""
        return {leaf.items[0]: leaf.error for leaf in self.leaves if len(leaf.items) == 1}

    def resolve(self, quiet_share: float, loudness: Loudness = _error) -> None:
        """Split until the windows that are whole are all among the quietest, which hold this share of the error."""
        while self._split(self._loud(quiet_share, loudness)):
            pass

    def expose(self, least: float, most: int, loudness: Loudness = _error) -> None:
        """Split until the `most` worst items are known, leaving out any with an error under `least`."""
        while True:
            worst = sorted(self.leaves, key=loudness, reverse=True)[:most]
            if not self._split([leaf for leaf in worst if loudness(leaf) >= least]):
                return

    def rank(self, most: int) -> None:
        """For costly probes: as `expose`, but it stops before a spread error has it split every window."""
        for _ in range(ROUNDS_TO_RANK):
            if not self._split(sorted(self.leaves, key=_error, reverse=True)[:most]):
                return

    def worst(self) -> Window:
        """The worst item, or where the error is spread, the worst one in the worst window."""
        self.rank(1)
        window = max(self.leaves, key=_error)
        while self._split([window]):
            window = max(window.children, key=_error)
        return window

    def chase(self) -> Window:
        """As `worst`, for errors that add up. Pieces stay whole, and unprobed, once too little is left for them."""
        window = self.root
        while len(window.items) > 1:
            pieces, left = window.children, window.error
            for items in _pieces(window.items):
                if pieces and left < max(map(_error, pieces)):
                    pieces.append(Window(range(items.start, window.items.stop), max(left, 0)))
                    break
                pieces.append(Window(items, self._probe([items], 0)[0]))
                left -= pieces[-1].error
            window = max(pieces, key=_error)
        return window

    def isolate(self, items: Collection[int]) -> bool:
        """Split, once, the windows that hold these items. False if each was alone already."""
        return self._split([leaf for leaf in self.leaves if any(item in leaf.items for item in items)])

    def sharpen(self, items: Collection[int], effort: int) -> None:
        """Probe again, with more effort, those of the items that are alone."""
        leaves = [
            leaf for leaf in self.leaves if len(leaf.items) == 1 and leaf.items[0] in items and leaf.effort < effort
        ]
        for leaf, error in zip(leaves, self._probe([leaf.items for leaf in leaves], effort), strict=True):
            leaf.error, leaf.effort = error, effort

    def _loud(self, quiet_share: float, loudness: Loudness) -> list[Window]:
        leaves = sorted(self.leaves, key=loudness, reverse=True)
        allowance = quiet_share * sum(map(loudness, leaves))
        while leaves and loudness(leaves[-1]) <= allowance:
            allowance -= loudness(leaves.pop())
        return leaves

    def _split(self, windows: Sequence[Window]) -> bool:
        leaves, wide = self.leaves, sorted((w for w in windows if len(w.items) > 1), key=_error, reverse=True)
        room, loud = (MOST_WINDOWS - len(leaves)) / (WAYS - 1), LOUD * sum(map(_error, leaves))
        chosen = (window for at, window in enumerate(wide) if at < room or window.error > loud)
        cuts = [(window, piece) for window in chosen for piece in _pieces(window.items)]
        for (window, piece), error in zip(cuts, self._probe([piece for _, piece in cuts], 0), strict=True):
            window.children.append(Window(piece, error))
        return bool(cuts)


def _pieces(items: range) -> list[range]:
    ways = len(items) if len(items) <= SPLIT_FULLY else WAYS
    return [items[start:stop] for start, stop in pairwise(len(items) * way // ways for way in range(ways + 1))]

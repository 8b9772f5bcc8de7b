"""A decoder with a KV cache. A sample is a whole sequence, which a model gets piece by piece, with its own cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays

Outputs = Sequence[np.ndarray]
QUICK_PIECES = 6  # in the search, if the model takes several tokens after its cache. Each piece is one run.


@dataclass(frozen=True)
class Decoder:
    feedback: tuple[tuple[int, str], ...]  # the index of an output, and the cache input that it becomes
    sequences: tuple[str, ...]  # inputs with a value for each token: the tokens first, then their positions
    mask: str | None  # it covers the cache too
    switch: str | None  # of a merged model: true where there is a cache
    joined: tuple[int, ...] = ()  # the outputs with a value for each token
    quick: tuple[str, ...] = ()  # the samples that go in QUICK_PIECES. The others go token by token, as in real use.

    def player(self, run: Callable[[str, Arrays], Outputs], read: Callable[[str], Arrays]) -> Callable[[str], Outputs]:
        return lambda sample: self.play(read(sample), lambda inputs: run(sample, inputs), sample in self.quick)

    def play(self, feed: Arrays, run: Callable[[Arrays], Outputs], quick: bool = False) -> Outputs:
        """The outputs, in the shapes that one run on the whole sequence gives. `run` takes the inputs that differ."""
        if self.has_cache(feed):
            return run({})
        first = int(feed[self.mask].argmax(axis=1).max()) + 1 if self.mask else 1  # padding may come first
        length, cache, pieces = self.length(feed), dict[str, np.ndarray](), []
        ends = np.unique(np.linspace(first, length, QUICK_PIECES).astype(int)) if quick else range(first, length + 1)
        for start, end in pairwise([0, *ends]):
            outputs = list(run(self.piece(feed, start, end) | cache))
            # After the first step, a model gives nothing for the cache of its encoder's states, which stays.
            cache |= {name: outputs[index] for index, name in self.feedback if outputs[index].size}
            pieces.append([outputs[index] for index in self.joined])
        final = {index: cache[name] for index, name in self.feedback if name in cache}
        final |= {index: np.concatenate(each, axis=1) for index, *each in zip(self.joined, *pieces, strict=True)}
        return [final.get(index, output) for index, output in enumerate(outputs)]

    def piece(self, feed: Arrays, start: int, end: int) -> Arrays:
        inputs = {
            name: feed[name][:, start:end] if feed[name].ndim > 1 else feed[name][start:end] for name in self.sequences
        }
        if self.mask:
            inputs[self.mask] = feed[self.mask][:, :end]
        if self.switch:
            inputs[self.switch] = np.full_like(feed[self.switch], start > 0)
        return inputs

    def length(self, feed: Arrays) -> int:
        return feed[self.sequences[0]].shape[1]

    def has_cache(self, feed: Arrays) -> bool:
        """Then the sample is one step already."""
        return any(feed[name].size for _, name in self.feedback)

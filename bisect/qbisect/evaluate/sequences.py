"""Which axes of the outputs run along a padded sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.surveys import Survey
from qbisect_workers.tasks.worker import Worker

CLEARLY = 4.0  # times as much


@dataclass(frozen=True)
class PaddingTraces(Survey):
    """The mask's shape. For each output, two rows: its shape, and along which axes the padding shows in it."""

    mask: str
    masked: tuple[str, ...]

    def run(self, worker: Worker) -> Arrays:
        simulator, feed = worker.simulator(self.subject), worker.arrays(self.sample)
        real = feed[self.mask] != 0
        padded = real.any() and not real.all()
        outputs = simulator.run({}, worker.floats(self.subject, self.sample))
        others = simulator.run({}, simulator.float_pass(self._refill(feed, real))) if padded else outputs
        found = {"mask": np.array(real.shape), "padded": np.array(padded)}
        for index, (output, other) in enumerate(zip(outputs, others, strict=True)):
            shows = [padded and _shows_padding(output, other, axis, real) for axis in range(output.ndim)]
            found[str(index)] = np.array([output.shape, shows], int)
        return found

    def _refill(self, feed: Arrays, real: np.ndarray) -> Arrays:
        return {name: _refilled(array, real) if name in self.masked else array for name, array in feed.items()}


def sequence_axes(traces: Sequence[Arrays], output: int) -> tuple[int, ...]:
    """From some samples. With one length for all, a width may equal it by chance, so the padding must show there."""
    tables, lengths = [each[str(output)] for each in traces], [each["mask"][1] for each in traces]
    if len({table.shape for table in tables}) > 1:
        return ()
    sizes, shows = np.stack(tables, axis=2)
    found = (sizes == lengths).all(axis=1)
    if len(set(lengths)) == 1:
        padded = shows[:, [bool(each["padded"]) for each in traces]]
        found &= 2 * padded.sum(axis=1) > padded.shape[1]
    return tuple(np.flatnonzero(found).tolist())


def _refilled(array: np.ndarray, real: np.ndarray) -> np.ndarray:
    """An input with a real token in place of the padding."""
    if array.shape[:1] != real.shape[:1] or real.shape[1] not in array.shape[1:]:
        return array
    refilled = array.copy()
    tokens = np.moveaxis(refilled, array.shape.index(real.shape[1], 1), 1)
    tokens[~real] = tokens[real][0]
    return refilled


def _shows_padding(output: np.ndarray, other: np.ndarray, axis: int, real: np.ndarray) -> bool:
    """Whether the padded places follow the padded inputs, as `other` tells, or hold a filler that no token has."""
    pair = [
        np.moveaxis(a, axis, 0)[None] if len(real) == 1 or not axis else a.swapaxes(axis, 1) for a in (output, other)
    ]
    if pair[0].shape != pair[1].shape or pair[0].shape[:2] != real.shape:
        return False
    tokens, others = (np.nan_to_num(each).reshape(*real.shape, -1).astype(float) for each in pair)
    moved, filled = np.abs(tokens - others).sum(axis=2), (tokens == tokens[~real][0]).all(axis=2)
    return bool(moved[~real].mean() > CLEARLY * moved[real].mean() or (filled == ~real).all())

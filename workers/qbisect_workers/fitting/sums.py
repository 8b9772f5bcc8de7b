"""What a fit needs to know of a layer's rows. A row is one place of one sample: the inputs there, then other columns.

Arrays have the groups of a Conv first, then the columns, and the rows last.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

SHARDS = 16  # fixed, so that no sum depends on the number of workers
QUARTERS = range(4, 8)  # in a binary tree whose root is 1, and whose leaves SHARDS to 2 * SHARDS - 1 are the shards


@dataclass(frozen=True)
class Sums:
    """Each shard's rows are taken around its own means, which keeps float32 exact enough."""

    inputs: int
    counts: np.ndarray  # the rows of each shard
    means: np.ndarray  # (groups, columns, shards)
    values: np.ndarray  # each input's products with all columns; or the rows themselves, as long as those are smaller

    @classmethod
    def of(cls, rows: np.ndarray, inputs: int) -> Self:
        """It uses up the rows."""
        means = rows.mean(axis=2, keepdims=True)
        rows -= means
        values = rows if rows.shape[2] < inputs else _products(rows, inputs)
        return cls(inputs, np.array([rows.shape[2]]), means.astype(float), values)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> np.ndarray:
        return self.means @ (self.counts / self.count)

    def products(self, centre: np.ndarray) -> np.ndarray:
        """(groups, columns, inputs), of all rows less this centre."""
        between = (self.means - centre[:, :, None]) * np.sqrt(self.counts)
        return self._within() + between @ between[:, : self.inputs].swapaxes(1, 2)

    def __add__(self, other: "Sums") -> "Sums":
        if self.count < self.inputs and other.count < self.inputs:
            values = np.concatenate([self.values, other.values], axis=2)
            values = values if values.shape[2] < self.inputs else _products(values, self.inputs)
        else:
            values = self._within() + other._within()
        counts, means = np.append(self.counts, other.counts), np.concatenate([self.means, other.means], axis=2)
        return Sums(self.inputs, counts, means, values)

    def _within(self) -> np.ndarray:
        return _products(self.values, self.inputs) if self.count < self.inputs else self.values


class RunningSums:
    """Of one group's inputs, from rows that come a few at a time. BLAS is far quicker on many."""

    def __init__(self) -> None:
        self._sums: Sums | None = None
        self._waiting: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        if sum(each.shape[1] for each in self._waiting) >= len(rows):
            self.total()

    def total(self) -> Sums | None:
        if self._waiting:
            rows, self._waiting = np.hstack(self._waiting, dtype=np.float32), []
            new = Sums.of(rows[None], len(rows))
            self._sums = self._sums + new if self._sums else new
        return self._sums


def merged(parts: Mapping[int, Sums | None]) -> dict[int, Sums | None]:
    """Adds siblings, up to the quarters. The order is the tree's, whoever adds which. None stands for no rows."""
    parts = dict(parts)
    for node in reversed(range(QUARTERS.start, SHARDS)):
        if 2 * node in parts and 2 * node + 1 in parts:
            left, right = parts.pop(2 * node), parts.pop(2 * node + 1)
            parts[node] = left + right if left and right else left or right
    return parts


def _products(rows: np.ndarray, inputs: int) -> np.ndarray:
    products, x = np.empty((*rows.shape[:2], inputs), np.float32), rows[:, :inputs]
    np.matmul(x, x.swapaxes(1, 2), out=products[:, :inputs])  # on its own, as BLAS does a Gram matrix in half the time
    np.matmul(rows[:, inputs:], x.swapaxes(1, 2), out=products[:, inputs:])
    return products

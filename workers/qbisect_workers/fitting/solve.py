"""The arithmetic of fitting one layer. Weights are (groups, outputs, inputs); `gram` is (groups, inputs, inputs)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from qbisect_workers.fitting.sums import Sums

RIDGES = (1.0, 0.1, 0.01)  # in units of each input's own variance
ROWS_FOR_AN_INPUT = 2  # with fewer, as behind a global pool, a refit learns its rows by heart
LEAST_DAMPING = 0.01
RARE = 0.1  # of the mean variance: an input that was quiet on these samples may be loud on others
LEAST_ACTIVE = 1 / 3  # an output that a Relu mostly cuts off has few rows to go by, so its bias moves less far
BLOCK = 64


@dataclass(frozen=True)
class Errors:
    """How a layer's error, against the float model's output, goes with its inputs.

    An output is active in a row if it is in its useful range there, as above 0 before a Relu. Only then does a change
    of its weights or its bias reach the next layer.
    """

    count: int
    gram: np.ndarray
    with_error: np.ndarray  # like the weights
    with_active: np.ndarray
    mean_error: np.ndarray  # (groups, outputs)
    active: np.ndarray  # the share of the rows

    @classmethod
    def of(cls, sums: Sums, centre: np.ndarray) -> Self:
        """The columns are the inputs, the errors, and whether each output is active. `centre` is of the inputs."""
        others = sums.mean[:, sums.inputs :]
        products = sums.products(np.concatenate([centre, np.zeros_like(others)], axis=1))
        with_error, with_active = np.split(products[:, sums.inputs :], 2, axis=1)
        mean_error, active = np.split(others, 2, axis=1)
        return cls(sums.count, products[:, : sums.inputs], with_error, with_active, mean_error, active)

    def shift(self, change: np.ndarray | float = 0) -> np.ndarray:
        """For the bias, so that no mean error is left after this change of the weights."""
        left = self.mean_error - (self.with_active * change).sum(axis=2) / self.count
        return left / np.maximum(self.active, LEAST_ACTIVE)

    def pull(self, shift: np.ndarray) -> np.ndarray:
        """The gradient toward better weights, once the bias has moved by this."""
        return self.with_error - self.with_active * shift[:, :, None]


def damped(gram: np.ndarray, ridge: float) -> np.ndarray:
    gram = gram.copy()
    own = np.einsum("gii->gi", gram)
    added = ridge * (own + RARE * own.mean(axis=1, keepdims=True))
    own += np.where(added > 0, added, 1)
    return gram


def refit(whole: Errors, unseen: Errors, shift: np.ndarray) -> np.ndarray:
    """The change of the weights by ridge regression. Each group gets the ridge that is best on rows it did not see."""

    def solved(gram: np.ndarray, pull: np.ndarray, ridge: float) -> np.ndarray:
        return np.linalg.solve(damped(gram, ridge), pull.swapaxes(1, 2)).swapaxes(1, 2)

    pull, unseen_pull, change = whole.pull(shift), unseen.pull(shift), np.zeros_like(whole.with_error)
    if whole.count < ROWS_FOR_AN_INPUT * whole.gram.shape[1]:
        return change
    seen = whole.gram - unseen.gram, pull - unseen_pull
    tried = (solved(*seen, ridge) for ridge in RIDGES)
    losses = [
        (each * (whole.active[:, :, None] * (each @ unseen.gram) - 2 * unseen_pull)).sum(axis=(1, 2)) for each in tried
    ]
    best = np.argmin([np.zeros(len(change)), *losses], axis=0)
    for index, ridge in enumerate(RIDGES, 1):
        if (best == index).any():
            change[best == index] = solved(whole.gram, pull, ridge)[best == index]
    return change


def gptq(steps: np.ndarray, gram: np.ndarray, rows: int, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whole numbers for weights that are given in steps of their grid, each between its `low` and `high`.

    One input is rounded at a time, the loudest first, and makes up for the errors of those before it. That is GPTQ
    (Frantar et al. 2022), in the form that needs no inverse (LDLQ, Chee et al. 2023). The fewer rows there are for
    each input, the less their correlations are trusted.
    """
    inputs, groups = steps.shape[2], np.arange(len(steps))[:, None, None]
    order = np.argsort(-np.einsum("gii->gi", gram), axis=1, kind="stable")
    backward = order[:, ::-1]
    ordered = damped(gram, max(LEAST_DAMPING, inputs / rows / 2))[groups, backward[:, :, None], backward[:, None]]
    factor = np.linalg.cholesky(ordered)[:, ::-1, ::-1]
    feedback = np.ascontiguousarray((factor / np.einsum("gii->gi", factor)[:, None]).swapaxes(1, 2), np.float32)
    exact, low, high = (each.swapaxes(1, 2)[groups[:, 0], order].astype(np.float32) for each in (steps, low, high))
    codes, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, inputs, BLOCK):
        block = exact[:, start : start + BLOCK] + feedback[:, start : start + BLOCK, :start] @ errors[:, :start]
        for at in range(start, start + block.shape[1]):
            value = block[:, at - start] + (feedback[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            codes[:, at] = np.minimum(np.maximum(np.rint(value), low[:, at]), high[:, at])
            errors[:, at] = exact[:, at] - codes[:, at]
    return codes[groups[:, 0], np.argsort(order, axis=1)].swapaxes(1, 2)

"""An embedding's loss in search and matching.

Noise of a share x of the embeddings' variance shrinks the lead of a true match over the others by about x.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.drop.protocol import Drops, Estimator, means, rounded
from qbisect.metrics.examples import Examples
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs


@dataclass(frozen=True)
class Vectors(Estimator):
    output: int
    variance: float  # of the unit vectors. It is small where they crowd in one direction.

    width = 1

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = (directions(each[self.output]) for each in (reference, outputs))
        return [np.square(got - expected).sum(axis=1).mean() / self.variance]

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        return {tr("the distances between embeddings"): means(table, counts)[:, 0]}

    def loss(self, table: np.ndarray) -> np.ndarray:
        return table[:, 0]


def of_vectors(examples: Examples, index: int) -> Vectors:
    vectors = [directions(each[index]) for each in examples.outputs]
    variance = np.concatenate([each for each in vectors if each.shape[1] == vectors[0].shape[1]]).var(axis=0).sum()
    return Vectors(index, rounded(variance)[0] or 1.0)


def directions(output: np.ndarray) -> np.ndarray:
    """A unit vector for each item of a batch: of the mean over a sequence's tokens, or over an image's pixels."""
    axes = (1,) if output.ndim == 3 else tuple(range(2, output.ndim))
    return unit(np.atleast_2d(output.sum(axis=axes, dtype=float) if output.size else 0.0))


def unit(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms, norms, 1)

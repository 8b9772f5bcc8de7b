"""The metric of a model whose outputs are compared with each other, as in search and in face recognition."""

from collections.abc import Sequence

import numpy as np

from qbisect.metrics.scoring import Rows
from qbisect.metrics.signal import Cosine
from qbisect_workers.tasks.probes import Outputs

WIDTH = 1024  # of a vector in a row; a wider one is folded, which keeps its distances roughly
TIE = 0.25  # of the way from a sample's nearest neighbour to its average one


class Embedding(Cosine):
    """The mean cosine of the pooled outputs or, if it is lower, the share of samples that keep their nearest neighbour.

    Embeddings often crowd in one direction, and then a high cosine says little about who is near to whom.
    """

    name, healthy, broken = "embedding", 0.99, 0.9
    by_item = True

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = ([_unit(_pooled(array)) for array in arrays] for arrays in (reference, outputs))
        cosines = (
            np.where(one.any(axis=1), (one * other).sum(axis=1), ~other.any(axis=1)).mean()
            for one, other in zip(expected, got, strict=True)
        )
        # Neighbours are sought among the first items of the samples, as all tallies must have one width.
        firsts = (_folded(np.concatenate([items[0] for items in model])) for model in (expected, got))
        return [min(cosines), *np.concatenate([*firsts])]

    def collate(self, tally: np.ndarray) -> np.ndarray:
        return np.column_stack([tally[:, 0], _keeps_neighbour(*np.hsplit(tally[:, 1:], 2))])

    def scores(self, rows: Rows) -> np.ndarray:
        return rows.tally.min(axis=1) / rows.pooling

    def counted(self, rows: Rows) -> tuple[float, float]:
        return rows.tally[:, 1].sum(), len(rows)


def _pooled(output: np.ndarray) -> np.ndarray:
    """A row for each item of a batch: the mean over a sequence's tokens, or over an image's pixels."""
    axes = (1,) if output.ndim == 3 else tuple(range(2, output.ndim))
    return np.atleast_2d(output.sum(axis=axes, dtype=float) if output.size else 0.0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(norms, norms, 1)


def _folded(vector: np.ndarray) -> np.ndarray:
    signs = np.random.default_rng(0).choice([-1, 1], len(vector))
    return _unit(np.bincount(np.arange(len(vector)) % WIDTH, vector * signs, WIDTH))


def _keeps_neighbour(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """For each sample, whether its nearest among the others is the float model's, or nearly tied with that one."""
    kept = np.ones(len(expected))
    for index in range(len(expected)) if len(expected) > 1 else ():
        true, seen = (np.delete(vectors @ vectors[index], index) for vectors in (expected, got))
        kept[index] = true.max() - true[seen.argmax()] <= TIE * abs(true.max() - true.mean())
    return kept

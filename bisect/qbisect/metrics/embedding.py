"""The metric of a model whose outputs are compared with each other, as in search and in face recognition."""

from collections.abc import Sequence

import numpy as np

from qbisect.metrics.drop.vectors import directions, unit
from qbisect.metrics.scoring import Rows
from qbisect.metrics.signal import Cosine
from qbisect_workers.tasks.probes import Outputs

WIDTH = 1024  # of a vector in a row; a wider one is folded, which keeps its distances roughly
NEIGHBOURS = 1000  # samples among which a nearest one is sought, so that the time grows linearly
TIE = 0.25  # of the way from a sample's nearest neighbour to its average one


class Embedding(Cosine):
    """The mean cosine of the pooled outputs or, if it is lower, the share of samples that keep their nearest neighbour.

    Embeddings often crowd in one direction, and then a high cosine says little about who is near to whom.
    """

    name, healthy, broken = "embedding", 0.99, 0.9
    tells = "embedding"

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = ([directions(array) for array in arrays] for arrays in (reference, outputs))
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


def _folded(vector: np.ndarray) -> np.ndarray:
    signs = np.random.default_rng(0).choice([-1, 1], len(vector))
    return unit(np.bincount(np.arange(len(vector)) % WIDTH, vector * signs, WIDTH))


def _keeps_neighbour(expected: np.ndarray, got: np.ndarray) -> np.ndarray:
    """For each sample, whether its nearest among the others is the float model's, or nearly tied with that one."""
    kept = []
    for block in np.array_split(np.arange(len(expected)), -(-len(expected) // NEIGHBOURS)):
        true, seen = (vectors[block] @ vectors[block].T for vectors in (expected, got))
        average = (true.sum(axis=1) - true.diagonal()) / max(len(block) - 1, 1)
        for table in (true, seen):
            np.fill_diagonal(table, -2)  # under any cosine
        nearest = true.max(axis=1)
        kept.append(nearest - true[np.arange(len(block)), seen.argmax(axis=1)] <= TIE * np.abs(nearest - average))
    return np.concatenate(kept)

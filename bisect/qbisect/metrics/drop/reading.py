"""How a model's outputs are read: its task, and the estimators that together let nothing hide."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.drop.protocol import DROP_PER_NOISE, Drops, Estimator, means
from qbisect.metrics.drop.values import nine_in_ten
from qbisect.metrics.parts import Part
from qbisect.metrics.rows import Rows
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

FEW_VALUES = 2  # so few may all be small by chance
SILENT = 1e-6  # of a usual sample's power: no sample counts as quieter than this
SPARSE = 0.1  # the same for a draw of samples, which may all be empty by chance


@dataclass(frozen=True)
class Reading:
    """A part of the outputs that no estimator judges in full needs HEALTHY_DB, and 20 dB in nine samples of ten."""

    task: str = "signal"
    estimators: tuple[Estimator, ...] = ()
    unread: frozenset[int] = frozenset()  # outputs that only carry a state, whose error shows in the others
    scores: frozenset[int] = frozenset()  # outputs of probabilities: a sample with small ones is not a quiet one
    shapes: tuple[tuple[int, ...], ...] = ()  # of the outputs, in one sample

    def tally(self, reference: Outputs, outputs: Outputs) -> list[float]:
        return [value for estimator in self.estimators for value in estimator.tally(reference, outputs)]

    def drops(self, rows: Rows, counts: np.ndarray) -> Drops:
        drops = {}
        for part, noise, signal in self._parts(rows):
            pooled_noise, pooled_signal = means(np.column_stack([noise, signal]), counts).T
            drops[part.label] = (
                self._weight(part) * pooled_noise / np.maximum(pooled_signal, SPARSE * (part.power or 1))
            )
            label = tr("the worst tenth of the samples in {part}", part=part.label)
            drops[label] = nine_in_ten(self._by_sample(part, noise, signal), counts)
        for estimator, table in self._tables(rows):
            for label, values in estimator.drops(table, counts).items():
                drops[label] = np.maximum(drops.get(label, 0), values)
        return drops

    def factor_error(self, rows: Rows, label: str) -> float:
        """Of the estimators whose drop has this label."""
        whole = np.ones((1, len(rows)))
        return max(
            (e.factor_error(table) for e, table in self._tables(rows) if label in e.drops(table, whole)), default=0
        )

    def loss(self, rows: Rows) -> np.ndarray:
        """In the unit of a noise power, in which HEALTHY_DB is the goal."""
        loss = np.zeros(len(rows))
        for part, noise, signal in self._parts(rows):
            loss += self._weight(part) * noise / (part.power or 1) + self._by_sample(part, noise, signal)
        return (loss + sum(estimator.loss(table) for estimator, table in self._tables(rows))) / DROP_PER_NOISE

    def _weight(self, part: Part) -> float:
        """A value or two that stand apart from the rest of their output are held to the goal of a channel."""
        return 1 if part.axis is not None and self._is_tiny(part) else DROP_PER_NOISE

    def _is_tiny(self, part: Part) -> bool:
        if not self.shapes:
            return False
        shape = self.shapes[part.output]
        share = 1 if part.axis is None else sum(stop - start for start, stop in part.spans) / shape[part.axis]
        return share * math.prod(shape) <= FEW_VALUES

    def _by_sample(self, part: Part, noise: np.ndarray, signal: np.ndarray) -> np.ndarray:
        usual = part.power or 1
        own = (signal > 0) & (part.output not in self.scores and not self._is_tiny(part))
        return noise / np.where(own, np.maximum(signal, SILENT * usual), usual)

    def _parts(self, rows: Rows) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        judged = self.unread.union(*(estimator.outputs for estimator in self.estimators))
        for part, noise, power in zip(rows.parts, rows.noise.T, rows.power.T, strict=True):
            if part.output not in judged:
                yield part, noise, power * part.useful

    def _tables(self, rows: Rows) -> Sequence[tuple[Estimator, np.ndarray]]:
        ends = np.cumsum([estimator.width for estimator in self.estimators], dtype=int)
        return list(zip(self.estimators, np.hsplit(rows.estimates, ends)[:-1], strict=True))

"""An estimator of the drop, for some of a model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect_workers.tasks.probes import Outputs

HEALTHY_DB = 30.0  # where no task tells more, a part of the outputs with this SQNR counts as a drop of GOAL_DROP
GOAL_DROP = 0.01  # it is also the noise power of a channel, a sample or a value that is off by a tenth
DROP_PER_NOISE = GOAL_DROP * 10 ** (HEALTHY_DB / 10)

Drops = dict[str, np.ndarray]  # by a few words on what is lost: a figure for each draw of samples


@dataclass(frozen=True)
class Estimator(ABC):
    """Its figures grow with the power of the error, and may pass 1. Its fields are plain values, for the cache."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[int, ...]:
        """Those that it judges in full, so that their SQNR does not matter."""

    @property
    @abstractmethod
    def width(self) -> int:
        """Of its tally."""

    @abstractmethod
    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        """Of one sample, on a worker."""

    @abstractmethod
    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        """From a tally for each sample. Each row of `counts` says how often each sample is drawn."""

    @abstractmethod
    def loss(self, table: np.ndarray) -> np.ndarray:
        """For each sample, about the drop that its error would cause in a usual sample."""

    def factor_error(self, table: np.ndarray) -> float:
        """The relative standard error that its drop has from the float examples. No draw of test samples shows it."""
        return 0.0


def means(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return counts @ table / counts.sum(axis=1, keepdims=True)


def rounded(values: np.ndarray) -> tuple[float, ...]:
    """As a field. The last digits of a float pass differ between machines, and must not change the cache's key."""
    return tuple(float(f"{value:.3g}") for value in np.ravel(values).tolist())

"""The time that models take on this CPU, in a default session on one thread, beside the float model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.evaluate.evaluator import Evaluator
from qbisect.samples.split import spaced
from qbisect_workers.tasks.probes import Probe, Whole
from qbisect_workers.tasks.timing import BATCH, Benchmark

NOISE = 0.03  # of the float model's time: how far a ratio may move in another process, however long it is timed
FASTER = 1 - NOISE


@dataclass(frozen=True)
class Timing:
    float_us: float
    ratios: tuple[float, ...]  # each model's time over the float model's


def time_beside(
    evaluator: Evaluator, float_model: Probe, models: Sequence[Probe], lines: Sequence[float] = ()
) -> Timing:
    """A last model whose ratio is close to one of the `lines` is timed for longer."""
    probes = tuple(replace(probe, as_written=False) for probe in (float_model, *models) if isinstance(probe, Whole))
    assert len(probes) > len(models), "only a whole model can be timed"
    (result,) = evaluator.executor.perform(
        [Benchmark(probes, spaced(evaluator.samples.steps or evaluator.samples.search, BATCH), (*lines,))]
    )
    seconds = result["seconds"]
    # Other programs only ever add time, so each sample's time is a low quantile of its rounds.
    usual = np.median(np.quantile(seconds[:, 0].reshape(-1, BATCH), 0.25, axis=0))
    return Timing(float(usual) * 1e6, tuple(np.median(seconds[:, 1:] / seconds[:, :1], axis=0).tolist()))

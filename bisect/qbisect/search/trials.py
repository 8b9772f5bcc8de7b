"""Trials: builds, measured on the search's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from qbisect.backends.protocols import Artefact, Backend, Faults, Toolchain
from qbisect.backends.simulation import Simulation
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.intervals import draws
from qbisect.job.options import Job
from qbisect.metrics.scoring import Metric, Rows
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import Move

EXCESS = 1.2  # a build with this much of the simulated loss has more than re-rolled rounding
GROSS = 2.0  # and with this much, even if few samples show it
CONFIDENCE = 0.95

Moves = tuple[Move, ...] | None  # None: the toolchain's own all int16


@dataclass(frozen=True, eq=False)
class Trial:
    moves: Moves
    artefact: Artefact
    rows: Rows | None = None  # None if the build failed
    score: float = -np.inf
    share: float = np.inf  # its loss, as a share of the simulated int8 model's
    faults: Faults = field(default_factory=Faults)
    guards: Recipe = field(default_factory=Recipe)  # that it was built with, besides its moves
    guarded: "Trial | None" = None  # for the user's model: the same with the guards against its faults
    quant: QuantModel | None = None  # that its moves change, where each build has its own weights


def measure_trials(evaluator: Evaluator, toolchain: Toolchain, built: Sequence[tuple[Moves, Artefact]]) -> list[Trial]:
    probes = [artefact.probe for _, artefact in built if artefact.probe]
    measured = iter(evaluator.rows(probes, reference=toolchain.reference))
    trials = []
    for moves, artefact in built:
        if artefact.probe:
            rows = next(measured)
            trials.append(Trial(moves, artefact, rows, evaluator.metric.score(rows), evaluator.share(rows)))
        else:
            trials.append(Trial(moves, artefact))
    return trials


def simulating(evaluator: Evaluator, backend: Backend) -> tuple[Toolchain, Trial]:
    """In place of a toolchain that may build nothing more, with the user's model as it measures it."""
    toolchain = Simulation(evaluator, backend)
    return toolchain, measure_trials(evaluator, toolchain, [((), toolchain.given())])[0]


def held_out_rows(evaluator: Evaluator, toolchain: Toolchain, trials: Sequence[Trial]) -> list[Rows]:
    probes = [trial.artefact.probe for trial in trials if trial.artefact.probe]
    return evaluator.rows(probes, evaluator.samples.holdout, toolchain.reference)


def is_clearly_worse(metric: Metric, built: Rows, simulated: Rows) -> bool:
    """Where a few outputs hold all the error, other rounding alone can make a build look faulty."""
    losses = np.stack([metric.loss(built), metric.loss(simulated)], axis=1)
    (own, usual), drawn = losses.sum(axis=0), draws(len(losses)) @ losses
    return bool(own > GROSS * usual or (own > EXCESS * usual and np.mean(drawn[:, 0] > drawn[:, 1]) > CONFIDENCE))


def is_too_slow(job: Job, trial: Trial, given: Trial) -> bool:
    limit, speed, usual = job.latency_limit, trial.artefact.speed, given.artefact.speed
    return bool(limit and speed and usual and speed.latency_us > limit.latency_us(usual.latency_us))

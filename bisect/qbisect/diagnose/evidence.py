"""Whether the samples can show anything. A good score on samples that cannot is no reason to trust a model."""

from collections.abc import Sequence

import numpy as np

from qbisect.diagnose.premises import Objection
from qbisect.errors import listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.samples.split import Split
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.surveys import Outline

LEAST_SAMPLES = 8
LEAST_SEARCHED, LEAST_HELD_OUT = 4, 2
SAME_VALUE = 1e-6  # relative; float32 rounds by a tenth of it


def lack_of_evidence(evaluator: Evaluator) -> Objection | None:
    """Why no score of these samples can be trusted, if there is a reason. Ask before any model is scored."""
    return _too_few(evaluator.samples) or _silent_outputs(evaluator)


def _too_few(samples: Split) -> Objection | None:
    searched = len({samples.scenes[sample] for sample in samples.search})
    more = tr("Give at least {least} different samples of real data. 32 or more are better.", least=LEAST_SAMPLES)
    if samples.distinct == 1 < samples.given:
        return Objection(tr("All {count} samples are identical, so they show too little.", count=samples.given), more)
    if samples.distinct < LEAST_SAMPLES:
        return Objection(tr("Too few different samples to judge the model: {count}.", count=samples.distinct), more)
    if samples.leaks:
        return Objection(
            tr("The held-out samples repeat the search's samples, so nothing checks the result."),
            tr("Give other samples with --holdout, or leave --holdout out."),
        )
    if samples.held_scenes < LEAST_HELD_OUT:
        return Objection(
            tr("Too few different held-out samples to check the result: {count}.", count=samples.held_scenes),
            tr("Give more samples with --holdout, or leave --holdout out."),
        )
    if searched < LEAST_SEARCHED:
        return Objection(tr("Too few different samples for the search: {count}.", count=searched), more)
    if samples.unrun:
        return Objection(
            tr("The stream is too long: its last {count} steps were not run.", count=samples.unrun),
            tr("Give a shorter stream."),
        )
    return None


def _silent_outputs(evaluator: Evaluator) -> Objection | None:
    search, held = evaluator.samples.search, evaluator.samples.holdout
    samples = (*search, *held)
    outlines = dict(
        zip(samples, evaluator.executor.perform([Outline(evaluator.subject, s) for s in samples]), strict=True)
    )
    if unsound := [evaluator.samples.names[sample] for sample, outline in outlines.items() if not outline["finite"]]:
        return Objection(
            tr("The float model gives NaN or infinity for {samples}.", samples=listing(unsound)),
            tr("Check how the samples are scaled, or end the model before a mask of -inf."),
        )
    remedy = tr("Check how the samples are scaled, and give samples that the model responds to.")
    if _alike([outlines[sample] for sample in search]):
        return Objection(tr("The float model gives the same, constant output for every sample of the search."), remedy)
    if _alike([outlines[sample] for sample in held]):
        return Objection(tr("The float model gives the same, constant output for every held-out sample."), remedy)
    return None


def _alike(outlines: Sequence[Arrays]) -> bool:
    values = np.stack([outline["values"] for outline in outlines])
    return bool((np.ptp(values, axis=0) <= SAME_VALUE * np.abs(values).max(axis=0)).all())

"""Whether the samples can show anything. A good score on samples that cannot is no reason to trust a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from qbisect.diagnose.premises import Objection
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.samples.split import Split, spaced
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import ModelError
from qbisect_workers.tasks.surveys import Outline

LEAST_SAMPLES = 8
LEAST_SEARCHED, LEAST_HELD_OUT = 4, 2
SAME_VALUE = 1e-6  # relative; float32 rounds by a tenth of it


def lack_of_evidence(evaluator: Evaluator) -> Objection | None:
    """Why no score of these samples can be trusted, if there is a reason. Ask before any model is scored."""
    return _too_few(evaluator.samples) or _silent_outputs(evaluator)


@contextmanager
def naming_unsound_samples(evaluator: Evaluator) -> Iterator[None]:
    """No score can be had where the float model itself gives no numbers. It takes a pass to say where that is."""
    try:
        yield
    except ModelError:
        names = evaluator.samples.names
        outlines = evaluator.executor.perform([Outline(evaluator.subject, sample) for sample in names])
        if unsound := [name for name, outline in zip(names.values(), outlines, strict=True) if not outline["finite"]]:
            raise InputError(
                f"The float model gives NaN or infinity for {listing(unsound)}. "
                "Check how the samples are scaled, or end the model before a mask of -inf."
            ) from None
        raise


def _too_few(samples: Split) -> Objection | None:
    searched = samples.count_scenes(samples.search)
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
    remedy = tr("Check how the samples are scaled, and give samples that the model responds to.")
    if _is_constant(evaluator, evaluator.samples.search):
        return Objection(tr("The float model gives the same, constant output for every sample of the search."), remedy)
    if _is_constant(evaluator, evaluator.samples.holdout):
        return Objection(tr("The float model gives the same, constant output for every held-out sample."), remedy)
    return None


def _is_constant(evaluator: Evaluator, samples: Sequence[str]) -> bool:
    def are_alike(some: Sequence[str]) -> bool:
        outlines = evaluator.executor.perform([Outline(evaluator.subject, sample) for sample in some])
        values = np.stack([outline["values"] for outline in outlines])
        return bool((np.ptp(values, axis=0) <= SAME_VALUE * np.abs(values).max(axis=0)).all())

    return are_alike(spaced(samples, 2)) and are_alike(samples)  # two mostly differ

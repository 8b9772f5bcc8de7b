"""The model as the user gave it: whether quantization can be blamed, and whether these samples can show anything."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.checkpoint import other_checkpoint
from qbisect.diagnose.evidence import lack_of_evidence
from qbisect.diagnose.findings import diagnose
from qbisect.diagnose.premises import Objection, disagreement, misfit
from qbisect.errors import InputError, listing
from qbisect.evaluate.accuracy import check_truth
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.model.recipe import Recipe
from qbisect.search.trials import Trial
from qbisect.wording import tr

MOST_RARE = 8
RARE = 2.0  # times the largest loss among the search's samples


@dataclass(frozen=True)
class Baseline:
    evaluator: Evaluator  # with any rare samples among the search's
    toolchain: Toolchain
    given: Trial
    objection: Objection | None  # to blaming quantization
    doubt: Objection | None  # that these samples can show a model to be good
    notes: tuple[str, ...]


def measure_baseline(inputs: Inputs, evaluator: Evaluator) -> Baseline:
    objection, doubt, notes = _find_objections(inputs, evaluator)
    evaluator = evaluator if objection or doubt else _with_rare_samples(evaluator)
    toolchain, samples = inputs.backend.toolchain(evaluator, inputs.pair), evaluator.samples
    evaluator.executor.progress.schedule(
        len(evaluator.quant.groups), len(samples.search), toolchain.budget * toolchain.effort
    )
    if toolchain.effort and not objection:  # its runtime is slow, and most models need the bisection
        evaluator.executor.speculate([partial(diagnose, evaluator, inputs.backend.all_int16(evaluator.quant))])
    given = measure_given(evaluator, toolchain)
    if not objection and given.rows:
        evaluator.metric.check_rows(given.rows)
        if inputs.truth:
            check_truth(evaluator, inputs.truth)
    doubt = doubt or _nothing_to_compare(evaluator, toolchain, given)
    return Baseline(evaluator, toolchain, given, objection, doubt, (*notes, *toolchain.notes))


def _with_rare_samples(evaluator: Evaluator) -> Evaluator:
    """The samples that the search leaves out run once. Any that go far worse than its own join it."""
    samples = evaluator.samples
    if not samples.others:
        return evaluator
    losses = evaluator.metric.loss(evaluator.rows([evaluator.simulated(Recipe())], samples.others)[0])
    worst = np.argsort(-losses, kind="stable")[:MOST_RARE]
    rare = [samples.others[at] for at in worst if losses[at] > RARE * evaluator.metric.loss(evaluator.int8).max()]
    others = tuple(sample for sample in samples.others if sample not in rare)
    return (
        evaluator.with_samples(replace(samples, search=(*samples.search, *rare), others=others)) if rare else evaluator
    )


def _find_objections(inputs: Inputs, evaluator: Evaluator) -> tuple[Objection | None, Objection | None, list[str]]:
    """An objection, a doubt and notes, before any model is scored."""
    doubt, samples, holdout = lack_of_evidence(evaluator), evaluator.samples, inputs.job.holdout
    objection, notes = inputs.source.check(inputs.pair, inputs.floats.values())
    objection = objection or misfit(evaluator, samples.search)
    if holdout and not objection and (objection := misfit(evaluator, samples.holdout)):
        objection = replace(objection, finding=f"{holdout.name}: {objection.finding}")
    if not (objection := objection or other_checkpoint(evaluator, inputs.pair)):
        objection, more = disagreement(evaluator, inputs.floats, bool(inputs.pair.is_source))
        notes = [*more, *notes]
    return objection, doubt or _unseen(inputs), notes


def measure_given(evaluator: Evaluator, toolchain: Toolchain) -> Trial:
    artefact = toolchain.given()
    assert artefact.probe
    return Trial(evaluator.quant, artefact, rows=evaluator.rows([artefact.probe], reference=toolchain.reference)[0])


def _nothing_to_compare(evaluator: Evaluator, toolchain: Toolchain, given: Trial) -> Objection | None:
    assert given.artefact.probe
    (held,) = evaluator.rows([given.artefact.probe], evaluator.samples.holdout, toolchain.reference)
    try:
        evaluator.metric.check_rows(held)
    except InputError:
        return Objection(
            tr("The float model finds nothing in the held-out samples."),
            tr("Give samples with objects in them with --holdout."),
        )
    return None


def _unseen(inputs: Inputs) -> Objection | None:
    if not inputs.pair.unseen:
        return None
    return Objection(
        tr(
            "The models are compared before their TopK, NMS or ArgMax. Behind that, {nodes} is quantized, which is "
            "not measured and may ruin the output.",
            nodes=listing(inputs.pair.unseen, 3),
        ),
        tr("Give --metric detections if the number of boxes is fixed. Or quantize again, with those nodes left out."),
    )

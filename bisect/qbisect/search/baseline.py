"""The model as the user gave it: whether quantization can be blamed, and whether these samples can show anything."""

from dataclasses import dataclass, replace

import numpy as np

from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.checkpoint import other_checkpoint
from qbisect.diagnose.evidence import lack_of_evidence
from qbisect.diagnose.premises import Objection, disagreement, misfit
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.model.recipe import Recipe
from qbisect.search.trials import Trial
from qbisect.wording import tr

MOST_RARE = 8
RARE = 2.0  # times the largest loss among the search's samples


@dataclass(frozen=True)
class Baseline:
    given: Trial
    objection: Objection | None  # to blaming quantization
    doubt: Objection | None  # that these samples can show a model to be good
    notes: tuple[str, ...]


def with_rare_samples(evaluator: Evaluator) -> Evaluator:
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


def find_objections(inputs: Inputs, evaluator: Evaluator) -> tuple[Objection | None, Objection | None, list[str]]:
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


def nothing_to_compare(evaluator: Evaluator, toolchain: Toolchain) -> Objection | None:
    try:
        evaluator.metric.check_rows(
            evaluator.rows([toolchain.reference], evaluator.samples.holdout, toolchain.reference)[0]
        )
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

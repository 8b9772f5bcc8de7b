"""The model as the user gave it: whether quantization can be blamed, and whether anything is wrong."""

from dataclasses import dataclass, replace

from qbisect.backends.horizon.pipeline_check import check_pipeline
from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.evidence import lack_of_evidence
from qbisect.diagnose.premises import Objection, disagreement, misfit
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.metrics.scoring import Rows
from qbisect.search.goal import Goal
from qbisect.search.trials import EXCESS, Trial, held_out_rows, is_too_slow, measure_trials
from qbisect.wording import tr


@dataclass(frozen=True)
class Baseline:
    given: Trial
    objection: Objection | None  # to blaming quantization
    doubt: Objection | None  # that these samples can show a model to be good
    healthy: bool
    lucky: bool  # it meets the goal, and the only doubt is that this may be luck
    notes: tuple[str, ...]

    @property
    def needs_plan(self) -> bool:
        return not (self.objection or self.healthy)


def measure_baseline(inputs: Inputs, evaluator: Evaluator, toolchain: Toolchain) -> Baseline:
    doubt = lack_of_evidence(evaluator)
    objection, suspicions = check_pipeline(inputs.job, inputs.config, inputs.pair.inputs, inputs.floats.values())
    objection, notes, holdout = (
        objection or misfit(evaluator, evaluator.samples.search),
        list[str](),
        inputs.job.holdout,
    )
    if holdout and not objection and (objection := misfit(evaluator, evaluator.samples.holdout)):
        objection = replace(objection, finding=f"{holdout.name}: {objection.finding}")
    if not objection:
        objection, notes = disagreement(evaluator, inputs.floats)
    (given,) = measure_trials(evaluator, toolchain, [((), toolchain.given())])
    assert given.rows
    timed = toolchain.basis == "onnxruntime" or given.artefact.speed or (toolchain.budget and toolchain.repeats_given)
    if inputs.job.max_latency and not timed:
        raise InputError(
            "--max-latency needs the compiler's latency. Give --hb-config and --toolchain, or leave it out."
        )
    if not objection:
        evaluator.metric.check_rows(given.rows)
    goal, (held,) = Goal(inputs.job, evaluator), held_out_rows(evaluator, toolchain, [given])
    doubt = doubt or _nothing_to_compare(evaluator, held) or _unseen(inputs)
    slow = given.artefact.objection or is_too_slow(inputs.job, given, given)
    healthy = goal.suffices(given.rows) and goal.suffices(held) and not slow
    luck = goal.luck(given.rows, held) if healthy and not (objection or doubt) else None
    baseline = Baseline(given, objection, doubt or luck, healthy, bool(luck), (*notes, *suspicions, *toolchain.notes))
    if baseline.needs_plan and given.share > EXCESS:
        given = replace(given, faults=toolchain.faults(given.artefact))
        if given.faults.guards:
            (built,) = toolchain.build(evaluator.quant, [given.faults.guards])
            (guarded,) = measure_trials(evaluator, toolchain, [((), built)])
            given = replace(given, guarded=guarded)
        return replace(baseline, given=given)
    return baseline


def _nothing_to_compare(evaluator: Evaluator, held: Rows) -> Objection | None:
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
            "The models are compared before their TopK, NMS or ArgMax. Behind that, {nodes} puts several tensors on "
            "one scale, which is not measured and may ruin the output.",
            nodes=listing(inputs.pair.unseen, 3),
        ),
        tr("Give --metric detections if the number of boxes is fixed. Or quantize again, with those nodes left out."),
    )

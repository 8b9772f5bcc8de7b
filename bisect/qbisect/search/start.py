"""The recipe from which a round starts: all that costs nothing, or that the user asked for."""

import logging
from collections.abc import Sequence
from functools import partial

from qbisect import schema
from qbisect.diagnose.findings import Findings
from qbisect.metrics.scoring import Rows
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import WIDE, Format, Recipe, Step
from qbisect.remedies.protocol import Draft, Move, Remedy, preview_samples
from qbisect.samples.split import spaced
from qbisect.search.trials import Moves, Trials

LOG = logging.getLogger(__name__)
COMPARED = 16  # samples. Two choices are compared on the same ones, so few will do.
CLEARLY = 0.75  # of the first choice's loss. A preview cannot tell a smaller difference from luck.
WORST = 0.1  # of the error
REPAIR_ROUNDS = 3
REVEALING = 0.5  # after a round that leaves less of the error than this, smaller faults may show


def with_repairs(trials: Trials, recipe: Recipe, remedies: Sequence[Remedy], findings: Findings) -> Recipe:
    for _ in range(REPAIR_ROUNDS):
        before = trials.drafts.of(recipe)[0]
        for remedy in remedies:
            draft = trials.drafts.of(recipe)[0]
            if new := remedy.repair(findings.on(draft.evaluator), draft.backend):
                old = (f for step in recipe.steps_of(remedy.name) for f in step.formats if f.tensor_id not in new.spans)
                recipe = recipe.choosing(remedy.name, Step(remedy.name, formats=new.formats.union(old)))
        after = trials.drafts.of(recipe)[0]
        if after is before or before.evaluator.share(after.evaluator.int8) > REVEALING:
            break
    return recipe


def with_first_choices(recipe: Recipe, remedies: Sequence[Remedy]) -> Recipe:
    for remedy in remedies:
        recipe = next(iter(_variants(recipe, remedy)), recipe)
    return recipe


def with_best_choices(trials: Trials, recipe: Recipe, remedies: Sequence[Remedy], findings: Findings) -> Recipe:
    """One remedy after the other tries its choices, side by side."""
    evaluator, recipe = trials.evaluator, with_first_choices(recipe, remedies)
    samples, lifted = evaluator.samples, _worst_raised(trials.drafts.given, findings)
    unseen = [sample for sample in samples.search if sample not in preview_samples(samples)]
    compared = spaced(unseen if len(unseen) >= COMPARED else samples.search, COMPARED)
    choosing = [remedy for remedy in remedies if len(remedy.choices()) > 1]

    def measured(variants: Sequence[Recipe]) -> list[Rows]:
        return trials.estimated([Recipe.union([variant, lifted]) for variant in variants], compared)

    for remedy in choosing[1:]:  # the first choices mostly stay
        evaluator.executor.ahead(partial(measured, _variants(recipe, remedy)[1:]))
    for remedy in choosing:
        variants = _variants(recipe, remedy)
        losses = [evaluator.metric.loss(rows).sum() for rows in measured(variants)]
        LOG.info("The choices of %s lose: %s", remedy.name, ", ".join(f"{loss:.3g}" for loss in losses))
        recipe = variants[losses.index(min(losses)) if min(losses) < CLEARLY * losses[0] else 0]
    return recipe


def _worst_raised(draft: Draft, findings: Findings) -> Recipe:
    """All choices score alike beside a quantizer that ruins the model, and any plan will treat that one."""
    rounded = (culprit for culprit in findings.culprits if culprit.cause == "rounding" and culprit.error > WORST)
    blamed = {c.tensor_id for c in (*rounded, *(c for c in findings.culprits if c.cause == "shared_scale"))}
    options = (o for o in draft.backend.int16_options(draft.quant) if any(q.tensor_id in blamed for q in o.quantizers))
    return Recipe.of(Format(q.tensor_id, draft.backend.wide, WIDE) for option in options for q in option.quantizers)


def _variants(recipe: Recipe, remedy: Remedy) -> list[Recipe]:
    steps = (None if choice is None else Step(remedy.name, choice) for choice in remedy.choices())
    return [recipe.choosing(remedy.name, step) for step in steps]


def earlier_plan(
    trials: Trials, base: Recipe, remedies: Sequence[Remedy], findings: Findings, earlier: schema.Result
) -> tuple[Recipe, Moves]:
    """The plan of a finished run, for this run's model. Its repairs, ranges and fits are made again."""
    used, known = {change.remedy for change in earlier.changes}, {remedy.name for remedy in remedies}
    base = with_repairs(trials, base, [remedy for remedy in remedies if remedy.name in used], findings)
    base = Recipe.union([base, Recipe.of(steps=(Step(s.remedy, s.choice) for s in earlier.steps if s.remedy in known))])
    draft = trials.drafts.of(base, preview=True)[0]
    wide = {each.tensor: each for each in earlier.overrides if each.bits >= WIDE and each.remedy in known}
    costs = {
        q.tensor_id: o.cost / len(o.quantizers) for o in draft.backend.int16_options(draft.quant) for q in o.quantizers
    }
    moves = (
        Move(Recipe.of([Format(each.tensor_id, was.remedy, was.bits, _span(was))]), costs.get(each.tensor_id, 1e-9))
        for each in _tensors(draft.quant)
        if (was := wide.get(each.tensor)) and (was.bits > each.qparams.bits or was.bits > WIDE)
    )
    return base, tuple(moves)


def _tensors(quant: QuantModel) -> list[Quantizer | Weight]:
    return [*quant.quantizers, *(weight for weight in quant.weights if not weight.feeder)]


def _span(override: schema.Override) -> tuple[float, float] | None:
    """Only a range that was the point of the move is kept."""
    return override.range if len(override.remedies) == 1 and override.remedy == "range" else None

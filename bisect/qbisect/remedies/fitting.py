"""Fitting the weights and biases to what the quantized layers before them compute."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.evaluate.fits import fit_layers
from qbisect.model.layers import find_layers
from qbisect.model.mixed import exact_values
from qbisect.model.recipe import Recipe
from qbisect.model.revision import noting, revised
from qbisect.remedies.protocol import Draft, Remedy, Stage
from qbisect.wording import tr
from qbisect_workers.fitting.layers import Step
from qbisect_workers.graph.edits import QuantParams, Swap
from qbisect_workers.graph.weights import Stored

REFIT, ROUNDING, BIAS = "refit", "rounding", "bias_correction"
STEPS: Mapping[str, Step] = {REFIT: "refit", ROUNDING: "rounding", BIAS: "bias"}
LEFT_BY_A_FIT = 0.25  # of each weight's rounding error, in a preview


@dataclass(frozen=True)
class Fitting(Remedy):
    """Three remedies that share one pass through the model. A choice lists those that it uses."""

    name, cures, changes_weights, stage = "fit", ("weights",), True, Stage.FIT
    allowed: tuple[str, ...] = tuple(STEPS)

    @property
    def names(self) -> tuple[str, ...]:
        return self.allowed

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        allowed = tuple(name for name in STEPS if name in names)
        return Fitting(allowed) if remakes and allowed else None

    def choices(self) -> Sequence[str | None]:
        """All that are allowed. Each layer's refit is checked on samples that it did not see."""
        return (",".join(self.allowed),)

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        evaluator, quant, names = draft.evaluator, draft.quant, recipe.choices(self.name)[0].split(",")
        every = list(find_layers(quant))
        if not (layers := [layer for layer in every if layer.tensor_id not in recipe.bits]):
            return draft
        own = {name for layer in layers for name in (layer.weights, layer.bias)}
        edits = [e for e in quant.edits(recipe) if not (isinstance(e, Swap) and quant.topology.origin(e.tensor) in own)]
        steps, mirrors = [STEPS[name] for name in names], evaluator.samples.mirrors
        samples = [each for sample in draft.samples for each in (sample, mirrors.get(sample)) if each]
        found = fit_layers(
            evaluator.executor, evaluator.catalog, evaluator.subject, edits, layers, steps, samples, every
        )
        quant = revised(quant, found, {each.tensor_id: _with(each.qparams, *found.pop(each.output)) for each in layers})
        for name in names:
            quant = noting(quant, name, (each.tensor_id for each in layers if each.bias or name != BIAS))
        return draft.on(quant)

    def preview(self, draft: Draft, recipe: Recipe) -> Draft:
        quant, names = draft.quant, recipe.choices(self.name)[0].split(",")
        draft = replace(draft, ends_shifts=BIAS in names)
        if names == [BIAS]:
            return draft
        nearer = Stored.of(quant.swaps)
        for weight in (weight for weight in quant.weights if not weight.feeder):
            exact = exact_values(quant, weight.tensor_id)
            nearer[weight.tensor_id] = exact + LEFT_BY_A_FIT * (quant.swaps[weight.tensor_id] - exact)
        return draft.on(replace(quant, swaps=nearer))

    def done(self, name: str) -> str:
        return {
            REFIT: tr(
                "The plan fits these weights again, so that they make up for the error in their quantized input."
            ),
            ROUNDING: tr("The plan rounds these weights so that their errors cancel."),
            BIAS: tr("The plan shifts this layer's bias against its mean error."),
        }[name]


def _with(qparams: QuantParams, scales: np.ndarray, zero_points: np.ndarray) -> QuantParams:
    return replace(qparams, scales=tuple(scales.tolist()), zero_points=tuple(zero_points.astype(int).tolist()))

"""Fitting the weights and biases to what the quantized layers before them compute."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.layers import find_layers
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.model.revision import noting, revised
from qbisect.remedies.refitting import BiasCorrection, Refit, Rounding
from qbisect_workers.fitting.layers import Step
from qbisect_workers.graph.edits import Swap
from qbisect_workers.tasks.fits import Fit

STEPS: Mapping[str, Step] = {Refit.name: "refit", Rounding.name: "rounding", BiasCorrection.name: "bias"}
PASSES = 8  # a fit's worth in inferences for each sample, for the progress bar
MOST_VALUES = 2**26  # of the largest layer's input and output on all samples, which one worker holds twice
FEWEST_SAMPLES = 4


def fitted(
    evaluator: Evaluator, recipe: Recipe, ways: Sequence[Sequence[str]], samples: Sequence[str]
) -> list[QuantModel]:
    """For each list of remedies, the quantized model whose float weights lie on their grids and suit this recipe."""
    quant = evaluator.quant
    layers = tuple(layer for layer in find_layers(quant) if layer.tensor_id not in recipe.bits)
    own = {name for layer in layers for name in (layer.weights, layer.bias)}
    edits = tuple(
        e for e in quant.edits(recipe) if not (isinstance(e, Swap) and quant.topology.origin(e.tensor) in own)
    )
    sizes = (sum(quant.topology.elements(name) or 1 for name in (layer.input, layer.output)) for layer in layers)
    samples = tuple(samples[: max(MOST_VALUES // max(sizes, default=1), FEWEST_SAMPLES)])
    tasks = {
        tuple(way): Fit(evaluator.subject, samples, edits, layers, tuple(STEPS[name] for name in way))
        for way in ways
        if way and layers
    }
    quants = {}
    for way, found in zip(tasks, evaluator.executor.perform(list(tasks.values()), PASSES * len(samples)), strict=True):
        qparams_by_id = {
            each.tensor_id: replace(each.qparams, scales=tuple(found.pop(each.output).tolist())) for each in layers
        }
        quants[way] = revised(quant, found, qparams_by_id)
        for name in way:
            tensor_ids = (each.tensor_id for each in layers if each.bias or name != BiasCorrection.name)
            quants[way] = noting(quants[way], name, tensor_ids)
    return [quants.get(tuple(way), quant) for way in ways]

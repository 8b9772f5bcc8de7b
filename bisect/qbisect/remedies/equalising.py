"""Scaling the channels between Convs so that each fills its quantizer's range (Nagel et al. 2019, SmoothQuant)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.channels import FIXED, number_channels
from qbisect.model.layers import find_layers
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe
from qbisect.model.revision import noting, revised
from qbisect.remedies.protocol import Draft, Remedy, Stage
from qbisect.wording import tr
from qbisect_workers.fitting.layers import Layer, rescaled_qparams
from qbisect_workers.tasks.fits import ChannelSpread

SAMPLES_IN_A_TASK = 8
MOST_GAIN = 256
ROUNDS = 3
UNSEEN = 2  # standard deviations of a Conv's output, which a channel may reach although its Relu hid that so far
SHORT_SIDE = 1 / 8  # of the long one: how far the dip of a HardSwish may grow, which all channels have alike
FITTED_NOISE = 0.25  # the part of the weights' rounding noise that is left after a fit


class Equalise(Remedy):
    name, cures, changes_weights, stage = "equalise", ("rounding",), True, Stage.RESCALE

    def choices(self) -> Sequence[str | None]:
        return "", None

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        quant = equalised(draft.evaluator, draft.samples)
        scaled = (each.tensor_id for each in quant.applied.formats if each.remedy == self.name)
        return replace(draft.on(quant), rescaled=draft.rescaled.union(scaled))

    def done(self, name: str) -> str:
        return tr("The plan scales its channels to similar ranges, and the next layer scales them back.")


def equalised(evaluator: Evaluator, samples: tuple[str, ...]) -> QuantModel:
    quant = evaluator.quant
    layers = [layer for layer in find_layers(quant) if layer.window and layer.may_rescale]
    numbers = {name: each for name, each in number_channels(quant.graph, layers).items() if (each != FIXED).any()}
    layers = [layer for layer in layers if layer.input in numbers or layer.output in numbers]
    if not layers:
        return quant
    names = {name for layer in layers for name in (layer.input, layer.output)} | quant.by_id.keys()
    spreads = channel_spreads(evaluator, sorted(names & numbers.keys()), samples)
    gains = _balanced(quant, layers, numbers, spreads, _room(quant, layers, numbers, spreads))
    constants, qparams_by_id = {}, {}
    for layer in layers:
        before = quant.topology.array(layer.weights)
        outputs = gains[numbers[layer.output]] if layer.output in numbers else np.ones(len(before))
        after = _by_input(layer, before) / _input_gains(layer, numbers, gains)
        after = after.reshape(len(before), -1) * outputs[:, None]
        constants[layer.weights], qparams_by_id[layer.tensor_id] = (
            after.reshape(before.shape),
            rescaled_qparams(layer, before, after),
        )
        if layer.bias:
            constants[layer.bias] = quant.topology.array(layer.bias) * outputs
    scaled = (tensor_id for tensor_id in quant.by_id if tensor_id in numbers and (gains[numbers[tensor_id]] > 1).any())
    return noting(revised(quant, constants, qparams_by_id), Equalise.name, scaled) if (gains > 1).any() else quant


def channel_spreads(evaluator: Evaluator, tensors: Sequence[str], samples: tuple[str, ...]) -> dict[str, np.ndarray]:
    shares = (samples[first : first + SAMPLES_IN_A_TASK] for first in range(0, len(samples), SAMPLES_IN_A_TASK))
    origins = {name: evaluator.quant.topology.origin(name) for name in tensors}
    tasks = [ChannelSpread(evaluator.subject, some, tuple(sorted({*origins.values()}))) for some in shares]
    found = evaluator.executor.perform(tasks, SAMPLES_IN_A_TASK)
    return {name: np.concatenate([each[origin] for each in found]).astype(float) for name, origin in origins.items()}


def _variance(spread: np.ndarray) -> np.ndarray:
    return np.maximum(spread[:, 3].mean(axis=0) - spread[:, 2].mean(axis=0) ** 2, 0)


def _room(
    quant: QuantModel, layers: Sequence[Layer], numbers: Mapping[str, np.ndarray], spreads: Mapping[str, np.ndarray]
) -> np.ndarray:
    """For each channel, the gain at which it reaches as far as the widest one that shares a quantizer with it."""
    count = max(each.max() for each in numbers.values()) + 1
    room, unseen = np.full(count, float(MOST_GAIN)), np.zeros(count)
    for layer in (layer for layer in layers if layer.output in numbers):
        np.maximum.at(unseen, numbers[layer.output], UNSEEN * np.sqrt(_variance(spreads[layer.output])))
    unseen[FIXED] = 0
    for linked in quant.linked_quantizers:
        tensor_ids = [quantizer.tensor_id for quantizer in linked if quantizer.tensor_id in spreads]
        if not tensor_ids:
            continue
        # (samples, 2, channels): how far the values go below zero, and above
        sides = np.maximum(
            np.concatenate([spreads[tensor_id][:, :2] for tensor_id in tensor_ids], axis=2) * [[-1], [1]], 0
        )
        sides = sides.max(axis=1, keepdims=True) if linked[0].qparams.symmetric else sides
        channels = np.concatenate([numbers[tensor_id] for tensor_id in tensor_ids])
        reach = sides.max(axis=0) + sides.std(axis=0)
        producer = quant.producer(quant.by_id[tensor_ids[0]])
        if producer and producer.op_type == "Relu":
            reach[-1] = np.maximum(reach[-1], np.minimum(unseen[channels], reach[-1].max()))
        ends = np.maximum(reach.max(axis=1, keepdims=True), SHORT_SIDE * reach.max())
        with np.errstate(all="ignore"):
            np.fmin.at(room, channels, np.fmin.reduce(ends / reach))
        room[channels[reach.max(axis=0) == 0]] = 1
    room[FIXED] = 1
    return room


def _balanced(
    quant: QuantModel,
    layers: Sequence[Layer],
    numbers: Mapping[str, np.ndarray],
    spreads: Mapping[str, np.ndarray],
    room: np.ndarray,
) -> np.ndarray:
    """A gain shrinks a channel's rounding noise, and swells that of the weights which read it: find the least sum."""
    gains = np.ones(len(room))
    for _ in range(ROUNDS):
        own, swelling = np.zeros(len(room)), np.zeros(len(room))
        for layer in (layer for layer in layers if layer.input in numbers):
            weights, variance = _by_input(layer, quant.topology.array(layer.weights)), _variance(spreads[layer.input])
            powers = np.square(weights, dtype=float).sum(axis=(1, 3)).ravel()
            signal = powers @ variance or 1
            quantizer = _feeder(quant, layer)
            np.add.at(own, numbers[layer.input], powers * (quantizer.qparams.step if quantizer else 0) ** 2 / signal)
            if weights.shape[2] > 1:  # or each output's scale follows its only input
                steps = np.abs(weights / _input_gains(layer, numbers, gains)).max(axis=(2, 3)) / layer.limits[1]
                noise = np.repeat(np.square(steps).sum(axis=1), weights.shape[2]) * weights.shape[3] * variance
                np.add.at(swelling, numbers[layer.input], FITTED_NOISE * noise / signal)
        best = np.divide(own, swelling, out=np.full(len(room), np.inf), where=swelling > 0) ** 0.25
        gains = np.clip(best, 1, np.maximum(room, 1))
    return gains


def _feeder(quant: QuantModel, layer: Layer) -> Quantizer | None:
    name = layer.input
    while name not in quant.by_id and name in quant.topology.producers:
        name = quant.topology.producers[name].input[0]
    return quant.by_id.get(name)


def _by_input(layer: Layer, weights: np.ndarray) -> np.ndarray:
    """(groups, outputs, inputs, taps)"""
    assert layer.window
    return weights.reshape(layer.window.groups, len(weights) // layer.window.groups, weights.shape[1], -1)


def _input_gains(layer: Layer, numbers: Mapping[str, np.ndarray], gains: np.ndarray) -> np.ndarray | float:
    assert layer.window
    return gains[numbers[layer.input]].reshape(layer.window.groups, 1, -1, 1) if layer.input in numbers else 1.0

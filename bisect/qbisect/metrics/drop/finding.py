"""Finding a model's task from its outputs. A wrong task could hide a loss, so an unsure one is left as `signal`."""

import math
import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from qbisect.metrics.detectors import Detector, find_detector
from qbisect.metrics.detectors.protocol import CONFIDENT, are_probabilities, images_of, softmax
from qbisect.metrics.detectors.tables import Table
from qbisect.metrics.drop.classes import class_table, of_classes
from qbisect.metrics.drop.objects import of_objects
from qbisect.metrics.drop.protocol import Estimator
from qbisect.metrics.drop.reading import Reading
from qbisect.metrics.drop.values import of_values
from qbisect.metrics.drop.vectors import of_vectors
from qbisect.metrics.examples import SQUASHING_OPS, Examples
from qbisect.metrics.logits import EXACT
from qbisect.model.graphs import LEARNED_OPS

Told = Literal["detector", "classifier", "segmenter", "embedding"] | None  # by the metric or by the labels
Found = tuple[str, Sequence[Estimator]] | None

LINEAR_OPS = {*LEARNED_OPS, "Add", "BatchNormalization", "GlobalAveragePool", "Mul", "ReduceMean", "Upsample"}
LEAST_CLASSES = 5  # among fewer, a winner that stands out may be chance
LARGEST_LOGIT = 100.0
ALIKE = 5.0  # the spreads of the logits of classes differ by less than this factor
VOCABULARY = 1000
LEAST_WIDTH = 16  # of an embedding
MASK_STRIDE = 8  # a coarser output is more likely a detector's head


def find_reading(examples: Examples, told: Told = None) -> Reading:
    finders = {"detector": _detector, "classifier": _classes, "segmenter": _segmenter, "embedding": _embedding}
    if told:
        found = finders[told](examples, True)
    else:
        found = next(filter(None, (find(examples, False) for find in finders.values())), None)
    task, estimators = found or ("signal", [])
    outputs = range(len(examples.shapes))
    # A decoder's cache and its attention weights are what its logits were computed from.
    inner = {
        i for i, name in enumerate(examples.names) if task == "decoder" and (_is_cache(name) or "attentions" in name)
    }
    carried = examples.unread.union(inner)
    unread = carried if len(carried) < len(outputs) else frozenset()
    judged = unread.union(*(estimator.outputs for estimator in estimators))
    others = [index for index in outputs if index not in judged]
    squashed = (index for index in others if examples.last_ops(index) & SQUASHING_OPS)
    scores = frozenset(i for i in squashed if all(are_probabilities(each[i]) for each in examples.outputs))
    estimators = (*estimators, *(of_values(examples, index) for index in others))
    return Reading(task, estimators, unread, scores, tuple(examples.shapes))


def _detector(examples: Examples, told: bool) -> Found:
    detector = find_detector(examples) if told or examples.size else None
    if not detector or not (told or _shows_objects(examples, detector)):
        return None
    return "detector", [of_objects(examples, detector)]


def _shows_objects(examples: Examples, detector: Detector) -> bool:
    """Many tables read as boxes. Real ones lie all over the image, and stay at their anchors or are mostly empty."""
    assert examples.size
    found = [detector.candidates(images_of(outputs)[0]) for outputs in examples.alike(8).outputs]
    corners, scores = np.stack([each.corners for each in found]), np.stack([each.scores for each in found])
    if not scores.max() > CONFIDENT or np.median(scores) > 1 - CONFIDENT:  # the last: a class for the background
        return False
    if not isinstance(detector, Table):
        return True
    centres, sizes = (corners[..., :2] + corners[..., 2:]) / 2 / examples.size, corners[..., 2:] - corners[..., :2]
    filled = corners.any(axis=2)
    sound = (sizes > 0).all(axis=2) & (np.abs(centres - 0.5) < 0.6).all(axis=2)
    if not filled.any() or sound[filled].mean() < 0.9 or centres[filled].std(axis=0).min() < 0.1:
        return False
    anchored = len(found) > 1 and centres.var(axis=0).mean() < centres.var(axis=1).mean() / 4
    return bool(anchored or np.mean(scores < CONFIDENT) > 0.8)


def _classes(examples: Examples, told: bool) -> Found:
    """On the last axis of a vector or of a sequence."""
    axes = {
        index: int(np.argmax(shape)) if len(shape) > 3 else -1
        for index, shape in enumerate(examples.shapes)
        if shape and (len(shape) < 4 or math.prod(shape[1:]) == max(shape))
    }
    axes = {i: axis for i, axis in axes.items() if examples.shapes[i][axis] > 1 and _may_hold_classes(examples, i)}
    sure = [index for index, axis in axes.items() if _holds_classes(examples, index, axis)]
    if not (chosen := sure or list(axes)[:told]):
        return _segmenter(examples, True) if told else None
    task, shape = "classifier", examples.shapes[chosen[0]]
    if examples.takes_tokens and (shape[-1] >= VOCABULARY or any(map(_is_cache, examples.names))):
        task = "decoder"
    elif len(shape) == 3 and math.prod(shape[:2]) > 1 and _has_blank(examples, chosen[0]):
        task = "ctc"
    return task, [of_classes(examples, index, axes[index], task) for index in chosen]


def _is_cache(name: str) -> bool:
    return name.startswith("present")


def _has_blank(examples: Examples, index: int) -> bool:
    winners = np.concatenate([each[index].argmax(-1).ravel() for each in examples.outputs])
    commonest = np.bincount(winners).argmax()
    return commonest in (0, examples.shapes[index][-1] - 1) and np.mean(winners == commonest) > 1 / 3


def _segmenter(examples: Examples, told: bool) -> Found:
    maps = [i for i, shape in enumerate(examples.shapes) if len(shape) > 2 and _may_hold_classes(examples, i)]
    axes = {index: examples.mask_axis(index) for index in maps}
    sure = [i for i in maps if _covers_the_image(examples, i, axes[i]) and _holds_classes(examples, i, axes[i])]
    chosen = sure or maps[:told]
    return ("segmenter", [of_classes(examples, i, axes[i], "segmenter") for i in chosen]) if chosen else None


def _covers_the_image(examples: Examples, index: int, axis: int | None) -> bool:
    sides = [size for at, size in enumerate(examples.shapes[index]) if at not in (0, axis) and size > 1]
    if not examples.size or len(sides) != 2:
        return False
    across, down = np.divide(examples.size, sides[::-1])
    return bool(abs(np.log(across / down)) < 0.1 and across <= MASK_STRIDE)


def _may_hold_classes(examples: Examples, index: int) -> bool:
    return index not in examples.unread and not examples.holds_whole_numbers(index)


def _holds_classes(examples: Examples, index: int, axis: int | None) -> bool:
    """Whether the output is a Softmax's, a Sigmoid's mask, or logits."""
    if axis is not None and not examples.is_fixed(index, axis):
        return False
    table = np.concatenate([class_table(each[index], axis, 1 << 17) for each in examples.outputs], dtype=float)
    if not table.size:
        return False
    if axis is None:
        decided = np.mean(np.abs(table - 0.5) > 0.4) > 0.8 and table.max() > 0.5
        return examples.last_ops(index) == {"Sigmoid"} and bool(decided)
    shares = table if table.min() >= 0 else np.exp(np.minimum(table, 1))
    if np.abs(shares.sum(axis=1) - 1).max() < EXACT or "logits" in examples.name(index).lower():
        return True
    if not examples.last_ops(index) <= LINEAR_OPS or table.min() >= 0 or np.abs(table).max() > LARGEST_LOGIT:
        return False
    if table.shape[1] < LEAST_CLASSES or len(set(table.argmax(axis=1))) < 2:
        return False
    confidence = softmax(table).max(axis=1).mean()
    if examples.takes_tokens and table.shape[1] >= VOCABULARY:
        return bool(confidence > 0.1)
    ranked, spreads = np.sort(table, axis=1), np.subtract(*np.quantile(table, [0.75, 0.25], axis=0))
    alike = spreads.max() < ALIKE * np.median(spreads) < ALIKE**2 * np.quantile(spreads, 0.1)
    # The winner of plain Gaussian values leads by under half their deviation.
    leads = np.median((ranked[:, -1] - ranked[:, -2]) / np.maximum(ranked[:, :-1].std(axis=1), 1e-9))
    return bool(alike and leads > 1 and confidence > 1 / 3)


def _embedding(examples: Examples, told: bool) -> Found:
    def is_embedding(index: int) -> bool:
        shape, name = examples.shapes[index], examples.name(index).lower()
        if len(shape) not in (2, 3) or shape[-1] < LEAST_WIDTH:
            return False
        if len(shape) == 3:
            return examples.takes_tokens and bool(re.search("hidden_state|embed", name))
        lengths = np.concatenate([np.linalg.norm(each[index], axis=1) for each in examples.outputs])
        return bool(re.search("embed|pooler", name) or np.abs(lengths - 1).max(initial=0) < EXACT)

    outputs = [index for index in range(len(examples.shapes)) if _may_hold_classes(examples, index)]
    chosen = [index for index in outputs if is_embedding(index)] or outputs[:told]
    return ("embedding", [of_vectors(examples, index) for index in chosen]) if chosen else None

"""Mean average precision as COCO defines it: over classes, and over IoUs from 0.5 to 0.95, at 101 recalls."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.boxes import Boxes, areas, iou, shared_areas
from qbisect.samples.labels import Objects

IOUS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
RIGHT, WRONG, IGNORED = 1, 0, -1


@dataclass(frozen=True)
class Ranking:
    """The detections of one class in all images, best first."""

    images: np.ndarray
    outcomes: np.ndarray  # [IoU, detection]
    objects: np.ndarray  # how many each image has


def rankings(found: Sequence[Boxes], truths: Sequence[Objects]) -> list[Ranking]:
    """For each class that the labels have. The boxes of each image come best first."""
    outcomes = np.hstack([_outcomes(boxes, truth) for boxes, truth in zip(found, truths, strict=True)])
    images = np.repeat(np.arange(len(found)), [len(boxes) for boxes in found])
    classes = np.concatenate([boxes.classes for boxes in found])
    order = np.argsort(-np.concatenate([boxes.scores for boxes in found]), kind="stable")
    counted = [truth.classes[~truth.crowds] for truth in truths]
    ranked = []
    for kind in np.unique(np.concatenate(counted)):
        own = order[classes[order] == kind]
        ranked.append(Ranking(images[own], outcomes[:, own], np.array([np.sum(each == kind) for each in counted])))
    return ranked


def average_precisions(ranked: Sequence[Ranking], counts: np.ndarray) -> np.ndarray:
    """[draw, IoU]: the mean over the classes that a draw has. `counts` says how often each holds each image."""
    sums, classes = np.zeros((len(counts), len(IOUS))), np.zeros((len(counts), 1))
    for ranking in ranked:
        objects, copies = (counts @ ranking.objects)[:, None], counts[:, ranking.images]
        classes += objects > 0
        for at, outcomes in enumerate(ranking.outcomes):
            if (hits := outcomes == RIGHT).any():
                right, seen = copies[:, hits].cumsum(axis=1), (copies * (outcomes != IGNORED)).cumsum(axis=1)[:, hits]
                best_from = np.maximum.accumulate((right / np.maximum(seen, 1))[:, ::-1], axis=1)[:, ::-1]
                reached = np.searchsorted(RECALLS, right / np.maximum(objects, 1), "right")
                sums[:, at] += (best_from * np.diff(reached, prepend=0)).sum(axis=1) / len(RECALLS)
    return np.divide(sums, classes, out=np.full_like(sums, np.nan), where=classes > 0)


def _outcomes(boxes: Boxes, truth: Objects) -> np.ndarray:
    """Each box takes the free object that it overlaps most. Failing that, it is ignored if it lies in a crowd."""
    alike = boxes.classes[:, None] == truth.classes
    overlaps = iou(boxes.corners, truth.corners) * alike * ~truth.crowds
    inside = shared_areas(boxes.corners, truth.corners) / np.maximum(areas(boxes.corners), 1e-12)[:, None]
    outcomes = np.where((inside * alike * truth.crowds).max(axis=1, initial=0) >= IOUS[:, None], IGNORED, WRONG)
    free = np.ones((len(IOUS), len(truth.classes)), bool)
    for index in np.flatnonzero(overlaps.max(axis=1, initial=0) >= IOUS[0]):
        offered = overlaps[index] * free
        taken = offered.max(axis=1) >= IOUS
        free[taken, offered.argmax(axis=1)[taken]] = False
        outcomes[taken, index] = RIGHT
    return outcomes

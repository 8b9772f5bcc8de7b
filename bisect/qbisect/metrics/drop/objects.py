"""A detector's loss of mAP. The float model's score of a box stands for the chance that the box is right.

Quantization costs mAP in three ways: boxes change places in the ranking, they get another class, and their edges move.
Each cost is an expectation over the unknown truth, so it is smooth, and it grows with the square of a small error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.boxes import Boxes, iou
from qbisect.metrics.detectors import Detector
from qbisect.metrics.detectors.protocol import images_of
from qbisect.metrics.drop.protocol import DROP_PER_NOISE, Drops, Estimator, rounded
from qbisect.metrics.examples import Examples
from qbisect.metrics.parts import FLOAT_ROUNDING, PROBABILITY
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

PLAUSIBLE = 0.05  # boxes with a lower score add almost nothing to mAP
MOST_WATCHED = 256
SAME_OBJECT = 0.5  # the IoU from which two boxes show one object
# COCO's detectors have a mAP of about two thirds of their mAP at IoU 0.5. That puts the mean IoU of a right box at 0.8.
USUAL_IOU = 0.8
EDGE_ERROR = (1 - USUAL_IOU) / 4  # of the float model against the truth, as a share of the box's size
WORTHLESS_IOU = 0.475  # over IoU 0.5 to 0.95, what a box adds to mAP falls along a line that ends here
SCORE_VARIANCE = 1 / 12  # of a probability that uses all of 0..1


@dataclass(frozen=True)
class Objects(Estimator):
    """Columns: what the boxes are worth, what is lost of that, then the noise of each extra channel on the objects."""

    detector: Detector
    usual: float  # what the boxes of a sample are worth
    variances: tuple[float, ...]  # of each extra channel, beyond what the place of its box explains

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.detector.outputs

    @property
    def width(self) -> int:
        return 2 + len(self.variances)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        images = zip(images_of(reference), images_of(outputs), strict=True)
        return np.sum([self._compare(*image) for image in images], axis=0)

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        sums = counts @ table
        # A few samples may show no object, and a stray box in them is no reason to say that all is lost.
        shares = sums[:, 1:] / np.maximum(sums[:, :1], self.usual)
        drops = {tr("the boxes and their scores"): shares[:, 0]}
        if self.variances:
            extra, worst = shares[:, 1:], shares[:, 1:].mean(axis=0).argmax()
            drops[tr("the channels beside the boxes, such as masks or keypoints")] = DROP_PER_NOISE * extra.mean(axis=1)
            drops[tr("channel {index} of those beside the boxes", index=worst)] = extra.max(axis=1)
        return drops

    def loss(self, table: np.ndarray) -> np.ndarray:
        return (table[:, 1] + DROP_PER_NOISE * table[:, 2:].sum(axis=1) / max(len(self.variances), 1)) / self.usual

    def _compare(self, reference: Outputs, outputs: Outputs) -> np.ndarray:
        expected, got = self.detector.candidates(reference), self.detector.candidates(outputs)
        ours, theirs = _nearest(expected, got) if self.detector.end_to_end else _same_anchors(expected, got)
        wanted, found = _padded(expected)[ours], _padded(got)[theirs]
        weights = self._weights(wanted, np.maximum(wanted.scores, found.scores))
        worth = weights * _worth(wanted.scores)
        sums = [worth.sum(), weights @ _lost(wanted, found)]
        if not self.variances:
            return np.array(sums)
        both = (ours >= 0) & (theirs >= 0)
        errors = self.detector.extras(outputs)[theirs[both]] - self.detector.extras(reference)[ours[both]]
        return np.concatenate([sums, worth[both] @ np.square(errors, dtype=float) / self.variances])

    def _weights(self, boxes: Boxes, scores: np.ndarray) -> np.ndarray:
        """A smooth NMS: the anchors that show one object share one vote, by their scores."""
        if self.detector.end_to_end:
            return np.ones(len(boxes))
        corners = boxes.corners.astype(np.float32)
        rivals = (iou(corners, corners) > SAME_OBJECT) & (boxes.classes[:, None] == boxes.classes)
        np.fill_diagonal(rivals, True)
        return scores**2 / (rivals @ scores**2)


def of_objects(examples: Examples, detector: Detector) -> Objects:
    worth = np.mean([Objects(detector, 1, ()).tally(each, each)[0] for each in examples.outputs])
    usual = rounded(np.maximum(worth, _worth(np.array(PLAUSIBLE))))[0]
    return Objects(detector, usual, rounded(_extra_variances(examples, detector)) if detector.extra else ())


def _extra_variances(examples: Examples, detector: Detector) -> np.ndarray:
    """Keypoints follow their box all over the image. What counts is where they lie in it."""
    places, extras = [], []
    for image in (image for outputs in examples.outputs for image in images_of(outputs)):
        boxes = detector.candidates(image)
        best = np.argsort(-boxes.scores, kind="stable")[: np.clip(np.sum(boxes.scores > PLAUSIBLE), 8, MOST_WATCHED)]
        places.append(np.column_stack([np.ones(len(best)), boxes.corners[best, :2] + boxes.corners[best, 2:]]))
        extras.append(detector.extras(image)[best])
    known, values = np.concatenate(places), np.concatenate(extras, dtype=float)
    left = (values - known @ np.linalg.lstsq(known, values, rcond=None)[0]).var(axis=0)
    left = np.where(left > np.square(FLOAT_ROUNDING * np.abs(values).max(axis=0)), left, np.square(values).mean(axis=0))
    are_scores = (values.min(axis=0) >= 0) & (values.max(axis=0) <= PROBABILITY) & (detector.unit == (1, 1))
    return np.where(are_scores | (left == 0), SCORE_VARIANCE, left)


def _worth(scores: np.ndarray) -> np.ndarray:
    """What a box adds to mAP: its chance to be right, times the precision at its rank, about the root of that."""
    return scores**1.5


def _lost(wanted: Boxes, found: Boxes) -> np.ndarray:
    # An error e in a score ranks the box among others whose chance is e off, which costs half the square of e.
    ranking = 2 * np.maximum(wanted.scores, found.scores) * np.square(np.sqrt(found.scores) - np.sqrt(wanted.scores))
    # The float model's own edges are off, with a Laplace distribution. A small shift is as likely to help as to harm.
    sizes = np.maximum(wanted.corners[..., 2:] - wanted.corners[..., :2], 1e-6)
    shifts = np.abs(found.corners - wanted.corners) / np.concatenate([sizes, sizes], axis=-1)
    overlap = (shifts + EDGE_ERROR * np.expm1(-shifts / EDGE_ERROR)).sum(axis=-1)
    moved = -np.expm1(-overlap / (USUAL_IOU - WORTHLESS_IOU))
    # A faint box that changes its class was near a tie, and a sure one was not.
    renamed = (wanted.classes != found.classes) * np.minimum(wanted.scores, 1) ** 3
    return ranking + _worth(np.minimum(wanted.scores, found.scores)) * np.maximum(moved, renamed)


def _watched(scores: np.ndarray) -> np.ndarray:
    some = np.flatnonzero(scores > PLAUSIBLE)
    return some[np.argsort(-scores[some], kind="stable")[:MOST_WATCHED]]


def _same_anchors(expected: Boxes, got: Boxes) -> tuple[np.ndarray, np.ndarray]:
    watched = _watched(np.maximum(expected.scores, got.scores))
    return watched, watched


def _nearest(expected: Boxes, got: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Where rows change places: pairs of boxes that show one object, and -1 for the partner of a box that has none."""
    overlaps = iou(expected.corners, got.corners)
    costs = np.abs(expected.scores[:, None] - got.scores) - overlaps + (expected.classes[:, None] != got.classes)
    costs[~(overlaps >= SAME_OBJECT)] = np.inf
    pairs = []
    for ours in _watched(expected.scores):
        theirs = costs[ours].argmin() if np.isfinite(costs[ours]).any() else -1
        pairs.append((ours, theirs))
        if theirs >= 0:
            costs[ours], costs[:, theirs] = np.inf, np.inf
    for theirs in np.setdiff1d(_watched(got.scores), [pair[1] for pair in pairs]):
        pairs.append((costs[:, theirs].argmin() if np.isfinite(costs[:, theirs]).any() else -1, theirs))
    first, second = np.array(pairs, int).reshape(-1, 2).T
    return first, second


def _padded(boxes: Boxes) -> Boxes:
    """With a last box of score 0, for the index -1."""
    scores = np.append(np.maximum(boxes.scores, 0), 0)
    return Boxes(np.vstack([boxes.corners, np.zeros(4)]), scores, np.append(boxes.classes, 0))

"""A detector's loss of mAP. The float model's score of a box stands for the chance that the box is right.

Quantization costs mAP in three ways: boxes change their rank, they get another class, and their edges move.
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
SHARPNESS = 8  # of the smooth NMS: anchors whose scores are within an eighth of each other are near a tie
SAME_OBJECT = 0.5  # the IoU from which two boxes show one object
# The errors of an edge, as shares of the box's size.
LABEL_ERROR = 0.03  # two people's boxes around one object have an IoU of about 0.88
USUAL_ERROR = (
    0.05  # COCO's detectors have a mAP of two thirds of that at IoU 0.5, so a right box has an IoU of about 0.8
)
IOU_SPAN = 0.5  # mAP is a mean over IoU 0.5 to 0.95, so a box loses its worth over this span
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
        expected, got = (self.detector.chances(each) for each in (reference, outputs))
        ours, theirs = _nearest(expected, got) if self.detector.end_to_end else _same_anchors(expected, got)
        worth, lost = worth_and_loss(_padded(expected)[ours], _padded(got)[theirs], self.detector.end_to_end)
        sums = [worth.sum(), lost.sum()]
        if not self.variances:
            return np.array(sums)
        both = (ours >= 0) & (theirs >= 0)
        errors = self.detector.extras(outputs)[theirs[both]] - self.detector.extras(reference)[ours[both]]
        return np.concatenate([sums, worth[both] @ np.square(errors, dtype=float) / self.variances])


def of_objects(examples: Examples, detector: Detector) -> Objects:
    worth = np.mean([Objects(detector, 1, ()).tally(each, each)[0] for each in examples.outputs])
    usual = rounded(np.maximum(worth, PLAUSIBLE**2))[0]
    return Objects(detector, usual, rounded(_extra_variances(examples, detector)) if detector.extra else ())


def _extra_variances(examples: Examples, detector: Detector) -> np.ndarray:
    """Keypoints follow their box all over the image. What counts is where they lie in it."""
    places, extras = [], []
    for image in (image for outputs in examples.outputs for image in images_of(outputs)):
        boxes = detector.chances(image)
        best = np.argsort(-boxes.scores, kind="stable")[: np.clip(np.sum(boxes.scores > PLAUSIBLE), 8, MOST_WATCHED)]
        places.append(np.column_stack([np.ones(len(best)), boxes.corners[best, :2] + boxes.corners[best, 2:]]))
        extras.append(detector.extras(image)[best])
    known, values = np.concatenate(places), np.concatenate(extras, dtype=float)
    left = (values - known @ np.linalg.lstsq(known, values, rcond=None)[0]).var(axis=0)
    left = np.where(left > np.square(FLOAT_ROUNDING * np.abs(values).max(axis=0)), left, np.square(values).mean(axis=0))
    are_scores = (values.min(axis=0) >= 0) & (values.max(axis=0) <= PROBABILITY) & (detector.unit == (1, 1))
    return np.where(are_scores | (left == 0), SCORE_VARIANCE, left)


class _Rivals:
    """The pairs of anchors that show one object."""

    def __init__(self, boxes: Boxes, end_to_end: bool) -> None:
        same = (iou(boxes.corners, boxes.corners) > SAME_OBJECT) & (boxes.classes[:, None] == boxes.classes)
        self.ones, self.others = np.nonzero(same & ~np.eye(len(boxes), dtype=bool) & (not end_to_end))
        self._count = len(boxes)

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each anchor, from a value for each pair."""
        return np.bincount(self.ones, values, self._count)


def worth_and_loss(wanted: Boxes, found: Boxes, end_to_end: bool) -> tuple[np.ndarray, np.ndarray]:
    """What each float box adds to mAP, and what its quantized partner loses of that."""
    rivals = _Rivals(wanted, end_to_end)
    sizes = np.tile(np.maximum(wanted.corners[:, 2:] - wanted.corners[:, :2], 1e-6), 2)
    stronger, weaker = np.maximum(wanted.scores, found.scores), np.minimum(wanted.scores, found.scores)
    # A smooth NMS: the anchors of an object share one vote.
    power = stronger**SHARPNESS
    votes = power / (power + rivals.sums(power[rivals.others]))
    own = _own_errors(wanted, sizes, rivals)
    # A box adds its chance to be right at an IoU, times the precision at its rank, which is about the root of that.
    scale = votes * np.exp(-4 * own / IOU_SPAN) ** 1.5

    # A wrong score ranks a box among others with another chance. That costs the score times the divergence of the two.
    roots = [np.sqrt([boxes.scores, 1 - boxes.scores]) for boxes in (wanted, found)]
    ranking = 2 * stronger * np.square(roots[0] - roots[1]).sum(axis=0)
    # It also lets NMS keep a worse anchor, as noise lets a classifier pick a worse class.
    gains = np.log((found.scores + PLAUSIBLE) / (wanted.scores + PLAUSIBLE))
    swapped = SHARPNESS / 4 * rivals.sums(votes[rivals.others] * np.square(gains[rivals.ones] - gains[rivals.others]))
    # A small shift is as likely to help as to harm. This is what it adds to an own error of a Laplace distribution.
    shifts = np.abs(found.corners - wanted.corners) / sizes
    moved = (shifts + own[:, None] * np.expm1(-shifts / own[:, None])).sum(axis=1) / (IOU_SPAN * (1 - 4 * USUAL_ERROR))
    # A faint box that changes its class was near a tie, and a sure one was not.
    renamed = (wanted.classes != found.classes) * wanted.scores**3
    kept = np.exp(-moved - swapped) * (1 - renamed)
    return scale * wanted.scores**1.5, scale * (ranking + weaker**1.5 * (1 - kept))


def _own_errors(boxes: Boxes, sizes: np.ndarray, rivals: _Rivals) -> np.ndarray:
    """How far the float model's edges are off: as far as its anchors disagree. For a lone box, its score must tell."""
    apart = (np.abs(boxes.corners[rivals.others] - boxes.corners[rivals.ones]) / sizes[rivals.ones]).mean(axis=1)
    trust, lone = boxes.scores[rivals.others] ** 2, PLAUSIBLE**2
    return LABEL_ERROR + (rivals.sums(trust * apart) + lone * USUAL_ERROR * (1 - boxes.scores)) / (
        rivals.sums(trust) + lone
    )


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
    scores = np.append(boxes.scores.clip(0, 1), 0)
    return Boxes(np.vstack([boxes.corners, np.zeros(4)]), scores, np.append(boxes.classes, 0))

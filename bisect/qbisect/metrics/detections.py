"""The F1 and the mAP of a detector's boxes, with the float model's boxes as the truth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.boxes import Boxes, iou
from qbisect.metrics.detectors import Detector, layout_note, require_detector
from qbisect.metrics.detectors.protocol import CONFIDENT, images_of
from qbisect.metrics.drop.objects import PLAUSIBLE
from qbisect.metrics.examples import Examples
from qbisect.metrics.labels import Agreement
from qbisect.metrics.precision import average_precisions, rankings
from qbisect.metrics.scoring import Rows
from qbisect.metrics.truth import BestBoxes, boxes_in
from qbisect.samples.labels import Objects
from qbisect_workers.tasks.probes import Outputs

MATCH_IOU = 0.5


@dataclass(frozen=True)
class Detections(Agreement):
    name, tells = "detections", "detector"
    detector: Detector | None = None  # until it is fitted

    def fitted(self, examples: Examples) -> tuple[Agreement, list[str]]:
        detector = require_detector(examples, f"--metric {self.name}", "Use --metric auto, or a module:function.")
        return type(self)(detector), [layout_note(detector, examples)]

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        images = zip(images_of(reference), images_of(outputs), strict=True)
        return np.sum([self._compare(expected, output) for expected, output in images], axis=0)

    def score_loss(self, rows: Rows) -> np.ndarray:
        return rows.tally[:, 2]

    def _compare(self, reference: Outputs, outputs: Outputs) -> tuple[float, float, float, float]:
        assert self.detector
        expected, got = self.detector.candidates(reference), self.detector.candidates(outputs)
        wanted, found = self.detector.select(expected), self.detector.select(got)
        overlaps = iou(found.corners, wanted.corners) * (found.classes[:, None] == wanted.classes)
        matched = 0
        for row in overlaps:
            if row.size and row.max() >= MATCH_IOU:
                overlaps[:, row.argmax()] = 0
                matched += 1
        if self.detector.end_to_end:
            loss = (_loss_to_nearest(expected, got) + _loss_to_nearest(got, expected)) / 2
        else:
            watched = np.maximum(expected.scores, got.scores) > PLAUSIBLE
            loss = _losses(expected[watched], got[watched]).sum()
        return 2 * matched, len(wanted) + len(found), loss, len(wanted)


class MeanAp(Detections):
    """The float model's confident boxes are the truth. A tally holds both models' boxes in a batch's first image."""

    name = "map"

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        assert self.detector
        agreed, possible, loss, wanted = super().tally(reference, outputs)
        boxes = (BestBoxes(self.detector).row(reference, each, None) for each in (reference, outputs))
        return [agreed, possible, loss, *np.concatenate([*boxes]), wanted]

    def scores(self, rows: Rows) -> np.ndarray:
        return self.drawn(rows, np.eye(len(rows)))

    def drawn(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        expected, got = ([*map(boxes_in, table)] for table in np.hsplit(rows.tally[:, 3:-1], 2))
        sure = (boxes.best_first(CONFIDENT) for boxes in expected)
        truths = [Objects(boxes.corners, boxes.classes, np.zeros(len(boxes), bool)) for boxes in sure]
        scores = np.nan_to_num(average_precisions(rankings(got, truths), counts).mean(axis=1), nan=1)
        return np.where(counts @ rows.ruined > 0, 0, scores)

    def counted(self, rows: Rows) -> None:
        return None


def _losses(expected: Boxes, got: Boxes) -> np.ndarray:
    """Of each pair: the error of the score, and that of the centre and size, as shares of the size."""
    low, high = np.split(got.corners - expected.corners, 2, axis=-1)
    sizes = np.maximum(expected.corners[..., 2:] - expected.corners[..., :2], 1e-6)
    shifts = (np.square((low + high) / 2 / sizes) + np.square((high - low) / sizes)).sum(axis=-1)
    return np.square(got.scores - expected.scores) + np.minimum(shifts, 1) * expected.scores**2


def _loss_to_nearest(expected: Boxes, got: Boxes) -> float:
    """Where rows change places, each box is compared with the nearest of its class. One with none is lost whole."""
    watched = expected.best_first(PLAUSIBLE)
    column = Boxes(watched.corners[:, None], watched.scores[:, None], watched.classes[:, None])
    losses = np.where(column.classes == got.classes, _losses(column, got), np.inf)
    return np.minimum(losses.min(axis=1), watched.scores**2).sum()

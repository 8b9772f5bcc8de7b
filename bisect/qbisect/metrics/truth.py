"""Scores against true labels. Workers reduce each output to a prediction; the labels stay with the driver."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import numpy as np

from qbisect.job.functions import UserFunction
from qbisect.metrics.boxes import Boxes
from qbisect.metrics.detectors import Detector
from qbisect.metrics.detectors.protocol import FAINT, images_of
from qbisect.metrics.precision import average_precisions, rankings
from qbisect.samples.labels import Objects
from qbisect_workers.tasks.probes import Outputs, Scorer

NMS_IOU, MOST_BOXES = 0.65, 100  # as detectors are validated: faint boxes count too, and COCO takes 100 an image


@dataclass(frozen=True)
class BestClass:
    output: int

    def row(self, reference: Outputs, outputs: Outputs, beside: Outputs | None) -> np.ndarray:
        scores = outputs[self.output]
        return np.array([scores.argmax() if np.isfinite(scores).all() else -1], float)


@dataclass(frozen=True)
class BestBoxes:
    detector: Detector

    def row(self, reference: Outputs, outputs: Outputs, beside: Outputs | None) -> np.ndarray:
        """Corners, score and class of each box, then zeros."""
        table = np.zeros((MOST_BOXES, 6))
        if all(np.isfinite(output).all() for output in outputs):
            boxes = self.detector.select(self.detector.candidates(images_of(outputs)[0]), FAINT, NMS_IOU, MOST_BOXES)
            table[: len(boxes)] = np.column_stack([boxes.corners, boxes.scores, boxes.classes])
        return table.ravel()


def boxes_in(row: np.ndarray) -> Boxes:
    """From a row of BestBoxes."""
    table = row.reshape(-1, 6)
    return Boxes(table[:, :4], table[:, 4], table[:, 5].astype(int))[table[:, 4] > 0]


@dataclass(frozen=True, eq=False)
class Labelled(ABC):
    name: ClassVar[Literal["top1", "map"]]
    predictor: Scorer
    chance: float  # a float model that scores no more has labels that do not fit it

    @property
    @abstractmethod
    def samples(self) -> tuple[str, ...]:
        """Those that have a label."""

    @abstractmethod
    def figures(self, samples: Sequence[str], predictions: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        """For each draw of these samples, from the predictor's row for each. The main one is `value`."""


@dataclass(frozen=True, eq=False)
class TrueClasses(Labelled):
    name = "top1"
    classes: Mapping[str, int]

    @property
    def samples(self) -> tuple[str, ...]:
        return tuple(self.classes)

    def figures(self, samples: Sequence[str], predictions: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        right = predictions[:, 0] == [self.classes[sample] for sample in samples]
        return {"value": counts @ right / counts.sum(axis=1)}


@dataclass(frozen=True, eq=False)
class TrueBoxes(Labelled):
    name = "map"
    objects: Mapping[str, Objects]
    frames: Mapping[str, np.ndarray]  # where each image lies in the model's input: left, top, right, bottom

    @property
    def samples(self) -> tuple[str, ...]:
        return tuple(self.objects)

    def figures(self, samples: Sequence[str], predictions: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
        found = []
        for sample, boxes in zip(samples, map(boxes_in, predictions), strict=True):
            low, high = np.split(self.frames[sample], 2)
            shares = (boxes.corners - np.tile(low, 2)) / np.tile(high - low, 2)
            found.append(Boxes(shares.clip(0, 1), boxes.scores, boxes.classes))
        by_iou = average_precisions(rankings(found, [self.objects[sample] for sample in samples]), counts)
        return {"value": by_iou.mean(axis=1), "map50": by_iou[:, 0]}


@dataclass(eq=False)
class UserScore:
    """The user's `evaluate(names, outputs)`."""

    name: ClassVar[Literal["custom"]] = "custom"
    function: UserFunction
    samples: tuple[str, ...]
    outputs: tuple[int, ...]  # of the compared ones: those that the user's model gives
    sign: int = 0  # -1 if lower is better. 0 until `check_truth` has found it.
    spoilt_by: float = 0.0  # how much worse the score of wrong outputs is
    known: dict[tuple[str, tuple[str, ...]], np.ndarray] = field(default_factory=dict)  # by model and samples


Truth = Labelled | UserScore

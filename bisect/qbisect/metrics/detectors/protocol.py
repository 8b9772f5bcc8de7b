"""A detector: how one model's outputs become boxes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qbisect.metrics.boxes import Boxes
from qbisect.metrics.examples import Size
from qbisect_workers.tasks.probes import Outputs

CONFIDENT, NMS_IOU = 0.25, 0.45
FAINT = 0.001  # no use is made of a box under this score, and nearly all are
MOST_CANDIDATES, MOST_BOXES = 3000, 1000
ROUNDING = 0.001  # by which a probability may pass 0..1


@dataclass(frozen=True, kw_only=True)
class Detector(ABC):
    name: ClassVar[str]
    # An end-to-end model picks its boxes itself: they need no NMS, and a little noise changes their order.
    end_to_end: ClassVar[bool] = False

    classes: int | None  # None if the outputs do not tell
    extra: int = 0  # channels beside the boxes and the scores: mask weights, keypoints, an angle
    unit: Size = (1, 1)  # in pixels, where the model gives boxes as shares of its input
    assumed: bool = False  # the outputs fit another layout too

    @abstractmethod
    def candidates(self, outputs: Outputs) -> Boxes:
        """A box for each anchor, from the outputs for one image, without their batch axis."""

    @property
    @abstractmethod
    def outputs(self) -> tuple[int, ...]:
        """Those that it reads."""

    def chances(self, outputs: Outputs) -> Boxes:
        """The candidates, with the chance that each is right as its score."""
        return self.candidates(outputs)

    def extras(self, outputs: Outputs) -> np.ndarray:
        """[anchors, extra], from the same outputs as `candidates`."""
        raise NotImplementedError

    def detect(self, outputs: Outputs, image: int = 0) -> Boxes:
        """The confident boxes in one image of a batch, best first, in pixels of the model's input."""
        return self.select(self.candidates(images_of(outputs)[image]))

    def select(
        self, candidates: Boxes, above: float = CONFIDENT, overlap: float = NMS_IOU, most: int = MOST_BOXES
    ) -> Boxes:
        ranked = candidates.best_first(above)
        return ranked[:most] if self.end_to_end else ranked[:MOST_CANDIDATES].suppressed(overlap, most)


def images_of(outputs: Outputs) -> list[Outputs]:
    """The outputs for each image of a batch. One without a batch axis, such as a count, is handed on whole."""
    batch = next(len(output) for output in outputs if output.ndim > 2)
    return [[out[image] if out.shape[:1] == (batch,) else out for out in outputs] for image in range(batch)]


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def are_probabilities(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= -ROUNDING and values.max(initial=0) <= 1 + ROUNDING)


def best_classes(table: np.ndarray, bound: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's highest value and its column. Rows whose score has a faint upper `bound` get zeros, to save time."""
    likely = bound > FAINT
    values, classes, rows = np.zeros(len(table)), np.zeros(len(table), int), table[likely]
    values[likely], classes[likely] = rows.max(axis=1), rows.argmax(axis=1)
    return values, classes


def cells(rows: int, columns: int) -> np.ndarray:
    """The x and y of each cell of a grid, row by row."""
    return np.indices((rows, columns), np.float32)[::-1].reshape(2, -1).T

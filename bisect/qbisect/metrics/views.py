"""Outputs as a person would look at them: boxes, a mask, the top classes, or else some of the values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.detectors import find_detector
from qbisect.metrics.examples import Examples, Size
from qbisect.metrics.scoring import Metric
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.probes import Outputs

MOST_BOXES, TOP_CLASSES, VALUES = 50, 5, 60
LEAST_BOX_PX = 4  # other tables can be read as boxes too, but not as boxes of any size
MASK_SIDE = 320
MASK_STRIDE = 4  # a coarser output is more likely a detector's head
OF_ANY_TASK = ("auto", "sqnr", "cosine")  # these metrics do not say what the model does, so its shapes must

Views = list[np.ndarray] | None  # one for each model; None if the outputs are not of this kind


@dataclass(frozen=True)
class Viewer:
    """Runs on the workers. The float model comes first, and decides the kind. A batch shows its first item."""

    metric: Metric
    size: Size | None  # of the input, if it is an image

    def view(self, outputs: Sequence[Outputs]) -> Arrays:
        """`kind`, and an array for each model under its index."""
        sound = [[_sound(*pair) for pair in zip(outputs[0], each, strict=True)] for each in outputs]
        kinds = {"boxes": self._boxes, "mask": self._masks, "classes": self._classes, "values": _values}
        for kind, look in kinds.items():
            if views := look(sound):
                return {"kind": np.array(kind)} | {str(index): view for index, view in enumerate(views)}
        return {}

    def _boxes(self, models: Sequence[Outputs]) -> Views:
        """A row for each box: left, top, right and bottom as shares of the image, the score and the class."""
        told = self.metric.tells == "detector" or self.metric.task == "detector"
        if not self.size or not (told or self.metric.name in OF_ANY_TASK):
            return None
        detector = getattr(self.metric, "detector", None) or find_detector(Examples(models[:1], self.size))
        if not detector:
            return None
        found = [detector.detect(each)[:MOST_BOXES] for each in models]
        sides = found[0].corners[:, 2:] - found[0].corners[:, :2]
        if not told and not (sides.size and np.median(sides) >= LEAST_BOX_PX):
            return None
        return [np.column_stack([b.corners / np.tile(self.size, 2), b.scores, b.classes]) for b in found]

    def _masks(self, models: Sequence[Outputs]) -> Views:
        """The class of each pixel, where 0 is the background."""
        for index, expected in enumerate(models[0]):
            if (axis := self._channel_axis(expected)) is not None:
                planes = [np.moveaxis(np.atleast_3d(each[index][0]), axis, 0) for each in models]
                step = -(-max(planes[0].shape[1:]) // MASK_SIDE)
                if len(planes[0]) > 1:
                    return [plane[:, ::step, ::step].argmax(axis=0) for plane in planes]
                threshold = 0.5 if _are_probabilities(planes[0]) else 0.0
                return [(plane[0, ::step, ::step] > threshold).astype(np.uint8) for plane in planes]
        return None

    def _channel_axis(self, output: np.ndarray) -> int | None:
        """Of one item of an output that is a mask."""
        if not self.size or output.ndim not in (3, 4) or not output.size:
            return None
        shape, told = np.atleast_3d(output[0]).shape, self.metric.name in ("mask", "top1")
        # Without being told, only probabilities are a mask: a depth map or a restored image has the same shape.
        is_mask = told or (self.metric.name in OF_ANY_TASK and _are_mask_probabilities(output))
        for axis, (rows, columns) in ((0, shape[1:]), (2, shape[:2])):
            across, down = self.size[0] / columns, self.size[1] / rows
            if is_mask and abs(np.log(across / down)) < 0.1 and (told or across <= MASK_STRIDE):
                return axis
        return None

    def _classes(self, models: Sequence[Outputs]) -> Views:
        """A row for each of the best classes: its index and its output value."""
        expected = models[0][0]
        fits = expected.ndim > 1 and len(expected) and 1 < expected[0].size == max(expected.shape[1:])
        guessed = self.metric.name in OF_ANY_TASK and self.size and len(models[0]) == 1
        if not (fits and (guessed or self.metric.name == "top1")):
            return None
        rows = [each[0][0].ravel() for each in models]
        return [np.stack([best := np.argsort(-row, kind="stable")[:TOP_CLASSES], row[best]], axis=1) for row in rows]


def _values(models: Sequence[Outputs]) -> Views:
    """Of the output that the second model harms most. Half are the most wrong, as a sparse output is mostly zeros."""
    pairs = [(index, out, models[1][index] - out) for index, out in enumerate(models[0]) if out.size]
    if not pairs:
        return None
    index, expected, error = max(pairs, key=lambda pair: np.linalg.norm(pair[2]) / (np.linalg.norm(pair[1]) or 1))
    spaced = np.linspace(0, expected.size - 1, VALUES // 2).astype(int)
    places = np.union1d(spaced, np.argsort(-np.abs(error).ravel())[: VALUES // 2])
    return [each[index].ravel()[places] for each in models]


def _sound(expected: np.ndarray, output: np.ndarray) -> np.ndarray:
    """As in the scores, an output that lost its shape or its numbers has lost all of its signal."""
    usable = output.shape == expected.shape and np.isfinite(output).all()
    return output.astype(np.float32, copy=False) if usable else np.zeros(expected.shape, np.float32)


def _are_probabilities(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _are_mask_probabilities(output: np.ndarray) -> bool:
    """Most pixels of a mask are decided, which those of an image in 0..1 are not."""
    return _are_probabilities(output) and bool(np.mean(np.abs(output - 0.5) > 0.4) > 0.8)

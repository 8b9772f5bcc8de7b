"""Detectors that give a table: a row for each anchor or query, with the box in its first four columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import permutations

import numpy as np

from qbisect.errors import InputError
from qbisect.metrics.boxes import Boxes, around
from qbisect.metrics.detectors.protocol import (
    CONFIDENT,
    Detector,
    are_probabilities,
    best_classes,
    cells,
    images_of,
    sigmoid,
    softmax,
)
from qbisect.metrics.examples import Examples, Size
from qbisect_workers.tasks.probes import Outputs

STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))
MOST_QUERIES = 1000
LARGEST_SHARE = 4.0  # a box in shares of the input may reach past its edge; one in pixels reaches much further
LEAST_PLACE = 0.02  # boxes lie all over the input. Columns that stay near zero are something else, such as classes.

Sources = tuple[tuple[int, bool], ...]  # the outputs that make a table, side by side, and whether each is transposed


@dataclass(frozen=True, kw_only=True)
class Table(Detector):
    sources: Sources
    has_corners: bool = False  # in place of centre and size

    def candidates(self, outputs: Outputs) -> Boxes:
        table = _table(outputs, self.sources)
        scores = table[:, 4 : table.shape[1] - self.extra]
        return Boxes(self.corners(table[:, :4]) * np.tile(self.unit, 2), *self.scored(scores))

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(index for index, _ in self.sources)

    def extras(self, outputs: Outputs) -> np.ndarray:
        return _table(outputs, self.sources)[:, -self.extra :]

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        return boxes if self.has_corners else around(boxes[:, :2], boxes[:, 2:])

    def scored(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return best_classes(columns, columns.max(axis=1))


class Yolov8(Table):
    name = "yolov8"


class Yolov5(Table):
    name = "yolov5"

    def scored(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        objectness = columns[:, 0]
        if columns.shape[1] == 1:
            return objectness, np.zeros(len(columns), int)
        scores, classes = best_classes(columns[:, 1:], objectness)
        return scores * objectness, classes


@dataclass(frozen=True, kw_only=True)
class Yolox(Yolov5):
    """Its boxes are an offset from a cell, and the logarithm of a size, both in strides."""

    name = "yolox"
    size: Size
    strides: tuple[int, ...]

    def corners(self, boxes: np.ndarray) -> np.ndarray:
        origins, strides = _grid(self.size, self.strides)
        if len(boxes) != len(origins):
            raise InputError("The boxes of YOLOX can be read at one input size only. Give samples of one size.")
        return around((boxes[:, :2] + origins) * strides, np.exp(np.minimum(boxes[:, 2:], 10)) * strides)


@dataclass(frozen=True, kw_only=True)
class RtDetr(Table):
    name, end_to_end = "rtdetr", True
    logits: bool = False

    def scored(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().scored(sigmoid(columns) if self.logits else columns)


class Detr(Table):
    """Its last class stands for no object."""

    name, end_to_end = "detr", True

    def scored(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().scored(softmax(columns)[:, :-1])


class EndToEnd(Table):
    name, end_to_end = "end2end", True

    def scored(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return columns[:, 0], columns[:, 1].round().astype(int)


def find_tables(examples: Examples) -> Iterator[Detector]:
    """Each way to read the outputs as a table, the most likely first."""
    for sources in _arrangements(examples.shapes):
        tables = [_table(image, sources) for outputs in examples.outputs for image in images_of(outputs)]
        yield from _readings(np.concatenate(tables), len(tables[0]), sources, examples.size)


def _readings(table: np.ndarray, anchors: int, sources: Sources, size: Size | None) -> Iterator[Detector]:
    boxes, columns = table[:, :4], table[:, 4:]
    filled = boxes[boxes.any(axis=1)]  # the rest is padding
    if filled.size and np.median(np.abs(filled[:, :2])) < LEAST_PLACE:
        return
    has_corners = not filled.size or bool((filled[:, 2:] > filled[:, :2]).all(axis=1).mean() > 0.95)
    in_shares = bool(np.abs(boxes).max() < LARGEST_SHARE)
    unit = size if size and in_shares else (1, 1)
    strides = next((each for each in STRIDES if size and len(_grid(size, each)[0]) == anchors), None)
    width = columns.shape[1]
    count = next((index for index, column in enumerate(columns.T) if not are_probabilities(column)), width)

    if count and width > 1 and (columns[:, 1] == np.abs(columns[:, 1].round())).all():
        # With centre and size, a column of 0 or 1 may be a class's score. Then the order of the rows tells.
        best_first = anchors <= MOST_QUERIES and (np.diff(columns[:, 0].reshape(-1, anchors)) <= 0).all()
        if has_corners or count == 1 or best_first:
            yield EndToEnd(classes=None, extra=width - 2, unit=unit, sources=sources, has_corners=has_corners)
    # Offsets from a cell are small, and often negative. The centre of a box hardly ever is.
    undecoded = not has_corners and bool((boxes[:, :2] < 0).mean() > 0.05)
    queries = in_shares and not undecoded and not strides and anchors <= MOST_QUERIES
    if not count:
        if len(sources) == 2 and in_shares:
            rtdetr = RtDetr(classes=width, unit=unit, sources=sources, logits=True)
            detr = Detr(classes=width - 1, unit=unit, sources=sources)
            mostly_empty = width > 1 and np.mean(columns.argmax(axis=1) == width - 1) > 0.5
            # Under a sigmoid, most queries have no class above zero.
            yield from (detr, rtdetr) if mostly_empty and np.median(columns[:, -1]) > 0 else (rtdetr, detr)
        return

    extra = width - count
    rtdetr = RtDetr(classes=count, extra=extra, unit=unit, sources=sources, has_corners=has_corners)
    yolov8 = Yolov8(classes=count, extra=extra, unit=unit, sources=sources, has_corners=has_corners)
    yolov5 = Yolov5(classes=max(count - 1, 1), extra=extra, unit=unit, sources=sources, has_corners=has_corners)
    yolox = []
    if size and strides:
        yolox = [Yolox(classes=yolov5.classes, extra=extra, sources=sources, size=size, strides=strides)]
    if undecoded:
        yield from yolox
        return
    if queries:
        yield rtdetr
    objectness = len(sources) == 1 and count > 1 and _has_objectness(columns[:, :count])
    if objectness is None:  # so go by the axis order that each of the two is exported in
        yield replace(yolov8 if sources[0][1] else yolov5, assumed=True)
    yield from (yolov5, yolov8) if objectness else (yolov8, yolov5)
    yield from (rtdetr, *yolox)


def _has_objectness(scores: np.ndarray) -> bool | None:
    """Whether the first column says that there is an object, or is one class among others. None if that is open.

    Class scores that depend on an object are never trained on the background, so they are high there.
    """
    first, rest = scores[:, 0], scores[:, 1:].max(axis=1)
    if first.min() == 1 or np.median(rest) > max(0.02, 20 * np.median(first)):
        return True
    fired = np.maximum(first, rest) > CONFIDENT
    if np.median(rest) > 0.003 or not fired.any():
        return None
    return bool(np.mean(np.minimum(first, rest)[fired] > 0.05) > 0.5)


def _arrangements(shapes: list[tuple[int, ...]]) -> Iterator[Sources]:
    """Boxes with their scores and class numbers apart; boxes with their class scores apart; or all in one output."""
    batch = next((shape[0] for shape in shapes if len(shape) > 2), None)
    batched = {index: shape for index, shape in enumerate(shapes) if shape[:1] == (batch,)}
    views = {
        (index, transposed): shape[:0:-1] if transposed else shape[1:]
        for index, shape in batched.items()
        if len(shape) == 3 and all(shape)
        for transposed in sorted((False, True), reverse=shape[1] < shape[2])
    }
    for boxes, (rows, width) in views.items():
        if width == 4:
            columns = [(index, False) for index, shape in batched.items() if shape[1:] in ((rows,), (rows, 1))]
            yield from ((boxes, *pair) for pair in permutations(columns, 2))
            yield from ((boxes, other) for other, size in views.items() if other[0] != boxes[0] and size[0] == rows)
    yield from ((source,) for source, (_, width) in views.items() if width > 4)


def _table(outputs: Outputs, sources: Sources) -> np.ndarray:
    parts = [outputs[index].T if transposed else outputs[index] for index, transposed in sources]
    return (np.column_stack(parts) if len(parts) > 1 else parts[0]).astype(np.float32, copy=False)


@cache
def _grid(size: Size, strides: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The cell and the stride of each anchor."""
    levels = [cells(math.ceil(size[1] / stride), math.ceil(size[0] / stride)) for stride in strides]
    return np.concatenate(levels), np.repeat(strides, [len(level) for level in levels])[:, None]

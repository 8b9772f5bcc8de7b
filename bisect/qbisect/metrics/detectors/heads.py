"""Detectors that give their raw heads: feature maps with a cell for each anchor, in NCHW or NHWC."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qbisect.metrics.boxes import Boxes, around
from qbisect.metrics.detectors.protocol import Detector, are_probabilities, best_classes, cells, sigmoid, softmax
from qbisect.metrics.examples import Examples
from qbisect_workers.tasks.probes import Outputs

BOX_WIDTHS = (64, 68, 4)  # four sides, as 16 or 17 bins each (DFL), or as plain distances
BACKGROUND = -2.0  # most cells hold no object, so their score's logit is under this
# YOLOv5's default width and height of each anchor, by stride. Raw outputs do not hold them.
ANCHORS = {
    8: ((10, 13), (16, 30), (33, 23)),
    16: ((30, 61), (62, 45), (59, 119)),
    32: ((116, 90), (156, 198), (373, 326)),
}


@dataclass(frozen=True)
class Map:
    """Some channels of one output."""

    output: int
    axis: int  # of the channels, counting the batch axis
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self, outputs: Outputs) -> np.ndarray:
        """[rows, columns, channels], of one image."""
        return np.moveaxis(outputs[self.output], self.axis - 1, -1)[..., self.start : self.stop]

    def values(self, examples: Examples) -> np.ndarray:
        return np.moveaxis(examples.joined(self.output), self.axis, -1)[..., self.start : self.stop]


@dataclass(frozen=True, kw_only=True)
class Yolov8Raw(Detector):
    name = "yolov8-raw"
    levels: tuple[tuple[int, Map, Map], ...]  # the stride, the boxes and the classes
    others: tuple[tuple[Map, ...], ...] = ()  # of each level: the extra channels
    logits: bool

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(each.output for maps in (*(level[1:] for level in self.levels), *self.others) for each in maps)

    def extras(self, outputs: Outputs) -> np.ndarray:
        return np.vstack(
            [np.dstack([each.read(outputs) for each in maps]).reshape(-1, self.extra) for maps in self.others]
        )

    def candidates(self, outputs: Outputs) -> Boxes:
        corners, columns = [], []
        for stride, boxes, classes in self.levels:
            grid = boxes.read(outputs)
            bins = grid.reshape(-1, 4, len(boxes) // 4)
            reach = softmax(bins) @ np.arange(bins.shape[2], dtype=np.float32) if bins.shape[2] > 1 else bins[..., 0]
            corners.append((np.tile(cells(*grid.shape[:2]) + 0.5, 2) + reach * [-1, -1, 1, 1]) * stride)
            columns.append(classes.read(outputs).reshape(-1, len(classes)))
        table = np.concatenate(columns)
        scores = sigmoid(table.max(axis=1)) if self.logits else table.max(axis=1)
        return Boxes(np.concatenate(corners), scores, best_classes(table, scores)[1])


@dataclass(frozen=True, kw_only=True)
class Yolov5Raw(Detector):
    name = "yolov5-raw"
    levels: tuple[tuple[int, Map], ...]  # by stride
    logits: bool

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(head.output for _, head in self.levels)

    def extras(self, outputs: Outputs) -> np.ndarray:
        return np.vstack([head.read(outputs).reshape(-1, len(head) // 3)[:, -self.extra :] for _, head in self.levels])

    def candidates(self, outputs: Outputs) -> Boxes:
        squash = sigmoid if self.logits else np.asarray
        corners, scores, classes = [], [], []
        for stride, head in self.levels:
            grid = head.read(outputs)
            table = grid.reshape(-1, len(head) // 3)
            own = squash(table[:, :5]).reshape(-1, 3, 5)
            centres = (2 * own[..., :2] - 0.5 + cells(*grid.shape[:2])[:, None]) * stride
            corners.append(around(centres, np.square(2 * own[..., 2:4]) * ANCHORS[stride]).reshape(-1, 4))
            best, chosen = best_classes(table[:, 5 : table.shape[1] - self.extra], own[..., 4].ravel())
            scores.append(own[..., 4].ravel() * squash(best))
            classes.append(chosen)
        return Boxes(*map(np.concatenate, (corners, scores, classes)))


@dataclass(frozen=True, kw_only=True)
class FastestDet(Detector):
    """One map of objectness, four raw numbers of a box, and classes after a softmax."""

    name = "fastestdet"
    head: Map

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.head.output,)

    def chances(self, outputs: Outputs) -> Boxes:
        """Its score is a geometric mean of two probabilities, and the chance is their product."""
        boxes = self.candidates(outputs)
        return replace(boxes, scores=boxes.scores**2)

    def candidates(self, outputs: Outputs) -> Boxes:
        grid = self.head.read(outputs)
        table = grid.reshape(-1, len(self.head))
        centres = (np.tanh(table[:, 1:3]) + cells(*grid.shape[:2])) / grid.shape[1::-1]
        scores = np.maximum(table[:, 0], 0) ** 0.6 * np.maximum(table[:, 5:].max(axis=1), 0) ** 0.4
        corners = around(centres, sigmoid(table[:, 3:5])) * np.tile(self.unit, 2)
        return Boxes(corners, scores, table[:, 5:].argmax(axis=1))


def find_heads(examples: Examples) -> Iterator[Detector]:
    """Each way to read the outputs as raw heads."""
    for axis in (3, 1):
        levels = _by_stride(examples, axis)
        yield from _fastestdet(examples, levels)
        yield from _yolov5(examples, levels)
        yield from _yolov8(examples, levels)


def _by_stride(examples: Examples, axis: int) -> dict[int, list[Map]]:
    """The outputs that are a grid over the input, with their channels on this axis."""
    levels = defaultdict(list)
    for index, shape in enumerate(examples.shapes):
        if len(shape) == 4 and all(shape) and examples.size:
            grid = np.delete(shape, [0, axis])[::-1]
            for stride in (4, 8, 16, 32, 64):
                if (np.ceil(np.divide(examples.size, stride)) == grid).all():
                    levels[stride].append(Map(index, axis, 0, shape[axis]))
                    break
    return dict(sorted(levels.items()))


def _fastestdet(examples: Examples, levels: dict[int, list[Map]]) -> Iterator[Detector]:
    maps = [each for level in levels.values() for each in level]
    if len(maps) == 1 and len(maps[0]) > 5 and examples.size:
        values = maps[0].values(examples)
        if are_probabilities(values[..., 0]) and np.allclose(values[..., 5:].sum(axis=-1), 1, atol=0.01):
            yield FastestDet(classes=len(maps[0]) - 5, unit=examples.size, head=maps[0])


def _yolov5(examples: Examples, levels: dict[int, list[Map]]) -> Iterator[Detector]:
    heads = [level[0] for stride in ANCHORS if len(level := levels.get(stride, [])) == 1]
    if len(heads) < 3 or 64 in levels or len({len(head) for head in heads}) > 1 or len(heads[0]) % 3:
        return
    extra = len(levels[4][0]) if 4 in levels else 0  # a weight for each prototype mask
    width = len(heads[0]) // 3
    if width - extra > 5:
        table = heads[0].values(examples).reshape(-1, 3, width)
        logits = not are_probabilities(table)
        usual = np.median(table[..., :5], axis=0)
        low = usual < (BACKGROUND if logits else sigmoid(np.array(BACKGROUND)))
        # In the background each anchor has a low objectness, and still a box near its own size.
        if low[:, 4].all() and not low[:, :4].any():
            paired = tuple(zip(ANCHORS, heads, strict=True))
            yield Yolov5Raw(classes=width - extra - 5, extra=extra, levels=paired, logits=logits)


def _yolov8(examples: Examples, levels: dict[int, list[Map]]) -> Iterator[Detector]:
    found = {stride: pair for stride, maps in levels.items() if (pair := _boxes_and_classes(examples, maps))}
    if len(found) > 1 and len({(len(boxes), len(classes)) for boxes, classes in found.values()}) == 1:
        others = [[m for m in levels[s] if m.output not in (b.output, c.output)] for s, (b, c) in found.items()]
        alike = len({tuple(sorted(map(len, maps))) for maps in others}) == 1
        _, classes = next(iter(found.values()))
        yield Yolov8Raw(
            classes=len(classes),
            extra=sum(map(len, others[0])) if alike else 0,
            others=tuple(tuple(sorted(maps, key=len)) for maps in others) if alike else (),
            levels=tuple((stride, *pair) for stride, pair in found.items()),
            logits=not are_probabilities(classes.values(examples)),
        )


def _boxes_and_classes(examples: Examples, maps: list[Map]) -> tuple[Map, Map] | None:
    """Of one stride. Widths alone cannot tell 64 classes from the bins, or 32 classes from mask weights."""
    if len(maps) == 1 and len(whole := maps[0]) > (bins := BOX_WIDTHS[0]):
        maps = [Map(whole.output, whole.axis, 0, bins), Map(whole.output, whole.axis, bins, whole.stop)]
    values = {each: each.values(examples) for each in maps}
    usual = {each: np.median(array) for each, array in values.items()}
    quiet = [each for each in maps if usual[each] < BACKGROUND and np.quantile(values[each], 0.9) < 0]
    squashed = [each for each in maps if are_probabilities(values[each])]
    classes = max(squashed, key=len) if squashed else min(quiet, key=usual.__getitem__, default=None)
    boxes = (each for width in BOX_WIDTHS for each in maps if len(each) == width and each != classes)
    return next(((each, classes) for each in boxes), None) if classes else None

"""What the model is for: the metric as it reads these outputs, and the true labels of the held-out samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.metrics.detections import Detections
from qbisect.metrics.detectors import LAYOUTS, Detector, layout_note, require_detector
from qbisect.metrics.examples import AXIS_ORDERS, Examples, Size
from qbisect.metrics.labels import Agreement, class_axes
from qbisect.metrics.scoring import Metric
from qbisect.metrics.truth import BestBoxes, BestClass, TrueBoxes, TrueClasses, Truth
from qbisect.model.pair import DECIDING_OPS, Pair, reading
from qbisect.samples import Sample, SampleSet, arrays
from qbisect.samples.labels import Labels, Objects, holds_boxes, read_boxes, read_classes
from qbisect.samples.names import format_of
from qbisect.samples.pictures import letterbox_frame, picture_size
from qbisect.samples.split import Split, spaced
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.tasks.blobs import Catalog, unpack

T = TypeVar("T")
EXAMPLES = 4
CHANCE_MAP = 0.01
SAME_SHAPE = 0.01  # of the ratio of width to height, which rounding to pixels moves


@dataclass(frozen=True, eq=False)
class Task:
    metric: Metric
    truth: Truth | None = None
    notes: tuple[str, ...] = ()


def open_task(job: Job, metric: Metric, pair: Pair, catalog: Catalog, split: Split, labelled: SampleSet) -> Task:
    """`labelled` are the samples that the held-out ones come from, as they are on disk."""
    _check_layout(job, metric)
    if not isinstance(metric, Agreement) and not job.labels:
        return Task(metric)
    examples = _examples(job, pair, catalog, split)
    metric, notes = metric.fitted(examples) if isinstance(metric, Agreement) else (metric, [])
    if isinstance(metric, Detections) and _ends_early(pair):
        notes.append(tr("The boxes are read before the model's own NMS. The nodes after that are not measured."))
    if not job.labels:
        return Task(metric, None, tuple(notes))
    if any(len({shape[0] for shape in shapes if shape[1:]}) > 1 for shapes in split.shapes.values()):
        raise InputError(f"--labels {job.labels}: some samples are batches. Give one item in each sample.")
    held = _HeldOut(job, job.located(job.labels), pair, catalog, split, labelled)
    with arrays.reading(held.path):
        truth, more = held.boxes(examples) if holds_boxes(held.path, labelled.samples) else held.classes(examples)
    return Task(metric, truth, tuple(dict.fromkeys([*notes, *more])))


def _check_layout(job: Job, metric: Metric) -> None:
    layout = job.output_layout
    if layout and layout not in (*LAYOUTS, *AXIS_ORDERS):
        raise InputError(
            f"--output-layout {layout}: there is no such layout. Give one of {', '.join((*LAYOUTS, *AXIS_ORDERS))}."
        )
    reads_boxes, reads_axes = isinstance(metric, Detections) or job.labels, metric.name in ("mask", "top1")
    if layout and not (reads_boxes if layout in LAYOUTS else reads_axes):
        users = "--metric detections or --labels" if layout in LAYOUTS else "--metric mask or top1"
        raise InputError(f"--output-layout {layout} is for {users}. Give that too, or leave the option out.")


def _ends_early(pair: Pair) -> bool:
    """Whether the outputs that are compared lie before a node that picks among them."""
    models = (pair.quant.source, pair.quant.graph)
    whole, compared = (sum(node.op_type in DECIDING_OPS for node in model.graph.node) for model in models)
    return compared < whole


def _examples(job: Job, pair: Pair, catalog: Catalog, split: Split) -> Examples:
    feeds = [unpack(catalog.read(key)) for key in spaced(split.search, EXAMPLES)]
    with reading(pair.float_path):
        session = OrtSession(pair.float_model)
        outputs = [list(session.run(feed).values()) for feed in feeds]
    shapes = [[output.shape for output in each] for each in outputs]
    alike = [each for each, shape in zip(outputs, shapes, strict=True) if shape == shapes[0]]
    finite = [each for each in alike if all(np.isfinite(output).all() for output in each)]
    return Examples(finite or alike, _input_size(pair, feeds[0]), job.output_layout)


def _input_size(pair: Pair, feed: dict[str, np.ndarray]) -> Size | None:
    """Of the first input that is an image."""
    for spec in pair.inputs:
        if feed[spec.name].ndim == 4:
            axes = dict(zip(spec.layout, feed[spec.name].shape, strict=True))
            return axes["w"], axes["h"]
    return None


@dataclass(frozen=True, eq=False)
class _HeldOut:
    job: Job
    path: Path  # of the labels
    pair: Pair
    catalog: Catalog
    split: Split
    labelled: SampleSet

    @property
    def places(self) -> list[int]:
        """Of each held-out sample, among the labelled ones."""
        by_name = {sample.name: place for place, sample in enumerate(self.labelled.samples)}
        return [by_name[self.split.names[key]] for key in self.split.holdout]

    @property
    def samples(self) -> list[Sample]:
        return [self.labelled.samples[place] for place in self.places]

    def classes(self, examples: Examples) -> tuple[Truth, list[str]]:
        shapes = examples.shapes
        vectors = [index for index, axis in class_axes(examples) if math.prod(shapes[index]) == shapes[index][axis]]
        if not vectors:
            raise InputError(
                f"{self.path}: it gives a class for each sample, which needs an output of [1, classes], and this model "
                f"gives {examples}. For a detector, give COCO JSON, or YOLO text files with the samples' names."
            )
        count = math.prod(shapes[vectors[0]])
        labels = read_classes(self.path, self.labelled.samples, count)
        keys, _, classes, notes = self._known(Labels([labels.values[place] for place in self.places], labels.notes))
        return TrueClasses(keys, BestClass(vectors[0]), 1 / count, classes), notes

    def boxes(self, examples: Examples) -> tuple[Truth, list[str]]:
        if _ends_early(self.pair) and self.job.metric != Detections.name:
            raise InputError(
                f"{self.path}: this model picks its boxes itself, and --metric {self.job.metric} does not look at "
                "the boxes that it picks. Pass --metric detections."
            )
        detector = require_detector(examples, f"--labels {self.path}", "Give class labels, or leave --labels out.")
        if not examples.size or any(len(shape) > 2 and shape[0] > 1 for shape in examples.shapes):
            raise InputError(f"{self.path}: boxes need a model that takes one image. Export it with a batch of 1.")
        keys, samples, objects, notes = self._known(
            read_boxes(self.path, self.samples, detector.classes, detector.extra)
        )
        if all(each.crowds.all() for each in objects):
            raise InputError(f"{self.path}: the held-out samples have no object in it. Give some with --holdout.")
        frames = [self._frame(detector, *each) for each in zip(keys, samples, objects, strict=True)]
        truth = TrueBoxes(keys, BestBoxes(detector), CHANCE_MAP, objects, frames)
        return truth, [layout_note(detector, examples), *notes]

    def _known(self, labels: Labels[T]) -> tuple[tuple[str, ...], Sequence[Sample], Sequence[T], list[str]]:
        """The held-out samples that have a label."""
        known = [
            each for each in zip(self.split.holdout, self.samples, labels.values, strict=True) if each[2] is not None
        ]
        if not known:
            raise InputError(
                f"{self.path}: it has no label for the held-out samples, such as {self.samples[0].name}. "
                "Labels find their samples by file name, without the suffix. Give the labels of these samples."
            )
        notes = list(labels.notes)
        if lacking := len(labels.values) - len(known):
            notes.append(
                tr("{count} held-out samples have no label, so the true scores leave them out.", count=lacking)
            )
        keys, samples, values = zip(*known, strict=True)
        return keys, samples, values, notes

    def _frame(self, detector: Detector, key: str, sample: Sample, objects: Objects) -> np.ndarray:
        """Where the labelled image lies in the model's input, in the unit of the detector's boxes."""
        size = _input_size(self.pair, unpack(self.catalog.read(key)))
        assert size
        shown = picture_size(sample.path) if sample.path and format_of(sample.path) == "picture" else None
        image, resize = objects.size or shown, self.job.resize
        if shown and image and shown != size and not _same_shape(shown, image):
            raise InputError(
                f"{self.path}: it gives {sample.name} the size {image[0]:g}x{image[1]:g}, and the image is "
                f"{shown[0]}x{shown[1]}. Give the images that were labelled."
            )
        if resize == "stretch" or (image and _same_shape(image, size)):
            frame = np.array([0, 0, *size])
        elif resize and image:
            frame = letterbox_frame(image, size)
        elif resize:
            raise InputError(
                f"{self.path}: YOLO labels do not tell where the image lies in the letterbox of {sample.name}. "
                "Give the images as samples, or COCO JSON."
            )
        else:
            raise InputError(
                f"{self.path}: it is not known how the labelled image was resized for {sample.name}. "
                "Pass --resize stretch or --resize letterbox."
            )
        return frame if detector.unit == (1, 1) else frame * np.tile(np.divide(detector.unit, size), 2)


def _same_shape(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return math.isclose(one[0] / one[1], other[0] / other[1], rel_tol=SAME_SHAPE)

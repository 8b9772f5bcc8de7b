"""What the model is for: the metric as it reads these outputs, and the truth about the samples."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.metrics.detections import Detections, MeanAp
from qbisect.metrics.detectors import LAYOUTS, Detector, find_detector, layout_note, require_detector
from qbisect.metrics.drop.finding import find_reading
from qbisect.metrics.drop.protocol import HEALTHY_DB
from qbisect.metrics.examples import AXIS_ORDERS, Examples, Size, as_floats
from qbisect.metrics.labels import class_axes
from qbisect.metrics.scoring import Metric
from qbisect.metrics.signal import Cosine, Sqnr
from qbisect.metrics.truth import BestBoxes, BestClass, Labelled, TrueBoxes, TrueClasses, Truth, UserScore
from qbisect.model.decisions import DECIDING_OPS, Decisions
from qbisect.model.graphs import MOVING_OPS, Topology, data_inputs
from qbisect.model.pair import Pair, output_names, reading
from qbisect.samples import Sample, SampleSet, arrays
from qbisect.samples.images import image_size, is_image, letterbox_frame
from qbisect.samples.labels import Labels, Objects, holds_boxes, read_boxes, read_classes
from qbisect.samples.split import Split, spaced
from qbisect.wording import tr
from qbisect_workers.graph.subgraphs import varying_tensors
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.tasks.blobs import Catalog, unpack
from qbisect_workers.tasks.probes import Outputs

T = TypeVar("T")
LEAST_EXAMPLES, MOST_EXAMPLES, ENOUGH_VALUES = 8, 256, 1 << 20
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
    examples = _examples(job, pair, catalog, split)
    metric, notes = metric.fitted(examples)
    truth, told = _truth(job, pair, catalog, split, labelled, examples, notes), metric.tells
    if not told and isinstance(truth, Labelled):
        told = "classifier" if isinstance(truth, TrueClasses) else "detector"
    if not told and job.output_layout:
        told = "detector" if job.output_layout in LAYOUTS else "segmenter"
    if told == "detector":
        require_detector(examples, "--output-layout", "Leave it out.")
    reading = find_reading(examples, told)
    if detector := reading.task == "detector" and find_detector(examples):
        notes.append(layout_note(detector, examples))
        if _ends_early(pair):
            notes.append(tr("The boxes are read before the model's own NMS."))
    steers = job.goal_is_drop and not isinstance(metric, Sqnr | Cosine)
    metric = replace(metric, reading=reading, steers_by_drop=steers)
    return Task(metric, truth, tuple(dict.fromkeys([_task_note(reading.task), *notes])))


def _task_note(task: str) -> str:
    notes = {
        "classifier": tr("The model is read as a classifier. The drop is that of its top-1 accuracy."),
        "detector": tr("The model is read as a detector. The drop is that of its mAP."),
        "segmenter": tr("The model is read as a segmenter. The drop is that of its mIoU."),
        "ctc": tr("The model is read as a CTC model. The drop is that of its right tokens, without the blanks."),
        "decoder": tr(
            "The model is read as a decoder. The drop is that of its right next tokens. "
            "Its cache and its attention weights count only through them."
        ),
        "embedding": tr("The model is read as an embedding. The drop is that of its matches."),
    }
    return notes.get(task) or tr(
        "The outputs show no known task, so a drop of 1% stands for {level:g} dB in each part of them, and an error of "
        "a tenth at most in each channel and in nine samples of ten. Name the task with --metric, or give --evaluate.",
        level=HEALTHY_DB,
    )


def _truth(
    job: Job, pair: Pair, catalog: Catalog, split: Split, labelled: SampleSet, examples: Examples, notes: list[str]
) -> Truth | None:
    """Adds to the notes."""
    if job.evaluate:
        if pair.own_outputs is None:
            raise InputError(
                f"--evaluate {job.evaluate.name}: the number of this model's results varies, as behind NMS, so it is "
                "measured before that. Export it without that step and do the step in your function, or use --labels."
            )
        return UserScore(job.evaluate, _known_by_name(job, split), pair.own_outputs)
    if not job.labels:
        return None
    if any(len({shape[0] for shape in shapes if shape[1:]}) > 1 for shapes in split.shapes.values()):
        raise InputError(f"--labels {job.labels}: some samples are batches. Give one item in each sample.")
    reader = _LabelReader(job, job.located(job.labels), pair, catalog, split, labelled)
    with arrays.reading(reader.path):
        truth, more = (reader.boxes if holds_boxes(reader.path, labelled.samples) else reader.classes)(examples)
    notes += more
    return truth


def _known_by_name(job: Job, split: Split) -> tuple[str, ...]:
    """With --holdout, the truth is for those samples alone, as the others may have the same names."""
    return split.holdout if job.holdout else tuple(dict.fromkeys((*split.search, *split.others, *split.holdout)))


def _check_layout(job: Job, metric: Metric) -> None:
    layout = job.output_layout
    if layout and layout not in (*LAYOUTS, *AXIS_ORDERS):
        raise InputError(
            f"--output-layout {layout}: there is no such layout. Give one of {', '.join((*LAYOUTS, *AXIS_ORDERS))}."
        )
    fitting = ("detector",) if layout in LAYOUTS else ("classifier", "segmenter")
    if layout and metric.tells not in (None, *fitting):
        users = "--metric detections or map" if layout in LAYOUTS else "--metric mask or top1"
        raise InputError(
            f"--output-layout {layout} is for {users}, or auto. Give one of them, or leave the option out."
        )


def _ends_early(pair: Pair) -> bool:
    """Whether the outputs that are compared lie before a node that picks among them."""
    models = (pair.quant.source, pair.quant.graph)
    whole, compared = (sum(node.op_type in DECIDING_OPS for node in model.graph.node) for model in models)
    return compared < whole


def _examples(job: Job, pair: Pair, catalog: Catalog, split: Split) -> Examples:
    """Small outputs take many samples to show their task, and large ones few."""
    keys = spaced(list(dict.fromkeys((*split.search, *split.others))), MOST_EXAMPLES)
    first, outputs, values = unpack(catalog.read(keys[0])), list[Outputs](), 0
    with reading(pair.float_path):
        session = OrtSession(pair.float_model)
        for key in dict.fromkeys((*spaced(keys, LEAST_EXAMPLES), *keys)):
            feed = unpack(catalog.read(key))
            outputs.append(_unpadded(as_floats([*session.run(feed).values()]), feed, split.mask))
            values += sum(output.size for output in outputs[-1])
            if len(outputs) >= LEAST_EXAMPLES and values > ENOUGH_VALUES:
                break
    finite = [each for each in outputs if all(np.isfinite(output).all() for output in each)]
    topology, names = Topology(pair.float_model.graph), output_names(pair.float_model)
    varying = varying_tensors(pair.float_model.graph)
    return Examples(
        finite or outputs,
        _input_size(pair, first),
        job.output_layout,
        names,
        [_last_ops(topology, varying, name) for name in names],
        takes_tokens=any(array.dtype in (np.int32, np.int64) and array.ndim == 2 for array in first.values()),
        in_stream=split.stream is not None,
        unread=frozenset([*dict(split.feedback), *(_picked(pair) if job.evaluate else ())]),
    )


def _picked(pair: Pair) -> list[int]:
    """The outputs behind an ArgMax or the like. They change at every near tie."""
    decisions, names = Decisions(pair.quant), output_names(pair.quant.graph)
    return [index for index, name in enumerate(names) if decisions.before([name]) != [name]]


def _unpadded(outputs: Outputs, feed: dict[str, np.ndarray], mask: str | None) -> Outputs:
    """Of a batch, the first sequence. The scores find the axes more carefully, later."""
    if mask is None:
        return outputs
    real = feed[mask] != 0
    return [out[:1, real[0]] if out.ndim > 2 and out.shape[:2] == real.shape else out for out in outputs]


def _last_ops(topology: Topology, varying: Collection[str], output: str) -> frozenset[str]:
    """The ops that make an output, through those that only move, add or multiply values."""
    ops, names = set(), [output]
    for name in names:
        if node := topology.producers.get(name):
            moves = node.op_type in MOVING_OPS or node.op_type == "Cast"
            if not moves:
                ops.add(node.op_type)
            if moves or node.op_type in ("Add", "Mul"):
                read = data_inputs(node) if moves else node.input
                names += [each for each in read if each in varying and each not in names]
    return frozenset(ops)


def _input_size(pair: Pair, feed: dict[str, np.ndarray]) -> Size | None:
    """Of the first input that is an image."""
    for spec in pair.inputs:
        if feed[spec.name].ndim == 4:
            axes = dict(zip(spec.layout, feed[spec.name].shape, strict=True))
            return axes["w"], axes["h"]
    return None


@dataclass(frozen=True, eq=False)
class _LabelReader:
    job: Job
    path: Path  # of the labels
    pair: Pair
    catalog: Catalog
    split: Split
    labelled: SampleSet

    @cached_property
    def places(self) -> dict[str, int]:
        """Of each sample that may have a label, among the labelled ones."""
        by_name = {sample.name: place for place, sample in enumerate(self.labelled.samples)}
        return {key: by_name[self.split.names[key]] for key in _known_by_name(self.job, self.split)}

    @property
    def samples(self) -> list[Sample]:
        return [self.labelled.samples[place] for place in self.places.values()]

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
        classes, notes = self._known(Labels([labels.values[place] for place in self.places.values()], labels.notes))
        return TrueClasses(BestClass(vectors[0]), 1 / count, classes), notes

    def boxes(self, examples: Examples) -> tuple[Truth, list[str]]:
        if _ends_early(self.pair) and self.job.metric not in (Detections.name, MeanAp.name):
            raise InputError(
                f"{self.path}: this model picks its boxes itself, and --metric {self.job.metric} does not look at "
                "the boxes that it picks. Pass --metric detections."
            )
        detector = require_detector(examples, f"--labels {self.path}", "Give class labels, or leave --labels out.")
        if not examples.size or any(len(shape) > 2 and shape[0] > 1 for shape in examples.shapes):
            raise InputError(f"{self.path}: boxes need a model that takes one image. Export it with a batch of 1.")
        objects, notes = self._known(read_boxes(self.path, self.samples, detector.classes, detector.extra))
        if all(objects[key].crowds.all() for key in self.split.holdout if key in objects):
            raise InputError(f"{self.path}: the held-out samples have no object in it. Give some with --holdout.")
        frames = {key: self._frame(detector, key, each) for key, each in objects.items()}
        return TrueBoxes(BestBoxes(detector), CHANCE_MAP, objects, frames), notes

    def _known(self, labels: Labels[T]) -> tuple[dict[str, T], list[str]]:
        """The samples that have a label, and notes."""
        known = {key: value for key, value in zip(self.places, labels.values, strict=True) if value is not None}
        lacking = [key for key in self.split.holdout if key not in known]
        if len(lacking) == len(self.split.holdout):
            raise InputError(
                f"{self.path}: it has no label for the held-out samples, such as {self.split.names[lacking[0]]}. "
                "Labels find their samples by file name, without the suffix. Give the labels of these samples."
            )
        note = tr("{count} held-out samples have no label, so the true scores leave them out.", count=len(lacking))
        return known, [*labels.notes, note] if lacking else [*labels.notes]

    def _frame(self, detector: Detector, key: str, objects: Objects) -> np.ndarray:
        """Where the labelled image lies in the model's input, in the unit of the detector's boxes."""
        sample = self.labelled.samples[self.places[key]]
        size = _input_size(self.pair, unpack(self.catalog.read(key)))
        assert size
        shown = image_size(sample.path) if sample.path and is_image(sample.path) else None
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

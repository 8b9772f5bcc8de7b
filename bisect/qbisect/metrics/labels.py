"""Metrics of the labels that a model picks: one for a sample, for each step of a sequence, or for each pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.errors import InputError
from qbisect.metrics.examples import Examples
from qbisect.metrics.scoring import Metric, Rows
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

NEAR = 4.0


class Agreement(Metric):
    """A metric whose first two columns count what agrees with the float model, and what could.

    Its last column counts what the float model finds.
    """

    healthy, broken = 0.98, 0.5

    def scores(self, rows: Rows) -> np.ndarray:
        agreed, possible = rows.tally[:, :2].T
        return np.divide(agreed, possible, out=np.ones(len(rows)), where=possible > 0)

    def counted(self, rows: Rows) -> tuple[float, float] | None:
        agreed, possible = rows.tally[:, :2].sum(axis=0)
        return agreed, possible

    def check_rows(self, rows: Rows) -> None:
        if not rows.tally[:, -1].any():
            raise InputError(
                f"--metric {self.name}: the float model finds nothing in these samples, so there is nothing to "
                "compare. Give samples with objects in them, check --output-layout, or use auto."
            )

    def refuse(self, examples: Examples, wanted: str) -> InputError:
        return InputError(
            f"--metric {self.name} needs {wanted}, and this model gives {examples}. Use auto, or a module:function."
        )


@dataclass(frozen=True)
class Top1(Agreement):
    """How often the best class is the float model's. Classes are on the last axis, or on an image's channels."""

    name, tells = "top1", "classifier"
    axes: tuple[tuple[int, int], ...] = ()  # each output that has classes, and their axis. Empty until it is fitted.

    def fitted(self, examples: Examples) -> tuple[Agreement, list[str]]:
        if not (axes := class_axes(examples)):
            raise self.refuse(examples, "an output with two or more classes")
        return Top1(axes), _axis_notes(examples, axes)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        assert self.axes
        same = [(reference[index].argmax(axis) == outputs[index].argmax(axis)).ravel() for index, axis in self.axes]
        near = sum(_near_flips(reference[index], outputs[index], axis) for index, axis in self.axes)
        return sum(map(np.sum, same)), sum(map(len, same)), near, sum(map(len, same))

    def cautious(self, rows: Rows) -> float:
        """Flips are rare, and near flips are not. An error flips the class if it is large enough and has one sign."""
        possible, near = rows.tally[:, 1:3].sum(axis=0)
        flips = (near + math.sqrt(near)) / (2 * NEAR)  # with one standard error of the count
        return min(self.score(rows), 1 - flips / (possible or 1))


@dataclass(frozen=True)
class Mask(Agreement):
    """IoU of the first mask output's foreground, pooled over samples. Of several classes, the first is background."""

    name, tells = "mask", "segmenter"
    output: int | None = None  # until it is fitted
    axis: int | None = None  # of the classes, if there are several

    def fitted(self, examples: Examples) -> tuple[Agreement, list[str]]:
        index = next((index for index, shape in enumerate(examples.shapes) if len(shape) > 2), None)
        if index is None:
            raise self.refuse(examples, "an output of [N, H, W], [N, C, H, W] or [N, H, W, C]")
        axis = examples.mask_axis(index)
        return Mask(index, axis), _axis_notes(examples, [(index, axis)] if axis else [])

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        assert self.output is not None
        expected, output = reference[self.output], outputs[self.output]
        if self.axis:
            wanted, got = expected.argmax(self.axis), output.argmax(self.axis)
        else:
            threshold = 0.5 if expected.min() >= 0 and expected.max() <= 1 else 0.0  # probabilities, or logits
            wanted, got = expected > threshold, output > threshold
        return np.sum((wanted == got) & (wanted > 0)), np.sum((wanted > 0) | (got > 0)), np.sum(wanted > 0)


def _near_flips(expected: np.ndarray, output: np.ndarray, axis: int) -> int:
    """How many best classes lead by less than NEAR times the error of that lead."""
    best = expected.argmax(axis, keepdims=True)
    lead, got = (np.take_along_axis(each, best, axis).astype(np.float32) - each for each in (expected, output))
    return int((lead < NEAR * np.abs(got - lead)).any(axis).sum())


def class_axes(examples: Examples) -> tuple[tuple[int, int], ...]:
    axes = [examples.channel_axis(index) if len(shape) > 3 else -1 for index, shape in enumerate(examples.shapes)]
    return tuple(
        (index, axes[index]) for index, shape in enumerate(examples.shapes) if shape and shape[axes[index]] > 1
    )


def _axis_notes(examples: Examples, axes: Sequence[tuple[int, int]]) -> list[str]:
    shapes = examples.shapes
    return [
        tr(
            "The output {shape} is read as {layout}. If that is wrong, pass --output-layout.",
            shape=list(shapes[index]),
            layout="nchw" if axis == 1 else "nhwc",
        )
        for index, axis in axes
        if len(shapes[index]) == 4 and math.prod(shapes[index][1:]) > shapes[index][axis] and not examples.layout
    ]

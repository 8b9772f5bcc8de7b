"""Compare the estimated drop with the true one, on the builds that record_builds.py recorded.

    check_drop.py TOOLS RECORDS [NAME ...]

The estimator is fitted as in a run, on three quarters of the images that labelled.py gives to a run. The true drop is
labelled.py's figure on all of its images. The interval is from a paired bootstrap.
"""

import importlib
import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from qbisect.evaluate.intervals import draws, interval
from qbisect.metrics.boxes import Boxes
from qbisect.metrics.drop.finding import find_reading
from qbisect.metrics.examples import Examples
from qbisect.metrics.parts import Part
from qbisect.metrics.precision import average_precisions, rankings
from qbisect.metrics.scoring import Scorer
from qbisect.metrics.signal import Auto
from qbisect.samples.labels import Objects
from qbisect.search.drops import bounded_with_skew

YOLO_ANCHORS = 25200
LAYOUTS = {"yolov5n": "yolov5"}  # a record has no background, from which the layout would be found
Record = Callable[[int], np.ndarray]  # from an image's index, the output


def opened(path: Path, kind: str) -> Record:
    stored = np.load(path)

    def table(image: int) -> np.ndarray:
        start, stop = (bisect_left(stored[:, 0], each) for each in (image, image + 1))
        rows, output = stored[start:stop], np.zeros((1, YOLO_ANCHORS, 85), np.float32)
        output[0, rows[:, 1].astype(int)] = rows[:, 2:]
        return output

    return (
        table
        if kind == "yolov5n"
        else lambda image: stored[image : image + 1].reshape(1, -1, *np.squeeze(stored[0]).shape[1:])
    )


def true_scores(labelled: Any, kind: str, record: Record, images: range, counts: np.ndarray) -> np.ndarray:
    if kind == "imagenet":
        return counts @ [record(image).argmax() == int(labelled.images(kind)[image].stem) for image in images]

    def boxes(found: list[tuple[list[float], float, int]]) -> Boxes:
        table = np.array([[*box, score, kind] for box, score, kind in found]).reshape(-1, 6)
        return Boxes(np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]), table[:, 4], table[:, 5].astype(int))

    truths = [Objects(b.corners, b.classes, np.zeros(len(b), bool)) for b in map(boxes, labelled.true_boxes(kind))]
    found = [boxes(labelled.detections(kind, record(image))) for image in images]
    return average_precisions(rankings(found, truths), counts).mean(axis=1)


def main(tools: str, records: str, *names: str) -> None:
    sys.path.append(tools)
    labelled: Any = importlib.import_module("labelled")
    labelled.judged, labelled.images = (cache(labelled.images),) * 2
    print("| Build | Task | True drop | Estimate | On the test samples: estimate, upper bound |\n" + "|---" * 5 + "|")
    floats = {}
    for path in sorted(Path(records).glob("*-*.npy")):
        model, _, build = path.stem.rpartition("-")
        if build == "float" or (names and not path.stem.startswith(names)):
            continue
        kind = next((kind for kind in ("yolov5n", "fastestdet") if model.startswith(kind)), "imagenet")
        reference, built = opened(path.with_stem(f"{model}-float"), kind), opened(path, kind)
        images = range(len(labelled.images(kind)))
        given = [labelled.images(kind).index(each) for each in labelled.given(kind)]
        test, fitted = given[3::4], [image for at, image in enumerate(given) if at % 4 != 3]
        some = fitted[: None if kind == "imagenet" else 8]
        examples = Examples([[reference(image)] for image in some], (labelled.SIDES[kind],) * 2, LAYOUTS.get(kind))
        metric = Auto(reading=find_reading(examples))
        scorer = Scorer(metric, (Part("output", 0, None, ((0, 1),), 1.0),))
        table = np.array([scorer.row([reference(image)], [built(image)]) for image in images])
        rows, tested = scorer.rows(table), scorer.rows(table[test])
        drawn = metric.drops(tested, draws(len(test)))
        bound = bounded_with_skew(metric.drop(tested), drawn, len(test)).widened(metric.factor_error(tested)).high

        counts = np.vstack([np.ones(len(images)), draws(len(images), 200)])
        if model not in floats:
            floats[model] = true_scores(labelled, kind, reference, images, counts)
        true = 1 - true_scores(labelled, kind, built, images, counts) / floats[model]
        low, high = interval(true[1:])
        print(
            f"| {path.stem} | {metric.task} | {true[0]:.1%} ({low:.1%} to {high:.1%}) "
            f"| {metric.drop(rows):.2%} | {metric.drop(tested):.2%}, {bound:.2%} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

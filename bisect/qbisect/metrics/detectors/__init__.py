"""Detectors as they are exported: finding the layout of their outputs, and reading boxes from them."""

from dataclasses import replace
from itertools import chain

from qbisect.errors import InputError
from qbisect.metrics.detectors.heads import FastestDet, Yolov5Raw, Yolov8Raw, find_heads
from qbisect.metrics.detectors.protocol import Detector
from qbisect.metrics.detectors.tables import Detr, EndToEnd, RtDetr, Yolov5, Yolov8, Yolox, find_tables
from qbisect.metrics.examples import Examples
from qbisect.wording import tr

__all__ = ["LAYOUTS", "Detector", "find_detector", "layout_note", "require_detector"]

EXAMPLES = 4
LAYOUTS = tuple(kind.name for kind in (Yolov5, Yolov8, Yolox, RtDetr, Detr, EndToEnd, Yolov5Raw, Yolov8Raw, FastestDet))


def find_detector(examples: Examples) -> Detector | None:
    """The likeliest reading of the outputs, of the layout that the user named, if any. None if none fits."""
    examples = examples.alike(EXAMPLES)
    readings = chain(find_tables(examples), find_heads(examples))
    if examples.layout:
        return next((each for each in readings if each.name == examples.layout and not each.assumed), None)
    return next(readings, None)


def require_detector(examples: Examples, needed_by: str, remedy: str) -> Detector:
    if detector := find_detector(examples):
        return detector
    if examples.layout and (other := find_detector(replace(examples, layout=None))):
        raise InputError(
            f"--output-layout {examples.layout} does not fit the outputs {examples}. "
            f"They fit {other.name}: give that, or leave the option out."
        )
    raise InputError(
        f"{needed_by} needs decoded boxes or a detector's raw heads, and this model gives {examples}. "
        f"Their shapes and values fit none of {', '.join(LAYOUTS)}. {remedy}"
    )


def layout_note(detector: Detector, examples: Examples) -> str:
    sentences = [tr("The outputs {shapes} are read as {layout}.", shapes=examples, layout=detector.name)]
    if detector.classes:
        sentences.append(tr("Classes: {count}.", count=detector.classes))
    if detector.extra:
        sentences.append(
            tr(
                "{count} more channels, such as masks or keypoints, count in the drop, but not as boxes.",
                count=detector.extra,
            )
        )
    if isinstance(detector, Yolov5Raw):
        sentences.append(tr("The outputs do not hold the anchors, so YOLOv5's default anchors are used."))
    if detector.assumed:
        sentences.append(tr("The values fit both yolov5 and yolov8, so this is assumed from the order of the axes."))
    if not examples.layout:
        sentences.append(tr("If that is wrong, pass --output-layout."))
    return " ".join(sentences)

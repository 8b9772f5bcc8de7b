"""One model's view of one sample, drawn. Images are data URIs, so the page stays one file."""

import io
from base64 import b64encode

import numpy as np
from markupsafe import Markup
from PIL import Image

from qbisect.metrics.boxes import iou
from qbisect.report.svg import Axis, polyline, tag
from qbisect.report.worst_samples import SampleView
from qbisect.wording import percent, tr

IMAGE_PIXELS = 400 * 400
WIDE = 3  # an image that is this many times wider than high gets a row of its own
LABELLED_BOXES = 6
SAME_BOX_IOU = 0.5
WRONG = (255, 40, 40, 220)
PALETTE = np.array([(0, 229, 255), (255, 234, 0), (118, 255, 3), (179, 136, 255), (255, 255, 255), (41, 121, 255)])


def legend(kind: str) -> str:
    return {
        "boxes": tr(
            "The best boxes have their class number and their score. The float model does not find the red ones."
        ),
        "mask": tr("Red pixels differ from the float model's mask."),
        "classes": tr("The highest outputs, by class number. The float model's best class is marked."),
        "values": tr("Some values of the output with the most error, the worst among them. The grey line is float."),
    }[kind]


def is_wide(views: SampleView) -> bool:
    return views.kind in ("boxes", "mask") and bool(views.image and views.image.width > WIDE * views.image.height)


def panel(views: SampleView, model: str) -> Markup:
    return {"boxes": _boxes, "mask": _mask, "classes": _classes, "values": _values}[views.kind](views, model)


def picture(views: SampleView) -> Markup:
    assert views.image
    image = views.image.copy()
    shrink = (IMAGE_PIXELS / image.width / image.height) ** 0.5
    image.thumbnail((image.width * shrink, image.height * shrink))
    return _img(image, "jpeg", views.sample)


def _img(image: Image.Image, form: str, alt: str = "") -> Markup:
    file = io.BytesIO()
    image.save(file, form)
    return Markup('<img src="data:image/{};base64,{}" alt="{}">').format(form, b64encode(file.getvalue()).decode(), alt)


def _boxes(views: SampleView, model: str) -> Markup:
    marks, boxes, expected = [], views.views[model], views.views["float"]
    same = (iou(boxes[:, :4], expected[:, :4]) >= SAME_BOX_IOU) & (boxes[:, 5:] == expected[:, 5])
    for index, (*corners, score, label) in enumerate(boxes.tolist()):
        left, top, right, bottom = (100 * min(max(share, 0.0), 1.0) for share in corners)
        kind = "" if model == "float" or same[index].any() else "wrong"
        marks.append(tag("rect", x=left, y=top, width=max(right - left, 0.0), height=max(bottom - top, 0.0), kind=kind))
        if index < LABELLED_BOXES:
            marks.append(tag("text", f"{label:.0f}: {score:.2f}", x=left, y=top, dx=2, dy=-3 if top > 25 else 11))
    drawn = tag("div", picture(views), tag("svg", *marks, aria_hidden="true"), kind="scene")
    if model == "float":
        return drawn + tag("p", tr("Boxes: {count}", count=len(boxes)))
    missed, extra = (int(np.sum(~same.any(axis=axis))) for axis in (0, 1))
    return drawn + tag("p", tr("Missed: {missed}. Extra: {extra}.", missed=missed, extra=extra))


def _mask(views: SampleView, model: str) -> Markup:
    classes = views.views[model].astype(int)
    wrong = classes != views.views["float"]
    colours = np.dstack([PALETTE[(classes - 1) % len(PALETTE)], 150 * (classes > 0)])
    colours[wrong] = WRONG
    drawn = tag("div", picture(views), _img(Image.fromarray(colours.astype(np.uint8)), "png"), kind="scene")
    return (
        drawn if model == "float" else drawn + tag("p", tr("Pixels that differ: {share}", share=percent(wrong.mean())))
    )


def _classes(views: SampleView, model: str) -> Markup:
    best = views.views["float"][0, 0]
    items = (
        tag("li", tag("mark" if label == best else "span", tr("class {index:.0f}", index=label)), f": {value:.3g}")
        for label, value in views.views[model].tolist()
    )
    return tag("ol", *items)


def _values(views: SampleView, model: str) -> Markup:
    up = Axis.around("", np.concatenate(list(views.views.values())).tolist(), 0.05)
    across = Axis.around("", [0, len(views.views[model]) - 1])
    lines = (
        polyline([(across.x(index), up.y(value)) for index, value in enumerate(views.views[name].tolist())], name)
        for name in dict.fromkeys(["float", model])
    )
    return tag("svg", *lines, height=110, kind="values", aria_hidden="true")

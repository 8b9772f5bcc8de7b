"""One model's view of one sample. All that shows the sample is an image file, as users pass the page around."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from qbisect.metrics.boxes import iou
from qbisect.report.svg import Axis
from qbisect.report.worst_samples import SampleView
from qbisect.wording import percent, tr

IMAGE_PIXELS = 400 * 400
WIDE = 3  # an image that is this many times wider than high gets a row of its own
LABELLED_BOXES = 6
SAME_BOX_IOU = 0.5
PLOT_SIZE, LINE_PX = (600, 200), 40
PAPER, MARKED = "#f4f6f9", "#bfe8d5"
WRONG = (255, 40, 40, 220)
PALETTE = np.array([(0, 229, 255), (255, 234, 0), (118, 255, 3), (179, 136, 255), (255, 255, 255), (41, 121, 255)])
LINES = {"float": "#8491a1", "int8": "#b52f28", "plan": "#0f6e52"}


class Panel(NamedTuple):
    jpeg: bytes
    text: str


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


def panels(views: SampleView) -> dict[str, Panel]:
    """By model, after the input if they are not drawn on that."""
    draw = {"boxes": _boxes, "mask": _mask, "classes": _classes, "values": _values}[views.kind]
    given = {"input": Panel(_jpeg(_picture(views)), "")} if views.image and draw in (_classes, _values) else {}
    return given | {model: draw(views, model) for model in views.views}


def _picture(views: SampleView) -> Image.Image:
    assert views.image
    zoom = (IMAGE_PIXELS / views.image.width / views.image.height) ** 0.5
    return views.image.convert("RGB").resize((round(views.image.width * zoom), round(views.image.height * zoom)))


def _jpeg(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "jpeg", quality=90, subsampling=0)
    return file.getvalue()


def _boxes(views: SampleView, model: str) -> Panel:
    image, boxes, expected = _picture(views), views.views[model], views.views["float"]
    same = (iou(boxes[:, :4], expected[:, :4]) >= SAME_BOX_IOU) & (boxes[:, 5:] == expected[:, 5])
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(16)
    for index, box in enumerate(boxes):
        (left, top), (right, bottom) = np.sort(box[:4].clip(0, 1).reshape(2, 2) * image.size, axis=0).tolist()
        colour = "#ffea00" if model == "float" or same[index].any() else WRONG[:3]
        draw.rectangle((left, top, right, bottom), outline=colour, width=3)
        if index < LABELLED_BOXES:
            label = f"{box[5]:.0f}: {box[4]:.2f}"
            draw.text((left + 3, max(top - 20, 2)), label, "white", font, stroke_width=2, stroke_fill="black")
    if model == "float":
        return Panel(_jpeg(image), tr("Boxes: {count}", count=len(boxes)))
    missed, extra = (int(np.sum(~same.any(axis=axis))) for axis in (0, 1))
    return Panel(_jpeg(image), tr("Missed: {missed}. Extra: {extra}.", missed=missed, extra=extra))


def _mask(views: SampleView, model: str) -> Panel:
    image, classes = _picture(views), views.views[model].astype(int)
    wrong = classes != views.views["float"]
    colours = np.dstack([PALETTE[(classes - 1) % len(PALETTE)], 150 * (classes > 0)])
    colours[wrong] = WRONG
    overlay = Image.fromarray(colours.astype(np.uint8)).resize(image.size, Image.Resampling.NEAREST)
    image.paste(overlay, mask=overlay)
    differ = tr("Pixels that differ: {share}", share=percent(wrong.mean()))
    return Panel(_jpeg(image), "" if model == "float" else differ)


def _classes(views: SampleView, model: str) -> Panel:
    best, rows = views.views["float"][0, 0], views.views[model].tolist()
    image, font = Image.new("RGB", (6 * LINE_PX, LINE_PX * len(rows)), PAPER), ImageFont.load_default(LINE_PX * 0.7)
    for at, (label, value) in enumerate(rows):
        line = (0, at * LINE_PX, image.width, (at + 1) * LINE_PX)
        if label == best:
            image.paste(MARKED, line)
        ImageDraw.Draw(image).text(
            (LINE_PX / 4, (at + 0.5) * LINE_PX), f"#{label:.0f}: {value:.3g}", "black", font, "lm"
        )
    said = tr("The same best class.") if rows[0][0] == best else tr("Another best class.")
    return Panel(_jpeg(image), "" if model == "float" else said)


def _values(views: SampleView, model: str) -> Panel:
    image, (width, height) = Image.new("RGB", PLOT_SIZE, PAPER), PLOT_SIZE
    up = Axis.around("", np.concatenate(list(views.views.values())).tolist(), 0.05)
    for name in dict.fromkeys(["float", model]):
        values = np.resize(views.views[name], max(len(views.views[name]), 2)).tolist()
        points = [(width * at / (len(values) - 1), height * up.y(value) / 100) for at, value in enumerate(values)]
        ImageDraw.Draw(image).line(points, LINES[name], 3, "curve")
    return Panel(_jpeg(image), "")

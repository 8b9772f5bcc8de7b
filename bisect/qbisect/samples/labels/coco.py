"""Boxes in COCO's JSON format."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from qbisect.errors import InputError
from qbisect.samples.labels.numbering import listed_numbers, names_file, unknown_order
from qbisect.samples.labels.records import Labels, Objects, by_name
from qbisect.samples.lists import read_text
from qbisect.samples.records import Sample
from qbisect.wording import tr

COCO_IDS = (91, 92)  # classes of a model that has one for each of COCO's ids, without and with one for no object
Length = Annotated[FiniteFloat, Field(ge=0)]
Id = Annotated[int | str, Field(union_mode="left_to_right")]  # "7" is 7


class Image(BaseModel):
    id: Id
    file_name: str
    width: Annotated[FiniteFloat, Field(gt=0)]
    height: Annotated[FiniteFloat, Field(gt=0)]


class Annotation(BaseModel):
    image_id: Id
    category_id: int
    bbox: tuple[FiniteFloat, FiniteFloat, Length, Length]
    iscrowd: bool | None = False


class Category(BaseModel):
    id: int
    name: str = ""
    supercategory: str | None = None


class Coco(BaseModel):
    images: list[Image]
    annotations: list[Annotation]
    categories: Annotated[list[Category], Field(min_length=1)]


def read_coco(path: Path, samples: Sequence[Sample], count: int | None) -> Labels[Objects]:
    try:
        coco = Coco.model_validate_json(read_text(path))
    except ValidationError as error:
        problem = error.errors()[0]
        where = "".join(f"[{part}]" if isinstance(part, int) else f" {part}" for part in problem["loc"])
        raise InputError(
            f"{path}:{where}{':' if where else ''} {problem['msg']}. "
            "Give COCO's format, with images, annotations and categories."
        ) from None
    by_image = defaultdict(list)
    images, categories = {image.id for image in coco.images}, {category.id for category in coco.categories}
    if len(images) < len(coco.images):
        raise InputError(f"{path}: two images have the same id. Give each its own.")
    for index, each in enumerate(coco.annotations):
        if each.image_id not in images or each.category_id not in categories:
            raise InputError(f"{path}: annotations[{index}] has an image_id or category_id that is not listed. Add it.")
        by_image[each.image_id].append(each)
    numbers, notes = _numbers(path, coco, count)

    def objects(image: Image) -> Objects:
        own, size = by_image[image.id], (image.width, image.height)
        starts, sizes = np.hsplit(np.reshape([each.bbox for each in own], (-1, 4)), 2)
        return Objects(
            np.hstack([starts / size, (starts + sizes) / size]),
            np.array([numbers[each.category_id] for each in own], int),
            np.array([bool(each.iscrowd) for each in own], bool),
            size,
        )

    found = by_name(path, ((image.file_name, image) for image in coco.images), samples)
    return Labels([objects(image) if image else None for image in found], notes)


def _numbers(path: Path, coco: Coco, count: int | None) -> tuple[dict[int, int], tuple[str, ...]]:
    names = {category.id: category.name for category in coco.categories}
    used = {each.category_id for each in coco.annotations}
    if file := names_file(path):
        numbers = listed_numbers(file, [names[each] for each in sorted(used)], count)
        return {each: numbers[names[each]] for each in used}, ()
    by_id = {each: each for each in names}, (tr("A category's id is taken as the model's class number."),)
    if count in COCO_IDS and names.get(1, "person") == "person" and used <= set(range(1, min(COCO_IDS))):
        return by_id
    # Roboflow lists the data set itself as category 0, and other tools the background.
    is_parent = any(category.supercategory == names.get(0, "") for category in coco.categories if category.id)
    if 0 not in used and (count == len(names) - 1 or (count is None and is_parent)):
        names.pop(0, None)
    if count is None or count == len(names):
        note = tr("The categories are numbered from 0, in the order of their ids.")
        return {each: number for number, each in enumerate(sorted(names))}, (note,)
    # As DETR does, a model may have a class for each id, used or not. A few categories of many are no such case.
    if min(names) >= 0 and max(names) == count - 1:
        return by_id
    raise unknown_order(path, len(names), count)

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from qbisect.metrics.boxes import Boxes
from qbisect.metrics.precision import average_precisions, rankings
from qbisect.samples.labels import Objects


def scene(random):
    """Objects, some of them crowds; and boxes that are near them, repeated, of a wrong class, or anywhere."""
    count = random.integers(0, 9)
    starts = random.uniform(0, 60, (count + 3, 2))
    corners = np.hstack([starts, starts + random.uniform(20, 50, starts.shape)])
    classes = random.integers(0, 4, len(corners))
    near = random.integers(0, len(corners), random.integers(0, 20))
    kinds = np.where(random.uniform(size=len(near)) < 0.8, classes[near], random.integers(0, 5, len(near)))
    boxes = Boxes(corners[near] + random.normal(0, 2.5, (len(near), 4)), random.uniform(size=len(near)).round(2), kinds)
    return boxes.best_first(0), Objects(corners[:count], classes[:count], random.uniform(size=count) < 0.15)


def by_pycocotools(scenes):
    def entry(image, corners, kind, **more):
        return {"image_id": image, "category_id": int(kind), "bbox": [*corners[:2], *corners[2:] - corners[:2]], **more}

    objects, found = [], []
    for image, (boxes, truth) in enumerate(scenes):
        for corners, kind, crowd in zip(truth.corners, truth.classes, truth.crowds, strict=True):
            objects.append(entry(image, corners, kind, iscrowd=int(crowd), area=1, id=len(objects) + 1))
        for corners, kind, score in zip(boxes.corners, boxes.classes, boxes.scores, strict=True):
            found.append(entry(image, corners, kind, score=score))
    coco = COCO()
    ids = {"images": [{"id": each} for each in range(len(scenes))], "categories": [{"id": each} for each in range(5)]}
    coco.dataset = {"info": {}, "annotations": objects, **ids}
    coco.createIndex()
    judge = COCOeval(coco, coco.loadRes(found), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    return judge.stats[:3]


@pytest.mark.parametrize("seed", range(6))
def test_map_is_that_of_pycocotools(seed):
    random = np.random.default_rng(seed)
    scenes = [scene(random) for _ in range(4 + 6 * seed)]
    by_iou = average_precisions(rankings(*zip(*scenes, strict=True)), np.ones((1, len(scenes))))[0]
    assert [by_iou.mean(), by_iou[0], by_iou[5]] == pytest.approx(by_pycocotools(scenes), abs=1e-9)
    assert 0.05 < by_iou.mean() < 0.95


def test_a_draw_scores_as_the_images_drawn():
    random = np.random.default_rng(0)
    scenes = [scene(random) for _ in range(12)]
    drawn = average_precisions(rankings(*zip(*scenes, strict=True)), np.tile([2, 0], (1, 6)))
    assert drawn.mean() == pytest.approx(by_pycocotools(scenes[::2])[0], abs=1e-9)

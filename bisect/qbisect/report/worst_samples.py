"""What float, int8 and the plan make of the worst samples. It is for the report alone."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from qbisect import schema
from qbisect.metrics.views import Viewer
from qbisect.report.ledger import has_own_scores
from qbisect.search.plan import Plan
from qbisect_workers.tasks.blobs import unpack
from qbisect_workers.tasks.looks import Look
from qbisect_workers.tasks.probes import Scoring

SHOWN_SAMPLES = 3
LEAST_SIDE = 16  # of an image; a smaller input is a feature map
YUV = {"nv12", "yuv444", "yuv444_128"}


@dataclass(frozen=True)
class SampleView:
    sample: str
    image: Image.Image | None
    kind: str  # as in metrics/views.py
    views: Mapping[str, np.ndarray]  # by model; float comes first
    batch: int = 1  # the views are of its first item, and the scores of all


def view_worst_samples(plan: Plan, result: schema.Result) -> list[SampleView]:
    """With the evaluator and the reference that gave their scores: a plan's own float model has other weights."""
    evaluator, reference = plan.evaluator, plan.toolchain.reference
    roles: list[schema.Role] = ["int8", "plan"] if has_own_scores(result) else ["int8"]
    probes = {role: probe for role in roles if (probe := plan.roles[role].artefact.probe)}
    scoring = Scoring(evaluator.subject, evaluator.scorer, reference, None, evaluator.padding, evaluator.samples.stream)
    blobs = {evaluator.samples.names[blob]: blob for blob in evaluator.samples.search}
    names = [worst.sample for worst in result.worst_samples[:SHOWN_SAMPLES]]
    feeds = [unpack(evaluator.catalog.read(blobs[name])) for name in names]
    images = [image_of(each, plan.inputs.source.colours) for each in feeds]
    tasks = [
        Look(scoring, (*probes.values(),), blobs[name], Viewer(evaluator.metric, image.size if image else None))
        for name, image in zip(names, images, strict=True)
    ]
    views = []
    for name, each, image, look in zip(
        names, feeds, images, evaluator.executor.perform(tasks, 1 + len(probes)), strict=True
    ):
        if look:
            seen = {model: look[str(at)] for at, model in enumerate(["float", *probes])}
            batch = next((len(array) for array in each.values() if array.ndim == 4), 1)
            views.append(SampleView(name, image, look["kind"].item(), seen, batch))
    return views


def image_of(feeds: Mapping[str, np.ndarray], colours: str) -> Image.Image | None:
    """The first input that is an image. Its mean and scale may be unknown, so its values are stretched."""
    for array in (array for array in feeds.values() if array.ndim == 4 and array.size):
        pixels = (np.moveaxis(array[0], 0, -1) if array.shape[1] in (1, 3) else array[0]).astype(float)
        height, width, channels = pixels.shape
        if channels in (1, 3) and min(height, width) >= LEAST_SIDE:
            if colours in YUV and channels == 3:
                return Image.frombytes("YCbCr", (width, height), _bytes(pixels + 128)).convert("RGB")
            stretched = (pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)
            ordered = stretched[..., ::-1] if colours == "bgr" else stretched
            return Image.frombytes("RGB" if channels == 3 else "L", (width, height), _bytes(ordered))
    return None


def _bytes(pixels: np.ndarray) -> bytes:
    return pixels.clip(0, 255).round().astype(np.uint8).tobytes()

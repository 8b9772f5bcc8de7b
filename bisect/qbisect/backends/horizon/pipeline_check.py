"""The pipeline check: whether the config and its data give the model the input that it was trained on.

Float and int8 get the same wrong input, so they can agree well while the model is useless on the board. What the data
proves is an objection. What it only suggests is a note.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import onnx

from qbisect.backends.horizon.config import HbConfig
from qbisect.backends.horizon.inputs import InputSettings, calibration_samples, given_samples, input_settings
from qbisect.diagnose.premises import Objection
from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.model.graphs import Topology
from qbisect.samples import InputSpec, SampleSet
from qbisect.wording import tr

SAMPLES, SAMPLE_BYTES = 32, 2**28
NORMALISED_TOP = 3  # the usual means and scales leave values below it
NORMALISED_SPAN = 16  # and any that were seen, a span below this
TOO_HIGH = 320  # resizing in float overshoots 255, but not so far
DEPTH_SCALES = {4, 16, 64, 256, 257}  # from 8 bits to the 10, 12, 14 or 16 that a model was trained on
BANDS, MOST_COMPARED = 8, 256
SURELY_ROUGHER, MAYBE_ROUGHER = 1.5, 1.25  # noise has 1, and images in the right layout have less
SMALLEST_SIDE = 16  # below it, neighbours are not alike in any layout
FEW_IMAGES, MOSTLY = 10, 2 / 3

Finding = Objection | str


@dataclass(frozen=True, eq=False)
class _Data:
    """Some samples of one input, in the training format."""

    source: str
    settings: InputSettings
    samples: Sequence[np.ndarray]

    @cached_property
    def values(self) -> np.ndarray:
        """Each one once, in rising order."""
        return np.unique(np.concatenate([np.unique(sample) for sample in self.samples]))

    @property
    def is_whole(self) -> bool:
        return bool((self.values == np.round(self.values)).all())

    @property
    def holds_labels(self) -> bool:
        """Small whole numbers, such as a mask's, under a config that is not meant for 0..255."""
        return self.is_whole and self.values[0] >= 0 and self.values[-1] < NORMALISED_SPAN and not self.settings.shrinks

    def share(self, holds: Callable[[np.ndarray], np.ndarray]) -> float:
        return float(np.mean([holds(sample).mean() for sample in self.samples]))

    @property
    def images(self) -> list[np.ndarray]:
        """The samples that have three channels, as the config lays them out."""
        axis = self.settings.channel_axis
        return [sample[0] for sample in self.samples if sample.ndim == 4 and sample.shape[axis] == 3]


def check_pipeline(
    job: Job, config: HbConfig | None, inputs: Sequence[InputSpec], floats: Collection[onnx.ModelProto]
) -> tuple[Objection | None, list[str]]:
    """What is surely wrong, and the suspicions."""
    if config is None or not config.preprocesses:
        return None, []
    settings, findings = input_settings(config, inputs), list[Finding]()
    sets = {
        option: given_samples(job.located(path), config, inputs, job)
        for option, path in (("--samples", job.samples), ("--holdout", job.holdout))
        if path and job.hb_config
    }
    given, calibration = [_read(*each, settings) for each in sets.items()], dict[str, _Data]()
    with suppress(InputError):  # with --samples, the calibration data need not be at hand
        found = calibration_samples(config, inputs)
        calibration = _read("cal_data_dir", found, settings)
        findings += chain.from_iterable(_swapped(found, data) for each in given for data in each.values())
    for name, each in settings.items():
        sources = [source[name] for source in (calibration, *given) if source]
        for data in sources:
            findings += [*_range(data), *_layout(data), *_colour_order(data)]
        if each.is_pixels:
            findings += _ignored(each)
            if not (sources and sources[0].holds_labels):
                findings += _normalisation(each, floats)
    objections = [each for each in findings if isinstance(each, Objection)]
    return _joined(objections), [each for each in findings if isinstance(each, str)]


def _read(source: str, found: SampleSet, settings: Mapping[str, InputSettings]) -> dict[str, _Data]:
    count = min(SAMPLES, math.ceil(SAMPLE_BYTES / sum(array.nbytes for array in found.samples[0].read().values())))
    read = [sample.read() for sample in found.samples[:: math.ceil(len(found.samples) / count)]]
    return {name: _Data(source, each, [arrays[name] for arrays in read]) for name, each in settings.items()}


def _joined(objections: Sequence[Objection]) -> Objection | None:
    """All at once, since the user needs a build to try each correction."""
    findings, remedies = [each.finding for each in objections], dict.fromkeys(each.remedy for each in objections)
    return Objection(" ".join(findings), " ".join(remedies)) if objections else None


def _range(data: _Data) -> Iterator[Finding]:
    if not data.settings.is_pixels:
        return
    settings, low, high = data.settings, float(data.values[0]), float(data.values[-1])
    seen = tr(
        "The data of {source} for the input {name} spans {low:.4g} to {high:.4g}.",
        source=data.source,
        name=settings.name,
        low=low,
        high=high,
    )
    centred = low < min(-high / 2, 0)  # resizing in float overshoots 0, but by less
    if centred or (low < high < NORMALISED_TOP and not data.is_whole) or _cut_to_bytes(data):
        yield _already_normalised(seen, settings)
    elif data.share(lambda values: values > TOO_HIGH) > 0.05:
        yield Objection(
            tr("{seen} On the board, {format} pixels are 0 to 255.", seen=seen, format=settings.runtime),
            tr(
                "Write the data again as pixels of 0 to 255, and leave the normalisation to norm_type, mean_value and "
                "scale_value. For deeper data, set input_type_rt to featuremap. Then build again."
            ),
        )
    elif low < high < NORMALISED_SPAN and not data.holds_labels:
        yield tr(
            "{seen} Pixels span 0 to 255. If the data was normalised, write it again without mean and scale: "
            "mean_value and scale_value apply those.",
            seen=seen,
        )


def _cut_to_bytes(data: _Data) -> bool:
    """Saved as uint8, normalised values are cut to 0, 1 and 2, and the negative ones wrap around to 255 and 254."""
    values = data.values
    if not (data.is_whole and data.settings.shrinks) or ((values >= NORMALISED_TOP) & (values < 254)).any():
        return False
    if values[-1] < NORMALISED_TOP:
        return len(values) > 1
    return data.share(lambda each: (each > 0) & (each < NORMALISED_TOP)) > 0.08  # black and white images have few


def _already_normalised(seen: str, settings: InputSettings) -> Objection:
    if settings.normalises:
        return Objection(
            tr(
                "{seen} It is normalised already, and the config normalises it again ({settings}).",
                seen=seen,
                settings=settings.normalisation,
            ),
            tr(
                "Write the data again as pixels of 0 to 255, with no mean and no scale. The built model applies "
                "norm_type, mean_value and scale_value itself. Then build again."
            ),
        )
    return Objection(
        tr(
            "{seen} It is normalised, but on the board the model gets {format} pixels of 0 to 255, and norm_type is "
            "{norm_type}.",
            seen=seen,
            format=settings.runtime,
            norm_type=settings.norm_type,
        ),
        tr(
            "Write the data again as pixels of 0 to 255. Set norm_type to data_mean_and_scale, and put the training's "
            "normalisation into mean_value and scale_value. Then build again."
        ),
    )


def _normalisation(settings: InputSettings, floats: Collection[onnx.ModelProto]) -> Iterator[Finding]:
    """Whether mean and scale can be meant for pixels of 0..255."""
    scale = max(map(abs, settings.scale), default=1.0)
    told = tr("The input {name} has {settings}.", name=settings.name, settings=settings.normalisation)
    formula = tr(
        "hb_mapper computes (pixel - mean_value) * scale_value from pixels of 0 to 255. For a mean and std of 0..1 "
        "images, set mean_value to 255 * mean, and scale_value to 1 / (255 * std). Then build again."
    )
    node = next(filter(None, (_divides_pixels(model, settings.name) for model in floats)), None)
    if settings.mean and all(0 < mean < 1 for mean in settings.mean):
        yield Objection(tr("{told} That mean_value is for pixels of 0 to 1.", told=told), formula)
    elif scale > 2 and scale not in DEPTH_SCALES:
        finding = tr("{told} With that scale_value its values span {span:.0f}.", told=told, span=255 * scale)
        yield Objection(finding, formula)
    elif settings.shrinks and node:
        yield Objection(
            tr(
                "{told} But the model scales its pixels itself, in {node}, so that is done twice.", told=told, node=node
            ),
            tr("Set norm_type to no_preprocess, and remove mean_value and scale_value. Then build again."),
        )
    elif 255 * scale < 0.1:
        yield tr(
            "{told} With that scale_value its values span only {span:.2g}. Check that it is not divided by 255 twice.",
            told=told,
            span=255 * scale,
        )


def _ignored(settings: InputSettings) -> Iterator[Finding]:
    for key in settings.ignored:
        yield tr(
            "hb_mapper ignores {key} for the input {name}, because norm_type is {norm_type}. "
            "If the model needs it, change norm_type and build again.",
            key=key,
            name=settings.name,
            norm_type=settings.norm_type,
        )


def _divides_pixels(model: onnx.ModelProto, name: str) -> str | None:
    """The node by which a model brings 0..255 down to about 1, before its first layer."""
    topology = Topology(model.graph)
    while len(topology.readers[name]) == 1:
        (node,) = topology.readers[name]
        constants = [np.abs(topology.array(other)) for other in node.input if other in topology.constants]
        if node.op_type in ("Mul", "Div") and constants:
            by_constant = node.op_type == "Div" and node.input[0] == name
            if (constants[0] > 50).all() if by_constant else node.op_type == "Mul" and (constants[0] < 1 / 50).all():
                return node.name
        elif node.op_type not in ("Add", "Cast", "Sub", "Transpose") and not node.name.startswith("HZ_PREPROCESS"):
            return None
        name = node.output[0]
    return None


def _layout(data: _Data) -> Iterator[Finding]:
    """Neighbouring pixels are alike. In the wrong layout, the neighbours come from other rows or other channels."""
    first, ratios = data.settings.channel_axis == 1, []
    for image in data.images:
        height, width = image.shape[1:] if first else image.shape[:2]
        if min(height, width) >= SMALLEST_SIDE:
            planes = _roughness(image.reshape(3, height, width))
            pixels = _roughness(image.reshape(height, width, 3).transpose(2, 0, 1))
            if planes and pixels:
                ratios.append(planes / pixels if first else pixels / planes)
    ratio = float(np.quantile(ratios, 0.25)) if ratios else 0.0
    if ratio < MAYBE_ROUGHER:
        return
    told, other = ("NCHW", "NHWC") if first else ("NHWC", "NCHW")
    finding = tr(
        "The data of {source} for the input {name} looks like {other}, but input_layout_train is {told}: "
        "read as {other}, its images are {ratio:.1f} times smoother.",
        source=data.source,
        name=data.settings.name,
        other=other,
        told=told,
        ratio=ratio,
    )
    remedy = tr("Transpose each image to {told} before you save it. Then build again.", told=told)
    yield Objection(finding, remedy) if ratio >= SURELY_ROUGHER else finding


def _roughness(planes: np.ndarray) -> float:
    """The mean step between neighbours, in the direction where it is larger."""
    return max(float(np.abs(np.diff(planes.astype(np.float32), axis=axis)).mean()) for axis in (1, 2))


def _colour_order(data: _Data) -> Iterator[Finding]:
    """Most photos have more red than blue. Sky and water do not, so this is never more than a note."""
    settings = data.settings
    if not settings.is_pixels or settings.trained not in ("rgb", "bgr"):
        return
    means = [np.moveaxis(image, settings.channel_axis - 1, 0).mean(axis=(1, 2)) for image in data.images]
    blue_leads = [(mean[2] - mean[0]) * (1 if settings.trained == "rgb" else -1) for mean in means]
    coloured = [lead > 0 for lead in blue_leads if abs(lead) > 4]
    if len(coloured) >= FEW_IMAGES and np.mean(coloured) >= MOSTLY:
        yield tr(
            "Read as {format} (input_type_train), {blue} of {all} coloured images of {source} have more blue than red. "
            "Most photos have more red. Check that red and blue are not swapped: OpenCV reads BGR.",
            format=settings.trained,
            blue=sum(coloured),
            all=len(coloured),
            source=data.source,
        )


def _swapped(calibration: SampleSet, data: _Data) -> Iterator[Finding]:
    """An image that is among the samples and the calibration data shows the colour order for sure."""
    settings, ours = data.settings, _thumbnails(data)
    if not (settings.is_pixels and settings.trained in ("rgb", "bgr") and ours):
        return
    straight, reverse = np.full(len(ours), np.inf), np.full(len(ours), np.inf)
    for sample in calibration.samples[:MOST_COMPARED]:
        for theirs in _thumbnails(replace(data, samples=[sample.read()[settings.name]])):
            straight = np.minimum(straight, np.abs(ours - theirs).mean(axis=(1, 2)))
            reverse = np.minimum(reverse, np.abs(ours - theirs[::-1]).mean(axis=(1, 2)))
    if (count := int(((reverse < 1) & (straight > 4)).sum())) > max(1, (straight < 1).sum()):
        yield Objection(
            tr(
                "{count} images of {source} are in cal_data_dir too, with red and blue swapped.",
                count=count,
                source=data.source,
            ),
            tr(
                "Both must be {format}, as input_type_train says. OpenCV reads BGR, and Pillow reads RGB. "
                "If you change the calibration data, build again.",
                format=settings.trained,
            ),
        )


def _thumbnails(data: _Data) -> list[np.ndarray]:
    """For each image and channel, the means of a few bands of rows. Another way to resize leaves them the same."""
    planes = (np.moveaxis(image, data.settings.channel_axis - 1, 0).reshape(3, -1) for image in data.images)
    return [np.stack([band.mean(axis=1) for band in np.array_split(each, BANDS, axis=1)], axis=1) for each in planes]

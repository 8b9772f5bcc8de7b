"""Samples as hb_mapper reads them: raw files in the training format, converted to the format on the board.

Mean and scale are not applied here: the compiler has put them into the model's first node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from qbisect.backends.horizon.build import is_stray
from qbisect.backends.horizon.config import CALIBRATION, INPUT, HbConfig
from qbisect.errors import InputError, listing
from qbisect.samples import InputSpec, Sample, SampleOptions, SampleSet, find_samples
from qbisect_workers.horizon.vendor import halve_colour

# BT.601, from R, G, B and 1.
FULL_RANGE = np.array([[0.299, 0.587, 0.114, 0], [-0.169, -0.331, 0.5, 128], [0.5, -0.419, -0.081, 128]])
VIDEO_RANGE = np.array([[0.257, 0.504, 0.098, 16], [-0.148, -0.291, 0.439, 128], [0.439, -0.368, -0.071, 128]])
FORMATS = ("featuremap", "rgb", "bgr", "gray", "yuv444", "yuv444_128", "nv12")
FILE_TYPES = ("uint8", "float32", "int32", "int16", "int8")
NORM_TYPES = ("no_preprocess", "data_mean", "data_scale", "data_mean_and_scale", "mean_file", "mean_file_and_scale")


@dataclass(frozen=True)
class InputSettings:
    """What a config says of one input."""

    name: str
    trained: str
    runtime: str
    channel_axis: int
    video_range: bool
    norm_type: str
    mean: tuple[float, ...]  # empty if norm_type applies none
    scale: tuple[float, ...]
    ignored: tuple[str, ...]  # keys whose values would change the input, if norm_type applied them

    @property
    def is_pixels(self) -> bool:
        """Whether the board gives the model values of 0..255."""
        return self.runtime != "featuremap" and self.trained in ("rgb", "bgr", "gray", "yuv444")

    @property
    def normalises(self) -> bool:
        return any(self.mean) or any(scale != 1 for scale in self.scale)

    @property
    def shrinks(self) -> bool:
        """Whether the scale brings 0..255 down to a few units."""
        return max(map(abs, self.scale), default=1.0) < 1 / 16

    @property
    def normalisation(self) -> str:
        """In the config's words."""
        lists = {"mean_value": self.mean, "scale_value": self.scale}
        shown = (f"{key}: {' '.join(f'{value:.4g}' for value in values)}" for key, values in lists.items() if values)
        return ", ".join([f"norm_type: {self.norm_type}", *shown])


@dataclass(frozen=True)
class Conversion:
    trained: str
    runtime: str
    channel_axis: int
    video_range: bool
    as_calibrated: bool = False  # with nv12's halved colour. Else that is left to the input's quantizer.

    def __call__(self, sample: np.ndarray) -> np.ndarray:
        if self.runtime == "featuremap":
            return sample
        pixels = np.moveaxis(sample, self.channel_axis, -1)
        if self.trained in ("rgb", "bgr") and self.runtime != self.trained:
            rgb = pixels[..., ::-1] if self.trained == "bgr" else pixels
            pixels = pixels[..., ::-1] if self.runtime in ("rgb", "bgr") else self._yuv(rgb)
        return np.ascontiguousarray(np.moveaxis(pixels, -1, self.channel_axis) - 128, np.float32)

    def _yuv(self, rgb: np.ndarray) -> np.ndarray:
        matrix = (VIDEO_RANGE if self.video_range else FULL_RANGE).astype(np.float32)
        yuv = rgb @ matrix[:, :3].T + matrix[:, 3]
        if self.as_calibrated and self.runtime == "nv12" and not self.video_range:
            halve_colour(yuv)
            return np.floor(yuv)
        return yuv


def calibration_samples(config: HbConfig, inputs: Sequence[InputSpec]) -> SampleSet:
    """In the training format."""
    folders = [config.located(folder) for folder in config.paths(CALIBRATION, "cal_data_dir")]
    if not folders or config.get(CALIBRATION, "preprocess_on"):
        reason = (
            "preprocess_on makes hb_mapper resize images in a way of its own" if folders else "it has no cal_data_dir"
        )
        raise InputError(f"{config.path}: {reason}. Give --samples, in the model's training format.")
    inputs = _in_config_order(config, inputs)
    kinds = _per_input(config, CALIBRATION, "cal_data_type", inputs, FILE_TYPES, "")
    if len(folders) != len(inputs):
        raise InputError(
            f"{config.path}: cal_data_dir names {len(folders)} folders for {len(inputs)} inputs. Give one each."
        )
    columns, notes = [], []
    for folder in folders:
        if not folder.is_dir():
            raise InputError(
                f"{config.path}: its cal_data_dir {folder} is no folder. Correct the path, or give --samples."
            )
        files = sorted(folder.iterdir(), key=lambda file: file.name)
        stray = [file for file in files if is_stray(file) or file.is_dir()]
        notes += [f"{folder}: skipped {listing(file.name for file in stray)}."] if stray else []
        columns.append([file for file in files if file not in stray])
    if not columns[0] or len(set(map(len, columns))) > 1:
        counts = listing(f"{len(files)} in {folder}" for files, folder in zip(columns, folders, strict=True))
        raise InputError(
            f"{config.path}: the calibration files number {counts}. Each input needs the same, and at least one."
        )
    kinds = [
        kind or ("float32" if folder.name.endswith("_f32") else "uint8")
        for kind, folder in zip(kinds, folders, strict=True)
    ]

    def read(files: Sequence[Path]) -> dict[str, np.ndarray]:
        return {
            # hb_mapper reads a .npy file as raw bytes, header and all.
            spec.name: _read_npy(file, spec)
            if config.compiler == "hb_compile" and file.suffix.lower() == ".npy"
            else _read_raw(file, kind, spec)
            for spec, kind, file in zip(inputs, kinds, files, strict=True)
        }

    samples = tuple(Sample(files[0].name, partial(read, files)) for files in zip(*columns, strict=True))
    return SampleSet(samples, tuple(notes), tuple(file for files in columns for file in files))


def given_samples(path: Path, config: HbConfig, inputs: Sequence[InputSpec], options: SampleOptions) -> SampleSet:
    """In the training format. Images keep their 0..255 if the build's models normalise them."""
    trained = set(config.each(INPUT, "input_type_train"))
    defaults: dict[str, tuple[float, ...]] = {} if "featuremap" in trained else {"scale": (1.0,)}
    if defaults and not config.preprocesses:
        defaults = _normalisation_of_images(config) if len(inputs) == 1 else {}
    colour = {"color": trained.pop()} if len(trained) == 1 and trained < {"rgb", "bgr", "gray"} else {}
    unset = {name: value for name, value in (defaults | colour).items() if getattr(options, name) is None}
    return find_samples(path, inputs, options.model_copy(update=unset))


def _normalisation_of_images(config: HbConfig) -> dict[str, tuple[float, ...]]:
    """hb_compile needs no norm_type, and takes std_value in place of scale_value too."""
    norm = config.get(INPUT, "norm_type", "data_mean_and_scale")
    mean, scale, std = (_numbers(config, key, 0) for key in ("mean_value", "scale_value", "std_value"))
    scale = scale or tuple(1 / value for value in std if value)
    mean, scale = mean if "mean" in norm else (), () if norm in ("no_preprocess", "data_mean") else scale
    return {"mean": mean or (0.0,), "scale": scale or (1.0,)}


def converted(
    samples: SampleSet, config: HbConfig, inputs: Sequence[InputSpec], as_calibrated: bool = False
) -> SampleSet:
    """As the calibrated model takes them."""
    if not config.preprocesses:
        return samples
    conversions = {
        name: Conversion(each.trained, each.runtime, each.channel_axis, each.video_range, as_calibrated)
        for name, each in input_settings(config, inputs).items()
    }

    def read(sample: Sample) -> dict[str, np.ndarray]:
        arrays = sample.read()
        return {name: conversion(arrays[name]) for name, conversion in conversions.items()}

    return replace(samples, samples=tuple(replace(sample, read=partial(read, sample)) for sample in samples.samples))


def input_settings(config: HbConfig, inputs: Sequence[InputSpec]) -> dict[str, InputSettings]:
    inputs = _in_config_order(config, inputs)
    columns = zip(
        inputs,
        _per_input(config, INPUT, "input_type_train", inputs, FORMATS, ""),
        _per_input(config, INPUT, "input_type_rt", inputs, FORMATS, ""),
        _per_input(config, INPUT, "input_layout_train", inputs, ("NCHW", "NHWC"), "NCHW"),
        _per_input(config, INPUT, "input_space_and_range", inputs, ("regular", "bt601_video"), "regular"),
        _per_input(config, INPUT, "norm_type", inputs, NORM_TYPES, "no_preprocess"),
        strict=True,
    )
    settings = {}
    for index, (spec, trained, runtime, layout, space, norm) in enumerate(columns):
        mean, scale = (_numbers(config, key, index) for key in ("mean_value", "scale_value"))
        idle = {"mean_value": "mean" not in norm and any(mean), "scale_value": "scale" not in norm and {*scale} - {1}}
        settings[spec.name] = InputSettings(
            spec.name,
            trained,
            runtime,
            layout.index("C"),
            runtime == "nv12" and space == "bt601_video",
            norm,
            mean if "mean" in norm else (),
            scale if "scale" in norm else (),
            tuple(key for key, is_idle in idle.items() if is_idle),
        )
    return settings


def _numbers(config: HbConfig, key: str, index: int) -> tuple[float, ...]:
    """Empty for anything else than numbers: hb_mapper takes that where norm_type does not use it."""
    try:
        return tuple(map(float, config.each(INPUT, key)[index].replace(",", " ").split()))
    except (IndexError, ValueError):
        return ()


def _in_config_order(config: HbConfig, inputs: Sequence[InputSpec]) -> list[InputSpec]:
    by_name = {spec.name: spec for spec in inputs}
    names = config.each(INPUT, "input_name") or list(by_name)
    if sorted(names) != sorted(by_name):
        raise InputError(
            f"{config.path}: input_name is {listing(names)}, but the build takes {listing(by_name)}. Build it again."
        )
    return [by_name[name] for name in names]


def _per_input(
    config: HbConfig, section: str, key: str, inputs: Sequence[InputSpec], known: Sequence[str], default: str
) -> list[str]:
    items = [item if item not in ("", "None") else default for item in config.each(section, key)] or [default] * len(
        inputs
    )
    if len(items) != len(inputs) or not set(items) <= {*known, default}:
        raise InputError(
            f"{config.path}: {key} is {config.get(section, key)!r}. "
            f"Give one of {', '.join(known)} for each of the {len(inputs)} inputs, with ; between."
        )
    return items


def _read_npy(file: Path, spec: InputSpec) -> np.ndarray:
    return find_samples(file, [spec], SampleOptions.model_validate({})).samples[0].read()[spec.name]


def _read_raw(file: Path, kind: str, spec: InputSpec) -> np.ndarray:
    shape = [size or 1 for size in spec.shape or ()]
    expected = int(np.prod(shape)) * np.dtype(kind).itemsize
    if file.stat().st_size != expected:
        raise InputError(
            f"{file}: it has {file.stat().st_size:,} bytes, and {kind}{shape} for {spec.name} takes {expected:,}. "
            "Check cal_data_type in the config, or write the file again."
        )
    values = np.fromfile(file, kind).reshape(shape).astype(spec.dtype)
    if not np.isfinite(values).all():
        raise InputError(f"{file}: it holds NaN or infinity. Remove it, or write it again.")
    return values

"""Turn a stored array into exactly what a model input takes, or say why that would be a guess."""

import numpy as np

from qbisect.errors import InputError
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.records import InputSpec

LEAST_SIDE, SMOOTHER = 16, 0.8  # noise of that size is equally rough in both orders, within a tenth


def fit(array: np.ndarray, spec: InputSpec, options: SampleOptions, where: object) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where}: holds {array.dtype}, not real numbers. Save numbers for {spec}.")
    if not np.isfinite(array).all():
        raise InputError(f"{where}: holds NaN or Inf for {spec}. Remove the sample, or correct what wrote it.")
    array = _arrange(array, spec, options.layout, where)
    if spec.dtype.kind == "f" and (array.ndim == 4 or array.dtype == np.uint8):
        array = _normalize(array, spec, options, where)
    return _cast(array, spec, where)


def check_axis_order(array: np.ndarray, spec: InputSpec, where: object) -> None:
    """A raw file has no shape. But an image that is read in the wrong axis order is far rougher than in its own."""
    if array.ndim != 4 or (size := dict(zip(spec.layout, array.shape, strict=True)))["c"] not in (3, 4):
        return
    if min(size["h"], size["w"]) < LEAST_SIDE:
        return

    def roughness(layout: str) -> float:
        image = array.reshape([size[axis] for axis in layout]).astype(np.float32)
        return sum(np.abs(np.diff(image, axis=layout.index(axis))).mean() for axis in "hw")

    other = "nhwc" if spec.layout == "nchw" else "nchw"
    if roughness(other) < SMOOTHER * roughness(spec.layout):
        raise InputError(
            f"{where}: it looks like an image in {other.upper()} order, and {spec} is {spec.layout.upper()}. "
            f"Pass --layout {other}, or --layout {spec.layout} to read it as it is."
        )


def _arrange(stored: np.ndarray, spec: InputSpec, layout: str | None, where: object) -> np.ndarray:
    array = stored[None] if spec.shape and stored.ndim == len(spec.shape) - 1 else stored
    arranged = _transpose(array, layout or spec.layout, spec.layout)
    if _matches(arranged, spec):
        return arranged
    remedy = "Give samples made for this model, one a file. A stack of samples is given alone, by its own path."
    for other in ("nchw", "nhwc"):
        if _matches(_transpose(array, other, spec.layout), spec):
            remedy = f"If its axes are {other.upper()}, pass --layout {other}."
    raise InputError(f"{where}: shape {list(stored.shape)} does not fit {spec}. {remedy}")


def _transpose(array: np.ndarray, source: str, backend: str) -> np.ndarray:
    return array.transpose([source.index(axis) for axis in backend]) if array.ndim == 4 else array


def _matches(array: np.ndarray, spec: InputSpec) -> bool:
    if spec.shape is None:
        return True
    if array.ndim != len(spec.shape) or (array.ndim > 1 and not len(array)):
        return False
    return all(want in (None, size) for size, want in zip(array.shape, spec.shape, strict=True))


def _normalize(array: np.ndarray, spec: InputSpec, options: SampleOptions, where: object) -> np.ndarray:
    if options.scale is None and array.dtype == np.uint8:
        raise InputError(
            f"{where}: holds 0..255 pixels, and the range of {spec} is not known. "
            "Pass --scale (1/255 for 0..1, or 1 to keep them), and --mean if the model subtracts one."
        )
    if options.scale is None and options.mean is None:
        return array
    axis = spec.layout.index("c")
    channels = array.shape[axis] if array.ndim == 4 else 1

    def per_channel(flag: str, values: tuple[float, ...]) -> np.ndarray:
        if len(values) not in (1, channels):
            raise InputError(
                f"{where}: {flag} has {len(values)} numbers for {channels} channel(s). Give 1 or one each."
            )
        return np.reshape(values, [-1 if i == axis else 1 for i in range(array.ndim)])

    return (array - per_channel("--mean", options.mean or (0.0,))) * per_channel("--scale", options.scale or (1.0,))


def _cast(array: np.ndarray, spec: InputSpec, where: object) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.array(array, dtype=spec.dtype, order="C")
    # Between floats, rounding is expected and only overflow is a loss.
    kept = np.isfinite(cast).all() if array.dtype.kind == spec.dtype.kind == "f" else _same_values(cast, array)
    if not kept:
        raise InputError(f"{where}: its {array.dtype} values would change in {spec}. Save them as {spec.dtype}.")
    return cast


def _same_values(cast: np.ndarray, array: np.ndarray) -> bool:
    # Comparing alone misses integers that floats round; casting back alone misses a wrapped sign.
    with np.errstate(invalid="ignore"):
        return np.array_equal(cast, array) and np.array_equal(cast.astype(array.dtype), array)

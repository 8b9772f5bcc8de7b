"""Decode an image and bring it to the model's size, channels and axis order."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from qbisect.errors import InputError
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.arrays import check_sample_size, reading
from qbisect.samples.names import format_of, image_formats
from qbisect.samples.records import InputSpec

LETTERBOX_GRAY = "#727272"  # 114, which the YOLO family pads with


def read_image(path: Path, spec: InputSpec, options: SampleOptions) -> np.ndarray:
    """uint8 pixels as [1, H, W, C]."""
    axes = options.shape_for(spec.shape, spec.layout) if spec.shape and len(spec.shape) == 4 else None
    if axes is None or axes["c"] not in (1, 3, None) or axes["n"] not in (1, None):
        raise InputError(f"{path}: {spec} does not take one image of 1 or 3 channels. Save the samples as .npy.")
    color = options.color or ("gray" if axes["c"] == 1 else None)
    if color is None or axes["c"] not in (None, 1 if color == "gray" else 3):
        choice = "gray" if axes["c"] == 1 else "rgb or --color bgr"
        scale = ", and --scale (1/255 for 0..1)" if spec.dtype.kind == "f" and options.scale is None else ""
        raise InputError(f"{path}: an image does not say which channels {spec} takes. Pass --color {choice}{scale}.")

    image = _decode(path, "L" if color == "gray" else "RGB")
    size = (axes["w"] or image.width, axes["h"] or image.height)
    if options.size not in (None, "{}x{}".format(*size)):
        raise InputError(f"{path}: --size {options.size} differs from the fixed size of {spec}. Leave --size out.")
    check_sample_size(path, size[0] * size[1] * len(image.mode) * spec.dtype.itemsize)
    if image.size != size:
        if options.resize is None:
            raise InputError(
                f"{path}: is {image.width}x{image.height}, not the {size[0]}x{size[1]} wanted for {spec}. "
                "Pass --resize stretch or --resize letterbox, as in training."
            )
        image = _resize(image, size, options.resize)
    pixels = np.atleast_3d(np.asarray(image))[None]
    return pixels[..., ::-1] if color == "bgr" else pixels


def is_image(path: Path) -> bool:
    """By its suffix, or else by a header that raw numbers do not have by chance."""
    if format_of(path) != "raw":
        return path.suffix.lower() in image_formats()
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=("JPEG", "PNG", "WEBP")):
        return True
    return False


def image_size(path: Path) -> tuple[int, int]:
    """Width and height, the right way up."""
    return _decode(path, "L").size


def letterbox_frame(image: tuple[float, float], size: tuple[int, int]) -> np.ndarray:
    """The left, top, right and bottom of an image in its letterbox."""
    scaled = np.round(np.multiply(image, np.divide(size, image).min()))
    start = np.round((size - scaled) / 2)
    return np.concatenate([start, start + scaled])


def _decode(path: Path, mode: str) -> Image.Image:
    # Pillow's warnings are about size, which is checked here, and about the transparency that is dropped.
    with reading(path), warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(path, formats=sorted(set(image_formats().values())))
        except Image.DecompressionBombError as error:
            raise InputError(f"{path}: has more pixels than the limit allows. Use smaller images.") from error
        with image:
            check_sample_size(path, image.width * image.height * len(mode) * 4)
            if _has_deep_pixels(image):
                raise InputError(
                    f"{path}: has more than 8 bits a channel. Read it with --preprocess, or save the samples as .npy."
                )
            return ImageOps.exif_transpose(image).convert(mode)


def _has_deep_pixels(image: ImageFile.ImageFile) -> bool:
    """Pillow gives colour images 8 bits whatever they hold. Only the decoder's arguments tell."""
    decoding = " ".join(f"{tile.codec_name} {tile.args}" for tile in image.tile)
    largest = re.search(r"^ppm.* (\d+)\)", decoding)
    return image.mode[0] in "IF" or bool(re.search(r";16[BLN]", decoding) or (largest and int(largest[1]) > 255))


def _resize(image: Image.Image, size: tuple[int, int], how: str) -> Image.Image:
    if how == "stretch":
        return image.resize(size, Image.Resampling.BILINEAR)
    return ImageOps.pad(image, size, Image.Resampling.BILINEAR, color=LETTERBOX_GRAY)

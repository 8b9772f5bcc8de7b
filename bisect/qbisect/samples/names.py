"""What the name of a file or a key says: its order, its format, and the input that it is for."""

import re
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from PIL import Image

from qbisect.errors import InputError, listing
from qbisect.samples.records import InputSpec

_ARRAYS = {".npy": "npy", ".npz": "npz", ".pb": "pb"}
# Of Pillow's formats: .rgb is mostly a raw file, EPS starts another program, and Pillow cannot decode the others.
_NO_IMAGES = {"SGI", "EPS", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_SYSTEM = re.compile(r"\..*|thumbs\.db|desktop\.ini|__macosx|__pycache__|@eadir|.*\Wzone\.identifier", re.IGNORECASE)
_ABOUT_SAMPLES = re.compile(r"(readme|license|labels?)(\..*)?|classes\.txt", re.IGNORECASE)
_TEXTS = (".txt", ".lst", ".list", ".md", ".json", ".csv", ".xml", ".yml", ".yaml", ".ini", ".log", ".py", ".sh")


@cache
def image_formats() -> dict[str, str]:
    """Those that Pillow reads, by suffix."""
    known = Image.registered_extensions()
    return {suffix: name for suffix, name in known.items() if name in Image.OPEN and name not in _NO_IMAGES}


def format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    return "image" if suffix in image_formats() else _ARRAYS.get(suffix, "raw")


def is_system_file(path: Path) -> bool:
    """Or folder: one that the user never made."""
    return bool(_SYSTEM.fullmatch(path.name))


def is_stray(path: Path, texts_too: bool = True) -> bool:
    """A file that lies among samples, and is none."""
    is_text = texts_too and path.suffix.lower() in _TEXTS
    return is_text or is_system_file(path) or bool(_ABOUT_SAMPLES.fullmatch(path.name))


def natural_order(path: Path) -> tuple[list[int | str], str]:
    """2.npy before 10.npy. The suffix only breaks ties, so that the order is the same in every format."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", path.stem))], path.name


def key_for(spec: InputSpec, keys: Collection[str]) -> str | None:
    """The input's name, or the one key that spells it with other punctuation, as tools do for '/' and ':'."""
    if spec.name in keys:
        return spec.name
    alike = [key for key in keys if re.findall(r"[^\W_]+", key) == re.findall(r"[^\W_]+", spec.name)]
    return alike[0] if len(alike) == 1 else None


def keys_for(inputs: Sequence[InputSpec], keys: Collection[str], where: object) -> list[str]:
    if len(inputs) == len(keys) == 1:
        return list(keys)
    found = [key for spec in inputs if (key := key_for(spec, keys)) is not None]
    if len(set(found)) < len(inputs):
        raise InputError(
            f"{where}: names {listing(keys) or 'nothing'}, but the model's inputs are "
            f"{listing(spec.name for spec in inputs)}. Give each input under its own name."
        )
    return found

"""True labels, and how they find their samples."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from qbisect.errors import InputError, listing
from qbisect.samples.records import Sample

T = TypeVar("T")
_SUFFIXES = re.compile(
    r"(\.(jpe?g|png|bmp|webp|tiff?|p[pg]m))?(\.[a-z]\w*)?$"
)  # a.jpg, a.npy and a.jpg.bin are one sample


@dataclass(frozen=True, eq=False)
class Objects:
    """What one image shows."""

    corners: np.ndarray  # [count, 4]: left, top, right, bottom, as shares of the image's width and height
    classes: np.ndarray
    crowds: np.ndarray  # boxes around many objects, in which a detection is neither right nor wrong
    size: tuple[float, float] | None = None  # of the image, where the labels tell it


@dataclass(frozen=True)
class Labels(Generic[T]):
    values: Sequence[T | None]  # of each sample
    notes: tuple[str, ...] = ()


def by_name(source: Path, entries: Iterable[tuple[str, T]], samples: Sequence[Sample]) -> list[T | None]:
    """The entry with each sample's file name, whatever its suffix. Among several, the folders decide."""
    fitting: dict[tuple[str, ...], list[tuple[str, T]]] = defaultdict(list)
    for name, value in entries:
        for ending in _endings(name):
            if len(found := fitting[ending]) < 2 and not (found and found[0][1] == value):
                found.append((name, value))
    values: list[T | None] = []
    for sample in samples:
        best = next((fitting[ending] for ending in _endings(str(sample.path or sample.name)) if ending in fitting), [])
        if len(best) > 1:
            raise InputError(
                f"{source}: {listing(name for name, _ in best)} all fit the sample {sample.name}. "
                "Keep one label for it, or give the files different names."
            )
        values.append(best[0][1] if best else None)
    return values


def _endings(name: str) -> list[tuple[str, ...]]:
    """The longest first."""
    parts = tuple(name_parts(name))
    return [parts[:length] for length in range(len(parts), 0, -1)]


def plain(text: str) -> str:
    """One spelling for no-break spaces, wide letters and the accents of macOS."""
    return unicodedata.normalize("NFKC", text).strip()


def name_parts(name: str) -> list[str]:
    """The file's name without its suffix, then its folders, innermost first."""
    return _SUFFIXES.sub("", plain(name).lower().replace("\\", "/"), count=1).split("/")[::-1]

"""What the name of a file or a key says: its order, its format, and the input that it is for."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from qbisect.errors import InputError, listing
from qbisect.samples.records import InputSpec

_FORMATS = {".npy": "npy", ".npz": "npz", ".pb": "pb"} | dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp"), "picture")
_STRAY = re.compile(
    r"\..*|thumbs\.db|(readme|license|labels?)(\..*)?|.*\.(txt|lst|list|md|json|csv|xml|ya?ml|ini|log|py|sh)",
    re.IGNORECASE,
)


def format_of(path: Path) -> str:
    return _FORMATS.get(path.suffix.lower(), "raw")


def is_stray(path: Path) -> bool:
    return bool(_STRAY.fullmatch(path.name))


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

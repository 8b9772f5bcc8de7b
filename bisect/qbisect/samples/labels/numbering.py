"""From the names of classes to their places in the model's output."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from qbisect.errors import InputError, listing
from qbisect.samples.labels.records import plain
from qbisect.samples.lists import read_text

NAMES_FILE = "classes.txt"


def names_file(source: Path) -> Path | None:
    """The model's class names in order, in the labels' folder or beside their file."""
    folder = source if source.is_dir() else source.parent
    return next((file for file in folder.iterdir() if file.name.lower() == NAMES_FILE and file != source), None)


def listed_numbers(file: Path, names: Sequence[str], count: int | None) -> dict[str, int]:
    known = [plain(line) for line in read_text(file).splitlines() if line.strip()]
    if count not in (None, len(known)):
        raise InputError(f"{file}: it names {len(known)} classes, and the model has {count}. Give one name a line.")
    counts = Counter(known)
    if unknown := [name for name in dict.fromkeys(names) if counts[plain(name)] != 1]:
        raise InputError(f"{file}: it must name each of the classes {listing(unknown)} once. Correct it.")
    numbers = {name: number for number, name in enumerate(known)}
    return {name: numbers[plain(name)] for name in names}


def check_number(where: object, number: float, count: int | None) -> int:
    if number < 0 or number % 1 or (count and number >= count):
        most = f" to {count - 1}" if count else " up"
        raise InputError(f"{where}: there is no class {number:g}. Number the classes as the model does, from 0{most}.")
    return int(number)


def unknown_order(source: Path, found: int, count: int | None) -> InputError:
    return InputError(
        f"{source}: it has {found} classes and the model has {count}, so their order is not known. "
        f"Write the model's class names in {(source if source.is_dir() else source.parent) / NAMES_FILE}, one a line."
    )

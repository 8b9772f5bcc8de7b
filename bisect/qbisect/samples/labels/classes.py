"""A class for each sample: a folder for each class, a list, or an array."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from qbisect.errors import InputError
from qbisect.samples.arrays import open_npy
from qbisect.samples.labels.numbering import check_number, listed_numbers, names_file, unknown_order
from qbisect.samples.labels.records import Labels, by_name, name_parts, plain
from qbisect.samples.lists import list_lines
from qbisect.samples.names import format_of, is_stray, is_system_file
from qbisect.samples.records import Sample
from qbisect.wording import tr

# Of a table's two columns, the most telling first.
TITLES = (
    ("filepath", "imagepath", "path", "filename", "file", "imagename", "image", "imageid", "id"),
    ("classid", "labelid", "label", "class", "target", "category"),
)
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")


def read_classes(path: Path, samples: Sequence[Sample], count: int) -> Labels[int]:
    if path.is_dir():
        folders = [entry for entry in path.iterdir() if entry.is_dir() and not is_system_file(entry)]
        names = [folder.name for folder in folders]
        files = (
            (file, folder) for folder in folders for file in folder.rglob("*") if not is_stray(file, texts_too=False)
        )
        rows = [[file.relative_to(path).as_posix(), folder.name] for file, folder in files]
    else:
        rows = _array_rows(path) if format_of(path) == "npy" else _list_rows(path, samples)
        names = [row[-1] for row in rows]
    if not rows:
        raise InputError(
            f"{path}: holds no labels. Give a folder for each class, a list, COCO JSON or YOLO text files."
        )
    numbers, notes = _numbers(path, names, count)
    if len(rows[0]) > 1:
        return Labels(by_name(path, ((name, numbers[label]) for name, label in rows), samples), notes)
    if len(rows) != len(samples):
        raise InputError(
            f"{path}: it has {len(rows)} labels for {len(samples)} samples. Give one for each sample, in order "
            "(those of --holdout, if that is given), or write the file name before each label."
        )
    return Labels([numbers[label] for (label,) in rows], notes)


def _array_rows(path: Path) -> list[list[str]]:
    array = open_npy(path).whole()
    if array.ndim == 0 or array.size != len(array):
        raise InputError(f"{path}: its shape is {list(array.shape)}. Save one class number for each sample.")
    return [[str(label)] for label in array.ravel().tolist()]


def _list_rows(path: Path, samples: Sequence[Sample]) -> list[list[str]]:
    """[file, label] or [label], for each line."""
    lines = [(number, plain(line)) for number, line in list_lines(path)]
    # A separator is on most lines; a comma in one file name is none.
    separator = next((mark for mark in "\t;," if sum(mark in line for _, line in lines) > len(lines) / 2), None)
    rows = [(number, cells) for number, line in lines if any(cells := _cells(line, separator))]
    for place, (_, cells) in enumerate(rows):
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in cells]
        columns = [titles.index(found[0]) for known in TITLES if (found := [each for each in known if each in titles])]
        if len(filled := [at for at, cell in enumerate(cells) if cell]) == 2 and set(titles) & set(TITLES[0]):
            columns = [columns[0], sum(filled) - columns[0]]  # the other one may have any title, such as breed
        if len(columns) == len(TITLES):
            rows = [(number, [*map(dict(enumerate(row)).get, columns, ("", ""))]) for number, row in rows[place + 1 :]]
            break
    else:
        rows = [(number, [cell for cell in row if cell]) for number, row in rows]
        rows = rows[1:] if len(rows) > 1 and _is_header([row for _, row in rows], samples) else rows
    for number, row in rows:
        if len(row) > 2 or len(row) != len(rows[-1][1]) or not all(row) or format_of(Path(row[-1])) != "raw":
            raise InputError(
                f"{path}, line {number}: {' '.join(row)!r} is not valid. Write a file name and then a label on every "
                "line, or only labels. If there are more columns or lines, give these two the titles file and label."
            )
    return [row for _, row in rows]


def _cells(line: str, separator: str | None) -> list[str]:
    if separator:
        shown = line[: csv.field_size_limit()]  # past that, the reader raises; and no name or label is so long
        return [cell.strip() for cell in next(csv.reader([shown], delimiter=separator, skipinitialspace=True))]
    return [cell.strip('"') for cell in line.rsplit(maxsplit=1)]


def _is_header(rows: Sequence[list[str]], samples: Sequence[Sample]) -> bool:
    """Titles name no file, and no class that another line has."""
    first, following = rows[:2]
    if Path(first[0]).suffix or _NUMBER.fullmatch(first[-1]) or any(row[-1] == first[-1] for row in rows[1:]):
        return False
    if _NUMBER.fullmatch(following[-1]) or Path(following[0]).suffix:
        return True
    if len(first) == 1:
        return len(rows) == len(samples) + 1
    stems = {name_parts(str(sample.path or sample.name))[0] for sample in samples}
    return name_parts(first[0])[0] not in stems and not re.search(r"[0-9]", first[0])


def _numbers(path: Path, names: Sequence[str], count: int) -> tuple[dict[str, int], tuple[str, ...]]:
    numeric = [bool(_NUMBER.fullmatch(name)) for name in names]
    if all(numeric):
        return {name: check_number(path, float(name), count) for name in set(names)}, ()
    if file := names_file(path):
        return listed_numbers(file, names, count), ()
    if sum(numeric) > len(names) / 2:
        raise InputError(f"{path}: {names[numeric.index(False)]!r} is no class number, as the others are. Correct it.")
    order = sorted(set(names))
    if len(order) != count:
        raise unknown_order(path, len(order), count)
    note = tr("The classes are numbered in the order of their names, from {first}.", first=order[0])
    return {name: number for number, name in enumerate(order)}, (note,)

"""Boxes as YOLO's text files: one for each image, with a class and a box, an outline or a pose on each line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qbisect.errors import InputError
from qbisect.samples.labels.numbering import NAMES_FILE, check_number
from qbisect.samples.labels.records import Labels, Objects, by_name
from qbisect.samples.lists import list_lines
from qbisect.samples.records import Sample
from qbisect.wording import tr

PAST_THE_EDGE = 0.5  # tools leave boxes that reach out of the image a little. Pixels reach much further.
MASK_WEIGHTS = 32  # a segmenter has so many numbers after each box, and they are no keypoints
WANTED = "Write: class x y width height, with the centre and the size as shares of the image, from 0 to 1."


def text_files(folder: Path) -> list[Path]:
    files = (file for file in sorted(folder.rglob("*")) if file.suffix.lower() == ".txt")
    return [file for file in files if file.name.lower() != NAMES_FILE]


def files_of(folder: Path, samples: Sequence[Sample]) -> list[Path | None]:
    return by_name(folder, ((str(file), file) for file in text_files(folder)), samples)


def read_yolo(folder: Path, samples: Sequence[Sample], count: int | None, keypoints: int) -> Labels[Objects]:
    """`keypoints` is how many numbers follow a box in the model's output."""
    files = files_of(folder, samples)
    notes = []
    if lacking := files.count(None):
        notes.append(tr("{count} held-out images have no label file, so they count as empty.", count=lacking))
    lines = {file: list(_lines(file)) for file in files if file}
    are_poses = _are_poses(
        [numbers[1:] for each in lines.values() for _, numbers in each if len(numbers) > 5], keypoints
    )
    tables = {file: [_row(*line, count, are_poses) for line in each] for file, each in lines.items()}
    return Labels([_objects(tables[file] if file else []) for file in files], tuple(notes))


def _lines(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    for number, line in list_lines(file):
        where = f"{file}, line {number}"
        try:
            yield where, np.array([float(text) for text in line.split()])
        except ValueError:
            raise InputError(f"{where}: {line[:60]!r} is not a line of numbers. {WANTED}") from None


def _are_poses(rows: Sequence[np.ndarray], keypoints: int) -> bool:
    """Whether the long lines are no outlines, but a box with keypoints, each as x y or x y visibility."""
    if len({len(row) for row in rows}) != 1:
        return False
    boxes, rest = np.hsplit(np.array(rows), [4])
    length = rest.shape[1]
    if keypoints != MASK_WEIGHTS and keypoints in (length, length * 3 / 2, length * 2 / 3):
        return True
    if length % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():
        return True
    if length % 2:
        return False
    # Keypoints lie in their box, and fill much of it. Hidden ones are at 0 0.
    points = rest.reshape(len(rest), -1, 2)
    shown = np.where(points.any(axis=2, keepdims=True), points, boxes[:, None, :2]) - boxes[:, None, :2]
    fit = (np.abs(shown).max(axis=1) <= 0.55 * boxes[:, 2:]) & (np.ptp(shown, axis=1) >= 0.3 * boxes[:, 2:])
    return fit.all(axis=1).mean() > 0.5


def _objects(rows: Sequence[list[float]]) -> Objects:
    table = np.reshape(rows, (-1, 5))
    return Objects(table[:, 1:], table[:, 0].astype(int), np.zeros(len(table), bool))


def _row(where: str, line: np.ndarray, count: int | None, are_poses: bool) -> list[float]:
    """The class, and the corners."""
    kind, numbers = line[0], line[1:]
    if len(numbers) == 4 or (len(numbers) > 4 and are_poses):
        centre, size = np.reshape(numbers[:4], (2, 2))
        corners = np.concatenate([centre - size / 2, centre + size / 2])
    elif len(numbers) >= 6 and len(numbers) % 2 == 0:
        points = np.reshape(numbers, (-1, 2))
        corners = np.concatenate([points.min(axis=0), points.max(axis=0)])
    else:
        raise InputError(f"{where}: it has {len(line)} numbers. {WANTED}")
    if not ((np.abs(corners - 0.5) <= 0.5 + PAST_THE_EDGE).all() and (corners[2:] >= corners[:2]).all()):
        raise InputError(f"{where}: this is no box in the image. {WANTED}")
    return [check_number(where, float(kind), count), *corners]

"""The true labels of samples, as users have them on disk."""

from collections.abc import Sequence
from pathlib import Path

from qbisect.errors import InputError
from qbisect.samples.labels.classes import read_classes
from qbisect.samples.labels.coco import read_coco
from qbisect.samples.labels.numbering import NAMES_FILE, names_file
from qbisect.samples.labels.records import Labels, Objects
from qbisect.samples.labels.yolo import files_of, read_yolo
from qbisect.samples.records import Sample

__all__ = ["Labels", "Objects", "holds_boxes", "holds_labels", "label_files", "read_boxes", "read_classes"]


def holds_boxes(path: Path, samples: Sequence[Sample]) -> bool:
    if not path.exists():
        raise InputError(
            f"{path}: does not exist. Give --labels a folder for each class, a list, COCO JSON or YOLO text files."
        )
    if not path.is_dir():
        return path.suffix.lower() == ".json"
    if any(files_of(path, samples)):
        return True
    if not any(entry.is_dir() for entry in path.iterdir()):
        raise InputError(
            f"{path}: it has no folder for each class, and no .txt file with the name of a sample, such as "
            f"{samples[0].name}. Give the labels of these samples."
        )
    return False


def holds_labels(entry: Path, labels: Path) -> bool:
    """Whether this file or folder among the samples is read for the labels."""
    entry, labels = entry.resolve(), labels.resolve()
    is_text = entry.suffix.lower() == ".txt" and labels in entry.parents
    return (
        labels.is_relative_to(entry) or is_text or (entry.name.lower() == NAMES_FILE and entry.parent == labels.parent)
    )


def read_boxes(path: Path, samples: Sequence[Sample], count: int | None, keypoints: int) -> Labels[Objects]:
    return read_yolo(path, samples, count, keypoints) if path.is_dir() else read_coco(path, samples, count)


def label_files(path: Path) -> dict[Path, Path | bytes]:
    """What it takes to read the labels on another machine. Of the images in a class's folder, that is the name."""
    if not path.is_dir():
        return {file: file for file in (path, names_file(path)) if file}
    # Two steps, as rglob does not enter a class's folder that is a link.
    entries = [entry for top in path.iterdir() for entry in (top, *top.rglob("*"))]
    empty = [top for top in path.iterdir() if top.is_dir() and not any(top.iterdir())]  # each is still a class
    files: dict[Path, Path | bytes] = {folder / ".empty": b"" for folder in empty}
    return files | {file: file if file.suffix.lower() == ".txt" else b"" for file in entries if file.is_file()}

"""List files: RKNN's dataset.txt and QNN's input_list.txt. A line names the files of one sample."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from qbisect.errors import InputError
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.arrays import check_sample_size, reading
from qbisect.samples.names import keys_for
from qbisect.samples.records import InputSpec

LIST_SUFFIXES = (".txt", ".lst", ".list")


def is_file(value: object) -> bool:
    """For any value: pathlib raises on a text that is too long for a name."""
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)  # noqa: PTH113


def is_list(path: Path, options: SampleOptions) -> bool:
    """With --preprocess, a text file that names no files is itself for the function."""
    if not (path.is_file() and path.suffix.lower() in LIST_SUFFIXES):
        return False
    return not options.preprocess or any(is_file(_resolve(line, path.parent)) for _, line in list_lines(path))


def read_text(path: Path) -> str:
    with reading(path):
        check_sample_size(path, path.stat().st_size)
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from error


def list_lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that hold an entry. QNN names its outputs on lines that start with # or %."""
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), start=1)
    return [(number, line) for number, line in lines if line and line[0] not in "#%"]


def listed_files(path: Path, number: int, line: str, inputs: Sequence[InputSpec], options: SampleOptions) -> list[Path]:
    """In the order of the inputs."""
    entries = line_files(path, number, line, bool(options.preprocess))
    if not entries[0][0]:
        return [file for _, file in entries]
    named = dict(entries)
    return [named[key] for key in keys_for(inputs, named, f"{path}, line {number}")]


def line_files(path: Path, number: int, line: str, is_one_path: bool) -> list[tuple[str, Path]]:
    """Each file with its input's name, or with "" if the line has no names."""
    where = f"{path}, line {number}"
    if is_one_path or is_file(_resolve(line, path.parent)):
        texts = [("", line)]
    elif ":=" in line:
        parts = re.split(r"(?:^|\s+)(\S+?):=", line)
        texts = list(zip(parts[1::2], parts[2::2], strict=True))
        if parts[0] or len(dict(texts)) < len(texts):
            raise InputError(f"{where}: a file has no name, or a name comes twice. Write name:=path for each input.")
    else:
        texts = [("", text) for text in _split(line, path.parent)]
    entries = [(name, _resolve(text, path.parent)) for name, text in texts]
    for _, file in entries:
        if not is_file(file):
            raise InputError(f"{where}: there is no file {file}. Give paths from the list's folder, or absolute ones.")
    return entries


def _split(line: str, folder: Path) -> list[str]:
    """A space may part two paths or lie inside one, so a path ends at the first space where it names a file."""
    texts, start = [], 0
    for gap in re.finditer(r"\s+", line):
        if is_file(_resolve(line[start : gap.start()], folder)):
            texts.append(line[start : gap.start()])
            start = gap.end()
    return [*texts, line[start:]]


def _resolve(text: str, folder: Path) -> Path:
    return folder / text.strip().strip('"').replace("\\", "/")

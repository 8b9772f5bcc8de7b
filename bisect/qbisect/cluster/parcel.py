"""What travels with a job: each file that it reads, under its absolute path, so that outputs name the user's paths."""

import io
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from qbisect.backends import source_of
from qbisect.errors import InputError
from qbisect.inputs import open_inputs
from qbisect.inputs.feeds import open_samples
from qbisect.job.options import PATHS, Job
from qbisect.job.output_folder import read_result, written_names
from qbisect.metrics import metric_named
from qbisect.model.graphs import copy_of, with_shapes
from qbisect.model.onnx_files import external_files, load_model
from qbisect.samples.labels import label_files
from qbisect.samples.lists import is_list, line_files, list_lines
from qbisect.samples.names import is_system_file
from qbisect_workers.tasks.blobs import Catalog

Files = Mapping[Path, Path | bytes]  # by their place: a file to copy, or the content
Lines = Mapping[int, Sequence[tuple[str, Path]]]  # of a list, by their numbers


@dataclass(frozen=True)
class Parcel:
    job: Job  # with absolute paths
    files: Files
    remote: tuple[Path, ...]  # inputs that this machine lacks, and the cluster must have


def make_parcel(job: Job) -> Parcel:
    """Refuses all bad input that can be seen from here."""
    models = [path for path in (job.float_model, job.quantized_model, job.hb_config) if path]
    sample_sets = [path for path in (job.samples, job.holdout, job.labels) if path]
    remote = tuple(path for path in (*models, *sample_sets, job.start_from) if path and not path.exists())
    for path in remote:
        if not path.is_absolute():
            raise InputError(f"{path}: does not exist. Correct the path, or give an absolute one on the cluster.")
    metric_named(job.metric, job.metric_function)
    job = job.model_copy(update={name: _absolute(path) for name in PATHS if (path := getattr(job, name))})
    onnx_files = [path for path in (job.float_model, job.quantized_model) if path and path.exists()]
    named = [*onnx_files, *(file for path in onnx_files for file in external_files(path))]
    named += source_of(job).further_files if set(models).isdisjoint(remote) else []
    named += [function.file for function in job.functions.values() if function.file]
    if job.start_from and job.start_from.exists():
        read_result(job.start_from)
        named += [job.start_from / name for name in written_names(job.start_from)]
    local = [path for path in (job.samples, job.holdout) if path and path.exists()]
    lists = {path: _lines(path, job) for path in local if is_list(path, job)}
    listed = [file for lines in lists.values() for line in lines.values() for _, file in line]
    named += [*local, *listed] if remote or job.hb_config else _sample_files(job)
    files: dict[Path, Path | bytes] = {_absolute(file): file for path in named for file in _files_behind(path)}
    files |= {path: _relative_list(path, lines) for path, lines in lists.items()}
    return Parcel(job, (label_files(job.labels) if job.labels and job.labels.exists() else {}) | files, remote)


def write_archive(stream: IO[bytes], files: Files) -> None:
    """Without timestamps, so that equal files give equal bytes, by which a job finds the work of an earlier one."""
    with zipfile.ZipFile(stream, "w") as archive:
        for place, content in sorted(files.items()):
            with (
                io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source,
                archive.open(zipfile.ZipInfo(place.as_posix().lstrip("/")), "w", force_zip64=True) as member,
            ):
                shutil.copyfileobj(source, member)


def _absolute(path: Path) -> Path:
    """Without `..`, and with the name that the user knows even if that is a link's."""
    if path.name == "..":
        return path.resolve()
    return path.parent.resolve() / path.name if ".." in path.parts else path.absolute()


def _sample_files(job: Job) -> Sequence[Path]:
    """Reading them checks them, and tells which files of their folder are needed."""
    assert job.float_model
    if job.quantized_model:
        return open_inputs(job).samples.files
    model = load_model(job.float_model)
    return open_samples(job, model, with_shapes(copy_of(model)), None, Catalog())[0].files


def _files_behind(path: Path) -> Iterator[Path]:
    if path.is_dir():
        yield from (file for entry in path.iterdir() if not is_system_file(entry) for file in _files_behind(entry))
    elif path.exists():
        yield from (path, *(external_files(path) if path.suffix.lower() == ".onnx" else ()))


def _lines(path: Path, job: Job) -> Lines:
    return {number: line_files(path, number, line, bool(job.preprocess)) for number, line in list_lines(path)}


def _relative_list(path: Path, lines: Lines) -> bytes:
    """The same samples on the same lines, by paths from the list's folder: absolute ones would lead off the copy."""

    def entry(name: str, file: Path) -> str:
        return f'{name and f"{name}:="}"{os.path.relpath(_absolute(file), path.parent)}"'

    numbers = range(1, max(lines, default=0) + 1)
    return "".join(" ".join(entry(*each) for each in lines.get(number, ())) + "\n" for number in numbers).encode()

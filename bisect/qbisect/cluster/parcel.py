"""What travels with a job: each file that it reads, under its absolute path, so that outputs name the user's paths."""

import io
import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from qbisect.backends.horizon.build import Build, find_build, source_files
from qbisect.backends.horizon.config import SOURCES
from qbisect.errors import InputError
from qbisect.inputs import open_inputs
from qbisect.inputs.models import open_pair
from qbisect.job.options import PATHS, Job
from qbisect.job.output_folder import STATE, read_result, written_names
from qbisect.metrics import metric_named
from qbisect.model.onnx_files import external_files, load_model
from qbisect.model.pair import input_specs
from qbisect.samples import InputSpec, find_samples
from qbisect.samples.labels import label_files
from qbisect.samples.lists import is_list, list_lines, listed_files

STAGES = ("original_float", "optimized_float", "calibrated", "quantized")

Files = Mapping[Path, Path | bytes]  # by their place: a file to copy, or the content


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
    if not job.metric_function:
        metric_named(job.metric)
    # A config that was never built is built on the cluster, and only then are there models to check.
    unbuilt = bool(job.hb_config and job.hb_config not in remote and (own := find_build(job)) and own.is_ours)
    if not (remote or unbuilt or job.quantizes_first):
        open_inputs(job)

    job = job.model_copy(update={name: _absolute(path) for name in PATHS if (path := getattr(job, name))})
    onnx_files = [path for path in (job.float_model, job.quantized_model) if path and path.exists()]
    files, inputs = [*onnx_files, *(file for path in onnx_files for file in external_files(path))], None
    if job.quantizes_first and onnx_files:
        inputs = input_specs(load_model(onnx_files[0]))
    elif not set(models) & set(remote):
        build = find_build(job)
        inputs = None if unbuilt else open_pair(job, build).inputs
        files += _build_files(build) if build else []
    files += [function.file for function in job.functions.values() if function.file]
    if job.start_from and job.start_from.exists():
        read_result(job.start_from)
        files += [job.start_from / name for name in written_names(job.start_from)]
        files += (job.start_from / STATE).glob("*.json")
    contents: dict[Path, Path | bytes] = {_absolute(file): file for file in files if file.exists()}
    for samples in (path for path in (job.samples, job.holdout) if path and path.exists()):
        contents |= _sample_files(samples, inputs, job)
    if job.labels and job.labels.exists():
        contents = label_files(job.labels) | contents
    return Parcel(job, contents, remote)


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


def _build_files(build: Build) -> Iterator[Path]:
    paths = [*map(build.stage, STAGES), *build.folder.glob("*_subgraph_*.json"), build.log] if not build.is_ours else []
    if build.config:
        paths += [build.config.path, *(path for key in SOURCES for path in build.config.paths(*key))]
    return (file for path in paths if path.exists() for file in source_files(path))


def _sample_files(path: Path, inputs: Sequence[InputSpec] | None, job: Job) -> Files:
    if inputs is None:
        if is_list(path, job):
            raise InputError(f"{path}: a list cannot be read without the models. Give a folder, or local models.")
        return {file: file for file in (path, *path.rglob("*")) if file.is_file()}
    files: dict[Path, Path | bytes] = {_absolute(file): file for file in find_samples(path, inputs, job).files}
    return files | {path: _relative_list(path, inputs, job)} if is_list(path, job) else files


def _relative_list(path: Path, inputs: Sequence[InputSpec], job: Job) -> bytes:
    """The same samples on the same lines, by paths from the list's folder: absolute ones would lead off the copy."""
    lines = {
        number: " ".join(
            f'"{os.path.relpath(_absolute(file), path.parent)}"'
            for file in listed_files(path, number, line, inputs, job)
        )
        for number, line in list_lines(path)
    }
    return "".join(f"{lines.get(number, '')}\n" for number in range(1, max(lines) + 1)).encode()

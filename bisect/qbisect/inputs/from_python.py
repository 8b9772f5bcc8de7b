"""Models, samples and labels that Python holds in memory. They become files, so that the job is like any other."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx

from qbisect.errors import InputError, described
from qbisect.job import limits, output_folder
from qbisect.job.functions import UserFunction
from qbisect.job.options import Job, make_job
from qbisect.samples.lists import is_file
from qbisect.samples.spools import SPOOL_SUFFIX, Item, as_arrays, preprocessed, write_spool

GIVEN = "given"  # in the output folder's state
STEMS = {"float_model": "float", "quantized_model": "quantized"} | {
    name: name for name in ("samples", "holdout", "labels")
}


@contextmanager
def job_from_python(options: Mapping[str, Any], config: Path | None) -> Iterator[Job]:
    """The files of an earlier run go only when this one has ended well."""
    held = {name: options[name] for name in STEMS if not isinstance(options.get(name), str | os.PathLike | None)}
    job = make_job({**options, **dict.fromkeys(held, GIVEN)}, config)
    if not held:
        yield job
        return
    given = job.output.absolute() / output_folder.STATE / GIVEN
    try:
        with output_folder.claimed(job.output):
            files = {name: _stored(name, value, job.preprocess, given) for name, value in held.items()}
    except OSError as error:
        raise InputError(f"{error}. Correct that, then run again.") from error
    yield job.model_copy(update=files)
    for folder in set(given.iterdir()) - {file.parent for file in files.values()}:
        shutil.rmtree(folder)


def _stored(name: str, value: Any, preprocess: UserFunction | None, given: Path) -> Path:
    """In a folder that is named by the content."""
    given.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given) as drafts:
        with (draft := Path(drafts, "draft")).open("w+b") as stream:
            suffix = _write(stream, name, value, preprocess)
            stream.seek(0)
            folder = given / hashlib.file_digest(stream, "sha256").hexdigest()[:12]
        folder.mkdir(exist_ok=True)
        return draft.replace(folder / f"{STEMS[name]}{suffix}")


def _write(stream: IO[bytes], name: str, value: Any, preprocess: UserFunction | None) -> str:
    """Returns the suffix for the file."""
    if name.endswith("_model"):
        if not isinstance(value, onnx.ModelProto):
            raise InputError(f"{name}: {described(value)} is not valid. Give an onnx.ModelProto, or a file's path.")
        limits.check_size(name, value.ByteSize(), limits.MODEL_BYTES, "Give a smaller model.")
        stream.write(value.SerializeToString())
        return ".onnx"
    if name == "labels" or (hasattr(value, "__array__") and not preprocess):
        labels = np.asarray(value) if name == "labels" and isinstance(value, list | tuple) else value
        if isinstance(labels, Mapping):
            raise InputError(
                f"labels: {described(value)} is not valid. Give a class number for each sample, or a path."
            )
        np.save(stream, next(iter(as_arrays(labels, name).values())))
        return ".npy"
    if isinstance(value, Mapping):
        np.savez(stream, allow_pickle=False, **as_arrays(value, name))
        return ".npz"
    if isinstance(value, list | tuple) and value and not preprocess and all(map(is_file, value)):
        stream.write("".join(f'"{Path(file).absolute()}"\n' for file in value).encode())
        return ".txt"
    write_spool(stream, _items(name, value, preprocess), name)
    if not stream.tell():
        raise InputError(f"{name}: it gave no samples. A generator or a reader gives them only once: make a new one.")
    return SPOOL_SUFFIX


def _items(name: str, samples: Any, preprocess: UserFunction | None) -> Iterator[Item]:
    if hasattr(samples, "get_next"):  # a CalibrationDataReader, which a quantizer may have read to its end
        getattr(samples, "rewind", lambda: None)()
        samples = _read_to_end(samples)
    if not isinstance(samples, Iterable):
        raise InputError(
            f"{name}: {described(samples)} is not valid. "
            "Give a path, an array, an iterable of arrays or of dicts, or a CalibrationDataReader."
        )
    for index, each in enumerate(samples):
        if not preprocess:
            yield index, None, each
        elif is_file(each):
            yield from preprocessed(preprocess, Path(each).name, Path(each), each)
        else:
            yield from preprocessed(preprocess, index, None, each)


def _read_to_end(reader: Any) -> Iterator[Any]:
    while feed := reader.get_next():
        yield feed

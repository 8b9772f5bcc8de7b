"""Samples that Python code made, kept in one file. So they are made once, and need not fit in memory."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from qbisect.errors import InputError, described, listing
from qbisect.job.functions import UserFunction
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.arrays import check_sample_size, reading
from qbisect.samples.feeds import Feed, check_count
from qbisect.samples.fitting import fit
from qbisect.samples.names import keys_for
from qbisect.samples.records import InputSpec, Sample
from qbisect_workers.tasks.blobs import pack, unpack

SPOOL_SUFFIX = ".qbisect-samples"
UNNAMED = "#"  # with a number, for an array that goes to the input at that place

Item = tuple[str | int, Path | None, Any]  # a name or an index, the file that it is from, and its arrays


def write_spool(stream: IO[bytes], items: Iterable[Item], source: str) -> None:
    """A line of JSON for each sample, and then its arrays."""
    for count, (name, file, value) in enumerate(items, 1):
        check_count(source, count)
        content = pack(as_arrays(value, f"{source}, sample {name}"))
        check_sample_size(f"{source}, sample {name}", len(content))
        stream.write(json.dumps([name, file and str(file), len(content)]).encode() + b"\n" + content)


def spooled_samples(path: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> list[Sample]:
    samples = []
    with reading(path), path.open("rb") as stream:
        while line := stream.readline():
            given, file, size = json.loads(line)
            index, name = (given, f"{path.stem}[{given}]") if isinstance(given, int) else (None, given)
            read = partial(_read, path, stream.tell(), size, name, inputs, options)
            samples.append(Sample(name, read, file and Path(file), index))
            stream.seek(size, 1)
    return samples


def preprocessed_samples(
    function: UserFunction, files: Mapping[str, Path], inputs: Sequence[InputSpec], options: SampleOptions
) -> list[Sample]:
    """One call for each file, in order: the user's function may be slow, random or not safe in threads."""
    if (key := tuple(files.items())) not in function.kept:
        folder = tempfile.TemporaryDirectory(prefix="preprocessed-")
        with Path(folder.name, "samples").open("wb") as stream:
            items = (item for name, file in files.items() for item in preprocessed(function, name, file, str(file)))
            write_spool(stream, items, f"--preprocess {function.name}")
        function.kept[key] = folder
    return spooled_samples(Path(function.kept[key].name, "samples"), inputs, options)


def preprocessed(function: UserFunction, name: str | int, file: Path | None, given: object) -> Iterator[Item]:
    """A function that yields makes many samples of one file, such as a video's frames or a text's lines."""
    with function.guarded(f" on {file or f'sample {name}'}"):
        made = function.unguarded(given)
        if isinstance(made, Iterator) or (isinstance(made, list) and made and isinstance(made[0], Mapping)):
            yield from ((f"{name}[{index}]", file, each) for index, each in enumerate(made))
        else:
            yield name, file, made


def as_arrays(value: Any, where: str) -> Feed:
    """Of an array, of arrays by input name, or of arrays in the inputs' order. A framework's tensor is an array."""
    is_several = isinstance(value, tuple | list) and all(getattr(each, "ndim", 0) for each in value)
    if not isinstance(value, Mapping):
        value = {f"{UNNAMED}{place}": each for place, each in enumerate(value if is_several else [value])}
    arrays = {}
    for name, each in value.items():
        try:
            arrays[str(name)] = np.asarray(each)
            problem = "" if arrays[str(name)].dtype.kind in "biuf" else "it holds no real numbers"
        except (ValueError, TypeError, RuntimeError) as error:
            problem = str(error).partition("\n")[0][:120]
        if problem:
            raise InputError(
                f"{where}: {described(each)} is no sample: {problem}. Give an array, or a dict of arrays by input name."
            )
    return arrays


def _read(path: Path, start: int, size: int, name: str, inputs: Sequence[InputSpec], options: SampleOptions) -> Feed:
    with reading(path), path.open("rb") as stream:
        stream.seek(start)
        arrays = unpack(stream.read(size))
    in_order = all(key.startswith(UNNAMED) for key in arrays)
    if in_order and len(arrays) != len(inputs):
        raise InputError(
            f"{name}: {len(arrays)} array(s) for a model with the inputs {listing(spec.name for spec in inputs)}. "
            "Give a dict of arrays by input name, without the labels."
        )
    keys = list(arrays) if in_order else keys_for(inputs, arrays, name)
    return {spec.name: fit(arrays[key], spec, options, name) for spec, key in zip(inputs, keys, strict=True)}

"""Read one sample, from its own files or out of a stack, as the feed for a model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from qbisect.errors import InputError, listing
from qbisect.job import limits
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.arrays import Stored, check_sample_size, npz_members, open_npy, read_pb, read_raw
from qbisect.samples.fitting import fit
from qbisect.samples.images import is_image, read_image
from qbisect.samples.names import format_of, keys_for
from qbisect.samples.records import InputSpec, Sample

Feed = dict[str, np.ndarray]


def check_count(path: object, count: int) -> None:
    if count > limits.SAMPLE_COUNT:
        raise InputError(f"{path}: {count:,} samples are past the limit of {limits.SAMPLE_COUNT:,}. Give fewer.")


def file_sample(name: str, files: Sequence[Path], inputs: Sequence[InputSpec], options: SampleOptions) -> Sample:
    """A sample from one file per input, or from one .npz."""
    if len(files) == 1 and format_of(files[0]) == "npz":
        return Sample(name, partial(_read_npz, files[0], inputs, options), files[0])
    _check_one_each(files, inputs)
    read = _read_pbs if all(format_of(file) == "pb" for file in files) else _read_files
    image = next((file for file in files if format_of(file) == "image"), files[0])
    return Sample(name, partial(read, files, inputs, options), image)


def stacked_samples(path: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> list[Sample]:
    """The samples in one .npy or .npz, which may be just one."""
    stacks = _open(path, inputs)
    cuts = [_cuts(stack, spec) for stack, spec in zip(stacks, inputs, strict=True)]
    if len({len(cut) for cut in cuts}) > 1:
        counts = listing(f"{len(cut)} for '{spec.name}'" for cut, spec in zip(cuts, inputs, strict=True))
        raise InputError(f"{path}: the numbers of samples differ: {counts}. Stack as many for every input.")
    return [
        Sample(f"{path.name}[{i}]", partial(_read_parts, f"{path}[{i}]", stacks, indices, inputs, options), index=i)
        for i, indices in enumerate(zip(*cuts, strict=True))
    ]


def _cuts(stack: Stored, spec: InputSpec) -> Sequence[int | slice | None]:
    """Each sample's place on the first axis, or None where the whole array is the sample."""
    if spec.shape is None:
        raise InputError(
            f"{stack.path}: could be one sample or a stack, as {spec} has no rank. Give a folder, one sample a file."
        )
    extra_axes = len(stack.shape) - len(spec.shape)
    step = (spec.shape[0] or 1) if spec.shape and extra_axes == 0 else 1
    if not stack.shape or extra_axes not in (0, 1) or stack.shape[0] % step:
        return [None]
    count = stack.shape[0] // step
    check_count(stack.path, count)
    check_sample_size(stack.path, stack.nbytes // max(count, 1))
    return range(count) if extra_axes else [slice(i * step, (i + 1) * step) for i in range(count)]


def _check_one_each(files: Sequence[Path], inputs: Sequence[InputSpec]) -> None:
    if len(files) != len(inputs):
        raise InputError(
            f"{listing(files)}: {len(files)} file(s) for a model with the inputs {listing(s.name for s in inputs)}. "
            "Give .npz files keyed by input name, a folder per input, or a list with one path per input on a line."
        )


def _open(path: Path, inputs: Sequence[InputSpec]) -> list[Stored]:
    if format_of(path) == "npy":
        _check_one_each([path], inputs)
        return [open_npy(path)]
    members = npz_members(path)
    return [open_npy(path, members[key]) for key in keys_for(inputs, members, path)]


def _read_parts(
    where: str,
    stacks: Sequence[Stored],
    indices: Sequence[int | slice | None],
    inputs: Sequence[InputSpec],
    options: SampleOptions,
) -> Feed:
    return {
        spec.name: fit(stack.whole() if index is None else stack.part(index), spec, options, where)
        for stack, index, spec in zip(stacks, indices, inputs, strict=True)
    }


def _read_npz(path: Path, inputs: Sequence[InputSpec], options: SampleOptions) -> Feed:
    return _read_parts(str(path), _open(path, inputs), [None] * len(inputs), inputs, options)


def _read_pbs(files: Sequence[Path], inputs: Sequence[InputSpec], options: SampleOptions) -> Feed:
    tensors = [(file, *read_pb(file)) for file in files]
    order = [spec.name for spec in inputs]
    if {name for _, name, _ in tensors} == set(order):  # names, where they are given, outrank the files' order
        tensors.sort(key=lambda tensor: order.index(tensor[1]))
    return {spec.name: fit(array, spec, options, file) for (file, _, array), spec in zip(tensors, inputs, strict=True)}


def _read_files(files: Sequence[Path], inputs: Sequence[InputSpec], options: SampleOptions) -> Feed:
    return {spec.name: _read_file(file, spec, options) for file, spec in zip(files, inputs, strict=True)}


def _read_file(path: Path, spec: InputSpec, options: SampleOptions) -> np.ndarray:
    match "image" if is_image(path) else format_of(path):
        case "image":
            return fit(read_image(path, spec, options), spec, options.model_copy(update={"layout": "nhwc"}), path)
        case "raw":
            return fit(read_raw(path, spec, options), spec, options, path)
        case "pb":
            return fit(read_pb(path)[1], spec, options, path)
        case _:
            return fit(_open(path, [spec])[0].whole(), spec, options, path)

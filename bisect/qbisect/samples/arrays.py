"""Arrays on disk: .npy, .npz, .pb and raw. Headers and sizes are checked before any data is read."""

import math
import shutil
import tempfile
import tokenize
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Literal

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from qbisect.errors import InputError
from qbisect.job import limits
from qbisect.job.sample_options import SampleOptions
from qbisect.samples.records import InputSpec
from qbisect_workers.runtimes.server import NPY_LOCK

# What numpy, zipfile, protobuf and pillow raise between them on a damaged file.
_DAMAGE = (
    *(OSError, ValueError, TypeError, KeyError, EOFError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, DecodeError),
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            cause = f"cannot be read ({error.strerror}). Check the path and its permissions."
        else:
            cause = f"is truncated, damaged or not a {path.suffix} file. Copy or save it again."
        raise InputError(f"{path}: {cause}") from error


def check_sample_size(path: object, size: int) -> None:
    limits.check_size(path, size, limits.SAMPLE_BYTES, "Use smaller samples.")


@dataclass(frozen=True)
class Stored:
    """A .npy file or a member of a .npz, known by its header."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype
    order: Literal["C", "F"]
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> np.ndarray:
        check_sample_size(self.path, self.nbytes)
        with _opened(self.path, self.member) as (stream, _), NPY_LOCK:
            return np.lib.format.read_array(stream, allow_pickle=False)

    def part(self, index: int | slice) -> np.ndarray:
        # Mapped anew each time, so that the pages of earlier samples do not stay with the process.
        with reading(self.path):
            file = self._unpacked if self.member else self.path
            return np.array(np.memmap(file, self.dtype, "r", self.offset, self.shape, self.order)[index])

    @cached_property
    def _unpacked(self) -> IO[bytes]:
        """A zip member cannot be mapped, and a seek in it inflates all that comes before. So unpack it once."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this object
        weakref.finalize(self, file.close)
        with _opened(self.path, self.member) as (stream, _):
            shutil.copyfileobj(stream, file)
        file.flush()
        return file


@contextmanager
def _opened(path: Path, member: str | None) -> Iterator[tuple[IO[bytes], int]]:
    with reading(path), ExitStack() as stack:
        if member is None:
            yield stack.enter_context(path.open("rb")), path.stat().st_size
        else:
            archive = stack.enter_context(zipfile.ZipFile(path))
            yield stack.enter_context(archive.open(member)), archive.getinfo(member).file_size


def open_npy(path: Path, member: str | None = None) -> Stored:
    npy = np.lib.format
    with _opened(path, member) as (stream, size), NPY_LOCK:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(stream)
        stored = Stored(path, member, shape, dtype, "F" if fortran else "C", stream.tell())
    if dtype.hasobject:
        raise InputError(f"{path}: holds pickled objects, which are never loaded. Save plain numeric arrays.")
    if size < stored.offset + stored.nbytes:
        raise InputError(f"{path}: is truncated, too short for its shape {list(shape)}. Copy or save it again.")
    return stored


def npz_members(path: Path) -> dict[str, str]:
    with reading(path), zipfile.ZipFile(path) as archive:
        return {member.removesuffix(".npy"): member for member in archive.namelist()}


def read_pb(path: Path) -> tuple[str, np.ndarray]:
    with reading(path):
        check_sample_size(path, path.stat().st_size)
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path}: keeps its data in another file. Save the tensor with its data inside.")
        return tensor.name, onnx.numpy_helper.to_array(tensor)


def read_raw(path: Path, spec: InputSpec, options: SampleOptions) -> np.ndarray:
    with reading(path):
        size = path.stat().st_size
        check_sample_size(path, size)
        shape = _raw_shape(path, spec, options)
        dtype = np.dtype(options.raw_dtype or spec.dtype)
        count = abs(math.prod(shape))
        needed = count * dtype.itemsize
        if size == needed or (-1 in shape and size and size % needed == 0):
            return np.fromfile(path, dtype).reshape(shape)
    other = {count: "uint8", 2 * count: "float16", 4 * count: "float32", 8 * count: "float64"}.get(size)
    remedy = f"Pass its type, such as --raw-dtype {other}." if other else "Write it again, or remove it."
    wanted = f"a multiple of {needed:,}" if -1 in shape else f"{needed:,}"
    raise InputError(f"{path}: has {size:,} bytes, but raw {dtype} for {spec} takes {wanted}. {remedy}")


def _raw_shape(path: Path, spec: InputSpec, options: SampleOptions) -> list[int]:
    """The shape as stored, with -1 for the one axis that the file's size may settle."""
    dims = list((None, None, None) if spec.shape is None else spec.shape)
    if spec.shape and len(dims) == 4:
        axes = options.shape_for(spec.shape, spec.layout)
        dims = [axes[axis] for axis in options.layout or spec.layout]
    shape = [n or (1 if axis == 0 and len(dims) > 1 else -1) for axis, n in enumerate(dims)]
    if shape.count(-1) > 1:
        remedy = "Pass --size WxH, or save" if len(shape) == 4 else "Save"
        raise InputError(f"{path}: a raw file has no shape, and {spec} leaves it open. {remedy} the samples as .npy.")
    if -1 in shape and options.raw_dtype is None:
        raise InputError(f"{path}: {spec} is dynamic, so the file's size does not tell its type. Pass --raw-dtype.")
    return shape

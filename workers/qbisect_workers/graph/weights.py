"""Large constants, kept in files that are named by their content. A model then holds only their names.

Such a model is cheap to copy, to hash and to send, and it may pass protobuf's 2 GiB. ONNX Runtime maps the files, so
all sessions on a node share one copy. To read a constant call `values_of`; to hand a model to others, `embedded`.
"""

import hashlib
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qbisect_workers.graph.subgraphs import all_graphs

LEAST_BYTES = 2**18
PREFIX = "qbisect-weights-"
KEY = re.compile(f"{PREFIX}[0-9a-f]{{32}}".encode())
# Shapes are inferred from the values of wider integers, so those stay in the model.
KINDS: dict[int, np.dtype] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in map(np.dtype, ("f4", "f2", "i1", "u1", "i2", "u2"))
}

_FOLDER = ContextVar[Path | None]("weights", default=None)


@contextmanager
def kept_in(folder: Path | None) -> Iterator[None]:
    """Outside of this, and with None, constants stay in their models."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def is_kept() -> bool:
    return _FOLDER.get() is not None


def folder() -> Path:
    place = _FOLDER.get()
    assert place, "a model has outlived the files of its weights"
    return place


def keys_in(content: bytes) -> list[str]:
    """The files that a serialized model refers to."""
    return [key.decode() for key in dict.fromkeys(KEY.findall(content))]


def key_of(tensor: TensorProto) -> str | None:
    return next((entry.value for entry in tensor.external_data if entry.value.startswith(PREFIX)), None)


def bytes_of(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * KINDS[tensor.data_type].itemsize


def is_large(tensor: TensorProto) -> bool:
    return tensor.data_type in KINDS and bytes_of(tensor) >= LEAST_BYTES


def bytes_outside(model: onnx.ModelProto) -> int:
    return sum(bytes_of(tensor) for tensor in _constants(model) if key_of(tensor))


def values_of(tensor: TensorProto) -> np.ndarray:
    if key := key_of(tensor):
        return np.fromfile(folder() / key, KINDS[tensor.data_type]).reshape(tensor.dims)
    return numpy_helper.to_array(tensor)


def tensor_of(values: np.ndarray, name: str) -> TensorProto:
    if not is_kept() or values.nbytes < LEAST_BYTES or values.dtype not in KINDS.values():
        return numpy_helper.from_array(values, name)
    content = np.ascontiguousarray(values).data
    path = folder() / f"{PREFIX}{hashlib.sha256(content).hexdigest()[:32]}"
    if not path.exists():
        # Another worker or thread may be about to map the same file.
        draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        draft.write_bytes(content)
        draft.replace(path)
    tensor = TensorProto(name=name, dims=values.shape, data_type=helper.np_dtype_to_tensor_dtype(values.dtype))
    _refer(tensor, location=path.name)
    return tensor


def lean(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model, with no large constant left in it. A message never frees memory, so use only what is returned."""
    large = [tensor for tensor in model.graph.initializer if is_kept() and is_large(tensor) and not key_of(tensor)]
    for tensor in large:
        tensor.CopyFrom(tensor_of(values_of(tensor), tensor.name))
    return onnx.load_from_string(model.SerializeToString()) if large else model


def embedded(model: onnx.ModelProto) -> bytes:
    """A file that stands alone."""
    whole = onnx.load_from_string(model.SerializeToString())
    for tensor in _constants(whole):
        if key := key_of(tensor):
            tensor.raw_data = (folder() / key).read_bytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return whole.SerializeToString()


def with_data_file(model: onnx.ModelProto, location: str) -> tuple[bytes, bytes]:
    """The same as two files, for a model that one cannot hold. The second must get the name `location`."""
    outer, pieces, offset = onnx.load_from_string(model.SerializeToString()), [], 0
    for tensor in _constants(outer):
        if key := key_of(tensor):
            pieces += [(folder() / key).read_bytes(), bytes(-bytes_of(tensor) % 2**16)]  # aligned, to be mapped
            _refer(tensor, location=location, offset=offset, length=bytes_of(tensor))
            offset += sum(map(len, pieces[-2:]))
    return outer.SerializeToString(), b"".join(pieces)


def _constants(model: onnx.ModelProto) -> Iterator[TensorProto]:
    return (tensor for graph in all_graphs(model.graph) for tensor in graph.initializer)


def _refer(tensor: TensorProto, **place: object) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    tensor.ClearField("external_data")
    tensor.external_data.extend(onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in place.items())


class Stored(MutableMapping[str, np.ndarray]):
    """Named arrays, of which the large ones are read each time that they are asked for."""

    def __init__(self, tensors: Iterable[TensorProto] = ()) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}

    @staticmethod
    def of(*parts: Mapping[str, np.ndarray]) -> "Stored":
        return Stored(tensor_in(arrays, name) for arrays in parts for name in arrays)

    @staticmethod
    def from_brief(arrays: Mapping[str, np.ndarray]) -> "Stored":
        return Stored(
            TensorProto.FromString(array.tobytes()) if array.dtype.kind == "V" else numpy_helper.from_array(array, name)
            for name, array in arrays.items()
        )

    def in_brief(self) -> dict[str, np.ndarray]:
        """To be sent: each large array is a record that names its file."""
        return {
            name: np.array(np.void(tensor.SerializeToString())) if key_of(tensor) else values_of(tensor)
            for name, tensor in self.tensors.items()
        }

    def __getitem__(self, name: str) -> np.ndarray:
        return values_of(self.tensors[name])

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self.tensors[name] = tensor_of(values, name)

    def __delitem__(self, name: str) -> None:
        del self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def tensor_in(arrays: Mapping[str, np.ndarray], name: str) -> TensorProto:
    """One that is stored is not read for this."""
    return arrays.tensors[name] if isinstance(arrays, Stored) else tensor_of(arrays[name], name)

"""Loading an ONNX file into the one form that the rest of the code expects.

In that form nodes are in topological order and have unique names, constants are initializers, no initializer is an
input, functions are inlined, bodies are as bodies.py says, and external data is loaded. In a job, large constants move
to files: graph/weights.py.
"""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

from qbisect.errors import InputError, listing
from qbisect.job import limits
from qbisect.model.bodies import open_bodies
from qbisect.model.constants import fold_parameters, hoist_constants
from qbisect.model.graphs import copy_of, opset_of, replace_nodes
from qbisect_workers.graph import weights
from qbisect_workers.graph.subgraphs import all_graphs, all_nodes, bodies, fed_inputs, reads
from qbisect_workers.runtimes.sessions import ModelError

OLDEST_OPSET = 7  # that onnxruntime runs
FUSION_SHAPE = re.compile(r"gemm_(in|out)put_shape(_token_\d+)?")
TOO_BIG = "Cut the model into parts, and run each pair of parts."


def load_model(path: Path) -> onnx.ModelProto:
    return weights.lean(tidy(_with_data(path), path))


def load_as_given(path: Path) -> onnx.ModelProto:
    """Only in order, with names, and with its functions inlined: a runtime makes the same of it as of the file."""
    return _in_order(_with_data(path), path)


def _with_data(path: Path) -> onnx.ModelProto:
    model = _parse(path)
    for file in external_files(path, model):
        if not file.is_file():
            raise InputError(f"{path}: its external data {file} is missing. Copy that file along with the model.")
    large, apart = _to_keep_apart(model), []
    try:
        for tensor in large:
            apart.append(weights.tensor_of(numpy_helper.to_array(tensor, str(path.parent)), tensor.name))
            tensor.Clear()
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InputError(f"{path}: its weights or external data are unusable ({error}). Export it again.") from None
    for tensor, reference in zip(large, apart, strict=True):
        tensor.CopyFrom(reference)
    return copy_of(model) if large else model  # a message never frees memory


def _to_keep_apart(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in model.graph.initializer if weights.is_kept() and weights.is_large(tensor)]


def stand_alone(name: str, content: bytes) -> dict[str, bytes]:
    """The files for the user, of a model that may refer to a job's weights: one, if one can hold it."""
    if not weights.keys_in(content):
        return {name: content}
    model = onnx.load_from_string(content)
    if len(content) + weights.bytes_outside(model) <= limits.MODEL_BYTES:
        return {name: weights.embedded(model)}
    return dict(zip((name, f"{name}.data"), weights.with_data_file(model, f"{name}.data"), strict=True))


def _in_order(
    model: onnx.ModelProto, path: Path, change: Callable[[onnx.GraphProto], None] = lambda _: None
) -> onnx.ModelProto:
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    change(model.graph)
    for body in all_graphs(model.graph)[1:]:
        own = {name for node in body.node for name in node.output}
        sort_nodes(body, path, {name for node in body.node for name in reads(node)} - own)
    sort_nodes(model.graph, path)
    _name_nodes(model.graph)
    return model


def external_files(path: Path, model: onnx.ModelProto | None = None) -> list[Path]:
    """The files that hold a model's external data."""
    model = model or _parse(path)
    tensors = filter(external_data_helper.uses_external_data, _tensors(model.graph))
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    files = sorted(path.parent / place for place in places)
    for file in files:
        if not file.resolve().is_relative_to(path.parent.resolve()):
            raise InputError(
                f"{path}: its external data {file} lies outside the model's folder, and is not read from there. "
                "Save the model again with its data beside it."
            )
    size = sum(file.stat().st_size for file in (path, *files) if file.is_file())
    limits.check_size(path, size - sum(map(weights.bytes_of, _to_keep_apart(model))), limits.MODEL_BYTES, TOO_BIG)
    return files


def tidy(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    model = _in_order(model, path, open_bodies)
    if opset_of(model) < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, 11)
        except RuntimeError as error:
            raise InputError(
                f"{path}: its opset is too old to convert ({error}). Export it at opset 11 or later."
            ) from None
    graph = model.graph
    hoist_constants(graph)
    inputs = fed_inputs(graph)
    graph.ClearField("input")
    graph.input.extend(inputs)
    _free_fusion_names(graph)
    model.ir_version = max(model.ir_version, 4)
    try:
        fold_parameters(model)
    except ModelError as error:
        raise InputError(f"{path}: its scales or bounds cannot be computed: {error}\nExport it again.") from None
    _name_nodes(graph)
    return model


def _free_fusion_names(graph: onnx.GraphProto) -> None:
    """ONNX Runtime adds constants of these names when it makes a Gemm, and fails if an earlier pass of it left some."""
    taken = {tensor.name for tensor in graph.initializer if FUSION_SHAPE.fullmatch(tensor.name)}
    renamed = {name: f"{node.output[0]}::{name}" for node in graph.node for name in node.input if name in taken}
    for tensor in graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]


def _name_nodes(graph: onnx.GraphProto) -> None:
    counts = Counter(node.name for node in all_nodes(graph))
    for node in all_nodes(graph):
        if not node.name or counts[node.name] > 1:
            node.name = f"{node.name or node.op_type}({next(filter(None, node.output), '')})"


def _parse(path: Path) -> onnx.ModelProto:
    try:
        limits.check_size(path, path.stat().st_size, limits.MODEL_BYTES, TOO_BIG)
        model = onnx.load_from_string(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of an ONNX file.") from None
    except DecodeError:
        model = onnx.ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise InputError(f"{path}: this is not an ONNX model, or it is truncated. Export or copy it again.")
    if len(model.graph.node) > limits.MODEL_NODES:
        raise InputError(
            f"{path}: {len(model.graph.node):,} nodes are past the limit of {limits.MODEL_NODES:,}. {TOO_BIG}"
        )
    return model


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for body in bodies(node):
            yield from _tensors(body)


def sort_nodes(graph: onnx.GraphProto, path: Path, outer: Iterable[str] = ()) -> None:
    """A topological order that keeps the file's own wherever it can."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    given = {value.name for value in (*graph.input, *graph.initializer, *sparse)}.union(outer)
    missing = [set(reads(node)) - given for node in graph.node]
    readers = defaultdict(list)
    for index, names in enumerate(missing):
        for name in names:
            readers[name].append(index)
    ready, order = [index for index, names in enumerate(missing) if not names], []
    while ready:
        order.append(graph.node[heapq.heappop(ready)])
        for name in order[-1].output:
            for index in readers.pop(name, ()):
                missing[index].remove(name)
                if not missing[index]:
                    heapq.heappush(ready, index)
    if readers:
        raise InputError(
            f"{path}: the graph is broken: nothing computes {listing(readers, 3)}. Export the model again."
        )
    replace_nodes(graph, order)

"""The user's two model files, checked to belong together and made ready to compare."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from qbisect.errors import InputError, Unreadable, listing
from qbisect.model.decisions import FILTERING_OPS, Decisions, FloatPicks
from qbisect.model.dialects import dialect_of, float16
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.graphs import LEARNED_OPS, Topology, copy_of, opset_of, showing, with_shapes
from qbisect.model.halves import has_halves, widened
from qbisect.model.lineage import fingerprint, name_sources, sources_of
from qbisect.model.measurable import measurable
from qbisect.model.mixed import allow_axes, mixed_model
from qbisect.model.noise import Noise
from qbisect.model.onnx_files import load_as_given, load_model
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.samples import InputSpec
from qbisect_workers.graph.subgraphs import shape_of
from qbisect_workers.runtimes.sessions import ModelError, OrtSession

GATHER_ELEMENTS_OPSET = 11


@dataclass(frozen=True, eq=False)
class Pair:
    float_path: Path
    quantized_path: Path
    float_model: onnx.ModelProto  # its outputs match those of the quantized model's graph, one for one
    quant: QuantModel
    noise: Noise  # in place of the random nodes, in the float model and in the quantized model's graph
    unseen: tuple[str, ...] = ()  # nodes behind the compared tensors, whose quantizers may still ruin an output
    is_source: bool | None = None  # whether we made the quantized model from these weights; None if another tool did
    picks: FloatPicks | None = None  # that the quantized model is given, where it has quantizers behind its own
    own_outputs: tuple[int, ...] | None = None  # for each output of the model, its place among the compared tensors

    @property
    def inputs(self) -> list[InputSpec]:
        return input_specs(self.quant.graph)

    @property
    def given(self) -> onnx.ModelProto:
        """The quantized model as the user runs it. It is read again each time, to hold no more copies in memory."""
        return allow_axes(load_as_given(self.quantized_path))

    def measurable(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
        """A copy of the given or a mixed model, and the names of its outputs that match the float graph's."""
        model, names = measurable(self.noise.pinned(model), self.quant)
        return self.picks.given_to(model) if self.picks else model, names

    def sized_for(self, shapes: Mapping[str, set[tuple[int, ...]]]) -> "Pair":
        """With each dimension fixed on which all samples agree."""
        graph = copy_of(self.quant.graph)
        for value in graph.graph.input:
            sizes = [size[0] if len(set(size)) == 1 else None for size in zip(*shapes[value.name], strict=True)]
            value.CopyFrom(helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, sizes))
        return replace(self, quant=replace(self.quant, graph=with_shapes(graph)))

    def try_sample(self, name: str, sample: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """The float outputs. Models that cannot run are refused here, before any worker starts."""
        quantized = self.measurable(mixed_model(self.quant, Recipe()))[0] if self.quant.is_qdq else self.quant.graph
        for path, model in ((self.quantized_path, quantized), (self.float_path, self.float_model)):
            try:
                outputs = list(OrtSession(model).run(sample).values())
            except ModelError as error:
                raise InputError(
                    f"{path}: onnxruntime cannot run it on {name}: {error}\n"
                    "Check the sample's shape, or export the model in standard ONNX ops."
                ) from None
        return outputs


def load_pair(float_path: Path, quantized_path: Path, *, keep_boxes: bool = False, keep_outputs: bool = False) -> Pair:
    """With `keep_boxes`, a detector that picks a fixed number of boxes is compared at its own outputs.

    With `keep_outputs`, all the model's outputs are among the compared tensors, unless the picks change their shapes.
    """
    float_model, quantized = load_model(float_path), load_model(quantized_path)
    dialect = dialect_of(quantized)
    if dialect_of(float_model) not in (None, float16) or _is_mostly_half(float_model):
        own = "Give the float model first. If qbisect made this one, give the model or config that it started from."
        remedy = own if dialect else "The two models are swapped: give the float one first."
        raise InputError(f"{float_path}: this model is quantized. {remedy}")
    if dialect is None:
        raise InputError(
            f"{quantized_path}: this is a float model, with no quantizer in it. Give the quantized model second."
        )
    with reading(float_path):
        runnable = in_standard_ops(float_model)
    unrelated = f"{quantized_path} was not quantized from {float_path}: %s. Give a model and its int8 version."
    _match_inputs(runnable, quantized, unrelated)
    with reading(quantized_path):
        single, halves = widened(quantized) if dialect is not float16 and has_halves(quantized) else (quantized, None)
        quant = replace(dialect.read(single, runnable), halves=halves)
    _check_related(runnable, quantized, quant, unrelated)
    own, named = fingerprint(float_model), sources_of(quantized)
    if quant.is_qdq:
        name_sources(quant.source, [own])
    quant = replace(quant, graph=with_shapes(quant.graph))
    names, decisions = _matched_outputs(quant, runnable, unrelated), Decisions(quant)
    shapes = [shape_of(value) or () for value in runnable.graph.output]
    fixed = not any(node.op_type in ("NonMaxSuppression", *FILTERING_OPS) for node in decisions.nodes)
    if keep_boxes and any(len(shape) == 3 for shape in shapes) and all(all(shape[1:]) for shape in shapes):
        watched = list(names)
    else:
        watched = list(dict.fromkeys([*(names if keep_outputs and fixed else ()), *decisions.before(names)]))
    known, in_float = Topology(runnable.graph).producers, partial(_float_name, quant, names)
    if lacking := [in_float(name) for name in watched if in_float(name) not in known]:
        raise InputError(
            unrelated % f"the float model has no tensor {lacking[0]}, which an integer output is made from"
        )
    noise = Noise.shared_by(runnable, quantized, never_fed_back(runnable))
    graph, picks, unseen = noise.pinned(quant.graph), None, decisions.unseen(watched)
    if unseen and quant.is_qdq and decisions.nodes and opset_of(graph) >= GATHER_ELEMENTS_OPSET:
        changed, ends = decisions.behind(unseen), [*names, *(name for node in decisions.nodes for name in node.input)]
        watched = list(dict.fromkeys([*watched, *(n for n in ends if n in changed and in_float(n) in known)]))
        picks, changed = FloatPicks.of(graph, decisions.nodes), set(watched)
        graph, unseen = picks.given_to(graph), [q for q in unseen if changed.isdisjoint(decisions.behind([q]))]
    graph = showing(graph if graph is quant.graph else with_shapes(graph), watched)
    alive = Topology(graph.graph).producers
    quantizers = tuple(quantizer for quantizer in quant.quantizers if quantizer.tensor_id in alive)
    if not quantizers:
        raise InputError(f"{quantized_path}: no quantizer lies before its float outputs. Quantize its activations too.")
    return Pair(
        float_path,
        quantized_path,
        showing(noise.pinned(runnable), list(map(in_float, watched))),
        replace(
            quant, graph=graph, quantizers=quantizers, weights=tuple(w for w in quant.weights if w.tensor_id in alive)
        ),
        noise,
        tuple(dict.fromkeys(q.node for q in unseen if q.qparams.bits < 16)),
        own in named if named else None,
        picks,
        tuple(map(watched.index, names)) if set(names) <= set(watched) and not picks else None,
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{path}: {error}") from None
    except ModelError as error:
        raise InputError(
            f"{path}: onnxruntime cannot load its pair: {error}\nExport it in standard ONNX ops."
        ) from None


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    return [
        InputSpec(value.name, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), shape_of(value))
        for value in model.graph.input
    ]


def output_names(model: onnx.ModelProto) -> tuple[str, ...]:
    return tuple(value.name for value in model.graph.output)


def _is_mostly_half(model: onnx.ModelProto) -> bool:
    """A float32 model may only store its weights so, each behind a Cast."""
    halves = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    return any(node.op_type in LEARNED_OPS and not halves.isdisjoint(node.input) for node in model.graph.node)


def _match_inputs(float_model: onnx.ModelProto, quantized: onnx.ModelProto, unrelated: str) -> None:
    """Give the float model's inputs the quantized model's names."""
    ours, theirs = list(quantized.graph.input), list(float_model.graph.input)
    if {value.name for value in ours} == {value.name for value in theirs}:
        ours, theirs = (sorted(values, key=lambda value: value.name) for values in (ours, theirs))
    if len(ours) != len(theirs) or not all(map(_compatible, ours, theirs)):
        raise InputError(unrelated % f"it takes {_described(ours)}, and the float model {_described(theirs)}")
    for our, their in zip(ours, theirs, strict=True):
        if our.name != their.name:
            float_model.graph.node.insert(0, helper.make_node("Identity", [our.name], [their.name]))
            their.name = our.name


def _compatible(one: onnx.ValueInfoProto, other: onnx.ValueInfoProto) -> bool:
    shapes = shape_of(one), shape_of(other)
    kinds = {one.type.tensor_type.elem_type, other.type.tensor_type.elem_type}
    if len(kinds) > 1 and kinds != {TensorProto.FLOAT, TensorProto.FLOAT16}:
        return False
    if shapes[0] is None or shapes[1] is None:
        return True
    return len(shapes[0]) == len(shapes[1]) and all(
        a == b or None in (a, b) for a, b in zip(shapes[0], shapes[1], strict=True)
    )


def never_fed_back(model: onnx.ModelProto) -> list[str]:
    """The numeric inputs that are no state. A state that is fed back differs between two models."""
    inputs = [value for value in model.graph.input if value.type.tensor_type.elem_type != TensorProto.STRING]
    plain = [value for value in inputs if not any(_compatible(value, output) for output in model.graph.output)]
    return [value.name for value in (plain if inputs[1:] else inputs)]


def _described(values: Sequence[onnx.ValueInfoProto]) -> str:
    kinds = (TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower() for value in values)
    return listing(
        f"{value.name} {kind}{list(shape_of(value) or [])}" for value, kind in zip(values, kinds, strict=True)
    )


def _check_related(float_model: onnx.ModelProto, quantized: onnx.ModelProto, quant: QuantModel, unrelated: str) -> None:
    """Another checkpoint of the same network passes: that is for the search to report."""
    ours, theirs = (
        Counter(
            int(np.prod(tensor.dims)) for tensor in model.graph.initializer if sum(size > 1 for size in tensor.dims) > 1
        )
        for model in (quantized, float_model)
    )
    found = quant.is_qdq and quant.alignment.weights_found
    if not found and (ours & theirs).total() < ours.total() / 2:
        raise InputError(unrelated % "their weights have different shapes")


def _matched_outputs(quant: QuantModel, float_model: onnx.ModelProto, unrelated: str) -> dict[str, str]:
    """The name of each output in the quantized model's graph, and in the float model."""
    ours, theirs = list(quant.graph.graph.output), list(float_model.graph.output)
    by_name = {value.name: value for value in theirs}
    if all(value.name in by_name for value in ours):
        theirs = [by_name[value.name] for value in ours]
    if len(ours) != len(theirs) or not all(map(_compatible, ours, theirs)):
        raise InputError(unrelated % f"it gives {_described(ours)}, and the float model {_described(theirs)}")
    return {our.name: their.name for our, their in zip(ours, theirs, strict=True)}


def _float_name(quant: QuantModel, outputs: Mapping[str, str], name: str) -> str:
    node = quant.topology.producers.get(name)
    tensor_id = name if name in quant.by_id or node is None else "".join(node.input[:1])
    is_rounded = tensor_id in quant.by_id and (tensor_id == name or (node is not None and node.op_type == "Identity"))
    return outputs.get(name) or (quant.by_id[tensor_id].tensor if is_rounded else name)

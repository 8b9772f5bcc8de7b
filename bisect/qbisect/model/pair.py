"""The user's two model files, checked to belong together and made ready to compare."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from qbisect.errors import InputError, Unreadable, listing
from qbisect.model.dialects import dialect_of, float16
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.graphs import LEARNED_OPS, Topology, copy_of, drop_unused, with_shapes
from qbisect.model.lineage import fingerprint, name_sources, sources_of
from qbisect.model.measurable import measurable
from qbisect.model.mixed import allow_axes, mixed_model
from qbisect.model.noise import Noise
from qbisect.model.onnx_files import load_as_given, load_model
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe
from qbisect.samples import InputSpec
from qbisect_workers.graph.subgraphs import reads, shape_of, varying_tensors
from qbisect_workers.runtimes.sessions import ModelError, OrtSession

WEIGHT_ONLY_OPS = ("MatMulNBits", "MatMulBnb4", "DequantizeLinear")
DECIDING_OPS = ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK", "Multinomial")
FILTERING_OPS = ("Compress", "NonZero")


@dataclass(frozen=True, eq=False)
class Pair:
    float_path: Path
    quantized_path: Path
    float_model: onnx.ModelProto  # its outputs match those of the quantized model's graph, one for one
    quant: QuantModel
    noise: Noise  # in place of the random nodes, in the float model and in the quantized model's graph
    unseen: tuple[str, ...] = ()  # nodes behind the compared tensors, whose quantizers may still ruin an output
    is_source: bool | None = (
        None  # whether qbisect made the quantized model from these weights; None if another tool did
    )

    @property
    def inputs(self) -> list[InputSpec]:
        return input_specs(self.quant.graph)

    @property
    def given(self) -> onnx.ModelProto:
        """The quantized model as the user runs it. It is read again each time, to hold no more copies in memory."""
        return allow_axes(load_as_given(self.quantized_path))

    def measurable(self, model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
        """A copy of the given or a mixed model, and the names of its outputs that match the float graph's."""
        return measurable(self.noise.pinned(model), self.quant)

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


def load_pair(float_path: Path, quantized_path: Path, *, keep_boxes: bool = False) -> Pair:
    """With `keep_boxes`, a detector that picks a fixed number of boxes is compared at its own outputs."""
    float_model, quantized = load_model(float_path), load_model(quantized_path)
    dialect = dialect_of(quantized)
    if dialect_of(float_model) not in (None, float16) or _is_mostly_half(float_model):
        own = "Give the float model first. If qbisect made this one, give the model or config that it started from."
        remedy = own if dialect else "The two models are swapped: give the float one first."
        raise InputError(f"{float_path}: this model is quantized. {remedy}")
    if dialect is None or (dialect is float16 and any(n.op_type in WEIGHT_ONLY_OPS for n in quantized.graph.node)):
        raise InputError(f"{quantized_path}: {_why_no_groups(quantized)}")
    with reading(float_path):
        runnable = in_standard_ops(float_model)
    unrelated = f"{quantized_path} was not quantized from {float_path}: %s. Give a model and its int8 version."
    _match_inputs(runnable, quantized, unrelated)
    with reading(quantized_path):
        quant = dialect.read(quantized, runnable)
    _check_related(runnable, quantized, quant, unrelated)
    own, named = fingerprint(float_model), sources_of(quantized)
    if quant.is_qdq:
        name_sources(quant.source, [own])
    graph = with_shapes(quant.graph)
    watched, theirs = _matched_outputs(replace(quant, graph=graph), runnable, unrelated, keep_boxes)
    noise = Noise.shared_by(runnable, quantized, never_fed_back(runnable))
    if (pinned := noise.pinned(graph)) is not graph:
        graph = with_shapes(pinned)
    graph = showing(graph, watched)
    alive = Topology(graph.graph).producers
    quantizers = tuple(quantizer for quantizer in quant.quantizers if quantizer.tensor_id in alive)
    if not quantizers:
        raise InputError(f"{quantized_path}: no quantizer lies before its float outputs. Quantize its activations too.")
    unseen = tuple(q.node for q in quant.quantizers if q.tensor_id not in alive and _is_joined(quant, q))
    quant = replace(
        quant, graph=graph, quantizers=quantizers, weights=tuple(w for w in quant.weights if w.tensor_id in alive)
    )
    shown = showing(noise.pinned(runnable), theirs)
    return Pair(float_path, quantized_path, shown, quant, noise, unseen, own in named if named else None)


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


def showing(model: onnx.ModelProto, outputs: Sequence[str]) -> onnx.ModelProto:
    """A copy with these tensors as its outputs."""
    shown = copy_of(model)
    shown.graph.ClearField("output")
    shown.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    drop_unused(shown.graph)
    return shown


def input_specs(model: onnx.ModelProto) -> list[InputSpec]:
    return [
        InputSpec(value.name, helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type), shape_of(value))
        for value in model.graph.input
    ]


def output_names(model: onnx.ModelProto) -> tuple[str, ...]:
    return tuple(value.name for value in model.graph.output)


def _is_joined(quant: QuantModel, quantizer: Quantizer) -> bool:
    """Whether one 8-bit scale serves several tensors, such as boxes, scores and classes."""
    producer = quant.producer(quantizer)
    return quantizer.qparams.bits < 16 and producer is not None and producer.op_type == "Concat"


def _is_mostly_half(model: onnx.ModelProto) -> bool:
    """A float32 model may only store its weights so, each behind a Cast."""
    halves = {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT16}
    return any(node.op_type in LEARNED_OPS and not halves.isdisjoint(node.input) for node in model.graph.node)


def _why_no_groups(model: onnx.ModelProto) -> str:
    if any(node.op_type in WEIGHT_ONLY_OPS for node in model.graph.node):
        return (
            "it is quantized in its weights alone, which qbisect cannot search. "
            "Quantize its activations too, with quantize_static or quantize_dynamic."
        )
    return "this is a float model, with no quantizer in it. Give the quantized model second."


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


def _matched_outputs(
    quant: QuantModel, float_model: onnx.ModelProto, unrelated: str, keep_boxes: bool
) -> tuple[list[str], list[str]]:
    """The tensors to compare, in the quantized model's graph and in the float model."""
    ours, theirs = list(quant.graph.graph.output), list(float_model.graph.output)
    by_name = {value.name: value for value in theirs}
    if all(value.name in by_name for value in ours):
        theirs = [by_name[value.name] for value in ours]
    if len(ours) != len(theirs) or not all(map(_compatible, ours, theirs)):
        raise InputError(unrelated % f"it gives {_described(ours)}, and the float model {_described(theirs)}")
    names = {our.name: their.name for our, their in zip(ours, theirs, strict=True)}
    shapes = [shape_of(value) or () for value in theirs]
    if keep_boxes and any(len(shape) == 3 for shape in shapes) and all(all(shape[1:]) for shape in shapes):
        return list(names), list(names.values())
    known = Topology(float_model.graph).producers
    matched = {}
    for name in _before_decisions(quant):
        tensor_id = name if name in quant.by_id else quant.topology.producers[name].input[0]
        matched[name] = names.get(name) or (quant.by_id[tensor_id].tensor if tensor_id in quant.by_id else name)
        if matched[name] not in known:
            raise InputError(
                unrelated % f"the float model has no tensor {matched[name]}, which an integer output is made from"
            )
    return list(matched), list(matched.values())


def _before_decisions(quant: QuantModel) -> list[str]:
    """The outputs, but for one that is picked by an ArgMax, NMS or threshold: the float tensors that it is picked from.

    A pick changes in jumps, so it says little about how much error there is.
    """
    graph, topology = quant.graph.graph, quant.topology
    varying, picked = varying_tensors(graph), set[str]()

    def is_float(name: str) -> bool:
        kind = topology.values[name].type.tensor_type.elem_type if name in topology.values else TensorProto.UNDEFINED
        return kind in (TensorProto.FLOAT, TensorProto.UNDEFINED)

    for node in graph.node:
        decides = node.op_type in FILTERING_OPS or (node.op_type in DECIDING_OPS and is_float(node.input[0]))
        if (decides and node.output[0] in varying) or (
            node.op_type not in LEARNED_OPS and not picked.isdisjoint(reads(node))
        ):
            picked.update(node.output)
    found, seen, pending = [], set(), [value.name for value in graph.output]
    for name in pending:
        node = topology.producers.get(name)
        if node is None or name in seen or name not in varying or node.op_type in ("Shape", "Size"):
            continue
        seen.add(name)
        if is_float(name) and name not in picked:
            found.append(name)
        else:
            pending += reads(node)
    return found

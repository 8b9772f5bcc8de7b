"""A QDQ model with a recipe applied."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect.model.bodies import close_bodies
from qbisect.model.by_node import NodeQuantModel
from qbisect.model.dialects.qdq import DEQUANTIZE, PAIR, QUANTIZE, clamp_node, pair_nodes
from qbisect.model.graphs import Topology, add_constant, attributes, copy_of, drop_unused, opset_of
from qbisect.model.guards import add_guards
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import FLOAT, WIDE, Recipe
from qbisect_workers.graph.edits import CONTRIB, QuantParams, import_contrib
from qbisect_workers.graph.subgraphs import all_nodes
from qbisect_workers.graph.weights import Stored

STANDARD_AXIS_OPSET = 13
STANDARD_16_BIT_OPSET = 21
BIAS_CODES = 2**31 - 1
BIAS_ROOM = 0.5  # of those codes, for a repaired bias: a kernel adds its products to it


def mixed_model(quant: QuantModel, recipe: Recipe) -> onnx.ModelProto:
    model = quant.mixed(recipe) if isinstance(quant, NodeQuantModel) else _Mixer(quant, recipe).model
    model = with_zero_points(quant.halves.narrowed(model) if quant.halves else model)
    close_bodies(model.graph)
    return model


def repaired(quant: QuantModel, recipe: Recipe) -> QuantModel:
    """The quantized model of the mixed model, for a recipe of spans alone. Its tensor ids keep their names."""
    mixer = _Mixer(quant, recipe)
    mended = [weight for weight in quant.weights if weight.tensor_id in recipe.spans]
    quantizers = (
        replace(
            q,
            qparams=mixer.qparams_by_id.get(q.tensor_id, q.qparams),
            biases=(*q.biases, *(w.tensor_id for w in mended if w.feeder == q.tensor_id)),
        )
        for q in quant.quantizers
    )
    weights = (
        replace(w, qparams=mixer.qparams_by_id.get(w.tensor_id, w.qparams)) for w in quant.weights if w not in mended
    )
    return replace(
        quant,
        quantizers=tuple(quantizers),
        weights=tuple(weights),
        swaps=Stored.of(quant.swaps, mixer.values),
        mended=(*quant.mended, *mended),
        source=mixer.model,
        applied=Recipe.union([quant.applied, recipe]),
    )


def allow_axes(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime's quantizer writes an axis at opsets that have none, and its runtime then refuses the file."""
    for node in all_nodes(model.graph) if opset_of(model) < STANDARD_AXIS_OPSET else ():
        if node.op_type in (QUANTIZE[0], DEQUANTIZE[0]) and "axis" in attributes(node):
            node.domain = CONTRIB
            import_contrib(model)
    return model


def with_zero_points(model: onnx.ModelProto) -> onnx.ModelProto:
    """A zero point may be left out where it is 0, but some compilers crash on that."""
    topology = Topology(model.graph)
    for node in [*topology.producers.values()]:
        if node.op_type not in PAIR or any(node.input[2:]) or node.input[1] not in topology.constants:
            continue
        source = topology.producers.get(node.input[0])
        if node.op_type in QUANTIZE:
            kind = attributes(node).get("output_dtype") or onnx.TensorProto.UINT8
        elif node.input[0] in topology.constants:
            kind = topology.constants[node.input[0]].data_type
        elif source and source.op_type in QUANTIZE:
            node.input[2:] = source.input[2:]
            continue
        elif not (kind := topology.values.get(node.input[0], onnx.ValueInfoProto()).type.tensor_type.elem_type):
            continue
        zeros = np.zeros(topology.constants[node.input[1]].dims, helper.tensor_dtype_to_np_dtype(kind))
        node.input[2:] = [add_constant(model.graph, f"{node.output[0]}_zero_point_added", zeros)]
    return model


def exact_values(quant: QuantModel, tensor_id: str) -> np.ndarray:
    return quant.topology.array(quant.topology.origin(tensor_id))


def raised_qparams(quant: QuantModel, weight: Weight) -> QuantParams:
    """Symmetric int16 over the float values, by channel where the weights already are."""
    magnitudes, qparams = np.abs(exact_values(quant, weight.tensor_id)), weight.qparams
    by_channel = len(qparams.scales) > 1 and len(qparams.scales) == magnitudes.shape[qparams.axis]
    rows = (
        np.moveaxis(magnitudes, qparams.axis, 0).reshape(len(qparams.scales), -1)
        if by_channel
        else magnitudes.reshape(1, -1)
    )
    scales = np.where(rows.max(axis=1) > 0, rows.max(axis=1) / (2**15 - 1), 1.0)
    return replace(
        qparams, scales=tuple(scales.tolist()), zero_points=(0,) * len(scales), bits=16, signed=True, limits=None
    )


class _Mixer:
    def __init__(self, quant: QuantModel, recipe: Recipe) -> None:
        self._quant, self._recipe = quant, recipe
        self.model = copy_of(quant.source)
        self._topology = Topology(self.model.graph)
        self._weights = {weight.tensor_id: weight for weight in quant.weights}
        self.values = Stored()  # of the constants that are rounded again
        changed = (quantizer for quantizer in quant.quantizers if quantizer.tensor_id in recipe.tensor_ids)
        self.qparams_by_id = {
            q.tensor_id: qparams for q in changed if (qparams := quant.qparams(q, recipe)) and qparams != q.qparams
        }
        self.qparams_by_id |= {
            w.tensor_id: raised_qparams(quant, w) for w in quant.weights if recipe.bits.get(w.tensor_id) == WIDE
        }
        for quantizer, bias in self._biases():
            self._requantize_bias(quantizer, bias)
        for tensor_id, qparams in self.qparams_by_id.items():
            self._set_qparams(tensor_id, qparams)
        floats = [q for q in quant.quantizers if quant.qparams(q, recipe) is None]
        tensor_ids = [tensor_id for q in floats for tensor_id in (q.tensor_id, *q.biases)]
        for tensor_id in dict.fromkeys(
            [*tensor_ids, *(w.tensor_id for w in quant.weights if recipe.bits.get(w.tensor_id) == FLOAT)]
        ):
            self._leave_in_float(tensor_id)
        for bias in (
            bias for weight in quant.weights if weight.tensor_id in recipe.bits for bias in weight.corrections
        ):
            self._topology.constants[bias].CopyFrom(numpy_helper.from_array(exact_values(quant, bias), bias))
        add_guards(self.model, quant, recipe)
        allow_axes(self.model)
        self.model.graph.ClearField("value_info")
        drop_unused(self.model.graph)

    def _constant(self, name: str, values: np.ndarray) -> str:
        while name in self._topology.constants:  # a mixed model may be mixed again
            name += "_"
        return add_constant(self.model.graph, name, values)

    def _set_qparams(self, tensor_id: str, qparams: QuantParams) -> None:
        nodes, (scale, zero_point) = pair_nodes(self._topology, tensor_id), qparams.parameters()
        if nodes[0].op_type in DEQUANTIZE:
            codes = qparams.encode(exact_values(self._quant, tensor_id))
            nodes[0].input[0], self.values[tensor_id] = (
                self._constant(f"{tensor_id}_codes{qparams.bits}", codes),
                qparams.decode(codes),
            )
        names = [
            self._constant(f"{tensor_id}_scale{qparams.bits}", scale),
            self._constant(f"{tensor_id}_zero_point{qparams.bits}", zero_point),
        ]
        for node in nodes[1:]:  # past any Cast or Clip, which was made for the old codes
            node.input[0] = tensor_id
        for node in nodes:
            node.input[1:] = names
            node.op_type = QUANTIZE[0] if node.op_type in QUANTIZE else DEQUANTIZE[0]
            node.ClearField("attribute")
            node.attribute.extend([helper.make_attribute("axis", qparams.axis)] if scale.ndim else [])
            node.domain = CONTRIB if qparams.bits == WIDE and opset_of(self.model) < STANDARD_16_BIT_OPSET else ""
            if node.domain:
                import_contrib(self.model)

    def _leave_in_float(self, tensor_id: str) -> None:
        first, *readers = pair_nodes(self._topology, tensor_id)
        if first.op_type not in PAIR:  # a quantized model may be made of a mixed model
            return
        if first.op_type in DEQUANTIZE:
            first.input[0] = self._constant(f"{tensor_id}_float", exact_values(self._quant, tensor_id))
            plain = helper.make_node("Identity", first.input[:1], [tensor_id])
        else:  # its range may have stood for a Relu or Clip
            plain = clamp_node(self.model, first.input[0], tensor_id, *self._quant.by_id[tensor_id].clamp)
        plain.name = first.name
        first.CopyFrom(plain)
        for reader in readers:
            reader.CopyFrom(helper.make_node("Identity", [tensor_id], reader.output, reader.name))

    def _biases(self) -> Iterator[tuple[Quantizer, str]]:
        """The sound ones and those to repair, each with the quantizer of its node's input."""
        quant = self._quant
        yield from ((quantizer, bias) for quantizer in quant.quantizers for bias in quantizer.biases)
        yield from (
            (quant.by_id[w.feeder], w.tensor_id)
            for w in quant.weights
            if w.feeder and w.tensor_id in self._recipe.spans
        )

    def _requantize_bias(self, quantizer: Quantizer, bias: str) -> None:
        """Integer kernels need a bias's scale to be the input's times the weights', so it follows both."""
        inputs = (name for user, _ in self._quant.topology.users(bias) for name in user.input if name != bias)
        weight = next((self._weights[name] for name in inputs if name in self._weights), None)
        node = self._topology.producers.get(bias)
        if node is None:
            return
        exact, scale = exact_values(self._quant, bias), self._topology.array(node.input[1]).astype(float)
        if bias in self._recipe.spans:
            scale = self._roomy_scale(quantizer, weight, np.abs(exact) / (BIAS_ROOM * BIAS_CODES))
        elif changed := [
            (old.qparams, self.qparams_by_id[old.tensor_id])
            for old in (quantizer, weight)
            if old and old.tensor_id in self.qparams_by_id
        ]:
            for old, new in changed:
                comparable = len(old.scales) == len(new.scales) and all(0 < each < np.inf for each in old.scales)
                finer = scale * np.squeeze(np.divide(new.scales, old.scales) if comparable else 1)
                # Two 16-bit steps can be too fine for 32 bits; the bias then keeps a step that holds it.
                if np.all(np.abs(exact) < finer * BIAS_CODES):
                    scale = finer
        else:
            return
        steps = np.divide(exact, scale, out=np.zeros(exact.shape), where=scale > 0)
        codes = np.round(steps).clip(-BIAS_CODES, BIAS_CODES).astype(np.int32)
        self.values[bias] = np.asarray(codes * scale, np.float32)
        node.input[:] = [
            self._constant(f"{bias}_codes32", codes),
            self._constant(f"{bias}_scale32", np.asarray(scale, "f")),
        ]

    def _roomy_scale(self, quantizer: Quantizer, weight: Weight | None, least: np.ndarray) -> np.ndarray:
        """A bias scale of at least this. The weights of its channels get a coarser step: they are tiny beside it."""
        step = self.qparams_by_id.get(quantizer.tensor_id, quantizer.qparams).step
        if weight is None or not step or len(weight.qparams.scales) not in (1, least.size):
            return np.array(least.max())
        needed = least.ravel() if len(weight.qparams.scales) > 1 else least.max(keepdims=True).ravel()
        scales = np.maximum(weight.qparams.scales, needed / step).astype(np.float32)
        self.qparams_by_id[weight.tensor_id] = replace(weight.qparams, scales=tuple(scales.tolist()))
        return np.squeeze(scales.astype(float) * step)

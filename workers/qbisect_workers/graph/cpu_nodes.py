"""Writing layers in int8 for a CPU.

    x -> [- shift] -> [* factor] -> quantize -> MatMulIntegerToFloat -> y
    x -> quantize -> QLinearConv -> dequantize -> y

These are the nodes that ONNX Runtime's optimizer would make. Written out, they depend on none of its fusions.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect_workers.graph.cpu_layers import Layer, settings
from qbisect_workers.graph.cpu_weights import Fit
from qbisect_workers.graph.edits import CONTRIB, Recompute, import_contrib
from qbisect_workers.graph.subgraphs import all_nodes, drop_unused, rename, rewrite
from qbisect_workers.graph.weights import values_of

LEAST_OPSET = 11


def in_int8(model: onnx.ModelProto, fits: Mapping[Layer, Fit]) -> onnx.ModelProto:
    """A copy with these layers in int8."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    writer = _Writer(result.graph)
    firsts = {each.nodes[0]: (each, layer) for layer in fits for each in layer.copies}

    def nodes_for(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        writer.nodes = []
        if node.name in firsts:
            copy, layer = firsts[node.name]
            writer.owners = dict(zip(copy.nodes, layer.nodes, strict=True))
            (writer.conv if layer.conv else writer.matmuls)(copy, fits[layer])
        elif writer.made.isdisjoint(node.output):
            return [node]
        return writer.nodes

    rewrite(result.graph, nodes_for)
    drop_unused(result.graph)
    if fits:
        import_contrib(result)
    return result


def as_edits(model: onnx.ModelProto, layer: Layer, fit: Fit) -> Iterator[Recompute]:
    """For a probe of one layer."""
    by_name = {node.name: node for node in all_nodes(model.graph)}
    for copy in layer.copies:
        nodes = [by_name[name] for name in copy.nodes]
        read = {name for node in nodes for name in node.input}
        constants = [tensor for tensor in model.graph.initializer if tensor.name in read]
        alone = replace(copy, outputs=tuple(node.output[0] for node in nodes), norm=(), twins=())
        for output in alone.outputs:
            part = helper.make_model(
                helper.make_graph(nodes, "layer", [], [onnx.ValueInfoProto(name=output)], constants)
            )
            graph = in_int8(part, {alone: fit}).graph
            own = {*(each.name for each in graph.initializer), *(name for node in graph.node for name in node.output)}
            rename(graph, {name: f"{output}::{name}" for name in own - {output}})
            for node in graph.node:
                node.ClearField("name")
            yield Recompute(output, graph.SerializeToString())


class _Writer:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self._graph = graph
        self._by_name = {node.name: node for node in all_nodes(graph)}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self._coded: dict[
            tuple[int, str], list[str]
        ] = {}  # by body and tensor: the codes, scale and zero point of Convs
        self.owners: dict[str, str] = {}  # for each node of a layer, the node whose constants it shares
        self.nodes: list[onnx.NodeProto] = []
        self.made: set[str] = set()

    def matmuls(self, layer: Layer, fit: Fit) -> None:
        nodes = [self._by_name[name] for name in layer.nodes]
        name, values = nodes[0].name, self._smoothed(layer, fit)
        if "scale" in fit:
            codes, scale, zero = self._quantized(values, name, fit)
        else:
            codes, scale, zero = coded = [f"{name}::{role}" for role in ("codes", "scale", "zero")]
            self.nodes.append(helper.make_node("DynamicQuantizeLinear", [values], coded, f"{name}::quantize"))
        for index, node in enumerate(nodes):
            weights, steps, bias = (
                self._constant(node.name, f"weight_{key}", fit[f"{index} {key}"]) for key in ("codes", "steps", "bias")
            )
            inputs = [codes, weights, scale, steps, zero, "", bias]
            self._add("MatMulIntegerToFloat", inputs, node.output[0], name=node.name, domain=CONTRIB)

    def conv(self, layer: Layer, fit: Fit) -> None:
        node = self._by_name[layer.nodes[0]]
        shape = tuple(self._constants[node.input[1]].dims)
        if (layer.body, layer.input) not in self._coded:
            self._coded[layer.body, layer.input] = self._quantized(layer.input, node.name, fit)
        # A bias that overflows shows in the layer's probe, which then leaves it in float.
        bias = np.round(fit["0 bias"] / (fit["0 steps"].astype(float) * fit["scale"])).clip(-(2**30), 2**30)
        values = {
            "weight_codes": np.moveaxis(fit["0 codes"].reshape(*shape[2:], shape[1], shape[0]), (-1, -2), (0, 1)),
            "weight_steps": fit["0 steps"],
            "weight_zero": np.zeros(shape[0], np.int8),
            "output_scale": fit["0 scale"],
            "output_zero": fit["0 zero"],
            "bias": bias.astype(np.int32),
        }
        names = [self._constant(node.name, role, array) for role, array in values.items()]
        codes = f"{node.name}::output_codes"
        self._add(
            "QLinearConv", [*self._coded[layer.body, layer.input], *names], codes, name=node.name, **settings(node)
        )
        self._coded[layer.body, layer.outputs[0]] = [codes, *names[3:5]]
        self._add("DequantizeLinear", self._coded[layer.body, layer.outputs[0]], layer.outputs[0])

    def _smoothed(self, layer: Layer, fit: Fit) -> str:
        """A LayerNorm takes the shift and the factor at no cost."""
        name, values = layer.nodes[0], layer.input
        if layer.norm:
            places = [(self._by_name[node], at) for node, at in layer.norm]
            for (node, at), role, shift in zip(places, ("gain", "offset"), (0, fit.get("shift", 0)), strict=True):
                old = values_of(self._constants[node.input[at]])
                node.input[at] = self._constant(name, role, (old - shift) * fit.get("factor", 1))
            return values
        for op, key in (("Sub", "shift"), ("Mul", "factor")):
            if key in fit:
                values = self._add(op, [values, self._constant(name, key, fit[key])], f"{name}::after_{key}")
        return values

    def _quantized(self, values: str, name: str, fit: Fit) -> list[str]:
        qparams = [self._constant(name, key, fit[key]) for key in ("scale", "zero")]
        return [self._add("QuantizeLinear", [values, *qparams], f"{name}::codes"), *qparams]

    def _constant(self, owner: str, role: str, values: np.ndarray) -> str:
        name = f"{self.owners[owner]}::{role}"
        if name not in self._constants:
            self._constants[name] = numpy_helper.from_array(values, name)
            self._graph.initializer.append(self._constants[name])
        return name

    def _add(self, op: str, inputs: list[str], output: str, name: str = "", **more: object) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], name or f"{output}::{op}", **more))  # type: ignore[arg-type]
        self.made.add(output)
        return output

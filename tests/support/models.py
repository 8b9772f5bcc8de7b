"""Small float models, their QDQ models from ONNX Runtime's own quantizer, and faults to plant in those."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

logging.getLogger().setLevel(logging.ERROR)  # the quantizer gives advice on every call


class Net:
    def __init__(self, seed=0, **inputs):
        self.random, self.nodes, self.constants = np.random.default_rng(seed), [], []
        self.inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()]

    def __call__(self, op, *operands, name=None, **attributes):
        name = name or f"{op}_{len(self.nodes)}"
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(op, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, values):
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def conv(self, x, name=None, channels=(8, 8), gain=1.0):
        """With orthogonal weights, so that neither signal nor noise grows along a deep chain."""
        square = np.linalg.qr(self.random.normal(size=(max(channels),) * 2))[0]
        weights = gain * square[: channels[1], : channels[0], None, None]
        return self("Conv", x, weights, self.random.normal(size=channels[1]) / 100, name=name)

    def model(self, *outputs, opset=13):
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ends, self.constants)
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
        return onnx.shape_inference.infer_shapes(model)


def chain(layers, seed=0, names=None, side=8):
    net = Net(seed, x=[1, 8, side, side])
    x = "x"
    for index in range(layers):
        x = net.conv(x, (names or {}).get(index, f"layer_{index}"))
    return net.model(x)


def residual(seed=0, shape=(1, 8, 8, 8)):
    """Convs with BatchNorm and Relu, a skip connection, a Concat and a pool: a little of everything."""
    net = Net(seed, x=shape)

    def block(x, name, channels=(8, 8)):
        norm = [net.random.uniform(0.5, 1.5, 8), net.random.normal(size=8) / 4, np.zeros(8), np.ones(8)]
        return net("Relu", net("BatchNormalization", net.conv(x, name, channels), *norm))

    first = block("x", "first")
    joined = net("Add", first, net("Clip", net.conv(block(first, "inner"), "outer"), 0.0, 6.0))
    pooled = net("MaxPool", joined, kernel_shape=[3, 3], pads=[1] * 4)
    return net.model(net.conv(block(net("Concat", joined, pooled, axis=1), "fuse", (16, 8)), "head"))


class Feeds(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


@dataclass
class Twins:
    float_model: Path
    quantized_model: Path
    samples: Path
    feeds: list

    def options(self, **more):
        paths = {"float_model": self.float_model, "quantized_model": self.quantized_model, "samples": self.samples}
        return paths | {"output": self.samples.parent / "out"} | more

    def arguments(self):
        return self.float_model, self.quantized_model, "--samples", self.samples

    def rescale(self, tensor, factor):
        """Plant a wrong scale at the quantizer of a tensor."""
        model = onnx.load(self.quantized_model)
        node = next(n for n in model.graph.node if n.op_type == "QuantizeLinear" and n.input[0] == tensor)
        change(model, node.input[1], lambda scale: scale * np.float32(factor))
        onnx.save(model, self.quantized_model)

    def store_weights_unsigned(self):
        """The same values. int8 weights saturate the kernels of some CPUs, and a verdict would depend on that."""
        model = onnx.load(self.quantized_model)
        for name in [tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.INT8]:
            change(model, name, lambda codes: (codes.astype(int) + 128).astype(np.uint8))
        model.graph.ClearField("value_info")
        onnx.save(model, self.quantized_model)

    def coarsen_weights(self, layer, factor):
        model = onnx.load(self.quantized_model)
        weights = next(node for node in model.graph.node if node.name == layer).input[1]
        node = next(node for node in model.graph.node if node.output[0] == weights)
        zero = 128 * (
            next(t for t in model.graph.initializer if t.name == node.input[0]).data_type == TensorProto.UINT8
        )
        change(
            model, node.input[0], lambda codes: (np.round((codes - float(zero)) / factor) + zero).astype(codes.dtype)
        )
        change(model, node.input[1], lambda scale: scale * np.float32(factor))
        onnx.save(model, self.quantized_model)


def change(model, name, function):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(function(numpy_helper.to_array(tensor))), name))


def make_twins(folder, model, feeds=None, quantized_from=None, **settings):
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(1)
    shapes = {v.name: [dim.dim_value or 1 for dim in v.type.tensor_type.shape.dim] for v in model.graph.input}
    feeds = feeds or [
        {name: random.uniform(-1, 1, size).astype("f") for name, size in shapes.items()} for _ in range(32)
    ]
    quants = Twins(folder / "float.onnx", folder / "int8.onnx", folder / "samples", feeds)
    quants.samples.mkdir()
    for index, feed in enumerate(feeds):
        np.savez(quants.samples / f"{index}.npz", **feed)
    onnx.save(quantized_from or model, quants.float_model)
    portable = not settings
    settings = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} | settings
    quantization.quantize_static(quants.float_model, quants.quantized_model, Feeds(feeds), **settings)
    onnx.save(model, quants.float_model)
    if portable:
        quants.store_weights_unsigned()
    return quants

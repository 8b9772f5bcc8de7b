"""Small networks with random weights, in the forms that D-Robotics' model zoo builds, and configs for them."""

import numpy as np
import onnx
import yaml

from models import Net

SIDE = 64


class CameraNet(Net):
    def __init__(self, seed=0):
        super().__init__(seed, images=[1, 3, SIDE, SIDE])
        self.channels = {"images": 3}

    def __call__(self, op, *operands, **attributes):
        output = super().__call__(op, *operands, **attributes)
        self.channels[output] = self.channels.get(operands[0])
        return output

    def layer(self, x, channels, size=1, stride=1, groups=1, gain=1.5):
        shape = (channels, self.channels[x] // groups, size, size)
        uneven = np.exp(self.random.normal(size=(channels, 1, 1, 1)) / 3)
        weights = self.random.normal(size=shape) * gain * uneven / np.sqrt(np.prod(shape[1:]))
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4, "group": groups}
        y = self("Conv", x, weights, self.random.normal(size=channels) / 4, **window)
        self.channels[y] = channels
        return y

    def silu(self, *arguments, **keywords):
        x = self.layer(*arguments, **keywords)
        return self("Mul", x, self("Sigmoid", x))

    def hard_swish(self, x):
        return self("Mul", x, self("HardSigmoid", x, alpha=1 / 6))

    def concat(self, *parts):
        y = self("Concat", *parts, axis=1)
        self.channels[y] = sum(self.channels[part] for part in parts)
        return y

    def split(self, x, sizes, axis=1):
        parts = [f"{x}_{index}" for index in range(len(sizes))]
        self.nodes.append(onnx.helper.make_node("Split", [x], parts, f"{x}_split", axis=axis, split=sizes))
        self.channels.update(zip(parts, sizes, strict=True))
        return parts

    def reshape(self, x, *shape):
        return self("Reshape", x, np.array(shape))


def yolo11():
    """C2f, SPPF, attention and a neck, with heads for classes, boxes (raw and through DFL), masks and keypoints."""
    net = CameraNet()
    x = net.silu(net.silu("images", 8, 3, 2, gain=3), 16, 3, 2)
    kept, inner = net.split(net.silu(x, 16), [8, 8])
    fine = net.silu(net.concat(kept, inner, net("Add", inner, net.silu(net.silu(inner, 8, 3), 8, 3))), 16)
    x = net.silu(net.silu(fine, 32, 3, 2), 16)
    pooled = net("MaxPool", x, kernel_shape=[5, 5], pads=[2] * 4)
    x = net.silu(net.concat(x, pooled, net("MaxPool", pooled, kernel_shape=[5, 5], pads=[2] * 4)), 16, gain=0.7)
    x = net("Add", x, _attention(net, x))
    larger = net(
        "Resize",
        x,
        np.zeros(0),
        np.array([1.0, 1, 2, 2]),
        mode="nearest",
        nearest_mode="floor",
        coordinate_transformation_mode="asymmetric",
    )
    x = net.silu(net.concat(larger, fine), 16)
    boxes, classes = net.layer(net.silu(x, 16, 3), 64), net.layer(net.silu(net.silu(x, 16, 3, groups=16), 16), 8)
    bins = net("Transpose", net.reshape(net.layer(x, 64), 1, 4, 16, -1), perm=[0, 3, 1, 2])
    bins = net("Transpose", net("Softmax", bins, axis=3), perm=[0, 3, 2, 1])
    distances = net("Conv", bins, np.arange(16.0).reshape(1, 16, 1, 1), kernel_shape=[1, 1])
    weights = net.random.normal(size=(16, 16, 2, 2)) / 4
    masks = net.silu(net("ConvTranspose", x, weights, np.zeros(16), kernel_shape=[2, 2], strides=[2, 2]), 8, 3)
    heads = (net("Transpose", each, perm=[0, 2, 3, 1]) for each in (classes, boxes, masks, net.layer(x, 9)))
    return net.model(*heads, distances, opset=11)


def _attention(net, x):
    queries, keys, values = net.split(net.reshape(net.layer(x, 32, gain=1), 1, 2, 16, 64), [4, 4, 8], axis=2)
    scores = net("Mul", net("MatMul", net("Transpose", queries, perm=[0, 1, 3, 2]), keys), 0.5)
    weights = net("Transpose", net("Softmax", scores, axis=3), perm=[0, 1, 3, 2])
    mixed, values = (net.reshape(each, 1, 16, 8, 8) for each in (net("MatMul", values, weights), values))
    net.channels |= {mixed: 16, values: 16}
    return net.layer(net("Add", mixed, net.layer(values, 16, 3, groups=16)), 16, gain=0.7)


def mobile():
    """The blocks of MobileNets, EfficientNet and ResNet."""
    net = CameraNet()
    x = net.hard_swish(net.layer("images", 16, 3, 2, gain=4))
    x = net("Add", net.layer(net("Relu", net.layer(x, 16, 3, groups=16)), 16), x)
    x = net("Clip", net.layer(x, 32), 0.0, 6.0)
    x = net.layer(net("Clip", net.layer(x, 32, 3, 2, groups=32), 0.0, 6.0), 16)
    for gate, settings in (("Sigmoid", {}), ("HardSigmoid", {"alpha": 1 / 6})):
        wide = net.hard_swish(net.layer(net.silu(x, 32), 32, 3, groups=32))
        squeezed = net.layer(net("Relu", net.layer(net("GlobalAveragePool", wide), 8)), 32)
        x = net("Add", net.layer(net("Mul", wide, net(gate, squeezed, **settings)), 16, gain=1), x)
    x = net("Relu", net.layer(x, 16, 3, gain=1))
    x = net("Relu", net("Add", net.layer(net("Relu", net.layer(x, 16, 3)), 16, 3, gain=1), x))
    return net.model(net.layer(net("LeakyRelu", net.layer(x, 16, 3, 2), alpha=0.1), 10), opset=11)


def functions():
    """Each function between two Convs, with an output of its own."""
    net = CameraNet()
    x, outputs = net.silu("images", 8, 3, 2, gain=4), []
    for function in (
        lambda x: net("HardSigmoid", x),
        lambda x: net("HardSigmoid", x, alpha=0.3, beta=0.4),
        lambda x: net("HardSigmoid", x, alpha=1 / 6),
        lambda x: net("HardSigmoid", net("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), alpha=0.5),
        lambda x: net("Mul", x, net("HardSigmoid", x)),
        lambda x: net("Mul", x, net("Sigmoid", net("Mul", x, 1.702))),
        lambda x: net("Mul", x, net("Tanh", net("Softplus", x))),
        lambda x: net("Elu", x, alpha=0.5),
        lambda x: net("LeakyRelu", x, alpha=0.3),
        lambda x: net("PRelu", x, np.linspace(0, 0.5, 8).reshape(8, 1, 1)),
        lambda x: net("Clip", x, -1.0, 2.0),
        lambda x: net("Tanh", x),
        lambda x: net("Sigmoid", x),
        lambda x: net("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda x: net("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    ):
        outputs.append(net.layer(function(net.layer(x, 8)), 8))
    return net.model(*outputs, opset=11)


def write_project(folder, model, samples=12, **model_parameters):
    """Returns the config's path."""
    (folder / "cal").mkdir(parents=True)
    model.ir_version = 7  # the newest that hb_mapper reads
    onnx.save(model, folder / "float.onnx")
    random = np.random.default_rng(0)
    for index in range(samples):
        patches = random.uniform(20, 235, (3, 8, 8)).repeat(SIDE // 8, 1).repeat(SIDE // 8, 2)
        (patches + random.uniform(-20, 20, (SIDE, SIDE))).round().astype("f").tofile(folder / "cal" / f"{index:02}.rgb")
    config = {
        "model_parameters": {"onnx_model": "float.onnx", "march": "bayes-e", **model_parameters},
        "input_parameters": {
            "input_type_rt": "nv12",
            "input_type_train": "rgb",
            "input_layout_train": "NCHW",
            "norm_type": "data_scale",
            "scale_value": 1 / 255,
        },
        "calibration_parameters": {"cal_data_dir": "cal", "cal_data_type": "float32", "calibration_type": "max"},
        "compiler_parameters": {"optimize_level": "O0"},
    }
    (folder / "model.yaml").write_text(yaml.safe_dump(config))
    return folder / "model.yaml"

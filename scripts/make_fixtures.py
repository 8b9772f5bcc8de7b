"""Make tests/fixtures/: tiny models of the project's own, compiled by the real hb_mapper.

    make_fixtures.py TOOLCHAIN_DIR [NAME ...]

Each folder gets the model, its config and calibration data, the build's results, and in `vendor.npz` what the
vendor's runtime computes from them. With those, the tests cover the D-Robotics dialects without the toolchain.
`vendor_ops` is not compiled: it holds the vendor's float ops as single nodes, and what its runtime makes of them.
"""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from ruamel.yaml import YAML

from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.horizon.vendor import VendorProcess, VendorSession

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
SAMPLES, SIDE = 12, 16

Shapes = dict[str, list[int]]


class Net:
    def __init__(self, **inputs: tuple[int, ...]) -> None:
        self.inputs, self.random = inputs, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        names = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(kind, names, [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def constant(self, values: Any) -> str:
        array = np.asarray(values)
        array = array.astype(np.float32) if array.dtype == float else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def conv(
        self, x: str, channels: tuple[int, int], size: int = 1, group: int = 1, stride: int = 1, spread: float = 0
    ) -> str:
        """`spread` makes the output channels differ in range by that many powers of ten, which int8 does not like."""
        shape = (channels[1], channels[0] // group, size, size)
        gains = np.logspace(0, spread, channels[1]).reshape(-1, 1, 1, 1)
        weights = self.random.normal(size=shape) * gains / np.sqrt(np.prod(shape[1:]))
        bias = self.random.normal(size=channels[1]) / 10
        return self.op(
            "Conv", x, weights, bias, group=group, strides=[stride] * 2, pads=[size // 2] * 4, kernel_shape=[size] * 2
        )

    def model(self, *outputs: str) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in self.inputs.items()
        ]
        ends = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "tiny", inputs, ends, self.constants)
        domains = {"": 11} | {node.domain: 1 for node in self.nodes if node.domain}
        opsets = [helper.make_opsetid(*each) for each in domains.items()]
        return onnx.shape_inference.infer_shapes(helper.make_model(graph, ir_version=6, opset_imports=opsets))


def every_op() -> onnx.ModelProto:
    """One branch for each pattern that hb_mapper turns into an op of its own."""
    net = Net(x=(1, 4, SIDE, SIDE))
    op = net.op

    def layer_norm(x: str) -> str:
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        deviation = op("Sqrt", op("Add", op("ReduceMean", op("Pow", centred, 2.0), axes=[-1]), 1e-5))
        return op("Add", op("Mul", op("Div", centred, deviation), np.linspace(0.5, 2, SIDE)), np.linspace(-1, 1, SIDE))

    def shuffle(x: str) -> str:
        groups = op("Transpose", op("Reshape", x, [1, 2, 4, SIDE, SIDE]), perm=[0, 2, 1, 3, 4])
        return op("Reshape", groups, [1, 8, SIDE, SIDE])

    def focus(x: str) -> str:
        corners = [op("Slice", x, start, [SIDE, SIDE], [2, 3], [2, 2]) for start in ([0, 0], [1, 0], [0, 1], [1, 1])]
        return net.conv(op("Concat", *corners, axis=1), (32, 8))

    branches: list[Callable[[str], str]] = [
        lambda x: op("Mul", x, op("Sigmoid", x)),
        lambda x: op("Div", op("Mul", x, op("Clip", op("Add", x, 3.0), 0.0, 6.0)), 6.0),
        lambda x: op("Mul", x, op("Tanh", op("Softplus", x))),
        lambda x: op("Mul", op("Mul", x, op("Add", op("Erf", op("Div", x, 2**0.5)), 1.0)), 0.5),
        lambda x: op("Transpose", op("Softmax", op("Transpose", x, perm=[0, 3, 2, 1]), axis=3), perm=[0, 3, 2, 1]),
        lambda x: op("Reciprocal", op("Sqrt", op("Add", op("Mul", x, x), 1.0))),
        lambda x: op("LeakyRelu", x, alpha=0.1),
        lambda x: op("PRelu", x, np.linspace(0.1, 0.4, 8).reshape(8, 1, 1)),
        lambda x: op("Clip", x, 0.0, 6.0),
        lambda x: op("Pad", x, [0, 0, 1, 2, 0, 0, 2, 1], 0.5),
        lambda x: op(
            "Resize", x, np.zeros(0), [1.0, 1, 2, 2], mode="linear", coordinate_transformation_mode="half_pixel"
        ),
        lambda x: op("Resize", x, np.zeros(0), [1.0, 1, 1.5, 1.5], mode="cubic"),
        lambda x: net.conv(op("SpaceToDepth", x, blocksize=2), (32, 8)),
        lambda x: net.conv(op("DepthToSpace", x, blocksize=2, mode="CRD"), (2, 8)),
        lambda x: op("ConvTranspose", x, net.random.normal(size=(8, 4, 2, 2)) / 3, strides=[2, 2], kernel_shape=[2, 2]),
        lambda x: op(
            "ConvTranspose", x, net.random.normal(size=(8, 1, 2, 2)), strides=[2, 2], kernel_shape=[2, 2], group=8
        ),
        layer_norm,
        shuffle,
        focus,
        lambda x: op("Reciprocal", op("Add", op("Sqrt", op("Mul", x, x)), 1.0)),
    ]
    return net.model(
        *(
            net.conv(branch(net.conv("x", (4, 8))), (4 if index == 14 else 8, 2))
            for index, branch in enumerate(branches)
        )
    )


def uneven() -> onnx.ModelProto:
    """Two tensors that int8 hurts. A depthwise Conv with a stride reads the first, and the X5 takes no int16 there."""
    net = Net(x=(1, 4, SIDE, SIDE))
    x = "x"
    for channels, stride, spread in ((4, 2, 1.2), (8, 1, 1.6)):
        x = net.conv(x, (channels, 8), spread=spread)
        x = net.op("Relu", net.conv(net.conv(x, (8, 8), size=3, group=8, stride=stride, spread=-spread), (8, 8)))
    return net.model(net.conv(x, (8, 4), size=3))


def warp() -> onnx.ModelProto:
    """A GridSample as the vendor's exporter for PyTorch writes it, and a model that scales its pixels itself."""
    net = Net(x=(1, 3, SIDE, SIDE))
    x = net.conv(net.op("Div", "x", 255.0), (3, 8), size=3)
    qparams = net.op("Transpose", net.op("Tanh", net.conv(x, (8, 2))), perm=[0, 2, 3, 1])
    x = net.op("GridSample", x, qparams, domain="horizon", mode="bilinear", padding_mode="zeros", align_corners=1)
    model = net.model(net.conv(x, (8, 4)))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, 1, (1, 4, SIDE, SIDE)))
    return model


def caffe_layers() -> list[str]:
    """Like `uneven`, with the Normalize of an SSD. Each layer is in protobuf's text format, with its weights."""
    random, layers = np.random.default_rng(0), list[str]()

    def layer(kind: str, settings: str, *blobs: np.ndarray) -> None:
        name, before = f"layer{len(layers)}", f"layer{len(layers) - 1}" if layers else "x"
        held = (f"blobs {{ shape {{ dim: {list(blob.shape)} }} data: {blob.ravel().tolist()} }}" for blob in blobs)
        layers.append(f'name: "{name}" type: "{kind}" bottom: "{before}" top: "{name}" {settings} {" ".join(held)}')

    def conv(inputs: int, outputs: int, size: int = 1, group: int = 1, spread: float = 0) -> None:
        shape = (outputs, inputs // group, size, size)
        weights = random.normal(size=shape) * np.logspace(0, spread, outputs).reshape(-1, 1, 1, 1)
        settings = f"convolution_param {{ num_output: {outputs} kernel_size: {size} pad: {size // 2} group: {group} }}"
        layer("Convolution", settings, weights / np.sqrt(np.prod(shape[1:])), random.normal(size=outputs) / 10)

    conv(3, 8, spread=1.6)
    conv(8, 8, size=3, group=8, spread=-1.6)
    layer("ReLU", "")
    layer("Normalize", "norm_param { across_spatial: false channel_shared: false }", np.linspace(1, 2, 8))
    conv(8, 4)
    return layers


# For the toolchain's Python, which has Caffe's message types.
WRITE_CAFFE = """
import sys
from google.protobuf import text_format
from hmct.converter.parser.caffe_parser.caffe_parser_impl.horizon_caffe_pb2 import NetParameter
net = text_format.Parse(sys.stdin.read(), NetParameter())
open("tiny.caffemodel", "wb").write(net.SerializeToString())
for layer in net.layer:
    layer.ClearField("blobs")
open("tiny.prototxt", "w").write(str(net))
"""


def vendor_ops() -> onnx.ModelProto:
    """Each float op that no compiled fixture holds, in each of its forms."""
    net = Net(x=(1, 4, 4, 6))
    normal = net.random.normal

    def op(kind: str, *operands: Any, **attributes: Any) -> str:
        return net.op(kind, *operands, domain="horizon", **attributes)

    for mode, padding, corners in (("bilinear", "zeros", 0), ("nearest", "border", 1), ("bicubic", "reflection", 0)):
        op("GridSample", "x", normal(size=(1, 3, 5, 2)), mode=mode, padding_mode=padding, align_corners=corners)
    op("HzGridSample", "x", normal(size=(1, 2 * 7 * 9, 1, 1)), sizes=[7, 9])
    op("HzLayerNorm", "x", normal(size=6), normal(size=6))
    op("HzLayerNorm", "x", normal(size=(4, 6)), normal(size=(4, 6)), axis=2, epsilon=0.5)
    op("HzReluX", "x", clip_value=1)
    for mode in ("nearest", "linear", "cubic"):
        op("HzResize11", "x", np.zeros(0), [1.0, 1, 2, 1.5], mode=mode)
    op("HzResize11", "x", np.zeros(0), np.zeros(0), [1, 4, 3, 11], mode="linear")
    op("HzPad", "x", [0.5], pads=[0, 0, 1, 0, 0, 0, 2, 3])
    op("HzPad", "x", 0.0, pads=[0, 0, 1, 2, 0, 0, 0, 1], mode="edge")
    op("HzSpaceToDepth", "x", block_height=2, block_width=3)
    op("HzAxpy", normal(size=(1, 4, 1, 1)), "x", normal(size=(1, 4, 4, 6)))
    op("HzCRelu", "x", axis=1, bias_term=1, num_axes=1)
    op("HzCrop", "x", np.zeros((1, 4, 2, 3)), axis=2, offsets=[1, 2])
    op("HzCrop", "x", np.zeros((1, 2, 2, 3)), axis=1, offsets=[1, 0, 3])
    op("HzMeanVarianceNormalization", "x", eps=0.5)
    op("HzMeanVarianceNormalization", "x", across_channels=1, normalize_variance=0)
    op("HzNormalize", "x", normal(size=4), across_spatial=0, channel_shared=0, eps=0.5)
    op("HzNormalize", "x", [3.0])
    return net.model(*(node.output[0] for node in net.nodes))


def two_pictures() -> onnx.ModelProto:
    net = Net(camera=(1, 3, SIDE, SIDE), template=(1, SIDE, SIDE, 3))
    template = net.conv(net.op("Transpose", "template", perm=[0, 3, 1, 2]), (3, 8), size=3)
    x = net.conv(net.op("Relu", net.op("Add", net.conv("camera", (3, 8), size=3), template)), (8, 8), spread=1.6)
    return net.model(net.conv(net.conv(x, (8, 8), size=3, group=8, spread=-1.6), (8, 4)))


FEATUREMAP = {
    "input_type_rt": "featuremap",
    "input_layout_rt": "NCHW",
    "input_type_train": "featuremap",
    "input_layout_train": "NCHW",
    "norm_type": "no_preprocess",
}
PICTURES = {
    "input_name": "camera;template",
    "input_shape": f"1x3x{SIDE}x{SIDE};1x{SIDE}x{SIDE}x3",
    "input_type_rt": "nv12;bgr",
    "input_layout_rt": "NHWC;NHWC",
    "input_type_train": "rgb;rgb",
    "input_layout_train": "NCHW;NHWC",
    "norm_type": "data_mean_and_scale;data_mean_and_scale",
    "mean_value": "123.7 116.3 103.5;127.5",
    "scale_value": "0.0171 0.0175 0.0174;0.0078",
}
PIXELS = {"input_type_rt": "nv12", "input_type_train": "bgr", "input_layout_train": "NCHW"}
NORMALISED = PIXELS | {"norm_type": "data_mean_and_scale", "mean_value": "104 117 123", "scale_value": "0.017"}
# name: model, march, input_parameters, more calibration_parameters
BUILDS: dict[str, tuple[Callable[[], onnx.ModelProto | list[str]], str, dict[str, str], dict[str, Any]]] = {
    "every_op": (every_op, "bayes-e", FEATUREMAP, {}),
    "uneven": (uneven, "bayes-e", FEATUREMAP, {}),
    "uneven_all16": (uneven, "bayes-e", FEATUREMAP, {"optimization": "set_all_nodes_int16"}),
    "uneven_per_channel": (uneven, "bayes-e", FEATUREMAP, {"per_channel": True}),
    "uneven_x3": (uneven, "bernoulli2", FEATUREMAP, {}),
    "two_pictures": (two_pictures, "bayes-e", PICTURES, {}),
    "warp": (warp, "bayes-e", PIXELS, {}),
    "caffe": (caffe_layers, "bayes-e", NORMALISED, {}),
}


def save(model: onnx.ModelProto | list[str], folder: Path, toolchain: Toolchain) -> tuple[dict[str, str], Shapes]:
    """Gives the settings that name the model's files, and the shapes of its inputs."""
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "tiny.onnx")
        dims = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
        return {"onnx_model": "tiny.onnx"}, {name: [dim.dim_value for dim in each] for name, each in dims.items()}
    shape = [1, 3, SIDE, SIDE]
    text = f'name: "tiny" input: "x" input_shape {{ dim: {shape} }} ' + " ".join(
        f"layer {{ {each} }}" for each in model
    )
    command = [str(toolchain.program.with_name("python3")), "-c", WRITE_CAFFE]
    subprocess.run(command, cwd=folder, env=toolchain.environment, input=text, text=True, check=True)
    return {"caffe_model": "tiny.caffemodel", "prototxt": "tiny.prototxt"}, {"x": shape}


def record_ops(vendor: VendorProcess) -> None:
    model, place = vendor_ops(), FIXTURES / "vendor_ops"
    sample = {"x": np.random.default_rng(1).normal(size=(1, 4, 4, 6)).astype(np.float32)}
    place.mkdir(exist_ok=True)
    onnx.save(model, place / "ops.onnx")
    np.savez_compressed(place / "vendor.npz", allow_pickle=False, **sample, **VendorSession(vendor, model).run(sample))


def make(name: str, toolchain: Toolchain, vendor: VendorProcess) -> None:
    make_model, march, inputs, calibration = BUILDS[name]
    model, random = make_model(), np.random.default_rng(1)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (files, shapes), pixels = save(model, folder, toolchain), inputs is not FEATUREMAP
        for input_name, shape in shapes.items():
            (folder / f"cal_{input_name}").mkdir()
            for index in range(SAMPLES):
                sample = (
                    random.integers(256, size=shape, dtype=np.uint8)
                    if pixels
                    else random.normal(size=shape).astype(np.float32)
                )
                sample.tofile(folder / f"cal_{input_name}" / f"{index:02d}.bin")
        config = {
            "model_parameters": {
                **files,
                "march": march,
                "output_model_file_prefix": "tiny",
                "debug_mode": "dump_calibration_data",
            },
            "input_parameters": inputs,
            "calibration_parameters": {
                "cal_data_dir": ";".join(f"cal_{input_name}" for input_name in shapes),
                "cal_data_type": ";".join(["uint8" if pixels else "float32"] * len(shapes)),
                "calibration_type": "max",
                **calibration,
            },
            "compiler_parameters": {"optimize_level": "O0"},
        }
        YAML().dump(config, folder / "model.yaml")
        kind = "onnx" if "onnx_model" in files else "caffe"
        command = [str(toolchain.program), "makertbin", "--config", "model.yaml", "--model-type", kind]
        subprocess.run(command, cwd=folder, env=toolchain.environment, check=True, stdout=subprocess.DEVNULL)
        record_vendor(folder, vendor)
        keep(folder, FIXTURES / name)


def record_vendor(folder: Path, vendor: VendorProcess) -> None:
    """One sample as hb_mapper converted it, and each stage's outputs for it."""
    dumps = (folder / "model_output" / "calibration_data").iterdir()
    sample = {dump.name: np.load(dump / "0.npy") for dump in dumps}
    arrays = {f"input {name}": array for name, array in sample.items()}
    for stage in ("optimized_float", "calibrated"):
        outputs = VendorSession(vendor, onnx.load(folder / "model_output" / f"tiny_{stage}_model.onnx")).run(sample)
        arrays |= {f"{stage} {name}": array for name, array in outputs.items()}
    np.savez_compressed(folder / "vendor.npz", allow_pickle=False, **arrays)


def keep(folder: Path, place: Path) -> None:
    """Copy what the tests need, without the paths of the machine that built it."""
    shutil.rmtree(place, ignore_errors=True)
    shutil.copytree(
        folder, place, ignore=shutil.ignore_patterns("calibration_data", "*.html", "tiny.bin", "*quant_info.json", ".*")
    )
    for path in place.glob("model_output/*.onnx"):
        model = onnx.load(path)
        model.ClearField("metadata_props")
        onnx.save(model, path)
    for path in place.glob("model_output/*.json"):
        summary = json.loads(path.read_text())["summary"]
        path.write_text(json.dumps({"summary": {key: summary[key] for key in ("latency (us)", "DDR bytes per frame")}}))
    log = place / "hb_mapper_makertbin.log"
    log.write_text("".join(re.findall(r"^.*(?:Node\(name|node):.*int8.*\n", log.read_text(), re.MULTILINE)))


def main() -> None:
    toolchain = Toolchain(sys.argv[1])
    vendor = VendorProcess(toolchain)
    for name in sys.argv[2:] or (*BUILDS, "vendor_ops"):
        if name == "vendor_ops":
            record_ops(vendor)
        else:
            make(name, toolchain, vendor)
        print("made", name, flush=True)


if __name__ == "__main__":
    main()

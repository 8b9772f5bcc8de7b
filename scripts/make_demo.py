"""Train the demo's detector, export it, quantize it, and print what each model detects.

Needs torch, which qbisect itself does not: pip install -e . torch==2.13.0, then python scripts/make_demo.py.
No fault is planted. As in YOLOv5, pixel boxes and 0..1 scores meet in one tensor, and so share one scale.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when onnxruntime is imported

import io
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

from qbisect.demo import pictures

DEMO = Path(pictures.__file__).parent
STRIDE = 8
TRAINING_SIZE = 64  # the network is all convolutions, so it can learn on small pictures, which is quicker
ANCHOR_PIXELS = 18
FIELDS = 5 + len(pictures.CLASSES)
STEPS = 1500
BATCH = 16


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(OrderedDict(conv=layer, norm=nn.BatchNorm2d(outputs), act=nn.ReLU()))


class Separable(nn.Module):
    """Depthwise, then pointwise, with a skip connection where the shape allows one."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.depthwise = conv(inputs, inputs, stride=stride, groups=inputs)
        self.pointwise = conv(inputs, outputs, kernel=1)
        self.skip = inputs == outputs and stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.pointwise(self.depthwise(x))
        return x + y if self.skip else y


class Decode(nn.Module):
    """YOLOv5's decoding, with one anchor a cell: logits to rows of cx, cy, w, h, objectness and class scores."""

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
        self.origins = (cells[None] - 0.5) * STRIDE

    def forward(self, logits: torch.Tensor) -> torch.Tensor:
        xy, wh, scores = logits.sigmoid().split([2, 2, FIELDS - 4], dim=2)
        return torch.cat([xy * (2 * STRIDE) + self.origins, wh * wh * (4 * ANCHOR_PIXELS), scores], dim=2)


class Detector(nn.Module):
    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.cells = (height // STRIDE) * (width // STRIDE)
        self.stem = conv(3, 12, stride=2)
        self.down1 = conv(12, 24, stride=2)
        self.block1 = Separable(24, 24)
        self.down2 = Separable(24, 48, stride=2)
        self.block2 = Separable(48, 48)
        self.block3 = Separable(48, 48)
        self.neck = conv(48, 32)
        self.head = nn.Conv2d(32, FIELDS, 1)
        self.decode = Decode(height // STRIDE, width // STRIDE)

    def logits(self, images: torch.Tensor) -> torch.Tensor:
        x = self.block1(self.down1(self.stem(images)))
        x = self.neck(self.block3(self.block2(self.down2(x))))
        return self.head(x).reshape(-1, FIELDS, self.cells).transpose(1, 2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.decode(self.logits(images))


def cell_targets(boxes: np.ndarray) -> np.ndarray:
    """The wanted output. As in YOLOv5, a shape belongs to its own cell and to the two nearest neighbours."""
    grid = TRAINING_SIZE // STRIDE
    targets = np.zeros((grid, grid, FIELDS), np.float32)
    for box in boxes:
        x, y = box[:2] / STRIDE
        for column, row in [(x, y), (x - 0.5, y), (x + 0.5, y), (x, y - 0.5), (x, y + 0.5)]:
            targets[int(row), int(column)] = [*box[:4], 1, *np.eye(len(pictures.CLASSES))[int(box[4])]]
    return targets.reshape(-1, FIELDS)


def train() -> Detector:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the order of sums, and so the weights, would vary with the number of threads
    drawn, boxes = pictures.draw_with_boxes(4000, seed=0, height=TRAINING_SIZE, width=TRAINING_SIZE)
    images, targets = torch.from_numpy(drawn), torch.from_numpy(np.stack([cell_targets(each) for each in boxes]))
    model = Detector(TRAINING_SIZE, TRAINING_SIZE).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(images), (BATCH,))
        logits, wanted = model.logits(images[batch]), targets[batch]
        shapes = wanted[..., 4] > 0
        loss = (
            0.3 * functional.smooth_l1_loss(model.decode(logits)[shapes][:, :4], wanted[shapes][:, :4])
            + 4 * functional.binary_cross_entropy_with_logits(logits[..., 4], wanted[..., 4])
            + functional.binary_cross_entropy_with_logits(logits[shapes][:, 5:], wanted[shapes][:, 5:])
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    detector = Detector(pictures.HEIGHT, pictures.WIDTH)
    detector.load_state_dict(model.state_dict())
    return detector.eval()


def export(detector: Detector, path: Path) -> None:
    buffer = io.BytesIO()
    example = (torch.from_numpy(pictures.draw(1, seed=0)),)
    # The TorchScript exporter folds BatchNorm, and names nodes for their modules.
    torch.onnx.export(
        detector, example, buffer, input_names=["images"], output_names=["detections"], opset_version=17, dynamo=False
    )
    model = onnx.load_from_string(buffer.getvalue())
    graph = model.graph
    for node in [node for node in graph.node if node.op_type == "Constant"]:  # the quantizer wants initializers
        graph.initializer.append(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(node.attribute[0].t)))
        graph.initializer[-1].name = node.output[0]
        graph.node.remove(node)
    rename(graph)
    onnx.helper.strip_doc_string(model)
    onnx.save(onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True), path)


def rename(graph: onnx.GraphProto) -> None:
    """/block1/depthwise/conv/Conv becomes block1.depthwise.Conv, and its tensors are named after it."""
    constants = {tensor.name for tensor in graph.initializer}
    names = {}
    for node in graph.node:
        parts = [part for part in node.name.split("/") if part not in ("", "conv", "act")]
        node.name = ".".join(parts if len(parts) > 1 else ["head", *parts])
        for i, name in enumerate(node.output):
            names[name] = f"{node.name}_out{i if len(node.output) > 1 else ''}"
        for i, name in enumerate(node.input):
            if name in constants:
                names[name] = f"{node.name}_{('', 'weight', 'bias')[i] if node.op_type == 'Conv' else 'constant'}"
    del names[graph.output[0].name]
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for tensor in graph.initializer:
        tensor.name = names[tensor.name]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.feeds = ({"images": picture[None]} for picture in pictures.draw(32, seed=1))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantize(source: Path, target: Path, activations: quantization.QuantType) -> None:
    quantization.quantize_static(
        source,
        target,
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        per_channel=True,
        activation_type=activations,
        weight_type=quantization.QuantType.QInt8,
        calibrate_method=quantization.CalibrationMethod.MinMax,
        extra_options={"UseQDQContribOps": activations == quantization.QuantType.QUInt16},
    )
    model = onnx.load(target)
    del model.metadata_props[:]
    onnx.save(model, target)


def overlap(a: np.ndarray, b: np.ndarray) -> float:
    """Intersection over union of two boxes given as cx, cy, w, h."""
    sides = np.minimum(a[:2] + a[2:4] / 2, b[:2] + b[2:4] / 2) - np.maximum(a[:2] - a[2:4] / 2, b[:2] - b[2:4] / 2)
    shared = sides.clip(0).prod()
    return float(shared / (a[2:4].prod() + b[2:4].prod() - shared + 1e-9))


def detect(rows: np.ndarray) -> list[np.ndarray]:
    """YOLOv5's default thresholds: confidence 0.25, and suppression at an overlap of 0.45."""
    confidence = rows[:, 4] * rows[:, 5:].max(axis=1)
    kept: list[np.ndarray] = []
    for i in np.argsort(-confidence, kind="stable"):
        if confidence[i] > 0.25 and all(overlap(rows[i], box) < 0.45 for box in kept):
            kept.append(np.append(rows[i, :4], rows[i, 5:].argmax()))
    return kept


def f1(path: Path, least_overlap: float) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Fused integer kernels differ between processors; the graph as written does not.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    hits = total = 0
    for picture, truth in zip(*pictures.draw_with_boxes(128, seed=2), strict=True):
        found = detect(session.run(None, {"images": picture[None]})[0][0])
        hits += sum(any(box[4] == true[4] and overlap(box, true) >= least_overlap for box in found) for true in truth)
        total += len(found) + len(truth)
    return 2 * hits / total


def main() -> None:
    export(train(), DEMO / "float.onnx")
    quantize(DEMO / "float.onnx", DEMO / "int8.onnx", quantization.QuantType.QUInt8)
    with tempfile.TemporaryDirectory() as scratch:
        wide = Path(scratch) / "int16.onnx"
        quantize(DEMO / "float.onnx", wide, quantization.QuantType.QUInt16)
        for path in (DEMO / "float.onnx", DEMO / "int8.onnx", wide):
            print(f"{path.stem}: F1 {f1(path, 0.5):.3f} at IoU 0.5, {f1(path, 0.75):.3f} at IoU 0.75")


if __name__ == "__main__":
    main()

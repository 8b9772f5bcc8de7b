"""A first int8 model, for a user who has only the float one: ONNX Runtime's quantizer, with sound settings."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization import QuantType

from qbisect.backends.balancing import Balancer, Statistics
from qbisect.backends.placement import needed_nodes, nodes_matching
from qbisect.backends.protocols import Backend
from qbisect.errors import Unreadable
from qbisect.model.graphs import LEARNED_OPS, Topology, drop_unused, opset_of, with_shapes
from qbisect.model.lengths import length_nodes
from qbisect.model.lineage import fingerprint, name_sources
from qbisect.model.mixed import with_zero_points
from qbisect.model.onnx_files import load_model
from qbisect_workers.graph.subgraphs import all_nodes, varying_tensors

CHANNELS_OPSET = 13  # the first with a scale for each channel

# From a float model and some of its tensors, each with the axis of its channels or None.
Survey = Callable[[onnx.ModelProto, Mapping[str, int | None]], Statistics]


def quantize(
    given: onnx.ModelProto, survey: Survey, backend: Backend, keep_float: Sequence[str], prepared: Path, quantized: Path
) -> None:
    """Writes the float model as it was quantized, with constants and BatchNorm folded, and its QDQ model.

    Weights are int8 with a scale for each channel. Activations get min-max ranges, which clip nothing that was seen.
    """
    model = prepare(given, prepared)
    kept = nodes_matching(keep_float, given.graph, model.graph) | {node.name for node in length_nodes(model.graph)}
    settings = dict(backend.first_settings(prepared))
    top = {node.name for node in model.graph.node}
    if settings.get("everywhere") or all(n.name in top for n in all_nodes(model.graph) if n.op_type in LEARNED_OPS):
        model = _static(model, survey, settings, kept, prepared, quantized)
    else:  # layers inside an If or a Loop, where only the dynamic quantizer goes
        with _refusing():
            inside = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
            options = {"per_channel": True, "reduce_range": True, "extra_options": inside}
            quantization.quantize_dynamic(prepared, quantized, nodes_to_exclude=sorted(kept), **options)
        model = onnx.load(quantized)
    name_sources(model, [fingerprint(given), fingerprint(load_model(prepared))])
    onnx.save(with_zero_points(model), quantized)


def prepare(given: onnx.ModelProto, prepared: Path) -> onnx.ModelProto:
    """Writes and returns the float model with its constants and BatchNorm folded."""
    with _refusing():
        old = opset_of(given) < CHANNELS_OPSET
        onnx.save(onnx.version_converter.convert_version(given, CHANNELS_OPSET) if old else given, prepared)
        quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    model = with_shapes(load_model(prepared))
    onnx.save(model, prepared)
    return model


def _static(
    model: onnx.ModelProto, survey: Survey, settings: dict[str, Any], kept: set[str], prepared: Path, quantized: Path
) -> onnx.ModelProto:
    symmetric, everywhere = settings.pop("symmetric", False), settings.pop("everywhere", False)
    options = {"ActivationSymmetric": symmetric} | settings.pop("extra_options", {})
    if everywhere or "nodes_to_quantize" in settings:
        named = settings.get("nodes_to_quantize") or [node.name for node in model.graph.node]
        nodes = [node for node in model.graph.node if node.name in named and node.name not in kept]
        statistics = survey(model, _float_tensors(model, [name for n in nodes for name in (*n.input, *n.output)]))
    else:
        nodes = needed_nodes(model.graph, kept)
        options |= {"OpTypesToExcludeOutputQuantization": [*LEARNED_OPS, "Add"], "QuantizeBias": False}
        balancer = Balancer(model, nodes)
        statistics = survey(model, _float_tensors(model, [name for n in nodes for name in n.input]) | balancer.axes)
        names = [node.name for node in nodes]
        balancer.smooth(statistics)
        onnx.save(model, prepared)
        balancer.correct_biases(statistics)
        nodes = [node for node in model.graph.node if node.name in names]
    if not nodes:
        raise Unreadable("it has no Conv, MatMul or Gemm with weights to quantize. Check --keep-float and the model.")
    settings |= {"nodes_to_quantize": [node.name for node in nodes], "extra_options": options}
    with _refusing():
        kind = QuantType.QInt8 if symmetric else QuantType.QUInt8
        model = _quantized(model, statistics, quantized, {"per_channel": True, "activation_type": kind} | settings)
    if not everywhere:
        _read_floats(model.graph, kept)
    return model


def _float_tensors(model: onnx.ModelProto, names: Sequence[str]) -> dict[str, int | None]:
    values, varying = Topology(model.graph).values, varying_tensors(model.graph)
    floats = {name for name, value in values.items() if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    return {name: None for name in names if name in floats and name in varying}


def _quantized(model: onnx.ModelProto, statistics: Statistics, path: Path, settings: dict[str, Any]) -> onnx.ModelProto:
    """A tensor that was empty in every sample has no range, and gets the quantizer's default."""
    ranges = {name: np.zeros((2, 1), np.float32) for name in _float_tensors(model, [*Topology(model.graph).values])}
    ranges |= {name: np.array([[seen[:, 0].min()], [seen[:, 1].max()]]) for name, seen in statistics.items()}
    table = quantization.TensorsData(quantization.CalibrationMethod.MinMax, {n: (*r,) for n, r in ranges.items()})
    quantization.save_tensors_data(table, cache := path.with_suffix(".json"))
    onnx.save(model, path)
    quantization.quantize_static(path, path, calibration_cache_path=cache, **settings)
    return onnx.load(path)


def _read_floats(graph: onnx.GraphProto, kept: Collection[str]) -> None:
    """The quantizer gives a rounded tensor to all its readers, also to those that are to stay in float."""
    topology = Topology(graph)
    for node in graph.node:
        for index, name in enumerate(node.input if node.name in kept else ()):
            source = topology.origin(name, ("DequantizeLinear", "QuantizeLinear"))
            node.input[index] = name if source in topology.constants else source
    drop_unused(graph)


@contextmanager
def _refusing() -> Iterator[None]:
    """Also quiet: the quantizer gives advice through the root logger, on every call."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with np.errstate(all="ignore"):  # a mask of minus infinity gets a scale that is not finite
            yield
    except OSError:
        raise
    except Exception as error:  # those of onnx and onnxruntime share no base
        raise Unreadable(
            f"ONNX Runtime could not quantize it: {str(error).strip()[:300]}\n"
            "Quantize it yourself, and give both models."
        ) from None
    finally:
        logging.disable(before)

"""A first int8 model, for a user who has only the float one: ONNX Runtime's quantizer, with sound settings."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

from qbisect.backends.protocols import Backend
from qbisect.errors import Unreadable
from qbisect.model.graphs import opset_of

CHANNELS_OPSET = 13  # the first with a scale for each channel

Feed = Mapping[str, np.ndarray]


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterable[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(model: onnx.ModelProto, feeds: Iterable[Feed], backend: Backend, prepared: Path, quantized: Path) -> None:
    """Writes the float model as it was quantized, with constants and BatchNorm folded, and its QDQ model.

    Weights are int8 with a scale for each channel. Activations get min-max ranges, which clip nothing that was seen.
    """
    symmetric = backend.name == "hb_compile"
    settings = {
        "per_channel": True,
        "activation_type": quantization.QuantType.QInt8 if symmetric else quantization.QuantType.QUInt8,
        "weight_type": quantization.QuantType.QInt8,
        "extra_options": {"ActivationSymmetric": symmetric},
    }
    try:
        with _quiet(), np.errstate(all="ignore"):  # a mask of minus infinity gets a scale that is not finite
            if opset_of(model) < CHANNELS_OPSET:
                model = onnx.version_converter.convert_version(model, CHANNELS_OPSET)
            onnx.save(model, prepared)
            quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(
                prepared, quantized, _Feeds(feeds), **settings | backend.first_settings(prepared)
            )
    except OSError:
        raise
    except Exception as error:  # those of onnx and onnxruntime share no base
        raise Unreadable(
            f"ONNX Runtime could not quantize it: {str(error).strip()[:300]}\n"
            "Check the samples' shapes, or quantize it yourself and give both models."
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer gives advice through the root logger, on every call."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)

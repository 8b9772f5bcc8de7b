"""The dialects in which a quantized model can be written. Each is a module that reads its models into a QuantModel."""

from typing import Protocol

import onnx

from qbisect.model.dialects import dynamic, float16, hz_calibration, qdq, qoperator
from qbisect.model.quant_model import QuantModel


class Dialect(Protocol):
    def recognises(self, model: onnx.ModelProto) -> bool: ...

    def read(self, model: onnx.ModelProto, float_model: onnx.ModelProto) -> QuantModel:
        """Raises Unreadable."""


DIALECTS: tuple[Dialect, ...] = (hz_calibration, qoperator, qdq, dynamic, float16)


def dialect_of(model: onnx.ModelProto) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(model)), None)

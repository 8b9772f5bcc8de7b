"""The encodings file of AIMET, which Qualcomm's QAIRT converter takes as --quantization_overrides."""

import json
from typing import Any

from qbisect import schema
from qbisect.backends import ort_file
from qbisect.backends.ort import AnyNpu
from qbisect.errors import InputError
from qbisect.model.recipe import FLOAT
from qbisect.wording import tr

WRITTEN = {*ort_file.EXPRESSED, "float"}


class Aimet(AnyNpu):
    file = "encodings.json"

    def __init__(self, name: str) -> None:
        self.name = name

    def config(self, plan: schema.Prescription) -> str:
        """Every activation and weight tensor keeps its range, so that the plan is what was measured."""
        if not all(layer.scales for layer in plan.layers):
            raise InputError(f"--target {self.name}: the model has no fixed ranges to write. Ship mixed.onnx.")
        changed = {override.tensor: override for override in plan.overrides if ort_file.remedies_of(override) & WRITTEN}
        # To AIMET, a constant that is no weight is an activation.
        given = (layer for layer in plan.layers if layer.tensor in changed or not layer.constant)
        activations = {each.tensor: each for each in (*given, *plan.ranges)}
        weights = {each.tensor: each for each in (*plan.weights, *changed.values()) if each.tensor not in activations}
        encodings = {
            "version": "1.0.0",
            "activation_encodings": [_encoding(changed.get(name, layer)) for name, layer in activations.items()],
            "param_encodings": [_encoding(weight) for weight in weights.values()],
        }
        return json.dumps(encodings, indent=2) + "\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return [
            override
            for override in plan.overrides
            if not ort_file.remedies_of(override) <= {*ort_file.EXPRESSED, "unfuse"}
        ]

    def how_to_apply(self, path: str) -> str:
        if self.name == "qairt":
            return tr(
                "Give {path} to qairt-converter as --quantization_overrides. Then run qairt-quantizer on its result, "
                "with your samples as --input_list: that quantizes the biases, and all that the file does not name.",
                path=path,
            )
        return tr(
            "Load {path} with AIMET's load_encodings_to_sim(strict=False, disable_missing_quantizers=False).", path=path
        )

    def how_to_prove(self) -> str:
        return tr("Measure the model that your tool builds. For Qualcomm's NPU, --target qnn does that.")


def _encoding(quantizer: schema.Tensor) -> dict[str, Any]:
    if quantizer.bits == FLOAT:  # AIMET loads no float32
        return {"name": quantizer.tensor, "dtype": "FLOAT", "bw": 16, "enc_type": "PER_TENSOR"}
    lowest = -(2 ** (quantizer.bits - 1)) if quantizer.signed else 0
    return {
        "name": quantizer.tensor,
        "dtype": "INT",
        "bw": quantizer.bits,
        "is_sym": quantizer.symmetric,
        "enc_type": "PER_TENSOR" if quantizer.axis is None else "PER_CHANNEL",
        "scale": quantizer.scales,
        "offset": [lowest - zero_point for zero_point in quantizer.zero_points],
    }

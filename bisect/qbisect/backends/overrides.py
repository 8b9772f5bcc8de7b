"""A recipe in the user's names: the `overrides` of result.json, from which every target writes its config."""

from typing import Any

import numpy as np

from qbisect import schema
from qbisect.backends.ort_file import scale_source
from qbisect.model.mixed import raised_qparams
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe
from qbisect_workers.graph.edits import QuantParams

LARGEST = float(np.finfo(np.float32).max)  # JSON has no infinity, which a mask can leave in a scale


def describe_overrides(quant: QuantModel, recipe: Recipe) -> list[schema.Override]:
    """All that differs from the user's model, the repairs that led to this quantized model included."""
    overrides, changes = [], Recipe.union([quant.applied, recipe]).asked

    def add(tensor_id: str, node: str, tensor: str, qparams: QuantParams, **rest: Any) -> None:
        remedies, described = changes.remedies(tensor_id), describe_qparams(qparams)
        described["bits"] = changes.bits.get(tensor_id, qparams.bits)
        overrides.append(
            schema.Override(node=node, tensor=tensor, remedy=remedies[0], remedies=remedies, **described, **rest)
        )

    for q in (quantizer for quantizer in quant.quantizers if quantizer.tensor_id in changes.tensor_ids):
        readers = [
            schema.Reader(node=node.name, input=at) for node, at in quant.topology.users(q.tensor_id) if node.name
        ]
        add(
            q.tensor_id,
            q.node,
            q.tensor,
            quant.qparams(q, recipe) or q.qparams,
            readers=readers,
            computed=quant.producer(q) is not None,
            scale_from=scale_source(quant, q),
        )
    for weight in (*quant.weights, *quant.mended):
        if changes.remedies(weight.tensor_id) not in ([], ["cpu"], ["unsigned"]):  # those keep their values
            qparams = raised_qparams(quant, weight) if recipe.bits.get(weight.tensor_id) == WIDE else weight.qparams
            add(weight.tensor_id, weight.node, weight.tensor, qparams, readers=[])
    return overrides


def describe_ranges(quant: QuantModel, recipe: Recipe) -> list[schema.Tensor]:
    qparams_by_id = ((q, quant.qparams(q, recipe)) for q in quant.quantizers if not q.constant)
    return [
        schema.Tensor(node=q.node, tensor=q.tensor, **describe_qparams(qparams))
        for q, qparams in qparams_by_id
        if qparams
    ]


def describe_weights(quant: QuantModel) -> list[schema.Tensor]:
    weights = (weight for weight in quant.weights if weight.qparams.scales and not weight.feeder)
    return [schema.Tensor(node=w.node, tensor=w.tensor, **describe_qparams(w.qparams)) for w in weights]


def describe_qparams(qparams: QuantParams) -> dict[str, Any]:
    return {
        "bits": qparams.bits,
        "signed": qparams.signed,
        "symmetric": qparams.symmetric,
        "axis": qparams.axis if len(qparams.scales) > 1 else None,
        "range": np.nan_to_num(qparams.bounds, posinf=LARGEST, neginf=-LARGEST).tolist(),
        "scales": np.nan_to_num(qparams.scales, posinf=LARGEST).tolist(),
        "zero_points": list(qparams.zero_points),
    }

"""What must hold before quantization can be blamed: fitting samples, and quantized models that agree unquantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from qbisect.diagnose.causes import has_stand_in, is_unset
from qbisect.evaluate.evaluator import Evaluator
from qbisect.metrics.scoring import decibels
from qbisect.model.pair import output_names
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe
from qbisect.samples.split import spaced
from qbisect.wording import tr
from qbisect_workers.graph.edits import Clamp
from qbisect_workers.tasks.surveys import Glimpses

SAMPLES = 4
AGREE_DB = 50.0
NARROW = 1 / 16
MOST_SURVEYED = 256
SAME_RANGE = 1e-3  # of its width: a range that fits the samples so closely was set by them


@dataclass(frozen=True)
class Objection:
    finding: str
    remedy: str


def misfit(evaluator: Evaluator, samples: Sequence[str]) -> Objection | None:
    """Whether the samples are scaled otherwise than the calibration data was.

    One wrong scale at the input looks the same from there, but the next quantizer then gets what it expects.
    """
    quant = evaluator.quant
    if not quant.calibrated:
        return None
    firsts = [
        (value.name, first) for value in quant.graph.graph.input for first in _next_quantizers(quant, value.name)[:1]
    ]
    seconds = {first.tensor_id: _next_quantizers(quant, first.tensor_id, changed=True)[:4] for _, first in firsts}
    tensor_ids = tuple(sorted({*seconds, *(second.tensor_id for group in seconds.values() for second in group)}))
    glimpses = evaluator.executor.perform(
        [Glimpses(evaluator.subject, s, tensor_ids) for s in spaced(samples, SAMPLES)]
    )
    values = {
        tensor_id: np.stack([glimpse[tensor_id] for glimpse in glimpses])
        for tensor_id in tensor_ids
        if all(tensor_id in g for g in glimpses)
    }
    for name, first in firsts:
        after = [
            (second, values[second.tensor_id]) for second in seconds[first.tensor_id] if second.tensor_id in values
        ]
        own = values.get(first.tensor_id, np.zeros((1, 1)))
        too_wide = _outside(first, own) > 0.1 and (not after or any(_outside(*pair) > 0.005 for pair in after))
        starved = all(np.ptp(seen, axis=0).max() < 2 * NARROW * _width(second) for second, seen in after)
        # An input that was zero in calibration. An image calibrated on 0..255 has the same scale, but starves the rest.
        unset = has_stand_in(first.qparams) and is_unset(first.qparams, (own.min(), own.max()))
        if unset and (not starved or all(has_stand_in(second.qparams) for second, _ in after)):
            continue
        too_narrow = 0 < np.ptp(own) < NARROW * _width(first) and starved
        if too_narrow:  # unless one outlier among the samples set the range: that is quantization's own fault
            seen = evaluator.extremes([first.tensor_id], (*evaluator.samples.search, *evaluator.samples.holdout))[
                first.tensor_id
            ]
            too_narrow = np.ptp(seen) < _width(first) / 2
        if too_wide or too_narrow:
            low, high = first.qparams.bounds
            return Objection(
                tr(
                    "The samples do not fit the model: at {tensor} they span {least:.4g} to {most:.4g}, "
                    "and it was calibrated on {low:.4g} to {high:.4g}.",
                    tensor=first.tensor,
                    least=own.min(),
                    most=own.max(),
                    low=low,
                    high=high,
                ),
                tr(
                    "Prepare the input {name} as for calibration. Look for 0..255 in place of 0..1, or a mean and "
                    "scale that are applied twice or not at all. If the samples are right, calibrate again with them.",
                    name=name,
                ),
            )
    return None


def disagreement(
    evaluator: Evaluator, floats: Mapping[str, onnx.ModelProto], is_source: bool
) -> tuple[Objection | None, list[str]]:
    """Whether a float model, by its name, differs from the quantized model without its quantizers; and lesser notes.

    `is_source` if the quantized model is known to come from that float model, with weights that were fitted to it.
    """
    some = spaced(evaluator.samples.search, SAMPLES)
    measured = evaluator.rows([evaluator.whole(model, output_names(model)) for model in floats.values()], some)
    (int8,) = evaluator.rows([evaluator.simulated(Recipe())], some)
    notes: list[str] = []
    for name, rows in zip(floats, measured, strict=True):
        agreement_db = float(decibels(rows.signal.sum(), rows.noise.sum()))
        if min(agreement_db, rows.parts_db.min()) >= AGREE_DB:
            continue
        finding = tr(
            "Even without quantization, the model differs from {name}: they agree to {db:.1f} dB.",
            name=name,
            db=rows.parts_db.min(),
        )
        lacking = evaluator.quant.alignment.weights - evaluator.quant.alignment.weights_found
        # Weights that were not found stay rounded here, and explain some difference, though not a gross one.
        if not is_source and evaluator.metric.loss(rows).sum() > evaluator.metric.loss(int8).sum() * (
            1.0 if lacking else 0.5
        ):
            cause = tr("{count} of its weight tensors are not in the float model. ", count=lacking) if lacking else ""
            remedy = tr("Give the float model that was really quantized: the same checkpoint, after any equalisation.")
            return Objection(finding, cause + remedy), notes
        notes.append(tr("{finding} The search does not see that part of the error.", finding=finding))
    return None, notes


def ranges_without_holdout(evaluator: Evaluator) -> list[Clamp]:
    """Min-max ranges that the held-out samples helped to set, as the other samples alone would have set them.

    Such ranges never clip their own samples, and nearly always clip new ones somewhere. These show what that costs.
    """
    quant, samples = evaluator.quant, evaluator.samples
    quantizers = [q for q in quant.quantizers if not (q.constant or q.qparams.scales[1:])]
    if not (quant.calibrated and quantizers) or samples.stream:
        return []
    held = evaluator.extremes((q.tensor_id for q in quantizers), samples.holdout)
    if any(_outside(q, np.array(held[q.tensor_id])) for q in quantizers):
        return []
    rest, edits = evaluator.extremes(held, spaced(samples.calibration, MOST_SURVEYED)), []
    for q in quantizers:
        own, seen = held[q.tensor_id], rest[q.tensor_id]
        low, high = min(own[0], seen[0], 0), max(own[1], seen[1], 0)
        needed = max(-low, high) / q.qparams.bounds[1] if q.qparams.symmetric else (high - low) / (_width(q) or 1)
        if abs(needed - 1) < SAME_RANGE:
            reach = max(-seen[0], seen[1])
            ends = (-reach, reach) if q.qparams.symmetric else (min(seen[0], 0), max(seen[1], 0))
            edits += [Clamp(q.tensor_id, *ends)] if own[0] < ends[0] or own[1] > ends[1] else []
    return edits


def _width(quantizer: Quantizer) -> float:
    return float(np.ptp(quantizer.qparams.bounds))


def _outside(quantizer: Quantizer, values: np.ndarray) -> float:
    low, high = quantizer.qparams.bounds
    return float(np.mean((values < low - quantizer.qparams.step) | (values > high + quantizer.qparams.step)))


def _next_quantizers(quant: QuantModel, tensor: str, changed: bool = False) -> list[Quantizer]:
    """The nearest quantizers downstream. With `changed`, only those behind a node with weights."""
    found, pending = [], [(tensor, not changed)]
    for name, counts in pending:
        for node in quant.topology.readers[name]:
            for output in node.output if node.op_type not in ("Shape", "Gather", "Cast") else ():
                if output in quant.by_id and counts:
                    found.append(quant.by_id[output])
                elif (step := (output, counts or node.op_type in ("Conv", "Gemm", "MatMul"))) not in pending:
                    pending.append(step)
    return found

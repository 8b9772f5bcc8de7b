"""A Conv, Gemm or MatMul as a matrix product, and its fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Literal

import numpy as np

from qbisect_workers.fitting.rows import Window as Window
from qbisect_workers.fitting.solve import Errors, gptq, refit
from qbisect_workers.fitting.sums import Sums
from qbisect_workers.graph.edits import QuantParams

Step = Literal["bias", "rounding", "refit"]
MOST_INPUTS = 4608  # for each output; beyond that the Gram matrix takes too long to factor


@dataclass(frozen=True)
class Layer:
    tensor_id: str  # of the weights
    input: str
    output: str
    weights: str  # this and `bias` are initializers that no other node reads
    bias: str | None
    qparams: QuantParams  # of the weights: one scale, or one for each output
    limits: tuple[int, int]  # the lowest and the highest code that they may use
    window: Window | None  # None for a product over the last axis
    outputs_first: bool  # in the weights
    useful: tuple[float, float]
    may_rescale: bool


@dataclass(frozen=True)
class Fitted:
    weights: np.ndarray  # on the grid
    qparams: QuantParams
    bias: np.ndarray | None

    def constants(self, layer: Layer) -> dict[str, np.ndarray]:
        return {layer.weights: self.weights} | ({layer.bias: self.bias} if layer.bias and self.bias is not None else {})


def as_matrix(layer: Layer, weights: np.ndarray) -> np.ndarray:
    """(groups, outputs, inputs)."""
    stored, groups = weights if layer.outputs_first else weights.T, layer.window.groups if layer.window else 1
    return stored.reshape(groups, len(stored) // groups, -1)


def error_sums(layer: Layer, weights: np.ndarray, bias: np.ndarray | None, x: np.ndarray, y: np.ndarray) -> Sums:
    """From the quantized input and the float output, each as (columns, rows)."""
    matrix = as_matrix(layer, weights)
    x, y = (each.reshape(len(matrix), -1, each.shape[1]) for each in (x, y))
    inputs, outputs = x.shape[1] if x.shape[1] <= MOST_INPUTS else 0, y.shape[1]
    rows = np.empty((len(x), inputs + 2 * outputs, x.shape[2]), np.float32)
    rows[:, :inputs], errors, active = x[:, :inputs], rows[:, inputs:-outputs], rows[:, -outputs:]
    given = matrix @ x
    given += 0 if bias is None else bias.reshape(len(matrix), -1, 1)
    useful, wanted = given.clip(*layer.useful), y.clip(*layer.useful)
    np.subtract(wanted, useful, out=errors)
    active[:] = (useful == given) | (wanted == y)
    return Sums.of(rows, inputs)


def fit_layer(
    layer: Layer, steps: Sequence[Step], weights: np.ndarray, bias: np.ndarray | None, parts: Sequence[Sums]
) -> Fitted:
    """`parts` are the `error_sums` of some samples each. A refit is checked on the last."""
    stored, given = weights if layer.outputs_first else weights.T, as_matrix(layer, weights).astype(float)
    sums = reduce(add, parts) if parts else None
    if not (sums and np.isfinite(sums.means).all() and np.isfinite(sums.values).all()):
        return Fitted(layer.qparams.decode(layer.qparams.encode(weights)), layer.qparams, bias)
    # A bias that may move takes care of the means, so the weights need not.
    moves_bias = bias is not None and "bias" in steps
    centre = sums.mean[:, : sums.inputs] if moves_bias else np.zeros((len(given), sums.inputs))
    errors, matrix = Errors.of(sums, centre), given
    if sums.inputs and "refit" in steps and len(parts) > 1:
        shift = errors.shift() if moves_bias else np.zeros(given.shape[:2])
        matrix = given + refit(errors, Errors.of(parts[-1], centre), shift)
    qparams = rescaled_qparams(layer, stored, matrix) if layer.may_rescale else layer.qparams
    scales, zeros = (np.broadcast_to(each, len(stored)).reshape(len(given), -1, 1) for each in qparams.parameters())
    low, high = (np.broadcast_to(limit - zeros.astype(int), matrix.shape).astype(float) for limit in layer.limits)
    exact = matrix / np.where(scales > 0, scales, np.inf)
    codes = np.clip(np.round(exact), low, high)
    if sums.inputs and "rounding" in steps:
        # A quantizer finds the scale from each output's extreme weights, so those keep their nearest codes.
        extremes = (exact, -exact) if _spans_each_output(qparams) else (np.abs(exact),)
        kept = np.any([np.arange(exact.shape[2]) == each.argmax(axis=2, keepdims=True) for each in extremes], axis=0)
        codes = gptq(exact, errors.gram, sums.count, np.where(kept, codes, low), np.where(kept, codes, high))
    matrix = codes * scales
    if bias is not None and moves_bias:
        change = (matrix - given)[:, :, : sums.inputs]
        shift = errors.shift(change) - (change * centre[:, None]).sum(axis=2)
        bias = (bias + shift.reshape(bias.shape)).astype(np.float32)
    fitted = matrix.reshape(stored.shape).astype(np.float32)
    return Fitted(fitted if layer.outputs_first else fitted.T, qparams, bias)


def rescaled_qparams(layer: Layer, before: np.ndarray, after: np.ndarray) -> QuantParams:
    """The grid that new weights fill as far as the old ones filled theirs. Both have their outputs first."""
    qparams = layer.qparams
    if _spans_each_output(qparams):
        rows, (first, last) = after.reshape(len(qparams.scales), -1).astype(float), qparams.codes
        low, high = rows.min(axis=1, initial=0), rows.max(axis=1, initial=0)
        scales = np.where(high > low, (high - low) / (last - first), qparams.scales).astype(np.float32)
        zero_points = (first + np.round(-low / scales)).astype(int)
        return replace(qparams, scales=tuple(scales.tolist()), zero_points=tuple(zero_points.tolist()))
    low, high = (np.maximum(np.abs(limit - np.array(qparams.zero_points)), 1) for limit in layer.limits)

    def reach(weights: np.ndarray) -> np.ndarray:
        rows = weights.reshape(len(qparams.scales), -1).astype(float)
        return np.maximum(rows.max(axis=1) / high, -rows.min(axis=1) / low)

    old, new = reach(before), reach(after)
    scales = np.where(old > 0, qparams.scales * new / np.where(old > 0, old, 1), np.maximum(qparams.scales, new))
    return replace(qparams, scales=tuple(np.where(new > 0, scales, qparams.scales).astype(np.float32).tolist()))


def _spans_each_output(qparams: QuantParams) -> bool:
    """An asymmetric grid, from each output's lowest weight to its highest."""
    return len(qparams.scales) > 1 and qparams.signed and any(qparams.zero_points)

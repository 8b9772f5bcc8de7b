"""A Conv, Gemm or MatMul as a matrix product, and its fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from qbisect_workers.fitting.solve import Rows, corrected, gram, refitted, spread_rounding
from qbisect_workers.graph.edits import QuantParams

Step = Literal["bias", "rounding", "refit"]
MOST_ROWS, MOST_VALUES = 2**14, 2**23  # of a layer's input, over all samples
MOST_INPUTS = 4608  # for each output; beyond that the Gram matrix takes too long to invert


@dataclass(frozen=True)
class Window:
    """Which inputs each output of a Conv sees. There is one entry for each axis after the channels."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # before the first value
    groups: int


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


def fit_layer(
    layer: Layer,
    steps: Sequence[Step],
    weights: np.ndarray,
    bias: np.ndarray | None,
    pairs: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Fitted:
    """`pairs` has the quantized input and the float output of each sample."""
    stored = weights if layer.outputs_first else weights.T
    groups = layer.window.groups if layer.window else 1
    matrix = stored.reshape(groups, len(stored) // groups, -1).astype(float)
    rows = _rows(layer, stored.shape, pairs)
    if not (rows.x.size and np.isfinite(rows.x).all() and np.isfinite(rows.y).all()):
        return Fitted(layer.qparams.decode(layer.qparams.encode(weights)), layer.qparams, bias)
    level = np.zeros(matrix.shape[:2]) if bias is None else bias.reshape(matrix.shape[:2]).astype(float)
    # A bias that may move takes care of the means, so the weights need not.
    moves_bias = bias is not None and "bias" in steps
    means = rows.x.mean(axis=1, keepdims=True) * moves_bias
    rows, level = replace(rows, x=rows.x - means), level + (matrix * means).sum(axis=2)
    products = gram(rows.x) if matrix.shape[2] <= MOST_INPUTS and {*steps} - {"bias"} else None
    if products is not None and "refit" in steps:
        matrix = refitted(rows, matrix, corrected(rows, matrix, level) if moves_bias else level, products)
    qparams = rescaled_qparams(layer, stored, matrix) if layer.may_rescale else layer.qparams
    scales, zeros = (np.broadcast_to(each, len(stored)).reshape(groups, -1, 1) for each in qparams.parameters())
    low, high = (np.broadcast_to(limit - zeros.astype(int), matrix.shape).astype(float) for limit in layer.limits)
    exact = matrix / np.where(scales > 0, scales, np.inf)
    codes = np.clip(np.round(exact), low, high)
    if products is not None and "rounding" in steps:
        # A quantizer finds the scale from each output's largest weight, so that one keeps its nearest code.
        kept = np.arange(matrix.shape[2]) == np.abs(exact).argmax(axis=2, keepdims=True)
        codes = spread_rounding(
            exact, products, rows.x.shape[1], np.where(kept, codes, low), np.where(kept, codes, high)
        )
    matrix = codes * scales
    if bias is not None and moves_bias:
        bias = (corrected(rows, matrix, level) - (matrix * means).sum(axis=2)).reshape(bias.shape).astype(np.float32)
    fitted = matrix.reshape(stored.shape).astype(np.float32)
    return Fitted(fitted if layer.outputs_first else fitted.T, qparams, bias)


def rescaled_qparams(layer: Layer, before: np.ndarray, after: np.ndarray) -> QuantParams:
    """The grid that new weights fill as far as the old ones filled theirs. Both have their outputs first."""
    qparams = layer.qparams
    low, high = (np.maximum(np.abs(limit - np.array(qparams.zero_points)), 1) for limit in layer.limits)

    def reach(weights: np.ndarray) -> np.ndarray:
        rows = weights.reshape(len(qparams.scales), -1).astype(float)
        return np.maximum(rows.max(axis=1) / high, -rows.min(axis=1) / low)

    old, new = reach(before), reach(after)
    scales = np.where(old > 0, qparams.scales * new / np.where(old > 0, old, 1), np.maximum(qparams.scales, new))
    return replace(qparams, scales=tuple(np.where(new > 0, scales, qparams.scales).astype(np.float32).tolist()))


def _rows(layer: Layer, shape: Sequence[int], pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> Rows:
    """Some places of each sample, with the samples in order."""
    window, random, xs, ys = layer.window, np.random.default_rng(0), [], []
    groups = window.groups if window else 1
    most = max(min(MOST_ROWS, MOST_VALUES // (groups * int(np.prod(shape[1:])))) // len(pairs), 1)
    for x, y in pairs:
        count = y.size // shape[0]
        places = np.sort(random.choice(count, most, replace=False)) if count > most else np.arange(count)
        if window:
            batch, *at = np.unravel_index(places, (len(y), *y.shape[2:]))
            xs.append(_patches(x, window, shape[2:], batch, at))
            ys.append(np.moveaxis(y, 1, -1)[(batch, *at)])
        else:
            xs.append(x.reshape(count, shape[1])[places])
            ys.append(y.reshape(count, shape[0])[places])
    x, y = (np.concatenate(each) for each in (xs, ys))
    x, y = (np.ascontiguousarray(each.reshape(len(each), groups, -1).swapaxes(0, 1)) for each in (x, y))
    return Rows(x, y, layer.useful)


def _patches(
    x: np.ndarray, window: Window, kernel: Sequence[int], batch: np.ndarray, at: Sequence[np.ndarray]
) -> np.ndarray:
    """(places, channels, taps), with zeros for the padding."""
    taps = np.indices(kernel).reshape(len(kernel), 1, -1)
    geometry = zip(at, taps, window.strides, window.dilations, window.pads, strict=True)
    sources = [place[:, None] * stride + tap * dilation - pad for place, tap, stride, dilation, pad in geometry]
    nearest = [np.clip(source, 0, size - 1) for source, size in zip(sources, x.shape[2:], strict=True)]
    inside = np.all(np.equal(sources, nearest), axis=0)
    channels_last = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    return (channels_last[(batch[:, None], *nearest)] * inside[:, :, None]).swapaxes(1, 2)

"""Some places of a sample, and what a layer reads and writes there."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Window:
    """Which inputs each output of a Conv sees. There is one entry for each axis after the channels."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # before the first value
    groups: int


@lru_cache(16)  # the layers of one size follow each other
def places(count: int, most: int, seed: int) -> np.ndarray:
    """One at random from each of `most` equal stretches."""
    if count <= most:
        return np.arange(count)
    return (np.arange(most) * count + np.random.default_rng(seed).integers(count, size=most)) // most


def by_channel(values: np.ndarray, axis: int) -> np.ndarray:
    """(channels, places). The axis is 1 or -1."""
    return values.swapaxes(0, 1).reshape(values.shape[1], -1) if axis == 1 else values.reshape(-1, values.shape[-1]).T


def patches(
    x: np.ndarray, window: Window, kernel: Sequence[int], output_shape: Sequence[int], at: np.ndarray
) -> np.ndarray:
    """(channels * taps, places), with zeros for the padding. `output_shape` is without the channels."""
    sources, inside = _sources((len(x), *x.shape[2:]), window, tuple(kernel), tuple(output_shape))
    taken = by_channel(x, 1).take(sources.take(at, axis=1), axis=1)
    if inside is not None:
        taken *= inside.take(at, axis=1)
    return taken.reshape(-1, len(at))


@lru_cache(2)
def _sources(
    sizes: tuple[int, ...], window: Window, kernel: tuple[int, ...], output_shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray | None]:
    """For each tap and each place of the output: the place of the input, and whether that is no padding."""
    batch, *at = np.indices(output_shape, np.int32, sparse=True)
    taps = np.indices(kernel, np.int32).reshape(len(kernel), -1, *[1] * len(output_shape))
    sources, inside = batch, np.ones_like(batch, bool)
    geometry = zip(at, taps, sizes[1:], window.strides, window.dilations, window.pads, strict=True)
    for place, tap, size, stride, dilation, pad in geometry:
        source = place * stride + tap * dilation - pad
        sources, inside = sources * size + source.clip(0, size - 1), inside & (source >= 0) & (source < size)
    inside = np.broadcast_to(inside, sources.shape).reshape(len(sources), -1)
    return sources.reshape(len(sources), -1), None if inside.all() else inside

"""The positions of a sequence that only fill it up to a length. Nobody reads the outputs there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Padding:
    mask: str | None = None  # an input of [batch, length] that is 0 at the padding
    axes: tuple[tuple[int, ...], ...] = ()  # for each output, those that run along the sequence
    zeroed: bool = False  # a batch keeps its shape, with zeros for the padding

    def removed(self, outputs: Sequence[np.ndarray], feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        return [self.cut(index, output, feed) for index, output in enumerate(outputs)]

    def cut(self, index: int, output: np.ndarray, feed: Mapping[str, np.ndarray]) -> np.ndarray:
        """An output without its padding. The sequences of a batch are joined into one, unless it is `zeroed`."""
        if self.mask is None or not self.axes[index]:
            return output
        real, axes = feed[self.mask] != 0, self.axes[index]
        # NaN in the padding spreads to whatever pools by the mask, so it must stay in sight.
        if any(output.shape[axis : axis + 1] != real.shape[1:] for axis in axes) or not np.isfinite(output).all():
            return output
        if len(real) > 1:
            paired = np.moveaxis(output, axes[0], 1)
            if paired.shape[:2] != real.shape:
                return output
            return np.moveaxis((paired.T * real.T).T if self.zeroed else paired[real][None], 1, axes[0])
        for axis in axes:
            output = output.compress(real[0], axis)
        return output

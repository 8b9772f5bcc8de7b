"""How a rounding error combines with the residue: the error that stays when every activation has 16 bits.

Rounding a flat region, or a shift between two grids, moves the outputs the same way on every sample, as int8 weights
do. Two such errors do not simply add up: a group may make the residue worse, or offset it and be best left in 8 bits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

CHANCE_MARGIN = 2.0  # cosines count only as far as their power is beyond this many times that of chance
LEAST_HARM = 0.02  # of an error, so that the groups which offset the residue keep an order


@dataclass(frozen=True)
class Rounding:
    mean: float  # its error alone, as a share of the quantized model's. Culprits are ranked by this,
    typical: float  # and a plan's moves by this.
    cosines: np.ndarray  # with the residue, for each sample
    scatter: float = 1.0  # the factor by which its share differs between samples

    @cached_property
    def cosine(self) -> float:
        return float(self.cosines.mean())

    @cached_property
    def spread(self) -> float:
        return float(self.cosines.var(ddof=1))


class Overlap:
    """Where a few outputs hold all the error, cosines are large by chance. So all probes decide how far one counts."""

    def __init__(self, probed: Sequence[Rounding], residue: float) -> None:
        probed = [rounding for rounding in probed if len(rounding.cosines) > 1]
        self._residue, self._within, self._between = residue, 1.0, 0.0
        if probed:
            self._within = float(np.mean([each.spread for each in probed])) + 1e-9
            beyond = [each.cosine**2 - CHANCE_MARGIN * self._within / len(each.cosines) for each in probed]
            self._between = max(float(np.mean(beyond)), 0.0)

    def harm(self, rounding: Rounding) -> float:
        """What the error adds to a plan's. Its cross term counts half: many groups offset the same residue."""
        trust = self._between / (self._between + self._within / len(rounding.cosines))
        cross = trust * rounding.cosine * math.sqrt(rounding.typical * self._residue)
        return max(rounding.typical + cross, LEAST_HARM * rounding.typical)

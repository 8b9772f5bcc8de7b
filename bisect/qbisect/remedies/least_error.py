"""For each activation, the range with the least error: rounding and clipping together, where the values matter."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from qbisect.measure.meter import Meter
from qbisect.remedies.refitting import Equalise, LeastError
from qbisect.twin.layers import find_layers, may_rescale
from qbisect.twin.recipe import WIDE, Span
from qbisect.twin.revision import noting, revised
from qbisect.twin.twin import Quantizer, Site, Twin
from qbisect.twin.useful import ALL, possible_range, useful_ranges
from qbisect_workers.graph.edits import Grid
from qbisect_workers.tasks.fits import Histograms

SAMPLES_IN_A_TASK = 8
# Ends are powers of this, so that two tensors with the same large values, as around a HardSwish, round them alike.
LADDER, RUNGS = 2**0.125, 48
HEADROOM = 2.5  # for values that the samples did not show, where there are steps to spare or such values are likely
SAME_RANGE = 1.5  # sites that moving ops join get one range if theirs are this close: it saves a rounding


@dataclass(frozen=True, eq=False)
class Ranges:
    meter: Meter
    fixed: Collection[str]  # the slots whose range the target sets itself

    def twin(self, caution: float) -> Twin:
        """Clipping counts `caution` times: large values often matter more than their share of the power."""
        twin, spans = self.meter.twin, {}
        for quantizer in self._quantizers:
            values, counts = self._histograms[quantizer.slot]
            roomy = quantizer.grid.bits >= WIDE or self._is_barely_seen(quantizer)
            spans[quantizer.slot] = (
                self.wide[quantizer.slot] if roomy else _best(quantizer.grid, values, counts, caution)
            )
        grids: dict[str, Grid] = {}
        for site in twin.sites:
            if all(quantizer.slot in spans for quantizer in site.quantizers):
                new = _in_step(site, spans)
                grids |= new if all(self._stays_within(q, new[q.slot]) for q in site.quantizers) else {}
        for family in twin.families:
            grids |= self._shared([q for q in family if q.slot in grids and q.grid.bits < WIDE], grids)
        return noting(revised(twin, {}, grids), LeastError.name, grids)

    @cached_property
    def wide(self) -> dict[str, Span]:
        """The range in 16 bits of each activation, and of each layer's output that is not quantized."""
        spans = {}
        for name, (values, _) in self._histograms.items():
            if values.any():
                (low, high), seen = self._bounds(name), (min(values.min(), 0), max(values.max(), 0))
                spans[name] = float(max(seen[0] * HEADROOM, low)), float(min(seen[1] * HEADROOM, high))
        return spans

    @cached_property
    def _quantizers(self) -> list[Quantizer]:
        return [q for q in self._candidates if self._histograms[q.slot][0].any()]

    @cached_property
    def _candidates(self) -> list[Quantizer]:
        """The grid of a model's input is often that of its sensor, and stays. So does one that a repair chose."""
        twin, moving = self.meter.twin, ("Identity", "Transpose")
        kept = {*self.fixed, *twin.applied.spans}
        free = (q for q in twin.quantizers if not (q.constant or q.frozen or q.slot in kept or q.grid.scales[1:]))
        return [q for q in free if twin.topology.origin(q.slot, moving) in twin.topology.producers] * may_rescale(twin)

    @cached_property
    def _unquantized(self) -> list[str]:
        twin = self.meter.twin
        outputs = (layer.output for layer in find_layers(twin))
        readers = {name: twin.topology.users(name, ("Relu", "Clip")) for name in outputs}
        return [name for name, users in readers.items() if not any(n.output[0] in twin.by_slot for n, _ in users)]

    @cached_property
    def _useful(self) -> dict[str, Span]:
        return useful_ranges(self.meter.twin.graph.graph)

    def _is_barely_seen(self, quantizer: Quantizer) -> bool:
        """Behind a global pool, a sample shows one value of each channel. Once equalised, any new one may clip."""
        twin = self.meter.twin
        pooled = set((twin.topology.shape(quantizer.slot) or ())[2:]) == {1}
        return pooled and Equalise.name in twin.applied.remedies(quantizer.slot)

    def _shared(self, family: Sequence[Quantizer], grids: Mapping[str, Grid]) -> dict[str, Grid]:
        """One grid for as many as are near the widest, then for those near the widest of the rest."""
        shared: dict[str, Grid] = {}
        while rest := [quantizer for quantizer in family if quantizer.slot not in shared]:
            first = max(rest, key=lambda quantizer: grids[quantizer.slot].step)
            widest = shared[first.slot] = grids[first.slot]
            for quantizer in rest:
                own = grids[quantizer.slot]
                room = (SAME_RANGE - 1) * np.ptp(own.bounds)
                near = own.dtype == widest.dtype and np.abs(np.subtract(own.bounds, widest.bounds)).sum() <= room
                covered = own.bounds[0] >= widest.bounds[0] - own.step and own.bounds[1] <= widest.bounds[1] + own.step
                if near and covered and self._stays_within(quantizer, widest):
                    shared[quantizer.slot] = widest
        return shared

    def _stays_within(self, quantizer: Quantizer, grid: Grid) -> bool:
        """Whether a grid reaches no further past the Relu or Clip before it than the old one did."""
        floor, ceiling = possible_range(self.meter.twin.topology, quantizer.slot)
        (low, high), (old_low, old_high) = grid.bounds, quantizer.grid.bounds
        return high <= max(ceiling, old_high) + grid.step / 2 and (old_low < floor or low >= floor - grid.step / 2)

    def _bounds(self, name: str) -> Span:
        """A range may stand for the Relu or Clip before it, so it never grows past that."""
        (low, high), (floor, ceiling) = self._useful.get(name, ALL), possible_range(self.meter.twin.topology, name)
        return (max(low, floor), min(high, ceiling)) if max(low, floor) < min(high, ceiling) else (floor, ceiling)

    @cached_property
    def _histograms(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Values beyond the useful range are moved to its ends."""
        meter, samples = self.meter, self.meter.samples.search
        slots = (*(quantizer.slot for quantizer in self._candidates), *self._unquantized)
        shares = (samples[first : first + SAMPLES_IN_A_TASK] for first in range(0, len(samples), SAMPLES_IN_A_TASK))
        found = meter.gate.perform([Histograms(meter.subject, some, slots) for some in shares], SAMPLES_IN_A_TASK)
        histograms = {}
        for name in slots:
            values, counts = np.concatenate([each[name] for each in found], axis=1)
            values, places = np.unique(np.clip(values, *self._bounds(name)), return_inverse=True)
            histograms[name] = values, np.bincount(places, counts)
        return histograms


def _best(grid: Grid, values: np.ndarray, counts: np.ndarray, caution: float) -> Span:
    def side(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the range may end, and the error of clipping there."""
        if (top := values.max()) <= 0:
            return np.zeros(1), np.zeros(1)
        ends = np.minimum(LADDER ** (np.ceil(np.log(top) / np.log(LADDER)) - np.arange(RUNGS)), top)
        return ends, caution * np.square(np.maximum(values - ends[:, None], 0)) @ counts

    rounded = counts[values != 0].sum() / 12 / (2**grid.bits - 1) ** 2
    if grid.symmetric:
        ends, clipped = side(np.abs(values))
        end = ends[np.argmin(clipped + rounded * (2 * ends) ** 2)]
        return -end, end
    (lows, below), (highs, above) = side(-values), side(values)
    errors = below[:, None] + above + rounded * (lows[:, None] + highs) ** 2
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -lows[low], highs[high]


def _in_step(site: Site, spans: Mapping[str, Span]) -> dict[str, Grid]:
    """Quantizers that had one grid keep one, and all of a site's steps change by one factor."""
    alike = defaultdict(list)
    for quantizer in site.quantizers:
        alike[quantizer.grid].append(spans[quantizer.slot])
    needed = {
        grid: grid.holding(min(low for low, _ in own), max(high for _, high in own)) for grid, own in alike.items()
    }
    if not all(0 < grid.step < np.inf for grid in alike):
        return {quantizer.slot: needed[quantizer.grid] for quantizer in site.quantizers}
    factor = max(new.step / old.step for old, new in needed.items())
    return {q.slot: replace(needed[q.grid], scales=(float(np.float32(q.grid.step * factor)),)) for q in site.quantizers}

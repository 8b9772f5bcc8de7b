"""The three sources of a twin's error, each bisected in a float context."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qbisect.diagnose.bisection import Bisection, Window
from qbisect.diagnose.overlap import Overlap, Rounding
from qbisect.measure.meter import EFFORTS, Meter
from qbisect.measure.shares import typical_share
from qbisect.twin.recipe import Recipe
from qbisect.twin.twin import Quantizer
from qbisect_workers.graph.edits import Edit, Quantize
from qbisect_workers.tasks.probes import Simulated


def bisect_edits(meter: Meter, items: Sequence[Sequence[Edit]]) -> Bisection:
    """Bisect the error that each of some items adds to the float model."""

    def probe(windows: Sequence[range], effort: int) -> list[float]:
        return meter.errors([Simulated(tuple(e for at in window for e in items[at])) for window in windows], effort)

    return Bisection(len(items), probe)


def bisect_floors(meter: Meter) -> Bisection:
    """Over the twin's sites: what 16 bits would leave, which is mostly clipping."""
    twin = meter.twin
    return bisect_edits(meter, [[Quantize(q.slot, twin.promoted[q.slot]) for q in s.quantizers] for s in twin.sites])


def bisect_weights(meter: Meter) -> Bisection:
    return bisect_edits(meter, [weight.edits() for weight in meter.twin.weights])


class RoundingErrors:
    """What 16 bits would remove at each site. It learns more as it is asked; measurements are never repeated."""

    def __init__(self, meter: Meter, residue: Recipe, shifts: bool = True) -> None:
        """`residue` is the recipe whose error the search must live with. Without `shifts`, those do not count."""
        self._meter, self._shifts, twin = meter, shifts, meter.twin
        self.sites = tuple(site for site in twin.sites if site.raisable)
        # Its 16-bit quantizers would add much time, and next to no error.
        edits = (edit for edit in twin.edits(residue) if not (isinstance(edit, Quantize) and edit.grid.bits == 16))
        self._residue = Simulated(tuple(edits))
        (self._residue_share,) = meter.errors([self._residue])
        self._windows: dict[range, Rounding] = {}
        self._unshifted: dict[int, Rounding] = {}  # what stays when a site's shift is ended, as a share of its error
        self.bisection = Bisection(len(self.sites), self._probe_windows)

    def resolve(self, quiet_share: float) -> None:
        self.bisection.resolve(quiet_share, self._typical)

    def expose(self, least: float) -> None:
        """Split each window of rounding that could hide a site with this much error."""
        self.bisection.expose(least, len(self.sites), self._typical)

    def probe_shifts(self, least: float) -> None:
        """For each site that does at least this harm, find how much of it is a shift, which is cheaper to end."""
        if not self._shifts:
            return
        overlap, leaves = self._overlap(), self.bisection.leaves
        loud = [leaf for leaf in leaves if len(leaf.items) == 1 and overlap.harm(self._windows[leaf.items]) > least]
        for effort in range(len(EFFORTS)):
            leaves = [leaf for leaf in loud if leaf.effort == effort and self.sites[leaf.items[0]].shifted]
            probed = self._probe([self.sites[leaf.items[0]].unshifted for leaf in leaves], effort)
            for leaf, rounding in zip(leaves, probed, strict=True):
                self._unshifted[leaf.items[0]] = replace(rounding, typical=rounding.typical / self._typical(leaf))

    def gains(self) -> dict[str, float]:
        """The error that raising each quantizer removes, by slot, if its site's shifted ones are raised first."""
        gains, overlap = dict[str, float](), self._overlap()
        for leaf in self.bisection.leaves:
            harm = overlap.harm(self._windows[leaf.items]) / len(leaf.items)
            for index in leaf.items:
                site = self.sites[index]
                stays = harm * len(site.unshifted) / len(site.quantizers)
                if unshifted := self._unshifted.get(index):
                    stays = min(
                        overlap.harm(replace(unshifted, typical=unshifted.typical * self._typical(leaf))), stays
                    )
                for part, gain in ((site.shifted, harm - stays), (site.unshifted, stays)):
                    gains |= {quantizer.slot: gain / len(part) for quantizer in part}
        return gains

    def _typical(self, window: Window) -> float:
        return self._windows[window.items].typical

    def _overlap(self) -> Overlap:
        return Overlap([*self._windows.values(), *self._unshifted.values()], self._residue_share)

    def _probe_windows(self, windows: Sequence[range], effort: int) -> list[float]:
        counted = [site.quantizers if self._shifts else site.unshifted for site in self.sites]
        probed = self._probe([[q for at in window for q in counted[at]] for window in windows], effort)
        self._windows.update(zip(windows, probed, strict=True))
        return [rounding.mean for rounding in probed]

    def _probe(self, groups: Sequence[Iterable[Quantizer]], effort: int) -> list[Rounding]:
        if not groups:
            return []
        meter, samples = self._meter, self._meter.few(effort)
        (residue,) = meter.rows([self._residue], samples)
        weigh, found = partial(meter.metric.weigh, typical=residue.typical), []
        for rows in meter.rows([Simulated(_rounding_alone(group)) for group in groups], samples, beside=self._residue):
            norms = np.sqrt(weigh(rows.noise) * weigh(residue.noise))
            cosines = np.divide(weigh(rows.overlap), norms, out=np.zeros(len(rows)), where=norms > 0)
            found.append(Rounding(meter.estimate(rows), meter.estimate(rows, typical_share), cosines))
        return found


def _rounding_alone(quantizers: Iterable[Quantizer]) -> tuple[Edit, ...]:
    """The difference between 8 and 16 bits in one run: the 8-bit step, without the range that both share."""
    return tuple(edit for quantizer in quantizers for edit in quantizer.edits(quantizer.grid.unclipped()))

"""The three sources of a twin's error, each bisected in a float context."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qbisect.bisection import Bisection, Window
from qbisect.overlap import Overlap, Rounding
from qbisect.shares import typical_share
from qbisect.study import EFFORTS, Study
from qbisect.twin import Plan, Quantizer
from qbisect_workers.edits import Edit, Quantize
from qbisect_workers.probes import Simulated


class Sources:
    def __init__(self, study: Study, residue: Plan) -> None:
        """`residue` is the plan whose error the search must live with."""
        self._study, twin = study, study.twin
        self.raisable = tuple(site for site in twin.sites if site.raisable)
        # Its 16-bit quantizers would add much time, and next to no error.
        edits = (edit for edit in twin.edits(residue) if not (isinstance(edit, Quantize) and edit.grid.bits == 16))
        self._residue = Simulated(tuple(edits))
        (self._residue_share,) = study.errors([self._residue])
        self._windows: dict[range, Rounding] = {}
        self._unshifted: dict[int, Rounding] = {}  # what stays when a site's shift is ended, as a share of its error
        # What 16 bits would remove; what they would leave, which is mostly clipping; and the weights.
        self.rounding = Bisection(len(self.raisable), self._probe_windows)
        in_16_bits = [[Quantize(q.slot, twin.promoted[q.slot]) for q in site.quantizers] for site in twin.sites]
        self.clipping = study.bisect(len(twin.sites), in_16_bits.__getitem__)
        self.weights = study.bisect(len(twin.weights), lambda at: twin.weights[at].edits())

    def resolve(self, quiet_share: float) -> None:
        self.rounding.resolve(quiet_share, self._typical)

    def expose(self, least: float) -> None:
        """Split each window of rounding that could hide a site with this much error."""
        self.rounding.expose(least, len(self.raisable), self._typical)

    def probe_shifts(self, least: float) -> None:
        """For each site that does at least this harm, find how much of it is a shift, which is cheaper to end."""
        overlap, leaves = self._overlap(), self.rounding.leaves
        loud = [leaf for leaf in leaves if len(leaf.items) == 1 and overlap.harm(self._windows[leaf.items]) > least]
        for effort in range(len(EFFORTS)):
            leaves = [leaf for leaf in loud if leaf.effort == effort and self.raisable[leaf.items[0]].shifted]
            probed = self._probe([self.raisable[leaf.items[0]].unshifted for leaf in leaves], effort)
            for leaf, rounding in zip(leaves, probed, strict=True):
                self._unshifted[leaf.items[0]] = replace(rounding, typical=rounding.typical / self._typical(leaf))

    def gains(self) -> dict[str, float]:
        """The error that raising each quantizer removes, by slot, if its site's shifted ones are raised first."""
        gains, overlap = dict[str, float](), self._overlap()
        for leaf in self.rounding.leaves:
            harm = overlap.harm(self._windows[leaf.items]) / len(leaf.items)
            for index in leaf.items:
                site = self.raisable[index]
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
        probed = self._probe([[q for at in window for q in self.raisable[at].quantizers] for window in windows], effort)
        self._windows.update(zip(windows, probed, strict=True))
        return [rounding.mean for rounding in probed]

    def _probe(self, groups: Sequence[Iterable[Quantizer]], effort: int) -> list[Rounding]:
        if not groups:
            return []
        study, samples = self._study, self._study.few(effort)
        (residue,) = study.rows([self._residue], samples)
        weigh, found = partial(study.metric.weigh, typical=residue.typical), []
        for rows in study.rows([Simulated(_rounding_alone(group)) for group in groups], samples, beside=self._residue):
            norms = np.sqrt(weigh(rows.noise) * weigh(residue.noise))
            cosines = np.divide(weigh(rows.overlap), norms, out=np.zeros(len(rows)), where=norms > 0)
            found.append(Rounding(study.estimate(rows), study.estimate(rows, typical_share), cosines))
        return found


def _rounding_alone(quantizers: Iterable[Quantizer]) -> tuple[Edit, ...]:
    """The difference between 8 and 16 bits in one run: the 8-bit step, without the range that both share."""
    return tuple(edit for quantizer in quantizers for edit in quantizer.edits(quantizer.grid.unclipped()))

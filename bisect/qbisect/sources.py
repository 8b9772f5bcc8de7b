"""The three sources of a twin's error, each bisected in a float context."""

from collections.abc import Iterable

from qbisect.study import EFFORTS, Study
from qbisect.twin import Quantizer
from qbisect_workers.edits import Edit, Quantize
from qbisect_workers.probes import Simulated


class Sources:
    def __init__(self, study: Study) -> None:
        self._study, twin = study, study.twin
        self.raisable = tuple(site for site in twin.sites if site.raisable)
        # What 16 bits would remove; what they would leave, which is mostly clipping; and the weights.
        self.rounding = study.bisect(len(self.raisable), lambda at: _rounding_alone(self.raisable[at].quantizers))
        in_16_bits = [[Quantize(q.slot, twin.promoted[q.slot]) for q in site.quantizers] for site in twin.sites]
        self.floor = study.bisect(len(twin.sites), in_16_bits.__getitem__)
        self.weights = study.bisect(len(twin.weights), lambda at: twin.weights[at].edits())
        self._unshifted: dict[int, float] = {}  # the share of a site's error that stays when its shift is ended

    def probe_shifts(self, least: float) -> None:
        """For each site with at least this error, find how much of it is a shift, which is cheaper to end."""
        loud = [leaf for leaf in self.rounding.leaves if len(leaf.items) == 1 and leaf.error > least]
        for effort in range(len(EFFORTS)):
            leaves = [leaf for leaf in loud if leaf.effort == effort and self.raisable[leaf.items[0]].shifted]
            probes = [Simulated(_rounding_alone(self.raisable[leaf.items[0]].unshifted)) for leaf in leaves]
            for leaf, error in zip(leaves, self._study.errors(probes, effort), strict=True):
                self._unshifted[leaf.items[0]] = error / leaf.error

    def gains(self) -> dict[str, float]:
        """The error that raising each quantizer removes, by slot, if its site's shifted ones are raised first."""
        gains: dict[str, float] = {}
        for index, (site, error) in enumerate(zip(self.raisable, self.rounding.estimates, strict=True)):
            evenly = len(site.unshifted) / len(site.quantizers)
            stays = min(self._unshifted.get(index, evenly), evenly)
            for part, share in ((site.shifted, 1 - stays), (site.unshifted, stays)):
                gains |= {quantizer.slot: error * share / len(part) for quantizer in part}
        return gains


def _rounding_alone(quantizers: Iterable[Quantizer]) -> tuple[Edit, ...]:
    """The difference between 8 and 16 bits in one run: the 8-bit step, without the range that both share."""
    return tuple(edit for quantizer in quantizers for edit in quantizer.edits(quantizer.grid.unclipped()))

"""The three sources of a quantized model's error, each bisected in a float context."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from qbisect.diagnose.bisection import Bisection, Window
from qbisect.diagnose.overlap import Overlap, Rounding
from qbisect.evaluate.evaluator import EFFORTS, GLANCE, Evaluator
from qbisect.evaluate.shares import scatter, typical_share
from qbisect.metrics.scoring import Rows
from qbisect.model.graphs import MOVING_OPS
from qbisect.model.pair import output_names
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe
from qbisect_workers.graph.edits import Edit, Quantize
from qbisect_workers.tasks.probes import Simulated

STEADY = 2.0  # a probe's share differs by less than this factor between samples, so that a few of them will do
QUIET = 0.04  # of the error
MANY_GROUPS = 100  # with fewer, the probes take little time, and each group weighs more in a plan


def bisect_edits(evaluator: Evaluator, items: Sequence[Sequence[Edit]]) -> Bisection:
    """Bisect the error that each of some items adds to the float model."""

    def probe(windows: Sequence[range], effort: int) -> list[float]:
        return evaluator.errors([Simulated(tuple(e for at in window for e in items[at])) for window in windows], effort)

    return Bisection(len(items), probe)


def bisect_floors(evaluator: Evaluator) -> Bisection:
    """Over the quantized model's groups: what 16 bits would leave, which is mostly clipping."""
    quant = evaluator.quant
    return bisect_edits(
        evaluator, [[Quantize(q.tensor_id, quant.promoted[q.tensor_id]) for q in s.quantizers] for s in quant.groups]
    )


def bisect_weights(evaluator: Evaluator) -> Bisection:
    return bisect_edits(evaluator, [weight.edits() for weight in evaluator.quant.weights])


class RoundingErrors:
    """What 16 bits would remove at each group. It learns more as it is asked; measurements are never repeated."""

    def __init__(self, evaluator: Evaluator, residue: Recipe, shifts: bool = True, glances: bool = False) -> None:
        """`residue` is the recipe whose error the search must live with. Without `shifts`, those do not count.

        With `glances`, each probe has the fewest samples.
        """
        self._evaluator, self._shifts, self._glances, quant = evaluator, shifts, glances, evaluator.quant
        self.groups = tuple(group for group in quant.groups if group.raisable)
        # Its 16-bit quantizers would add much time, and next to no error.
        edits = (edit for edit in quant.edits(residue) if not (isinstance(edit, Quantize) and edit.qparams.bits == 16))
        self._residue = Simulated(tuple(edits))
        (self._residue_rows,) = self._rows([self._residue], 0)
        self._unrounded, self._wholes = _with_exact_outputs(quant), dict[int, Rows]()
        self._windows: dict[range, Rounding] = {}
        self._efforts: dict[range, int] = {}
        self._unshifted: dict[int, Rounding] = {}  # what stays when a group's shift is ended, as a share of its error
        self.bisection = Bisection(len(self.groups), self._probe_windows)

    @property
    def are_steady(self) -> bool:
        return median([each.scatter for each in self._well_probed.values()] or [1]) < STEADY

    def floor(self, ceiling: Rows) -> float:
        """The share of the error that all moves leave, as gains count it."""
        by_logits = self._by_logits(self._residue_rows, 0)
        return by_logits[0] if by_logits else self._evaluator.share(ceiling)

    def resolve(self, quiet_share: float) -> None:
        self.bisection.resolve(quiet_share, self._typical)

    def expose(self, least: float) -> None:
        """Split each window of rounding that could hide a group with this much error."""
        self.bisection.expose(least, len(self.groups), self._typical)

    def probe_shifts(self, least: float) -> None:
        """For each group that does at least this harm, find how much of it is a shift, which is cheaper to end."""
        if not self._shifts:
            return
        overlap, leaves = self._overlap(), self.bisection.leaves
        loud = [leaf for leaf in leaves if len(leaf.items) == 1 and overlap.harm(self._windows[leaf.items]) > least]
        loud = [leaf for leaf in loud if self.groups[leaf.items[0]].shifted]
        for effort in EFFORTS:
            leaves = [leaf for leaf in loud if self._efforts[leaf.items] == effort]
            probed = self._probe([self.groups[leaf.items[0]].unshifted for leaf in leaves], effort)
            for leaf, rounding in zip(leaves, probed, strict=True):
                self._unshifted[leaf.items[0]] = replace(rounding, typical=rounding.typical / self._typical(leaf))

    def gains(self) -> dict[str, float]:
        """The error that raising each quantizer removes, by tensor id, if its group's shifted ones are raised first."""
        gains, overlap = dict[str, float](), self._overlap()
        for leaf in self.bisection.leaves:
            harm = overlap.harm(self._windows[leaf.items]) / len(leaf.items)
            for index in leaf.items:
                group = self.groups[index]
                stays = harm * len(group.unshifted) / len(group.quantizers)
                if unshifted := self._unshifted.get(index):
                    stays = min(
                        overlap.harm(replace(unshifted, typical=unshifted.typical * self._typical(leaf))), stays
                    )
                for part, gain in ((group.shifted, harm - stays), (group.unshifted, stays)):
                    gains |= {quantizer.tensor_id: gain / len(part) for quantizer in part}
        return gains

    def _typical(self, window: Window) -> float:
        return self._windows[window.items].typical

    def _overlap(self) -> Overlap:
        return Overlap(
            [*self._windows.values(), *self._unshifted.values()], self._evaluator.estimate(self._residue_rows)
        )

    def _probe_windows(self, windows: Sequence[range], effort: int) -> list[float]:
        counted = [group.quantizers if self._shifts else group.unshifted for group in self.groups]
        self._efforts |= {window: effort or self._first_effort(window) for window in windows}
        for each in EFFORTS:
            some = [window for window in windows if self._efforts[window] == each]
            probed = self._probe([[q for at in window for q in counted[at]] for window in some], each)
            self._windows.update(zip(some, probed, strict=True))
        return [self._windows[window].mean for window in windows]

    def _first_effort(self, window: range) -> int:
        """A window that is quiet on all its samples hides no fault, so fewer of them will do inside it."""
        if self._glances or len(self.groups) < MANY_GROUPS:
            return GLANCE if self._glances else 0
        around = (each for other, each in self._well_probed.items() if window.start in other)
        return GLANCE if any(each.mean < QUIET and each.scatter < STEADY for each in around) else 0

    @property
    def _well_probed(self) -> dict[range, Rounding]:
        return {window: each for window, each in self._windows.items() if self._efforts[window] != GLANCE}

    def _probe(self, groups: Sequence[Iterable[Quantizer]], effort: int) -> list[Rounding]:
        if not groups:
            return []
        evaluator, (residue,) = self._evaluator, self._rows([self._residue], effort)
        weigh, found = partial(evaluator.metric.weigh, typical=residue.typical), []
        for rows in self._rows([Simulated(_rounding_alone(group)) for group in groups], effort):
            norms = np.sqrt(weigh(rows.noise) * weigh(residue.noise))
            cosines = np.divide(weigh(rows.overlap), norms, out=np.zeros(len(rows)), where=norms > 0)
            typical, scattered = self._by_logits(rows, effort) or self._by_loss(rows)
            found.append(Rounding(evaluator.estimate(rows), typical, cosines, scattered))
        return found

    def _by_loss(self, rows: Rows) -> tuple[float, float]:
        """A probe's typical share, and its scatter."""
        return self._evaluator.estimate(rows, typical_share), self._evaluator.estimate(rows, scatter)

    def _by_logits(self, rows: Rows, effort: int) -> tuple[float, float] | None:
        """The same before a final Softmax, if the model has one and the probe leaves its output unrounded."""
        if not np.isfinite(rows.logits).all():
            return None
        whole = self._wholes[effort] = self._wholes.get(effort) or self._rows([self._unrounded], effort)[0]
        if not np.isfinite(whole.logits).all():
            return None
        losses = (rows.logits, whole.logits, whole.logits.mean())
        return typical_share(*losses) * self._evaluator.estimate(whole), scatter(*losses)

    def _rows(self, probes: Sequence[Simulated], effort: int) -> list[Rows]:
        return self._evaluator.probed(probes, effort, self._residue)


def _with_exact_outputs(quant: QuantModel) -> Simulated:
    """The quantized model, but for the quantizers of its outputs."""
    origin = partial(quant.topology.origin, through=MOVING_OPS)
    last = set(map(origin, output_names(quant.graph)))
    return Simulated(tuple(edit for edit in quant.edits() if origin(edit.tensor) not in last))


def _rounding_alone(quantizers: Iterable[Quantizer]) -> tuple[Edit, ...]:
    """The difference between 8 and 16 bits in one run: the 8-bit step, without the range that both share."""
    return tuple(edit for quantizer in quantizers for edit in quantizer.edits(quantizer.qparams.unclipped()))

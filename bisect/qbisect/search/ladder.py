"""One order over all priced moves, for plans that change weights. Each prefix of it is a rung: a model and its moves.

    split gates -> equalise -> ranges -> int16 -> fit

The fit comes last, as it makes up for the error that the rest leaves.
"""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import median

from qbisect.backends.simulation import as_simulated
from qbisect.diagnose.findings import Findings
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.intervals import resampled
from qbisect.inputs import Inputs
from qbisect.metrics.scoring import Metric, Rows
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Format, Recipe
from qbisect.model.revision import noting
from qbisect.remedies.fitting import STEPS, fitted
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.remedies.refitting import BiasCorrection, Equalise, Gates, Refit
from qbisect.search.choose import Planner
from qbisect.search.preparing import Prepared, prepare
from qbisect_workers.graph.edits import Quantize
from qbisect_workers.tasks.probes import Simulated

UNSEEN_EVERY = 4  # of the search's samples, these are kept from the fit
WORTHWHILE = 0.99  # of the gain: the order stops here, as the rest buys latency and little else
RESOLVED = 0.7  # of the way to the ceiling: the order is made exact that far, or as far as a goal needs

Moves = tuple[Move, ...]


@dataclass(frozen=True, eq=False)
class Rung:
    """Simulated on the search's samples, most of which the fit saw."""

    asked: Moves  # of the order
    moves: Moves  # the same, with the ranges of this quantized model
    quant: QuantModel
    rows: Rows
    unseen_loss: float
    flattery: float  # how much higher it clearly scores for that, in dB


class Ladder:
    def __init__(self, inputs: Inputs, findings: Findings, evaluator: Evaluator) -> None:
        """`findings` are on the repaired quantized model, and `evaluator` on the user's."""
        self._inputs, self._findings, self._evaluator, self._backend = inputs, findings, evaluator, inputs.backend
        self._names = {remedy.name for remedy in inputs.remedies}
        self._quant = inputs.backend.opened(findings.evaluator.quant, inputs.pair)
        self._prepared: dict[frozenset[str], Prepared] = {}
        self._gate_of: dict[Move, str] = {}
        self.rungs: dict[Moves, Rung] = {}
        self.gains: dict[Move, float] = {}  # in order
        self.banned: list[Move] = []
        self._way: dict[bool, tuple[str, ...]] = {}
        samples = evaluator.samples.search
        self.unseen = samples[UNSEEN_EVERY - 1 :: UNSEEN_EVERY] or samples[-1:]
        self._seen = [sample for sample in samples if sample not in self.unseen] or samples
        steps = tuple(name for name in STEPS if name in self._names)
        self._ways = list(dict.fromkeys([steps, tuple(name for name in steps if name != Refit.name), ()]))

    @property
    def order(self) -> Moves:
        return tuple(move for move in self.gains if move not in self.banned)

    @property
    def free(self) -> Rung:
        return self.rung(())

    def rung(self, moves: Moves) -> Rung:
        """The first one decides which steps of the fit help this model, and so does the first with split gates."""
        if moves not in self.rungs:
            split = not self._gate_of.keys().isdisjoint(moves)
            ways = [self._way[split]] if split in self._way else self._ways
            tried = dict(zip(ways, self._fit(moves, ways), strict=True))
            self._way[split] = min(reversed(tried), key=lambda way: tried[way].unseen_loss)
            self.rungs[moves] = tried[self._way[split]]
        return self.rungs[moves]

    def unfitted(self, moves: Moves) -> tuple[QuantModel, Moves]:
        """It runs as fast as the fitted one."""
        prepared = self._prepare(moves)
        return prepared.evaluator.quant, prepared.resolved(moves)

    def rank(self, goal: float | None) -> None:
        """Make the order."""
        splits = self._backend.gates(self._quant) if {Gates.name, Equalise.name} <= self._names else {}
        gates = [
            Move(Recipe.of(Format(tensor_id, Gates.name) for tensor_id in g.tensor_ids), g.cost)
            for g in splits.values()
        ]
        self._gate_of = dict(zip(gates, splits, strict=True))
        split = self._prepare(gates)
        findings = replace(self._findings, evaluator=split.steering)
        moves = [move for remedy in self._inputs.remedies for move in remedy.propose(findings, self._backend)]
        gained = sorted(zip(gates, self._gate_gains(gates), strict=True), key=_worth)
        priced = self._priced(split, moves, None if gates else goal) if moves else []
        gate_at = {tensor_id: (gate, max(gain, 0)) for gate, gain in gained for tensor_id in gate.recipe.tensor_ids}
        for move, gain in heapq.merge(gained, priced, key=_worth):
            if gain > 0:
                # int16 was ranked with all gates split. Around a whole one, it needs a slow and coarse lookup table.
                self.gains |= dict(
                    gate_at[tensor_id] for tensor_id in sorted(move.recipe.tensor_ids) if tensor_id in gate_at
                )
                self.gains[move] = gain

    def narrow(self, moves: Moves) -> Moves:
        """Those that leave all tensors in int8."""
        return tuple(move for move in moves if move in self._gate_of)

    def _priced(self, split: Prepared, moves: Sequence[Move], goal: float | None) -> list[tuple[Move, float]]:
        proposed = dict(zip(split.resolved(moves), moves, strict=True))
        shifts = BiasCorrection.name not in self._names  # which ends them for free
        planner = Planner(split.steering, list(proposed), self._backend.most_groups, shifts)
        low, high = planner.int8.score, planner.ceiling.score
        aim = low + RESOLVED * (high - low)
        if goal is not None:
            aim = max(aim, goal - (self._evaluator.metric.score(self.free.rows) - low))
        if low < high:
            planner.resolve(min(aim, high))
        # What is left of the weights' error is only a guess, so wider weights are the last resort.
        tensor_ids = split.evaluator.quant.by_id.keys()
        ranked = sorted(planner.ranked(), key=lambda pair: tensor_ids.isdisjoint(pair[0].recipe.tensor_ids))
        had = [0.0, *accumulate(max(gain, 0) for _, gain in ranked)]
        count = sum(before < WORTHWHILE * had[-1] for before in had)
        return [(proposed[move], gain * split.loss) for move, gain in ranked[:count]]

    def ban(self, moves: Moves, quant: QuantModel, nodes: Collection[str], tensors: Collection[str] = ()) -> bool:
        """Leave out the moves around these nodes, and those for these tensors. Returns whether there were any."""
        count = len(self.banned)
        for move in moves:
            quantizers = [quant.by_id[tensor_id] for tensor_id in move.recipe.tensor_ids if tensor_id in quant.by_id]
            near = {
                n for q in quantizers for n in (q.node, *(node.name for node, _ in quant.topology.users(q.tensor_id)))
            }
            if not near.isdisjoint(nodes) or (quantizers and all(q.tensor in tensors for q in quantizers)):
                self.banned.append(move)
        return len(self.banned) > count

    def _prepare(self, moves: Sequence[Move]) -> Prepared:
        names = frozenset(self._gate_of[move] for move in moves if move in self._gate_of)
        if names not in self._prepared:
            quant = self._backend.with_gates_apart(self._quant, self._inputs.pair, names) if names else self._quant
            quant = noting(quant, Gates.name, recipe_of(m for m in moves if m in self._gate_of).tensor_ids)
            self._prepared[names] = prepare(replace(self._evaluator, quant=quant), self._backend, self._names)
        return self._prepared[names]

    def _gate_gains(self, gates: Sequence[Move]) -> list[float]:
        """The error of the quantizers around each, less that of those around it when it is split.

        Much of either is a shift that the fit removes, so a low gain may be luck. None counts less than the median.
        """
        if not gates:
            return []
        errors = []
        for prepared in (self._prepare(()), self._prepare(gates)):
            quant, probes = prepared.steering.quant, []
            for move in gates:
                around = (
                    quant.by_id[tensor_id] for tensor_id in sorted(move.recipe.tensor_ids) if tensor_id in quant.by_id
                )
                probes.append(Simulated(tuple(Quantize(q.tensor_id, q.qparams) for q in around)))
            errors.append([error * prepared.loss for error in prepared.steering.errors(probes)])
        gains = [before - after for before, after in zip(*errors, strict=True)]
        return [max(gain, median(gains)) for gain in gains]

    def _fit(self, asked: Moves, ways: Sequence[Sequence[str]]) -> list[Rung]:
        evaluator, metric = self._evaluator, self._evaluator.metric
        prepared = self._prepare(asked)
        moves = prepared.resolved(asked)
        recipe, rungs = recipe_of(moves), []
        stand_in = prepared.steering.simulated(recipe)
        for quant in fitted(prepared.evaluator, recipe, ways, self._seen):
            probe = as_simulated(evaluator, quant, recipe)
            (rows,), (unseen,) = evaluator.rows([probe]), evaluator.rows([probe], self.unseen)
            (before,), (unseen_before,) = (prepared.steering.rows([stand_in], some) for some in (None, self.unseen))
            is_fitted = metric.unit == "dB" and quant is not prepared.evaluator.quant
            flattery = clear_flattery(metric, (before, rows), (unseen_before, unseen)) if is_fitted else 0
            rungs.append(Rung(asked, moves, quant, rows, float(metric.loss(unseen).sum()), flattery))
        return rungs


def clear_flattery(metric: Metric, searched: Sequence[Rows], unseen: Sequence[Rows]) -> float:
    """How much less a fit gains on the samples that it did not see. Each pair is from before it, and after.

    Those are few, so one standard error is taken for chance. The held-out check catches a plan that is too short.
    """
    gain, unseen_gain = (metric.score(after) - metric.score(before) for before, after in (searched, unseen))
    before, after = resampled(metric, unseen)
    return gain - unseen_gain - float((after - before).std())


def _worth(pair: tuple[Move, float]) -> float:
    return -pair[1] / pair[0].cost

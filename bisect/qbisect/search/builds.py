"""The builds of one job's plans, and what they show of the toolchain: its faults, and the moves that it spoils."""

from collections.abc import Sequence
from dataclasses import replace

from qbisect.backends.protocols import Backend, Toolchain
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.search.trials import EXCESS, Moves, Trial, is_clearly_worse, measure_trials

GUARDED_BUILDS = 2  # of one plan: guards can bring out further faults


class Builds:
    def __init__(
        self, evaluator: Evaluator, toolchain: Toolchain, backend: Backend, given: Trial, moves: Sequence[Move]
    ) -> None:
        """`moves` are all that a plan may have."""
        self._evaluator, self.toolchain, self.backend, self._longest = evaluator, toolchain, backend, tuple(moves)
        self._guards = given.faults.guards  # against all faults of the toolchain that were met so far
        self.given = given
        self.trials: list[Trial] = []
        self.banned: list[Move] = []

    @property
    def given_is_bare(self) -> bool:
        """Whether a plan with no moves is the user's own model."""
        return not (self._evaluator.quant.applied or self._guards)

    def of(self, moves: Moves) -> Trial | None:
        return next((trial for trial in self.trials if _same(trial.moves, moves)), None)

    def has_banned(self, trial: Trial) -> bool:
        return any(move in self.banned for move in trial.moves or ())

    def new(self, plans: Sequence[Moves]) -> list[Moves]:
        """Those that were not built yet, as far as the budget goes."""
        new: list[Moves] = []
        for moves in plans:
            known = moves == () and self.given_is_bare and not self.toolchain.repeats_given
            if not known and not self.of(moves) and not any(_same(moves, other) for other in new):
                new.append(moves)
        return new[: self.toolchain.budget - len(self.trials)]

    def add(self, plans: Sequence[Moves]) -> None:
        for trial in self._build(plans):
            if trial.moves == () and trial.rows and self.given_is_bare:
                timed = replace(self.given.artefact, speed=trial.artefact.speed, price=trial.artefact.price)
                self.given = replace(self.given, artefact=timed)
            elif trial.rows and (trial.moves is not None or self.toolchain.faithful) and not self._is_in_line(trial):
                trial = self._examined(trial)
            self.trials.append(trial)

    def _is_in_line(self, trial: Trial) -> bool:
        """Whether it betters all shorter plans, after the longest has shown what a faithful toolchain can spoil."""
        shorter = [other.score for other in self.trials if other.moves and len(other.moves) < len(trial.moves or ())]
        seen = self.toolchain.faithful and self.of(self._longest)
        return bool(seen and shorter) and trial.score > max(shorter)

    def _build(self, plans: Sequence[Moves]) -> list[Trial]:
        quant, guards = self._evaluator.quant, self._guards
        recipes = [
            None if moves is None and not guards else Recipe.union([self._recipe(moves), guards]) for moves in plans
        ]
        built = zip(plans, self.toolchain.build(quant, recipes), strict=True)
        return [replace(trial, guards=guards) for trial in measure_trials(self._evaluator, self.toolchain, list(built))]

    def _recipe(self, moves: Moves) -> Recipe:
        return self.backend.all_int16(self._evaluator.quant) if moves is None else recipe_of(moves)

    def _examined(self, trial: Trial) -> Trial:
        """See what the toolchain made of a plan. Guard against its faults, or ban what it refused or spoiled."""
        quant, moves = self._evaluator.quant, trial.moves or ()
        if not self.has_banned(trial):  # else its fault is known already
            trial = self._guarded(trial)
        spoiled = {c.node for c in trial.faults.culprits} - {c.node for c in self.given.faults.culprits}
        for move in moves:
            quantizers = [quant.by_id[tensor_id] for tensor_id in move.recipe.tensor_ids if tensor_id in quant.by_id]
            touched = {
                name
                for q in quantizers
                for name in (q.node, *(node.name for node, _ in quant.topology.users(q.tensor_id)))
            }
            if touched & spoiled or (quantizers and all(q.tensor in trial.artefact.refused for q in quantizers)):
                self.banned.append(move)
        return trial

    def _guarded(self, first: Trial) -> Trial:
        """Guards make a model slower, so they stay only if it gains by them."""
        trial, known = first, self._guards
        (simulated,) = self._evaluator.rows([self._evaluator.simulated(self._recipe(trial.moves))])
        for _ in range(GUARDED_BUILDS):
            if not trial.rows or not is_clearly_worse(self._evaluator.metric, trial.rows, simulated):
                break
            faults = self.toolchain.faults(trial.artefact)
            if faults.guards.formats <= trial.guards.formats:
                trial = replace(trial, faults=faults)
                break
            self._guards = Recipe.union([self._guards, faults.guards])
            (trial,) = self._build([trial.moves])
        if trial.guards == first.guards or trial.share * EXCESS < first.share:
            return trial
        self._guards = known
        return replace(first, faults=trial.faults)


def _same(moves: Moves, others: Moves) -> bool:
    return moves is others if moves is None or others is None else set(moves) == set(others)

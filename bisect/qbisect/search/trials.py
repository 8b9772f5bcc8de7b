"""Recipes, evaluated: estimated, simulated, timed or built. All is cached, and only builds use the budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from qbisect.backends.protocols import Artefact, Faults, Toolchain
from qbisect.backends.simulation import as_simulated
from qbisect.evaluate.intervals import draws
from qbisect.job.progress import BUILDING, FIT_PASSES
from qbisect.metrics.scoring import Metric, Rows
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.model.revision import noting
from qbisect.remedies.protocol import Move, Stage, recipe_of, unseen_samples
from qbisect.search.drafts import Drafts
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.probes import Probe

GROSS = 2.0  # times the simulated loss: such a build is faulty even if few samples show it
CONFIDENCE = 0.95
QUICK_FIT = 1 / 4  # of a build's work
GUARDED_BUILDS = 2  # of one plan: guards can bring out further faults

Moves = tuple[Move, ...]


@dataclass(frozen=True, eq=False)
class Trial:
    quant: QuantModel  # with the steps of its recipe
    artefact: Artefact
    base: Recipe = field(default_factory=Recipe)  # what it has for free
    moves: Moves = ()
    formats: Recipe = field(default_factory=Recipe)  # that the toolchain set on that model, guards too
    rows: Rows | None = None  # on the search's samples. None if the build failed, or was only timed.
    faults: Faults = field(default_factory=Faults)

    @property
    def recipe(self) -> Recipe:
        return Recipe.union([self.base, recipe_of(self.moves)])

    @property
    def changes(self) -> Recipe:
        """All that differs from the user's model."""
        return Recipe.union([self.quant.applied, self.formats])


class Trials:
    def __init__(self, drafts: Drafts, given: Trial) -> None:
        self.drafts, self.evaluator, self.toolchain = drafts, drafts.given.evaluator, drafts.given.toolchain
        self.made: list[Trial] = []  # every build, in order
        self.all_int16: Trial | None = None  # as the toolchain's users would ask for it
        self.given = given
        self._guards = given.faults.guards  # against all faults of the toolchain that were met so far

    def estimated(self, recipes: Sequence[Recipe], samples: Sequence[str] | None = None) -> list[Rows]:
        """With a preview in place of the fit."""

        def rows(recipe: Recipe) -> Rows:
            draft, formats = self.drafts.of(recipe, preview=True)
            if not self.toolchain.simulates:
                return self.rows(self.toolchain.build(draft.quant, formats).probe, samples)
            return draft.evaluator.rows([draft.evaluator.simulated(formats)], samples)[0]

        return self.evaluator.executor.map(rows, recipes)

    def simulated(self, recipe: Recipe, samples: Sequence[str] | None = None) -> Rows:
        draft, formats = self.drafts.of(recipe)
        if not self.drafts.fits(recipe):
            return draft.evaluator.rows([draft.evaluator.simulated(formats)], samples)[0]
        return self.evaluator.rows([as_simulated(self.evaluator, draft.quant, formats)], samples)[0]

    def timed(self, base: Recipe, moves: Moves) -> Trial:
        """Latency does not depend on the weights, so this build is not run."""
        self._spend()
        self.made.append(trial := self.timing(base, moves))
        return trial

    def timing(self, base: Recipe, moves: Moves) -> Trial:
        """The work of `timed`, which may be done ahead. With a fit that is quick, the plan's own build is the same."""
        recipe = Recipe.union([base, recipe_of(moves)])
        is_quick = FIT_PASSES * len(self.drafts.given.samples) <= QUICK_FIT * self.toolchain.effort
        draft, formats = self.drafts.of(recipe if is_quick else self.drafts.before(Stage.FIT, recipe))
        return Trial(draft.quant, self.toolchain.quick.build(draft.quant, formats), base, moves, formats)

    def built(self, base: Recipe, moves: Moves) -> Trial | None:
        """Measured on the search's samples. None if the budget is used up."""
        for trial in self.made:
            if trial.base == base and set(trial.moves) == set(moves) and (trial.rows or trial.artefact.error):
                return trial
        draft, formats = self.drafts.of(Recipe.union([base, recipe_of(moves)]), preview=True)
        if not (draft.quant.applied or formats or self._guards):
            return self.given
        if self.toolchain.budget < 1:
            return None
        self._spend()
        self.made.append(trial := self._guarded(self.building(base, moves)))
        return trial

    def building(self, base: Recipe, moves: Moves) -> Trial:
        """The work of `built`, which may be done ahead."""
        draft, formats = self.drafts.of(Recipe.union([base, recipe_of(moves)]))
        formats = Recipe.union([formats, self._guards])
        return self._measured(Trial(draft.quant, self.toolchain.build(draft.quant, formats), base, moves, formats))

    def build_all_int16(self, base: Recipe) -> None:
        if self.all_int16 is None and self.toolchain.budget > 1:
            quant = self.drafts.of(base)[0].quant
            if not (wide := self.drafts.given.backend.all_int16(quant)):
                return
            self._spend()
            recipe = Recipe.union([wide, self._guards])
            self.all_int16 = self._measured(Trial(quant, self.toolchain.build_all_int16(quant, recipe), base))

    def find_faults_of_given(self) -> None:
        if self.given.rows and self.evaluator.share(self.given.rows) > self.toolchain.tolerance:
            self.given = replace(self.given, faults=self.toolchain.faults(self.given.artefact))
            self._guards = self.given.faults.guards

    def fallback(self, best: Trial) -> Trial | None:
        metric = self.evaluator.metric
        artefact = self.toolchain.fallback(best.artefact, bool(best.rows and metric.score(best.rows) >= metric.broken))
        return self._measured(Trial(noting(best.quant, "float", [""]), artefact)) if artefact else None

    def time_given(self) -> None:
        """Latencies compare only between builds with the same settings."""
        again = self._given_by(self.toolchain)
        self.given = replace(self.given, artefact=replace(self.given.artefact, speed=again.speed, price=again.price))

    @cached_property
    def quick_given(self) -> Artefact:
        return self._given_by(self.toolchain.quick)

    def _given_by(self, toolchain: Toolchain) -> Artefact:
        return toolchain.build(self.evaluator.quant, Recipe()) if toolchain.repeats_given else self.given.artefact

    def _spend(self) -> None:
        self.evaluator.executor.progress.enter(BUILDING)
        self.toolchain.budget -= 1

    def _measured(self, trial: Trial) -> Trial:
        return replace(trial, rows=self.rows(trial.artefact.probe)) if trial.artefact.probe else trial

    def rows(self, probe: Probe | None, samples: Sequence[str] | None = None) -> Rows:
        assert probe
        return self.evaluator.rows([probe], samples, self.toolchain.reference)[0]

    def _guarded(self, first: Trial) -> Trial:
        """Where a build is worse than its simulation, find out why. Guards cost time, so they must gain."""
        trial, known, share = first, self._guards, self.evaluator.share
        for _ in range(GUARDED_BUILDS):
            if not self.is_faulty(trial):
                break
            faults = self.toolchain.faults(trial.artefact)
            if faults.guards.formats <= self._guards.formats:
                trial = replace(trial, faults=faults)
                break
            self._guards = Recipe.union([self._guards, faults.guards])
            trial = self.building(trial.base, trial.moves)
        gains = trial.rows and first.rows and share(trial.rows) * self.toolchain.tolerance < share(first.rows)
        if self._guards == known or gains:
            return trial
        self._guards = known
        return replace(first, faults=trial.faults)

    def is_faulty(self, trial: Trial) -> bool:
        """On its own samples, a fit has learnt some rounding errors of the simulation by heart."""
        if not (trial.rows and self.toolchain.simulates) or trial.artefact.spoiled:
            return False
        samples = unseen_samples(self.evaluator.samples) if self.drafts.fits(trial.base) else None
        built, simulated = self.rows(trial.artefact.probe, samples), self.simulated(trial.recipe, samples)
        return is_clearly_worse(self.evaluator.metric, built, simulated, self.toolchain.tolerance)


def is_clearly_worse(metric: Metric, built: Rows, simulated: Rows, tolerance: float) -> bool:
    """Where a few outputs hold all the error, other rounding alone can make a build look faulty."""
    losses = np.stack([metric.loss(built), metric.loss(simulated)], axis=1)
    (own, usual), drawn = losses.sum(axis=0), draws(len(losses)) @ losses
    return bool(own > GROSS * usual or (own > tolerance * usual and np.mean(drawn[:, 0] > drawn[:, 1]) > CONFIDENCE))

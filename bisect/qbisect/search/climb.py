"""Choosing a rung, and proving it: the highest within a limit on latency, or the lowest that meets a goal.

Latency does not depend on the weights, so it is learnt from builds that are neither fitted nor run. Accuracy is learnt
from fits that are only simulated. Only the rungs that are chosen get all of that.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, count
from statistics import fmean

import numpy as np

from qbisect.backends.protocols import Artefact, Toolchain
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.inputs import Inputs
from qbisect.job.progress import BUILDING, PLANNING
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import cost_of, recipe_of
from qbisect.search.ladder import Ladder, Moves, Rung
from qbisect.search.trials import EXCESS, Trial, is_too_slow, measure_trials

TIMINGS, GUESSES, PROOFS = 5, 4, 3  # the most of each, in one search
KEPT = 2  # builds, for the plan itself
FULL_PRICE = 3.0  # a first guess: all int16 adds this many times the latency of int8
USED_UP = 0.85  # of the latency that may be added
CLOSE_ENOUGH, ROUGHLY = 0.1, 0.35  # of a plan's cost: at first, and once the guesses are used up
FAULTY = 1.6  # times the simulated loss. It is judged on few samples, and finding a fault takes long.


class Climber:
    def __init__(
        self, inputs: Inputs, evaluator: Evaluator, ladder: Ladder, toolchain: Toolchain, given: Trial
    ) -> None:
        self._inputs, self._evaluator, self._ladder, self._toolchain = inputs, evaluator, ladder, toolchain
        self._guards, self._builds, self._ranked = given.faults.guards, 0, False
        self._built: dict[Moves, Trial] = {}
        self._times: list[tuple[float, float]] = []  # the cost of a plan, and its latency over that of the given model
        self._usual_us = 0.0  # the latency of the given model, in a quick build
        self._first_aim, self.knows_best = np.inf, False
        self.trials: list[Trial] = []
        self.given = self._timed_given(given, toolchain) if inputs.job.latency_limit else given

    @property
    def best(self) -> Trial:
        """The most accurate build within the limit on latency, whether or not it can be recommended."""
        fast = (trial for trial in self.trials if not self._is_too_slow(trial))
        return max((self.given, *fast), key=lambda trial: trial.score)

    def prove(self, aim_for: Callable[[float], float]) -> Trial:
        """The cheapest build that about meets the aim, else the most accurate one. `aim_for` takes the best score."""
        job, free = self._inputs.job, self._ladder.free
        if job.goal is None or self.trials:  # a goal needs the top only once a lower rung has failed it
            self._prove(self._highest)
            self._prove_without_int16()
        aim = aim_for(self.best.score if self.knows_best else self._evaluator.metric.score(self._perfect))
        self._first_aim = min(self._first_aim, aim)
        aim = max(self._first_aim, aim - self._flattery)  # a higher one was set from the score of a fitted plan
        level = aim_for(self.best.score)
        if aim < self.best.score or not self.knows_best:
            lowest = self._prove(lambda: self._lowest(aim))
            if lowest and lowest in self._recommended():
                level = min(level, lowest.score)  # if that is too little, the next aim is still far under the top
        if not self._recommended():
            self._prove(lambda: free)
        meeting = [trial for trial in self._recommended() if trial.score >= level]
        if meeting:
            return min(meeting, key=lambda trial: (trial.artefact.price, cost_of(trial.moves or ())))
        return max(self._recommended(), key=lambda trial: trial.score, default=self.given)

    @property
    def _perfect(self) -> Rows:
        return self._evaluator.rows([FLOAT_MODEL])[0]

    def _recommended(self) -> list[Trial]:
        sound = (trial for trial in self.trials if not (trial.artefact.objection or self._is_too_slow(trial)))
        return [trial for trial in sound if trial.score > self.given.score]

    def _is_too_slow(self, trial: Trial) -> bool:
        return is_too_slow(self._inputs.job, trial, self.given)

    def _estimate(self, rung: Rung) -> float:
        """Its score on samples that the fit did not see."""
        return self._evaluator.metric.score(rung.rows) - self._flattery

    @property
    def _flattery(self) -> float:
        return max(fmean(rung.flattery for rung in self._ladder.rungs.values()), 0)

    def _order(self) -> Moves:
        """As far as it may be within the limit on latency."""
        job, ladder = self._inputs.job, self._ladder
        if job.latency_limit and not self.given.artefact.speed:
            return ()  # nothing can tell what a move costs
        if not self._ranked:
            self._evaluator.executor.progress.enter(PLANNING)
            ladder.rank(job.goal)
            self._ranked = True
        return self._within_limit() if job.latency_limit else ladder.order

    def _highest(self) -> Rung:
        self.knows_best = True
        return min(self._ladder.free, self._ladder.rung(self._order()), key=lambda rung: rung.unseen_loss)

    def _prove_without_int16(self) -> None:
        """A compiler computes int16 less exactly than it is simulated, and may lose more by it than it gains."""
        if not self._built or self._toolchain.faithful:
            return
        asked, top = max(self._built.items(), key=lambda built: built[1].score)
        if self._unseen_loss(top) > EXCESS * self._ladder.rung(asked).unseen_loss:
            narrow = self._ladder.rung(self._ladder.narrow(asked))
            if narrow.unseen_loss < self._unseen_loss(top):
                self._prove(lambda: narrow)

    def _lowest(self, aim: float) -> Rung:
        """Between two fitted rungs, the score is taken to rise with the logarithm of the error that is left."""
        ladder = self._ladder
        if self._estimate(ladder.free) >= aim:
            return ladder.free
        if not (order := self._order()) or self._estimate(ladder.rung(order)) < aim:
            return self._highest()
        gained = np.array([0.0, *accumulate(ladder.gains[move] for move in order)])
        floor = self._evaluator.share(ladder.rung(order).rows) / (self._evaluator.share(ladder.free.rows) or 1)
        progress = -np.log(np.maximum(1 - gained / gained[-1] * (1 - min(floor, 0.99)), 1e-9))
        for attempt in count():
            scores = {
                n: self._estimate(ladder.rungs[order[:n]]) for n in range(len(order) + 1) if order[:n] in ladder.rungs
            }
            passed = min((length for length, score in scores.items() if score >= aim), default=len(order))
            failed = max((length for length in scores if length < passed), default=0)
            close = CLOSE_ENOUGH if attempt < GUESSES else ROUGHLY
            if passed - failed < 2 or cost_of(order[:failed]) >= (1 - close) * cost_of(order[:passed]):
                break
            wanted = np.interp(aim, [scores[failed], scores[passed]], progress[[failed, passed]])
            guess = np.searchsorted(progress, wanted) if attempt < GUESSES else round((max(failed, 1) * passed) ** 0.5)
            ladder.rung(order[: np.clip(guess, failed + 1, passed - 1)])
        return ladder.rung(order[:passed])

    @property
    def _most(self) -> float:
        """The limit, over the latency of the given model."""
        limit, speed = self._inputs.job.latency_limit, self.given.artefact.speed
        assert limit and speed
        return limit.latency_us(speed.latency_us) / (speed.latency_us or 1)

    def _within_limit(self) -> Moves:
        ladder, quick, most = self._ladder, self._toolchain.quick, self._most
        while True:
            order = ladder.order
            costs = np.array([0.0, *accumulate(move.cost for move in order)])
            slow = min((time for time in self._times if time[1] > most), default=None)
            fast = max((t for t in self._times if t[1] <= most and not (slow and t[0] >= slow[0])), default=(0.0, 1.0))
            if slow:
                slope = (slow[1] - fast[1]) / ((slow[0] - fast[0]) or 1)
            elif fast[1] > 1:
                slope = (fast[1] - 1) / (fast[0] or 1)
            else:
                slope = FULL_PRICE / (
                    sum(group.cost for group in self._inputs.backend.int16_options(ladder.free.quant)) or 1
                )
            wanted = fast[0] + (1 + (most - 1) * (1 + USED_UP) / 2 - fast[1]) / slope
            known, length = np.searchsorted(costs, [fast[0] * (1 + 1e-9), wanted], "right") - 1
            spent = len(self._times) >= TIMINGS or self._builds + KEPT >= self._toolchain.budget
            length = max(length, min(known + 1, len(order)) * (not slow))
            if most <= 1 or length <= known or fast[1] - 1 >= USED_UP * (most - 1) or spent:
                return order[:known]
            self._time(order[:length], quick)

    def _time(self, asked: Moves, quick: Toolchain) -> None:
        self._evaluator.executor.progress.enter(BUILDING)
        if not self._usual_us:
            speed = self._timed_given(self.given, quick).artefact.speed
            self._usual_us = speed.latency_us if speed else 0
        quant, moves = self._ladder.unfitted(asked)
        (artefact,) = quick.build(quant, [recipe_of(moves)])
        self._builds += 1
        self.trials.append(Trial(moves, replace(artefact, probe=None), quant=quant))
        if not self._ladder.ban(asked, quant, artefact.spoiled, artefact.refused):
            self._note_time(asked, artefact, self._usual_us)

    def _note_time(self, asked: Moves, artefact: Artefact, usual_us: float) -> None:
        """A plan that cannot be built counts as far too slow, so that a shorter one is tried."""
        speed = artefact.speed if usual_us and not artefact.objection else None
        ratio = speed.latency_us / usual_us if speed else 2 * self._most - 1
        self._times.append((sum(move.cost for move in asked), ratio))

    def _timed_given(self, given: Trial, toolchain: Toolchain) -> Trial:
        if not toolchain.repeats_given:
            return given
        (again,) = toolchain.build(self._evaluator.quant, [Recipe()])
        self._builds += 1
        return replace(given, artefact=replace(given.artefact, speed=again.speed, price=again.price))

    def _prove(self, choose: Callable[[], Rung]) -> Trial | None:
        """Build a rung. If the toolchain spoils it or it is too slow, learn from that and choose again."""
        for _ in range(PROOFS):
            rung = choose()
            if rung.asked in self._built or self._builds >= self._toolchain.budget:
                return self._built.get(rung.asked)
            self._evaluator.executor.progress.enter(BUILDING)
            trial = self._built[rung.asked] = self._examined(rung)
            self.trials.append(trial)
            spoiled = {*trial.artefact.spoiled, *(culprit.node for culprit in trial.faults.culprits)}
            if self._ladder.ban(rung.asked, rung.quant, spoiled, trial.artefact.refused):
                continue
            if not (self._is_too_slow(trial) and self.given.artefact.speed):
                return trial
            cost = sum(move.cost for move in rung.asked)
            self._times = [time for time in self._times if time[0] < cost]
            self._note_time(rung.asked, trial.artefact, self.given.artefact.speed.latency_us)
        return None

    def _examined(self, rung: Rung) -> Trial:
        """Built and measured, with guards against any fault of the toolchain that they avoid."""
        while True:
            (artefact,) = self._toolchain.build(rung.quant, [Recipe.union([recipe_of(rung.moves), self._guards])])
            self._builds += 1
            (trial,) = measure_trials(self._evaluator, self._toolchain, [(rung.moves, artefact)])
            trial = replace(trial, guards=self._guards, quant=rung.quant)
            if not artefact.probe or artefact.spoiled or self._unseen_loss(trial) <= FAULTY * rung.unseen_loss:
                return trial
            faults = self._toolchain.faults(artefact)
            if faults.guards.formats <= self._guards.formats:
                return replace(trial, faults=faults)
            self._guards = Recipe.union([self._guards, faults.guards])

    def _unseen_loss(self, trial: Trial) -> float:
        """On the fit's own samples, the simulation has learnt some of its rounding errors by heart."""
        if not trial.artefact.probe:
            return np.inf
        (unseen,) = self._evaluator.rows([trial.artefact.probe], self._ladder.unseen, self._toolchain.reference)
        return float(self._evaluator.metric.loss(unseen).sum())

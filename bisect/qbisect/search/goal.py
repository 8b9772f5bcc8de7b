"""What a plan must reach, and what needs no plan."""

from dataclasses import dataclass

import numpy as np

from qbisect.diagnose.premises import Objection
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.evaluate.intervals import least_share
from qbisect.job.options import Job
from qbisect.metrics.scoring import Rows
from qbisect.wording import tr

HEALTHY_DB = 30.0  # in the worst part of the outputs
MARGIN = 0.02  # of the gap: a plan that only just meets the goal in the search misses it held out half of the time
MARGIN_DB = 0.5
LAST_DB = 0.5  # under the best. Where the gap is small, those take most of the moves, and nobody would notice them.


@dataclass(frozen=True)
class Goal:
    job: Job
    evaluator: Evaluator

    def level(self, given: Rows, best: float) -> float:
        """The score that a plan must reach on some samples, from the user's model and the best one on the same."""
        return self._default(given, best) if self.job.goal is None else self.job.goal

    def aim(self, given: Rows, best: float) -> float:
        """A little over that. A goal beyond the best gives way to the default, so that there is a plan."""
        if self.job.max_latency and self.job.goal is None and not self.has_share:
            return best
        level = self.level(given, best)
        level = level if level <= best else self._default(given, best)
        return min(level + self.margin(given, best), best)

    def margin(self, given: Rows, best: float) -> float:
        margin = MARGIN * max(best - self.evaluator.metric.score(given), 0)
        return min(margin, MARGIN_DB) if self.evaluator.metric.unit == "dB" else margin

    def suffices(self, rows: Rows) -> bool:
        """Whether a model needs nothing more. A pooled figure can hide a ruined part, so the worst part counts."""
        metric, level = self.evaluator.metric, self._sufficient
        if rows.ruined.any():
            return False
        if level is not None:
            return metric.score(rows) >= level
        if rows.parts_db.min() >= HEALTHY_DB:
            return True
        # A metric that tallies for itself may see no flaw in noisy outputs.
        return bool(rows.tally.size) and metric.score(rows) == metric.score(self.evaluator.rows([FLOAT_MODEL])[0])

    def luck(self, searched: Rows, held_out: Rows) -> Objection | None:
        """For a noisy model whose few decisions meet the goal, though many of them were close."""
        metric, level, sets = self.evaluator.metric, self._sufficient, (searched, held_out)
        counts = [counted for rows in sets if (counted := metric.counted(rows))]
        if level is None or not counts or min(map(metric.score, sets)) < level:
            return None
        agreed, possible = np.sum(counts, axis=0)
        low = np.average([metric.cautious(rows) for rows in sets], weights=[len(rows) for rows in sets])
        if max(low, least_share(agreed, possible)) >= level or min(rows.parts_db.min() for rows in sets) >= HEALTHY_DB:
            return None
        return Objection(
            tr(
                "The {metric} score may be luck: the samples are few, and the error comes close to changing many "
                "answers. On more samples it may be as low as {low:.2f}.",
                metric=metric.name,
                low=low,
            ),
            tr("Give a few hundred samples with --holdout, or use --metric auto."),
        )

    @property
    def has_share(self) -> bool:
        return "recover" in self.job.model_fields_set

    @property
    def _sufficient(self) -> float | None:
        return self.evaluator.metric.healthy if self.job.goal is None else self.job.goal

    def _default(self, given: Rows, best: float) -> float:
        """A share of the gap. It goes past a broken model, and stops at a healthy one unless it was asked for."""
        metric = self.evaluator.metric
        int8 = metric.score(given)
        start = max(int8, 0) if metric.unit == "dB" and best > 0 else int8  # under 0 dB, all is equally lost
        asked, level = self.has_share or self.job.goal is not None, start + self.job.recover * (best - start)
        if not asked and metric.unit == "dB":
            level = min(level, max(best - LAST_DB, (start + best) / 2))
        level = max(level, metric.broken if metric.broken < best else int8)
        if not asked and metric.enough is not None and (int8 < metric.enough or self.suffices(given)):
            level = min(level, metric.enough)
        return min(level, best)

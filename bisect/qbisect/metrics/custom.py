"""The user's own metric: `function(reference, outputs)` scores one sample from two lists of arrays."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.errors import InputError
from qbisect.job.functions import UserFunction
from qbisect.metrics.drop.protocol import Drops
from qbisect.metrics.examples import Examples
from qbisect.metrics.scoring import Metric, Rows
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

TRIED = 4  # samples on which the direction is found


@dataclass(frozen=True)
class Custom(Metric):
    name = "custom"
    function: UserFunction
    is_share: bool = False  # the float model scores 1, so what is missing to 1 is a drop

    def fitted(self, examples: Examples) -> tuple[Metric, list[str]]:
        """The float model against itself has the best score there is, and so tells the direction."""
        tried = examples.outputs[:TRIED]
        best = np.mean([self._value(outputs, outputs) for outputs in tried])
        if np.mean([self._value(outputs, spoilt(outputs)) for outputs in tried]) <= best:
            return replace(self, is_share=math.isclose(best, 1, abs_tol=1e-4)), []
        return replace(self, sign=-1), [tr("For the metric {name}, lower is better.", name=self.function.name)]

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        return [self._value(reference, outputs)]

    def scores(self, rows: Rows) -> np.ndarray:
        return self.sign * rows.tally[:, 0] / rows.pooling

    def score_drops(self, rows: Rows, counts: np.ndarray) -> Drops:
        label = tr("the metric {name}", name=self.function.name)
        return {label: 1 - self.drawn(rows, counts)} if self.is_share else {}

    def _value(self, reference: Outputs, outputs: Outputs) -> float:
        # Copies, as the reference is cached.
        return number_from(self.function, [array.copy() for array in reference], [array.copy() for array in outputs])


def number_from(function: UserFunction, *arguments: object) -> float:
    returned = function(*arguments)
    try:
        value = float(returned.item() if isinstance(returned, np.ndarray) else returned)
    except (TypeError, ValueError):
        raise InputError(
            f"{function.option} {function.name} returned a {type(returned).__name__}. Return one number."
        ) from None
    if not math.isfinite(value):
        raise InputError(
            f"{function.option} {function.name} returned {value}. Return a finite number, for equal outputs too."
        )
    return value


def spoilt(outputs: Outputs) -> Outputs:
    """The values of each output in other places, and shrunk at random. Probabilities stay in 0..1."""
    rng = np.random.default_rng(0)
    mixed = (rng.permutation(each.ravel()).reshape(each.shape) * rng.random(each.shape) for each in outputs)
    return [np.asarray(values).astype(each.dtype) for values, each in zip(mixed, outputs, strict=True)]

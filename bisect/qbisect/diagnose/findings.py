"""The diagnosis of a quantized model: its culprits, and the bisections that found them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from qbisect import schema
from qbisect.diagnose.causes import Culprit, find_culprits, worst_first
from qbisect.diagnose.sources import RoundingErrors, bisect_floors, bisect_weights
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Findings:
    evaluator: Evaluator  # for those who have further questions
    culprits: tuple[Culprit, ...] = ()  # worst first
    trees: Mapping[str, schema.Window] = field(default_factory=dict)  # by the source of error
    rounding: Mapping[str, float] = field(default_factory=dict)  # the error of each group that was probed alone

    @property
    def total_error(self) -> float:
        """What shares are shares of: the sum over the finest windows that were probed."""
        return sum(tree.finest_error for tree in self.trees.values()) or 1.0

    def on(self, evaluator: Evaluator) -> "Findings":
        return replace(self, evaluator=evaluator)

    def adding(self, culprits: Sequence[Culprit], trees: Mapping[str, schema.Window]) -> "Findings":
        return replace(self, culprits=(*worst_first([*self.culprits, *culprits]),), trees={**self.trees, **trees})


def diagnose(evaluator: Evaluator, all_int16: Recipe) -> Findings:
    quant, rounding = evaluator.quant, RoundingErrors(evaluator, all_int16)
    floors, weights = bisect_floors(evaluator), bisect_weights(evaluator)
    culprits = find_culprits(evaluator, rounding, floors, weights)
    named = {
        "rounding": (rounding.bisection, [group.head.node for group in rounding.groups]),
        "clipping": (floors, [group.head.node for group in quant.groups]),
        "weights": (weights, [weight.node for weight in quant.weights]),
    }
    trees = {source: bisection.root.described(names) for source, (bisection, names) in named.items() if names}
    alone = {rounding.groups[index].head.tensor_id: error for index, error in rounding.bisection.singles.items()}
    return Findings(evaluator, tuple(culprits), trees, alone)

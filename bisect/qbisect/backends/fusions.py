"""Where ONNX Runtime's default session differs from the graph as written, and the guards against that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.backends.protocols import Faults
from qbisect.diagnose.bisection import Bisection
from qbisect.diagnose.causes import Culprit
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.guards import can_be_unsigned, leaks
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Probe

EXCESS = 1.2  # of the error as written: up to here, it is rounding that fell otherwise
SAFE_CODE = 64  # the sum of two products of such a weight and a uint8 fits the kernels' int16
MOST_ISOLATED = 4


@dataclass(frozen=True)
class _Suspect:
    node: str
    tensor: str
    tensor_id: str
    guard: Recipe


@dataclass(frozen=True)
class FaultFinder:
    evaluator: Evaluator
    recipe: Recipe
    reference: Probe
    written: Probe  # the model of that recipe, run as written
    running: Callable[[Recipe], Probe]  # and in a default session, with more guards

    def faults(self) -> Faults:
        quant, allowed, real = self.evaluator.quant, EXCESS * self._error_of(self.written), self._error(Recipe())
        culprits, trees, guards = self._leaking(), {}, Recipe()
        for cause, find in (("saturation", _saturating), ("fusion", _fusing)):
            if real <= allowed or not (suspects := find(quant, self.recipe)):
                continue
            full = Recipe.union([guards, *(suspect.guard for suspect in suspects)])
            guarded = self._error(full)
            if guarded > allowed and guarded * EXCESS > real:
                continue
            # Unsigned weights keep their kernel, and other samples may saturate other weights, so all get that guard.
            # Then only the user's own model needs a culprit named.
            if cause == "fusion" or not (self.recipe or quant.applied):
                bisection = self._bisect(suspects, full)
                worst = bisection.worst() if cause == "fusion" else bisection.chase()
                at, error = suspects[worst.items[0]], worst.error or real - guarded
                culprits.append(Culprit(at.node, at.tensor, cause, error, at.tensor_id, basis="onnxruntime"))
                trees[cause] = bisection.root.described([suspect.node for suspect in suspects])
            if cause == "fusion":
                full = self._fewest(suspects, bisection, guards, max(allowed, EXCESS * guarded))
            guards, real = full, guarded
        return Faults(tuple(culprits), trees, guards)

    def _leaking(self) -> list[Culprit]:
        """The float graph has each Relu or Clip that the quantizer deleted, so probes cannot see one missed."""
        evaluator = self.evaluator
        leaky = [
            q
            for q in evaluator.quant.quantizers
            if leaks(q, q.qparams) and not (self.recipe or evaluator.quant.applied)
        ]
        if not leaky:
            return []
        written, simulated = map(self._error_of, (self.written, evaluator.simulated(self.recipe)))
        seen, error = (
            evaluator.extremes((q.tensor_id for q in leaky), evaluator.few(1)),
            (written - simulated) / len(leaky),
        )
        blamed = leaky if written > EXCESS * simulated else []
        return [
            Culprit(q.node, q.tensor, "bad_range", error, q.tensor_id, q.qparams, seen[q.tensor_id]) for q in blamed
        ]

    def _error(self, guards: Recipe, effort: int = 1) -> float:
        return self._error_of(self.running(guards), effort)

    def _error_of(self, probe: Probe, effort: int = 1) -> float:
        (rows,) = self.evaluator.rows([probe], self.evaluator.few(effort), self.reference)
        return self.evaluator.estimate(rows)

    def _bisect(self, suspects: Sequence[_Suspect], full: Recipe) -> Bisection:
        """Each window runs unguarded among guarded others, as one fault could hide the next."""

        def probe(windows: Sequence[range], effort: int) -> list[float]:
            bare = (Recipe.union(suspects[at].guard for at in window).formats for window in windows)
            errors = [self._error(Recipe(full.formats - formats), effort) for formats in bare]
            return [max(error - guarded, 0) for error in errors]

        guarded = self._error(full, 0)
        return Bisection(len(suspects), probe)

    def _fewest(self, suspects: Sequence[_Suspect], bisection: Bisection, guards: Recipe, allowed: float) -> Recipe:
        """An unfused node is slow, so only the worst are guarded: twice as many each time, until that will do."""
        count = 1
        while True:
            bisection.rank(min(count, MOST_ISOLATED))
            leaves = sorted(bisection.leaves, key=lambda leaf: -leaf.error)
            some = Recipe.union([guards, *(suspects[at].guard for leaf in leaves[:count] for at in leaf.items)])
            if count >= len(leaves) or self._error(some) <= allowed:
                return some
            count *= 2


def guards_in_words() -> dict[str, str]:
    return {
        "unfuse": tr("The plan keeps ONNX Runtime from fusing or merging these nodes."),
        "unsigned": tr("The plan stores the same weights as uint8, which does not saturate."),
    }


def _saturating(quant: QuantModel, recipe: Recipe) -> list[_Suspect]:
    def is_large(weight: Weight) -> bool:
        values = quant.swaps[weight.tensor_id]
        return bool(np.abs(weight.qparams.encode(values).astype(int)).max(initial=0) > SAFE_CODE)

    weights = (w for w in quant.weights if w.tensor_id not in recipe.bits and can_be_unsigned(w) and is_large(w))
    return [
        _Suspect(w.node, w.tensor, w.tensor_id, Recipe.of([Format(w.tensor_id, "unsigned", guard="unsigned")]))
        for w in weights
    ]


def _fusing(quant: QuantModel, recipe: Recipe) -> list[_Suspect]:
    """One for each node that reads quantized tensors, named after the first of them."""
    tensors: list[Weight | Quantizer] = [*quant.weights, *quant.quantizers]
    named = {each.tensor_id: each for each in tensors if recipe.bits.get(each.tensor_id) != FLOAT}
    nodes = [node.input for node in quant.graph.graph.node if node.op_type != "Identity"]
    suspects = []
    for inputs in (*nodes, *([value.name] for value in quant.graph.graph.output)):
        copies = [name for source in inputs for name in reversed(_copies(quant, source))]
        if tensor_ids := [name for name in copies if name in named]:
            first, guard = (
                named[tensor_ids[0]],
                Recipe.of(Format(tensor_id, "unfuse", guard="unfused") for tensor_id in tensor_ids),
            )
            suspects.append(_Suspect(first.node, first.tensor, first.tensor_id, guard))
    return suspects


def _copies(quant: QuantModel, name: str) -> list[str]:
    """A tensor, and those upstream that it is a copy of."""
    node = quant.topology.producers.get(name)
    return [name, *(_copies(quant, node.input[0]) if node and node.op_type == "Identity" else [])]

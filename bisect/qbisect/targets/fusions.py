"""Where ONNX Runtime's default session differs from the graph as written, and the guards against that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.diagnose.bisection import Bisection
from qbisect.diagnose.causes import Culprit
from qbisect.measure.meter import Meter
from qbisect.targets.protocols import Faults
from qbisect.twin.guards import can_be_unsigned, leaks
from qbisect.twin.recipe import FLOAT, Format, Recipe
from qbisect.twin.twin import Quantizer, Twin, Weight
from qbisect_workers.tasks.probes import Probe

EXCESS = 1.2  # of the error as written: up to here, it is rounding that fell otherwise
SAFE_CODE = 64  # the sum of two products of such a weight and a uint8 fits the kernels' int16
MOST_ISOLATED = 4


@dataclass(frozen=True)
class _Suspect:
    node: str
    tensor: str
    slot: str
    guard: Recipe


@dataclass(frozen=True)
class FaultFinder:
    meter: Meter
    recipe: Recipe
    reference: Probe
    written: Probe  # the model of that recipe, run as written
    running: Callable[[Recipe], Probe]  # and in a default session, with more guards

    def faults(self) -> Faults:
        twin, allowed, real = self.meter.twin, EXCESS * self._error_of(self.written), self._error(Recipe())
        culprits, trees, guards = self._leaking(), {}, Recipe()
        for cause, find in (("saturation", _saturating), ("fusion", _fusing)):
            if real <= allowed or not (suspects := find(twin, self.recipe)):
                continue
            full = Recipe.union([guards, *(suspect.guard for suspect in suspects)])
            guarded = self._error(full)
            if guarded > allowed and guarded * EXCESS > real:
                continue
            # Unsigned weights keep their kernel, and other samples may saturate other weights, so all get that guard.
            # Then only the user's own model needs a culprit named.
            if cause == "fusion" or not (self.recipe or twin.applied):
                bisection = self._bisect(suspects, full)
                worst = bisection.worst() if cause == "fusion" else bisection.chase()
                at, error = suspects[worst.items[0]], worst.error or real - guarded
                culprits.append(Culprit(at.node, at.tensor, cause, error, at.slot, basis="onnxruntime"))
                trees[cause] = bisection.root.described([suspect.node for suspect in suspects])
            if cause == "fusion":
                full = self._fewest(suspects, bisection, guards, max(allowed, EXCESS * guarded))
            guards, real = full, guarded
        return Faults(tuple(culprits), trees, guards)

    def _leaking(self) -> list[Culprit]:
        """The twin has each Relu or Clip that the quantizer deleted, so its probes cannot see that one is missed."""
        meter = self.meter
        leaky = [q for q in meter.twin.quantizers if leaks(q, q.grid) and not (self.recipe or meter.twin.applied)]
        if not leaky:
            return []
        written, simulated = map(self._error_of, (self.written, meter.simulated(self.recipe)))
        seen, error = meter.extremes((q.slot for q in leaky), meter.few(1)), (written - simulated) / len(leaky)
        blamed = leaky if written > EXCESS * simulated else []
        return [Culprit(q.node, q.tensor, "bad_range", error, q.slot, q.grid, seen[q.slot]) for q in blamed]

    def _error(self, guards: Recipe, effort: int = 1) -> float:
        return self._error_of(self.running(guards), effort)

    def _error_of(self, probe: Probe, effort: int = 1) -> float:
        (rows,) = self.meter.rows([probe], self.meter.few(effort), self.reference)
        return self.meter.estimate(rows)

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


def _saturating(twin: Twin, recipe: Recipe) -> list[_Suspect]:
    def is_large(weight: Weight) -> bool:
        values = twin.swaps[weight.slot]
        return bool(np.abs(weight.grid.encode(values).astype(int)).max(initial=0) > SAFE_CODE)

    weights = (w for w in twin.weights if w.slot not in recipe.bits and can_be_unsigned(w) and is_large(w))
    return [
        _Suspect(w.node, w.tensor, w.slot, Recipe.of([Format(w.slot, "unsigned", guard="unsigned")])) for w in weights
    ]


def _fusing(twin: Twin, recipe: Recipe) -> list[_Suspect]:
    """One for each node that reads quantized tensors, named after the first of them."""
    tensors: list[Weight | Quantizer] = [*twin.weights, *twin.quantizers]
    named = {each.slot: each for each in tensors if recipe.bits.get(each.slot) != FLOAT}
    nodes = [node.input for node in twin.graph.graph.node if node.op_type != "Identity"]
    suspects = []
    for inputs in (*nodes, *([value.name] for value in twin.graph.graph.output)):
        copies = [name for source in inputs for name in reversed(_copies(twin, source))]
        if slots := [name for name in copies if name in named]:
            first, guard = named[slots[0]], Recipe.of(Format(slot, "unfuse", guard="unfused") for slot in slots)
            suspects.append(_Suspect(first.node, first.tensor, first.slot, guard))
    return suspects


def _copies(twin: Twin, name: str) -> list[str]:
    """A tensor, and those upstream that it is a copy of."""
    node = twin.topology.producers.get(name)
    return [name, *(_copies(twin, node.input[0]) if node and node.op_type == "Identity" else [])]

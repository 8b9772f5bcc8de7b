"""A remedy proposes moves. It knows nothing of the planner, or of other remedies."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from qbisect.backends.protocols import Backend
from qbisect.diagnose.findings import Findings
from qbisect.model.recipe import Recipe

NOTICEABLE = 0.002  # share of the quantized model's error, from which something is worth a move


@dataclass(frozen=True, eq=False)
class Move:
    recipe: Recipe
    cost: float  # in the target's unit, and over 0
    gain: float = 0.0  # the share of the error that it removes. The planner adds what more bits gain in rounding.


class Remedy(ABC):
    name: str
    cures: tuple[str, ...] = ()  # causes
    changes_weights = False

    def repair(self, findings: Findings, backend: Backend) -> Recipe:
        """What costs nothing and is shown to help. It is applied before the search, which then sees a better model."""
        return Recipe()

    def propose(self, findings: Findings, backend: Backend) -> list[Move]:
        """What has a price, for the planner to choose from."""
        return []

    @abstractmethod
    def done(self) -> str:
        """For the report: what a plan with this remedy does to a tensor."""


def recipe_of(moves: Iterable[Move]) -> Recipe:
    return Recipe.union(move.recipe for move in moves)


def cost_of(moves: Collection[Move]) -> float:
    """A move costs nothing where others give its tensors more bits."""
    bits = recipe_of(moves).bits
    return sum(m.cost for m in moves if not m.recipe.bits or any(bits[s] == own for s, own in m.recipe.bits.items()))

"""A remedy proposes changes to a recipe, and applies its own. It knows nothing of the search, or of other remedies."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING

from qbisect.diagnose.findings import Findings
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.mixed import repaired
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe, Span
from qbisect.samples.split import Split, spaced

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend, Toolchain

NOTICEABLE = 0.002  # share of the quantized model's error, from which something is worth a move
LEAST_LEFT = 1e-6  # of a move's cost, where others have paid for all of it
PREVIEWED = 24  # samples


class Stage(IntEnum):
    """Steps are applied in this order. The fit comes last, as it makes up for the error that the rest leaves."""

    REPAIR, PREPARE, REWRITE, RESCALE, RANGES, FIT = range(6)


@dataclass(frozen=True, eq=False)
class Move:
    """A change with a price: formats for some tensors, or a step with a record of the tensors that it affects."""

    recipe: Recipe
    cost: float  # in the backend's unit, and over 0
    gain: float = 0.0  # the share of the error that it removes. The ranking adds what more bits or a rewrite gain.
    shared: Mapping[str, float] = field(default_factory=dict)  # parts of the cost, by name, that a plan pays only once
    precedes: bool = False  # a rewrite that any move on the tensors around it needs


@dataclass(frozen=True, eq=False)
class Draft:
    """A model with some steps of a recipe applied."""

    evaluator: Evaluator
    backend: "Backend"
    toolchain: "Toolchain"
    rescaled: frozenset[str] = frozenset()  # tensors whose values a step has scaled, so that they need new ranges
    wide: Mapping[str, Span] = field(default_factory=dict)  # the range that each tensor needs in 16 bits, if measured
    ends_shifts: bool = False  # whether a fit will remove the mean of each error, so that int16 gains nothing by that
    is_preview: bool = False

    @property
    def quant(self) -> QuantModel:
        return self.evaluator.quant

    @property
    def samples(self) -> tuple[str, ...]:
        """Those that steps learn from."""
        return (preview_samples if self.is_preview else fit_samples)(self.evaluator.samples)

    def on(self, quant: QuantModel) -> "Draft":
        return replace(self, evaluator=self.evaluator.on(quant))


class Remedy(ABC):
    name: str
    cures: tuple[str, ...] = ()  # causes
    changes_weights = False  # so `auto` uses it only where the others fall short
    is_last_resort = False  # beside a fit, it proposes its moves only where a cheap plan falls short without them
    stage = Stage.REPAIR

    @property
    def names(self) -> tuple[str, ...]:
        """In --remedies, and in the records of a recipe."""
        return (self.name,)

    @property
    def remakes(self) -> bool:
        """Whether it makes a model with other weights, which not every backend can ship."""
        return self.changes_weights and self.stage > Stage.REPAIR

    def in_round(self, names: Collection[str], remakes: bool) -> "Remedy | None":
        """Itself, as it takes part in a round with these remedies. `remakes` if that round makes new weights."""
        return self if self.name in names and (remakes or not self.remakes) else None

    def repair(self, findings: Findings, backend: "Backend") -> Recipe:
        """Ranges that cost nothing and are shown to help. They come first: a gross fault hides all smaller ones."""
        return Recipe()

    def choices(self) -> Sequence[str | None]:
        """Steps that cost nothing. The first is kept, unless another is clearly better. None leaves the step out."""
        return ()

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        """What has a price, for the search to choose from."""
        return []

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        """With its own steps of the recipe. Only a fit may read the formats: the others are cached without them."""
        return draft.on(repaired(draft.quant, Recipe.union(step.repair for step in recipe.steps_of(self.name))))

    def preview(self, draft: Draft, recipe: Recipe) -> Draft:
        """For a fit: a model with about the same error, which is quick to make and suits any formats."""
        return draft

    @abstractmethod
    def done(self, name: str) -> str:
        """For the report: what a plan does to a tensor that has a record of this name."""


def recipe_of(moves: Iterable[Move]) -> Recipe:
    return Recipe.union(move.recipe for move in moves)


def running_costs(moves: Iterable[Move]) -> list[float]:
    """Of the first none, one, two and so on. What moves share is paid once."""
    totals, paid = [0.0], set[str]()
    for move in moves:
        left = move.cost - sum(cost for name, cost in move.shared.items() if name in paid)
        totals.append(totals[-1] + max(left, LEAST_LEFT * move.cost))
        paid.update(move.shared)
    return totals


def cost_of(moves: Collection[Move]) -> float:
    """A move costs nothing where others give its tensors more bits."""
    bits = recipe_of(moves).bits
    paid = [m for m in moves if not m.recipe.bits or any(bits[name] == own for name, own in m.recipe.bits.items())]
    shared = {name: cost for move in paid for name, cost in move.shared.items()}
    return sum(move.cost - sum(move.shared.values()) for move in paid) + sum(shared.values())


def unseen_samples(samples: Split) -> tuple[str, ...]:
    """A quarter of the search's samples is kept from every fit, to tell what a fit gains on new ones."""
    return samples.search[3::4] or samples.search[-1:]


def fit_samples(samples: Split) -> tuple[str, ...]:
    unseen = {samples.scenes[sample] for sample in unseen_samples(samples)}
    return tuple(s for s in samples.calibration if samples.scenes.get(s) not in unseen) or samples.search


def preview_samples(samples: Split) -> tuple[str, ...]:
    """Fewer, and where there are enough, none of the search's. An estimate then shows how new samples are clipped."""
    if len(samples.others) < PREVIEWED:
        return fit_samples(samples)
    return *spaced(samples.others, max(2 * len(samples.search), PREVIEWED)), *samples.steps

"""A recipe: how to get from the user's model to the one that they deploy. Their own build is the empty recipe."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

WIDE, FLOAT = 16, 32  # bits

Span = tuple[float, float]
# Ways to write the same values so that a runtime computes with them as written. `unfused` keeps its optimizer
# from joining a DequantizeLinear with what follows, and `unsigned` stores weights as uint8.
Guard = Literal["unfused", "unsigned"]


@dataclass(frozen=True)
class Format:
    """What one remedy asks for one activation, constant, weight tensor or bias. None leaves that side as it is."""

    tensor_id: str
    remedy: str
    bits: int | None = None
    span: Span | None = None  # the values that it must hold
    guard: Guard | None = None

    @property
    def is_record(self) -> bool:
        """Whether it asks for nothing, and only tells of a change that the quantized model holds already."""
        return not (self.bits or self.span or self.guard)


@dataclass(frozen=True)
class Step:
    """A change of the model itself, which its remedy applies: a rewrite, new ranges, a fit, a compiler's setting."""

    remedy: str
    choice: str = ""  # it holds for a retrained model too, so result.json keeps it
    formats: frozenset[Format] = frozenset()  # of a repair, which is for these weights alone

    @property
    def repair(self) -> "Recipe":
        return Recipe(self.formats)


@dataclass(frozen=True)
class Recipe:
    """Formats of one tensor add up: the most bits count, and a span holds at any number of bits."""

    formats: frozenset[Format] = frozenset()
    steps: frozenset[Step] = frozenset()

    @staticmethod
    def of(formats: Iterable[Format] = (), steps: Iterable[Step] = ()) -> "Recipe":
        return Recipe(frozenset(formats), frozenset(steps))

    @staticmethod
    def union(recipes: Iterable["Recipe"]) -> "Recipe":
        recipes = list(recipes)
        return Recipe.of((f for each in recipes for f in each.formats), (s for each in recipes for s in each.steps))

    def steps_of(self, remedy: str) -> frozenset[Step]:
        return frozenset(step for step in self.steps if step.remedy == remedy)

    def choices(self, remedy: str) -> list[str]:
        return sorted(step.choice for step in self.steps_of(remedy))

    def choosing(self, remedy: str, step: Step | None) -> "Recipe":
        """With this step in place of the remedy's own."""
        return Recipe(self.formats, self.steps - self.steps_of(remedy) | ({step} if step else set()))

    def __bool__(self) -> bool:
        return self != Recipe()

    @cached_property
    def tensor_ids(self) -> frozenset[str]:
        return frozenset(each.tensor_id for each in self.formats)

    @cached_property
    def bits(self) -> dict[str, int]:
        return dict(sorted((each.tensor_id, each.bits) for each in self.formats if each.bits))

    @cached_property
    def spans(self) -> dict[str, Span]:
        return dict(sorted((each.tensor_id, each.span) for each in self.formats if each.span))

    def remedies(self, tensor_id: str) -> list[str]:
        """Those that change a tensor id, the most telling first: float, then a range, then 16 bits, then a guard."""
        formats = self._by_id.get(tensor_id, [])
        formats = [each for each in formats if each.bits == FLOAT] or formats
        ordered = sorted(formats, key=lambda each: (not each.span, not each.bits, each.is_record, each.remedy))
        return list(dict.fromkeys(each.remedy for each in ordered))

    @cached_property
    def _by_id(self) -> dict[str, list[Format]]:
        by_id = defaultdict(list)
        for each in self.formats:
            by_id[each.tensor_id].append(each)
        return by_id

    @cached_property
    def asked(self) -> "Recipe":
        """Without its records."""
        return Recipe.of(each for each in self.formats if not each.is_record)

    @property
    def is_remade(self) -> bool:
        """Whether it tells of a model with other weights or ranges."""
        return any(each.is_record for each in self.formats)

    def guarded(self, guard: Guard) -> frozenset[str]:
        return frozenset(each.tensor_id for each in self.formats if each.guard == guard)

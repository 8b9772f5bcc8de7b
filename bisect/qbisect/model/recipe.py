"""A recipe: how to get from the user's model to the one that they deploy. Their own build is the empty recipe."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

WIDE, FLOAT = 16, 32  # bits

Span = tuple[float, float]
Setting = str | float | bool | None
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
class Recipe:
    """Formats of one tensor id add up: the most bits count, and a span holds at any number of bits."""

    formats: frozenset[Format] = frozenset()
    settings: frozenset[tuple[str, Setting]] = frozenset()  # of the toolchain's calibration. None removes one.

    @staticmethod
    def of(formats: Iterable[Format]) -> "Recipe":
        return Recipe(frozenset(formats))

    @staticmethod
    def union(recipes: Iterable["Recipe"]) -> "Recipe":
        recipes = list(recipes)
        formats = frozenset(each for recipe in recipes for each in recipe.formats)
        return Recipe(formats, frozenset(each for recipe in recipes for each in recipe.settings))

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

    def guarded(self, guard: Guard) -> frozenset[str]:
        return frozenset(each.tensor_id for each in self.formats if each.guard == guard)

"""What the search needs to know of a target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from qbisect.twin import Quantizer, Twin, Weight

Result = Mapping[str, Any]  # the content of result.json


@dataclass(frozen=True)
class Group:
    """Quantizers that the target raises together, with any weights that become exact along with them."""

    quantizers: tuple[Quantizer, ...]
    cost: float
    weights: frozenset[str] = frozenset()


class Target(Protocol):
    name: str
    file: str
    remedy: str  # the name of what a raised quantizer gets
    sets_ranges: bool
    most_groups: int | None  # a plan may use, where using all would undo the quantization

    def groups(self, twin: Twin) -> list[Group]:
        """All that it can raise. Costs are in any one unit."""

    def refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        """Why a quantizer is in no group, and what else to try, if it is in none."""

    def weight_cost(self, twin: Twin, weight: Weight) -> float | None:
        """None if it cannot raise these weights."""

    def config(self, result: Result) -> str:
        """The text of its file. It takes the result alone, so that `emit` needs no models."""

    def how_to_apply(self, path: str) -> str: ...

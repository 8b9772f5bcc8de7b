"""In place of int16, on a chip whose wide layers are in float16.

It is simulated as float. A grid of 16 bits would clip, and would lose scores that share a tensor with pixel boxes.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from qbisect.diagnose.findings import Findings
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.remedies.int16 import Int16
from qbisect.remedies.protocol import Move, Remedy
from qbisect.remedies.ranges import Ranges

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend

FLOAT16 = "float16"


def in_float16(tensor_ids: Iterable[str]) -> Recipe:
    return Recipe.of(Format(tensor_id, FLOAT16, FLOAT) for tensor_id in tensor_ids)


class Float16(Int16):
    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        return [replace(move, recipe=in_float16(move.recipe.tensor_ids)) for move in super().propose(findings, backend)]


class NarrowRanges(Ranges):
    """A wide tensor needs no range."""

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        return []


INSTEAD: dict[type[Remedy], Remedy] = {Int16: Float16(), Ranges: NarrowRanges()}

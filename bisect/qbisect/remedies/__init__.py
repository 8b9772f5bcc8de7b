"""Remedies: the ways to change a model. A new one is a module here and an entry below, or a backend's own."""

from collections.abc import Collection, Sequence

from qbisect.errors import InputError
from qbisect.remedies.biases import Biases
from qbisect.remedies.equalising import Equalise
from qbisect.remedies.fitting import Fitting
from qbisect.remedies.floats import Floats
from qbisect.remedies.int16 import Int16
from qbisect.remedies.least_error import LeastError
from qbisect.remedies.masks import Masks
from qbisect.remedies.protocol import Remedy
from qbisect.remedies.ranges import Ranges
from qbisect.remedies.weights import Weights

# Within a stage they are applied in this order. A mask comes before ranges, which would grow to hold its huge
# constant. A bias comes after them, as its scale follows that of its input.
REMEDIES: list[Remedy] = [
    Int16(),
    Masks(),
    Ranges(),
    Biases(),
    Floats(),
    Weights(),
    Equalise(),
    LeastError(),
    Fitting(),
]
AUTO, ALL, NONE = "auto", "all", "none"


def rounds_named(names: Collection[str], known: Sequence[Remedy]) -> list[frozenset[str]]:
    """The names in each round of search. A later round is for a model that the one before could not fix."""
    chosen, every = frozenset(names), list(dict.fromkeys(name for remedy in known for name in remedy.names))
    if chosen == {AUTO}:
        return [frozenset(name for r in known for name in r.names if not r.changes_weights), frozenset(every)]
    if chosen in ({ALL}, {NONE}):
        return [frozenset(every)] if ALL in chosen else []
    for name in sorted(chosen.difference(every)):
        raise InputError(
            f"--remedies: {name!r} is not valid. Give {AUTO}, {ALL} or {NONE} alone, or some of {', '.join(every)}."
        )
    return [chosen]


def round_of(names: Collection[str], offered: Sequence[Remedy], may_remake: bool) -> tuple[Remedy, ...]:
    """Those of a backend's remedies that take part, in the order in which their steps are applied."""
    remakes = may_remake and any(remedy.remakes and not set(remedy.names).isdisjoint(names) for remedy in offered)
    taking_part = filter(None, (remedy.in_round(names, remakes) for remedy in offered))
    return tuple(sorted(taking_part, key=lambda remedy: remedy.stage))

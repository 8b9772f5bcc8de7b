"""The choices for each layer, and the plans that they make, from the fastest to the most accurate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from qbisect.backends.cpu.schemes import Moments, Scheme, conv_saving, matmul_noises, span
from qbisect_workers.graph.cpu_layers import Layer
from qbisect_workers.graph.edits import QuantParams

UINT8 = QuantParams((1.0,), (0,), 8, signed=False)
# The share of the saved work that each plan gives up. Few plans leave a noisy clock few chances to pick another.
# The first is not 0: what it gives up is within the clock's noise, and often holds most of the error.
SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)


@dataclass(frozen=True)
class Choice:
    layer: Layer
    scheme: Scheme | None  # None: float
    saving: float = 0.0  # in float multiply-adds
    noise: float = 0.0  # compares with that of the layer's other choices


Choices = tuple[Choice, ...]  # one for each layer


def choices_for(layer: Layer, weights: np.ndarray, moments: Sequence[Moments], smooth: bool) -> list[Choice]:
    """Those worth having, from the fastest to float. Each step buys less for its cost than the one before."""
    seen, choices = moments[0], [Choice(layer, None)]
    if not (all(np.isfinite(each.squares).all() for each in moments) and np.isfinite(weights).all()):
        return choices
    if layer.conv:
        choices.append(Choice(layer, Scheme(), conv_saving(seen, moments[1], weights), 1.0))
    else:
        noises = matmul_noises(seen, weights, smooth)
        choices += [
            Choice(layer, scheme, scheme.saving(seen, weights, bool(layer.norm)), noises[scheme]) for scheme in noises
        ]
    kept = [max(choices, key=lambda choice: (choice.saving, -choice.noise))]
    while kept[-1].scheme:
        slower = (choice for choice in choices if choice.saving < kept[-1].saving)
        kept.append(max(slower, key=lambda choice: _worth(kept[-1], choice)))
    return kept


def ranked_plans(choices: Sequence[Sequence[Choice]], errors: Mapping[Layer, float]) -> list[Choices]:
    """`errors` are what each layer's fastest choice alone does to the model's outputs. No plan is all float."""
    steps = [
        (errors[each[0].layer] / (each[0].noise or 1) * _worth(before, after), before.saving - after.saving, after)
        for each in choices
        for before, after in pairwise(each)
    ]
    steps.sort(key=lambda step: -step[0])
    lost, plans = list(accumulate(cost for _, cost, _ in steps)), []
    for share in SHARES if steps else ():
        taken = [after for (_, _, after), cost in zip(steps, lost, strict=True) if cost <= share * lost[-1]]
        plans.append(tuple({choice.layer: choice for choice in (*(each[0] for each in choices), *taken)}.values()))
    return list(dict.fromkeys(plans))


def fit_of(choice: Choice, weights: np.ndarray, moments: Sequence[Moments], unbiased: bool) -> dict[str, np.ndarray]:
    """Without the weights. `unbiased` puts the mean of their rounding error into the bias."""
    scheme, seen = choice.scheme, moments[0]
    assert scheme
    shift, factor = scheme.transform(seen, weights)
    fit = {} if scheme.dynamic else _qparams("", (seen.lows - shift) * factor, (seen.highs - shift) * factor)
    fit |= {"shift": shift} if scheme.centred else {}
    fit |= {"factor": factor} if scheme.strength else {}
    fit |= {"mean": seen.mean.astype(np.float32)} if unbiased else {}
    return fit | (_qparams("0 ", moments[1].lows, moments[1].highs) if choice.layer.conv else {})


def _worth(before: Choice, after: Choice) -> float:
    return (before.noise - after.noise) / (before.saving - after.saving)


def _qparams(prefix: str, lows: np.ndarray, highs: np.ndarray) -> dict[str, np.ndarray]:
    scale, zero = UINT8.spanning(*span(lows, highs)).parameters()
    return {f"{prefix}scale": scale, f"{prefix}zero": zero}

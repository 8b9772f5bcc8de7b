"""Causes in a dynamically quantized or a float16 model, which have no ranges to get wrong."""

from collections.abc import Mapping

from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.quant_model import QuantizerGroup
from qbisect.wording import span, tr
from qbisect_workers.graph.edits import HalfParams

Range = tuple[float, float]


def causes_of(evaluator: Evaluator, groups: Mapping[QuantizerGroup, float]) -> dict[QuantizerGroup, tuple[str, Range]]:
    """Each with the values that were seen there."""
    seen, causes = evaluator.extremes((group.head.tensor_id for group in groups), evaluator.samples.search), {}
    for group in groups:
        low, high = seen[group.head.tensor_id]
        overflows = isinstance(group.head.qparams, HalfParams) and max(-low, high) > HalfParams.LARGEST
        causes[group] = "clipping" if overflows else "rounding", (low, high)
    return causes


def fault_in_words(dialect: str, cause: str, seen: Range | None) -> str:
    if cause == "weights" or seen is None:
        return tr("Its constant values are rounded too coarsely.")
    if cause == "clipping":
        return tr("Values of {seen} overflow float16, which ends at 65504.", seen=span(seen))
    if dialect == "float16":
        return tr("float16 is too coarse for its values of {seen}.", seen=span(seen))
    return tr("Its values of {seen} share one 8-bit scale, whose steps are too coarse.", seen=span(seen))

"""Whether the float model is another checkpoint than the one that was quantized. Its scores alone may not show it."""

from qbisect.diagnose.premises import SAMPLES, Objection
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.model.lineage import plainly_rounded
from qbisect.model.pair import Pair, output_names
from qbisect.samples.split import spaced
from qbisect.wording import tr

LUCK = 4.0  # the errors of two roundings of a few layers can differ by so much; those of a whole model hardly differ


def other_checkpoint(evaluator: Evaluator, pair: Pair) -> Objection | None:
    alignment = pair.quant.alignment
    if not pair.quant.lost or pair.is_source or (pair.is_source is None and _beats_rounding(evaluator, pair)):
        return None
    return Objection(
        tr(
            "{quantized} was not made from {float}: {count} of its {total} weight tensors have other values.",
            quantized=pair.quantized_path.name,
            float=pair.float_path.name,
            count=len(pair.quant.lost),
            total=alignment.weights,
        ),
        tr(
            "If the float model was trained again, quantize it again. Else give the float model that was really "
            "quantized. After quantization-aware training, that is the one with the trained weights."
        ),
    )


def _beats_rounding(evaluator: Evaluator, pair: Pair) -> bool:
    """Weights that a tool fitted to this float model give its outputs better than its own weights do when rounded."""
    outputs = output_names(pair.float_model)
    reference = evaluator.whole(pair.float_model, outputs)
    plain = evaluator.whole(plainly_rounded(pair.float_model, pair.quant), outputs)
    theirs, rounded = evaluator.rows([FLOAT_MODEL, plain], spaced(evaluator.samples.search, 4 * SAMPLES), reference)
    return bool(theirs.noise.sum() <= rounded.noise.sum() * (LUCK if pair.quant.alignment.weights_found else 1))

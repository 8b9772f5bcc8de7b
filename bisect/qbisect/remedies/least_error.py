"""For each activation, the range with the least error: rounding and clipping together, where the values matter."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import attributes
from qbisect.model.layers import may_rescale
from qbisect.model.quant_model import Quantizer, QuantizerGroup, QuantModel
from qbisect.model.recipe import WIDE, Recipe, Span
from qbisect.model.revision import noting, revised
from qbisect.model.useful import ALL, possible_range, useful_ranges
from qbisect.remedies.protocol import Draft, Remedy, Stage
from qbisect.wording import tr
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.fits import Histograms

SAMPLES_IN_A_TASK = 8
# Ends are powers of this, so that two tensors with the same large values, as around a HardSwish, round them alike.
LADDER, RUNGS = 2**0.125, 48
HEADROOM = 2.5  # for values that the samples did not show, where there are steps to spare or such values are likely
UNSEEN = 3  # over the number of samples: the share by which the values of new samples are taken to be larger
SAME_RANGE = 1.5  # groups that moving ops join get one range if theirs are this close: it saves a rounding

Function = Callable[[np.ndarray], np.ndarray]
FUNCTIONS: Mapping[str, Callable[..., np.ndarray]] = {
    "Exp": lambda x: np.exp(np.minimum(x, 80)),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "Sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "Tanh": np.tanh,
}
CAUTIONS = ("4", "16", "256")  # how many times clipping counts
KEEP = "keep"  # the ranges that the model has, unless its values were rescaled


@dataclass(frozen=True)
class LeastError(Remedy):
    """It joins every round that makes new weights: rescaled tensors, and those in 16 bits, need ranges in any case."""

    name, cures, changes_weights, stage = "least_error", ("rounding", "clipping"), True, Stage.RANGES
    cautions: tuple[str, ...] = CAUTIONS

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        return LeastError(CAUTIONS if self.name in names else ()) if remakes else None

    def choices(self) -> Sequence[str | None]:
        return *self.cautions, KEEP

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        (choice,), ranges = (
            recipe.choices(self.name),
            Ranges(draft.evaluator, draft.samples, draft.backend.fixed_ranges(draft.quant), draft.rescaled),
        )
        if choice != KEEP or draft.rescaled:
            draft = draft.on(ranges.quant(float(CAUTIONS[-1] if choice == KEEP else choice)))
        return replace(draft, wide=ranges.wide)

    def done(self, name: str) -> str:
        return tr("The plan gives it the range with the least error on the samples.")


@dataclass(frozen=True, eq=False)
class Ranges:
    evaluator: Evaluator
    samples: tuple[str, ...]
    fixed: Collection[str]  # the tensor ids whose range the target sets itself
    rescaled: Collection[str]

    def quant(self, caution: float) -> QuantModel:
        """Clipping counts `caution` times: large values often matter more than their share of the power."""
        quant, spans = self.evaluator.quant, {}
        for quantizer in self._quantizers:
            values, counts = self._histograms[quantizer.tensor_id]
            effect = _function_behind(quant, quantizer.tensor_id)
            roomy = quantizer.qparams.bits >= WIDE or self._is_barely_seen(quantizer)
            spans[quantizer.tensor_id] = (
                self.wide[quantizer.tensor_id] if roomy else _best(quantizer.qparams, values, counts, caution, effect)
            )
        qparams_by_id: dict[str, QuantParams] = {}
        for group in quant.groups:
            if all(quantizer.tensor_id in spans for quantizer in group.quantizers):
                new = _in_step(group, spans)
                qparams_by_id |= new if all(self._stays_within(q, new[q.tensor_id]) for q in group.quantizers) else {}
        for linked in quant.linked_quantizers:
            qparams_by_id |= self._shared(
                [q for q in linked if q.tensor_id in qparams_by_id and q.qparams.bits < WIDE], qparams_by_id
            )
        return noting(revised(quant, {}, qparams_by_id), LeastError.name, qparams_by_id)

    @cached_property
    def wide(self) -> dict[str, Span]:
        """The range in 16 bits of each activation."""
        spans = {}
        for name, (values, _) in self._histograms.items():
            if values.any():
                (low, high), seen = self._bounds(name), (min(values.min(), 0), max(values.max(), 0))
                spans[name] = float(max(seen[0] * HEADROOM, low)), float(min(seen[1] * HEADROOM, high))
        return spans

    @cached_property
    def _quantizers(self) -> list[Quantizer]:
        return [q for q in self._candidates if self._histograms[q.tensor_id][0].any()]

    @cached_property
    def _candidates(self) -> list[Quantizer]:
        """The grid of a model's input is often that of its sensor, and stays. So does one that a repair chose."""
        quant, moving = self.evaluator.quant, ("Identity", "Transpose")
        kept = {*self.fixed, *quant.applied.spans}
        free = (
            q for q in quant.quantizers if not (q.constant or q.frozen or q.tensor_id in kept or q.qparams.scales[1:])
        )
        return [
            q for q in free if quant.topology.origin(q.tensor_id, moving) in quant.topology.producers
        ] * may_rescale(quant)

    @cached_property
    def _useful(self) -> dict[str, Span]:
        return useful_ranges(self.evaluator.quant.graph.graph)

    def _is_barely_seen(self, quantizer: Quantizer) -> bool:
        """Behind a global pool, a sample shows one value of each channel. Once equalised, any new one may clip."""
        quant = self.evaluator.quant
        pooled = set((quant.topology.shape(quantizer.tensor_id) or ())[2:]) == {1}
        return pooled and quantizer.tensor_id in self.rescaled

    def _shared(self, linked: Sequence[Quantizer], qparams_by_id: Mapping[str, QuantParams]) -> dict[str, QuantParams]:
        """One grid for as many as are near the widest, then for those near the widest of the rest."""
        shared: dict[str, QuantParams] = {}
        while rest := [quantizer for quantizer in linked if quantizer.tensor_id not in shared]:
            first = max(rest, key=lambda quantizer: qparams_by_id[quantizer.tensor_id].step)
            widest = shared[first.tensor_id] = qparams_by_id[first.tensor_id]
            for quantizer in rest:
                own = qparams_by_id[quantizer.tensor_id]
                room = (SAME_RANGE - 1) * np.ptp(own.bounds)
                near = own.dtype == widest.dtype and np.abs(np.subtract(own.bounds, widest.bounds)).sum() <= room
                covered = own.bounds[0] >= widest.bounds[0] - own.step and own.bounds[1] <= widest.bounds[1] + own.step
                if near and covered and self._stays_within(quantizer, widest):
                    shared[quantizer.tensor_id] = widest
        return shared

    def _stays_within(self, quantizer: Quantizer, qparams: QuantParams) -> bool:
        """Whether a grid reaches no further past the Relu or Clip before it than the old one did."""
        floor, ceiling = possible_range(self.evaluator.quant.topology, quantizer.tensor_id)
        (low, high), (old_low, old_high) = qparams.bounds, quantizer.qparams.bounds
        return high <= max(ceiling, old_high) + qparams.step / 2 and (
            old_low < floor or low >= floor - qparams.step / 2
        )

    def _bounds(self, name: str) -> Span:
        """A range may stand for the Relu or Clip before it, so it never grows past that."""
        (low, high), (floor, ceiling) = self._useful.get(name, ALL), possible_range(self.evaluator.quant.topology, name)
        return (max(low, floor), min(high, ceiling)) if max(low, floor) < min(high, ceiling) else (floor, ceiling)

    @cached_property
    def _histograms(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Values beyond the useful range are moved to its ends."""
        evaluator, samples = self.evaluator, self.samples
        tensor_ids = tuple(quantizer.tensor_id for quantizer in self._candidates)
        shares = (samples[first : first + SAMPLES_IN_A_TASK] for first in range(0, len(samples), SAMPLES_IN_A_TASK))
        found = evaluator.executor.perform(
            [Histograms(evaluator.subject, some, tensor_ids) for some in shares], SAMPLES_IN_A_TASK
        )
        histograms, growth = {}, 1 + UNSEEN / len(samples)
        for name in tensor_ids:
            values, counts = np.concatenate([each[name] for each in found], axis=1)
            values, places = np.unique(np.clip(values * growth, *self._bounds(name)), return_inverse=True)
            histograms[name] = values, np.bincount(places, counts)
        return histograms


def _function_behind(quant: QuantModel, tensor_id: str) -> Function:
    """The activation function that alone reads a tensor, or else the identity. Errors count as they come out of it."""
    topology, readers = quant.topology, quant.topology.readers[tensor_id]
    gates = [node for node in readers if node.op_type in FUNCTIONS]
    if len(gates) == 1:
        gate = partial(FUNCTIONS[gates[0].op_type], **attributes(gates[0]))
        others = [(node.op_type, {*node.input}) for node in readers if node is not gates[0]]
        if not others:
            return gate
        if others == [("Mul", {tensor_id, gates[0].output[0]})] and len(topology.readers[gates[0].output[0]]) == 1:
            return lambda x: x * gate(x)
    return lambda x: x


def _best(qparams: QuantParams, values: np.ndarray, counts: np.ndarray, caution: float, effect: Function) -> Span:
    def side(sign: int | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the range may end, and the error of clipping there."""
        if (top := (sign * values).max()) <= 0:
            return np.zeros(1), np.zeros(1)
        ends = np.minimum(LADDER ** (np.ceil(np.log(top) / np.log(LADDER)) - np.arange(RUNGS)), top)
        clipped = sign * np.minimum(sign * values, ends[:, None])
        return ends, caution * np.square(effect(values) - effect(clipped)) @ counts

    slopes = (effect(values + 1e-3) - effect(values - 1e-3)) / 2e-3
    rounded = (counts * slopes**2)[values != 0].sum() / 12 / (2**qparams.bits - 1) ** 2
    if qparams.symmetric:
        ends, clipped = side(np.sign(values))
        end = ends[np.argmin(clipped + rounded * (2 * ends) ** 2)]
        return -end, end
    (lows, below), (highs, above) = side(-1), side(1)
    errors = below[:, None] + above + rounded * (lows[:, None] + highs) ** 2
    low, high = np.unravel_index(errors.argmin(), errors.shape)
    return -lows[low], highs[high]


def _in_step(group: QuantizerGroup, spans: Mapping[str, Span]) -> dict[str, QuantParams]:
    """Quantizers that had one grid keep one, and all of a group's steps change by one factor."""
    alike = defaultdict(list)
    for quantizer in group.quantizers:
        alike[quantizer.qparams].append(spans[quantizer.tensor_id])
    needed = {
        qparams: qparams.holding(min(low for low, _ in own), max(high for _, high in own))
        for qparams, own in alike.items()
    }
    if not all(0 < qparams.step < np.inf for qparams in alike):
        return {quantizer.tensor_id: needed[quantizer.qparams] for quantizer in group.quantizers}
    factor = max(new.step / old.step for old, new in needed.items())
    return {
        q.tensor_id: replace(needed[q.qparams], scales=(float(np.float32(q.qparams.step * factor)),))
        for q in group.quantizers
    }

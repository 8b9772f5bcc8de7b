"""The remedies that only hb_mapper has."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, cast

import numpy as np

from qbisect.backends.horizon.compiler import Compiler
from qbisect.backends.horizon.offsets import Linked, candidates, with_offsets
from qbisect.backends.horizon.restructuring import is_pinned, plain
from qbisect.backends.horizon.splits import Form, Split, splittable, with_splits
from qbisect.backends.protocols import Backend
from qbisect.diagnose.findings import Findings
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Format, Recipe, Step
from qbisect.model.revision import noting
from qbisect.remedies.equalising import Equalise, channel_spreads
from qbisect.remedies.protocol import Draft, Move, Remedy, Stage, preview_samples
from qbisect.wording import tr

if TYPE_CHECKING:
    from qbisect.backends.horizon.backend import HbMapper


class Pinning(Remedy):
    """A model with new weights ships as a calibrated one, in the plain form that the other remedies can change."""

    name, stage = "pinned", Stage.PREPARE

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        return self if remakes else None

    def choices(self) -> Sequence[str | None]:
        return ("",)

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        backend = cast("HbMapper", draft.backend)
        if draft.quant.is_qdq:
            return draft
        int16_outputs = backend.chip.has_int16 and not backend.reads_integers
        return draft.on(plain(draft.quant, backend.float_model, backend.chip, int16_outputs))

    def done(self, name: str) -> str:
        return ""


@dataclass(frozen=True)
class Gates(Remedy):
    """A HardSwish or SiLU as `x * gate(x)`, so that its channels can be equalised."""

    name, cures, changes_weights, stage = "gates", ("rounding",), True, Stage.REWRITE
    form: ClassVar[Form] = Split.as_gate
    more_passes: ClassVar[int] = 0  # over the tensor
    most_even: float = 1.0  # the range of a typical channel over the widest, up to which a split may gain

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        if not (super().in_round(names, remakes) and Equalise.name in names):
            return None
        return replace(self, most_even=1 / 3 if Asymmetric.name in names else 1)  # a split rounds once more

    def propose(self, findings: Findings, backend: Backend) -> list[Move]:
        quant, found = findings.evaluator.quant, splittable(findings.evaluator.quant)
        outputs, samples = [around[1] for around in found.values()], preview_samples(findings.evaluator.samples)
        spreads, rules = (
            channel_spreads(findings.evaluator, outputs, samples) if found else {},
            cast("HbMapper", backend).rules(quant),
        )

        def evenness(tensor_id: str) -> float:
            ranges = np.abs(spreads[tensor_id][:, :2]).max(axis=(0, 1))
            return np.exp(np.log(ranges[ranges > 0] / ranges.max()).mean()) if ranges.any() else 1

        def move(node: str, around: Sequence[str]) -> Move:
            recipe = Recipe.of((Format(each, self.name) for each in around), [Step(self.name, node)])
            cost, more = rules.split_cost(around[0]), rules.pass_cost(around[: self.more_passes])
            return Move(recipe, cost + more, shared={node: cost}, precedes=True)

        return [move(node, around) for node, around in found.items() if evenness(around[1]) <= self.most_even]

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        around = {node: ids for node, ids in splittable(draft.quant).items() if node in recipe.choices(self.name)}
        quant = with_splits(draft.quant, cast("HbMapper", draft.backend).float_model, around, type(self).form)
        return draft.on(noting(quant, self.name, (each for ids in around.values() for each in ids)))

    def done(self, name: str) -> str:
        return tr(
            "The plan computes this activation's gate with a copy of its Conv, so that its channels can be scaled."
        )


class Dips(Gates):
    """The same as `Relu(x) + dip(x)`, which can be asymmetric too. Where a plan has both, the dip counts."""

    name, form, more_passes = "dips", Split.as_dip, 2

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        return super().in_round(names, remakes) if Asymmetric.name in names else None

    def done(self, name: str) -> str:
        return tr("The plan computes this activation as a Relu and a small rest, so that its channels can be scaled.")


class Asymmetric(Remedy):
    """uint8 with a zero point. It is free, but for a tensor that a Conv pads: that one is a move."""

    name, cures, changes_weights, stage = "asymmetric", ("rounding",), True, Stage.REWRITE

    def choices(self) -> Sequence[str | None]:
        return ("",)

    def propose(self, findings: Findings, backend: Backend) -> list[Move]:
        quant = findings.evaluator.quant
        return [
            Move(
                Recipe.of((Format(q.tensor_id, self.name) for q in linked), [Step(self.name, linked[0].tensor)]),
                cast("HbMapper", backend).rules(quant).pass_cost(padded),
            )
            for linked, padded in self._candidates(quant, backend)
            if padded
        ]

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        asked, found = recipe.choices(self.name), self._candidates(draft.quant, draft.backend)
        chosen = [linked for linked, padded in found if not padded or linked[0].tensor in asked]
        tensor_ids = [quantizer.tensor_id for linked in chosen for quantizer in linked]
        quant = noting(with_offsets(draft.quant, chosen), self.name, tensor_ids)
        return replace(draft.on(quant), rescaled=draft.rescaled.union(tensor_ids)) if chosen else draft

    def done(self, name: str) -> str:
        return tr("The plan gives it an asymmetric range, with the offset in the layers around it.")

    def _candidates(self, quant: QuantModel, backend: Backend) -> list[tuple[Linked, set[str]]]:
        return list(candidates(quant)) if is_pinned(quant) and cast("HbMapper", backend).chip.has_int16 else []


class Settings(Remedy):
    """Other settings for hb_mapper's own calibration. A model with new weights is not calibrated again."""

    name, changes_weights = "settings", True  # one of them corrects the biases

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        return None if remakes else super().in_round(names, remakes)

    def choices(self) -> Sequence[str | None]:
        return ("",)

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        return draft.on(draft.toolchain.recalibrated(draft.quant)) if isinstance(draft.toolchain, Compiler) else draft

    def done(self, name: str) -> str:
        return tr("The plan calibrates with other settings.")

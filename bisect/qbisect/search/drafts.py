"""From a recipe to its model. Each step is applied once, whichever recipes share it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from threading import Lock

from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe, Span
from qbisect.remedies.protocol import Draft, Remedy, Stage


class Drafts:
    def __init__(self, given: Draft, remedies: Sequence[Remedy]) -> None:
        self.given, self._remedies = given, sorted(remedies, key=lambda remedy: remedy.stage)
        self._made: dict[Hashable, Draft] = {}
        self._locks: dict[Hashable, Lock] = {}

    def of(self, recipe: Recipe, preview: bool = False) -> tuple[Draft, Recipe]:
        """The model with the recipe's steps, and the formats that are left to set on it."""
        draft = self.given
        for remedy in self._remedies:
            if steps := recipe.steps_of(remedy.name):
                fits = remedy.stage == Stage.FIT
                if preview and remedy.stage >= Stage.RESCALE:
                    draft = self._applied(_for_previews, draft, Recipe(), False)
                own = Recipe(_formats(draft, recipe).formats if fits and not preview else frozenset(), steps)
                draft = self._applied(
                    remedy.preview if fits and preview else remedy.apply, draft, own, fits and not preview
                )
        return draft, _formats(draft, recipe)

    def fits(self, recipe: Recipe) -> bool:
        return self.before(Stage.FIT, recipe) != recipe

    def before(self, stage: Stage, recipe: Recipe) -> Recipe:
        later = {remedy.name for remedy in self._remedies if remedy.stage >= stage}
        return Recipe.of(recipe.formats, (step for step in recipe.steps if step.remedy not in later))

    def _applied(self, apply: Callable[[Draft, Recipe], Draft], draft: Draft, own: Recipe, is_long: bool) -> Draft:
        own = Recipe.of((each for each in own.formats if not each.guard), own.steps)  # a guard changes no value
        key = apply, draft, own
        # Two threads that want one long step both ask for its tasks. Those run once, as urgently as either needs them.
        with nullcontext() if is_long else self._locks.setdefault(key, Lock()):
            if key not in self._made:
                made = apply(draft, own)
                if made.quant is not draft.quant:
                    applied = Recipe.union([made.quant.applied, Recipe(steps=own.steps)])
                    made = made.on(replace(made.quant, applied=applied))
                self._made.setdefault(key, made)
        return self._made[key]


def _for_previews(draft: Draft, _: Recipe) -> Draft:
    previewed = replace(draft, is_preview=True)
    return draft if previewed.samples == draft.samples else previewed


def _formats(draft: Draft, recipe: Recipe) -> Recipe:
    return _with_ranges(draft.quant, recipe.asked, draft.wide) if draft.wide else recipe.asked


def _with_ranges(quant: QuantModel, recipe: Recipe, wide: Mapping[str, Span]) -> Recipe:
    """Each tensor in 16 bits gets its measured range. Those of a group that had the same qparams keep them alike."""
    raised = {each for each in recipe.formats if each.bits == WIDE and each.tensor_id in quant.by_id}
    ids, formats = {each.tensor_id for each in raised if each.tensor_id in wide}, set(recipe.formats)
    linked = {q.tensor_id: group.quantizers for group in quant.groups for q in group.quantizers}
    for each in (each for each in raised if not each.span and each.tensor_id in wide):
        qparams = quant.by_id[each.tensor_id].qparams
        alike = (wide[q.tensor_id] for q in linked[each.tensor_id] if q.tensor_id in ids and q.qparams == qparams)
        lows, highs = zip(*alike, strict=True)
        formats.remove(each)
        formats.add(replace(each, span=(min(lows), max(highs))))
    return Recipe.of(formats)

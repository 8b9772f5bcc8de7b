"""From a float model and its samples to the plans, and from a plan to a model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby

import numpy as np

from qbisect.backends.cpu.choices import Choice, Choices, choices_for, fit_of, ranked_plans
from qbisect.backends.cpu.schemes import Moments
from qbisect.backends.cpu.source import Source
from qbisect.evaluate.evaluator import Evaluator
from qbisect.remedies.user_overrides import matching
from qbisect.samples.split import spaced
from qbisect_workers.fitting.layers import MOST_INPUTS
from qbisect_workers.graph.cpu_layers import Layer, find_layers, linear_maps
from qbisect_workers.graph.cpu_weights import Fit, with_weights
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.blobs import pack
from qbisect_workers.tasks.cpu import ChannelMoments, Gptq, Int8Alone
from qbisect_workers.tasks.probes import Probe, Whole
from qbisect_workers.tasks.worker import Subject

PROBED = 8  # samples
GRAM_VALUES = 2**25  # that one task may hold


@dataclass(frozen=True, eq=False)
class Builder:
    evaluator: Evaluator
    reference: Probe  # the user's float model
    source: Source
    fitted: bool  # whether it may smooth the inputs, spread the weights' rounding errors and correct the biases
    keep_float: Sequence[str] = ()  # patterns of nodes
    _spread_fits: dict[Choice, Fit] = field(default_factory=dict)

    @cached_property
    def layers(self) -> list[Layer]:
        """Not those behind the tensors that are compared, as nothing would measure their error."""
        return [layer for layer in find_layers(self.source.model.graph) if self.source.compared >= {*layer.nodes}]

    @property
    def most_saving(self) -> float:
        return sum(each[0].saving for each in self._choices)

    @cached_property
    def plans(self) -> list[Choices]:
        fastest = [each[0] for each in self._choices if each[0].scheme]
        probes = [Int8Alone(self._subject, choice.layer, self._blob(choice)) for choice in fastest]
        # To rank the layers, a decoder's sequence runs in one piece: each piece would read all the weights again.
        evaluator = self.evaluator.with_samples(replace(self.evaluator.samples, decoder=None))
        rows = evaluator.rows(probes, spaced(self.evaluator.samples.search, PROBED), self.reference)
        losses = (float(self.evaluator.metric.loss(each).sum()) for each in rows)
        return ranked_plans(self._choices, {choice.layer: loss for choice, loss in zip(fastest, losses, strict=True)})

    def fits(self, plan: Choices, quick: bool = False) -> dict[Layer, Fit]:
        """`quick` rounds each weight to the nearest code. The nodes are the same, and so is their time."""
        chosen, known = [choice for choice in plan if choice.scheme], {} if quick else self._spread_fits
        if self.fitted and not quick and (new := [c for c in chosen if c not in known and self._can_spread(c.layer)]):
            self._spread(new)
        graph = self.source.model.graph
        return {c.layer: known.get(c) or with_weights(self._fit(c), linear_maps(graph, c.layer)) for c in chosen}

    def probe(self, plan: Choices, quick: bool = False) -> Whole:
        """The model is made again when a worker needs it, so that many of them do not fill the memory."""
        blob = self.evaluator.catalog.add_lazily(lambda: self.source.measured(self.fits(plan, quick)))
        return Whole(blob, self.source.outputs, as_written=False)

    @cached_property
    def _choices(self) -> list[list[Choice]]:
        return [
            [Choice(layer, None)]
            if layer not in self._moments
            else choices_for(layer, *self._facts(layer), self.fitted)
            for layer in self.layers
        ]

    @cached_property
    def _subject(self) -> Subject:
        return Subject(
            self.evaluator.catalog.add_lazily(lambda: self.source.measured({})), self.evaluator.catalog.add(pack({}))
        )

    @cached_property
    def _moments(self) -> dict[Layer, list[Moments]]:
        """Of the tensors whose ranges a layer needs. Not for one that is to stay in float, or that no sample runs."""
        free = [layer for layer in self.layers if not matching(layer.all_nodes, self.keep_float)]
        tensors = tuple(
            dict.fromkeys((name, layer.axis) for layer in free for names in _watched(layer) for name in names)
        )
        samples = (*self.evaluator.samples.search, *self.evaluator.samples.steps)
        surveys = self.evaluator.executor.perform([ChannelMoments(self._subject, s, tensors) for s in samples])

        def tables(names: Sequence[str], axis: int) -> list[np.ndarray]:
            found = (survey.get(f"{axis} {name}") for survey in surveys for name in names)
            return [table for table in found if table is not None and table[-1].all()]

        seen = {layer: [tables(names, layer.axis) for names in _watched(layer)] for layer in free}
        return {layer: [Moments(*np.stack(each, 1)) for each in own] for layer, own in seen.items() if all(own)}

    def _facts(self, layer: Layer) -> tuple[np.ndarray, list[Moments]]:
        return np.hstack([matrix for matrix, _ in linear_maps(self.source.model.graph, layer)]), self._moments[layer]

    def _fit(self, choice: Choice) -> Fit:
        return fit_of(choice, *self._facts(choice.layer), self.fitted)

    def _blob(self, choice: Choice) -> str:
        return self.evaluator.catalog.add(pack(self._fit(choice)))

    def _channels(self, layer: Layer) -> int:
        return self._moments[layer][0].lows.shape[1]

    def _can_spread(self, layer: Layer) -> bool:
        """Not a Conv whose kernel is larger than 1 by 1."""
        return len(self._facts(layer)[0]) == self._channels(layer) <= MOST_INPUTS

    def _spread(self, choices: Sequence[Choice]) -> None:
        """Each task runs the float model on all samples, so there are as few as memory and the workers allow."""
        ends = list(accumulate(self._channels(choice.layer) ** 2 for choice in choices))
        most = min(GRAM_VALUES, math.ceil(ends[-1] / self.evaluator.executor.pool.size))
        runs = groupby(zip(choices, ends, strict=True), lambda pair: (pair[1] - 1) // most)
        groups = [[choice for choice, _ in run] for _, run in runs]
        samples = self.evaluator.samples.search
        tasks = [Gptq(self._subject, samples, tuple((c.layer, self._blob(c)) for c in g)) for g in groups]
        for group, arrays in zip(groups, self.evaluator.executor.perform(tasks, len(samples)), strict=True):
            for index, choice in enumerate(group):
                own = {key.partition(":")[2]: values for key, values in arrays.items() if key.startswith(f"{index}:")}
                self._spread_fits[choice] = own


def _watched(layer: Layer) -> list[list[str]]:
    """A layer's input and a Conv's output, each with its name in all the layer's copies."""
    inputs, outputs = [copy.input for copy in layer.copies], [copy.outputs[0] for copy in layer.copies]
    return [inputs, outputs] if layer.conv else [inputs]

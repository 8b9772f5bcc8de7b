"""A quantized model on the workers, with its samples and its metric: what the search asks its questions of."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.intervals import draws
from qbisect.evaluate.sequences import PaddingTraces, sequence_axes
from qbisect.evaluate.shares import Average, mean_share
from qbisect.evaluate.usefulness import Usefulness, copies_of_inputs
from qbisect.metrics.parts import Part, find_parts
from qbisect.metrics.scoring import Metric, Rows, Scorer
from qbisect.metrics.useful import useful_parts
from qbisect.model.graphs import copy_of, showing
from qbisect.model.pair import output_names
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.samples.split import Split, spaced
from qbisect.wording import tr
from qbisect_workers.graph.weights import Stored, lean
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.blobs import Catalog, pack
from qbisect_workers.tasks.padding import Padding
from qbisect_workers.tasks.probes import Probe, Scoring, Simulated, Whole
from qbisect_workers.tasks.probes import Scorer as RowMaker
from qbisect_workers.tasks.surveys import Channels, Extremes
from qbisect_workers.tasks.worker import Subject

GLANCE = -1
EFFORTS = {GLANCE: 2, 0: 4, 1: 12}  # samples for a probe: where little is at stake, as a rule, and for a close call
SURVEYED, FOR_USEFULNESS = 8, 16
FLOAT_MODEL = Simulated()


@dataclass(frozen=True, eq=False)
class Evaluator:
    executor: CachedExecutor
    catalog: Catalog
    quant: QuantModel
    samples: Split
    metric: Metric

    @cached_property
    def subject(self) -> Subject:
        graph, swaps = lean(copy_of(self.quant.graph)).SerializeToString(), pack(Stored.of(self.quant.swaps).in_brief())
        return Subject(self.catalog.add(graph), self.catalog.add(swaps))

    @cached_property
    def padding(self) -> Padding:
        mask = self.samples.mask
        if mask is None:
            return Padding()
        masked, some = self.samples.masked, spaced(self.samples.search, SURVEYED)
        traces = self.executor.perform([PaddingTraces(self.subject, sample, mask, masked) for sample in some])
        axes = tuple(sequence_axes(traces, index) for index in range(len(self.quant.graph.graph.output)))
        return Padding(mask, axes, "embedding" in (self.metric.task, self.metric.tells)) if any(axes) else Padding()

    @cached_property
    def scorer(self) -> Scorer:
        names, some = output_names(self.quant.graph), spaced(self.samples.search, SURVEYED)
        surveys = self.executor.perform([Channels(self.subject, sample, self.padding) for sample in some])
        varied = any(len(shapes) > 1 for shapes in self.samples.shapes.values())
        shapes = [self.quant.topology.shape(name) or (None, None) for name in names]
        open_axes = {
            (i, axis) for i, shape in enumerate(shapes) for axis in (1, -1) if varied and shape[1:] and not shape[axis]
        }
        for index, axes in enumerate(self.padding.axes):
            open_axes |= {(index, at) for axis in axes for at in (axis, axis - len(shapes[index]))}
        parts = find_parts(names, surveys, open_axes)
        return Scorer(self.metric, self._useful(parts))

    @property
    def notes(self) -> list[str]:
        """Where the scores leave something out."""
        notes = [
            tr(
                "{part} is mostly a constant offset or a copy of an input. Only the rest counts as signal, so it "
                "scores {lower:.1f} dB under its plain SQNR.",
                part=part.label,
                lower=-10 * np.log10(part.useful),
            )
            for part in self.scorer.parts
            if part.useful < 1 and self.metric.useful_only
        ]
        if self.padding.mask:
            notes.append(tr("Padding, where {mask} is 0, does not count in any score.", mask=self.padding.mask))
        return notes

    @cached_property
    def int8(self) -> Rows:
        return self.rows([self.simulated(Recipe())])[0]

    def on(self, quant: QuantModel) -> "Evaluator":
        """For a changed model with the same float outputs."""
        return self if quant is self.quant else self._keeping(replace(self, quant=quant), "padding", "scorer")

    def with_samples(self, samples: Split) -> "Evaluator":
        return self._keeping(replace(self, samples=samples), "padding", "scorer", "subject")

    def draws(self, samples: Sequence[str]) -> np.ndarray:
        """A bootstrap of these samples, in which near copies count as one."""
        return draws(len(samples), scenes=[self.samples.scenes[sample] for sample in samples])

    def simulated(self, recipe: Recipe) -> Probe:
        return Simulated(self.quant.edits(recipe))

    def whole(self, model: onnx.ModelProto, outputs: Sequence[str] | None = None, as_written: bool = True) -> Whole:
        """A probe that runs a model as it is. Its outputs have the quantized model's names, unless others are given."""
        outputs = tuple(outputs or output_names(self.quant.graph))
        shown = model if set(outputs) == set(output_names(model)) else showing(model, outputs)
        return Whole(self.catalog.add(shown.SerializeToString()), outputs, as_written=as_written)

    def scoring(self, scorer: RowMaker, reference: Probe, beside: Probe | None = None) -> Scoring:
        return Scoring(self.subject, scorer, reference, beside, self.padding, self.samples.stream, self.samples.decoder)

    def rows(
        self,
        probes: Sequence[Probe],
        samples: Sequence[str] | None = None,
        reference: Probe = FLOAT_MODEL,
    ) -> list[Rows]:
        """Each probe's statistics, by default on the search's samples."""
        return self._rows(self.scorer, probes, samples or self.samples.search, reference)

    def probed(self, probes: Sequence[Probe], effort: int = 0, beside: Probe | None = None) -> list[Rows]:
        """On a few samples, and good for the loss alone. The overlap is with the error of `beside`."""
        scorer = replace(self.scorer, metric=self.metric.for_loss())
        return self._rows(scorer, probes, self.few(effort), FLOAT_MODEL, beside)

    def share(self, rows: Rows) -> float:
        """A model's loss on all search samples, as a share of the quantized model's."""
        return float(self.metric.loss(rows).sum() / (self.metric.loss(self.int8).sum() or 1))

    def few(self, effort: int = 0) -> list[str]:
        """The samples that a probe runs on. A stream must run through all of them anyway."""
        count = None if self.samples.stream else EFFORTS[effort]
        return [self.samples.search[index] for index in self._by_use[:count]]

    def estimate(self, rows: Rows, average: Average = mean_share) -> float:
        """The same share, from the rows of a few samples."""
        losses = self.metric.loss(self.int8)
        return average(self.metric.loss(rows), losses[self._by_use[: len(rows)]], losses.mean())

    def errors(self, probes: Sequence[Probe], effort: int = 0) -> list[float]:
        return [self.estimate(rows) for rows in self.probed(probes, effort)]

    def extremes(self, tensors: Iterable[str], samples: Sequence[str]) -> dict[str, tuple[float, float]]:
        """The lowest and the highest float value of each tensor."""
        names = tuple(sorted(set(tensors)))
        if not names:
            return {}
        surveys = self.executor.perform([Extremes(self.subject, sample, names) for sample in samples])
        lows, highs = np.stack([survey["extremes"] for survey in surveys]).T
        return {name: (low.min().item(), high.max().item()) for name, low, high in zip(names, lows, highs, strict=True)}

    def _rows(
        self,
        scorer: Scorer,
        probes: Sequence[Probe],
        samples: Sequence[str],
        reference: Probe,
        beside: Probe | None = None,
    ) -> list[Rows]:
        tables = self.executor.measure(self.scoring(scorer, reference, beside), probes, samples)
        return [scorer.rows(table) for table in tables]

    def _keeping(self, other: "Evaluator", *names: str) -> "Evaluator":
        vars(other).update({name: getattr(self, name) for name in names})  # where cached_property stores them
        return other

    def _useful(self, parts: tuple[Part, ...]) -> tuple[Part, ...]:
        """A state is meant to last, so what it keeps from step to step is signal."""
        states = dict(self.samples.feedback)
        inputs = [value.name for value in self.quant.graph.graph.input if value.name not in states.values()]
        some = spaced(list(dict.fromkeys(self.samples.search)), FOR_USEFULNESS)
        task = Usefulness(self.subject, some, self.padding, parts, copies_of_inputs(self.quant, inputs))
        shares = self.executor.perform([task], len(some))[0]["shares"].tolist()
        return useful_parts(parts, (1 if p.output in states else share for p, share in zip(parts, shares, strict=True)))

    @cached_property
    def _by_use(self) -> np.ndarray:
        """Samples in the order in which probes take them: first a spread of the noisier half, which holds the loss."""
        noisiest = np.argsort(-self.metric.loss(self.int8), kind="stable")
        stride = max(len(noisiest) // (2 * EFFORTS[0]), 1)
        first = noisiest[::stride][: EFFORTS[0]]
        return np.concatenate([first, noisiest[~np.isin(noisiest, first)]])

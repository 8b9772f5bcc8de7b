"""A job's inputs, read and checked. Bad input is refused here, before the search starts or a result is written."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from qbisect.backends import Backend, backend_named
from qbisect.backends.horizon.build import Build, find_build
from qbisect.backends.horizon.config import MODEL, HbConfig
from qbisect.backends.horizon.first_build import build_first
from qbisect.backends.horizon.rewriting import REWRITTEN_MODEL
from qbisect.errors import InputError
from qbisect.evaluate.task import open_task
from qbisect.inputs.feeds import open_samples
from qbisect.inputs.first_quantization import quantize_first
from qbisect.inputs.models import build_notes, open_pair, originals
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.metrics import metric_named
from qbisect.metrics.scoring import Metric
from qbisect.metrics.truth import Truth
from qbisect.model.pair import Pair
from qbisect.remedies import Remedy, remedies_named, rounds_named
from qbisect.remedies.protocol import Move
from qbisect.remedies.user_overrides import UserOverrides
from qbisect.samples.split import Split
from qbisect_workers.tasks.blobs import Catalog, unpack


@dataclass(frozen=True, eq=False)
class Inputs:
    job: Job
    pair: Pair
    floats: dict[str, onnx.ModelProto]  # by file name: the models that the unquantized quantized model must agree with
    build: Build | None
    catalog: Catalog
    samples: Split
    metric: Metric
    backend: Backend
    remedies: tuple[Remedy, ...]  # of this round of search
    later_rounds: tuple[frozenset[str], ...]
    notes: tuple[str, ...]
    truth: Truth | None
    user_moves: tuple[Move, ...]  # the user's own plan, which is measured in place of a search

    @property
    def config(self) -> HbConfig | None:
        return self.build.config if self.build else None

    @property
    def user_files(self) -> list[Path]:
        """Those that could lie in the output folder under the name of a result."""
        built_from = [self.config.path, *self.config.paths(MODEL, "onnx_model")] if self.config else []
        return [*filter(None, (self.job.float_model, self.job.quantized_model, self.job.labels)), *built_from]

    def next_round(self, builds_used: int) -> "Inputs":
        """With more remedies. A number of builds that the user gave is for all rounds together."""
        names, *later = self.later_rounds
        builds = self.job.builds - builds_used * ("builds" in self.job.model_fields_set)
        backend = self.backend.for_job(self.job.model_copy(update={"remedies": names, "builds": builds}), self.pair)
        return replace(self, backend=backend, remedies=remedies_named(names), later_rounds=tuple(later))


def open_inputs(job: Job, user_overrides: UserOverrides | None = None) -> Inputs:
    metric, (remedies, *later), catalog = metric_named(job.metric), rounds_named(job.asked_remedies), Catalog()
    pair, build = _open_models(job)
    config = build.config if build else None
    if not pair.quant.calibrated and job.target not in (None, "ort", "cpu"):
        raise InputError(f"--target {job.target}: this model has no fixed ranges. Quantize it statically first.")
    backend = backend_named(job.target or ("ort" if pair.quant.is_qdq else config.compiler if config else "hb_mapper"))
    backend = backend.for_job(job.model_copy(update={"remedies": remedies}), pair)
    if job.max_latency and not backend.has_latency:
        raise InputError(
            f"--max-latency: qbisect cannot tell the latency for --target {backend.name}. "
            "Leave it out, or give --target cpu or hb_mapper."
        )

    split, labelled = open_samples(job, pair.float_model, pair.quant.graph, config, catalog)
    pair = pair.sized_for(split.shapes)
    metric.check(_first_outputs(pair, split, catalog))
    task = open_task(job, metric, pair, catalog, split, labelled)
    inputs = Inputs(
        job=job,
        pair=pair,
        floats={pair.float_path.name: pair.float_model} | originals(job, build, pair),
        build=build,
        catalog=catalog,
        samples=split,
        metric=task.metric,
        backend=backend,
        remedies=remedies_named(remedies),
        later_rounds=tuple(later),
        notes=(*split.notes, *task.notes, *build_notes(job, build, pair)),
        truth=task.truth,
        user_moves=user_overrides.moves(pair.quant, backend) if user_overrides else (),
    )
    models = [output_folder.MIXED if pair.quant.is_qdq else REWRITTEN_MODEL, output_folder.FITTED]
    output_folder.check_not_overwritten(job.output, [backend.file, *models], inputs.user_files)
    return inputs


def _open_models(job: Job) -> tuple[Pair, Build | None]:
    if job.quantizes_first:
        float_model, quantized_model = quantize_first(job)
        made = {"float_model": float_model, "quantized_model": quantized_model, "mirror": None}
        return open_pair(job.model_copy(update=made), None), None
    build = find_build(job)
    if build and build.is_ours:
        build_first(job, build)
    pair = open_pair(job, build)
    return pair, None if pair.quant.is_qdq else build  # other tools name files alike


def _first_outputs(pair: Pair, split: Split, catalog: Catalog) -> list[np.ndarray]:
    first = split.search[0]
    outputs = pair.try_sample(split.names[first], unpack(catalog.read(first)))
    if not all(np.isfinite(output).all() for output in outputs):
        raise InputError(
            f"{pair.float_path}: it gives NaN or infinity for {split.names[first]}. "
            "Check how the samples are scaled, or end the model before a mask of -inf."
        )
    return outputs

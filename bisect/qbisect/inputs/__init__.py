"""A job's inputs, read and checked. Bad input is refused here, before the search starts or a result is written."""

from dataclasses import dataclass

import numpy as np
import onnx

from qbisect import schema
from qbisect.backends import BACKENDS, Backend, backend_named, source_of
from qbisect.backends.source import Source
from qbisect.errors import InputError, listing
from qbisect.evaluate.accuracy import Truth
from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.task import open_task
from qbisect.inputs.feeds import open_samples
from qbisect.inputs.models import open_pair
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.metrics import metric_named
from qbisect.metrics.scoring import Metric
from qbisect.model.graphs import LEARNED_OPS
from qbisect.model.lengths import length_nodes
from qbisect.model.pair import Pair
from qbisect.model.recipe import Recipe
from qbisect.remedies import rounds_named
from qbisect.remedies.protocol import Move, Remedy
from qbisect.remedies.user_overrides import UserOverrides, kept_in_float
from qbisect.samples.mirrors import with_mirrors
from qbisect.samples.split import Split
from qbisect.wording import tr
from qbisect_workers.tasks.blobs import Catalog, unpack


@dataclass(frozen=True, eq=False)
class Inputs:
    job: Job
    source: Source
    pair: Pair
    floats: dict[str, onnx.ModelProto]  # by file name: the models that the quantized one must agree with, unquantized
    catalog: Catalog
    samples: Split
    metric: Metric
    truth: Truth | None
    backend: Backend
    remedies: tuple[Remedy, ...]  # all that the backend has
    rounds: tuple[frozenset[str], ...]  # the names of those that each round of search may use
    kept_in_float: Recipe
    earlier: schema.Result | None  # of the run to start from
    user_moves: tuple[Move, ...]  # the user's own plan, which is measured in place of a search
    notes: tuple[str, ...]


@output_folder.reading_inputs()
def open_inputs(
    job: Job,
    user_overrides: UserOverrides | None = None,
    catalog: Catalog | None = None,
    executor: CachedExecutor | None = None,
) -> Inputs:
    """The workers are needed only for a job whose model must be quantized or built first."""
    source, catalog = source_of(job), catalog or Catalog()
    every_remedy = [remedy for backend in BACKENDS.values() for remedy in backend.remedies]
    metric, rounds = metric_named(job.metric, job.metric_function), rounds_named(job.asked_remedies, every_remedy)
    earlier = output_folder.read_result(job.located(job.start_from)) if job.start_from else None
    named = backend_named(job.target) if job.target else None
    for function in job.functions.values():
        function.check()
    pair = source.as_deployed(open_pair(job, catalog, executor))
    backend = _backend_for(job, pair, named or _default_backend(source, pair))
    split, labelled = open_samples(job, pair.float_model, pair.quant.graph, source, catalog)
    pair = pair.sized_for(split.shapes)
    _check_first_sample(pair, split, catalog)
    split = with_mirrors(split, pair.inputs, catalog)
    task = open_task(job, metric, pair, catalog, split, labelled)
    output_folder.check_not_overwritten(job.output, [backend.file, *backend.outputs], source.user_files)
    return Inputs(
        job=job,
        source=source,
        pair=pair,
        floats={pair.float_path.name: pair.float_model} | source.originals(pair),
        catalog=catalog,
        samples=split,
        metric=task.metric,
        truth=task.truth,
        backend=backend,
        remedies=backend.remedies,
        rounds=tuple(rounds),
        kept_in_float=kept_in_float(job.keep_float, pair.quant, backend),
        earlier=earlier,
        user_moves=user_overrides.moves(pair.quant, backend) if user_overrides else (),
        notes=(*split.notes, *task.notes, *source.notes(pair), *_length_note(pair)),
    )


def _default_backend(source: Source, pair: Pair) -> Backend:
    if name := source.default_target(pair):
        return backend_named(name)
    return next((each for each in BACKENDS.values() if pair.quant.dialect in each.dialects), BACKENDS["ort"])


def _backend_for(job: Job, pair: Pair, backend: Backend) -> Backend:
    if backend.needs_fixed_ranges and not pair.quant.calibrated:
        raise InputError(f"--target {backend.name}: this model has no fixed ranges. Quantize it statically first.")
    if job.max_latency and not backend.has_latency:
        timed = ", ".join(name for name, each in BACKENDS.items() if each.has_latency)
        raise InputError(
            f"--max-latency: qbisect cannot tell the latency for --target {backend.name}. "
            f"Leave it out, or give one of these targets: {timed}."
        )
    if job.chip and not backend.has_chips:
        raise InputError(f"--chip: --target {backend.name} has no chips to choose from. Leave it out.")
    return backend.for_job(job, pair)


def _length_note(pair: Pair) -> list[str]:
    layers = [node.name for node in length_nodes(pair.float_model.graph) if node.op_type in LEARNED_OPS]
    return (
        [tr("{nodes} set the length of an output, so they stay in float.", nodes=listing(layers, 3))] if layers else []
    )


def _check_first_sample(pair: Pair, split: Split, catalog: Catalog) -> None:
    first = split.search[0]
    outputs = pair.try_sample(split.names[first], unpack(catalog.read(first)))
    if not all(np.isfinite(output).all() for output in outputs):
        raise InputError(
            f"{pair.float_path}: it gives NaN or infinity for {split.names[first]}. "
            "Check how the samples are scaled, or end the model before a mask of -inf."
        )

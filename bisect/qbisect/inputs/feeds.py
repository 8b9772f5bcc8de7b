"""The samples of a job, as its float model takes them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from qbisect.backends.horizon import inputs as hb_inputs
from qbisect.backends.horizon.config import HbConfig
from qbisect.diagnose.evidence import LEAST_SAMPLES
from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.model.graphs import Topology
from qbisect.model.pair import input_specs, output_names
from qbisect.samples import InputSpec, SampleSet, find_samples
from qbisect.samples.decoders import find_decoder, find_sequences, with_decoder
from qbisect.samples.masks import masked_inputs
from qbisect.samples.split import Split, split_samples
from qbisect.samples.states import find_states
from qbisect.samples.streams import find_steps, with_states
from qbisect_workers.tasks.blobs import Catalog


def open_samples(
    job: Job, float_model: onnx.ModelProto, shaped: onnx.ModelProto, config: HbConfig | None, catalog: Catalog
) -> tuple[Split, SampleSet]:
    """The split, and the set that labels are for. `shaped` has the same inputs and outputs, with inferred shapes."""
    specs, shapes = input_specs(shaped), map(Topology(shaped.graph).shape, output_names(shaped))
    states = find_states(job.state, specs, list(zip(output_names(float_model), shapes, strict=True)))
    decoder = None if job.state or states else find_decoder(specs, output_names(float_model))
    reading = job.model_copy(update={"labels": job.labels and job.located(job.labels)})
    converting = config if job.hb_config or not job.samples else None

    def find(path: Path) -> SampleSet:
        if converting:
            return hb_inputs.given_samples(job.located(path), converting, specs, reading)
        read = partial(find_samples, job.located(path), options=reading)
        return find_sequences(read, specs, decoder) if decoder else find_steps(read, specs, states)

    def fed(found: SampleSet) -> SampleSet:
        return with_states(hb_inputs.converted(found, converting, specs) if converting else found, states, float_model)

    samples = find(job.samples) if job.samples else _calibration_samples(config, specs)
    holdout = find(job.holdout) if job.holdout else None
    split = split_samples(fed(samples), holdout and fed(holdout), catalog, states)
    if split.given < LEAST_SAMPLES and any(_has_batches(spec, split) for spec in specs):
        raise InputError(
            f"{job.samples}: each file in a folder is one sample, even if it holds a batch, and {split.given} are too "
            "few. Give more files. A stack of samples is given alone, by its own path."
        )
    if decoder:
        split = with_decoder(split, decoder, float_model, catalog)
    if split.mask:
        split = replace(split, masked=masked_inputs(shaped.graph, split.mask))
    return split, holdout or samples


def _has_batches(spec: InputSpec, split: Split) -> bool:
    """Larger than the model asks for."""
    return bool(spec.shape and spec.shape[1:] and not spec.shape[0] and max(split.shapes[spec.name])[0] > 1)


def _calibration_samples(config: HbConfig | None, specs: Sequence[InputSpec]) -> SampleSet:
    if not config:
        raise InputError(
            "There are no samples. Give --samples with a folder of model inputs, such as the calibration data."
        )
    return hb_inputs.calibration_samples(config, specs)

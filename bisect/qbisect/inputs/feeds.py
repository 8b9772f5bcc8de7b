"""The samples of a job, as its float model takes them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx

from qbisect.backends.source import Source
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
    job: Job, float_model: onnx.ModelProto, shaped: onnx.ModelProto, source: Source | None, catalog: Catalog
) -> tuple[Split, SampleSet]:
    """The split, and the set that labels are for. `shaped` has the same inputs and outputs, with inferred shapes."""
    specs, shapes = input_specs(shaped), map(Topology(shaped.graph).shape, output_names(shaped))
    states = find_states(job.state, specs, list(zip(output_names(float_model), shapes, strict=True)))
    decoder = None if job.state or states else find_decoder(specs, output_names(float_model))
    reading = job.model_copy(update={"labels": job.labels and job.located(job.labels)})

    def find(path: Path | None) -> tuple[SampleSet, SampleSet]:
        """As the user has them, and as the model takes them."""
        if source and (found := source.samples(path, specs)):
            return found, source.converted(found, specs)
        if not path:
            raise InputError(
                "There are no samples. Give --samples with a folder of model inputs, such as the calibration data."
            )
        read = partial(find_samples, job.located(path), options=reading)
        found = find_sequences(read, specs, decoder) if decoder else find_steps(read, specs, states)
        return found, found

    given, fed = zip(*map(find, [job.samples, *filter(None, [job.holdout])]), strict=True)
    samples, *holdout = (with_states(found, states, float_model) for found in fed)
    split = split_samples(samples, next(iter(holdout), None), catalog, states, not job.wants_best)
    if split.given < LEAST_SAMPLES and any(_has_batches(spec, split) for spec in specs):
        raise InputError(
            f"{job.samples}: each file in a folder is one sample, even if it holds a batch, and {split.given} are too "
            "few. Give more files. A stack of samples is given alone, by its own path."
        )
    if decoder:
        split = with_decoder(split, decoder, float_model, catalog)
    if split.mask:
        split = replace(split, masked=masked_inputs(shaped.graph, split.mask))
    return split, given[-1]


def _has_batches(spec: InputSpec, split: Split) -> bool:
    """Larger than the model asks for."""
    return bool(spec.shape and spec.shape[1:] and not spec.shape[0] and max(split.shapes[spec.name])[0] > 1)

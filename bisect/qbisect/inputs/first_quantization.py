"""A job that starts from the float model alone: its quantized model is made first."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from qbisect.backends import backend_named
from qbisect.backends.balancing import Statistics
from qbisect.backends.quantizer import quantize
from qbisect.errors import InputError, Unreadable
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs.feeds import open_samples
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.model.dialects import dialect_of
from qbisect.model.graphs import copy_of, with_shapes
from qbisect.model.noise import Noise
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import never_fed_back, reading
from qbisect.samples.split import Split
from qbisect_workers.graph import weights
from qbisect_workers.runtimes.sessions import ModelError
from qbisect_workers.tasks.blobs import Catalog, pack
from qbisect_workers.tasks.calibration import Calibrate
from qbisect_workers.tasks.worker import Subject

SAMPLES_IN_A_TASK = 8


@weights.kept_in(None)  # the quantizer reads whole models
def quantize_first(job: Job, catalog: Catalog, executor: CachedExecutor | None) -> tuple[Path, Path]:
    """The float model as it was quantized, and the result. Both are written to the claimed output folder."""
    assert job.float_model and executor
    backend, model = backend_named(job.target or "ort"), load_model(job.located(job.float_model))
    if dialect_of(model):
        raise InputError(f"{job.float_model}: this model is quantized. Give its float model first, and then this one.")
    output_folder.check_not_overwritten(job.output, [output_folder.INT8], [job.float_model])
    split, _ = open_samples(job, model, with_shapes(copy_of(model)), None, catalog)
    state = job.output / output_folder.STATE
    paths = state / "float" / job.float_model.name, state / output_folder.INT8
    paths[0].parent.mkdir(exist_ok=True)
    with reading(job.float_model):
        quantize(model, partial(_survey, executor, catalog, split), backend, job.keep_float, *paths)
    return paths


def _survey(
    executor: CachedExecutor, catalog: Catalog, split: Split, model: onnx.ModelProto, axes: Mapping[str, int | None]
) -> Statistics:
    """Calibration sees no held-out sample, so clipping shows. Random nodes draw the same numbers in every run."""
    pinned = Noise.shared_by(model, model, never_fed_back(model)).pinned(model)
    subject = Subject(catalog.add(pinned.SerializeToString()), catalog.add(pack({})))
    samples = split.calibration
    shards = [samples[first : first + SAMPLES_IN_A_TASK] for first in range(0, len(samples), SAMPLES_IN_A_TASK)]
    try:
        surveys = executor.perform([Calibrate(subject, shard, (*axes.items(),)) for shard in shards], SAMPLES_IN_A_TASK)
    except ModelError as error:
        raise Unreadable(f"onnxruntime cannot run it on the samples: {error}\nCheck their shapes.") from None
    found = defaultdict(list)
    for survey in surveys:
        for name, values in survey.items():
            found[name].append(values)
    return {name: np.concatenate(parts) for name, parts in found.items()}

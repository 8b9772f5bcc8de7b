"""A job that starts from the float model alone: its quantized model is made first."""

from pathlib import Path

from qbisect.backends import backend_named
from qbisect.backends.quantizer import quantize
from qbisect.errors import InputError
from qbisect.inputs.feeds import open_samples
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.model.dialects import dialect_of
from qbisect.model.graphs import copy_of, with_shapes
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import reading
from qbisect.samples.split import spaced
from qbisect_workers.graph import weights
from qbisect_workers.tasks.blobs import Catalog, unpack

MOST_CALIBRATED = 256


@weights.kept_in(None)  # the quantizer reads whole models
def quantize_first(job: Job) -> tuple[Path, Path]:
    """The float model as it was quantized, and the result. Calibration sees no held-out sample, so clipping shows."""
    assert job.float_model
    backend, model, catalog = backend_named(job.target or "ort"), load_model(job.located(job.float_model)), Catalog()
    if dialect_of(model):
        raise InputError(f"{job.float_model}: this model is quantized. Give its float model first, and then this one.")
    if backend.name == "hb_mapper":
        raise InputError("--target hb_mapper quantizes from a config. Give --hb-config in place of the model.")
    output_folder.check_not_overwritten(job.output, [output_folder.INT8], [job.float_model])
    split, _ = open_samples(job, model, with_shapes(copy_of(model)), None, catalog)
    unseen = set(split.holdout) - set(split.search)
    feeds = (unpack(catalog.read(key)) for key in spaced([k for k in split.names if k not in unseen], MOST_CALIBRATED))
    with output_folder.claimed(job.output) as state, reading(job.float_model):
        paths = state / "float" / job.float_model.name, state / output_folder.INT8
        paths[0].parent.mkdir(exist_ok=True)
        quantize(model, feeds, backend, *paths)
    return paths

"""The two models of a job."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from qbisect.backends import source_of
from qbisect.errors import InputError
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs.feeds import open_samples
from qbisect.inputs.first_quantization import quantize_first
from qbisect.job.options import Job
from qbisect.model.graphs import copy_of, with_shapes
from qbisect.model.pair import Pair, load_pair
from qbisect.samples.split import Split
from qbisect_workers.graph import weights
from qbisect_workers.pool.protocol import disk_full
from qbisect_workers.pool.scratch import scratch_folder
from qbisect_workers.tasks.blobs import Catalog


@contextmanager
def shared_weights() -> Iterator[None]:
    """For a whole job."""
    parent = Path(tempfile.gettempdir())
    try:
        with scratch_folder(parent) as folder, weights.kept_in(folder):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(f"{disk_full(parent)}.") from None
        raise


def open_pair(job: Job, catalog: Catalog, executor: CachedExecutor | None = None) -> Pair:
    source = source_of(job)

    def samples_for(model: onnx.ModelProto) -> Split:
        return open_samples(job, model, with_shapes(copy_of(model)), None, catalog)[0]

    paths = source.models(executor, catalog, samples_for) or quantize_first(job, catalog, executor)
    return load_pair(*paths, keep_boxes=job.metric in ("detections", "map"), keep_outputs=bool(job.evaluate))

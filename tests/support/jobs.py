"""Two ways to run a job: as a user does, and without Ray's few seconds of start, for the many tests of the search."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from qbisect.inputs import open_inputs
from qbisect.job import output_folder
from qbisect.job.options import make_job
from qbisect.job.progress import Progress
from qbisect.pipeline import run_on
from qbisect_workers.pool import inline


def qbisect(*arguments, **keywords):
    command = [sys.executable, "-m", "qbisect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **keywords)


class InlinePool(inline.InlinePool):
    """The pool of --workers 1. It may claim another size, so that the work is shared out as for more workers."""

    def __init__(self, catalog, blob_cache, toolchain=None, size=1):
        super().__init__(catalog, Path(blob_cache), 2**28, toolchain and str(toolchain), bool(toolchain))
        self.size = size


def run_inline(config=None, **options):
    job = make_job(options, config)
    inputs = open_inputs(job)
    with output_folder.claimed(job.output) as state, TemporaryDirectory() as blob_cache:
        return run_on(
            InlinePool(inputs.catalog, blob_cache, job.toolchain_place, job.workers or 1), inputs, state, Progress()
        ).as_json()

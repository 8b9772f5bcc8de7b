"""Two ways to run a job: as a user does, and without Ray's few seconds of start, for the many tests of the search."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from qbisect.backends import toolchains_for
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs import open_inputs
from qbisect.job import output_folder
from qbisect.job.options import make_job
from qbisect.job.progress import Progress
from qbisect.job.stored import store_job
from qbisect.pipeline import run_stages
from qbisect.wording import speaking
from qbisect_workers.pool import inline
from qbisect_workers.tasks.blobs import Catalog


def qbisect(*arguments, **keywords):
    command = [sys.executable, "-m", "qbisect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **keywords)


class InlinePool(inline.InlinePool):
    """The pool of --workers 1. It may claim another size, so that the work is shared out as for more workers."""

    def __init__(self, catalog, folder, toolchains=(), size=1):
        super().__init__(catalog, Path(folder), 2**28, toolchains)
        self.size = size


def run_inline(config=None, **options):
    job, catalog = make_job(options, config), Catalog()
    with speaking(job.lang), output_folder.claimed(job.output) as state, TemporaryDirectory() as folder:
        pool = InlinePool(catalog, folder, toolchains_for(job), job.workers or 1)
        with closing(CachedExecutor(pool, state / output_folder.MEASUREMENTS, Progress())) as executor:
            result = run_stages(open_inputs(job, None, catalog, executor), executor, time.monotonic())
        store_job(job, state)
        return result.as_json()

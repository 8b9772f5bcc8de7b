"""A job's evaluator, for tests of the scores alone."""

from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from jobs import InlinePool
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.job.progress import Progress


@contextmanager
def metering(**options):
    inputs = open_inputs(make_job(options))
    with TemporaryDirectory() as folder:
        pool = InlinePool(inputs.catalog, folder, size=options.get("workers", 1))
        with closing(CachedExecutor(pool, Path(folder, "measurements.sqlite"), Progress())) as executor:
            yield Evaluator(executor, inputs.catalog, inputs.pair.quant, inputs.samples, inputs.metric)

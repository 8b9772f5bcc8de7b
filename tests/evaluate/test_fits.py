"""A fit on shards gives the same bytes however its work is shared out, lost or resumed."""

from contextlib import closing
from tempfile import mkdtemp

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from models import Net
from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.fits import fit_layers
from qbisect.evaluate.workers import workers_for
from qbisect.job.options import Job
from qbisect.job.progress import Progress
from qbisect_workers.fitting.layers import Layer, Window
from qbisect_workers.fitting.sums import Sums
from qbisect_workers.graph.edits import Quantize, QuantParams
from qbisect_workers.pool.inline import InlinePool
from qbisect_workers.tasks.blobs import Catalog, pack
from qbisect_workers.tasks.fits import binned
from qbisect_workers.tasks.shards import Gather
from qbisect_workers.tasks.worker import Subject, Worker

STEPS = ("refit", "rounding", "bias")


class Case:
    """Three Convs and a skip connection, on samples of two sizes."""

    def __init__(self, folder, samples=21):
        self.folder, self.catalog, random, net = folder, Catalog(), np.random.default_rng(0), Net(x=[1, 4, "h", 6])
        self.layers, self.edits, x = [], [], "x"
        for _ in range(3):
            weights, bias = random.normal(size=(4, 4, 3, 3)).astype("f") / 6, random.normal(size=4).astype("f")
            y = net("Conv", x, weights, bias, pads=[1] * 4)
            x = net("Add", net("Relu", y), "x")
            self.edits.append(Quantize(x, QuantParams((0.1,), (0,), 8, True)))
        model = net.model(x)
        for node in (node for node in model.graph.node if node.op_type == "Conv"):
            (x, weights, bias), grid = node.input, QuantParams((0.05,) * 4, (0,) * 4, 8, True, 0)
            window = Window((1, 1), (1, 1), (1, 1), 1)
            self.layers.append(
                Layer(weights, x, *node.output, weights, bias, grid, (-9, 9), window, True, (0, 9), True)
            )
        self.subject = Subject(self.catalog.add(model.SerializeToString()), self.catalog.add(pack({})))
        arrays = (random.normal(size=(1, 4, 5 + index % 2, 6)).astype("f") for index in range(samples))
        self.samples = [self.catalog.add(pack({"x": array})) for array in arrays]

    def fit(self, size=1, cache_bytes=2**24, store=":memory:", before=lambda pool, task: None):
        class Pool(InlinePool):
            def submit(self, request):
                before(self, request.task)
                super().submit(request)

        pool = Pool(self.catalog, self.folder / mkdtemp(dir=self.folder), cache_bytes)
        pool.size = size
        return self.fit_on(pool, store)

    def fit_on(self, pool, store=":memory:"):
        with closing(CachedExecutor(pool, store, Progress())) as executor:
            return pack(fit_layers(executor, self.catalog, self.subject, self.edits, self.layers, STEPS, self.samples))


@pytest.mark.parametrize("samples", [1, 21])
def test_any_number_of_workers_and_any_memory_give_the_same_bytes(tmp_path, samples):
    case = Case(tmp_path, samples)
    assert case.fit() == case.fit(size=3) == case.fit(size=32) == case.fit(cache_bytes=0)


def test_ray_gives_the_bytes_of_one_worker_whatever_threads_blas_had(tmp_path):
    case, fits = Case(tmp_path), set()
    (tmp_path / ".qbisect").mkdir()
    for count in (1, 2):
        with (
            threadpool_limits(2),
            workers_for(Job.model_construct(output=tmp_path, workers=count), case.catalog) as pool,
        ):
            assert {library["num_threads"] for library in threadpool_info()} == {1}
            fits.add(case.fit_on(pool))
    assert len(fits) == 1


def test_a_worker_that_lost_its_shards_makes_them_again(tmp_path):
    def forget(pool, _):
        pool.worker = Worker(pool.worker.blob_cache.folder, 2**24)

    case = Case(tmp_path)
    assert case.fit(size=2, before=forget) == case.fit()


def test_a_fit_resumes_at_the_layer_where_it_was_stopped(tmp_path):
    case, gathered = Case(tmp_path), []

    def stop(_, task):
        if task.layer == case.layers[-1]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        case.fit(store=tmp_path / "store", before=stop)
    assert case.fit(store=tmp_path / "store", before=lambda _, task: gathered.append(task)) == case.fit()
    assert [task.layer for task in gathered if isinstance(task, Gather)] == case.layers[-1:]


def test_every_sample_counts(tmp_path):
    case = Case(tmp_path, 150)
    whole, case.samples[-1] = case.fit(), case.samples[0]
    assert case.fit() != whole


@pytest.mark.parametrize("rows", [2, 50])
def test_sums_of_shards_are_those_of_all_rows_despite_a_large_mean(rows):
    values = (1000 + np.random.default_rng(0).normal(size=(3, 2, 7, rows))).astype("f")
    first, second, third = (Sums.of(each.copy(), 5) for each in values)
    total, every = first + second + third, np.concatenate(values, axis=2).astype(float)
    centred = every - every.mean(axis=2, keepdims=True)
    assert np.allclose(total.products(total.mean), centred @ centred[:, :5].swapaxes(1, 2), atol=0.02)


def test_a_large_tensors_histogram_has_its_outliers_exactly_and_its_bulk_closely():
    values = np.random.default_rng(0).laplace(size=13 * 2**15).astype("f")
    values[[1, 2]] = 1000, -500
    sampled, exact = binned(values), sum(binned(part) for part in np.split(values, 13))
    assert np.abs(np.cumsum(sampled - exact)).max() < 0.01 * len(values)
    assert all(sampled[binned(values[at : at + 1]).argmax()] == 1 for at in (1, 2))

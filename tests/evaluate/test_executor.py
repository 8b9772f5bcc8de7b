"""Jobs of the driver side by side, work ahead, and the deadline. Tasks wait for files, so no test depends on speed."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from clusters import until
from qbisect.evaluate.executor import CachedExecutor, OutOfTime
from qbisect.evaluate.workers import workers_for
from qbisect.job.options import Job
from qbisect.job.progress import Progress
from qbisect.wording import _language, speaking
from qbisect_workers.runtimes.stopping import check_stop
from qbisect_workers.tasks.blobs import Catalog


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    def opened(workers):
        (state := tmp_path_factory.mktemp("out") / ".qbisect").mkdir()
        return workers_for(Job.model_construct(output=state.parent, workers=workers), Catalog(), [])

    with opened(1) as one, opened(2) as two:
        yield {1: one, 2: two}


@pytest.fixture
def executor(request, pools, tmp_path):
    with closing(CachedExecutor(pools[getattr(request, "param", 2)], tmp_path / "store", Progress())) as executor:
        yield executor


@pytest.fixture
def step(tmp_path):
    @dataclass(frozen=True)
    class Step:
        """Adds a line to the file of its name, and ends once the file `after` is there."""

        name: str
        after: str = "."
        folder: str = str(tmp_path)
        blobs = ()

        def run(self, worker):
            with Path(self.folder, self.name).open("a") as file:
                file.write("ran\n")
            while not Path(self.folder, self.after).exists():
                check_stop()
                time.sleep(0.01)
            if self.name == "bad":
                raise ValueError("a bad task")
            return {"name": np.array(self.name)}

    return Step


def name_of(executor, task):
    return str(executor.perform([task])[0]["name"])


def test_jobs_wait_side_by_side_and_nest_and_equal_tasks_run_once(executor, step, tmp_path):
    def job(pair):
        return executor.map(lambda task: (name_of(executor, task), _language.get()), [step(*pair)] * 3)

    with speaking("zh"):
        assert executor.map(job, ["ab", "ba"]) == [[("a", "zh")] * 3, [("b", "zh")] * 3]
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "ran\n"


def test_an_error_ends_the_other_jobs_and_their_tasks_make_way(executor, step):
    with pytest.raises(ValueError, match="a bad task"):
        executor.map(lambda task: name_of(executor, task), [step("bad", "endless"), step("endless", "never")])
    assert len(executor.perform([step("a", "b"), step("b", "a")])) == 2


def test_work_ahead_fills_the_cache_and_fails_nothing(executor, step, tmp_path):
    executor.ahead(lambda: executor.perform([step("bad")]))
    executor.ahead(lambda: executor.perform([step("early", "asked")]))
    until((tmp_path / "early").exists)
    executor.map(lambda task: name_of(executor, task), [step("early", "asked"), step("asked")])
    assert (tmp_path / "early").read_text() == "ran\n"


def test_work_ahead_gives_its_worker_back(executor, step, tmp_path):
    executor.ahead(lambda: executor.perform([step("endless", "never")]))
    until((tmp_path / "endless").exists)
    assert len(executor.perform([step("a", "b"), step("b", "a")])) == 2


@pytest.mark.parametrize("executor", [1], indirect=True)
def test_one_worker_does_nothing_ahead(executor, step, tmp_path):
    executor.ahead(lambda: executor.perform([step("early")]))
    executor.close()
    assert not (tmp_path / "early").exists()


@pytest.mark.parametrize("executor", [1, 2], indirect=True)
def test_after_the_deadline_only_the_cache_answers_and_nothing_holds_up_later_work(executor, step):
    assert name_of(executor, step("known")) == "known"
    executor.deadline = time.monotonic() + 0.2
    with pytest.raises(OutOfTime):
        executor.perform([step(name, "never") for name in "abc"])
    with pytest.raises(OutOfTime):
        executor.perform([step("new")])
    assert name_of(executor, step("known")) == "known"
    executor.deadline = None
    assert name_of(executor, step("new")) == "new"


@pytest.mark.parametrize("executor", [1], indirect=True)
def test_another_kind_of_cpu_reuses_nothing(executor, step, tmp_path, monkeypatch):
    executor.perform([step("a")])
    monkeypatch.setattr(executor.pool, "kinds", {None: "another"})
    executor.perform([step("a")])
    assert (tmp_path / "a").read_text() == "ran\n" * 2

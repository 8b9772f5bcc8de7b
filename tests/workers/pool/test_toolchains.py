"""A toolchain that the product does not know, in another Python environment."""

import shlex
import sys
from contextlib import closing
from importlib import import_module
from importlib.metadata import version

import pytest

from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.workers import workers_for
from qbisect.job.options import Job
from qbisect.job.progress import Progress
from qbisect_workers.tasks.blobs import Catalog
from qbisect_workers.tasks.worker import Identify

HANDLERS = """
import os, numpy as np
def double(arrays, times):
    return {"values": arrays["values"] * times, "process": np.array(os.getpid())}
"""
BACKEND = """
from dataclasses import dataclass
import numpy as np, acme_handlers
from qbisect_workers.runtimes.toolchains import ExternalToolchain

class Acme(ExternalToolchain):
    resource, marker, module, packages = "acme", "pyvenv.cfg", "numpy", ("numpy",)

@dataclass(frozen=True)
class Double:
    value: int
    blobs, resource = (), "acme"

    def run(self, worker):
        channel = worker.state("acme", lambda: worker.toolchain(Acme).enter(acme_handlers))
        return channel.ask("double", {"values": np.array(self.value)}, times=2)
"""


@pytest.fixture
def acme(tmp_path, monkeypatch):
    (tmp_path / "acme_handlers.py").write_text(HANDLERS)
    (tmp_path / "acme.py").write_text(BACKEND)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("acme")
    del sys.modules["acme"], sys.modules["acme_handlers"]


@pytest.mark.parametrize(
    ("workers", "place"), [(1, sys.prefix), (2, f"command:env PATH={shlex.quote(sys.prefix)}/bin")]
)
def test_a_new_toolchain_gets_its_own_ray_resource_and_state(acme, tmp_path, workers, place):
    job = Job.model_construct(output=tmp_path, workers=workers)
    (tmp_path / ".qbisect").mkdir()
    with (
        workers_for(job, Catalog(), [acme.Acme(place)]) as pool,
        closing(CachedExecutor(pool, tmp_path / "store", Progress())) as executor,
    ):
        assert pool.offers("acme") and not pool.offers("other")
        results = executor.perform([acme.Double(value) for value in range(6)])
        assert f"numpy-{version('numpy')}" in next(pool.run([Identify("acme")])).result
    assert [result["values"] for result in results] == [0, 2, 4, 6, 8, 10]
    assert len({int(result["process"]) for result in results}) <= workers


def test_a_node_finds_a_toolchain_where_its_own_variable_says(acme, tmp_path, monkeypatch):
    toolchain = acme.Acme(str(tmp_path))
    assert not toolchain.is_here()
    monkeypatch.setenv("QBISECT_TOOLCHAIN_ACME", sys.prefix)
    assert str(toolchain.folder) == sys.prefix

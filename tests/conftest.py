import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from places import FIXTURES
from qbisect_workers.horizon.toolchain import Toolchain

HB_MAPPER = Toolchain().folder


@pytest.fixture(autouse=True)
def _no_toolchain_unless_asked_for(monkeypatch):
    monkeypatch.setenv("QBISECT_TOOLCHAIN", os.devnull)
    for name in [name for name in os.environ if name.startswith("QBISECT_TOOLCHAIN_")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The output folder and the finished process of one real `qbisect demo`. Beside the folder is its trace."""
    folder = tmp_path_factory.mktemp("demo")
    calls = ["-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", folder.with_suffix(".trace")]
    can_trace = shutil.which("strace") and "TracerPid:\t0" in Path("/proc/self/status").read_text()
    command = [*(["strace", *calls] if can_trace else []), sys.executable, "-m", "qbisect", "demo", "-o", folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.fixture(scope="session")
def demo_result(demo):
    return json.loads((demo[0] / "result.json").read_text())


@pytest.fixture
def toolchain():
    if HB_MAPPER is None:
        pytest.skip("needs hb_mapper: set QBISECT_TOOLCHAIN to its Python environment")
    return HB_MAPPER


@pytest.fixture
def corpus():
    if "QBISECT_CORPUS" not in os.environ:
        pytest.skip("needs the corpus: set QBISECT_CORPUS to its built folder")
    return Path(os.environ["QBISECT_CORPUS"])


@pytest.fixture
def build(tmp_path):
    """A copy of one of the builds that scripts/make_fixtures.py made with the real hb_mapper."""
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / name))

"""Real Ray clusters on loopback, and the qbisect command in a process of its own.

Run as a script, this file is the process that owns a cluster, so that Ray's settings never enter pytest's.
"""

import json
import os
import secrets
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

from qbisect.demo import pictures
from qbisect_workers.pool.settings import private_environment

DEMO = Path(pictures.__file__).parent
PATIENCE_S = 300  # only ends a test that hangs
PLAIN_ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}


def demo_job(folder):
    """The arguments of a job of a few seconds, with its files in this folder."""
    for name in ("float.onnx", "int8.onnx"):
        shutil.copy(DEMO / name, folder)
    np.save(folder / "samples.npy", pictures.draw(16, 2))
    return [folder / "float.onnx", folder / "int8.onnx", "--samples", folder / "samples.npy", "--metric", "detections"]


def start(*arguments, env=PLAIN_ENVIRONMENT, program=("-m", "qbisect"), **options):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(process.args, status, out, err)


def qbisect(*arguments, status=0, **options):
    return finish(start(*arguments, **options), status)


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def measurements_in(folder):
    store = (folder / ".qbisect" / "measurements.sqlite").as_uri()
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{store}?mode=ro", uri=True)) as database:
        return database.execute("SELECT count(*) FROM results").fetchone()[0]
    return 0


def await_measurements(process, folder, count):
    until(lambda: measurements_in(folder) >= count or process.poll() is not None)
    assert process.poll() is None, process.communicate()


def processes_with(name, value):
    """Those that inherited a variable, wherever they have moved in the process tree since."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(name) == value:
                found.append(process)
    return found


def workers_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if "".join(process.cmdline()).startswith("ray::QbisectWorker"):
                found.append(process)
    return found


@dataclass
class Cluster:
    owner: subprocess.Popen
    home: Path
    env: dict
    address: str = ""
    url: str = ""
    nodes: list = field(default_factory=list)

    def ask(self, *request):
        print(json.dumps(request), file=self.owner.stdin, flush=True)
        return json.loads(self.owner.stdout.readline())

    def add_node(self, cpus=1, resources=None, variables=None):
        """Returns its id."""
        self.nodes.append(self.ask("add", cpus, resources or {}, variables or {}))
        return self.nodes[-1]

    def kill_node(self, node):
        self.ask("kill", node)
        shutil.rmtree(self.home / f"n{self.nodes.index(node)}", ignore_errors=True)  # its disk is lost with it

    def blob_caches(self):
        return list(self.home.glob("*/session_2*/qbisect-blobs/*"))


@contextmanager
def cluster():
    """A head without CPUs, which wants a token."""
    with tempfile.TemporaryDirectory(prefix="qbt-", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        env = PLAIN_ENVIRONMENT | token | private_environment(home)
        with subprocess.Popen(
            [sys.executable, __file__], env=env, cwd=home, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as owner:
            # Clients get none of the loopback settings: qbisect must keep to the given address without them.
            made = Cluster(owner, home, PLAIN_ENVIRONMENT | token)
            made.address, made.url = made.ask("addresses")
            yield made


def start_node(ray, **options):
    """Ray gives a node a fixed 30 seconds to start, which a busy machine can miss."""
    for _ in range(3):
        with suppress(Exception):
            return ray.add_node(**options)
    return ray.add_node(**options)


def own_cluster():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster as RayCluster

    quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    head = {"num_cpus": 0, "include_dashboard": True, "dashboard_port": 0, "dashboard_agent_listen_port": 0}
    ray, nodes = RayCluster(initialize_head=True, head_node_args=head | {"_system_config": quick_to_notice}), {}
    for line in sys.stdin:
        match json.loads(line):
            case ["addresses"]:
                answer = [ray.address, f"http://{ray.webui_url}"]
            case ["add", cpus, resources, variables]:
                folder = str(Path.cwd() / f"n{len(nodes)}")
                node = start_node(ray, num_cpus=cpus, resources=resources, temp_dir=folder, env_vars=variables)
                nodes[answer := node.node_id] = node
            case ["kill", answer]:
                ray.remove_node(nodes[answer], allow_graceful=False)
        print(json.dumps(answer), file=answers, flush=True)
    ray.shutdown()


if __name__ == "__main__":
    own_cluster()

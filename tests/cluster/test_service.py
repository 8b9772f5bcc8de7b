"""The service, on a real cluster of a head and two nodes. Nothing here leaves loopback."""

import json
import shutil
import socket
import subprocess
import threading
import zipfile
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import clusters
from clusters import demo_job, finish, qbisect, result_in, start, until, workers_under
from jobs import run_inline
from qbisect.cluster.parcel import make_parcel, write_archive
from qbisect.demo import pictures
from qbisect.errors import InputError
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect_workers.pool.settings import DRIVER_ENVIRONMENT

MODELS = {"float_model": clusters.DEMO / "float.onnx", "quantized_model": clusters.DEMO / "int8.onnx"}
# The command, with its inputs in many pieces. It takes the path that it takes past Ray's limit on a package.
IN_SMALL_PIECES = ("-c", "import qbisect.cli as c, qbisect.cluster.submission as s; s.PIECE_BYTES = 2**21; c.main()")
# While the gate exists, each worker stalls after its first few dozen scores. So the job is under way, and cannot end.
GATED_METRIC = """
import itertools, os, time

import numpy as np

calls = itertools.count()

def each(path):
    yield from np.load(path)

def score(reference, outputs):
    while next(calls) > 60 and os.path.exists({gate!r}):
        time.sleep(0.1)
    return -float(abs(reference[0] - outputs[0]).mean())
"""
ON_A_POOL = """
import logging, sys
from dataclasses import dataclass
from functools import partial
import ray, qbisect_workers.pool.actors as pools
from qbisect_workers.tasks.blobs import Catalog
from qbisect_workers.pool.protocol import PoolError, Workers
from qbisect_workers.horizon.toolchain import Toolchain

@dataclass
class Look:
    blobs: tuple
    resource: str | None

    def run(self, worker):
        return worker.blob_cache.read(self.blobs[0])

# Ray tells of dead nodes on stdout, also of those that an earlier test killed.
say, sys.stdout = partial(print, file=sys.stdout, flush=True), sys.stderr

def show(tasks):
    done = list(pool.run(tasks))
    assert [one.result for one in done] == [b"blob"] * len(tasks)
    say(*{one.node for one in done})

pools.NODE_WAIT_S, pools.PIECE_BYTES = 1, 3
class Counting(Catalog):
    def read(self, key):
        reads.append(key)
        return super().read(key)

catalog, reads = Counting(), []
blobs = (catalog.add(b"blob"),)
with ray.init(sys.argv[1], log_to_driver=False, logging_level=logging.ERROR):
    pool = pools.ActorPool(catalog.fetch, Workers.of(4, 1, [Toolchain()]))
    show([Look(blobs, "hb_mapper")] * 20)
    nodes = set()
    while len(nodes) < 3:
        nodes |= {one.node for one in pool.run([Look(blobs, None)] * 20)}
    say(len(reads))
    input()
    try:
        while True:  # workers outlive their node by a moment
            list(pool.run([Look(blobs, "hb_mapper")]))
    except PoolError as error:
        say(error)
    show([Look(blobs, None)] * 20)
    pool.close()
"""


@pytest.fixture(scope="module")
def cluster():
    with clusters.cluster() as made:
        made.add_node()
        made.add_node()
        yield made


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    qbisect("run", *demo_job(folder), "-o", folder / "out", "--workers", 1)
    assert result_in(folder / "out")["overrides"]
    return folder / "out"


def on(cluster, *arguments, **options):
    return qbisect(*arguments, "--address", cluster.url, **{"env": cluster.env} | options)


def test_two_jobs_at_once_give_the_local_plan_from_files_that_only_the_submitter_had(cluster, local, tmp_path):
    inputs = tmp_path / "it's $(mine); ${HOME}"
    inputs.mkdir()
    (inputs / ".gitignore").write_text("*\n")
    command = ["submit", *demo_job(inputs), "--address", cluster.url]
    decoy = cluster.env | {"RAY_ADDRESS": "not an address"}
    submitting = [start(*command, env=decoy, cwd=inputs), start(*command, env=decoy, program=IN_SMALL_PIECES)]
    ids = [finish(process).stdout.removesuffix("\n") for process in submitting]
    shutil.rmtree(inputs)

    for job_id in ids:
        assert "fixed" in on(cluster, "fetch", job_id, "-o", tmp_path / job_id, "--wait").stdout
        result = result_in(tmp_path / job_id)
        assert result["overrides"] == result_in(local)["overrides"]
        assert len(result["work"]["nodes"]) == 2
        assert {file.name for file in (tmp_path / job_id).iterdir()} == {file.name for file in local.iterdir()}
        assert (tmp_path / job_id / "mixed.onnx").read_bytes() == (local / "mixed.onnx").read_bytes()
    assert on(cluster, "status", ids[0]).stdout.startswith("finished\nverdict: fixed")
    listed = [line.split()[:2] for line in on(cluster, "jobs").stdout.splitlines()]
    assert all([job_id, "finished"] in listed for job_id in ids)
    assert cluster.blob_caches() == []


def test_run_joins_a_cluster_and_a_killed_node_costs_no_answer(cluster, local, tmp_path):
    node, out = cluster.add_node(), tmp_path / "out"
    run = start("run", *demo_job(tmp_path), "-o", out, "--address", cluster.address, env=cluster.env)
    until(
        lambda: (
            sum(any(blob_cache.glob("[0-9a-f]*")) for blob_cache in cluster.blob_caches()) == 3
            or run.poll() is not None
        )
    )
    cluster.kill_node(node)
    assert run.poll() is None
    finish(run)
    assert result_in(out)["overrides"] == result_in(local)["overrides"]


def test_blobs_reach_a_node_once_and_toolchain_tasks_need_their_node(cluster):
    node, env = cluster.add_node(resources={"hb_mapper": 1}), cluster.env | DRIVER_ENVIRONMENT
    script = start(cluster.address, program=("-c", ON_A_POOL), env=env, stdin=subprocess.PIPE)
    assert script.stdout.readline().split() == [node], script.communicate()
    assert script.stdout.readline() == "3\n"
    cluster.kill_node(node)
    print(file=script.stdin, flush=True)
    rest = finish(script).stdout
    assert "lost its last node with the resource hb_mapper" in rest
    assert set(cluster.nodes[:2]) & set(rest.split())


def test_a_stopped_job_resumes_and_any_verdict_finishes_it(cluster, local, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    (tmp_path / "mine.py").write_text(GATED_METRIC.format(gate=str(gate)))
    command = ["submit", *demo_job(tmp_path), "--metric", "mine:score", "--goal", 1]
    command += ["--preprocess", "mine.py:each", "--time-limit", "1h", "--start-from", local]
    job_id = on(cluster, *command, cwd=tmp_path).stdout.strip()
    following = start("logs", job_id, "--follow", "--address", cluster.url, env=cluster.env)
    until(lambda: any(map(clusters.measurements_in, cluster.home.glob("ray/session_2*/qbisect-jobs/*/output"))))

    assert on(cluster, "status", job_id).stdout.startswith("running\nprogress: ")
    assert "--wait" in on(cluster, "fetch", job_id, "-o", tmp_path / "out", status=2).stderr
    assert on(cluster, "stop", job_id).stdout == "stopped\n"
    assert "progress: " in finish(following).stdout
    until(lambda: not workers_under(cluster.owner.pid))

    gate.unlink()
    job_id = on(cluster, *command, cwd=tmp_path).stdout.strip()
    on(cluster, "fetch", job_id, "-o", tmp_path / "out", "--wait", status=1)
    assert result_in(tmp_path / "out")["work"]["reused"]
    assert on(cluster, "status", job_id).stdout.startswith("finished\nverdict: out_of_reach")
    assert cluster.blob_caches() == []


def test_an_x5_job_with_new_weights_comes_back_whole_from_the_one_node_that_compiles(
    cluster, toolchain, build, tmp_path
):
    node, folder, out = cluster.add_node(resources={"hb_mapper": 1}), build("uneven"), tmp_path / "out"
    options = ["--hb-config", folder / "model.yaml", "--remedies", "all", "--goal", 28, "--builds", 3]
    job_id = on(cluster, "submit", *options).stdout.strip()
    shutil.rmtree(folder)
    on(cluster, "fetch", job_id, "-o", out, "--wait")
    cluster.kill_node(node)
    result, config = result_in(out), (out / "hb_mapper.yaml").read_text()
    assert result["verified"] and "rounding" in {change["remedy"] for change in result["changes"]}
    assert {"float_fitted.onnx", "model_output/tiny.bin"} <= set(result["files"])
    assert all(sha256((out / name).read_bytes()).hexdigest() == result["digests"][name] for name in result["files"])
    assert '"float_fitted.onnx"' in config and str(cluster.home) not in config + json.dumps(result)


def test_a_path_that_the_cluster_lacks_too_fails_the_job_with_its_message(cluster, tmp_path):
    submitted = on(cluster, "submit", *MODELS.values(), "--samples", tmp_path / "absent")
    assert "path on the cluster" in submitted.stderr
    fetched = on(cluster, "fetch", submitted.stdout.strip(), "-o", tmp_path / "out", "--wait", status=2)
    assert f"failed. {tmp_path / 'absent'}: does not exist" in fetched.stderr
    assert not (tmp_path / "out").exists()


def test_an_unknown_job_is_named(cluster):
    assert "no job qb-0/../x" in on(cluster, "status", "qb-0/../x", status=2).stderr


@pytest.mark.parametrize(("token", "message"), [("wrong", "refuses the token"), ("", "there is no token")])
def test_a_bad_token_is_named(cluster, tmp_path, token, message):
    env = cluster.env | {"RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)}
    assert message in on(cluster, "jobs", env=env, status=2).stderr
    run = ["run", *demo_job(tmp_path), "-o", tmp_path / "out", "--address", cluster.address]
    assert "the token is missing, or the cluster refuses it" in qbisect(*run, env=env, status=2).stderr


def test_each_kind_of_address_says_which_command_takes_it(cluster, tmp_path):
    job, options = [*demo_job(tmp_path), "-o", tmp_path / "out", "--address"], {"env": cluster.env, "status": 2}
    assert "qbisect submit" in qbisect("run", *job, cluster.url, **options).stderr
    assert "qbisect submit" in qbisect("run", *job, cluster.url.removeprefix("http://"), **options).stderr
    assert "qbisect run" in qbisect("submit", *job, cluster.address, **options).stderr


def test_an_unreachable_address_is_named(tmp_path):
    options = {"env": clusters.PLAIN_ENVIRONMENT | {"RAY_AUTH_TOKEN": "any"}, "status": 2}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and it does not listen
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "unreachable" in qbisect("jobs", "--address", f"http://{address}", **options).stderr
        run = ["run", *demo_job(tmp_path), "-o", tmp_path / "out", "--address", address]
        assert f"{address} is unreachable" in qbisect(*run, **options).stderr


@contextmanager
def answering(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(("body", "message"), [(json.dumps({"ray_version": "2.9.0"}), "Ray 2.9.0"), ("hi", "not Ray")])
def test_an_old_version_or_another_server_is_named(body, message):
    env = clusters.PLAIN_ENVIRONMENT | {"RAY_AUTH_TOKEN": "any"}
    with answering(body) as url:
        assert message in qbisect("jobs", "--address", url, env=env, status=2).stderr


def moved(job, inputs, mirror):
    """The job as its driver has it, with the submitter's files gone."""
    parcel = make_parcel(job)
    with (mirror.parent / "parcel.zip").open("w+b") as stream:
        write_archive(stream, parcel.files)
        zipfile.ZipFile(stream).extractall(mirror)
    shutil.rmtree(inputs)
    return parcel.job.model_copy(update={"mirror": mirror})


def test_a_list_travels_with_its_samples_in_order_wherever_they_lie(tmp_path):
    inputs = tmp_path / "inputs"
    (inputs / "lists").mkdir(parents=True)
    files = [inputs / "z far.npy", inputs / "lists" / "near.npy", inputs / "up.npy", inputs / "linked.npy"]
    for file, picture in zip(files, pictures.draw(4, 2), strict=True):
        np.save(file, picture)
    (inputs / "lists" / "link.npy").symlink_to(files[3])
    (inputs / "lists" / "all.txt").write_text(f"# four\n{files[0]}\nnear.npy\n../up.npy\nlink.npy\n")
    job = make_job(MODELS | {"samples": inputs / "lists" / "all.txt"})
    here = open_inputs(job).samples
    there = open_inputs(moved(job, inputs, tmp_path / "mirror")).samples
    assert (there.search, there.holdout) == (here.search, here.holdout)
    assert [Path(name).name for name in there.names.values()] == ["z far.npy", "near.npy", "up.npy", "link.npy"]


def test_a_build_travels_and_its_config_keeps_the_submitters_paths(build, tmp_path):
    folder = build("uneven")
    options = {"hb_config": folder / "model.yaml", "remedies": "int16"}  # new weights would need no calibration data
    here = run_inline(**options, output=tmp_path / "here")
    moved(make_job(options), folder, tmp_path / "mirror")
    there = run_inline(**options, output=tmp_path / "there", mirror=tmp_path / "mirror")
    assert there["overrides"] == here["overrides"]
    config = (tmp_path / "there" / "hb_mapper.yaml").read_text()
    assert config == (tmp_path / "here" / "hb_mapper.yaml").read_text()
    assert str(folder / "cal_x") in config


def test_bad_input_is_refused_before_it_travels(tmp_path):
    np.save(tmp_path / "small.npy", np.zeros((4, 2), np.float32))
    with pytest.raises(InputError, match=r"small\.npy"):
        make_parcel(make_job(MODELS | {"samples": tmp_path / "small.npy"}))
    with pytest.raises(InputError, match="does not exist"):
        make_parcel(make_job(MODELS | {"samples": "a/relative/typo"}))

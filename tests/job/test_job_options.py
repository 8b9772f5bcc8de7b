"""Goals, limits and the user's functions, as flags, job files and Python give them."""

import json
import pickle
import subprocess
import sys
import threading
from datetime import timedelta

import numpy as np
import pytest

from qbisect.errors import InputError
from qbisect.job.functions import UserFunction
from qbisect.job.options import make_job


def job_with(**options):
    return make_job({"float_model": "float.onnx", **options})


@pytest.mark.parametrize("typed", ["1%", "1 %", "0.01", 0.01, ".01", "1e-2", "1\N{FULLWIDTH PERCENT SIGN}"])
def test_a_drop_is_a_share_or_a_percentage(typed):
    assert job_with(max_drop=typed).max_drop == 0.01


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("10m", 600), ("90S", 90), ("1h", 3600), ("1h 30min", 5400), (45, 45), (timedelta(minutes=2), 120)],
)
def test_a_time_limit_has_units(typed, seconds):
    assert job_with(time_limit=typed).time_limit == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": "1"}, r"write 1% or 0\.01"),
        ({"max_drop": "100%"}, "below 100%"),
        ({"max_drop": True}, "such as 1%"),
        ({"max_drop": "1%", "recover": 0.8}, "--max-drop and --recover both"),
        ({"std": "1,0,1"}, "divided by 0"),
        ({"std": 2, "scale": 1}, "--scale and --std both"),
        ({"time_limit": "10ms"}, "such as 90s"),
        ({"time_limit": "1h30"}, "such as 90s"),
        ({"evaluate": "score.py"}, "FILE.py:function"),
        ({"preprocess": "nowhere.py:read"}, "no Python file nowhere.py"),
        ({"goal": np.zeros(900)}, "^--goal: a value of type ndarray is not valid"),
    ],
)
def test_a_wrong_value_is_told_the_right_form(options, message):
    with pytest.raises(InputError, match=message):
        job_with(**options)


@pytest.mark.parametrize("std", ["[[2, 4, 8]]", [[2, 4, 8]], np.array([2.0, 4, 8]), "2,4,8"])
def test_std_is_another_way_to_give_the_scale(std):
    job = job_with(std=std)
    assert job.scale == make_job(job.as_options()).scale == (0.5, 0.25, 0.125)


def test_a_job_file_is_stored_whole_and_a_flag_replaces_its_goal(tmp_path):
    (tmp_path / "mine.py").write_text("def read(path):\n    return path\n")
    file = tmp_path / "job.yaml"
    file.write_text(
        "float-model: f.onnx\ngoal: 30\ntime-limit: 10m\nkeep-float: head/*\nstart-from: old\nchip: RK3588\n"
        "preprocess: mine.py:read\nevaluate: mine:read\n"
    )
    job = make_job({"max_drop": "2%"}, file)
    assert (job.goal, job.max_drop, job.keep_float, job.chip) == (None, 0.02, ("head/*",), "rk3588")
    assert (job.start_from, job.preprocess(3)) == (tmp_path / "old", 3)
    assert make_job(json.loads(json.dumps(job.as_options()))) == job.model_copy(
        update={"output": job.output.absolute()}
    )


def test_an_edit_makes_another_function_and_its_error_shows_the_users_line(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("def score(x):\n    return 1 / x\n")
    first, same = (UserFunction("--metric", f"{file}:score") for _ in range(2))
    with pytest.raises(InputError, match=r"(?s)mine.py\", line 2.*ZeroDivisionError") as raised:
        first(0)
    assert "functions.py" not in str(raised.value)
    file.write_text("def score(x):\n    return 2 / x\n")
    assert repr(first) == repr(same) != repr(UserFunction("--metric", f"{file}:score"))
    file.unlink()
    assert pickle.loads(pickle.dumps(first))(4) == 0.25


def test_a_callable_travels_with_the_users_own_modules(tmp_path, monkeypatch):
    (tmp_path / "beside_the_notebook.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    import beside_the_notebook

    def plus(amount):
        return UserFunction("--metric", lambda x: beside_the_notebook.double(x) + amount)

    assert plus(1) == plus(1) != plus(2)
    worker = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)(20))"]
    assert subprocess.run(worker, input=pickle.dumps(plus(2)), capture_output=True).stdout == b"42\n"


def test_a_callable_that_cannot_travel_still_runs_here():
    lock = threading.Lock()
    function = job_with(evaluate=lambda: lock.locked()).evaluate
    assert function() is False
    with pytest.raises(InputError, match="cannot be sent to the workers"):
        repr(function)

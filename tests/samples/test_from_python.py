"""Samples that the user's own code makes: --preprocess, and Python's arrays, iterables and readers."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader

import qbisect
from models import chain, make_twins
from qbisect import InputError, schema
from qbisect.inputs.from_python import job_from_python
from qbisect.job.options import make_job
from qbisect.job.stored import job_after
from qbisect.samples import InputSpec, find_samples

INPUTS = [InputSpec("x", np.dtype("float32"), (1, 2))]
X = np.arange(6, dtype=np.float32).reshape(3, 1, 2)


class Reader(CalibrationDataReader):
    """Already read to its end."""

    feeds = iter(())

    def get_next(self):
        return next(self.feeds, None)

    def rewind(self):
        self.feeds = iter({"x": x} for x in X)


def read(job):
    samples = find_samples(job.samples, INPUTS, job).samples
    return [sample.name if sample.index is None else sample.index for sample in samples], [
        sample.read()["x"].tolist() for sample in samples
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"samples": X},
        {"samples": {"x": X[:, 0]}},
        {"samples": list(X)},
        {"samples": X.tolist()},
        {"samples": ({"x": x} for x in X)},
        {"samples": [(x,) for x in X]},
        {"samples": Reader()},
        {"samples": ["0 1", "2 3", "4 5"], "preprocess": lambda text: np.float32(text.split())},
    ],
)
def test_every_form_gives_the_same_samples_with_their_indexes(tmp_path, options):
    with job_from_python({"float_model": "f.onnx", "output": tmp_path, **options}, None) as job:
        assert read(job) == ([0, 1, 2], X.tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 3}, "samples: 3 is not valid"),
        ({"samples": iter(())}, "gave no samples"),
        ({"samples": [(X[0], np.array([1]))]}, r"2 array\(s\).*without the labels"),
        ({"samples": [(X[0], 1)]}, "sample 0: a value of type tuple is no sample"),
        ({"samples": ["nowhere.jpg"]}, "'nowhere.jpg' is no sample"),
        ({"samples": [{"y": X[0], "z": X[0]}]}, "names y, z"),
        ({"float_model": np.ones(999)}, "type ndarray is not valid"),
        ({"metric": np.ones(999)}, "type ndarray is not valid"),
    ],
)
def test_a_wrong_argument_gets_a_short_message(tmp_path, options, message):
    given = {"float_model": "f.onnx", "output": tmp_path, **options}
    with pytest.raises(InputError, match=message) as raised, job_from_python(given, None) as job:
        read(job)
    assert len(str(raised.value)) < 250


@pytest.mark.parametrize(
    ("names", "others"),
    [
        (["0.txt", "1.txt", "2.txt"], ["prep.py", "README.txt", "float.onnx"]),
        (["0.wav", "1.flac", "2.wav"], ["0.txt", "1.txt", "2.txt", "notes.txt"]),
        (["a/0.json", "a/1.json", "b/0.json"], []),
    ],
)
def test_preprocess_reads_files_of_any_kind_once(tmp_path, names, others):
    for name, x in zip([*names, *others], [*X, *X, *X], strict=False):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savetxt(tmp_path / name, x)
    calls = []
    job = make_job(
        {"float_model": "f", "samples": tmp_path, "preprocess": lambda at: calls.append(at) or np.loadtxt(at)}
    )
    assert read(job) == read(job) == (names, X.tolist()) and len(calls) == 3


def test_a_function_that_yields_makes_many_samples_and_its_error_names_the_file(tmp_path):
    (tmp_path / "prep.py").write_text(
        "def lines(path):\n    for line in open(path):\n        yield {'x': [float(n) for n in line.split()]}\n"
    )
    options = {"float_model": "f", "samples": tmp_path / "all.txt", "preprocess": f"{tmp_path}/prep.py:lines"}
    (tmp_path / "all.txt").write_text("0 1\n2 3\n4 5")
    assert read(make_job(options)) == ([f"all.txt[{at}]" for at in range(3)], X.tolist())
    (tmp_path / "all.txt").write_text("0 1\nwords")
    with pytest.raises(InputError, match=r"(?s)failed on \S+all.txt:\nTraceback[^\n]*\n  File \S+prep.py\", line 3"):
        read(make_job(options))


def test_models_and_samples_in_memory_give_the_plan_of_their_files_and_resume(tmp_path):
    quants = make_twins(tmp_path, chain(2))
    quants.rescale("layer_0_out", 30)
    options = quants.options(workers=1, goal=25)
    expected = qbisect.run(**options)
    options |= {name: onnx.load(options[name]) for name in ("float_model", "quantized_model")}
    result = qbisect.run(**options | {"samples": iter(quants.feeds)})
    assert type(result) is dict and result["overrides"] == expected["overrides"] != []
    assert result["work"]["reused"] and job_after(options["output"], tmp_path / "next", None).samples.is_file()
    assert qbisect.Result.__required_keys__ <= result.keys() & schema.Result.model_fields.keys()

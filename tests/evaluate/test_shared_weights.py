"""Large constants are kept in files, and all copies of a model refer to those."""

import pickle

import numpy as np
import onnx
import pytest

from jobs import qbisect
from models import Net, make_twins
from qbisect import InputError
from qbisect import run as run_job
from qbisect.job import limits
from qbisect.model.onnx_files import load_model
from qbisect.search.drafts import Drafts
from qbisect_workers.graph import weights
from qbisect_workers.runtimes.sessions import OrtSession

WIDTH = 256


@pytest.fixture
def quants(tmp_path):
    net, x = Net(x=[1, 4, WIDTH]), "x"
    for index in range(4):
        x = net("MatMul", x, net.random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5, name=f"layer_{index}")
    quants = make_twins(tmp_path, net.model(x))
    quants.rescale("layer_1_out", 16)
    return quants


def outputs_of(path, quants):
    return OrtSession(onnx.load(path)).run(quants.feeds[0])["layer_3_out"]


def test_a_model_holds_only_the_names_of_its_weights_and_gets_them_back(quants, tmp_path):
    whole = load_model(quants.float_model)
    with weights.kept_in(tmp_path):
        model = load_model(quants.float_model)
        assert model.ByteSize() < 2000 and weights.bytes_outside(model) == 4 * 4 * WIDTH**2
        assert weights.embedded(model) == whole.SerializeToString()


def test_the_result_is_that_of_whole_models(quants, tmp_path, monkeypatch):
    results = []
    for least in (2**14, 2**30):
        monkeypatch.setattr(weights, "LEAST_BYTES", least)
        results.append(run_job(**quants.options(workers=1, goal=30, output=tmp_path / str(least))))
    assert results[0]["verdict"] == "fixed" and results[0]["overrides"] == results[1]["overrides"]
    assert (tmp_path / f"{2**14}/mixed.onnx").read_bytes() == (tmp_path / f"{2**30}/mixed.onnx").read_bytes()


def test_no_model_of_a_search_with_new_weights_holds_them_in_memory(quants, monkeypatch):
    held, of = [], Drafts.of

    def watched(*arguments, **options):
        draft, formats = of(*arguments, **options)
        held.append(len(pickle.dumps((draft.quant.swaps, draft.quant.graph, draft.quant.source))))
        return draft, formats

    monkeypatch.setattr(weights, "LEAST_BYTES", 2**14)
    monkeypatch.setattr(Drafts, "of", watched)
    result = run_job(**quants.options(workers=1, goal=99, remedies="least_error,rounding"))
    assert "float_fitted.onnx" in result["files"] and max(held) < 4 * WIDTH**2


def test_weights_reach_the_workers_of_ray(quants, tmp_path):
    done = qbisect("run", *quants.arguments(), "--workers", 2, "--goal", 30, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert b"layer_1" in (tmp_path / "out/ort_overrides.json").read_bytes()


def test_models_past_the_limit_of_one_file_come_and_go_with_external_data(quants, tmp_path, monkeypatch):
    expected = outputs_of(quants.float_model, quants)
    for path in (quants.float_model, quants.quantized_model):
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}.data")
    monkeypatch.setattr(weights, "LEAST_BYTES", 2**14)
    monkeypatch.setattr(limits, "MODEL_BYTES", 2**17)
    result = run_job(**quants.options(workers=1, goal=30))
    assert result["verdict"] == "fixed" and "mixed.onnx.data" in result["files"]
    error = outputs_of(tmp_path / "out/mixed.onnx", quants) - expected
    assert np.square(error).sum() < 10 ** (-29 / 10) * np.square(expected).sum()
    with pytest.raises(InputError, match="past the limit"):
        run_job(quants.float_model, samples=quants.samples, output=tmp_path / "from_float", workers=1)

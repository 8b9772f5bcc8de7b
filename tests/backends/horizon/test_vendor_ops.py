"""The vendor's float ops in standard ones, against what the vendor's runtime gave to scripts/make_fixtures.py."""

import numpy as np
import onnx
import pytest

from places import FIXTURES
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.metrics.scoring import decibels
from qbisect.model.dialects.hz_ops import DIP, DOMAIN, SPELLINGS, in_standard_ops
from qbisect.model.pair import output_names
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.runtimes.simulator import Simulator

OPS = onnx.load(FIXTURES / "vendor_ops/ops.onnx")


def sqnr_db(reference, other):
    return decibels(np.square(reference).sum(), np.square(reference - other).sum())


@pytest.fixture(scope="module")
def outputs():
    theirs = np.load(FIXTURES / "vendor_ops/vendor.npz")
    return OrtSession(in_standard_ops(OPS)).run({"x": theirs["x"]}), theirs


@pytest.mark.parametrize("name", output_names(OPS))
def test_an_op_computes_what_the_vendors_runtime_does(outputs, name):
    ours, theirs = outputs
    assert ours[name].shape == theirs[name].shape
    np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-4, atol=1e-5)


def test_each_op_that_is_spelled_out_is_in_a_fixture():
    models = [OPS, *map(onnx.load, FIXTURES.glob("*/model_output/*_calibrated_model.onnx"))]
    assert {node.op_type for model in models for node in model.graph.node if node.domain == DOMAIN} >= {*SPELLINGS} - {
        DIP
    }


@pytest.mark.parametrize("name", ["warp", "caffe"])
def test_a_build_with_such_ops_is_simulated_as_the_vendors_runtime_runs_it(name):
    quant = open_inputs(make_job({"hb_config": FIXTURES / name / "model.yaml"})).pair.quant
    simulator, vendor = Simulator(quant.graph, quant.swaps), np.load(FIXTURES / name / "vendor.npz")
    floats = simulator.float_pass({"x": vendor["input x"]})
    (output,), (ours,) = output_names(quant.graph), simulator.run(simulator.place(quant.edits()), floats)
    exact, theirs = vendor[f"optimized_float {output}"], vendor[f"calibrated {output}"]
    assert sqnr_db(exact, floats[output]) > 80
    assert abs(sqnr_db(exact, ours) - sqnr_db(exact, theirs)) < 0.5

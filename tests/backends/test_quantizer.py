"""The first int8 model, for a user who gives the float model alone."""

from contextlib import closing

import numpy as np
import onnx
import pytest

from jobs import InlinePool
from models import Net, make_twins, residual
from qbisect import InputError
from qbisect.backends import BACKENDS
from qbisect.backends.ort import Ort
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs.first_quantization import quantize_first
from qbisect.job import output_folder
from qbisect.job.options import make_job
from qbisect.job.progress import Progress
from qbisect.model.graphs import Topology
from qbisect.model.pair import load_pair
from qbisect_workers.tasks.blobs import Catalog
from scores import outputs_of, sqnr_db

SPREAD = np.geomspace(0.01, 1, 8)


def first(tmp_path, model, **options):
    """The user's files, the float model as it was prepared, and the int8 model."""
    quants = make_twins(tmp_path, model)
    job, catalog = make_job(quants.options(quantized_model=None, **options)), Catalog()
    with output_folder.claimed(job.output) as state:
        pool = InlinePool(catalog, state / "blobs")
        with closing(CachedExecutor(pool, state / output_folder.MEASUREMENTS, Progress())) as executor:
            return quants, *quantize_first(job, catalog, executor)


def rounded_inputs(path):
    """By node, which of its inputs come from a DQ."""
    graph = onnx.load(path).graph
    made = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    found = {node.name: [at for at, name in enumerate(node.input) if name in made] for node in graph.node}
    return {name: places for name, places in found.items() if places}


def detector():
    net = Net(x=[1, 8, 8, 8])
    x = net.conv("x", "stem")
    x = net("Mul", x, net("Sigmoid", x))
    x = net.conv(net("Concat", x, net("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4), axis=1), "neck", (16, 8))
    x = net("Relu", x)
    bins = net("Softmax", net.conv(x, "head/boxes"), axis=1)
    boxes = net("Mul", net("Conv", bins, np.arange(8.0).reshape(1, 8, 1, 1), name="distance"), 80.0)
    return net.model(net("Concat", boxes, net("Sigmoid", net.conv(x, "head/scores")), axis=1))


def test_only_the_layers_are_quantized_and_the_decoding_is_not(tmp_path):
    *_, int8 = first(tmp_path, detector())
    assert rounded_inputs(int8) == {name: [0, 1] for name in ("stem", "neck", "head/boxes", "head/scores")}


def test_a_residual_block_runs_on_integers_from_end_to_end(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    x = net("Relu", net.conv("x", "stem"))
    x = net("Relu", net("Add", x, net.conv(net("Relu", net.conv(x, "inner")), "outer"), name="join"))
    *_, int8 = first(tmp_path, net.model(net.conv(x, "head")))
    assert rounded_inputs(int8) == {name: [0, 1] for name in ("stem", "inner", "outer", "join", "head")}


def test_a_kept_node_reads_floats_beside_a_quantized_one(tmp_path):
    *_, int8 = first(tmp_path, detector(), keep_float=["head/s*"])
    assert rounded_inputs(int8).keys() == {"stem", "neck", "head/boxes"}


def test_a_kept_matmul_is_found_after_it_became_a_gemm(tmp_path):
    net, x = Net(x=[1, 4, 8]), "x"
    for name in ("kept", "kept_not"):
        x = net("Tanh", net("Add", net("MatMul", x, net.random.normal(size=(8, 8)), name=name), np.ones(8)))
    *_, int8 = first(tmp_path, net.model(x), keep_float=["kept"])
    assert [name.partition("/")[0] for name in rounded_inputs(int8)] == ["kept_not"]


def test_nothing_left_to_quantize_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="--keep-float"):
        first(tmp_path, detector(), keep_float=["*"])


def test_a_backend_may_ask_for_symmetric_quantizers_everywhere(tmp_path, monkeypatch):
    class Npu(Ort):
        def first_settings(self, model):
            return {"everywhere": True, "symmetric": True}

    monkeypatch.setitem(BACKENDS, "ort", Npu())
    _, *paths = first(tmp_path, detector())
    quant = load_pair(*paths).quant
    assert {node.name for node in onnx.load(paths[0]).graph.node} <= rounded_inputs(paths[1]).keys()
    assert all(q.qparams.symmetric for q in quant.quantizers if not q.constant)
    assert all(len(node.input) == 3 for node in onnx.load(paths[1]).graph.node if "Linear" in node.op_type)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
@pytest.mark.parametrize("groups", [1, 8])
def test_narrow_channels_get_more_of_the_range(tmp_path, activation, groups):
    net = Net(x=[1, 8, 8, 8])
    x = net(activation, net("Conv", "x", np.diag(SPREAD)[..., None, None], SPREAD / 4))
    weights = (
        net.random.normal(size=(8, 8 // groups, 3, 3)) / (SPREAD if groups == 1 else SPREAD[:, None])[..., None, None]
    )
    quants, prepared, int8 = first(tmp_path, net.model(net("Conv", x, weights, np.zeros(8), group=groups), opset=14))
    paths = quants.float_model, prepared, int8, quants.quantized_model
    exact, same, ours, plain = (outputs_of(path, quants.feeds) for path in paths)
    assert sqnr_db(exact, same) > 100 and sqnr_db(exact, ours) > sqnr_db(exact, plain) + 8
    assert any(node.op_type == "Mul" for node in onnx.load(int8).graph.node) == (activation != "Relu")


def test_biases_make_up_for_the_mean_error_of_the_weights(tmp_path):
    net = Net(x=[64, 32])
    model = net.model(net("Gemm", net("Add", "x", 3.0), net.random.normal(size=(32, 16)), np.zeros(16)))
    quants, _, int8 = first(tmp_path, model)
    errors = (outputs_of(int8, quants.feeds) - outputs_of(quants.float_model, quants.feeds)).reshape(-1, 16)
    assert np.abs(errors.mean(axis=0)).max() < 0.1 * errors.std()


def test_random_nodes_give_the_same_file_in_each_run(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    model = net.model(net.conv(net("Add", net.conv("x"), net("RandomNormalLike", "x"))))
    one, other = (first(tmp_path / name, model)[2].read_bytes() for name in ("one", "other"))
    assert one == other and "RandomNormalLike" in {node.op_type for node in onnx.load_from_string(one).graph.node}


def test_every_weight_is_found_in_the_prepared_model(tmp_path):
    quant = load_pair(*first(tmp_path, residual())[1:]).quant
    assert quant.alignment.weights == quant.alignment.weights_found == 5
    assert all(weight.corrections for weight in quant.weights)
    assert "BatchNormalization" not in {node.op_type for node in Topology(quant.graph.graph).producers.values()}

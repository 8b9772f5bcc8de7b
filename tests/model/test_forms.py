"""Every way to write Q/DQ gives the same quantized model, and a mixed model that computes what is simulated."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantFormat

from jobs import run_inline
from models import Net, Twins, change, make_twins, residual
from places import FIXTURES
from promises import in_default_session, simulated
from qbisect import InputError
from qbisect.model.graphs import add_constant, replace_nodes
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, WIDE, Format, Recipe
from qbisect_workers.runtimes.sessions import OrtSession
from scores import outputs_of, sqnr_db


def layers():
    net = Net(x=[1, 8, 4, 4])
    rows = net("Reshape", net("Relu", net.conv(net.conv("x", "faulty"))), [1, 8, 16])
    hidden = net("Tanh", net("MatMul", rows, net.random.normal(size=(16, 16)) / 4))
    return net.model(net("MatMul", hidden, net.random.normal(size=(16, 4)), name="last"), opset=17)


def behind_each_q(op, *constants, **attributes):
    def rewrite(graph):
        names = [add_constant(graph, f"{op}_bound_{value}", np.array(value, np.uint8)) for value in constants]
        nodes = []
        for node in graph.node:
            nodes.append(node)
            if node.op_type == "QuantizeLinear":
                codes, node.output[0] = node.output[0], f"{node.output[0]}_{op}"
                nodes.append(helper.make_node(op, [node.output[0], *names], [codes], **attributes))
        replace_nodes(graph, nodes)

    return rewrite


def constants_as(make):
    """`make` gives the nodes that compute a constant, or None to leave it."""

    def rewrite(graph):
        made = {tensor.name: make(graph, tensor.name, numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        kept = [tensor for tensor in graph.initializer if made[tensor.name] is None]
        graph.ClearField("initializer")
        graph.initializer.extend(kept)
        replace_nodes(graph, [*graph.node, *(node for nodes in made.values() for node in nodes or ())])

    return rewrite


def sparse(name, array, flat):
    places = np.flatnonzero(array) if flat else np.argwhere(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(places), array.shape)


def as_attribute(graph, name, array):
    if array.dtype in (np.float32, np.int64) and array.ndim < 2:
        key = f"value_{'float' if array.dtype == np.float32 else 'int'}{'s' * array.ndim}"
        return [helper.make_node("Constant", [], [name], **{key: array.tolist()})]


def as_sparse_node(graph, name, array):
    return (
        [helper.make_node("Constant", [], [name], sparse_value=sparse(name, array, False))] if array.ndim > 1 else None
    )


def as_sparse_initializer(graph, name, array):
    if array.ndim > 1:
        graph.sparse_initializer.append(sparse(name, array, True))
        return []


def as_computed(graph, name, array):
    return [
        helper.make_node("Constant", [], [f"{name}_wide"], value=numpy_helper.from_array(array.astype(float))),
        helper.make_node("Cast", [f"{name}_wide"], [name], to=helper.np_dtype_to_tensor_dtype(array.dtype)),
    ]


def integer_output(graph):
    (last,) = (node for node in graph.node if node.output[0] == graph.output[0].name)
    last.CopyFrom(helper.make_node("Cast", last.input[:1], last.output, to=TensorProto.INT32))
    graph.output[0].type.tensor_type.elem_type = TensorProto.INT32
    graph.ClearField("value_info")


FORMS = {
    "plain": [],
    "Cast": [behind_each_q("Cast", to=TensorProto.UINT8)],
    "Clip and Cast": [behind_each_q("Cast", to=TensorProto.UINT8), behind_each_q("Clip", 0, 200)],
    "Identity": [behind_each_q("Identity")],
    "attributes": [constants_as(as_attribute)],
    "sparse nodes": [constants_as(as_sparse_node)],
    "sparse initializers": [constants_as(as_sparse_initializer)],
    "computed": [constants_as(as_computed)],
    "integer output": [integer_output],
}


def rewritten(tmp_path, rewrites, fault=None, **settings):
    quants = make_twins(tmp_path, layers(), reduce_range=True, **settings)
    if fault:
        quants.rescale("faulty_out", fault)
    model = onnx.load(quants.quantized_model)
    for rewrite in rewrites:
        rewrite(model.graph)
    onnx.save(model, quants.quantized_model)
    return quants


def random_recipe(quant, seed):
    random = np.random.default_rng(seed)
    formats = []
    for q in quant.quantizers:
        span = tuple(1.5 * bound for bound in np.clip(q.qparams.bounds, *np.divide(q.clamp, 1.5)))
        choices = [{}, {"bits": WIDE}, {"bits": WIDE}, {"bits": FLOAT}, {"span": span}, {"guard": "unfused"}]
        formats.append(Format(q.tensor_id, "test", **random.choice(choices)))
    for weight in quant.weights:
        choices = [{}, {"bits": WIDE}, {"bits": FLOAT}, {"guard": "unfused"}, {"guard": "unsigned"}]
        formats.append(Format(weight.tensor_id, "test", **random.choice(choices)))
    return Recipe.of(formats)


def check_promises(quants, seeds):
    """The quantized model without edits is the float model; with them it is the given one, or a mixed one."""
    pair = load_pair(quants.float_model, quants.quantized_model)
    quant, feeds = pair.quant, quants.feeds
    exact = outputs_of(quants.float_model, feeds)
    assert quant.alignment.weights_found == quant.alignment.weights > 0
    assert sqnr_db(exact, simulated(quant, (), feeds)) > 55
    for recipe in (Recipe(), *(random_recipe(quant, seed) for seed in seeds)):
        model = mixed_model(quant, recipe)
        onnx.checker.check_model(model, full_check=True)
        assert model.graph.output == pair.given.graph.output
        promised = min(sqnr_db(exact, simulated(quant, quant.edits(recipe), feeds)), 60)
        assert min(sqnr_db(exact, in_default_session(pair, model, feeds)), 60) == pytest.approx(promised, abs=1), recipe
    return pair


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_its_promises(tmp_path, form):
    quants = rewritten(tmp_path, FORMS[form])
    pair = check_promises(quants, range(4))
    exact = outputs_of(quants.float_model, quants.feeds)
    promised = sqnr_db(exact, simulated(pair.quant, pair.quant.edits(), quants.feeds))
    assert sqnr_db(exact, in_default_session(pair, pair.given, quants.feeds)) == pytest.approx(promised, abs=0.5)
    assert [q.tensor for q in pair.quant.quantizers if q.frozen] == ["last_out"] * (form == "integer output")


@pytest.mark.parametrize("form", ["Cast", "sparse initializers", "integer output"])
def test_each_form_is_fixed(tmp_path, form):
    result = run_inline(**rewritten(tmp_path, FORMS[form], fault=30).options(metric="sqnr", goal=25))
    assert (result["verdict"], result["culprits"][0]["node"]) == ("fixed", "faulty")


def test_an_integer_output_of_integer_ops(tmp_path):
    check_promises(rewritten(tmp_path, [integer_output], quant_format=QuantFormat.QOperator), range(2))


@pytest.mark.parametrize("name", ["torch", "torch_fake", "brevitas", "brevitas_6_bits"])
def test_exports_of_pytorch_and_brevitas(tmp_path, name):
    """scripts/make_exports.py made the files with the real tools."""
    folder = FIXTURES / "exports"
    feeds = [{"x": sample} for sample in np.load(folder / "samples.npy")]
    quants = Twins(folder / "torch_float.onnx", folder / f"{name}.onnx", folder / "samples.npy", feeds)
    pair = load_pair(quants.float_model, quants.quantized_model)
    quant, exact = pair.quant, outputs_of(quants.float_model, feeds)
    assert quant.alignment.weights_found == quant.alignment.weights == 3
    assert sqnr_db(exact, simulated(quant, (), feeds)) > 100
    given = sqnr_db(exact, outputs_of(quants.quantized_model, feeds))
    assert sqnr_db(exact, simulated(quant, quant.edits(), feeds)) == pytest.approx(given, abs=0.1)
    result = run_inline(**quants.options(output=tmp_path, metric="sqnr", goal=given + 2, remedies="int16,weights"))
    assert result["verdict"] == "fixed"
    assert sqnr_db(exact, in_default_session(pair, onnx.load(tmp_path / "mixed.onnx"), feeds)) > given + 1.5


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", [layers, residual])
def test_a_mixed_model_is_a_quantized_model_too(tmp_path, model, seed):
    quants = make_twins(tmp_path, model(), reduce_range=True)
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    recipe = random_recipe(quant, seed)
    kept = Recipe.of(each for each in recipe.formats if each.tensor_id != quant.weights[0].tensor_id)
    onnx.save(mixed_model(quant, kept), quants.quantized_model)
    again = check_promises(quants, range(10, 13)).quant
    left = [q.tensor for q in quant.quantizers if quant.qparams(q, kept)]
    assert sorted(q.tensor for q in again.quantizers) == sorted(left)


@pytest.mark.parametrize("scale", [0, np.inf])
@pytest.mark.parametrize("kind", ["activation", "weights", "one channel"])
def test_a_scale_of_zero_or_infinity_can_be_undone(tmp_path, kind, scale):
    quants = make_twins(tmp_path, layers(), reduce_range=True)
    model = onnx.load(quants.quantized_model)
    name = "faulty_out_scale" if kind == "activation" else "constant_0_scale"
    change(model, name, lambda old: np.where(np.arange(8) == 3, scale, old) if kind == "one channel" else old * scale)
    onnx.save(model, quants.quantized_model)
    pair = load_pair(quants.float_model, quants.quantized_model)
    quant, exact = pair.quant, outputs_of(quants.float_model, quants.feeds)
    assert sqnr_db(exact, simulated(quant, (), quants.feeds)) > 100
    if kind == "activation":
        cure = Format(
            next(q.tensor_id for q in quant.quantizers if q.tensor == "faulty_out"), "range", span=(-2.5, 2.5)
        )
    else:
        cure = Format(next(weight.tensor_id for weight in quant.weights if weight.node == "faulty"), "weights", WIDE)
    assert sqnr_db(exact, in_default_session(pair, mixed_model(quant, Recipe.of([cure])), quants.feeds)) > 28


@pytest.mark.parametrize(
    ("rewrite", "words"),
    [(behind_each_q("Cast", to=TensorProto.INT8), "cannot hold them"), (behind_each_q("Abs"), "computes with the int")],
)
def test_other_work_on_codes_is_refused(tmp_path, rewrite, words):
    quants = rewritten(tmp_path, [rewrite])
    with pytest.raises(InputError, match=words):
        load_pair(quants.float_model, quants.quantized_model)


DRAWS = {
    "normal like": lambda net, x: net("Add", x, net("RandomNormalLike", x, scale=0.5)),
    "uniform": lambda net, x: net("Add", x, net("RandomUniform", shape=[1, 8, 4, 4], low=-1.0, seed=3.0)),
    "two": lambda net, x: net("Add", x, net("Sub", net("RandomUniformLike", x), net("RandomUniformLike", x))),
    "Bernoulli": lambda net, x: net("Mul", x, net("Bernoulli", np.full((8, 4, 4), 0.7))),
    "Dropout": lambda net, x: net("Dropout", x, 0.3, True),
    "Multinomial": lambda net, x: net(
        "Add", x, net("Cast", net("Multinomial", np.log([[0.2, 0.8]] * 4), sample_size=4), to=TensorProto.FLOAT)
    ),
}


@pytest.mark.parametrize("draw", DRAWS)
def test_random_nodes_draw_the_same_everywhere(tmp_path, draw):
    net = Net(x=[1, 8, 4, 4])
    quants = make_twins(tmp_path, net.model(net.conv(DRAWS[draw](net, net.conv("x"))), opset=17), reduce_range=True)
    pair, feeds = load_pair(quants.float_model, quants.quantized_model), quants.feeds
    session = OrtSession(pair.float_model)
    exact = np.stack([next(iter(session.run(feed).values())) for feed in feeds[::-1]])[::-1]
    assert sqnr_db(exact, simulated(pair.quant, (), feeds)) > 100
    mixed = mixed_model(pair.quant, Recipe())
    for model in (pair.given, mixed):
        assert sqnr_db(exact, in_default_session(pair, model, feeds)) > 25
    assert [node.op_type for node in mixed.graph.node] == [node.op_type for node in pair.given.graph.node]
    # The noise is as large as the real one, and each sample has its own.
    nearby = [{"x": feeds[0]["x"] + np.float32(step / 10000)} for step in range(64)]
    pinned = np.stack([next(iter(session.run(feed).values())) for feed in nearby])
    assert pinned.std(axis=0).mean() == pytest.approx(
        outputs_of(quants.float_model, nearby).std(axis=0).mean(), rel=0.15
    )

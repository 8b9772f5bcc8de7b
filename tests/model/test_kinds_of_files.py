"""Layers inside If, Loop and Scan; a dynamic LSTM; weight-only models; and float16 scales."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from jobs import run_inline
from models import Net, make_twins
from promises import in_default_session, simulated
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, WIDE, Format, Recipe
from qbisect_workers.graph.subgraphs import all_nodes, rename, rewrite
from scores import as_run, sqnr_db

WIDTH = 32
LARGE = np.arange(WIDTH) == 3


def dense(net, x, name, outlier=0.0):
    """With an outlier, its input has a huge channel that it ignores."""
    x = net("Add", x, outlier * LARGE, name=f"{name}_in")
    return net(
        "Tanh",
        net("MatMul", x, net.random.normal(size=(WIDTH, WIDTH)) / 6 * ~LARGE[:, None], name=name),
        name=f"{name}_end",
    )


def body(net, build, *inputs):
    """It holds its own constants."""
    outer, net.nodes, first = net.nodes, [], len(net.constants)
    typed = [helper.make_tensor_value_info(name, kind, None if kind == 1 else []) for name, kind in inputs]
    outputs = [helper.make_tensor_value_info(*value, None) for value in build()]
    graph = helper.make_graph(net.nodes, "body", typed, outputs, net.constants[first:])
    rename(graph, {tensor.name: f"inner_{tensor.name}" for tensor in graph.initializer})
    net.nodes, net.constants = outer, net.constants[:first]
    return graph


def in_branches(net, x, outlier):
    """Both have the same names, as in a merged decoder. Only one has the fault."""
    flag = net("Greater", net("ReduceSum", "x", keepdims=0), 0.0, name="flag")
    then, other = (body(net, lambda o=o: [(dense(net, x, "faulty", o), TensorProto.FLOAT)]) for o in (0.0, outlier))
    return net("If", flag, then_branch=then, else_branch=other, name="holder")


def in_loop(net, x, outlier):
    def step():
        return [(net("Identity", "go", name="on"), TensorProto.BOOL), (dense(net, "h", "faulty", outlier), 1)]

    steps = body(net, step, ("i", TensorProto.INT64), ("go", TensorProto.BOOL), ("h", TensorProto.FLOAT))
    return net("Loop", 2, True, x, body=steps, name="holder")


def in_scan(net, x, outlier):
    rows = body(net, lambda: [(dense(net, "row", "faulty", outlier), 1)], ("row", TensorProto.FLOAT))
    return net("Scan", x, body=rows, num_scan_inputs=1, name="holder")


def in_nested_bodies(net, x, outlier):
    def step():
        return [(net("Identity", "go", name="on"), TensorProto.BOOL), (in_branches(net, "h", outlier), 1)]

    steps = body(net, step, ("i", TensorProto.INT64), ("go", TensorProto.BOOL), ("h", TensorProto.FLOAT))
    return net("Loop", 2, True, x, body=steps, name="outer")


def plain(net, x, outlier):
    return dense(net, x, "faulty", outlier)


def behind_lstm(net, x, outlier):
    """The LSTM is the faulty layer, and gives only its last state."""
    x = net("Reshape", net("Add", x, outlier * LARGE), np.array([4, 1, WIDTH]))
    gates = [net.constant(net.random.normal(size=(2, 4 * WIDTH, WIDTH)) / 6 * ~LARGE) for _ in "wr"]
    settings = {"hidden_size": WIDTH, "direction": "bidirectional"}
    net.nodes.append(helper.make_node("LSTM", [x, *gates], ["", "state"], "faulty", **settings))
    return net("Reshape", "state", np.array([2, WIDTH]))


def behind_table(net, x, outlier):
    rows = net("Gather", net.random.normal(size=(WIDTH, WIDTH)), net("ArgMax", "x", axis=1, keepdims=0), name="table")
    return dense(net, net("Add", x, rows), "faulty", outlier)


def network(middle, outlier):
    net = Net(x=[4, WIDTH])
    model = net.model(dense(net, middle(net, dense(net, "x", "first"), outlier), "last"), opset=21)
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info(model.graph.output[0].name, 1, [None, WIDTH]))
    return model


def dynamic(model, path):
    quantize_dynamic(
        model, path, reduce_range=True, per_channel=True, extra_options={"EnableSubgraph": True, "DefaultTensorType": 1}
    )
    return onnx.load(path)


def by_layer(change):
    """A quantizer that puts `change(node, weights, constant)` in the place of each MatMul and Gather."""

    def quantize(model, _):
        def visit(graph):
            for inner in (each.g for node in graph.node for each in node.attribute if each.HasField("g")):
                visit(inner)
            stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}

            def nodes_for(node):
                def constant(role, values, kind=None):
                    values = np.asarray(values, helper.tensor_dtype_to_np_dtype(kind) if kind else None)
                    graph.initializer.append(numpy_helper.from_array(values, f"{node.name}_{role}"))
                    return f"{node.name}_{role}"

                weights = stored.get(node.input[node.op_type == "MatMul"]) if node.name in names else None
                return [node] if weights is None else change(node, weights, constant)

            names = {node.name for node in graph.node if node.op_type in ("MatMul", "Gather")}
            rewrite(graph, nodes_for)

        visit(model.graph)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        return model

    return quantize


def in_blocks(rows, bits):
    """Symmetric codes for blocks of 16 along each row, and their scales."""
    blocks = rows.reshape(len(rows), -1, 16)
    scales = np.abs(blocks).max(axis=2, keepdims=True) / (2 ** (bits - 1) - 1)
    return np.round(blocks / scales), scales[..., 0]


def n_bits(bits, level):
    def change(node, weights, constant):
        if node.op_type == "Gather":
            codes, scales = in_blocks(weights, 4)
            stored = [constant("codes", codes.reshape(weights.shape), TensorProto.INT4), constant("scales", scales)]
            inputs, op, form = [stored[0], node.input[1], stored[1]], "GatherBlockQuantized", {}
        else:
            codes, scales = in_blocks(weights.T, bits)
            codes = (codes + 2 ** (bits - 1)).astype(np.uint8)
            codes = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
            inputs, op = [node.input[0], constant("codes", codes), constant("scales", scales)], "MatMulNBits"
            form = {"K": WIDTH, "N": WIDTH, "bits": bits, "accuracy_level": level}
        name = f"{node.name}_Q{bits}"
        return [helper.make_node(op, inputs, node.output, name, domain="com.microsoft", block_size=16, **form)]

    return by_layer(change)


@by_layer
def behind_dq(node, weights, constant):
    codes, scales = in_blocks(weights.T, 8)
    inputs = [constant("codes", codes.reshape(weights.shape).T, TensorProto.INT8), constant("scales", scales.T)]
    node.input[1] = f"{node.name}_weights"
    return [helper.make_node("DequantizeLinear", inputs, node.input[1:], axis=0, block_size=16), node]


@by_layer
def behind_cast(node, weights, constant):
    scales, node.input[1] = np.abs(weights).max(axis=0) / 127, f"{node.name}_weights"
    codes = constant("codes", np.round(weights / scales), TensorProto.INT8)
    cast = helper.make_node("Cast", [codes], [f"{codes}_cast"], to=TensorProto.FLOAT)
    return [cast, helper.make_node("Mul", [cast.output[0], constant("scales", scales)], node.input[1:]), node]


@by_layer
def tied(node, weights, constant):
    """As a language model's last layer reads the codes of its embedding."""
    step, node.input[1] = np.abs(weights).max() / 127, f"{node.name}_weights"
    codes = constant("codes", np.round(weights.T / step), TensorProto.INT8)
    turn = helper.make_node("Transpose", [codes], [f"{codes}_turned"])
    return [turn, helper.make_node("DequantizeLinear", [turn.output[0], constant("step", step)], node.input[1:]), node]


def static(outlier):
    """Q and DQ nodes before each MatMul, with a range that holds the outlier where there is one."""

    def change(node, weights, constant):
        top = outlier if node.name == "faulty" and outlier else 1.0
        grid = [constant("step", np.float32(2 * top / 250)), constant("zero", np.uint8(128))]
        step = np.abs(weights).max() / 127
        stored = [
            constant("codes", np.round(weights / step) + 128, TensorProto.UINT8),
            constant("scale", step),
            grid[1],
        ]
        source, node.input[:] = node.input[0], [f"{node.name}_x", f"{node.name}_weights"]
        return [
            helper.make_node("QuantizeLinear", [source, *grid], [f"{node.name}_q"]),
            helper.make_node("DequantizeLinear", [f"{node.name}_q", *grid], node.input[:1]),
            helper.make_node("DequantizeLinear", stored, node.input[1:]),
            node,
        ]

    return by_layer(change)


def halved(quantize, keep_io_types=True):
    def both(model, path):
        return convert_float_to_float16(quantize(model, path), keep_io_types=keep_io_types, op_block_list=[])

    return both


OUTLIER = 200.0
KINDS = {
    "dynamic If": (in_branches, dynamic),
    "dynamic Loop": (in_loop, dynamic),
    "dynamic If in a Loop": (in_nested_bodies, dynamic),
    "static If": (in_branches, static(OUTLIER)),
    "static Loop": (in_loop, static(OUTLIER)),
    "static Scan": (in_scan, static(OUTLIER)),
    "LSTM": (behind_lstm, dynamic),
    "8-bit blocks": (plain, n_bits(8, 4)),
    "8-bit blocks in an If": (in_branches, n_bits(8, 4)),
    "8-bit blocks in float16": (plain, halved(n_bits(8, 4))),
    "weights behind a DQ": (plain, behind_dq),
    "transposed weights in an If": (in_branches, tied),
    "weights behind a DQ in an If": (in_branches, behind_dq),
    "float16 scales": (plain, halved(static(OUTLIER))),
}
SOUND_INPUTS = {"4-bit blocks": (behind_table, n_bits(4, 0)), "weights behind a Cast": (plain, behind_cast)}


def files(folder, middle, quantize, outlier=OUTLIER):
    quants = make_twins(folder, network(plain, 0.0))
    onnx.save(network(middle, outlier), quants.float_model)
    onnx.save(quantize(network(middle, outlier), quants.quantized_model), quants.quantized_model)
    return quants


@pytest.mark.parametrize("kind", KINDS | SOUND_INPUTS)
def test_the_simulation_gives_what_the_file_does(tmp_path, kind):
    quants = files(tmp_path, *(KINDS | SOUND_INPUTS)[kind])
    pair, exact = load_pair(quants.float_model, quants.quantized_model), as_run(quants.float_model, quants.feeds)
    quant = pair.quant
    assert quant.alignment.weights == quant.alignment.weights_found >= 3
    assert sqnr_db(exact, simulated(quant, (), quants.feeds)) > 55
    real = sqnr_db(exact, in_default_session(pair, pair.given, quants.feeds))
    assert sqnr_db(exact, simulated(quant, quant.edits(), quants.feeds)) == pytest.approx(real, abs=1)
    ids = [each.tensor_id for each in (*quant.quantizers, *quant.weights)]
    for bits in (WIDE, FLOAT):
        mixed = mixed_model(quant, Recipe.of(Format(tensor_id, "float", bits) for tensor_id in ids))
        assert (mixed.graph.input, mixed.graph.output) == (pair.given.graph.input, pair.given.graph.output)
        assert sqnr_db(exact, in_default_session(pair, mixed, quants.feeds)) > 40


@pytest.mark.parametrize("kind", KINDS)
def test_the_faulty_layer_is_named_and_cured(tmp_path, kind):
    quants = files(tmp_path, *KINDS[kind])
    result = run_inline(**quants.options(metric="sqnr", goal=25))
    assert result["verdict"] == "fixed" and result["culprits"][0]["node"].startswith("faulty")
    exact, mixed = (as_run(path, quants.feeds) for path in (quants.float_model, tmp_path / "out/mixed.onnx"))
    assert sqnr_db(exact, mixed) > 24
    ops = {node.op_type for node in all_nodes(onnx.load(tmp_path / "out/mixed.onnx").graph)}
    assert ops & {"DequantizeLinear", "MatMulInteger", "MatMulNBits"}


def test_4_bit_weights_go_back_to_float_until_the_goal_is_met(tmp_path):
    quants = files(tmp_path, behind_table, n_bits(4, 0), outlier=0.0)
    exact = as_run(quants.float_model, quants.feeds)
    goal = sqnr_db(exact, as_run(quants.quantized_model, quants.feeds)) + 2
    result = run_inline(**quants.options(metric="sqnr", goal=goal))
    assert (result["verdict"], result["culprits"][0]["cause"]) == ("fixed", "weights")
    assert sqnr_db(exact, as_run(tmp_path / "out/mixed.onnx", quants.feeds)) > goal - 0.3
    assert "MatMulNBits" in {node.op_type for node in onnx.load(tmp_path / "out/mixed.onnx").graph.node}


def test_a_float_model_with_its_layers_in_bodies_is_quantized_there(tmp_path):
    quants = files(tmp_path, in_branches, dynamic, outlier=0.0)
    result = run_inline(**quants.options(quantized_model=None, metric="sqnr", goal=25))
    ops = [node.op_type for node in all_nodes(onnx.load(tmp_path / "out/int8.onnx").graph)]
    assert result["verdict"] == "healthy" and ops.count("MatMulInteger") == 4

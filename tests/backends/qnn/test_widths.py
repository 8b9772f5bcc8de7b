"""The form that the HTP needs, and the prices of regions. No emulator runs here."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

from models import Net, chain, make_twins, residual
from qbisect.backends.qnn.backend import Qnn
from qbisect.backends.qnn.widths import for_htp
from qbisect.model.dialects.qdq import PAIR
from qbisect.model.graphs import Topology
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect.remedies.protocol import Move, cost_of
from qbisect_workers.runtimes.sessions import OrtSession
from scores import outputs_of, sqnr_db


def quant_of(twins):
    return load_pair(twins.float_model, twins.quantized_model).quant


def raising(quant, *nodes):
    return Recipe.of(Format(q.tensor_id, "int16", WIDE) for q in quant.quantizers if q.node in nodes)


def types_around(model):
    """For each op, the integer types of the activations that it reads and writes."""
    topology = Topology(model.graph)

    def types(node):
        before = (topology.producers[name] for name in node.input if name in topology.producers)
        pairs = [
            *(each for each in before if each.input[0] not in topology.constants),
            *topology.readers[node.output[0]],
        ]
        assert all(each.op_type in PAIR for each in pairs)
        return {topology.array(each.input[2]).dtype.name for each in pairs}

    return {node.name: types(node) for node in model.graph.node if node.op_type not in PAIR}


def db(twins, model):
    session = OrtSession(model)
    outputs = np.stack([next(iter(session.run(feed).values())) for feed in twins.feeds])
    return sqnr_db(outputs_of(twins.float_model, twins.feeds), outputs)


def test_a_wide_tensor_widens_the_ops_on_both_its_sides_and_no_other(tmp_path):
    quant = quant_of(make_twins(tmp_path, chain(4)))
    types = types_around(for_htp(mixed_model(quant, raising(quant, "layer_1")), lambda _: {}))
    assert types == {"layer_0": {"uint8"}, "layer_1": {"uint16"}, "layer_2": {"uint16"}, "layer_3": {"uint8"}}


def test_a_tensor_between_two_wide_ops_is_not_converted(tmp_path):
    quant = quant_of(make_twins(tmp_path, chain(4)))
    model = for_htp(mixed_model(quant, raising(quant, "layer_0", "layer_2")), lambda _: {})
    assert sum(node.op_type == "QuantizeLinear" for node in model.graph.node) == 5


@pytest.mark.parametrize(
    "settings", [{}, {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}}]
)
@pytest.mark.parametrize("every", [1, 3, 100])
def test_each_op_has_one_unsigned_type_and_nothing_is_lost(tmp_path, settings, every):
    twins = make_twins(tmp_path, residual(), **settings)
    quant = quant_of(twins)
    mixed = mixed_model(quant, raising(quant, *(q.node for q in quant.quantizers[every - 1 :: every])))
    model = for_htp(mixed, lambda names: dict.fromkeys(names, (-8.0, 8.0)))
    assert all(types in ({"uint8"}, {"uint16"}) for types in types_around(model).values())
    assert db(twins, model) > db(twins, mixed) - 0.5


def test_a_bias_has_the_scale_of_its_converted_input_and_does_not_overflow(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    weights = net.random.normal(size=(8, 8, 1, 1)) * np.array([1e-5, *[1] * 7]).reshape(8, 1, 1, 1)
    twins = make_twins(tmp_path, net.model(net("Conv", "x", weights, np.full(8, 0.1), name="conv")))
    quant = quant_of(twins)
    model = for_htp(mixed_model(quant, raising(quant, "conv")), lambda _: {})
    topology = Topology(model.graph)
    (conv,) = (node for node in model.graph.node if node.op_type == "Conv")
    of_input, of_weights, of_bias = (topology.array(topology.producers[name].input[1]) for name in conv.input)
    np.testing.assert_allclose(of_bias, of_input * of_weights, rtol=1e-6)
    np.testing.assert_allclose(of_bias * topology.array(topology.producers[conv.input[2]].input[0]), 0.1, atol=1e-3)


def test_a_connected_region_costs_less_than_as_many_scattered_tensors(tmp_path):
    quant = quant_of(make_twins(tmp_path, chain(12)))
    moves = {
        option.quantizers[0].node: Move(Recipe(), option.cost, shared=option.shared)
        for option in Qnn().int16_options(quant)
    }
    connected, scattered = (cost_of([moves[f"layer_{at}"] for at in places]) for places in ((4, 5, 6), (1, 5, 9)))
    assert moves["layer_5"].cost < connected < scattered / 2
    assert cost_of(list(moves.values())) == pytest.approx(Qnn().full_cost(quant))

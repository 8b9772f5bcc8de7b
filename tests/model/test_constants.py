import numpy as np
import pytest
from onnx import helper, numpy_helper

from qbisect.model.constants import hoist_constants


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ({"value": numpy_helper.from_array(np.uint8([[1, 2]]), "another name")}, np.uint8([[1, 2]])),
        ({"value_float": 0.5}, np.float32(0.5)),
        ({"value_floats": [0.5]}, np.float32([0.5])),
        ({"value_int": 3}, np.int64(3)),
        ({"value_ints": [3, -1]}, np.int64([3, -1])),
        ({"value_string": "猫"}, np.array("猫", object)),
        ({"value_strings": ["a", "b"]}, np.array(["a", "b"], object)),
    ],
)
def test_a_constant_node_of_any_form_becomes_an_initializer(attribute, expected):
    graph = helper.make_graph([helper.make_node("Constant", [], ["c"], **attribute)], "g", [], [])
    hoist_constants(graph)
    (tensor,) = graph.initializer
    assert (tensor.name, len(graph.node)) == ("c", 0)
    np.testing.assert_array_equal(numpy_helper.to_array(tensor), expected, strict=True)

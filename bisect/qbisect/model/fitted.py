"""The user's float model with a plan's weights, for those who quantize it again with a tool of their own."""

import numpy as np
import onnx

from qbisect.model.graphs import Topology
from qbisect.model.layers import find_layers
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair
from qbisect.model.quant_model import QuantModel
from qbisect_workers.graph.weights import tensor_of


def fitted_float(pair: Pair, quant: QuantModel) -> onnx.ModelProto | None:
    """None if the quantizer had changed one of those layers, as by folding a BatchNorm into it."""
    model = load_model(pair.float_path)
    own, nodes = Topology(model.graph), {node.name: node for node in model.graph.node}
    owners = {weight.tensor_id: nodes.get(weight.node, onnx.NodeProto()) for weight in quant.weights}
    for layer in find_layers(quant):
        inputs = [*owners[layer.tensor_id].input, "", "", ""]
        for stored, name in ((layer.weights, own.origin(inputs[1])), (layer.bias, own.origin(inputs[2]))):
            if not stored or np.array_equal(old := pair.quant.topology.array(stored), quant.topology.array(stored)):
                continue
            if name not in own.constants or len(own.users(name)) > 1 or not np.array_equal(own.array(name), old):
                return None
            own.constants[name].CopyFrom(tensor_of(quant.topology.array(stored), name))
    return model

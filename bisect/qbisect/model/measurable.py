"""A quantized model with the outputs by which it is compared."""

import onnx
from onnx import TensorProto, helper

from qbisect.model.by_node import NodeQuantModel
from qbisect.model.graphs import add_constant, copy_of
from qbisect.model.halves import with_single_ends
from qbisect.model.quant_model import QuantModel
from qbisect_workers.graph.edits import CONTRIB, import_contrib

FLOATS = (TensorProto.FLOAT, TensorProto.UNDEFINED)


def measurable(model: onnx.ModelProto, quant: QuantModel) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Its own outputs stay, and nodes are added only behind them, so that a runtime fuses what it would have fused."""
    model = copy_of(quant.as_measured(model) if isinstance(quant, NodeQuantModel) else model)
    model = with_single_ends(model) if quant.halves else model
    kinds = {name: TensorProto.UNDEFINED for node in model.graph.node for name in node.output}
    kinds |= {value.name: value.type.tensor_type.elem_type for value in model.graph.output}

    def is_codes(name: str) -> bool:
        """Not an output that is an integer in the float model too."""
        source, producers = name, quant.topology.producers
        while source not in quant.by_id and source in producers and producers[source].op_type == "Identity":
            source = producers[source].input[0]
        return kinds.get(name) not in FLOATS and (name not in kinds or source in quant.by_id)

    wanted = (value.name for value in quant.graph.graph.output)
    names = tuple(_dequantized(model, quant, name, name in kinds) if is_codes(name) else name for name in wanted)
    shown = {value.name for value in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in shown)
    return model, names


def _dequantized(model: onnx.ModelProto, quant: QuantModel, name: str, is_output: bool) -> str:
    """For a tensor of which the model has only the codes: as its output, or between two integer ops."""
    tensor_id, output = name, f"{name}::real"
    while tensor_id not in quant.by_id:
        tensor_id = quant.topology.producers[tensor_id].input[0]
    qparams = quant.by_id[tensor_id].qparams
    roles = zip(("scale", "zero"), qparams.parameters(), strict=True)
    parameters = [add_constant(model.graph, f"{output}::{role}", values) for role, values in roles]
    codes = name if is_output else quant.topology.producers[name].input[0]
    cast = helper.make_node("Cast", [codes], [f"{output}::codes"], to=helper.np_dtype_to_tensor_dtype(qparams.dtype))
    inputs = [*cast.output, *parameters]
    model.graph.node.extend(
        [cast, helper.make_node("DequantizeLinear", inputs, [output], domain=CONTRIB, axis=qparams.axis)]
    )
    import_contrib(model)
    return output

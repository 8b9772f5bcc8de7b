"""The float model that a CPU's plans are made from, as it is shipped and as it is measured."""

from collections.abc import Mapping

import onnx
from onnx import helper

from qbisect.backends.cpu.one_token import keep_one_token
from qbisect.errors import InputError
from qbisect.model.graphs import copy_of, opset_of
from qbisect.model.lineage import name_sources, sources_of
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair, output_names, showing
from qbisect_workers.graph.cpu_layers import Layer
from qbisect_workers.graph.cpu_nodes import LEAST_OPSET, in_int8
from qbisect_workers.graph.cpu_weights import Fit
from qbisect_workers.graph.subgraphs import all_nodes


class Source:
    def __init__(self, pair: Pair) -> None:
        self._pair, self.outputs = pair, output_names(pair.float_model)
        self.compared = {node.name for node in all_nodes(pair.float_model.graph)}
        model = load_model(pair.float_path)
        try:
            model = (
                onnx.version_converter.convert_version(model, LEAST_OPSET) if opset_of(model) < LEAST_OPSET else model
            )
        except RuntimeError as error:
            raise InputError(
                f"{pair.float_path}: its opset is too old for int8 on a CPU ({error}). "
                f"Export it at opset {LEAST_OPSET} or later."
            ) from None
        name_sources(model, sources_of(pair.quant.source))
        # The tensors that are compared are outputs for now, so that no rewrite changes what they hold.
        self._own = output_names(model)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs if name not in self._own)
        self.one_token = keep_one_token(model)
        self.model = copy_of(model)  # a message keeps the memory of all that it ever held

    def shipped(self, fits: Mapping[Layer, Fit]) -> bytes:
        model = in_int8(self.model, fits)
        del model.graph.output[len(self._own) :]
        return model.SerializeToString()

    def measured(self, fits: Mapping[Layer, Fit]) -> bytes:
        """The same nodes, with the inputs, the outputs and the random draws of the quantized model."""
        model = in_int8(self.model, fits)
        for own, fed in zip(model.graph.input, self._pair.float_model.graph.input, strict=True):
            if own.name != fed.name:
                model.graph.node.insert(0, helper.make_node("Identity", [fed.name], [own.name]))
                own.name = fed.name
        model = self._pair.noise.pinned(model)
        return (model if output_names(model) == self.outputs else showing(model, self.outputs)).SerializeToString()

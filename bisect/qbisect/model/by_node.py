"""Models with no calibrated ranges, which int16 cannot help: their cure is to leave some nodes in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import onnx

from qbisect.model.graphs import MOVING_OPS, data_inputs
from qbisect.model.quant_model import Quantizer, QuantizerGroup, QuantModel
from qbisect.model.recipe import Recipe
from qbisect_workers.graph.edits import ExactGrid, QuantParams


@dataclass(frozen=True)
class Unit:
    """The tensor ids of the tensors and weights that go back to float32 together."""

    tensor_ids: tuple[str, ...]
    cost: float


@dataclass(frozen=True, eq=False)
class NodeQuantModel(QuantModel):
    calibrated = False

    @property
    def is_qdq(self) -> bool:
        return True

    @property
    def units(self) -> Sequence[Unit]:
        raise NotImplementedError

    def mixed(self, recipe: Recipe) -> onnx.ModelProto:
        raise NotImplementedError

    def as_measured(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """The given or a mixed model, as it is to be run for a score."""
        return model

    @cached_property
    def groups(self) -> tuple[QuantizerGroup, ...]:
        groups = (
            tuple(self.by_id[tensor_id] for tensor_id in unit.tensor_ids if tensor_id in self.by_id)
            for unit in self.units
        )
        frozen = ((quantizer,) for quantizer in self.quantizers if quantizer.frozen)
        places = {tensor_id: place for place, tensor_id in enumerate(self.by_id)}
        ordered = sorted(filter(None, (*groups, *frozen)), key=lambda group: places[group[0].tensor_id])
        return tuple(QuantizerGroup(group, group[0], group) for group in ordered)

    @cached_property
    def promoted(self) -> dict[str, QuantParams]:
        return {q.tensor_id: q.qparams if q.frozen else ExactGrid() for q in self.quantizers}

    def qparams(self, quantizer: Quantizer, recipe: Recipe) -> QuantParams | None:
        return None if quantizer.tensor_id in recipe.bits and not quantizer.frozen else quantizer.qparams

    def copies(self) -> list[tuple[Quantizer, ...]]:
        """The quantizers that hold the same values, behind a Reshape or the like."""
        return self._linked(
            lambda one, other, _: not (one.frozen or other.frozen),
            lambda node: (data_inputs(node), 1.0) if node.op_type in (*MOVING_OPS, "Relu", "Cast") else ((), 0),
        )

"""--target qnn: mixed.onnx runs wholly on the HTP, and is measured on Qualcomm's emulator."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from qbisect.backends.emulation import built, require
from qbisect.backends.ort import AnyNpu
from qbisect.backends.protocols import Artefact, Backend, Delivery, Int16Option, Toolchain
from qbisect.backends.qdq import Mixed, with_fitted_float
from qbisect.backends.qnn.widths import for_htp
from qbisect.backends.regions import Op, Regions
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.options import Job
from qbisect.job.output_folder import MIXED
from qbisect.model.dialects.qdq import PAIR
from qbisect.model.graphs import LEARNED_OPS, Topology
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import Pair, input_specs
from qbisect.model.quant_model import QuantModel, Weight
from qbisect.model.recipe import Recipe, Span
from qbisect.remedies.ranges import HEADROOM
from qbisect.wording import tr
from qbisect_workers.graph.weights import embedded
from qbisect_workers.qnn import handlers
from qbisect_workers.qnn.emulator import OnHtp, QnnToolchain
from qbisect_workers.runtimes.toolchains import ToolchainSpec

# By the version of their HTP. The runtime's own soc_model would ignore a name that it does not know.
CHIPS = {
    "68": ("sm8350", "qcs6490", "sc8280xp"),
    "69": ("sm8450", "sm8475"),
    "73": ("sm8550", "qcs8550", "sc8380xp"),
    "75": ("sm8650",),
    "79": ("sm8750",),
    "81": ("sm8850",),
}
# Costs are in bytes moved. A guess, as Qualcomm gives no figure: its matrix unit is about this much faster than memory.
MULTIPLICATIONS_A_BYTE = 32
CONVERSION_BYTES = 3  # for each value: one on its 8-bit side, and two on the other
HOW_TO_INSTALL = "Run: pip install 'qbisect[qnn]'. It needs Linux on x86-64."


@dataclass(frozen=True, eq=False)
class Qnn(AnyNpu):
    """Its config is that of ONNX Runtime's quantizer. It has no float tensors and no 16-bit weights, as old chips."""

    name, has_chips, prefers_new_weights = "qnn", True, True
    job: Job | None = None

    def toolchain_spec(self, job: Job) -> ToolchainSpec | None:
        return QnnToolchain(job.toolchain_place)

    def for_job(self, job: Job, pair: Pair) -> Backend:
        _chip_options(job.chip)
        if not pair.quant.is_qdq:
            raise InputError("--target qnn takes a float model, or a float model and its QDQ model. Give those.")
        return replace(self, job=job)

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        regions = _regions(quant)
        return [regions.option(option.quantizers) for option in super().int16_options(quant)]

    def full_cost(self, quant: QuantModel) -> float:
        return _regions(quant).full_cost

    def float_costs(self, quant: QuantModel) -> dict[str, float]:
        return {}

    def weight_cost(self, quant: QuantModel, weight: Weight) -> float | None:
        return None

    def kept_in_float(self, quant: QuantModel, nodes: Collection[str]) -> Recipe | None:
        return None

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain:
        assert self.job
        if not self.job.builds:
            return super().toolchain(evaluator, pair)
        require(QnnToolchain(self.job.toolchain_place), self.job, evaluator.executor, HOW_TO_INSTALL)
        return Emulator(evaluator, pair, self.job, self.file)

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        """Only a build measures the tensors that have no range, and puts its own file in place of this one."""
        return {MIXED: for_htp(mixed_model(quant, recipe), lambda _: {}).SerializeToString()}

    def how_to_apply(self, path: str) -> str:
        return tr(
            "To quantize again, give {path} to get_qnn_qdq_config as init_overrides, and measure that model.",
            path=path,
        )

    def how_to_prove(self) -> str:
        return tr("Run again without --builds 0, so that Qualcomm's compiler builds it.")


class Emulator(Toolchain):
    basis, effort, tolerance = "compiled", 40, 1.5

    def __init__(self, evaluator: Evaluator, pair: Pair, job: Job, config: str) -> None:
        self._evaluator, self._pair, self._job, self._config, self.budget = evaluator, pair, job, config, job.builds
        self.notes = [tr("The cost of int16 is qbisect's estimate: Qualcomm's emulator gives no latency.")]
        if varying := [spec.name for spec in pair.inputs if None in (spec.shape or (None,))]:
            raise InputError(
                f"--target qnn: the samples of {listing(varying)} differ in shape, and the NPU needs one shape. "
                "Resize or pad them to the shape that you will deploy."
            )
        if input_specs(pair.quant.source) != pair.inputs:
            self.notes.append(tr("The NPU needs fixed shapes, so mixed.onnx takes only the shape of these samples."))

    def what_ran(self) -> str:
        if self._job.chip:
            return tr("It ran wholly on Qualcomm's HTP emulator for {chip}, not on a board.", chip=self._job.chip)
        return tr("It ran wholly on Qualcomm's HTP emulator, not on a board.")

    def given(self) -> Artefact:
        """No plan can mend what fails here."""
        artefact = self.build(self._pair.quant, Recipe())
        if artefact.error:
            raise InputError(
                f"{self._job.float_model}: Qualcomm's compiler cannot build it for the NPU: {artefact.error}\n"
                "Export the model without such ops, end it before them, or give a newer --chip."
            )
        return artefact

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        model, outputs = self._pair.measurable(mixed_model(quant, recipe))
        blob = self._evaluator.catalog.add(embedded(self._for_htp(model, quant)))
        probe = OnHtp(((handlers.MODEL, blob),), json.dumps({"options": _chip_options(self._job.chip)}), outputs)
        report, error = built(self._evaluator.executor, probe, self.effort)
        if error:
            return Artefact.failed(error)
        if on_cpu := sorted(report["on_cpu"].tolist(), key=lambda node: node[0] in PAIR):
            kinds = dict.fromkeys(kind for kind, _ in on_cpu if kind not in PAIR) or [on_cpu[0][0]]
            error = tr("it leaves {ops} to the CPU, first at {node}", ops=listing(kinds), node=on_cpu[0][1])
            return replace(Artefact.failed(error), spoiled=tuple(name for _, name in on_cpu))
        return Mixed(probe, quant=quant, recipe=recipe)

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        assert isinstance(artefact, Mixed)
        model = self._for_htp(mixed_model(artefact.quant, artefact.recipe), artefact.quant)
        delivery = Delivery({MIXED: model.SerializeToString()}, ship=(MIXED,))
        return with_fitted_float(delivery, self._pair, artefact.quant, self._config)

    def _for_htp(self, model: onnx.ModelProto, quant: QuantModel) -> onnx.ModelProto:
        for value in model.graph.input:
            value.CopyFrom(quant.topology.values.get(value.name, value))
        return for_htp(model, partial(_ranges, self._evaluator.on(quant)))


def _ranges(evaluator: Evaluator, names: Collection[str]) -> Mapping[str, Span]:
    values = evaluator.quant.topology.values
    floats = (
        name for name in names if name in values and values[name].type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    )
    seen = evaluator.extremes(floats, evaluator.samples.search)
    return {name: (low * HEADROOM, high * HEADROOM) for name, (low, high) in seen.items() if np.isfinite(high - low)}


def _regions(quant: QuantModel) -> Regions:
    topology = quant.topology

    def widening(op: Op) -> float:
        moved = sum(topology.elements(name) or 1 for name in op.tensor_ids)
        return moved + sum(_multiplications(topology, node) for node in op.nodes) / MULTIPLICATIONS_A_BYTE

    return Regions(quant, widening, CONVERSION_BYTES)


def _multiplications(topology: Topology, node: onnx.NodeProto) -> int:
    if node.op_type not in LEARNED_OPS:
        return 0
    first, second = ([size or 1 for size in topology.shape(name) or (1,)] for name in node.input[:2])
    values = topology.elements(node.input[0] if node.op_type == "ConvTranspose" else node.output[0]) or 1
    return values * (math.prod(second[1:]) if node.op_type.startswith("Conv") else first[-1])


def _chip_options(chip: str | None) -> dict[str, str]:
    if not chip:
        return {}
    for version, names in CHIPS.items():
        if chip in (version, f"v{version}", *names):
            return {"htp_arch": version}
    known = ", ".join(f"v{version} ({', '.join(names)})" for version, names in CHIPS.items())
    raise InputError(f"--chip {chip}: qbisect does not know it. Give the version of its HTP: {known}.")

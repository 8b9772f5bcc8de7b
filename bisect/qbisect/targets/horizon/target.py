"""D-Robotics' targets: hb_mapper for the RDK X5 and X3, and hb_compile for the S100 and J6."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from qbisect import schema
from qbisect.errors import InputError, listing
from qbisect.job.options import Job
from qbisect.job.output_folder import FITTED
from qbisect.job.yaml_files import round_trip
from qbisect.measure.meter import Meter
from qbisect.targets.horizon.build import Build, caffe_as_onnx, find_build
from qbisect.targets.horizon.calibration import as_chosen
from qbisect.targets.horizon.chips import BY_MARCH, S100, X5, Chip
from qbisect.targets.horizon.compiler import Compiler
from qbisect.targets.horizon.config import CALIBRATION, MODEL, changed, merged
from qbisect.targets.horizon.pinning import (
    SATURATING,
    dense_convs,
    feeds_an_output,
    pinned_config,
    pinned_model,
)
from qbisect.targets.horizon.restructuring import COPY, PINNED, gated_convs, plain, with_gates_apart
from qbisect.targets.horizon.rewriting import REMAINDER, REWRITTEN_MODEL, SUM, Rewrite, Rewriter, name_nodes_as
from qbisect.targets.horizon.rules import Rules
from qbisect.targets.protocols import Group, SplitGate, Toolchain
from qbisect.targets.qdq import QdqTarget
from qbisect.targets.simulation import Simulation
from qbisect.twin.onnx_files import load_model
from qbisect.twin.pair import Pair
from qbisect.twin.recipe import WIDE, Recipe
from qbisect.twin.twin import Quantizer, Twin, Weight
from qbisect.wording import tr
from qbisect_workers.horizon.toolchain import find_hb_mapper

REMOVING = ("remove_node_type", "remove_node_name")  # the user's code may then read the integers of an output
LEAST_COST = 4096  # of any further step on the BPU, however small its tensor


class HbCompile(QdqTarget):
    name, file = "hb_compile", "quant_config.json"

    def groups(self, twin: Twin) -> list[Group]:
        return Rules(S100, twin).groups()

    def config(self, plan: schema.Prescription) -> str:
        inputs = {"InputType0": "input0", "InputType1": "input1"}
        nodes = {
            node: {inputs[key]: kind for key, kind in types.items()}
            if types.keys() <= inputs.keys()
            else {"qtype": "int16"}
            for node, types in node_info(plan.overrides).items()
        }
        return json.dumps({"node_config": nodes}, indent=2) + "\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return [override for override in plan.overrides if override.remedy != "int16"]

    def how_to_apply(self, path: str) -> str:
        return tr("Name {path} as quant_config under calibration_parameters, and build with hb_compile.", path=path)


@dataclass(frozen=True, eq=False)
class HbMapper(QdqTarget):
    """Its builds are measured, in case the chip's rules fall short."""

    name, file, has_latency = "hb_mapper", "hb_mapper.yaml", True
    chip: Chip = X5
    wide: str = "int16"
    most_groups: int | None = None
    build: Build | None = None  # the user's
    builds: int = 0
    timed: bool = False  # whether latencies are held against a limit
    rewriter: Rewriter | None = None

    def for_job(self, job: Job, pair: Pair) -> "HbMapper":
        """The config says which chip it is for, and names the float model that a plan may rewrite."""
        build = None if pair.twin.is_qdq else find_build(job)
        if job.toolchain and build and not job.address and not find_hb_mapper(str(job.toolchain)):
            raise InputError(
                f"--toolchain {job.toolchain}: it has no bin/hb_mapper. Give the Python environment that holds it."
            )
        target = replace(self, build=build, builds=job.builds, timed=bool(job.max_latency))
        if not (build and build.config):
            return target
        target = replace(target, chip=BY_MARCH.get(build.config.get(MODEL, "march"), X5))
        if not target.chip.has_int16:
            return replace(target, wide="cpu", most_groups=6)
        paths = build.config.paths(MODEL, "onnx_model")
        if "weights" in job.remedies and not paths:
            return replace(target, rewriter=Rewriter(caffe_as_onnx(build), pair.float_model))
        if "weights" in job.remedies and paths and job.located(paths[0]).is_file():
            original, imported = load_model(job.located(paths[0])), job.located(build.stage("original_float"))
            if imported.is_file():
                name_nodes_as(original, load_model(imported))
            return replace(target, rewriter=Rewriter(original, pair.float_model))
        return target

    def groups(self, twin: Twin) -> list[Group]:
        if not _is_pinned(twin):
            return self._rules(twin).groups()
        groups = self._rules(twin).groups() * self.chip.has_int16
        if self.build and self.build.config and any(self.build.config.get(MODEL, key) for key in REMOVING):
            groups = [group for group in groups if not any(feeds_an_output(twin, q.slot) for q in group.quantizers)]
        return [replace(group, cost=group.cost + LEAST_COST) for group in groups]

    def refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        return self._rules(twin).refusal(quantizer)

    def weight_cost(self, twin: Twin, weight: Weight) -> float | None:
        return None if _is_pinned(twin) else self._rules(twin).weight_cost(weight)

    def takes_new_weights(self, twin: Twin) -> bool:
        return bool(self.build and self.build.config) or super().takes_new_weights(twin)

    def opened(self, twin: Twin, pair: Pair) -> Twin:
        return twin if twin.is_qdq else plain(twin, pair.float_model, self.chip)

    def fixed_ranges(self, twin: Twin) -> Collection[str]:
        inputs = (node.input[0] for node in twin.source.graph.node if node.op_type in SATURATING)
        return () if twin.is_qdq else frozenset(inputs)

    def gates(self, twin: Twin) -> dict[str, SplitGate]:
        rules = self._rules(twin)
        return {
            node: SplitGate(slots, rules.gate_cost(slots[0]) + LEAST_COST) for node, slots in gated_convs(twin).items()
        }

    def with_gates_apart(self, twin: Twin, pair: Pair, nodes: Collection[str]) -> Twin:
        return with_gates_apart(twin, pair.float_model, nodes)

    def toolchain(self, meter: Meter, pair: Pair) -> Toolchain:
        if not (self.build and self.builds and meter.gate.pool.has_toolchain):
            return super().toolchain(meter, pair)
        if not self.build.located(integer := self.build.stage("quantized")).is_file():
            note = tr("{file} is missing, so nothing was measured on a compiled model.", file=integer)
            return Simulation(meter, self, [note])
        return Compiler(meter, pair, self, self.build, self.chip, self.builds, self.timed)

    def models(self, twin: Twin, recipe: Recipe) -> dict[str, bytes]:
        if _is_pinned(twin):
            return {FITTED: pinned_model(twin, recipe).SerializeToString()}
        if self.rewriter and (rewrite := self._rewrite(twin, recipe)):
            return {REWRITTEN_MODEL: self.rewriter.model(rewrite).SerializeToString()}
        return super().models(twin, recipe)

    def hb_config(self, twin: Twin, recipe: Recipe) -> str | None:
        if not (self.build and self.build.config):
            return None
        if _is_pinned(twin):
            return pinned_config(self.build.config, twin, recipe)
        text = self.build.config.portable()
        if settings := dict(twin.applied.settings) or (as_chosen(self.build) if recipe else {}):
            text = changed(text, {(CALIBRATION, key): settings[key] for key in sorted(settings)})
        return changed(text, {(MODEL, "onnx_model"): REWRITTEN_MODEL}) if self._rewrite(twin, recipe) else text

    def config(self, plan: schema.Prescription) -> str:
        if _holds(plan, FITTED):
            return plan.hb_config or ""
        return merged(
            plan.hb_config, node_info(plan.overrides, _holds(plan, REWRITTEN_MODEL)), cpu_nodes(plan.overrides)
        )

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        taken = ("int16", "cpu", *(["weights"] if _holds(plan, REWRITTEN_MODEL) else []))
        return [override for override in plan.overrides if override.remedy not in taken]

    def caveats(self, twin: Twin, recipe: Recipe) -> list[str]:
        if _is_pinned(twin):
            return _pinned_notes(twin, recipe)
        notes, rewrite = [], self._rewrite(twin, recipe)
        if settings := [f"{key}: {value}" for key, value in sorted(dict(twin.applied.settings).items()) if value]:
            notes.append(tr("The config calibrates with these settings: {settings}.", settings=", ".join(settings)))
        if recipe and not self.chip.has_int16:
            notes.append(
                tr(
                    "The X3 has no int16, so the plan runs nodes on the CPU. They are many times slower there, and "
                    "each splits the BPU's work and adds two conversions. The compiler's latency leaves all that out: "
                    "time it on the board."
                )
            )
        if rewrite:
            notes.append(
                tr("The config builds {file}, which computes what your float model does.", file=REWRITTEN_MODEL)
            )
        if rewrite.split:
            notes.append(tr("Convs split in two: {nodes}.", nodes=listing(rewrite.split)))
        if rewrite.dense:
            notes.append(tr("Convs made dense: {nodes}.", nodes=listing(rewrite.dense)))
        return notes

    def how_to_apply(self, path: str) -> str:
        return f"hb_mapper makertbin --config {path}"  # it finds the model's type, ONNX or Caffe, itself

    def _rules(self, twin: Twin) -> Rules:
        if _is_pinned(twin):
            return Rules(self.chip, twin, {node.name for node in twin.graph.graph.node if node.op_type == "Conv"})
        return Rules(self.chip, twin, self.rewriter.convs if self.rewriter else ())

    def _rewrite(self, twin: Twin, recipe: Recipe) -> Rewrite:
        """What a recipe needs changed in the user's float model."""
        return self.rewriter.needed_for(twin, recipe) if self.rewriter else Rewrite()


def _is_pinned(twin: Twin) -> bool:
    return PINNED in twin.applied.formats


def _holds(plan: schema.Prescription, model: str) -> bool:
    """Whether the config builds this file of the output folder. The user's own model has an absolute path."""
    return bool(plan.hb_config) and round_trip().load(plan.hb_config)[MODEL].get("onnx_model") == model


def _pinned_notes(twin: Twin, recipe: Recipe) -> list[str]:
    notes = [
        tr(
            "The config builds {file}. It has new weights, and holds all ranges and types, so hb_mapper does not "
            "calibrate it again. Run qbisect again when you change your model.",
            file=FITTED,
        )
    ]
    if dense := dense_convs(twin, recipe):
        notes.append(tr("Convs made dense: {nodes}.", nodes=listing(dense)))
    copies = (node for node in twin.source.graph.node if node.output[0].endswith(COPY) and node.input[0] in recipe.bits)
    if readers := [reader.name for node in copies for reader in twin.topology.readers[node.output[0]]]:
        notes.append(tr("These nodes take no int16, and read an int8 copy: {nodes}.", nodes=listing(readers)))
    return notes


def node_info(overrides: Sequence[schema.Override], split: bool = False) -> dict[str, dict[str, str]]:
    """No 'ON' key: BPU would drag nodes there that the compiler keeps on the CPU, and CPU is never wanted."""
    info: dict[str, dict[str, str]] = defaultdict(dict)
    for override in (
        override for override in overrides if override.bits == WIDE and override.remedy not in ("weights", "cpu")
    ):
        for reader in override.readers:
            # InputType2 and higher fail the build, so those nodes get all of their inputs raised.
            info[reader.node][f"InputType{reader.input if reader.input < 2 else ''}"] = "int16"
        if not override.readers:
            info[override.node]["OutputType"] = "int16"
    for override in (override for override in overrides if split and override.remedy == "weights"):
        if override.node in info:
            info[override.node + REMAINDER].update(info[override.node])
        info[override.node + SUM]["InputType"] = "int16"
    return dict(info)


def cpu_nodes(overrides: Iterable[schema.Override]) -> list[str]:
    moved = (override for override in overrides if override.remedy == "cpu")
    names = (name for o in moved for name in (*([o.node] if o.computed else []), *(r.node for r in o.readers)))
    return list(dict.fromkeys(names))

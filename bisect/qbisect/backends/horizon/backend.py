"""D-Robotics' targets: hb_mapper for the RDK X5 and X3, and hb_compile for the S100 and J6."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from qbisect import schema
from qbisect.backends.horizon.build import Build, caffe_as_onnx, layer_times
from qbisect.backends.horizon.calibration import as_chosen, settings_of
from qbisect.backends.horizon.chips import BY_MARCH, S100, X5, Chip
from qbisect.backends.horizon.compiler import Compiler
from qbisect.backends.horizon.config import CALIBRATION, MODEL, changed, merged, split_items
from qbisect.backends.horizon.pinning import (
    dense_convs,
    feeds_an_output,
    pinned_config,
    pinned_model,
)
from qbisect.backends.horizon.remedies import Asymmetric, Dips, Gates, Pinning, Settings
from qbisect.backends.horizon.restructuring import COPY, is_pinned
from qbisect.backends.horizon.rewriting import REMAINDER, REWRITTEN_MODEL, SUM, Rewrite, Rewriter, name_nodes_as
from qbisect.backends.horizon.rules import Rules
from qbisect.backends.horizon.source import BuildSource
from qbisect.backends.horizon.splits import dip_quantizers
from qbisect.backends.horizon.staleness import find_build
from qbisect.backends.protocols import Int16Option, Toolchain
from qbisect.backends.qdq import QdqBackend
from qbisect.backends.simulation import Simulation
from qbisect.backends.source import Source
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.options import Job
from qbisect.job.output_folder import FITTED
from qbisect.job.yaml_files import round_trip
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import WIDE, Recipe
from qbisect.wording import tr
from qbisect_workers.graph.weights import embedded
from qbisect_workers.horizon import toolchain as vendor
from qbisect_workers.horizon.toolchain import find_hb_mapper
from qbisect_workers.runtimes.toolchains import ToolchainSpec


class HbCompile(QdqBackend):
    name, file = "hb_compile", "quant_config.json"

    def first_settings(self, model: Path) -> dict[str, Any]:
        return {"everywhere": True, "symmetric": True}

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        return Rules(S100, quant).int16_options()

    def config(self, plan: schema.Prescription) -> str:
        """`qtype` sets all inputs of a node, in every release. With no calibration given, hmct would try several."""
        given = round_trip().load(plan.hb_config or "{}").get(CALIBRATION) or {}
        method = given.get("calibration_type") if given.get("calibration_type") in ("kl", "max") else "max"
        activation = {
            "calibration_type": method,
            "max_percentile": float(given.get("max_percentile") or 1),
            "per_channel": bool(given.get("per_channel")),
            "asymmetric": "asymmetric" in split_items(given.get("optimization")),
        }
        types = node_info(plan.overrides)
        outputs = {"model_output_type": "int16"} if any("OutputType" in each for each in types.values()) else {}
        nodes = {node: {"qtype": "int16"} for node, each in types.items() if each.keys() != {"OutputType"}}
        return (
            json.dumps({"model_config": {"activation": activation, **outputs}, "node_config": nodes}, indent=2) + "\n"
        )

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return [override for override in plan.overrides if override.remedy != "int16"]

    def how_to_apply(self, path: str) -> str:
        return tr("Name {path} as quant_config under calibration_parameters, and build with hb_compile.", path=path)


@dataclass(frozen=True, eq=False)
class HbMapper(QdqBackend):
    """Its builds are measured, in case the chip's rules fall short."""

    name, file, has_latency, costs_are_us = "hb_mapper", "hb_mapper.yaml", True, True
    outputs, dialects = (FITTED, REWRITTEN_MODEL), ("hz_calibration",)
    own_remedies = (Settings(), Pinning(), Dips(), Gates(), Asymmetric())
    float_model: onnx.ModelProto = field(default_factory=onnx.ModelProto)
    chip: Chip = X5
    wide: str = "int16"
    most_groups: int | None = None
    build: Build | None = None  # the user's
    builds: int = 0
    timed: bool = False  # whether latencies are held against a limit
    rewriter: Rewriter | None = None
    layer_us: Mapping[str, float] = field(default_factory=dict)  # by node: its time in the user's build

    @property
    def reads_integers(self) -> bool:
        """Whether the user's code depends on the integer type of each output."""
        return bool(self.build and self.build.config and self.build.config.removes_nodes)

    @property
    def words(self) -> Mapping[str, str]:
        return {**super().words, "cpu": tr("The plan runs its nodes on the CPU.")}

    def source(self, job: Job) -> Source | None:
        build = None if job.quantizes_first else find_build(job)
        return BuildSource(job, build) if build else None

    def toolchain_spec(self, job: Job) -> ToolchainSpec | None:
        return vendor.Toolchain(job.toolchain_place)

    def first_settings(self, model: Path) -> dict[str, Any]:
        raise InputError("--target hb_mapper quantizes from a config. Give --hb-config in place of the model.")

    def how_to_prove(self) -> str:
        return tr("Run again with --hb-config and --toolchain, so that hb_mapper builds and measures it.")

    def for_job(self, job: Job, pair: Pair) -> "HbMapper":
        """The config says which chip it is for, and names the float model that a plan may rewrite."""
        build = None if pair.quant.is_qdq else find_build(job)
        if job.toolchain and build and not job.address and not find_hb_mapper(str(job.toolchain)):
            raise InputError(
                f"--toolchain {job.toolchain}: it has no bin/hb_mapper. Give the Python environment that holds it."
            )
        backend = replace(
            self, build=build, float_model=pair.float_model, builds=job.builds, timed=bool(job.max_latency)
        )
        if not (build and build.config):
            return backend
        if job.located(build.stage("quantized")).is_file():
            backend = replace(backend, layer_us=layer_times(build.results))
        backend = replace(backend, chip=BY_MARCH.get(build.config.get(MODEL, "march"), X5))
        if not backend.chip.has_int16:
            return replace(backend, wide="cpu", most_groups=6)
        may_rewrite = not job.asked_remedies.isdisjoint({"weights", "all", "auto"})
        paths = build.config.paths(MODEL, "onnx_model")
        if may_rewrite and not paths:
            return replace(backend, rewriter=Rewriter(caffe_as_onnx(build), pair.float_model))
        if may_rewrite and paths and job.located(paths[0]).is_file():
            original, imported = load_model(job.located(paths[0])), job.located(build.stage("original_float"))
            if imported.is_file():
                name_nodes_as(original, load_model(imported))
            return replace(backend, rewriter=Rewriter(original, pair.float_model))
        return backend

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        if not self.chip.has_int16 and (self.timed or is_pinned(quant)):  # nothing tells the latency on the CPU
            return []
        dips = dip_quantizers(quant)
        options = [each for each in self.rules(quant).int16_options() if each.quantizers[0].tensor_id not in dips]
        if self.reads_integers:
            options = [
                each for each in options if not any(feeds_an_output(quant, q.tensor_id) for q in each.quantizers)
            ]
        return options

    def refusal(self, quant: QuantModel, quantizer: Quantizer) -> str | None:
        return self.rules(quant).refusal(quantizer)

    def weight_cost(self, quant: QuantModel, weight: Weight) -> float | None:
        return None if is_pinned(quant) else self.rules(quant).weight_cost(weight)

    def takes_new_weights(self, quant: QuantModel) -> bool:
        return bool(self.build and self.build.config) or super().takes_new_weights(quant)

    def fixed_ranges(self, quant: QuantModel) -> Collection[str]:
        return dip_quantizers(quant)

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain:
        if not (self.build and self.builds and evaluator.executor.pool.offers(vendor.Toolchain.resource)):
            return super().toolchain(evaluator, pair)
        if not self.build.located(integer := self.build.stage("quantized")).is_file():
            note = tr("{file} is missing, so nothing was measured on a compiled model.", file=integer)
            return Simulation(evaluator, [note])
        return Compiler(evaluator, pair, self, self.build, self.chip, self.builds, self.timed)

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        if is_pinned(quant):
            return {FITTED: embedded(pinned_model(quant, recipe))}
        if self.rewriter and (rewrite := self._rewrite(quant, recipe)):
            return {REWRITTEN_MODEL: embedded(self.rewriter.model(rewrite))}
        return super().models(quant, recipe)

    def base_config(self, quant: QuantModel, recipe: Recipe) -> str | None:
        if not (self.build and self.build.config):
            return None
        if is_pinned(quant):
            return pinned_config(self.build.config, self.build.plan_folder)
        text = self.build.config.portable(self.build.plan_folder)
        if settings := settings_of(quant) or (as_chosen(self.build) if recipe else {}):
            text = changed(text, {(CALIBRATION, key): settings[key] for key in sorted(settings)})
        return changed(text, {(MODEL, "onnx_model"): REWRITTEN_MODEL}) if self._rewrite(quant, recipe) else text

    def config(self, plan: schema.Prescription) -> str:
        if _holds(plan, FITTED):
            return plan.hb_config or ""
        return merged(
            plan.hb_config, node_info(plan.overrides, _holds(plan, REWRITTEN_MODEL)), cpu_nodes(plan.overrides)
        )

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        taken = ("int16", "cpu", *(["weights"] if _holds(plan, REWRITTEN_MODEL) else []))
        return [override for override in plan.overrides if override.remedy not in taken]

    def caveats(self, quant: QuantModel, recipe: Recipe) -> list[str]:
        if is_pinned(quant):
            return _pinned_notes(quant, recipe)
        notes, rewrite = [], self._rewrite(quant, recipe)
        if settings := [f"{key}: {value}" for key, value in sorted(settings_of(quant).items()) if value]:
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
        return tr("Build {path} with hb_mapper. If it holds only new settings, merge them into your config.", path=path)

    def command(self, path: str, plan: schema.Prescription) -> str | None:
        if not plan.hb_config:
            return None
        is_caffe = round_trip().load(plan.hb_config)[MODEL].get("caffe_model")
        return f"hb_mapper makertbin --config {path} --model-type {'caffe' if is_caffe else 'onnx'}"

    def rules(self, quant: QuantModel) -> Rules:
        convs = {node.name for node in quant.graph.graph.node if node.op_type == "Conv"}
        rewritable = convs if is_pinned(quant) else self.rewriter.convs if self.rewriter else ()
        return Rules(self.chip, quant, rewritable, self.layer_us)

    def _rewrite(self, quant: QuantModel, recipe: Recipe) -> Rewrite:
        """What a recipe needs changed in the user's float model."""
        return self.rewriter.needed_for(quant, recipe) if self.rewriter else Rewrite()


def _holds(plan: schema.Prescription, model: str) -> bool:
    """Whether the config builds this file of the output folder. The user's own model has an absolute path."""
    return bool(plan.hb_config) and round_trip().load(plan.hb_config)[MODEL].get("onnx_model") == model


def _pinned_notes(quant: QuantModel, recipe: Recipe) -> list[str]:
    notes = [
        tr(
            "The config builds {file}. It has new weights, and holds all ranges and types, so hb_mapper does not "
            "calibrate it again. Run qbisect again when you change your model.",
            file=FITTED,
        ),
        tr(
            "Ignore the cosine similarities in hb_mapper's log for this config. They compare with the model without "
            "its quantizers, and here those are a part of what it computes."
        ),
    ]
    if dense := dense_convs(quant, recipe):
        notes.append(tr("Convs made dense: {nodes}.", nodes=listing(dense)))
    copies = (
        node for node in quant.source.graph.node if node.output[0].endswith(COPY) and node.input[0] in recipe.bits
    )
    if readers := [reader.name for node in copies for reader in quant.topology.readers[node.output[0]]]:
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

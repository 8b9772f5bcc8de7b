"""The real hb_mapper as a toolchain: it builds plans on the workers, and its artefact is the integer model."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from qbisect import schema
from qbisect.backends.horizon.build import Build, build_sources, cause_of_failure, summaries
from qbisect.backends.horizon.calibration import (
    all_int16,
    as_chosen,
    bias_corrected,
    finer_ranges,
    in_force,
    other_methods,
    settings_of,
    with_settings,
)
from qbisect.backends.horizon.chips import Chip
from qbisect.backends.horizon.config import CALIBRATION, COMPILER, MODEL, Changes, HbConfig, changed
from qbisect.backends.horizon.integer import bisect_integer, nv12_inputs, output_scales
from qbisect.backends.horizon.restructuring import is_pinned, read_like
from qbisect.backends.overrides import describe_overrides
from qbisect.backends.protocols import Artefact, Backend, Delivery, Faults, Speed, Toolchain
from qbisect.backends.simulation import as_simulated
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import copy_of
from qbisect.model.onnx_files import tidy
from qbisect.model.pair import Pair, output_names
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Recipe
from qbisect.model.revision import noting
from qbisect.wording import tr
from qbisect_workers.graph.subgraphs import fed_inputs
from qbisect_workers.horizon.tasks import Compile, IntegerModel, has_built
from qbisect_workers.horizon.toolchain import BUILD_CONFIG, BUILD_LOG, BUILD_OUTPUT
from qbisect_workers.runtimes.cache import cached_property

KEPT_BUILDS = 4  # for the plans, while settings are tried
FAST_LEVELS = ("O0", "O1")  # the level changes the latency and the time to build, and no computed value
SCALES = "output_scales.json"

Plan = tuple[QuantModel, Recipe | None]  # None stands for set_all_nodes_int16
Files = Mapping[str, bytes]


@dataclass(frozen=True, eq=False, kw_only=True)
class Compiled(Artefact):
    integer: onnx.ModelProto
    quant: QuantModel | None  # its calibrated model, if hb_mapper calibrated it
    files: Files
    plan: Plan | None  # None for the user's own build

    @property
    def log(self) -> str:
        return self.files[BUILD_LOG].decode(errors="replace")

    @property
    def cpu_nodes(self) -> set[str]:
        """Nodes that compute in float, which the BPU never does."""
        graph, moving = self.integer.graph, ("HzDequantize", "Transpose", "Reshape")
        values = (*graph.value_info, *graph.output)
        floats = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
        return {node.name for node in graph.node if node.output[0] in floats and node.op_type not in moving}

    @property
    def set_back(self) -> set[str]:
        return set(re.findall(r"node:(.+?) will be set back to int8", self.log))


class Compiler(Toolchain):
    basis, effort, faithful, tolerance = "compiled", Compile.EFFORT, False, 1.5
    _samples: int | None = None  # the most that it calibrates on

    def __init__(
        self, evaluator: Evaluator, pair: Pair, backend: Backend, build: Build, chip: Chip, budget: int, timed: bool
    ) -> None:
        """`timed` builds are at the user's optimize level, however long that takes."""
        self._evaluator, self._pair, self._backend, self._build, self._chip = evaluator, pair, backend, build, chip
        self.budget, self._timed = budget if build.config else 0, timed

    @property
    def repeats_given(self) -> bool:
        return self._level != self._config.level or not self._given.speed

    @cached_property
    def quick(self) -> Toolchain:
        return _Timing(self._evaluator, self._pair, self._backend, self._build, self._chip, self.budget, False)

    def given(self) -> Artefact:
        return self._given

    def what_ran(self) -> str:
        return tr("hb_mapper's integer model ran on this machine, not on a board.")

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        return self._build_all([(quant, recipe)], self._level)[0]

    def build_all_int16(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        return self._build_all([(quant, None if self._chip.has_int16 else recipe)], self._level)[0]

    def recalibrated(self, quant: QuantModel) -> QuantModel:
        """One kind of setting at a time, each judged by its calibrated model."""
        if self.budget <= KEPT_BUILDS:
            return quant
        evaluator, settings = self._evaluator, in_force(self._config, as_chosen(self._build))
        best, least = quant, evaluator.share(evaluator.int8)
        for vary in (other_methods, finer_ranges, bias_corrected):
            tried = vary(settings)[: self.budget - KEPT_BUILDS]
            asked = [replace(quant, applied=with_settings(each)) for each in tried]
            self.budget -= len(asked)
            for each, built in zip(asked, self._build_all([(a, Recipe()) for a in asked], self._level), strict=True):
                if not (isinstance(built, Compiled) and built.quant) or built.objection:
                    continue
                share = evaluator.share(evaluator.rows([as_simulated(evaluator, built.quant, Recipe())])[0])
                if share < least:
                    # Corrected biases are no float model to compare with, and leave the ranges as they were.
                    best = replace(best if vary is bias_corrected else built.quant, applied=each.applied)
                    settings, least = settings_of(each), share
        return best if best is quant else noting(best, "settings", best.by_id)

    def faults(self, artefact: Artefact) -> Faults:
        assert isinstance(artefact, Compiled)
        if not artefact.quant:
            return Faults()
        return bisect_integer(replace(self._evaluator, quant=artefact.quant), artefact.integer, artefact.log)

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        """The .bin, and beside it the integer model that was measured and the compiler's estimate."""
        assert isinstance(artefact, Compiled)
        if artefact.plan and self._level != self._config.level:
            (final,) = self._build_all([artefact.plan], self._config.level)
            if not isinstance(final, Compiled):
                raise InputError(
                    f"{self._config.path}: the plan builds at {self._level}, but not at {self._config.level}: "
                    f"{final.error}. Set a lower optimize_level, and run the same command."
                )
            artefact = final
        wanted = (self._build.binary.name, self._build.stage("quantized").name)
        names = [name for name in artefact.files if name in wanted or name.endswith(".json")]
        files = {f"{self._build.plan_folder}/{name.replace(':', '_')}": artefact.files[name] for name in names}
        delivery = Delivery(files, tuple(name for name in files if name.endswith(".bin")))
        if not (self._build.config and self._config.removes_nodes):
            return delivery
        old, new = output_scales(self._given.integer), output_scales(artefact.integer)
        if not (different := [name for name in new if new[name] != old.get(name)]):
            return delivery
        action = tr(
            "Your config removes nodes from the .bin, and the plan changes the integer scales of {outputs}. Read the "
            "scales from the model's tensor properties. If your code has them as constants, copy them from {file}.",
            outputs=listing(different, 3),
            file=SCALES,
        )
        return replace(delivery, files=files | {SCALES: json.dumps(new, indent=1).encode()}, actions=(action,))

    @property
    def _config(self) -> HbConfig:
        assert self._build.config
        return self._build.config

    @property
    def _level(self) -> str:
        return self._config.level if self._timed or self._config.level in FAST_LEVELS else FAST_LEVELS[-1]

    @cached_property
    def _given(self) -> Compiled:
        level = self._build.config.level if self._build.config else None
        return self._compiled(self._build.results, level, self._pair.quant, None)

    @cached_property
    def _sources(self) -> tuple[dict[str, str], Changes]:
        """The files that a build reads, as blobs by their places in its folder, and the settings that name them."""
        files, settings = build_sources(self._config, self._samples)
        return {place: self._evaluator.catalog.add_lazily(file.read_bytes) for place, file in files.items()}, settings

    def _build_all(self, plans: Sequence[Plan], level: str) -> list[Artefact]:
        # A failure may be the machine's, such as a full disk, so a resumed run tries again.
        results = self._evaluator.executor.perform([self._task(*p, level) for p in plans], self.effort, keep=has_built)
        contents = ({name: array.tobytes() for name, array in arrays.items()} for arrays in results)
        return [self._artefact(plan, files, level) for plan, files in zip(plans, contents, strict=True)]

    def _task(self, quant: QuantModel, recipe: Recipe | None, level: str) -> Compile:
        (files, sources), catalog = ({}, {}) if is_pinned(quant) else self._sources, self._evaluator.catalog
        changes = {**sources, (MODEL, "working_dir"): BUILD_OUTPUT, (MODEL, "debug_mode"): None}
        changes[COMPILER, "optimize_level"] = level
        if recipe is None or not (recipe or quant.applied):
            settings = in_force(self._config, settings_of(quant) or as_chosen(self._build))
            settings = all_int16(settings) if recipe is None else settings
            changes |= {(CALIBRATION, key): value for key, value in settings.items()}
            recipe = Recipe()
        for name, content in self._backend.models(quant, recipe).items():
            files, changes[MODEL, "onnx_model"] = files | {name: catalog.add(content)}, name
        base = changed(self._backend.base_config(quant, recipe) or "", changes)
        text = self._backend.config(schema.Prescription(hb_config=base, overrides=describe_overrides(quant, recipe)))
        return Compile(tuple(sorted((files | {BUILD_CONFIG: catalog.add(text.encode())}).items())))

    def _artefact(self, plan: Plan, files: Files, level: str) -> Artefact:
        (asked_of, recipe), stage = plan, self._build.stage("calibrated").name
        if stage not in files:
            return Artefact.failed(cause_of_failure(files[BUILD_LOG].decode(errors="replace")))
        quant = None
        if not is_pinned(asked_of):
            quant = read_like(tidy(onnx.load_from_string(files[stage]), Path(stage)), asked_of, self._pair.float_model)
        built = self._compiled(files, level, quant, plan)
        known = {value.name for value in self._given.integer.graph.input}
        # For some int16 tensors, hb_mapper leaves one of their scales behind as an input of the model.
        if stray := [value.name for value in fed_inputs(built.integer.graph) if value.name not in known]:
            nodes = (q.node for q in asked_of.quantizers if any(name.startswith(f"{q.tensor}_") for name in stray))
            objection = tr("the build has an input that your model lacks: {name}", name=stray[0])
            return Artefact(None, objection=objection, spoiled=tuple(nodes))
        if recipe is None or not (recipe or asked_of.applied):
            return built
        moved = self._moved_to_cpu(built)
        built = replace(
            built, objection=self._objection(built), spoiled=(*sorted(moved | built.set_back - self._given.set_back),)
        )
        if not quant:
            return built
        asked = {q.tensor for q in asked_of.quantizers if q.tensor_id in recipe.bits}
        narrow, was_narrow = ({q.tensor for q in m.quantizers if q.qparams.bits < WIDE} for m in (quant, asked_of))
        wide = {quantizer.tensor for quantizer in quant.quantizers if quantizer.qparams.bits == WIDE}
        refused, spread = asked & narrow - wide, (wide - narrow) & was_narrow - asked
        return replace(built, refused=(*sorted(refused),), spread=(*sorted(spread),))

    def _compiled(self, files: Files, level: str | None, quant: QuantModel | None, plan: Plan | None) -> Compiled:
        integer = onnx.load_from_string(files[self._build.stage("quantized").name])
        names, shown = output_names(self._pair.quant.graph), copy_of(integer)
        known = {value.name: value for value in integer.graph.value_info}
        shown.graph.output.extend(known[name] for name in names if name not in output_names(integer) and name in known)
        model = self._evaluator.catalog.add(shown.SerializeToString())
        probe, found = IntegerModel(model, names, nv12=nv12_inputs(self._pair.quant)), summaries(files)
        latency_us, ddr_bytes = (sum(s.get(key, 0) for s in found) for key in ("latency (us)", "DDR bytes per frame"))
        speed = Speed(latency_us, ddr_bytes, len(found), level) if found else None
        # The compiler's latency leaves out the CPU, where the plan for a chip without int16 does its work.
        price = latency_us if self._chip.has_int16 else 0
        return Compiled(probe, speed, price, integer=integer, quant=quant, files=files, plan=plan)

    def _moved_to_cpu(self, built: Compiled) -> set[str]:
        """hb_mapper names the nodes that it adds anew in each build, so their number tells."""
        more = (self._chip.has_int16 or self._timed) and len(built.cpu_nodes) > len(self._given.cpu_nodes)
        return built.cpu_nodes - self._given.cpu_nodes if more else set()

    def _objection(self, built: Compiled) -> str | None:
        if moved := sorted(self._moved_to_cpu(built)):
            return tr("it moves {node} to the CPU", node=moved[0])
        counts = [each.speed.subgraphs or 0 for each in (built, self._given) if each.speed]
        if self._chip.has_int16 and counts[1:] and counts[0] > counts[1]:
            return tr("it splits the model into more BPU subgraphs")
        return None


class _Timing(Compiler):
    """Calibration takes most of a build's time, and the ranges that it finds change no latency."""

    _samples = 1

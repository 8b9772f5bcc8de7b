"""The real hb_mapper as a toolchain: it builds plans on the workers, and its artefact is the integer model."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from qbisect import schema
from qbisect.backends.horizon.build import Build, build_sources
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
from qbisect.backends.horizon.integer import bisect_integer
from qbisect.backends.overrides import describe_overrides
from qbisect.backends.protocols import Artefact, Backend, Faults, Speed, Toolchain
from qbisect.backends.simulation import as_simulated
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.dialects import hz_calibration
from qbisect.model.graphs import copy_of, with_shapes
from qbisect.model.onnx_files import load_model, tidy
from qbisect.model.pair import Pair, output_names, showing
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.model.revision import noting
from qbisect.wording import tr
from qbisect_workers.graph.subgraphs import fed_inputs
from qbisect_workers.horizon.tasks import Compile, IntegerModel
from qbisect_workers.horizon.toolchain import BUILD_CONFIG, BUILD_LOG
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.runtimes.sessions import Arrays

KEPT_BUILDS = 4  # for the plans, while settings are tried
FAST_LEVELS = ("O0", "O1")  # the level changes the latency and the time to build, and no computed value


@dataclass(frozen=True, eq=False, kw_only=True)
class Compiled(Artefact):
    integer: onnx.ModelProto
    quant: QuantModel  # its calibrated model
    log: str

    @property
    def cpu_nodes(self) -> set[str]:
        """Nodes that compute in float, which the BPU never does."""
        graph, moving = self.integer.graph, ("HzDequantize", "Transpose", "Reshape")
        values = (*graph.value_info, *graph.output)
        floats = {value.name for value in values if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
        return {node.name for node in graph.node if node.output[0] in floats and node.op_type not in moving}


class Compiler(Toolchain):
    basis, effort, faithful, tolerance = "compiled", 600, False, 1.5
    _samples: int | None = None  # the most that it calibrates on

    def __init__(
        self,
        evaluator: Evaluator,
        pair: Pair,
        backend: Backend,
        build: Build,
        chip: Chip,
        budget: int,
        timed: bool = False,
    ) -> None:
        """`timed` builds are at the user's optimize level, however long that takes."""
        self._timed = timed
        self._evaluator, self._pair, self._backend, self._build, self._chip = evaluator, pair, backend, build, chip
        self.budget = budget if build.config else 0

    @property
    def repeats_given(self) -> bool:
        return self._level != self._config.level or not self._given.speed

    @cached_property
    def quick(self) -> Toolchain:
        return _Timing(self._evaluator, self._pair, self._backend, self._build, self._chip, self.budget)

    def given(self) -> Artefact:
        return self._given

    def what_ran(self) -> str:
        return tr("hb_mapper's integer model ran on this machine, not on a board.")

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        return self._build_all([(quant, recipe)])[0]

    def build_all_int16(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        return self._build_all([(quant, None if self._chip.has_int16 else recipe)])[0]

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
            for each, artefact in zip(asked, self._build_all([(each, Recipe()) for each in asked]), strict=True):
                if not isinstance(artefact, Compiled) or artefact.objection:
                    continue
                if (
                    share := evaluator.share(evaluator.rows([as_simulated(evaluator, artefact.quant, Recipe())])[0])
                ) < least:
                    # Corrected biases are no float model to compare with, and leave the ranges as they were.
                    best = replace(best if vary is bias_corrected else artefact.quant, applied=each.applied)
                    settings, least = settings_of(each), share
        return best if best is quant else noting(best, "settings", best.by_id)

    def faults(self, artefact: Artefact) -> Faults:
        assert isinstance(artefact, Compiled)
        return bisect_integer(replace(self._evaluator, quant=artefact.quant), artefact.integer, artefact.log)

    @property
    def _config(self) -> HbConfig:
        assert self._build.config
        return self._build.config

    @property
    def _level(self) -> str:
        return self._config.level if self._timed or self._config.level in FAST_LEVELS else FAST_LEVELS[-1]

    @cached_property
    def _given(self) -> Compiled:
        build = self._build
        integer, log = load_model(build.located(build.stage("quantized"))), build.located(build.log)
        # They are named after the graph, and another model may have been built into the same folder.
        files = build.located(build.folder).glob("*_subgraph_*.json")
        reports = [path.read_bytes() for path in files if path.name.startswith(f"{integer.graph.name}_subgraph_")]
        speed = _speed(reports, build.config.level if build.config else None) if reports else None
        return self._compiled(
            integer, self._pair.quant, log.read_text(errors="replace") if log.is_file() else "", speed
        )

    @cached_property
    def _sources(self) -> tuple[dict[str, str], Changes]:
        """The files that a build reads, as blobs by their places in its folder, and the settings that name them."""
        files, settings = build_sources(self._config, self._samples)
        return {place: self._evaluator.catalog.add_lazily(file.read_bytes) for place, file in files.items()}, settings

    def _build_all(self, plans: Sequence[tuple[QuantModel, Recipe | None]]) -> list[Artefact]:
        tasks = [self._task(*plan) for plan in plans]
        # A failure may be the machine's, such as a full disk, so a resumed run tries again.
        results = self._evaluator.executor.perform(tasks, self.effort, keep=lambda files: files.keys() != {BUILD_LOG})
        return [self._artefact(*plan, files) for plan, files in zip(plans, results, strict=True)]

    def _task(self, quant: QuantModel, recipe: Recipe | None) -> Compile:
        (files, sources), catalog = self._sources, self._evaluator.catalog
        changes = {
            **sources,
            (COMPILER, "optimize_level"): self._level,
            (COMPILER, "debug"): True,
            (MODEL, "debug_mode"): None,
        }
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

    def _artefact(self, asked_of: QuantModel, recipe: Recipe | None, files: Arrays) -> Artefact:
        log = files[BUILD_LOG].tobytes().decode(errors="replace")
        names = [f"{self._config.prefix}_{stage}_model.onnx" for stage in ("calibrated", "quantized")]
        if not all(name in files for name in names):
            error = next((line for line in log.splitlines() if "ERROR" in line), log.strip().rpartition("\n")[2])
            return Artefact.failed(error[-300:])
        calibrated, integer = (onnx.load_from_string(files[name].tobytes()) for name in names)
        if stray := _stray_inputs(integer, self._given.integer):
            nodes = (q.node for q in asked_of.quantizers if any(name.startswith(f"{q.tensor}_") for name in stray))
            objection = tr("the build has an input that your model lacks: {name}", name=stray[0])
            return Artefact(None, objection=objection, spoiled=tuple(nodes))
        quant = hz_calibration.read(tidy(calibrated, Path(names[0])), self._pair.float_model)
        quant = replace(quant, graph=with_shapes(showing(quant.graph, output_names(asked_of.graph))))
        reports = (content.tobytes() for name, content in files.items() if name.endswith(".json"))
        built = self._compiled(integer, quant, log, _speed(reports, self._level))
        if recipe is None or not (recipe or asked_of.applied):
            return built
        asked = {q.tensor for q in asked_of.quantizers if q.tensor_id in recipe.bits}
        narrow, was_narrow = ({q.tensor for q in each.quantizers if q.qparams.bits < 16} for each in (quant, asked_of))
        wide = {quantizer.tensor for quantizer in quant.quantizers if quantizer.qparams.bits == 16}
        refused, spread = asked & narrow - wide, (wide - narrow) & was_narrow - asked
        moved = built.cpu_nodes - self._given.cpu_nodes if self._chip.has_int16 else set()
        return replace(
            built,
            objection=self._objection(built),
            refused=(*sorted(refused),),
            spread=(*sorted(spread),),
            spoiled=(*sorted(moved | _set_back(log) - _set_back(self._given.log)),),
        )

    def _compiled(self, integer: onnx.ModelProto, quant: QuantModel, log: str, speed: Speed | None) -> Compiled:
        names, shown = output_names(quant.graph), copy_of(integer)
        known = {value.name: value for value in integer.graph.value_info}
        shown.graph.output.extend(known[name] for name in names if name not in output_names(integer) and name in known)
        probe = IntegerModel(self._evaluator.catalog.add(shown.SerializeToString()), names)
        # The compiler's latency leaves out the CPU, where the plan for a chip without int16 does its work.
        price = speed.latency_us if speed and self._chip.has_int16 else 0
        return Compiled(probe, speed, price, integer=integer, quant=quant, log=log)

    def _objection(self, built: Compiled) -> str | None:
        if not self._chip.has_int16:
            return None
        if moved := sorted(built.cpu_nodes - self._given.cpu_nodes):
            return tr("it moves {node} to the CPU", node=moved[0])
        if built.speed and self._given.speed and (built.speed.subgraphs or 0) > (self._given.speed.subgraphs or 0):
            return tr("it splits the model into more BPU subgraphs")
        return None


class _Timing(Compiler):
    """Calibration takes most of a build's time, and the ranges that it finds change no latency."""

    _samples = 1


def _stray_inputs(integer: onnx.ModelProto, given: onnx.ModelProto) -> list[str]:
    """For some int16 tensors, hb_mapper leaves one of their scales behind as an input of the model."""
    known = {value.name for value in given.graph.input}
    return [value.name for value in fed_inputs(integer.graph) if value.name not in known]


def _set_back(log: str) -> set[str]:
    return set(re.findall(r"node:(.+?) will be set back to int8", log))


def _speed(reports: Iterable[bytes], level: str | None) -> Speed:
    summaries = [json.loads(report)["summary"] for report in reports]
    totals = (sum(summary.get(key, 0) for summary in summaries) for key in ("latency (us)", "DDR bytes per frame"))
    return Speed(next(totals), next(totals), len(summaries), level)

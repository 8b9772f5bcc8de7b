"""Building plans with the real hb_mapper, on the workers, and measuring the integer models that come out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx

from qbisect.case import Case
from qbisect.dialects import hz_calibration
from qbisect.graphs import copy_of, with_shapes
from qbisect.horizon.build import Speed, source_files
from qbisect.horizon.config import CALIBRATION, COMPILER, MODEL, SOURCES, Changes, HbConfig, changed
from qbisect.horizon.rewriting import REWRITTEN_MODEL
from qbisect.moves import Move, plan_of
from qbisect.onnx_files import tidy
from qbisect.overrides import describe_overrides
from qbisect.pair import output_names, showing
from qbisect.study import Study
from qbisect.twin import Twin
from qbisect_workers.builds import Compile
from qbisect_workers.probes import Whole
from qbisect_workers.runtime import Arrays
from qbisect_workers.toolchain import BUILD_CONFIG, BUILD_LOG

FAST_LEVELS = ("O0", "O1")  # the level changes the latency and the time to build, and no computed value
BUILD_EFFORT = 600  # inferences, for the progress bar


@dataclass(frozen=True, eq=False)
class Trial:
    """One build."""

    moves: tuple[Move, ...] | None  # None: the compiler's own all-int16
    log: str
    level: str | None  # of the optimizer, on which the latency depends
    speed: Speed | None = None
    integer: onnx.ModelProto | None = None  # None if the build failed
    twin: Twin | None = None

    @property
    def cpu_nodes(self) -> set[str]:
        """Nodes that compute in float, which the BPU never does."""
        if self.integer is None:
            return set()
        floats = {
            v.name
            for v in (*self.integer.graph.value_info, *self.integer.graph.output)
            if v.type.tensor_type.elem_type == 1
        }
        moving = ("HzDequantize", "Transpose", "Reshape")
        return {
            node.name for node in self.integer.graph.node if node.output[0] in floats and node.op_type not in moving
        }


def integer_probe(study: Study, integer: onnx.ModelProto) -> Whole:
    names = output_names(study.twin.graph)
    shown = copy_of(integer)
    known = {value.name: value for value in integer.graph.value_info}
    shown.graph.output.extend(known[name] for name in names if name not in output_names(integer) and name in known)
    return Whole(study.catalog.add(shown.SerializeToString()), names, needs_toolchain=True)


class Compiler:
    def __init__(self, study: Study, case: Case, config: HbConfig) -> None:
        self.study, self.case, self.config = study, case, config
        self.level = config.level if config.level in FAST_LEVELS else FAST_LEVELS[-1]
        self.same_level = config.level == self.level

    def build(self, plans: Sequence[Sequence[Move] | None]) -> list[Trial]:
        """All at once. None stands for the compiler's own all-int16."""
        tasks = [self._task(moves) for moves in plans]
        # A failure may be the machine's, such as a full disk, so a resumed run tries again.
        results = self.study.lab.perform(tasks, BUILD_EFFORT, keep=lambda files: files.keys() != {BUILD_LOG})
        return [self._trial(moves, files) for moves, files in zip(plans, results, strict=True)]

    @cached_property
    def _sources(self) -> tuple[dict[str, str], Changes]:
        """The files that a build reads, as blobs by their places in its folder, and the settings that name them."""
        files, settings = {}, {}
        for section, key in SOURCES:
            places = []
            for index, path in enumerate(map(self.config.located, self.config.paths(section, key))):
                folder = Path(f"{key}_{index}")
                places.append(str(folder / path.name))  # the name stays: a folder's may say what type its files are
                for file in source_files(path):
                    files[str(folder / file.relative_to(path.parent))] = self.study.catalog.add_lazily(file.read_bytes)
            settings[section, key] = ";".join(places) or None
        return files, settings

    def _task(self, moves: Sequence[Move] | None) -> Compile:
        files, sources = self._sources
        plan = plan_of(moves or ())
        changes = {
            **sources,
            (COMPILER, "optimize_level"): self.level,
            (COMPILER, "debug"): True,
            (MODEL, "debug_mode"): None,
        }
        if moves is None:
            asked = [*self.config.each(CALIBRATION, "optimization"), "set_all_nodes_int16"]
            changes[CALIBRATION, "optimization"] = ";".join(dict.fromkeys(asked))
        overrides = describe_overrides(self.study.twin, plan, self.case.target)
        if rewritten := self.case.rewritten_model(plan):
            files = files | {REWRITTEN_MODEL: self.study.catalog.add(rewritten)}
            changes[MODEL, "onnx_model"] = REWRITTEN_MODEL
        text = self.case.target.config({"hb_config": changed(self.config.portable(), changes), "overrides": overrides})
        return Compile(tuple(sorted((files | {BUILD_CONFIG: self.study.catalog.add(text.encode())}).items())))

    def _trial(self, moves: Sequence[Move] | None, files: Arrays) -> Trial:
        trial = Trial(
            None if moves is None else tuple(moves), files[BUILD_LOG].tobytes().decode(errors="replace"), self.level
        )
        names = [f"{self.config.prefix}_{stage}_model.onnx" for stage in ("calibrated", "quantized")]
        if not all(name in files for name in names):
            return trial
        calibrated, integer = (onnx.load_from_string(files[name].tobytes()) for name in names)
        twin = hz_calibration.read(tidy(calibrated, Path(names[0])), self.case.pair.float_model)
        twin = replace(twin, graph=with_shapes(showing(twin.graph, output_names(self.study.twin.graph))))
        speed = Speed.of(content.tobytes() for name, content in files.items() if name.endswith(".json"))
        return replace(trial, speed=speed, integer=integer, twin=twin)

"""What an hb_mapper build leaves behind."""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from qbisect.backends.horizon.config import CALIBRATION, SOURCES, Changes, HbConfig
from qbisect.errors import InputError
from qbisect.model.graphs import drop_unused
from qbisect.model.onnx_files import external_files, load_model
from qbisect.wording import tr
from qbisect_workers.horizon.toolchain import BUILD_LOG, BUILD_OUTPUT

STAGE = re.compile(r"(.*)_(original_float|optimized_float|calibrated|quantized)_model\.onnx")
LOG = "hb_mapper_makertbin.log"


@dataclass(frozen=True)
class Build:
    """The build of the user's own config. Paths are as on the user's machine."""

    STAGES = ("original_float", "optimized_float", "calibrated", "quantized")

    folder: Path
    prefix: str
    config: HbConfig | None
    located: Callable[[Path], Path]  # where one of those paths is on this machine
    is_ours: bool = False  # the user has no current build, so qbisect makes one in its output folder
    stale: str | None = None  # why the user's build no longer belongs to the config
    plan_folder: str = BUILD_OUTPUT  # in the output folder, for the build of a plan

    def stage(self, name: str) -> Path:
        return self.folder / f"{self.prefix}_{name}_model.onnx"

    @property
    def binary(self) -> Path:
        return self.folder / f"{self.prefix}.bin"

    @property
    def log(self) -> Path:
        """hb_mapper writes it where it is run, which is mostly beside the config."""
        if self.is_ours:
            return self.folder / LOG
        return (self.config.path.absolute().parent if self.config else self.folder.parent) / LOG

    @property
    def log_text(self) -> str:
        log = self.located(self.log)
        return log.read_text(errors="replace") if log.is_file() else ""

    @property
    def results(self) -> dict[str, bytes]:
        """By name, as a build on a worker gives them. Another model may have been built into the same folder."""
        integer, binary = self.located(self.stage("quantized")), self.located(self.binary)
        start = f"{load_model(integer).graph.name}_subgraph_"  # reports are named after the graph
        reports = (path for path in sorted(integer.parent.glob("*.json")) if path.name.startswith(start))
        files = {path.name: path.read_bytes() for path in (integer, binary, *reports) if path.is_file()}
        return files | {BUILD_LOG: self.log_text.encode()}

    @property
    def notes(self) -> Iterator[str]:
        if self.stale and self.is_ours:
            yield tr(
                "Your build is out of date: {reason}. So qbisect built the config again. Your own folders were not "
                "changed.",
                reason=self.stale,
            )
        elif self.stale:
            yield tr("The config beside these models is not used, as it has changed: {reason}.", reason=self.stale)
        elif self.is_ours:
            yield tr("The config was never built, so qbisect built it. Your own folders were not changed.")
        if self.config and self.config.get(CALIBRATION, "quant_config"):
            yield tr("Your config has a quant_config. Merge the plan's node_config into it.")

    @staticmethod
    def around(model: Path, located: Callable[[Path], Path]) -> "Build | None":
        """The build that a model file is a stage of, with its config if exactly one nearby builds into that place."""
        named = STAGE.fullmatch(model.name)
        if named is None or named[2] not in ("calibrated", "quantized"):
            return None
        folder, configs = model.absolute().parent, []
        for file in sorted(located(folder.parent).glob("*.[yY]*[mM][lL]")):
            try:
                config = HbConfig.read(folder.parent / file.name, located)
            except InputError:
                continue
            if (located(config.output_folder).resolve(), config.prefix) == (located(folder).resolve(), named[1]):
                configs.append(config)
        return Build(folder, named[1], configs[0] if len(configs) == 1 else None, located)


def is_stray(file: Path) -> bool:
    """What a file manager leaves among calibration files."""
    return file.name.startswith(".") or file.name.lower() in ("thumbs.db", "desktop.ini")


def source_files(path: Path) -> list[Path]:
    """The files behind one path of a config."""
    if path.is_dir():
        return sorted(file for file in path.iterdir() if file.is_file() and not is_stray(file))
    return [path, *external_files(path)] if path.suffix.lower() == ".onnx" else [path]


def build_sources(config: HbConfig, samples: int | None = None) -> tuple[dict[str, Path], Changes]:
    """The files that a build reads, by their places in its folder, and the settings that name those places.

    `samples` is the most calibration files for each input.
    """
    if "/" in config.prefix:  # hb_mapper would write outside the folder that it is given
        raise InputError(
            f"{config.path}: output_model_file_prefix holds a folder. Give only a name, and the folder as working_dir."
        )
    files, settings = dict[str, Path](), {}
    for section, key in SOURCES:
        places = []
        for index, given in enumerate(config.sources(section, key)):
            path, folder = config.located(given), Path(f"{key}_{index}")
            found = source_files(path) if path.exists() else []
            if not found:
                raise InputError(
                    f"{config.path}: its {key} {given} is missing or empty. Correct the path. "
                    "It starts at the config's folder, and must hold outside any container."
                )
            found = found[:samples] if key == "cal_data_dir" else found
            places.append(str(folder / path.name))  # the name stays: a folder's may say what type its files are
            files |= {str(folder / file.relative_to(path.parent)): file for file in found}
        settings[section, key] = ";".join(places) or None
    return files, settings


def caffe_as_onnx(build: Build) -> onnx.ModelProto:
    """A Caffe build's float model. As its onnx_model, the config builds it alike: it adds the preprocessing again."""
    model = load_model(build.located(build.stage("optimized_float")))
    raw = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "HzPreprocess"}
    for node in model.graph.node:
        node.input[:] = [raw.get(name, name) for name in node.input]
    drop_unused(model.graph)
    return model


def summaries(files: Mapping[str, bytes]) -> list[dict[str, Any]]:
    """The compiler's estimates, one for each BPU subgraph."""
    return [json.loads(content)["summary"] for name, content in files.items() if name.endswith(".json")]


def layer_times(files: Mapping[str, bytes]) -> dict[str, float]:
    """In us, without the time to load and store. A Conv that runs with its Relu has a suffix in the report."""
    rows = (row for summary in summaries(files) for row in summary.get("layer details", [])[1:])
    times = ((row[0], re.match(r"(\d+) us", row[4])) for row in rows if row[4:])
    return {name.removesuffix("-conv"): float(time[1]) for name, time in times if time}


def cause_of_failure(log: str) -> str:
    """In one short line. hb_mapper's first errors say which step failed, and its later ones why."""
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", log).splitlines() if line.strip()]
    errors = [line.partition("ERROR")[2] for line in lines if "ERROR" in line] or lines[-1:]
    errors += [line for line in lines if line.startswith("Error message:")]
    causes = (re.split(r"[Ee]rror message:", error)[-1].strip() for error in errors)
    return textwrap.shorten(" ".join(dict.fromkeys(causes)), 300, placeholder=" ...").rstrip(". ")


def warnings_by_node(log: str, nodes: Iterable[str]) -> Mapping[str, tuple[str, ...]]:
    """What the compiler said about the nodes' types. Its log file and its terminal start their lines differently."""
    lines = (re.sub(r"^.*?(line No: \d+|WARNING\S*) +", "", line) for line in log.splitlines())
    about_types = [line for line in dict.fromkeys(lines) if re.search(r"\bint(8|16)\b", line)]
    return {
        node: tuple(line for line in about_types if re.search(rf"(name|node):{re.escape(node)}([,)\s]|$)", line))
        for node in nodes
    }

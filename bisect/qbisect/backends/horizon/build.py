"""What an hb_mapper build leaves behind."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from qbisect.backends.horizon.config import CALIBRATION, SOURCES, Changes, HbConfig
from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.job.output_folder import STATE
from qbisect.model.graphs import drop_unused
from qbisect.model.onnx_files import external_files, load_model
from qbisect.wording import tr
from qbisect_workers.horizon.toolchain import find_hb_mapper

STAGE = re.compile(r"(.*)_(original_float|optimized_float|calibrated|quantized)_model\.onnx")
LOG = "hb_mapper_makertbin.log"
FIRST_BUILD = "first_build"


@dataclass(frozen=True)
class Build:
    """The build of the user's own config. Paths are as on the user's machine."""

    STAGES = ("original_float", "optimized_float", "calibrated", "quantized")

    folder: Path
    prefix: str
    config: HbConfig | None
    located: Callable[[Path], Path]  # where one of those paths is on this machine
    is_ours: bool = False  # the user never built the config, so qbisect does, in its output folder

    def stage(self, name: str) -> Path:
        return self.folder / f"{self.prefix}_{name}_model.onnx"

    @property
    def log(self) -> Path:
        """hb_mapper writes it where it is run, which is mostly beside the config."""
        if self.is_ours:
            return self.folder / LOG
        return (self.config.path.absolute().parent if self.config else self.folder.parent) / LOG

    @property
    def notes(self) -> Iterator[str]:
        if self.is_ours:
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


def find_build(job: Job) -> Build | None:
    if job.toolchain_command and not job.address and not find_hb_mapper(job.toolchain_place):
        raise InputError(
            f"--toolchain-command {job.toolchain_command!r}: it does not start with a program on PATH, or a quote is "
            "open. Give a prefix such as 'docker run --rm -i IMAGE'."
        )
    if job.hb_config:
        config = HbConfig.read(job.hb_config, job.located)
        build = Build(config.output_folder, config.prefix, config, job.located)
        if any(job.located(build.stage(name)).is_file() for name in ("calibrated", "quantized")):
            return build
        return replace(build, folder=job.output.absolute() / STATE / FIRST_BUILD, is_ours=True)
    assert job.quantized_model
    return Build.around(job.quantized_model, job.located)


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


def warnings_by_node(log: str, nodes: Iterable[str]) -> Mapping[str, tuple[str, ...]]:
    """What the compiler said about the nodes' types. Its log file and its terminal start their lines differently."""
    lines = (re.sub(r"^.*?(line No: \d+|WARNING\S*) +", "", line) for line in log.splitlines())
    about_types = [line for line in dict.fromkeys(lines) if re.search(r"\bint(8|16)\b", line)]
    return {
        node: tuple(line for line in about_types if re.search(rf"(name|node):{re.escape(node)}([,)\s]|$)", line))
        for node in nodes
    }

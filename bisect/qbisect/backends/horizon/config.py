"""The hb_mapper config: reading the user's, and writing it back with a plan merged in."""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted

from qbisect.backends.horizon.plain_yaml import spelled_out
from qbisect.errors import InputError
from qbisect.job.yaml_files import check_keys, read_yaml, round_trip
from qbisect_workers.horizon.toolchain import BUILD_OUTPUT

MODEL, INPUT, CALIBRATION, COMPILER = (
    "model_parameters",
    "input_parameters",
    "calibration_parameters",
    "compiler_parameters",
)
KEYS = {
    MODEL: """onnx_model caffe_model prototxt march log_level layer_out_dump working_dir output_model_file_prefix
        output_nodes remove_node_type remove_node_name set_node_data_type debug_mode node_info""",
    INPUT: """input_name input_type_rt input_space_and_range input_layout_rt input_type_train input_layout_train
        norm_type input_shape input_batch mean_value scale_value""",
    CALIBRATION: """cal_data_dir cal_data_type calibration_type preprocess_on per_channel max_percentile run_on_cpu
        run_on_bpu enable_int16 optimization""",
    COMPILER: """compile_mode balance_factor debug optimize_level ability_entry core_num max_time_per_fc jobs
        input_source advice""",
    "custom_op": "op_register_files custom_op_method custom_op_dir",
}
SOURCES = (
    (MODEL, "onnx_model"),
    (MODEL, "caffe_model"),
    (MODEL, "prototxt"),
    (CALIBRATION, "cal_data_dir"),
    ("custom_op", "custom_op_dir"),
)
FRAGMENT = "# No hb_mapper config was given. Merge these settings into yours.\nmodel_parameters: {}\n"

Changes = Mapping[tuple[str, str], Any]  # new values by section and key; None removes one


@dataclass(frozen=True)
class HbConfig:
    path: Path
    text: str
    settings: Any
    located: Callable[[Path], Path]  # where a file of the user's is on this machine

    @staticmethod
    def read(path: Path, located: Callable[[Path], Path] = Path) -> "HbConfig":
        text, settings = read_yaml(located(path), spelled_out)
        check_keys(path, settings, KEYS)
        for section, values in settings.items():
            if not isinstance(values, dict):
                raise InputError(f"{path}: {section} holds no settings. Indent its keys under it.")
        config = HbConfig(path, text, settings, located)
        if config.compiler == "hb_mapper":  # hb_compile has more keys, and other ones in each release
            for section, values in settings.items():
                check_keys(f"{path}: {section}", values, KEYS[section].split())
        for section, key in ((MODEL, "march"), (INPUT, "input_type_rt"), (INPUT, "input_type_train")):
            if not config.get(section, key):
                raise InputError(f"{path}: {section} lacks {key}. Add it.")
        return config

    def get(self, section: str, key: str, default: Any = None) -> Any:
        value = self.settings.get(section, {}).get(key)
        return default if value in (None, "") else value

    def each(self, section: str, key: str) -> list[str]:
        """A setting with one item for each input or node."""
        return split_items(self.get(section, key))

    def paths(self, section: str, key: str) -> list[Path]:
        """As the user's machine has them."""
        return [Path(os.path.normpath(self.path.absolute().parent / item)) for item in self.each(section, key)]

    def sources(self, section: str, key: str) -> list[Path]:
        """Those of the paths that a build reads."""
        unread = {
            "caffe_model": self.get(MODEL, "onnx_model"),
            "prototxt": self.get(MODEL, "onnx_model"),
            "cal_data_dir": self.get(CALIBRATION, "calibration_type") in ("load", "skip"),
        }
        return [] if unread.get(key) else self.paths(section, key)

    @property
    def output_folder(self) -> Path:
        return (self.paths(MODEL, "working_dir") or [self.path.absolute().parent / "model_output"])[0]

    @property
    def prefix(self) -> str:
        return str(self.get(MODEL, "output_model_file_prefix", "model"))

    @property
    def level(self) -> str:
        return self.get(COMPILER, "optimize_level", "O0")

    @property
    def compiler(self) -> str:
        """The program that takes this config. The S100, S600 and J6 are `nash-e`, `nash-m` and `nash-p`."""
        return "hb_compile" if str(self.get(MODEL, "march")).startswith("nash") else "hb_mapper"

    @property
    def preprocesses(self) -> bool:
        """Whether the build's ONNX stages convert and normalise their input. hb_compile adds that after them."""
        return self.compiler == "hb_mapper"

    @property
    def removes_nodes(self) -> bool:
        """Mostly the Dequantize nodes, so that the user's code reads the integers of each output."""
        return any(self.get(MODEL, key) for key in ("remove_node_type", "remove_node_name"))

    def portable(self, working_dir: str = BUILD_OUTPUT) -> str:
        """The text with paths that hold from any folder, building into a folder there."""
        sources = {key: Quoted(";".join(map(str, paths))) for key in SOURCES if (paths := self.paths(*key))}
        return changed(self.text, sources | {(MODEL, "working_dir"): working_dir})


def split_items(value: object) -> list[str]:
    """hb_mapper takes quotes around an item too."""
    items = str(value).strip().removesuffix(";").split(";") if value not in (None, "") else []
    return [item.strip().strip("'\"").strip() for item in items]


def changed(text: str, changes: Changes) -> str:
    """An ONNX model takes the place of a Caffe one, which hb_mapper would prefer."""
    yaml, stream = round_trip(), io.StringIO()
    settings = yaml.load(spelled_out(text))
    for (section, key), value in changes.items():
        if value is not None:
            settings.setdefault(section, {})[key] = value
        elif section in settings:
            settings[section].pop(key, None)
    if settings[MODEL].get("onnx_model"):
        for key in ("caffe_model", "prototxt"):
            settings[MODEL].pop(key, None)
    if hasattr(settings[MODEL], "fa"):
        settings[MODEL].fa.set_block_style()
    yaml.dump(settings, stream)
    return stream.getvalue()


def merged(text: str | None, node_info: Mapping[str, Mapping[str, str]], on_cpu: Sequence[str]) -> str:
    """A config with more node_info and run_on_cpu. Names are quoted: to hb_mapper, a bare `ON` is no text."""
    text = spelled_out(text or FRAGMENT)
    settings = round_trip().load(text)
    changes: dict[tuple[str, str], Any] = {}
    if node_info:
        info = settings[MODEL].get("node_info") or {}
        if isinstance(info, str):  # the short form, "name:type;name:type"
            pairs = (item.rpartition(":") for item in split_items(info))
            info = {Quoted(name.strip()): {"OutputType": kind.strip()} for name, _, kind in pairs}
        for node, types in node_info.items():
            info.setdefault(Quoted(node), {}).update(types)
        changes[MODEL, "node_info"] = info
    if on_cpu:
        earlier = split_items(settings.get(CALIBRATION, {}).get("run_on_cpu"))
        changes[CALIBRATION, "run_on_cpu"] = Quoted(";".join(dict.fromkeys([*earlier, *on_cpu])))
    return changed(text, changes)

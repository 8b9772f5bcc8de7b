"""Whether a build belongs to its config as it is now: the model, the settings and the calibration data.

All three are judged by content. A copy or a checkout changes the times of files, and `cp -p` keeps old ones.
"""

import ast
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from qbisect.backends.horizon.build import Build, source_files
from qbisect.backends.horizon.calibration import as_chosen, in_force
from qbisect.backends.horizon.config import CALIBRATION, COMPILER, INPUT, MODEL, SOURCES, HbConfig
from qbisect.backends.horizon.inputs import calibration_samples, converted
from qbisect.errors import InputError, Unreadable
from qbisect.job.options import Job
from qbisect.job.output_folder import STATE
from qbisect.model.dialects.hz_calibration import PREPROCESSING
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.graphs import Topology
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import input_specs, load_pair, output_names, showing
from qbisect.wording import tr
from qbisect_workers.horizon.toolchain import find_hb_mapper
from qbisect_workers.runtimes.sessions import ModelError, OrtSession

# The settings that a .bin records, with their defaults. Its names for them are in capitals.
RECORDED: Mapping[str, Mapping[str, str]] = {
    MODEL: dict.fromkeys(("march", "output_nodes", "remove_node_type", "remove_node_name", "node_info"), ""),
    INPUT: dict.fromkeys(("input_type_rt", "input_type_train", "mean_value", "scale_value"), "")
    | {"norm_type": "no_preprocess", "input_space_and_range": "regular", "input_batch": "1"},
    CALIBRATION: dict.fromkeys(("max_percentile", "optimization", "run_on_cpu", "run_on_bpu"), "")
    | {"calibration_type": "default", "per_channel": "False"},
    COMPILER: {"compile_mode": "latency", "optimize_level": "O0"},
}
FOUND_IF_UNSET = ("input_shape", "input_layout_train", "input_layout_rt")
SAME_OUTPUT = 1e-3  # of its largest value: the two models differ only in folded constants
CHECKED_RANGES = 12
SAME_RANGE = 0.005  # hb_mapper takes percentiles from a histogram. On real models they were exact to 0.3%.
FIRST_BUILD = "first_build"
OTHER_PLAN_FOLDER = "plan_output"  # where the user's own build is the output folder's model_output/

_judged: dict[object, str | None] = {}  # a run asks several times, and an answer takes seconds


def find_build(job: Job) -> Build | None:
    """The user's own if it is current. Else, for a config, the place where qbisect builds that."""
    if job.toolchain_command and not job.address and not find_hb_mapper(job.toolchain_place):
        raise InputError(
            f"--toolchain-command {job.toolchain_command!r}: it does not start with a program on PATH, or a quote is "
            "open. Give a prefix such as 'docker run --rm -i IMAGE'."
        )
    if job.hb_config:
        config = HbConfig.read(job.hb_config, job.located)
        build: Build | None = Build(config.output_folder, config.prefix, config, job.located)
    else:
        assert job.quantized_model
        build = Build.around(job.quantized_model, job.located)
    if build is None:
        return None
    if (job.output / build.plan_folder).resolve() == job.located(build.folder).resolve():
        build = replace(build, plan_folder=OTHER_PLAN_FOLDER)
    is_whole = all(job.located(build.stage(name)).is_file() for name in ("optimized_float", "calibrated"))
    stale = _why_stale(build) if is_whole and build.config else None
    if job.hb_config and (stale or not is_whole):
        return replace(build, folder=job.output.absolute() / STATE / FIRST_BUILD, is_ours=True, stale=stale)
    return replace(build, config=None, stale=stale) if stale else build


def files_of(build: Build) -> list[Path]:
    """All of the user's that a run reads."""
    paths = [*map(build.stage, Build.STAGES), build.binary, build.log] if not build.is_ours else []
    reports = build.located(build.folder).glob("*_subgraph_*.json") if not build.is_ours else ()
    paths += (build.folder / path.name for path in reports)
    if build.config:
        paths += [build.config.path, *(path for key in SOURCES for path in build.config.paths(*key))]
    return [file for path in map(build.located, paths) if path.exists() for file in source_files(path)]


def _why_stale(build: Build) -> str | None:
    """What has changed since the build. Files that are not at hand cannot have."""
    key = tuple((file, (stat := file.stat()).st_size, stat.st_ctime_ns) for file in files_of(build))
    if key not in _judged:
        assert build.config
        reasons = (reason for check in (_settings, _model, _data) for reason in check(build, build.config))
        _judged[key] = next(reasons, None)
    return _judged[key]


def _settings(build: Build, config: HbConfig) -> Iterator[str]:
    if not (recorded := _recorded(build)):
        return
    found = {INPUT: {key: "" for key in FOUND_IF_UNSET if config.get(INPUT, key)}}
    for section, key, default in ((s, *item) for each in (RECORDED, found) for s in each for item in each[s].items()):
        was, now = (_items(each, default) for each in (recorded.get(key), config.get(section, key)))
        is_short_form = key == "node_info" and isinstance(config.get(section, key), str)  # recorded in other words
        if was != now and not is_short_form:
            yield tr("{key} is not the same", key=key)


def _items(value: Any, default: str) -> list[Any]:
    """A setting, however it is spelled. Empty if each item has the default."""
    if isinstance(value, Mapping):
        return sorted((str(node), sorted(map(str, given.values()))) for node, given in value.items())
    words: list[Any] = [word for word in re.split(r"[][;,\s'\"]+", str(value or "")) if word not in ("", "None")]
    with suppress(ValueError):
        return [] if set(words) <= {default} else [float(word) for word in words]
    return words


def _recorded(build: Build) -> dict[str, Any]:
    """A .bin is a protobuf message that ends in a map of texts."""
    path = build.located(build.binary)
    content, found = path.read_bytes() if path.is_file() else b"", dict[str, Any]()
    for entry in re.finditer(rb"\n[\x05-\x20]([A-Za-z_]{5,32})\x12([\x80-\xff]*[\x00-\x7f])", content):
        size = sum((byte & 127) << 7 * place for place, byte in enumerate(entry[2]))
        found[entry[1].decode()] = content[entry.end() : entry.end() + size].decode(errors="replace")
    if "BUILDER_VERSION" not in found:
        return {}
    found["OPTIMIZE_LEVEL"] = "".join(re.findall(r"--(O\d)", found.get("hbdk_pass_through_params", "")))
    found["CALIBRATION_TYPE"] = found.get("CALI_TYPE", "")
    found["INPUT_TYPE_RT"] = found.get("INPUT_TYPE_RT", "").replace("yuv420sp_bt601_video", "nv12")
    with suppress(ValueError, SyntaxError):
        found["NODE_INFO"] = ast.literal_eval(found.get("NODE_INFO", ""))
    return {key.lower(): value for key, value in found.items() if key.isupper()}


def _model(build: Build, config: HbConfig) -> Iterator[str]:
    imported = build.located(build.stage("original_float"))
    checks: dict[str, Callable[[Path, onnx.ModelProto], bool]] = {"onnx_model": _computes_as, "caffe_model": _holds}
    for key, is_same in checks.items():
        for path in config.sources(MODEL, key):
            if (
                imported.is_file()
                and build.located(path).is_file()
                and not is_same(build.located(path), load_model(imported))
            ):
                yield tr("{file} is not the model that was built", file=path.name)


def _computes_as(path: Path, imported: onnx.ModelProto) -> bool:
    """On random input. The user's model is fed what the imported one has behind its preprocessing."""
    model, theirs = load_model(path), Topology(imported.graph)
    specs, outputs, random = input_specs(imported), output_names(imported), np.random.default_rng(0)
    if not Topology(model.graph).producers.keys() >= set(outputs):
        return False
    entries = {spec.name: _behind_preprocessing(theirs, spec.name) for spec in specs}
    feeds = {s.name: random.uniform(0, 1, [size or 1 for size in s.shape or ()]).astype(s.dtype) for s in specs}
    feeds |= {name: feeds[name] * 200 - 100 for name, entry in entries.items() if entry != name}
    shown = [*dict.fromkeys([*outputs, *entries.values()])]
    try:
        expected = OrtSession(showing(in_standard_ops(imported), shown)).run(feeds)
        session = OrtSession(showing(in_standard_ops(model), outputs))
        found = session.run({name: expected[entry] for name, entry in entries.items()})
    except (ModelError, Unreadable, KeyError):  # custom ops, or an input_shape that overrides the model's
        return _holds(path, imported)
    return all(
        found[name].shape == expected[name].shape
        and np.allclose(found[name], expected[name], 0, SAME_OUTPUT * np.abs(expected[name]).max(), equal_nan=True)
        for name in outputs
    )


def _behind_preprocessing(topology: Topology, name: str) -> str:
    """In a model that takes NHWC, it stands between two Transposes."""
    for node, _ in topology.users(name, ("Transpose",)):
        if node.name.startswith(PREPROCESSING):
            return node.output[0] if node.input[0] == name else topology.readers[node.output[0]][0].output[0]
    return name


def _holds(path: Path, imported: onnx.ModelProto) -> bool:
    """Whether the file has the bytes of each Conv's weights."""
    content, topology = b"".join(file.read_bytes() for file in source_files(path)), Topology(imported.graph)
    convs = (node for node in imported.graph.node if node.op_type == "Conv" and node.input[1] in topology.constants)
    return all(topology.array(conv.input[1]).tobytes() in content for conv in convs)


def _data(build: Build, config: HbConfig) -> Iterator[str]:
    folders = [config.located(path) for path in config.sources(CALIBRATION, "cal_data_dir")]
    if not (folders and config.preprocesses and all(folder.is_dir() for folder in folders)):
        return
    if not (_is_as_logged(build, source_files(folders[0])) and _gives_the_ranges(build, config)):
        yield tr("the calibration data is not the same")


def _is_as_logged(build: Build, files: list[Path]) -> bool:
    """The log has the number of samples, and a checksum of the first. It may be that of another config."""
    log, recorded = build.log_text, _recorded(build)
    names = (f"working dir         : {recorded.get('working_dir')}\n", f"output_model_file_prefix: {build.prefix}\n")
    if not all(name in log for name in names):
        return True
    counts, sums = re.findall(r"There are (\d+) samples", log), re.findall(r"^([0-9a-f]{32})  ", log, re.MULTILINE)
    digests = (hashlib.md5(file.read_bytes(), usedforsecurity=False).hexdigest() for file in files)
    return counts[-1:] in ([], [str(len(files))]) and (not sums or sums[0] in digests)


def _gives_the_ranges(build: Build, config: HbConfig) -> bool:
    """Some ranges are found again. The compiler sets a few itself, and KL gives only a bound."""
    pair = load_pair(*(build.located(build.stage(name)) for name in ("optimized_float", "calibrated")))
    quant, settings = pair.quant, in_force(config, as_chosen(build))
    free = (q for q in quant.quantizers if (node := quant.producer(q)) and node.op_type in ("Add", "Conv", "Relu"))
    free = (q for q in free if {node.op_type for node in quant.topology.readers[q.tensor_id]} & {"Conv", "Mul"})
    checked = [q for q in free if not q.constant and len(q.qparams.scales) == 1][-CHECKED_RANGES:]
    try:
        samples = converted(calibration_samples(config, pair.inputs), config, pair.inputs, as_calibrated=True).samples
    except InputError:  # the run says why, if it needs them
        return True
    if not checked:
        return True
    clipped = 1 - float(settings["max_percentile"] or 1) if settings["calibration_type"] == "max" else 0
    session, tops = OrtSession(showing(quant.graph, [q.tensor_id for q in checked])), {q: np.zeros(0) for q in checked}
    for sample in samples:
        for quantizer, values in zip(checked, session.run(sample.read()).values(), strict=True):
            count = min(int(clipped * values.size * len(samples)) + 1, tops[quantizer].size + values.size)
            tops[quantizer] = np.partition(np.append(tops[quantizer], np.abs(values)), -count)[-count:]
    ratios = np.array([q.qparams.bounds[1] / (tops[q].min() or 1) for q in checked])
    differs = np.abs(ratios - 1) if settings["calibration_type"] == "max" else ratios - 1
    return bool(np.median(differs) <= SAME_RANGE)

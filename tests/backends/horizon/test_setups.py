"""The toolchain and the configs as users have them: never built, behind a command, or spelled in another way."""

import json
import os
import shlex
import shutil

import onnx
import pytest
import yaml  # PyYAML, which hb_mapper reads its configs with

from jobs import qbisect, run_inline
from qbisect import InputError
from qbisect.backends.horizon.build import build_sources, caffe_as_onnx
from qbisect.backends.horizon.config import CALIBRATION, INPUT, MODEL, HbConfig, changed, merged
from qbisect.backends.horizon.staleness import find_build
from qbisect.cluster.parcel import make_parcel
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect_workers.horizon.toolchain import BUILD_CONFIG, Toolchain
from qbisect_workers.runtimes.sessions import ModelError

SPELLED = """\
model_parameters:
  march: bayes-e  # the X5
  layer_out_dump: off
  working_dir: first
  working_dir: second
  node_info:
    A: &wide {'ON': BPU, InputType0: int16}
    B: *wide
    C: {<<: *wide, InputType0: int8}
input_parameters:
  input_type_rt: &format "'rgb'; 'bgr';"
  input_type_train: *format
calibration_parameters:
  preprocess_on: no
"""


def edit(folder, changes):
    (path := folder / "model.yaml").write_text(changed(path.read_text(), changes))
    return path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def unbuilt(build):
    """A Caffe config, with files of the user's where hb_mapper would write."""
    folder = build("caffe")
    shutil.rmtree(folder / "model_output")
    (folder / "model_output").mkdir()
    for name in ("model_output/tiny.bin", "hb_mapper_makertbin.log"):
        (folder / name).write_text("the user's")
    return folder


def test_other_spellings_mean_what_they_mean_to_hb_mapper(tmp_path):
    (path := tmp_path / "model.yaml").write_text(SPELLED)
    config, expected = HbConfig.read(path), yaml.safe_load(SPELLED)
    assert json.loads(json.dumps(config.settings)) == expected
    assert config.each(INPUT, "input_type_train") == ["rgb", "bgr"]
    text = merged(config.text, {"B": {"InputType1": "int16"}}, [])
    expected[MODEL]["node_info"]["B"] = {"ON": "BPU", "InputType0": "int16", "InputType1": "int16"}
    assert yaml.safe_load(text) == expected and "# the X5" in text


@pytest.mark.parametrize("text", ["a: &a [*a]", "a: &a {<<: *a}", "a: {<<: 1}"])
def test_aliases_that_mean_nothing_are_refused(tmp_path, text):
    (path := tmp_path / "model.yaml").write_text(text)
    with pytest.raises(InputError, match=r"model\.yaml"):
        HbConfig.read(path)


def test_a_nash_e_config_gets_a_quant_config(build, tmp_path):
    path = edit(build("uneven"), {(MODEL, "march"): "nash-e", (INPUT, "separate_batch"): False})
    assert run_inline(hb_config=path, output=tmp_path / "out")["target"] == "hb_compile"
    assert json.loads((tmp_path / "out/quant_config.json").read_text())["node_config"]


def test_a_caffe_build_gets_a_plan_in_its_own_config(build, tmp_path):
    folder = build("caffe")
    run_inline(hb_config=folder / "model.yaml", output=tmp_path / "out", remedies="int16", recover=0.8)
    model = yaml.safe_load((tmp_path / "out/hb_mapper.yaml").read_text())[MODEL]
    assert model["node_info"] and model["caffe_model"] == str(folder / "tiny.caffemodel")


def test_a_caffe_model_as_onnx_builds_to_the_same_integer_model(build, toolchain, tmp_path):
    own = find_build(make_job({"hb_config": build("caffe") / "model.yaml"}))
    files, settings = build_sources(own.config)
    files |= {name: tmp_path / name for name in ("float.onnx", BUILD_CONFIG)}
    onnx.save(caffe_as_onnx(own), files["float.onnx"])
    files[BUILD_CONFIG].write_text(changed(own.config.text, {**settings, (MODEL, "onnx_model"): "float.onnx"}))
    built = onnx.load_from_string(Toolchain(str(toolchain)).build(files, tmp_path)["tiny_quantized_model.onnx"])
    given = onnx.load(own.stage("quantized"))
    assert built.graph.node == given.graph.node
    ours, theirs = ({tensor.name: tensor for tensor in model.graph.initializer} for model in (built, given))
    assert ours == theirs  # hb_mapper lists them in no fixed order


def test_a_config_is_built_once_behind_a_prefix_and_no_file_of_the_users_changes(unbuilt, toolchain, tmp_path):
    """Like a container, this prefix has its own environment and folder, and prints a banner."""
    (inside := tmp_path / "inside here").mkdir()
    prefix = ["env", "-i", "-C", str(inside), f"TMPDIR={inside}", f"PATH={toolchain}/bin{os.pathsep}{os.defpath}"]
    prefix += ["sh", "-c", 'echo Welcome; exec "$@"', "sh"]
    before, out = contents(unbuilt), tmp_path / "out"
    options = ["--toolchain-command", shlex.join(prefix), "--builds", 1, "--workers", 1]
    done = qbisect("run", "--hb-config", "model.yaml", *options, "-o", out, cwd=unbuilt)
    assert done.returncode in (0, 1), done.stderr
    result = json.loads((out / "result.json").read_text())
    assert len([each for each in result["builds"] if each["latency_us"]]) > 1
    assert contents(unbuilt) == before and not contents(inside)

    job = make_job({"hb_config": unbuilt / "model.yaml", "output": out})  # with no toolchain, so it cannot build
    assert open_inputs(job).source.build.is_ours
    (unbuilt / "cal_x/00.bin").unlink()
    with pytest.raises(InputError, match="finds no hb_mapper"):
        open_inputs(job)


def test_a_first_build_that_fails_gives_hb_mappers_reason(unbuilt, toolchain, tmp_path):
    path = edit(unbuilt, {(CALIBRATION, "calibration_type"): "minmax"})
    with pytest.raises(InputError, match=r"hb_mapper cannot build it.*minmax"):
        run_inline(hb_config=path, toolchain=toolchain, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("changes", "command", "message"),
    [
        ({}, None, "Give --toolchain or --toolchain-command"),
        ({}, "no-such-program run", "does not start with a program on PATH"),
        ({}, "env 'open", "a quote is open"),
        ({}, "sh -c 'echo no such image >&2; exit 125'", r"status 125 \(no such image\).*docker needs -i"),
        ({(CALIBRATION, "cal_data_dir"): "gone"}, "env", "gone is missing or empty"),
        ({(MODEL, "output_model_file_prefix"): "../../tiny"}, "env", "holds a folder"),
        ({(MODEL, "march"): "nash-e"}, "env", "does not run hb_compile"),
    ],
)
def test_a_first_build_that_cannot_start_says_why(unbuilt, tmp_path, changes, command, message):
    with pytest.raises((InputError, ModelError), match=message):  # a run turns the second into the first
        run_inline(hb_config=edit(unbuilt, changes), toolchain_command=command, output=tmp_path / "out")


def test_a_config_that_was_never_built_travels_to_a_cluster_with_its_sources(unbuilt, tmp_path):
    parcel = make_parcel(make_job({"hb_config": unbuilt / "model.yaml", "output": tmp_path / "out"}))
    assert {path.name for path in parcel.files} >= {"model.yaml", "tiny.caffemodel", "tiny.prototxt", "00.bin"}
    assert not (tmp_path / "out").exists()

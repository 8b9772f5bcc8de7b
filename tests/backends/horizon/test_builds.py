"""D-Robotics builds, from fixtures that the real hb_mapper made. Only the tests that take `toolchain` need it."""

import json
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import yaml  # PyYAML, which hb_mapper reads its configs with

from jobs import qbisect, run_inline
from qbisect import InputError, schema
from qbisect.backends import backend_named
from qbisect.backends.horizon.build import warnings_by_node
from qbisect.backends.horizon.config import merged
from qbisect.backends.horizon.inputs import Conversion, calibration_samples, converted
from qbisect.backends.horizon.integer import find_anchors
from qbisect.backends.horizon.rewriting import Rewrite, Rewriter
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.metrics.scoring import decibels
from qbisect.model.dialects.hz_ops import SPELLINGS
from qbisect.model.graphs import attributes
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import output_names
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.runtimes.simulator import Simulator


def inputs_of(folder):
    return open_inputs(make_job({"hb_config": folder / "model.yaml"}))


def run_on(folder, **options):
    defaults = {"remedies": "int16"} | ({} if "goal" in options else {"recover": 0.8})
    return run_inline(hb_config=folder / "model.yaml", output=folder.parent / "out", **defaults | options)


def emitted(folder):
    return yaml.safe_load((folder.parent / "out" / "hb_mapper.yaml").read_text())


def sqnr_db(reference, other):
    return decibels(np.square(reference).sum(), np.square(reference - other).sum())


def edit_config(folder, *pairs):
    text = (folder / "model.yaml").read_text()
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    (folder / "model.yaml").write_text(text)


@pytest.mark.parametrize(
    "name", ["every_op", "uneven", "uneven_all16", "uneven_per_channel", "uneven_x3", "two_pictures"]
)
def test_stock_onnxruntime_computes_what_the_vendors_runtime_does(build, name):
    folder = build(name)
    quant, vendor = inputs_of(folder).pair.quant, np.load(folder / "vendor.npz")
    simulator = Simulator(quant.graph, quant.swaps)
    floats = simulator.float_pass({value.name: vendor[f"input {value.name}"] for value in quant.graph.graph.input})
    quantized = simulator.run(simulator.place(quant.edits()), floats)
    for output, ours in zip(output_names(quant.graph), quantized, strict=True):
        exact, theirs = vendor[f"optimized_float {output}"], vendor[f"calibrated {output}"]
        assert sqnr_db(exact, floats[output]) > 80
        assert abs(sqnr_db(exact, ours) - sqnr_db(exact, theirs)) < 0.5


def test_the_fixtures_hold_only_ops_that_are_spelled_out_and_per_channel_activations(build):
    models = [
        onnx.load(build(name) / "model_output/tiny_calibrated_model.onnx")
        for name in ("every_op", "two_pictures", "uneven_per_channel")
    ]
    nodes = [node for model in models for node in model.graph.node]
    assert {node.op_type for node in nodes if node.domain == "horizon"} <= {*SPELLINGS, "HzCalibration"}
    assert any(attribute.name == "dequantize_scale" for node in nodes for attribute in node.attribute)


def test_an_op_that_cannot_be_run_is_named(build):
    folder = build("every_op")
    path = folder / "model_output/tiny_calibrated_model.onnx"
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "HzMish").op_type = "HzCorrelation"
    onnx.save(model, path)
    with pytest.raises(InputError, match=r"tiny_calibrated_model.onnx.*HzCorrelation \(Mul_13\)"):
        inputs_of(folder)


def test_calibration_files_are_converted_as_hb_mapper_converts_them(build):
    folder = build("two_pictures")
    case, vendor = inputs_of(folder), np.load(folder / "vendor.npz")
    config, specs = case.source.config, case.pair.inputs
    sample = converted(calibration_samples(config, specs), config, specs, as_calibrated=True).samples[0].read()
    np.testing.assert_array_equal(sample["template"], vendor["input template"])
    differences = np.abs(sample["camera"] - vendor["input camera"])
    assert differences.max() <= 1 and differences.mean() < 0.01  # a sum may fall on either side of a whole number


@pytest.mark.parametrize(
    ("trained", "runtime", "video_range", "expected"),
    [
        ("rgb", "rgb", False, [127, -128, -128]),
        ("bgr", "rgb", False, [-128, -128, 127]),
        ("rgb", "yuv444", False, [-51.755, -43.095, 127.5]),
        ("bgr", "nv12", False, [-98.93, 127.5, -20.655]),
        ("rgb", "nv12", True, [-46.465, -37.74, 111.945]),
        ("yuv444", "nv12", False, [127, -128, -128]),
        ("featuremap", "featuremap", False, [255, 0, 0]),
    ],
)
def test_colour_conversions(trained, runtime, video_range, expected):
    pixels = np.tile(np.array([255, 0, 0], "f"), (1, 2, 2, 1))
    np.testing.assert_allclose(Conversion(trained, runtime, 3, video_range)(pixels)[0, 1, 1], expected, atol=1e-3)


def test_without_a_toolchain_the_plan_is_merged_and_called_unverified(build):
    folder = build("uneven")
    earlier = "  # 上次的设置\n  node_info:\n    Conv_8: {'ON': 'BPU'}\n  march:"
    edit_config(folder, ("  march:", earlier), ("O0", "O3  # for the release"))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    result, config = run_on(folder), emitted(folder)
    assert (result["verdict"], result["verified"]) == ("out_of_reach", False) and result["ship"] == "not_yet"
    assert config["model_parameters"]["node_info"] == {"Conv_8": {"ON": "BPU"}, "Conv_5": {"InputType0": "int16"}}
    assert config["model_parameters"]["onnx_model"] == str(folder / "tiny.onnx")
    assert config["compiler_parameters"]["optimize_level"] == "O3"
    text = (folder.parent / "out/hb_mapper.yaml").read_text()
    assert "上次的设置" in text and "# for the release" in text
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_input_of_a_strided_depthwise_conv_is_blamed_but_never_raised(build):
    result = run_on(build("uneven"), recover=1)
    blocked = next(culprit for culprit in result["culprits"] if culprit["node"] == "Conv_0")
    assert "back to int8" in blocked["remedy"]
    assert "Conv_0_out" not in {override["tensor"] for override in result["overrides"]}


def test_the_x3_gets_run_on_cpu_and_is_told_the_cost(build):
    folder = build("uneven_x3")
    result, config = run_on(folder), emitted(folder)
    assert {"Conv_4", "Conv_5"} <= set(config["calibration_parameters"]["run_on_cpu"].split(";"))
    assert "node_info" not in config["model_parameters"]
    assert any("many times slower" in note for note in result["notes"])


def test_under_a_limit_on_latency_the_x3_moves_nothing_to_the_cpu(build):
    inputs = open_inputs(make_job({"hb_config": build("uneven_x3") / "model.yaml", "max_latency": "2x"}))
    assert inputs.backend.int16_options(inputs.pair.quant) == []


def test_hb_compile_gets_a_quant_config(build):
    folder = build("uneven")
    run_on(folder)
    calibration = {"calibration_type": "max", "max_percentile": 1, "per_channel": False, "asymmetric": False}
    assert qbisect("emit", folder.parent / "out", "--target", "hb_compile").returncode == 0
    assert json.loads((folder.parent / "out/quant_config.json").read_text()) == {
        "model_config": {"activation": calibration},
        "node_config": {"Conv_5": {"qtype": "int16"}},
    }


def test_hb_compile_sets_an_output_in_its_model_config():
    output = schema.Override.model_construct(node="last", bits=16, remedy="int16", readers=[])
    config = json.loads(backend_named("hb_compile").config(schema.Prescription.model_construct(overrides=[output])))
    assert config["model_config"]["model_output_type"] == "int16" and not config["node_config"]


def test_the_original_and_the_integer_model_lead_to_their_siblings(build):
    folder = build("uneven")
    paths = {"float_model": folder / "tiny.onnx", "quantized_model": folder / "model_output/tiny_quantized_model.onnx"}
    two = run_inline(**paths, output=folder.parent / "two", remedies="int16", recover=0.8)
    assert two["overrides"] == run_on(folder)["overrides"]
    (folder / "model_output/tiny_calibrated_model.onnx").unlink()
    with pytest.raises(InputError, match=r"needs tiny_optimized_float_model.onnx and tiny_calibrated_model.onnx"):
        run_inline(**paths)


def test_an_optimizer_that_changed_the_model_is_not_quantization(build):
    folder = build("uneven")
    path = folder / "model_output/tiny_original_float_model.onnx"
    model = onnx.load(path)
    next(node for node in model.graph.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(model, path)
    onnx.save(model, folder / "tiny.onnx")
    result = run_on(folder)
    assert result["verdict"] == "not_quantization"
    assert path.name in result["summary"]


def test_a_config_as_windows_saves_it_gives_the_same_plan(build, tmp_path):
    folder = build("uneven")
    clean = run_on(folder)["overrides"]
    moved = shutil.move(folder, tmp_path / "我的 模型")
    (moved / "cal_x").rename(moved / "校准 数据")
    (moved / "校准 数据/.DS_Store").write_bytes(b"\0")
    text = "# 配置\n" + (moved / "model.yaml").read_text().replace("cal_x", "./校准 数据")
    (moved / "model.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert run_on(moved)["overrides"] == clean
    assert emitted(moved)["calibration_parameters"]["cal_data_dir"] == str(moved / "校准 数据")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cal_data_dir", "cal_data_folder", "Did you mean 'cal_data_dir'"),
        ("cal_data_type: float32", "cal_data_type: uint8", r"00.bin: it has 4,096 bytes.*cal_data_type"),
        ("cal_x", "gone", "gone is no folder"),
        ("input_type_rt: featuremap", "input_type_rt: nv21", "input_type_rt is 'nv21'"),
        ("prefix: tiny", "prefix: other", "needs other_optimized_float_model.onnx"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(build, old, new, message):
    folder = build("uneven")
    edit_config(folder, (old, new))
    with pytest.raises(InputError, match=message):
        inputs_of(folder)


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", "[red]", "a: b #c", "ON", "010", 'q"\\\n'])
def test_any_node_name_stays_text_for_hb_mappers_yaml(name):
    config = yaml.safe_load(
        merged("model_parameters:\n  node_info: 'Old:int16'\n", {name: {"InputType0": "int16"}}, [name])
    )
    assert config["model_parameters"]["node_info"] == {"Old": {"OutputType": "int16"}, name: {"InputType0": "int16"}}
    assert config["calibration_parameters"]["run_on_cpu"] == name


def test_anchors_and_warnings_are_found_in_a_real_integer_model(build):
    folder = build("uneven_all16")
    anchors = find_anchors(inputs_of(folder).pair.quant, load_model(folder / "model_output/tiny_quantized_model.onnx"))
    assert {"Conv_0_out": True, "Conv_1_out": True, "Conv_8_out": False}.items() <= {
        a.tensor: a.channels_last for a in anchors
    }.items()
    warnings = warnings_by_node((folder / "hb_mapper_makertbin.log").read_text(), ["Conv_1", "Conv"])
    assert warnings["Conv"] == () and warnings["Conv_1"][0].startswith("the quantization parameters")


def test_rewritten_convs_compute_the_same_from_weights_that_int8_holds(build):
    folder = build("uneven")
    original, optimized = load_model(folder / "tiny.onnx"), inputs_of(folder).pair.float_model
    rewriter, sample = Rewriter(original, optimized), {"x": np.load(folder / "vendor.npz")["input x"]}
    assert {"Conv_1", "Conv_4"} <= rewriter.convs
    split = rewriter.model(Rewrite(split=("Conv_1", "Conv_4"), dense=("Conv_1",)))
    assert sqnr_db(*(OrtSession(model).run(sample)["Conv_8_out"] for model in (original, split))) > 100
    assert [node.name for node in split.graph.node if attributes(node).get("group", 1) > 1] == ["Conv_5"]
    rounded = onnx.numpy_helper.to_array(next(t for t in split.graph.initializer if t.name == "Conv_4/output/weights"))
    codes = 127 * rounded / np.abs(rounded).max(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(codes, np.round(codes), atol=1e-3)


def test_error_that_only_the_integer_model_has_is_blamed_on_the_compiler(build, toolchain):
    result = run_on(build("uneven_all16"), toolchain=toolchain, builds=1)
    worst = result["culprits"][0]
    assert (worst["node"], worst["cause"], result["verdict"]) == ("Conv_1", "compiler", "out_of_reach")
    assert "set back to int8" in worst["warnings"][0]


def test_a_plan_is_proven_on_the_compiler_and_its_config_builds(build, toolchain):
    folder = build("uneven")
    out, options = folder.parent / "out", ["--toolchain", toolchain, "--remedies", "int16", "--recover", 0.5]
    done = qbisect("run", "--hb-config", folder / "model.yaml", *options, "--builds", 4, "-o", out)
    assert done.returncode == 0, done.stderr
    builds = {each["model"]: each for each in json.loads((out / "result.json").read_text())["builds"]}
    assert builds["int8"]["value"] + 3 < builds["plan"]["value"]
    assert builds["int8"]["latency_us"] < builds["plan"]["latency_us"] <= builds["all_int16"]["latency_us"]
    tools = Toolchain(str(toolchain))
    command = [tools.program, "makertbin", "--config", "hb_mapper.yaml", "--model-type", "onnx"]
    subprocess.run(command, cwd=out, env=tools.environment, check=True, capture_output=True)
    (report,) = out.glob("model_output/*_subgraph_*.json")
    assert json.loads(report.read_text())["summary"]["latency (us)"] == builds["plan"]["latency_us"]


def test_a_model_that_needs_the_colour_of_each_pixel_is_told_to_leave_nv12(build):
    worst = run_on(build("two_pictures"))["culprits"][0]
    assert worst["node"] == "camera" and worst["remedy"].startswith("nv12 has one colour for four pixels")


def test_new_weights_compile_for_an_image_with_its_channels_last(build, toolchain):
    builds = run_on(build("two_pictures"), toolchain=toolchain, remedies="all", builds=1)["builds"]
    assert len(builds) > 1 and all(each["latency_us"] for each in builds)


def test_a_plan_that_compiles_badly_is_mended_or_dropped(build, toolchain, monkeypatch):
    """Without its rule about strided depthwise Convs, and the log's warning, only a measurement shows the fault."""
    monkeypatch.setattr("qbisect.backends.horizon.compiler.Compiled.set_back", frozenset())
    monkeypatch.setattr("qbisect.backends.horizon.rules.Rules._falls_back", lambda *_: None)
    result = run_on(build("uneven"), toolchain=toolchain, recover=0.95, builds=6)
    assert any(fault["node"] == "Conv_1" for each in result["builds"] for fault in each["compiler_faults"])
    builds = {each["model"]: each for each in result["builds"]}
    assert builds["plan"]["value"] > builds["int8"]["value"] + 5


def test_a_strided_depthwise_conv_gets_int16_only_where_it_may_be_made_dense(build):
    folder = build("uneven")
    plain = run_on(folder)
    assert "Conv_1" not in emitted(folder)["model_parameters"]["node_info"]
    assert "makes that Conv dense" in next(c["remedy"] for c in plain["culprits"] if c["node"] == "Conv_0")
    result, model = run_on(folder, remedies="int16,weights"), emitted(folder)["model_parameters"]
    assert model["node_info"]["Conv_1"] == {"InputType0": "int16"}
    nodes = onnx.load(folder.parent / "out" / model["onnx_model"]).graph.node
    assert "group" not in attributes(next(node for node in nodes if node.name == "Conv_1"))
    assert any("made dense: Conv_1" in note for note in result["notes"])


def test_a_rewritten_model_keeps_the_names_that_hb_mapper_gave_to_nameless_nodes(build):
    folder = build("uneven")
    model = onnx.load(folder / "tiny.onnx")
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, folder / "tiny.onnx")
    run_on(folder, remedies="int16,weights")
    names = {node.name for node in onnx.load(folder.parent / "out/float_split.onnx").graph.node}
    assert {"Conv_1", "Conv_5"} <= emitted(folder)["model_parameters"]["node_info"].keys() <= names


def test_a_rewritten_model_compiles_past_all_int16(build, toolchain):
    result = run_on(build("uneven"), toolchain=toolchain, remedies="int16,weights", builds=3)
    builds = {each["model"]: each for each in result["builds"]}
    assert builds["plan"]["value"] > builds["all_int16"]["value"] + 3


def test_raised_weights_come_with_the_rewritten_float_model(build):
    folder = build("uneven_all16")
    result, config = run_on(folder, remedies="int16,weights", goal=120), emitted(folder)
    split = {override["node"] for override in result["overrides"] if override["remedy"] == "weights"}
    nodes = {
        node.name for node in onnx.load(folder.parent / "out" / config["model_parameters"]["onnx_model"]).graph.node
    }
    assert split and {f"{node}/remainder" for node in split} <= nodes
    assert {f"{node}/sum" for node in split} <= config["model_parameters"]["node_info"].keys()
    assert qbisect("emit", folder.parent / "out", "--target", "hb_mapper").returncode == 0
    assert emitted(folder) == config
    assert "cannot express" in qbisect("emit", folder.parent / "out", "--target", "hb_compile").stdout
    assert "/sum" not in (folder.parent / "out/quant_config.json").read_text()


def test_a_run_does_not_write_over_the_rewritten_model_that_its_config_builds(build):
    folder = build("uneven")
    shutil.copy(folder / "tiny.onnx", folder / "float_split.onnx")
    edit_config(folder, ("tiny.onnx", "float_split.onnx"))
    done = qbisect("run", "--hb-config", folder / "model.yaml", "-o", folder)
    assert done.returncode == 2 and "write over its own input" in done.stderr


def test_a_failed_build_is_tried_again_when_the_run_resumes(build, toolchain, monkeypatch):
    folder = build("uneven")
    with monkeypatch.context() as patch:
        patch.setattr(Toolchain, "build", lambda *_: {"build.log": b"ERROR No space left on device"})
        assert "No space left" in run_on(folder, toolchain=toolchain, builds=1)["builds"][-1]["objection"]
    assert run_on(folder, toolchain=toolchain, builds=1)["builds"][-1]["latency_us"]

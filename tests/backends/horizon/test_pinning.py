"""Plans that change the weights of a D-Robotics build, and ship it with its own ranges."""

import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper

from evaluators import metering
from jobs import run_inline
from models import Net
from qbisect import run as run_job
from qbisect.backends.horizon.build import build_sources
from qbisect.backends.horizon.calibration import as_chosen
from qbisect.backends.horizon.chips import S100, X5
from qbisect.backends.horizon.compiler import Compiler
from qbisect.backends.horizon.pinning import pinned_model
from qbisect.backends.horizon.restructuring import plain
from qbisect.backends.horizon.rules import Rules
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.model.graphs import attributes
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe
from qbisect_workers.graph import weights
from qbisect_workers.graph.edits import QuantParams


def inputs_of(folder):
    return open_inputs(make_job({"hb_config": folder / "model.yaml"}))


def run_on(folder, **options):
    result = run_inline(
        hb_config=folder / "model.yaml", output=folder.parent / "out", metric="sqnr", recover=0.8, **options
    )
    return result, yaml.safe_load((folder.parent / "out/hb_mapper.yaml").read_text())


def pinned(inputs):
    return plain(inputs.pair.quant, inputs.pair.float_model, X5, not inputs.backend.reads_integers)


def held_out(result):
    return {score["model"]: score["value"] for score in result["scores"] if score["samples"] == "holdout"}


def latencies(result):
    return {build["model"]: build["latency_us"] for build in result["builds"]}


def test_int16_costs_more_before_a_conv_with_many_outputs():
    def cost(chip, outputs):
        net = Net(x=[1, 8, 64, 64])
        quant = QuantModel(
            "", net.model(net.conv(net("Identity", "x"), channels=(8, outputs))), (rounded,), *[None] * 4
        )
        return Rules(chip, quant).int16_options()[0].cost

    rounded = Quantizer("Identity_0_out", "x", "x", QuantParams((0.1,), (0,), 8, True))
    assert cost(X5, 64) > 3 * cost(X5, 8)
    assert cost(S100, 64) < 2 * cost(S100, 8)


def test_a_build_for_its_latency_calibrates_on_one_file_of_each_input(build):
    config = inputs_of(build("two_pictures")).source.config
    (every, _), (few, _) = build_sources(config), build_sources(config, 1)
    assert sum(place.startswith("cal_data_dir") for place in few) == 2 and len(few) < len(every)


def test_the_model_for_hb_mapper_leaves_the_preprocessing_to_the_config(build):
    inputs = inputs_of(build("two_pictures"))
    model = pinned_model(pinned(inputs), Recipe())
    assert "HzPreprocess" not in {node.op_type for node in model.graph.node}
    (transpose,) = (node for node in model.graph.node if node.op_type == "Transpose")
    assert (transpose.input[0], transpose.output[0]) == ("template", "template/channels_first")
    assert {"camera", "template"} <= {name for node in model.graph.node for name in node.input}


def test_a_plan_with_new_weights_names_its_model_and_says_what_changed(build):
    folder = build("uneven_per_channel")
    result, config = run_on(folder, remedies="all", builds=0)
    assert not result["verified"] and held_out(result)["plan"] > held_out(result)["int8"] + 3
    assert config["model_parameters"]["onnx_model"] in result["files"]
    assert "per_channel" not in config["calibration_parameters"]
    assert {"equalise", "least_error", "rounding"} <= {change["remedy"] for change in result["changes"]}
    model = onnx.load(folder.parent / "out" / config["model_parameters"]["onnx_model"])
    bits = [attributes(node)["bits"] for node in model.graph.node if node.op_type == "HzQuantize"]
    assert bits.count(16) >= result["plan"]["quantizers"] > 0


@pytest.mark.parametrize("remedies", ["all", "int16,weights"])
def test_the_files_for_hb_mapper_hold_the_weights_that_a_run_keeps_apart(build, monkeypatch, remedies):
    folder, files = build("uneven"), []
    for least in (64, 2**30):
        monkeypatch.setattr(weights, "LEAST_BYTES", least)
        out = folder.parent / str(least)
        options = {"metric": "sqnr", "goal": 99, "remedies": remedies, "builds": 0, "workers": 1}
        run_job(hb_config=folder / "model.yaml", output=out, **options)
        (path,) = out.glob("*.onnx")
        files.append([numpy_helper.to_array(tensor).tobytes() for tensor in onnx.load(path).graph.initializer])
    assert files[0] == files[1]


def test_an_output_keeps_its_integer_type_where_the_user_reads_it(build):
    def raised():
        inputs = inputs_of(folder)
        groups = inputs.backend.int16_options(pinned(inputs))
        return {quantizer.tensor for group in groups for quantizer in group.quantizers}

    folder = build("uneven")
    before, text = raised(), (folder / "model.yaml").read_text()
    (folder / "model.yaml").write_text(text.replace("  march:", "  remove_node_type: Dequantize\n  march:"))
    assert before - raised() == {"Relu_7_out"}


def test_a_build_that_gains_an_input_is_not_run_and_names_the_node(build):
    folder = build("uneven")
    files = {path.name: path.read_bytes() for path in (folder / "model_output").iterdir()} | {"build.log": b""}
    integer = onnx.load_from_string(files["tiny_quantized_model.onnx"])
    integer.graph.input.add(name="Conv_4_out_HzCalibration_y_scale_int16")
    files["tiny_quantized_model.onnx"] = integer.SerializeToString()
    inputs = inputs_of(folder)
    with metering(hb_config=folder / "model.yaml") as evaluator:
        evaluator.executor.perform = lambda *_, **__: [
            {name: np.frombuffer(each, np.uint8) for name, each in files.items()}
        ]
        compiler = Compiler(evaluator, inputs.pair, inputs.backend, inputs.backend.build, X5, 1, False)
        artefact = compiler.build(inputs.pair.quant, Recipe())
    assert artefact.probe is None and "y_scale_int16" in artefact.objection and artefact.spoiled == ("Conv_4",)


def test_int16_is_not_put_before_an_output_that_is_quantized_by_channel(build):
    inputs = inputs_of(build("uneven_per_channel"))
    quant = inputs.pair.quant
    raised = {quantizer.tensor for group in inputs.backend.int16_options(quant) for quantizer in group.quantizers}
    assert raised == {"Conv_1_out", "Conv_5_out", "Relu_7_out"}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("max:per_channel,asymmetric", {"calibration_type": "max", "per_channel": True, "optimization": "asymmetric"}),
        ("kl:num_bin=1024,max_num_bin=16384", {"calibration_type": "kl"}),
        ("max-percentile:percentile=0.99995", {"calibration_type": "max", "max_percentile": 0.99995}),
    ],
)
def test_what_default_chose_is_read_from_the_log(build, method, settings):
    folder = build("uneven")
    (folder / "hb_mapper_makertbin.log").write_text(f"INFO Select {method} method.\n")
    assert not as_chosen(inputs_of(folder).source.build)
    (folder / "model.yaml").write_text((folder / "model.yaml").read_text().replace("type: max", "type: default"))
    assert {key: value for key, value in as_chosen(inputs_of(folder).source.build).items() if value} == settings


def test_the_compiler_keeps_the_ranges_and_the_latency_of_a_free_plan(build, toolchain):
    result, _ = run_on(build("uneven"), toolchain=toolchain, max_latency="1x")
    assert result["verified"] and result["verdict"] == "fixed"
    assert held_out(result)["plan"] > held_out(result)["int8"] + 6
    assert latencies(result)["plan"] <= latencies(result)["int8"]
    (simulated,) = (point["value"] for point in result["frontier"] if point["chosen"])
    assert abs(result["builds"][-1]["value"] - simulated) < 0.5


def test_settings_are_moves(build, toolchain):
    result, config = run_on(build("uneven"), toolchain=toolchain, remedies="settings", builds=7)
    assert config["calibration_parameters"]["per_channel"] and config["model_parameters"]["onnx_model"].endswith(
        "tiny.onnx"
    )
    assert result["verified"] and held_out(result)["plan"] > held_out(result)["int8"] + 4

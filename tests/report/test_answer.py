"""What the first screen says, and the terminal's summary."""

import time
from pathlib import Path

import pytest

from qbisect.job import progress
from qbisect.report import ledger, terminal
from qbisect.report.answer import answer
from results import FILES, VERDICTS, built, culprit, override, result, values

OUT = Path("out")


@pytest.mark.parametrize("target", FILES)
@pytest.mark.parametrize("verdict", VERDICTS)
def test_only_a_model_that_was_measured_as_it_is_deployed_may_ship(verdict, target, capsys):
    run = result(verdict, target)
    said, good = answer(run, OUT), verdict in ("healthy", "fixed")
    assert said.ship.value == ("No" if not good else "Not yet" if target == "hb_compile" else "Yes")
    assert terminal.conclude(run, OUT) == (0 if good else 1)
    printed = capsys.readouterr().out
    assert printed.startswith(f"\n{verdict}: {run.summary}\nCan I ship?  {said.ship.value}")
    assert said.steps and all(step.text in printed for step in said.steps)


@pytest.mark.parametrize(
    ("target", "file"), [("ort", "mixed.onnx"), ("qairt", "mixed.onnx"), ("hb_mapper", "hb_mapper.yaml")]
)
def test_the_file_to_ship_is_named(target, file):
    assert answer(result("fixed", target), OUT).file.value == f"out/{file}"
    assert "not ready to ship" in answer(result("out_of_reach", target), OUT).file.remark
    assert answer(result("not_quantization", target), OUT).file.value == ""


@pytest.mark.parametrize("verdict", ["healthy", "fixed"])
@pytest.mark.parametrize("basis", ["simulated", "onnxruntime"])
def test_a_model_for_the_board_that_was_never_compiled_may_not_ship_yet(verdict, basis):
    scores = [score | {"basis": basis} for score in values(verdict)["scores"]]
    run = result(verdict, "hb_mapper", scores=scores, builds=[], verified=basis != "simulated")
    assert answer(run, OUT).ship.value == "Not yet"


def test_a_healthy_model_ships_as_it_was_given():
    assert answer(result("healthy"), OUT).file.value == "int8.onnx"
    assert answer(result("healthy", files=["int8.onnx"]), OUT).file.value == "out/int8.onnx"


def test_where_int8_does_not_pay_on_a_cpu_the_float_model_ships():
    said = answer(result("out_of_reach", "cpu", overrides=[override("conv_2", "float")]), OUT)
    assert (said.ship.value, said.file) == ("In float only", ("out/mixed.onnx", "The float model."))


def test_advice_comes_first_unless_there_is_a_file_to_ship():
    fixed, missed = (answer(result(verdict, advice=["Advice."]), OUT).steps for verdict in ("fixed", "out_of_reach"))
    assert fixed[-1].text == missed[0].text == "Advice."


def test_a_plan_may_change_the_model_and_no_tensor():
    said = answer(result(overrides=[], changes=[{"remedy": "mask", "nodes": ["add"], "text": "A smaller mask."}]), OUT)
    assert said.file == ("out/mixed.onnx", "The model with the plan.")


def test_latency_is_compared_with_float_on_a_cpu_and_with_int8_on_a_board():
    assert answer(result(), OUT).rows["plan"][1] == ("2.50 ms", "(0.62x float)")
    assert answer(result(target="hb_mapper"), OUT).rows["plan"][1] == ("2.50 ms", "(1.25x int8)")
    assert "Latency was not measured." in answer(result(speed=[]), OUT).legend


def test_latencies_of_two_optimize_levels_are_not_compared():
    builds = [built("int8", 1600, 12.5, optimize_level="O3"), built("plan", 4400, 31.0)]
    said = answer(result(target="hb_mapper", builds=builds), OUT)
    assert said.rows["plan"][1] == ("4.40 ms", "")
    assert "do not compare" in said.legend[-1]


def test_true_labels_give_float_a_score_too():
    score = {"model": "float", "value": 0.75, "interval": [0.7, 0.8], "basis": "onnxruntime", "samples": "holdout"}
    said = answer(result(labels={"metric": "top1", "count": 8, "scores": [score]}), OUT)
    assert (said.columns[1], said.rows["float"][1].value) == ("true top-1", "0.7500")


def test_culprits_that_repeat_in_blocks_are_one_line(capsys):
    blocks = [culprit(f"/encoder/layer.{index}/output/Add", 0.1, in_plan=index > 0) for index in (0, 4, 11)]
    others = [culprit("Conv_3", 0.2), culprit("Conv_7", 0.05), culprit("p2o.Conv.3", 0.02), culprit("p2o.Conv.4", 0.01)]
    run = result(culprits=[*others, *blocks, culprit("/encoder/layer.5/output/Add", 0.04, "clipping")])
    assert [(repeat.name, len(repeat.culprits)) for repeat in ledger.repeats(run.culprits)] == [
        ("/encoder/layer.*/output/Add", 3),
        *((name, 1) for name in ("Conv_3", "Conv_7", "/encoder/layer.5/output/Add", "p2o.Conv.3", "p2o.Conv.4")),
    ]
    terminal.conclude(run, OUT)
    assert "30.0%" in capsys.readouterr().out


def test_causes_and_remedies_of_a_later_release_are_shown_by_name(capsys):
    later = {"culprits": [culprit("conv_2", cause="odd_cause")], "overrides": [override("conv_2", "new_remedy")]}
    terminal.conclude(result(**later).model_copy(update={"target": "later"}), OUT)
    assert ["conv_2", "90.0%", "odd", "cause", "new", "remedy"] in map(str.split, capsys.readouterr().out.splitlines())


def test_the_summary_is_in_the_language_of_the_result(capsys):
    terminal.conclude(result(lang="zh"), OUT)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("fixed: ", "可以部署吗", "out/mixed.onnx", "机器翻译"))


def test_a_log_gets_lines_while_one_long_task_runs(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_EVERY_S", 0.01)
    log = ""
    with terminal.showing_progress() as shown:
        for stage in (progress.BUILDING, progress.PLANNING, progress.BUILDING):
            shown.enter(stage)
        for _ in range(3000):
            if (log := log + capsys.readouterr().err).count("progress: 0% Building (round 2), ") >= 3:
                return
            time.sleep(0.01)
    pytest.fail(log)


def test_weights_that_the_exporter_only_numbered_repeat_too():
    blocks = [culprit(f"/layer.{at}/dense/MatMul", 0.1) | {"tensor": f"onnx::MatMul_{90 * at}"} for at in range(3)]
    assert [repeat.name for repeat in ledger.repeats(result(culprits=blocks).culprits)] == ["/layer.*/dense/MatMul"]

"""What the first screen says, and the terminal's summary."""

import time
from pathlib import Path

import pytest

from qbisect.job import progress
from qbisect.report import comparison, ledger, terminal
from qbisect.report.answer import answer
from qbisect.wording import percent
from results import built, culprit, override, result, values

OUT = Path("out")


def cells(run, model):
    said = answer(run, OUT).figures
    return dict(zip(said.columns, dict(said.rows)[model], strict=True))


def drop(model, value, high, source="estimate", decides=True):
    known = {"model": model, "value": value, "interval": [0, high], "source": source, "decides": decides}
    return known | {"count": 8, "samples": "holdout", "basis": "onnxruntime"}


@pytest.mark.parametrize(
    ("target", "basis", "ship", "file"),
    [
        ("ort", "onnxruntime", "yes", "mixed.onnx"),
        ("hb_mapper", "compiled", "yes", "hb_mapper.yaml"),
        ("hb_mapper", "simulated", "not_yet", "hb_mapper.yaml"),
        ("hb_mapper", "onnxruntime", "not_yet", "hb_mapper.yaml"),
    ],
)
def test_an_older_result_may_ship_only_if_it_was_measured_as_it_is_deployed(target, basis, ship, file):
    said = answer(result("fixed", target, scores=[score | {"basis": basis} for score in values()["scores"]]), OUT)
    assert (said.ship, said.files) == (ship, [f"out/{file}"])


def test_a_large_model_ships_with_its_weights_and_with_each_action():
    files = ["ort_overrides.json", "mixed.onnx", "mixed.onnx.data", "int8.onnx.data"]
    said = answer(result(ship="yes", ship_files=["mixed.onnx"], files=files, actions=["Copy the scales."]), OUT)
    assert said.files == ["out/mixed.onnx", "out/mixed.onnx.data"] and said.steps[1].text == "Copy the scales."


@pytest.mark.parametrize("is_whole", [True, False])
def test_no_step_uses_a_config_that_cannot_express_the_plan(is_whole):
    said = answer(result("out_of_reach", ship="not_yet", verified=False, config_is_whole=is_whole), OUT)
    assert ("ort_overrides" in str(said)) == is_whole


def test_what_is_said_of_a_culprit_is_no_step():
    said = answer(result("out_of_reach", advice=["Give more samples.", "conv_2: Its steps are coarse."]), OUT)
    assert [step.text for step in said.steps] == ["Give more samples."]


def test_a_no_beside_a_score_over_the_goal_shows_the_score_that_missed_it():
    scores = [
        s | {"value": 28.0} if (s["model"], s["samples"]) == ("plan", "search") else s for s in values()["scores"]
    ]
    assert cells(result("out_of_reach", scores=scores), "plan")["SQNR"][:2] == ("31.0 dB", "(28.0 dB in the search)")


def test_a_drop_just_over_its_limit_does_not_look_like_it():
    assert [*map(percent, (0.01, 0.0104, 0.0005, 0.00001, 0.1234))] == ["1.0%", "1.04%", "0.05%", "<0.01%", "12.3%"]


def test_only_the_drop_that_decides_is_on_the_first_screen():
    drops = [drop("plan", 0.03, 0.04, decides=False), drop("plan", 0.002, 0.008, "labels")]
    run = result(drops=drops, metric=values()["metric"] | {"goal": None, "max_drop": 0.01, "task": "detector"})
    assert cells(run, "plan")["drop in mAP"] == ("0.2%", "(0.0% to 0.8%)", False)


def test_latency_is_compared_with_float_on_a_cpu_and_with_int8_on_a_board():
    assert cells(result(), "plan")["latency"][:2] == ("2.500 ms", "(0.62x float)")
    assert cells(result(target="hb_mapper"), "plan")["latency"][:2] == ("2.500 ms", "(1.25x int8)")


def test_latencies_of_two_optimize_levels_are_not_compared():
    run = result(target="hb_mapper", builds=[built("int8", 1600, 12.5, optimize_level="O3"), built("plan", 4400, 31.0)])
    assert cells(run, "plan")["latency"][:2] == ("4.400 ms", "")
    assert "do not compare" in answer(run, OUT).figures.legend[-1]


def test_true_labels_give_float_a_score_too():
    score = {"model": "float", "value": 0.75, "interval": [0.7, 0.8], "basis": "onnxruntime", "samples": "holdout"}
    assert cells(result(labels={"metric": "top1", "count": 8, "scores": [score]}), "float")["true top-1"][0] == "0.7500"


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
    assert {"- conv_2: 90.0%, odd cause", "- new remedy: conv_2"} < {*capsys.readouterr().out.splitlines()}


def test_the_summary_is_in_the_language_of_the_result(capsys):
    terminal.conclude(result(lang="zh"), OUT)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("fixed: ", "可以部署吗", "out/mixed.onnx", "机器翻译"))


def test_two_runs_are_compared_in_the_language_of_the_first(capsys):
    comparison.compare((Path("a"), Path("b")), result(lang="zh"), result("healthy"))
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("可以部署吗", "31.0 dB", "- conv_2")) and "Only in" not in printed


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

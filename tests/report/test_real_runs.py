"""The page and the terminal on the results of real runs: each verdict, and each backend."""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from jobs import run_inline
from models import Net, chain, make_twins
from pages import A4, CUT_OFF, LAPTOP, PHONE, column, tab_reaches_everything
from places import FIXTURES
from qbisect.backends import BACKENDS
from qbisect.backends.ort import Ort
from qbisect.backends.protocols import Artefact
from qbisect.backends.qdq import OnnxRuntime
from qbisect.backends.simulation import Simulation
from qbisect.job.output_folder import read_result
from qbisect.report import render_report, terminal
from qbisect.schema import Result

STORED = ("x5_int16", "x5_no_int16", "rknn", "qnn")  # by scripts/make_reports.py
JOBS = {
    "fixed": {"remedies": "int16"},
    "missed": {"goal": 120, "remedies": "int16"},
    "failed": {"target": "failing", "remedies": "int16"},
    "float": {"target": "cpu", "goal": 140},
    **{target: {"target": target, "remedies": "int16"} for target in ("qdq", "aimet", "qairt", "hb_compile")},
}
SHIP = {"healthy": "Yes", "fixed": "Yes", "not_quantization": "No", "missed": "No", "float": "In float only"}
SHIP |= {"failed": "No"} | dict.fromkeys(("qdq", "aimet", "qairt", "hb_compile"), "Not yet")
RUNS = [*STORED, *SHIP, "classifier"]
NAMED = "article code, .change code, #builds code"


class Failing(Ort):
    """A stand-in for a compiler that cannot build int16."""

    name, as_written = "failing", True

    def toolchain(self, evaluator, pair):
        return FailingCompiler(evaluator, pair, self)


class FailingCompiler(OnnxRuntime):
    basis = "compiled"

    def build(self, quant, recipe):
        return Artefact.failed("\x1b[31mout of registers\x1b[0m") if recipe.bits else super().build(quant, recipe)


class Simulating(Ort):
    """As for a board, the float model is the graph that qbisect read, and a plan has another such graph."""

    name, as_written = "simulating", True

    def toolchain(self, evaluator, pair):
        return Simulation(evaluator)


def classifier(folder):
    """Many of its answers are near ties, which any other float model would give differently."""
    net = Net(x=[1, 3, 16, 16])
    x = net("Relu", net.conv(net("Relu", net.conv("x", "stem", (3, 8))), "body"))
    x = net("Flatten", net("GlobalAveragePool", x))
    weights = net.random.normal(size=(8, 6))
    feeds = [{"x": np.float32(net.random.uniform(-1, 1, (1, 3, 1, 1)) * np.ones((16, 16)))} for _ in range(48)]
    twins = make_twins(folder, net.model(net("Gemm", x, weights, name="head")), feeds)
    twins.coarsen_weights("body", 60)
    return twins.options(target="simulating", metric="top1", remedies="equalise,least_error,refit,rounding")


def options_of(name, folder):
    if name == "classifier":
        return classifier(folder)
    twins = make_twins(folder, chain(2 if name == "healthy" else 5))
    if name == "not_quantization":
        np.save(folder / "wrong.npy", np.stack([255 * feed["x"] for feed in twins.feeds]))
        return twins.options(samples=folder / "wrong.npy")
    if name != "healthy":
        twins.rescale("layer_3_out", 20)
    return twins.options(**JOBS.get(name, {}))


class Run(NamedTuple):
    folder: Path
    result: Result


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    @cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        if name in STORED:
            result = Result.model_validate_json((FIXTURES / f"reports/{name}.json").read_text())
            (folder / "report.html").write_bytes(render_report(result, BACKENDS[result.target])["report.html"])
            return Run(folder, result)
        run_inline(**options_of(name, folder))
        return Run(folder / "out", read_result(folder / "out"))

    with pytest.MonkeyPatch.context() as patch:
        for backend in (Failing(), Simulating()):
            patch.setitem(BACKENDS, backend.name, backend)
        yield run


def figures(page):
    """The numbers of the first table as a reader sees them, by model and by the first word of their column."""
    titles, *rows = page.eval_on_selector_all("#scores tr", "all => all.map(r => [...r.cells].map(c => c.innerText))")
    return {
        (model, title.split()[0]): [*map(float, re.findall(r"-?\d+\.\d+", cell))]
        for model, *cells in rows
        for title, cell in zip(titles[1:], cells, strict=True)
    }


@pytest.mark.parametrize("name", RUNS)
def test_the_first_screen_answers_and_its_numbers_agree_with_the_verdict(runs, visit, name):
    folder, result = runs(name)
    for size in (LAPTOP, PHONE):
        page = visit(folder, size)
        for part in ("#file", "#scores", "#next li"):
            box = page.locator(part).first.bounding_box()
            assert box["y"] + box["height"] <= size[1], part
    said, shown = page.inner_text("#ship b"), figures(page)
    assert said == SHIP.get(name, {"yes": "Yes", "no": "No", "not_yet": "Not yet"}[result.ship])
    files = page.locator("#file code").all_text_contents()
    assert set(files) <= set(result.files) and (said != "Yes" or files == result.ship_files)
    model = "plan" if page.locator("#scores .plan").count() else "int8"
    missed = [
        title
        for (row, title), goal in shown.items()
        if row == "goal" and goal and (got := shown.get((model, title)))
        if {"drop": got[-1] > goal[0], "latency": got[0] > goal[0]}.get(title, min(got) < goal[0])
    ]
    if said == "Yes" or name == "qdq":
        assert not missed and not page.locator(f"#scores tr.{model} .misses").count()
    elif said == "No" and name != "not_quantization":
        assert missed


@pytest.mark.parametrize("name", RUNS)
def test_each_layer_that_is_named_has_a_row_with_the_same_cause_and_a_path(runs, visit, name):
    folder, result = runs(name)
    page = visit(folder)
    rows = {*zip(column(page, 2), column(page, 6), column(page, 4), strict=True)}
    named = {*page.locator(NAMED).all_text_contents(), *(each.node for each in result.weights)}
    for tip in page.locator("#bisection title").all_text_contents():
        named |= {*re.fullmatch(r"\S+ (.*?)(?: to (.*) \(\d+\))?", tip).groups()} - {None}
    assert named <= {name for row in rows for name in row[:2]}
    for card in page.locator("article").all():
        node, tensor = (card.locator(place).first.text_content() for place in ("h3 code", "dd code"))
        assert (node, tensor, card.locator(".cause").inner_text()) in rows
        assert card.locator(".path li").last.text_content().endswith(f"% {node}")
    changed = {node for change in result.changes for node in change.nodes} | {o.node for o in result.overrides}
    assert changed - {""} <= {node for node, done in zip(column(page, 2), column(page, 5), strict=True) if done}


@pytest.mark.parametrize("name", ["x5_int16", "x5_no_int16", "failed", "classifier"])
def test_the_keyboard_and_paper_get_all_of_the_page(runs, visit, name):
    assert tab_reaches_everything(visit(runs(name).folder))
    page = visit(runs(name).folder, A4, "print")
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate(CUT_OFF) == [] and page.locator(".path li").last.is_visible()


@pytest.mark.parametrize("name", RUNS)
def test_the_terminal_gives_the_pages_answer_in_few_lines(runs, visit, name, capsys):
    folder, result = runs(name)
    page, status = visit(folder), terminal.conclude(result, Path())
    printed = capsys.readouterr().out
    assert printed.startswith(f"\nCan I ship?  {page.inner_text('#ship b')}") and status == (result.ship != "yes")
    assert all(
        " ".join(step.split()) in " ".join(printed.split()) for step in page.locator("#next li").all_inner_texts()
    )
    assert len(printed.partition("\nPlan:")[0].splitlines()) < 30


def test_a_plan_without_int16_is_shown_with_its_changes_and_its_config(runs, visit):
    folder, result = runs("x5_no_int16")
    page = visit(folder)
    assert not result.overrides and page.locator("#plan .change").count() == len(result.changes) > 1
    assert "float_fitted.onnx" in page.inner_text("#config pre")
    assert page.locator("#builds .key").first.inner_text() == "plan" and page.locator("#latency circle.plan").count()


def test_where_latency_is_known_no_cost_is_shown_and_the_limit_is_drawn(runs, visit):
    page = visit(runs("x5_int16").folder)
    assert runs("x5_int16").result.overrides and page.locator("#latency line.limit").count() == 1
    assert not re.search("cost|goal", " ".join(page.locator("#plan, #frontier, #latency, #builds").all_inner_texts()))


def test_failed_builds_come_last_in_one_line_each(runs, visit):
    page = visit(runs("failed").folder)
    assert page.locator("#builds tr").last.inner_text().split("\n")[-1].strip() == "The build failed."
    assert "out of registers" in page.inner_text(".summary") and "[31m" not in page.text_content("main")


def test_a_float_fallback_has_no_scores_of_its_own(runs, visit):
    page = visit(runs("float").folder)
    assert (
        "150" not in page.inner_text("#verdict") and not page.locator(".key.plan", has_text=re.compile("^plan")).count()
    )


def test_the_view_of_each_worst_sample_agrees_with_its_scores(runs, visit):
    folder, result = runs("classifier")
    assert result.changes and result.worst_samples[0].int8 == 0
    for worst, panels in zip(result.worst_samples[:3], visit(folder).locator(".panels").all(), strict=True):
        for model in ("int8", "plan"):
            assert ("same" in panels.locator(f"figure.{model} div").inner_text()) == getattr(worst, model)


def test_the_page_holds_nothing_of_the_samples_and_shows_the_images_beside_it(runs, visit, tmp_path):
    folder, result = runs("classifier")
    page = visit(folder)
    widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
    assert len(widths) == 12 and all(widths) and not page.is_visible("#no-images")
    assert {f"report_images/{path.name}" for path in (folder / "report_images").iterdir()} < set(result.files)
    shutil.copy(folder / "report.html", tmp_path)
    visit(tmp_path)
    assert page.is_visible("#no-images") and not page.locator("img:visible, #samples svg").count()
    assert not re.search(f"data:|base64|{folder.parent.name}", page.content())


def test_the_demo_shows_the_boxes_that_int8_lost(visit, demo):
    count, *others = visit(demo[0]).locator(".panels").first.locator("figure div").all_text_contents()
    assert others == [f"Missed: {count.split()[-1]}. Extra: 0.", "Missed: 0. Extra: 0."]

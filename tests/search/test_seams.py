"""The seams, used from outside: new remedies, a new backend, and a stand-in compiler for the search."""

import json
import re
from dataclasses import dataclass, field, replace

import pytest

from jobs import run_inline
from models import chain, make_twins
from qbisect.backends import BACKENDS
from qbisect.backends.ort import Ort
from qbisect.backends.protocols import Artefact, Backend, Faults, Int16Option, Speed, Toolchain
from qbisect.diagnose.causes import Culprit
from qbisect.model.mixed import exact_values
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.model.revision import noting, revised
from qbisect.remedies import REMEDIES
from qbisect.remedies.protocol import Move, Remedy, Stage, running_costs
from qbisect_workers.graph.edits import Quantize
from qbisect_workers.tasks.probes import Simulated
from scores import held_out, shipped_db

FAULTY = {"layer_1": 45, "layer_3": 30, "layer_5": 20}


@dataclass(frozen=True, eq=False)
class Board(Backend):
    """Each int16 tensor adds a tenth to its latency."""

    name, file, has_latency = "board", "board.json", True
    refuses: str = ""  # a node, which it keeps in int8
    spoils: str = ""  # a node, which it ruins in int16
    fails_over: int = 1000  # tensors in int16
    budget: int = 10
    dear: str = ""  # a node whose int16 takes as long as the whole model
    asked: list = field(default_factory=list)

    def int16_options(self, quant):
        return [Int16Option(group.quantizers, 1) for group in quant.groups]

    def toolchain(self, evaluator, pair):
        return BoardCompiler(self, evaluator.quant)

    def models(self, quant, recipe):
        return {}

    def config(self, plan):
        return json.dumps([override.node for override in plan.overrides])

    def how_to_apply(self, path):
        return f"board-cc {path}"


class BoardCompiler(Toolchain):
    basis, faithful = "compiled", False

    def __init__(self, board, quant):
        self.board, self.quant, self.budget = board, quant, board.budget

    def given(self):
        return self.compile(Recipe())

    def what_ran(self):
        return "It ran in board-sim."

    def build(self, quant, recipe):
        self.board.asked.append(recipe)
        return self.compile(recipe)

    def compile(self, recipe):
        raised = [self.quant.by_id[tensor_id] for tensor_id in recipe.bits]
        if len(raised) > self.board.fails_over:
            return Artefact.failed("out of registers")
        refused = [q for q in raised if q.node == self.board.refuses]
        edits = self.quant.edits(Recipe.of(f for f in recipe.formats if self.quant.by_id[f.tensor_id] not in refused))
        for spoiled in (q for q in raised if q.node == self.board.spoils):
            ruin = Quantize(spoiled.tensor_id, replace(spoiled.qparams, scales=(100.0,)))
            edits = tuple(ruin if edit.tensor == spoiled.tensor_id else edit for edit in edits)
        latency = 1000 + sum(1000 if q.node == self.board.dear else 100 for q in raised)
        return Artefact(Simulated(edits), Speed(latency, 0, 1, None), latency, refused=tuple(q.tensor for q in refused))

    def faults(self, artefact):
        ruined = [e.tensor for e in artefact.probe.edits if isinstance(e, Quantize) and e.qparams.step == 100]
        return Faults(
            tuple(Culprit(self.quant.by_id[tensor_id].node, tensor_id, "compiler", 1.0) for tensor_id in ruined)
        )


@pytest.fixture
def quants(tmp_path):
    quants = make_twins(tmp_path, chain(8))
    for layer, factor in FAULTY.items():
        quants.rescale(f"{layer}_out", factor)
    return quants


@pytest.fixture
def run_on(quants, monkeypatch):
    def run(board, **options):
        monkeypatch.setitem(BACKENDS, board.name, board)
        return run_inline(**quants.options(target=board.name, remedies="int16", **options))

    return run


def nodes(result):
    return {override["node"] for override in result["overrides"]}


def test_a_new_target_needs_no_change_of_the_product(quants, run_on):
    result = run_on(Board(), goal=25)
    assert (result["verdict"], nodes(result)) == ("fixed", set(FAULTY))
    assert set(json.loads((quants.options()["output"] / "board.json").read_text())) == set(FAULTY)


def test_a_new_remedy_needs_no_change_of_the_product(quants, monkeypatch):
    class Drop(Remedy):
        name, cures = "drop", ("rounding",)

        def propose(self, findings, target):
            blamed = (culprit for culprit in findings.culprits if culprit.cause == "rounding")
            return [Move(Recipe.of([Format(culprit.tensor_id, self.name, FLOAT)]), 1) for culprit in blamed]

        def done(self, name):
            return "The plan drops its quantizer."

    monkeypatch.setattr("qbisect.backends.protocols.REMEDIES", [*REMEDIES, Drop()])
    result = run_inline(**quants.options(remedies="drop", goal=25))
    assert (result["verdict"], nodes(result)) == ("fixed", set(FAULTY))
    assert "drops its quantizer" in result["culprits"][0]["remedy"]
    assert "drops its quantizer" in (quants.options()["output"] / "report.html").read_text()


@pytest.mark.parametrize("board", [Board(refuses="layer_3"), Board(spoils="layer_3")])
def test_a_group_that_the_compiler_refuses_or_spoils_leaves_the_plan_with_a_reason(run_on, board):
    result = run_on(board, goal=11.5)
    assert result["verdict"] == "fixed"
    assert "layer_1" in nodes(result) and "layer_3" not in nodes(result)
    (culprit,) = (culprit for culprit in result["culprits"] if culprit["node"] == "layer_3")
    assert not culprit["in_plan"] and "compiler refused" in culprit["remedy"]


def test_a_goal_that_needs_a_spoiled_group_is_not_fixed(run_on):
    result = run_on(Board(spoils="layer_1"), goal=25)
    assert result["verdict"] == "out_of_reach"
    assert held_out(result, "plan") >= held_out(result, "int8")


def test_a_failed_build_is_listed_and_never_recommended(run_on):
    result = run_on(Board(fails_over=2), goal=25)
    assert result["verdict"] == "out_of_reach" and len(nodes(result)) <= 2
    assert "out of registers" in {build["error"] for build in result["builds"] if build["value"] is None}
    assert re.search(r"\d+ of \d+ builds failed: out of registers", result["summary"])


@pytest.mark.parametrize("goal", [{}, {"recover": 0.8}, {"max_latency": "2x"}])
def test_a_run_whose_builds_all_fail_says_so_and_claims_nothing(run_on, goal):
    result = run_on(Board(fails_over=0), **goal)
    assert (result["verdict"], result["overrides"], result["gap_closed"]) == ("out_of_reach", [], None)
    assert "builds failed: out of registers" in result["summary"]


def test_a_plan_just_over_the_limit_is_named_with_the_option_that_gets_it(run_on):
    result = run_on(Board(), max_latency="1.25x", goal=25)
    assert result["verdict"] == "out_of_reach" and "needs --max-latency 1.3x" in result["summary"]
    better = next(each for each in result["alternatives"] if each["latency_us"] == 1300)
    assert better["value"] > 25 and better["option"].startswith("--max-latency 1.3x")
    assert run_on(Board(), max_latency="1.3x", goal=25)["verdict"] == "fixed"


def test_a_move_that_alone_breaks_the_limit_leaves_room_for_the_next(run_on):
    assert nodes(run_on(Board(dear="layer_1"), max_latency="1.25x")) == {"layer_3", "layer_5"}


def test_what_moves_share_is_paid_by_the_first_of_them():
    moves = [Move(Recipe(), 5, shared={"conv": 4}), Move(Recipe(), 2), Move(Recipe(), 7, shared={"conv": 4})]
    assert running_costs(moves) == [0, 5, 7, 10]


def test_a_remedy_that_changes_weights_needs_no_change_of_the_product(tmp_path, monkeypatch):
    class Requantize(Remedy):
        name, changes_weights, stage = "requantize", True, Stage.RESCALE

        def choices(self):
            return "", None

        def apply(self, draft, recipe):
            weights = {w.tensor_id: (w, exact_values(draft.quant, w.tensor_id)) for w in draft.quant.weights}
            fine = {n: replace(w.qparams, scales=(float(abs(v).max() / 63),) * 8) for n, (w, v) in weights.items()}
            return draft.on(noting(revised(draft.quant, {}, fine), self.name, fine))

        def done(self, name):
            return "The plan rounds these weights again."

    quants = make_twins(tmp_path, chain(3))
    quants.coarsen_weights("layer_1", 40)
    monkeypatch.setattr("qbisect.backends.protocols.REMEDIES", [*REMEDIES, Requantize()])
    result = run_inline(**quants.options(remedies="requantize", metric="sqnr", goal=25))
    assert result["verdict"] == "fixed" and shipped_db(quants) > 25 > held_out(result, "int8") + 5
    assert {"remedy": "requantize", "choice": ""} in result["steps"]


@pytest.mark.parametrize("budget", [1, 3])
def test_no_more_builds_are_made_than_the_budget(run_on, budget):
    board = Board(spoils="layer_3", budget=budget)
    run_on(board, goal=25)
    assert 0 < len(board.asked) <= budget


def test_a_limit_on_latency_gives_the_most_accurate_plan_within_it(run_on):
    assert nodes(run_on(Board(), max_latency="1.25x")) == {"layer_1", "layer_3"}
    assert nodes(run_on(Board(), max_latency="1.1 MS")) == {"layer_1"}
    assert run_on(Board(), max_latency="1.25x", goal=25)["verdict"] == "out_of_reach"
    assert "within --max-latency" in run_on(Board(), max_latency="0.5x")["summary"]


@pytest.fixture
def latency_within(tmp_path, monkeypatch):
    """Of the plan for a model that gains by every move, and whose goal is out of reach."""
    quants = make_twins(tmp_path, chain(30))
    for layer in range(29):
        quants.rescale(f"layer_{layer}_out", 3)

    def run(board, limit):
        monkeypatch.setitem(BACKENDS, board.name, board)
        result = run_inline(**quants.options(target=board.name, remedies="int16", max_latency=limit, goal=60))
        return next(each["latency_us"] for each in result["builds"] if each["model"] == "plan")

    return run


def test_the_limit_is_used_up_where_moves_are_far_cheaper_than_their_price(latency_within):
    class Overpriced(Board):
        costs_are_us = True

        def int16_options(self, quant):
            return [Int16Option(group.quantizers, 100) for group in quant.groups]

        def toolchain(self, evaluator, pair):
            return Quicker(self, evaluator.quant)

    class Quicker(BoardCompiler):
        def compile(self, recipe):
            latency = 700 + 25 * len(recipe.bits) if recipe.bits else 1000
            return replace(super().compile(recipe), speed=Speed(latency, 0, 1, None), price=latency)

    assert 1050 <= latency_within(Overpriced(), "1.1x") <= 1100


@pytest.mark.parametrize("real_us", [60, 140])
def test_the_limit_is_used_up_and_kept_where_quick_builds_misjudge_the_real_one(latency_within, real_us):
    class Optimising(Board):
        def toolchain(self, evaluator, pair):
            return Thorough(self, evaluator.quant)

    class Thorough(BoardCompiler):
        @property
        def quick(self):
            return BoardCompiler(self.board, self.quant)

        def compile(self, recipe):
            latency = 1000 + real_us * len(recipe.bits)
            return replace(super().compile(recipe), speed=Speed(latency, 0, 1, None), price=latency)

    assert 1800 <= latency_within(Optimising(), "2x") <= 2000


@pytest.mark.parametrize("helps", [True, False])
def test_a_guard_stays_only_if_the_model_gains_by_it(run_on, monkeypatch, helps):
    class Fusing(BoardCompiler):
        """Beside any int16, one tensor is far coarser than written."""

        faithful = True

        def __init__(self, board, quant):
            super().__init__(board, quant)
            self.fused = next(q for q in quant.quantizers if q.node == "layer_6")

        def compile(self, recipe):
            edits = self.quant.edits(recipe)
            if recipe.bits and not (helps and recipe.guarded("unfused")):
                coarse = Quantize(
                    self.fused.tensor_id, replace(self.fused.qparams, scales=(self.fused.qparams.step * 8,))
                )
                edits = tuple(coarse if edit.tensor == coarse.tensor else edit for edit in edits)
            return Artefact(Simulated(edits))

        def faults(self, artefact):
            return Faults(guards=Recipe.of([Format(self.fused.tensor_id, "unfuse", guard="unfused")]))

    monkeypatch.setattr(Board, "toolchain", lambda board, evaluator, pair: Fusing(board, pair.quant))
    monkeypatch.setattr(Board, "words", Ort().words)
    result = run_on(Board(), goal=18)
    assert result["verdict"] == "fixed"
    assert ("unfuse" in {change["remedy"] for change in result["changes"]}) == helps

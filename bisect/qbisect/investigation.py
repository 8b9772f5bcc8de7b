"""The search, from the bounds to the final check."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from qbisect.bisection import Bisection
from qbisect.case import Case
from qbisect.diagnosis import Culprit, diagnose, worst_first
from qbisect.horizon.build import Speed
from qbisect.horizon.compiler import BUILD_EFFORT, Compiler, Trial, integer_probe
from qbisect.horizon.integer import EXCESS, bisect_integer
from qbisect.horizon.proof import Measured, Prover
from qbisect.metrics.scoring import Rows
from qbisect.mixed import mixed_model
from qbisect.moves import Move, find_moves, plan_of
from qbisect.onnx_files import load_model
from qbisect.pair import output_names
from qbisect.planning import Planner
from qbisect.premises import Objection, disagreement, kernel_notes, misfit
from qbisect.sources import Sources
from qbisect.study import FLOAT, Study
from qbisect.targets.bpu import HbMapper
from qbisect.twin import Plan
from qbisect_workers.probes import Probe

HEALTHY_DB = 30.0  # in the worst part of the outputs


@dataclass
class Contest:
    """Models that are measured in one way, by their roles: int8, plan, all_int16, and best if that is another."""

    basis: str  # simulated, onnxruntime (the very file) or compiled
    probes: dict[str, Probe]
    reference: Probe = FLOAT
    rows: dict[str, Rows] = field(default_factory=dict)

    def measure(self, study: Study, samples: tuple[str, ...]) -> "Contest":
        rows = study.rows(list(self.probes.values()), samples, self.reference)
        return replace(self, rows=dict(zip(self.probes, rows, strict=True)))


class Investigation:
    """Each step adds what it finds, and a step that is not reached leaves its part empty."""

    def __init__(self, case: Case, study: Study, has_toolchain: bool) -> None:
        self.case, self.study, self.notes = case, study, list(case.notes)
        self.compiles = bool(case.build and has_toolchain and case.job.builds and isinstance(case.target, HbMapper))
        self.groups = case.target.groups(study.twin)
        self.full_cost = sum(group.cost for group in self.groups)
        self.objection: Objection | None = None
        self.healthy = False
        self.goal = case.job.goal
        self.own: Measured | None = None  # the user's integer model
        self.sources: Sources | None = None
        self.integer: Bisection | None = None
        self.units: list[str] = []
        self.culprits: list[Culprit] = []
        self.planner: Planner | None = None
        self.prover: Prover | None = None
        self.proven: Measured | None = None
        self.moves: tuple[Move, ...] = ()
        self.search = Contest("simulated", {})
        self.check = Contest("simulated", {})

    @property
    def plan(self) -> Plan:
        return plan_of(self.moves)

    @property
    def bisections(self) -> dict[str, Bisection]:
        """By the source of error."""
        if self.sources is None:
            return {}
        found = {"rounding": self.sources.rounding, "clipping": self.sources.clipping, "weights": self.sources.weights}
        return found | ({"compiler": self.integer} if self.integer else {})

    @property
    def all_int16(self) -> Plan:
        return Plan({q.slot: self.study.twin.promoted[q.slot] for group in self.groups for q in group.quantizers})

    @property
    def _proves(self) -> bool:
        return self.compiles and self.case.config is not None

    def run(self) -> None:
        study, sites, samples = self.study, len(self.study.twin.sites), len(self.study.samples.search)
        proving = self.case.job.builds * BUILD_EFFORT if self._proves else 0
        stages: list[tuple[str, int, Callable[[], None]]] = [
            ("Measuring the bounds", 2 * samples + 20, self._bounds),
            ("Bisecting", 2 * sites + 2 * samples, self._bisect),
            ("Planning", 2 * sites + 7 * samples, self._plan),
            ("Diagnosing", 120, self._diagnose),
            ("Compiling", proving, self._prove),
            ("Checking", 5 * len(study.samples.holdout) + 20, self._check),
        ]
        for index, (name, work, step) in enumerate(stages):
            settled = self.objection or self.healthy
            if step == self._check or not (settled or (step == self._prove and not self._proves)):
                study.lab.progress.stage(name, work, sum(later for _, later, _ in stages[index + 1 :]))
                step()

    def goal_for(self, int8: float, best: float) -> float:
        """A goal beyond the best gives way to the share, so that there is a plan. No share stops at a broken model."""
        goal, broken = self.case.job.goal, self.study.metric.broken
        if goal is not None and goal <= best:
            return goal
        return min(max(int8 + self.case.job.recover * (best - int8), broken if broken < best else int8), best)

    def suffices(self, rows: Rows) -> bool:
        """Whether a model needs nothing more. A pooled figure can hide a ruined part, so the worst part counts."""
        metric, goal = self.study.metric, self.case.job.goal
        level = metric.healthy if goal is None else goal
        if level is not None:
            return metric.score(rows) >= level
        if rows.parts_db.min() >= HEALTHY_DB:
            return True
        # A metric that tallies for itself may see no flaw in noisy outputs.
        return bool(rows.tally.size) and metric.score(rows) == metric.score(self.study.rows([FLOAT])[0])

    def _bounds(self) -> None:
        study, case = self.study, self.case
        self.search = Contest("simulated", {"int8": study.simulated(Plan())})
        self.objection = misfit(study, study.samples.search)
        if case.job.holdout and not self.objection and (objection := misfit(study, study.samples.holdout)):
            self.objection = replace(objection, finding=f"In {case.job.holdout.name}: {objection.finding}")
        if not self.objection:
            self.objection, notes = disagreement(study, case.floats)
            self.notes += notes + kernel_notes(study, case.pair.fused)
        if case.build and self.compiles and not self.objection:
            self.own = self._own_build()
            self.compiles = self.own is not None
        if self.own and self.own.probe:
            self.search = Contest("compiled", {"int8": self.own.probe})
        self.search = self.search.measure(study, study.samples.search)
        rows = self.search.rows["int8"]
        if not self.objection:
            study.metric.check_rows(rows)
        self.healthy = self.suffices(rows)

    def _own_build(self) -> Measured | None:
        build, located = self.case.build, self.case.job.located
        assert build
        if not located(build.stage("quantized")).is_file():
            self.notes.append(f"{build.stage('quantized')} is missing, so nothing was measured on a compiled model.")
            return None
        integer = load_model(located(build.stage("quantized")))
        # They are named after the graph, and another model may have been built into the same folder.
        files = located(build.folder).glob("*_subgraph_*.json")
        reports = [path.read_bytes() for path in files if path.name.startswith(f"{integer.graph.name}_subgraph_")]
        log = located(build.log).read_text(errors="replace") if located(build.log).is_file() else ""
        probe = integer_probe(self.study, integer)
        (rows,) = self.study.rows([probe])
        trial = Trial(
            (),
            log,
            build.config.level if build.config else None,
            Speed.of(reports) if reports else None,
            integer,
            self.study.twin,
        )
        return Measured(trial, probe, self.study.metric.score(rows), self.study.share(rows))

    def _bisect(self) -> None:
        twin = self.study.twin
        weights = twin.weights if "weights" in self.case.job.remedies else ()
        exact = frozenset(weight.slot for weight in weights if self.case.target.weight_cost(twin, weight))
        self.sources = Sources(self.study, replace(self.all_int16, weights=exact))
        if self.own and self.own.trial.integer and self.own.share > EXCESS:
            self.integer, self.units, culprits = bisect_integer(self.study, self.own.trial.integer, self.own.trial.log)
            self.own = replace(self.own, culprits=tuple(culprits))
        moves = find_moves(self.study, self.sources, self.case)
        self.planner = Planner(self.study, self.sources, moves)

    def _plan(self) -> None:
        study, planner = self.study, self.planner
        assert planner
        goal = self.goal_for(planner.int8.score, planner.ceiling.score)
        if goal > planner.int8.score:
            self.moves = planner.cheapest(goal).moves
        if self._proves:
            return
        self.goal = goal if self.goal is None else self.goal
        if self.own and not self.moves:  # with nothing to simulate, the integer model's own figure stands
            self.search = Contest("compiled", dict.fromkeys(("int8", "plan", "best"), self.search.probes["int8"]))
        else:
            self.search = Contest("simulated", {role: study.simulated(plan) for role, plan in self._plans().items()})
        self.search = self.search.measure(study, study.samples.search)

    def _diagnose(self) -> None:
        assert self.sources
        self.culprits = worst_first([*diagnose(self.study, self.sources), *(self.own.culprits if self.own else ())])

    def _prove(self) -> None:
        study, own, config = self.study, self.own, self.case.config
        assert self.planner and own and config
        self.prover = Prover(self.planner, Compiler(study, self.case, config), own, self.case.job.builds)
        self.proven = self.prover.prove(self.moves, lambda best: self.goal_for(own.score, best))
        self.own, self.moves = self.prover.own, self.proven.trial.moves or ()
        self.goal = self.goal_for(own.score, self.prover.best.score) if self.goal is None else self.goal
        all_int16 = next((build for build in self.prover.builds if build.trial.moves is None), None)
        builds = {"int8": own, "plan": self.proven, "all_int16": all_int16, "best": self.prover.best}
        probes: dict[str, Probe] = {role: build.probe for role, build in builds.items() if build and build.probe}
        self.search = Contest("compiled", probes).measure(study, study.samples.search)

    def _check(self) -> None:
        study, float_model = self.study, self.case.pair.float_model
        self.check = self.search
        if study.twin.dialect == "qdq":
            probes: dict[str, Probe] = {
                role: study.whole(mixed_model(study.twin, plan)) for role, plan in self._plans().items()
            }
            self.check = Contest("onnxruntime", probes, study.whole(float_model, output_names(float_model)))
        self.check = self.check.measure(study, study.samples.holdout)
        scores = {role: study.metric.score(rows) for role, rows in self.check.rows.items()}
        if self.prover and self.moves and scores["plan"] < scores["int8"]:
            self.notes.append(
                "The best plan measured worse than your build on the held-out samples, so it is not recommended."
            )
            self.moves, self.proven = (), self.own
            for contest in (self.search, self.check):
                contest.rows["plan"] = contest.rows["int8"]

    def _plans(self) -> dict[str, Plan]:
        if self.planner is None:
            return {"int8": Plan()}
        plans = {"int8": Plan(), "plan": self.plan, "best": plan_of(self.planner.moves)}
        return plans | ({"all_int16": self.all_int16} if self.case.target.remedy == "int16" else {})

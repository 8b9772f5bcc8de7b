"""--target rknn: a plan is the config of rknn-toolkit2's hybrid quantization, measured on Rockchip's simulator."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from qbisect import schema
from qbisect.backends.protocols import Artefact, Backend, Delivery, Int16Option, Speed, Toolchain
from qbisect.backends.regions import Op, Regions
from qbisect.backends.rknn.builds import CHIPS, EFFORT, Builder, Report, chip_of, normalization
from qbisect.backends.rknn.matching import Matching, on_cpu
from qbisect.backends.rknn.remedies import FLOAT16, INSTEAD, in_float16
from qbisect.backends.rknn.simulated import tensor_id_of
from qbisect.backends.rknn.source import RknnSource, users_file
from qbisect.backends.simulation import Simulation
from qbisect.backends.source import Source
from qbisect.errors import InputError, listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.options import Job
from qbisect.job.output_folder import FITTED
from qbisect.model.fitted import fitted_float
from qbisect.model.graphs import with_shapes
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair, output_names, showing
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import Recipe, Span
from qbisect.remedies.protocol import Remedy
from qbisect.wording import tr
from qbisect_workers.graph.weights import embedded
from qbisect_workers.rknn.simulator import RknnToolchain
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.runtimes.toolchains import ToolchainSpec

MODEL = "model.rknn"
CYCLES_A_MICROSECOND = 1000  # the RK3588's clock
CONVERSION_KIB = 1.65 / 1024  # of traffic for each value: the mean of both directions, in the compiler's table


@dataclass(frozen=True, eq=False)
class Rknn(Backend):
    """Costs are in cycles. A wide layer has wide weights too."""

    name, file, outputs = "rknn", "rknn.quantization.cfg", (MODEL, FITTED)
    sets_ranges = has_latency = has_chips = stands_alone = prefers_new_weights = True
    wide: str = FLOAT16
    job: Job | None = None
    pair: Pair | None = None

    @property
    def words(self) -> Mapping[str, str]:
        return {**super().words, FLOAT16: tr("The plan runs the layers on both its sides in float16.")}

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        instead = INSTEAD if self.wide == FLOAT16 else {}
        return tuple(instead.get(type(remedy), remedy) for remedy in super().remedies)

    def source(self, job: Job) -> Source | None:
        return RknnSource(job) if job.target == self.name else None

    def toolchain_spec(self, job: Job) -> ToolchainSpec | None:
        return RknnToolchain(job.toolchain_place)

    def for_job(self, job: Job, pair: Pair) -> Backend:
        return replace(self, wide=CHIPS[chip_of(job)], job=job, pair=pair)

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        regions, options = self._regions(quant), []
        for group in (group for group in quant.groups if group.raisable):
            ops = regions.ops(group.quantizers)
            if ops and self._refused.isdisjoint(op.output for op in ops):
                weights = frozenset(name for op in ops for name in op.weights)
                options.append(replace(regions.option(group.quantizers), weights=weights))
        return options

    def full_cost(self, quant: QuantModel) -> float:
        return self._regions(quant).full_cost

    def all_int16(self, quant: QuantModel) -> Recipe:
        recipe = super().all_int16(quant)
        return in_float16(recipe.tensor_ids) if self.wide == FLOAT16 else recipe

    def refusal(self, quant: QuantModel, quantizer: Quantizer) -> str | None:
        if self._refused.isdisjoint(op.output for op in self._regions(quant).ops([quantizer])):
            return None
        return tr("RKNN would move a layer beside it to the CPU")

    def kept_in_float(self, quant: QuantModel, nodes: Collection[str]) -> Recipe | None:
        ops = (op for op in self._regions(quant).ops(quant.quantizers) if any(each.name in nodes for each in op.nodes))
        names = (name for op in ops for name in op.tensor_ids | op.weights)
        return in_float16(names) if self.wide == FLOAT16 else None

    def takes_new_weights(self, quant: QuantModel) -> bool:
        return True

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain:
        assert self.job
        return Toolkit(self, evaluator, pair, self.job) if self.job.builds else Simulation(evaluator)

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        """None where the config is for the user's own file."""
        assert self.job and self.pair
        model = fitted_float(self.pair, quant) if quant.applied.is_remade else load_model(self.pair.float_path)
        assert model
        if output_names(model) != (compared := output_names(self.pair.float_model)):
            model = with_shapes(showing(model, compared))
        return {} if not quant.applied.is_remade and users_file(self.job, model) else {FITTED: embedded(model)}

    def base_config(self, quant: QuantModel, recipe: Recipe) -> str | None:
        """JSON is YAML too. A build adds the ranges of the tensors that only the toolkit's graph has."""
        ranges, wide = self.edits(quant, recipe)
        entries = {name: {"min": [low], "max": [high]} for name, (low, high) in ranges.items()}
        config = {"custom_quantize_layers": dict.fromkeys(wide, self.wide), "quantize_parameters": entries}
        return json.dumps(config, indent=2) + "\n"

    def config(self, plan: schema.Prescription) -> str:
        return plan.hb_config or ""

    def how_to_apply(self, path: str) -> str:
        return tr(
            "To build again, run hybrid_quantization_step1 on {model} if there is one, else on your float model. "
            "Then give {path} to hybrid_quantization_step2.",
            model=FITTED,
            path=path,
        )

    def how_to_prove(self) -> str:
        return tr("Run again without --builds 0, so that rknn-toolkit2 builds it.")

    def edits(self, quant: QuantModel, recipe: Recipe) -> tuple[dict[str, Span], list[str]]:
        """In the toolkit's names: the ranges, and the outputs of the wide layers."""
        if not (recipe or quant.applied):
            return {}, []
        grids = {q.tensor_id: quant.qparams(q, recipe) or q.qparams for q in quant.quantizers}
        wide = {op.output for op in self._regions(quant).ops(q for q in quant.quantizers if q.tensor_id in recipe.bits)}
        owners, ops = self.matching.owners, self.matching.ops
        ranges = {name: grids[own].bounds for name in owners if (own := tensor_id_of(owners[name])) in grids}
        ranges |= {} if quant.applied.is_remade else self.matching.others  # new weights may scale those
        return ranges, [name for name, op in ops.items() if tensor_id_of(op) in wide]

    @cached_property
    def matching(self) -> Matching:
        assert self.pair
        return Matching.of(self.pair.quant.source)

    @cached_property
    def _refused(self) -> frozenset[str]:
        return frozenset(map(tensor_id_of, self.matching.refused))

    def _regions(self, quant: QuantModel) -> Regions:
        costs = {tensor_id_of(tensor): cycles for tensor, cycles in self.matching.costs.items()}

        def widening(op: Op) -> float:
            return max(costs.get(op.output, 0), 1)

        return Regions(quant, widening, CONVERSION_KIB * self.matching.cycles_a_kib)


@dataclass(frozen=True, eq=False, kw_only=True)
class Built(Artefact):
    report: Report


class Toolkit(Toolchain):
    basis, effort, tolerance = "compiled", EFFORT, 1.5

    def __init__(self, backend: Rknn, evaluator: Evaluator, pair: Pair, job: Job, is_quick: bool = False) -> None:
        self._backend, self._evaluator, self._pair, self._job, self._is_quick = backend, evaluator, pair, job, is_quick
        self._builder = Builder(job, evaluator.executor, evaluator.catalog, pair.float_model, backend.matching.samples)
        self.budget = job.builds

    @cached_property
    def quick(self) -> Toolchain:
        return Toolkit(self._backend, self._evaluator, self._pair, self._job, is_quick=True)

    def what_ran(self) -> str:
        return tr("It ran on Rockchip's simulator for the {chip}, not on a board.", chip=chip_of(self._job))

    def given(self) -> Artefact:
        return self._given

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        artefact = self._build(quant, recipe, self._is_quick)
        if not isinstance(artefact, Built):
            return artefact
        report, first, ops = artefact.report, self._given.report, self._backend.matching.ops
        speed = speed_of(report, first)
        artefact = replace(artefact, speed=speed, price=speed.latency_us if speed else 0)
        if len(moved := _cpu_layers(report)) <= len(_cpu_layers(first)):
            return artefact
        tensor_ids = map(tensor_id_of, on_cpu(report, ops) - on_cpu(first, ops))
        spoiled = sorted(quant.by_id[name].node for name in tensor_ids if name in quant.by_id)
        objection = tr("it moves {node} to the CPU", node=(spoiled or moved)[0])
        return replace(artefact, objection=objection, spoiled=tuple(spoiled))

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        assert isinstance(artefact, Built)
        report, actions, notes = artefact.report, [], []
        if settings := normalization(self._job, self._pair.float_model):
            actions.append(
                tr(
                    "model.rknn subtracts the mean and divides by the std itself, so give it plain pixels: {settings}.",
                    settings=", ".join(f"{key}={values}" for key, values in settings.items()),
                )
            )
        elif self._job.mean or self._job.scale:
            actions.append(tr("model.rknn takes what your float model takes. Apply the mean and the scale yourself."))
        if (ends := output_names(self._pair.float_model)) != output_names(load_model(self._pair.float_path)):
            actions.append(tr("model.rknn ends at {tensors}. Do the rest in your own code.", tensors=", ".join(ends)))
        if artefact.speed:
            notes.append(
                tr(
                    "Latencies are estimates at 1 GHz. The compiler counts {cycles:,} cycles, and none for {count} "
                    "layers such as pools, Concats and conversions. qbisect adds their memory traffic.",
                    cycles=_counted(report),
                    count=sum(not layer.cycles for layer in report.layers),
                )
            )
        if on_the_cpu := _cpu_layers(report):
            notes.append(tr("RKNN runs these layers on the CPU: {layers}.", layers=listing(on_the_cpu)))
        files = {MODEL: report.arrays["model"].tobytes()}
        return Delivery(files, (MODEL,), tuple(actions), tuple(notes), config=report.text("config"))

    @cached_property
    def _given(self) -> Built:
        artefact = self._build(self._pair.quant, Recipe(), False)
        if not isinstance(artefact, Built):
            raise InputError(f"{self._job.float_model}: rknn-toolkit2 cannot build it: {artefact.error}")
        speed = speed_of(artefact.report, artefact.report)
        return replace(artefact, speed=speed, price=speed.latency_us if speed else 0)

    def _build(self, quant: QuantModel, recipe: Recipe, is_quick: bool) -> Artefact:
        content = self._backend.models(quant, recipe).get(FITTED) or users_file(self._job, self._pair.float_model)
        assert content
        ranges, wide = self._backend.edits(quant, recipe)
        has_all_ranges = bool(ranges) and ranges.keys() >= self._backend.matching.others.keys()
        probe = self._builder.probe(content, ranges, wide, calibrates=not (is_quick or has_all_ranges))
        report, error = self._builder.build(probe)
        return Artefact.failed(error) if error else Built(probe, report=report)


def _counted(report: Report) -> int:
    return sum(layer.cycles for layer in report.layers)


def _cpu_layers(report: Report) -> list[str]:
    return [layer.name for layer in report.layers if layer.on_cpu]


def speed_of(report: Report, first: Report) -> Speed | None:
    """A limit must hold both with the layers that the compiler does not count, and by its own count."""
    if not _counted(first):
        return None
    own, usual = (_counted(each) + sum(layer.uncounted for layer in each.layers) for each in (report, first))
    margin = max(usual * _counted(report) / _counted(first) - own, 0)
    return Speed(own / CYCLES_A_MICROSECOND, margin_us=margin / CYCLES_A_MICROSECOND)

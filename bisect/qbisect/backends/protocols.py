"""A backend says what a recipe may hold, its price, and its files. A toolchain builds it into something that runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.text import Text

from qbisect import schema
from qbisect.backends.source import Source
from qbisect.diagnose.causes import Culprit
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.job.latency import LatencyLimit
from qbisect.job.options import Job
from qbisect.model.pair import Pair
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect.remedies import REMEDIES
from qbisect.remedies.floats import keeping_nodes
from qbisect.remedies.protocol import Remedy
from qbisect.wording import tr
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.probes import Probe


@dataclass(frozen=True)
class Speed:
    """A compiler's estimate for the parts that run on its accelerator, or a measured time."""

    latency_us: float
    ddr_bytes: int | None = None
    subgraphs: int | None = None
    level: str | None = None  # of the optimizer. Latencies compare at one level only.
    margin_us: float = 0.0  # by which it must stay under a limit, where the clock is noisy


@dataclass(frozen=True, eq=False)
class Artefact:
    """What came of one build."""

    probe: Probe | None  # runs it on samples; None if the build failed
    speed: Speed | None = None
    price: float = 0.0  # by which builds that meet the goal are chosen. Among equals, the backend's costs decide.
    objection: str | None = None  # why it cannot be recommended
    refused: tuple[str, ...] = ()  # tensors that were asked for in int16 and did not get it
    spread: tuple[str, ...] = ()  # and that got it unasked
    spoiled: tuple[str, ...] = ()  # nodes that the toolchain moved to the CPU, or set back to int8 after calibration
    error: str | None = None  # why the build failed, in one line
    is_fallback: bool = False  # the float model, for want of a good plan

    @staticmethod
    def failed(error: str) -> "Artefact":
        error = Text.from_ansi(error).plain
        return Artefact(None, objection=tr("the build failed: {error}", error=error), error=error)


@dataclass(frozen=True)
class Faults:
    """Where a build has error that its simulation lacks."""

    culprits: tuple[Culprit, ...] = ()
    trees: dict[str, schema.Window] = field(default_factory=dict)  # by the source of that error
    guards: Recipe = field(default_factory=Recipe)  # that avoid it, and change no value


@dataclass(frozen=True)
class Description:
    """A plan in result.json."""

    overrides: list[schema.Override]
    changes: list[schema.Change]
    size: schema.Size


@dataclass(frozen=True)
class Delivery:
    """What the user gets of the chosen build."""

    files: dict[str, bytes] = field(default_factory=dict)  # by their place in the output folder
    ship: tuple[str, ...] = ()  # those of them, or of the backend's, that go to the device
    actions: tuple[str, ...] = ()  # that the user must take, for the first screen
    notes: tuple[str, ...] = ()
    speed: tuple[schema.Speed, ...] = ()  # on this CPU
    config: str | None = None  # in place of the backend's base_config, where only the build knows it
    config_is_whole: bool = True  # whether building from the backend's config gives this model again
    description: Description | None = None  # where the recipe does not tell the plan


class Toolchain(ABC):
    basis: schema.Basis
    budget: int  # of builds that are left
    effort = 0  # a build's worth in inferences, for the progress bar
    proves = True  # whether its artefacts are what the device runs, so that a verdict can be "Yes"
    simulates = True  # False where a plan has none of the given model's quantizers, so that only builds tell
    faithful = True  # whether builds mostly compute what was simulated. If not, needless moves are a risk.
    tolerance = 1.2  # a build with this much of the simulated loss has more than other rounding
    notes: Sequence[str] = ()

    @property
    def reference(self) -> Probe:
        """The float model that artefacts are compared with."""
        return FLOAT_MODEL

    @property
    def repeats_given(self) -> bool:
        """Whether the user's model must be built again, for a speed that compares with those of plans."""
        return False

    @property
    def quick(self) -> "Toolchain":
        """One whose builds are only good for their latencies, which are in about the same ratios."""
        return self

    @abstractmethod
    def what_ran(self) -> str:
        """A sentence for the verdict."""

    @abstractmethod
    def given(self) -> Artefact:
        """The user's own model."""

    @abstractmethod
    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        """`quant` has its steps applied, and `recipe` holds formats. It may be called from several threads at once."""

    def build_all_int16(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        """As this toolchain's users would ask for it. The recipe does so tensor by tensor."""
        return self.build(quant, recipe)

    def faults(self, artefact: Artefact) -> Faults:
        """Asked only of an artefact that is clearly worse than its simulation."""
        return Faults()

    def unit_us(self, given: Artefact) -> float:
        """What `1x` is in --max-latency."""
        return given.speed.latency_us if given.speed else 0.0

    def limit_us(self, asked: LatencyLimit | None, given: Artefact) -> float | None:
        return asked.latency_us(self.unit_us(given)) if asked and given.speed else None

    def fallback(self, best: Artefact, is_useful: bool) -> Artefact | None:
        """What to ship in place of the best plan, which misses the goal."""
        return None

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        return Delivery()


@dataclass(frozen=True)
class Int16Option:
    """Quantizers that the backend raises together, with any weights that become exact along with them."""

    quantizers: tuple[Quantizer, ...]
    cost: float
    weights: frozenset[str] = frozenset()
    shared: Mapping[str, float] = field(default_factory=dict)  # parts of the cost, by name, that a plan pays only once


class Backend(ABC):
    name: str
    file: str  # its config
    outputs: tuple[str, ...] = ()  # the other files that it may write
    wide = "int16"  # the name of what a raised quantizer gets
    sets_ranges = False
    as_written = True  # False where the user runs mixed.onnx on ONNX Runtime, whose optimizer then has a say
    costs_are_us = False  # whether the costs of its moves estimate the latency that they add
    has_latency = False  # that --max-latency can limit
    stands_alone = False  # its plans suit no other target, nor theirs this one
    prefers_new_weights = False  # to a costly plan with the user's own, whatever the goal. --max-drop always does.
    has_chips = False  # that --chip names
    needs_fixed_ranges = True
    dialects: tuple[str, ...] = ()  # for which it is the default target
    most_groups: int | None = None  # a plan may use, where using all would undo the quantization
    own_remedies: tuple[Remedy, ...] = ()

    def source(self, job: Job) -> Source | None:
        """If the job's files are in this backend's own form, or it is the target and must quantize for itself."""
        return None

    def toolchain_spec(self, job: Job) -> ToolchainSpec | None:
        """What its tasks need on a worker."""
        return None

    def for_job(self, job: Job, pair: Pair) -> "Backend":
        """The backend as it is for these models. Raises InputError if it cannot take them."""
        return self

    def first_settings(self, model: Path) -> dict[str, Any]:
        """For qbisect's own quantization, where the user has only this float model."""
        return {}

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return (*self.own_remedies, *REMEDIES)

    @property
    def words(self) -> Mapping[str, str]:
        """For the report: what a plan does to a tensor, by the name of each remedy or guard."""
        return {name: remedy.done(name) for remedy in self.remedies for name in remedy.names}

    @abstractmethod
    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        """All that it can raise. Costs are in any one unit."""

    def full_cost(self, quant: QuantModel) -> float:
        return sum(option.cost for option in self.int16_options(quant)) or 1

    def all_int16(self, quant: QuantModel) -> Recipe:
        options = self.int16_options(quant)
        return Recipe.of(Format(q.tensor_id, self.wide, WIDE) for option in options for q in option.quantizers)

    def refusal(self, quant: QuantModel, quantizer: Quantizer) -> str | None:
        """Why a quantizer cannot be raised, and what else to try."""
        return None

    def weight_cost(self, quant: QuantModel, weight: Weight) -> float | None:
        """None if it cannot raise these weights."""
        return None

    def float_costs(self, quant: QuantModel) -> dict[str, float]:
        """By tensor id, for the quantizers that it can leave out."""
        return {}

    def kept_in_float(self, quant: QuantModel, nodes: Collection[str]) -> Recipe | None:
        """What leaves these nodes unquantized. None if it cannot do that."""
        return keeping_nodes(quant, nodes, self.float_costs(quant))

    def takes_new_weights(self, quant: QuantModel) -> bool:
        """Whether it can ship this model with other weights and ranges."""
        return False

    def fixed_ranges(self, quant: QuantModel) -> Collection[str]:
        """The tensor ids whose range its toolchain sets, whatever it is given."""
        return ()

    @abstractmethod
    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain: ...

    @abstractmethod
    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        """The model files of a plan, by name."""

    def base_config(self, quant: QuantModel, recipe: Recipe) -> str | None:
        """The text that `config` starts from, if it needs one. result.json keeps it, for `emit`."""
        return None

    @abstractmethod
    def config(self, plan: schema.Prescription) -> str:
        """The text of its file."""

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        """What its file cannot express."""
        return []

    def caveats(self, quant: QuantModel, recipe: Recipe) -> list[str]:
        """What the user must know about a plan."""
        return []

    @abstractmethod
    def how_to_apply(self, path: str) -> str:
        """A sentence on what to do with its file."""

    def command(self, path: str, plan: schema.Prescription) -> str | None:
        """For a shell, if one does that. The path is quoted already."""
        return None

    def how_to_prove(self) -> str:
        """For a plan that no compiler built."""
        return tr("Build the plan with your compiler, and measure that model before you ship it.")

"""A target says what a recipe may hold, its price, and its files. A toolchain builds it into something that runs."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qbisect import schema
from qbisect.diagnose.causes import Culprit
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.job.options import Job
from qbisect.model.mixed import repaired
from qbisect.model.pair import Pair
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect_workers.tasks.probes import Probe


@dataclass(frozen=True)
class Speed:
    """A compiler's estimate for the parts that run on its accelerator."""

    latency_us: float
    ddr_bytes: int
    subgraphs: int
    level: str | None  # of the optimizer. Latencies compare at one level only.


@dataclass(frozen=True, eq=False)
class Artefact:
    """What came of one build."""

    probe: Probe | None  # runs it on samples; None if the build failed
    speed: Speed | None = None
    price: float = 0.0  # by which builds that meet the goal are chosen. Among equals, the target's costs decide.
    objection: str | None = None  # why it cannot be recommended
    refused: tuple[str, ...] = ()  # tensors that were asked for in int16 and did not get it
    spread: tuple[str, ...] = ()  # and that got it unasked
    spoiled: tuple[str, ...] = ()  # nodes that the toolchain moved to the CPU, or set back to int8 after calibration


@dataclass(frozen=True)
class Faults:
    """Where a build has error that its simulation lacks."""

    culprits: tuple[Culprit, ...] = ()
    trees: dict[str, schema.Window] = field(default_factory=dict)  # by the source of that error
    guards: Recipe = field(default_factory=Recipe)  # that avoid it, and change no value


class Toolchain(ABC):
    basis: schema.Basis
    budget: int  # of builds. With none, it can only measure the user's own.
    effort = 0  # a build's worth in inferences, for the progress bar
    # Whether builds mostly compute what was simulated, at the target's price. If not, several plans are tried.
    faithful = True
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
    def given(self) -> Artefact:
        """The user's own model."""

    @abstractmethod
    def build(self, quant: QuantModel, recipes: Sequence[Recipe | None]) -> list[Artefact]:
        """All at once. None stands for all int16, as this toolchain's users would ask for it."""

    def recalibrated(self, quant: QuantModel) -> QuantModel:
        """The model of the most accurate build with other settings for calibration. Those builds use the budget."""
        return quant

    def repaired(self, quant: QuantModel, recipe: Recipe) -> QuantModel:
        """The quantized model of the model that a remedy's free repair gives."""
        return repaired(quant, recipe)

    def faults(self, artefact: Artefact) -> Faults:
        """Asked only of an artefact that is clearly worse than its simulation."""
        return Faults()


@dataclass(frozen=True)
class Int16Option:
    """Quantizers that the target raises together, with any weights that become exact along with them."""

    quantizers: tuple[Quantizer, ...]
    cost: float
    weights: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SplitGate:
    """A HardSwish or SiLU that the target can compute as `x * executor(x)`."""

    tensor_ids: tuple[str, ...]  # around it, and of its gate once it is split
    cost: float


class Backend(ABC):
    name: str
    file: str
    wide = "int16"  # the name of what a raised quantizer gets
    sets_ranges = False
    as_written = True  # False where the user runs mixed.onnx on ONNX Runtime, whose optimizer then has a say
    has_latency = False  # that --max-latency can limit
    most_groups: int | None = None  # a plan may use, where using all would undo the quantization

    def for_job(self, job: Job, pair: Pair) -> "Backend":
        """The target as it is for these models. Raises InputError if it cannot take them."""
        return self

    def first_settings(self, model: Path) -> dict[str, Any]:
        """For ONNX Runtime's quantizer, where the user has only this float model."""
        return {}

    @abstractmethod
    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        """All that it can raise. Costs are in any one unit."""

    def refusal(self, quant: QuantModel, quantizer: Quantizer) -> str | None:
        """Why a quantizer is in no group, and what else to try, if it is in none."""
        return None

    def weight_cost(self, quant: QuantModel, weight: Weight) -> float | None:
        """None if it cannot raise these weights."""
        return None

    def float_costs(self, quant: QuantModel) -> dict[str, float]:
        """By tensor id, for the quantizers that it can leave out."""
        return {}

    def takes_new_weights(self, quant: QuantModel) -> bool:
        """Whether it can ship a quantized model with other weights and ranges."""
        return False

    def opened(self, quant: QuantModel, pair: Pair) -> QuantModel:
        """The quantized model in the form in which it takes those."""
        return quant

    def fixed_ranges(self, quant: QuantModel) -> Collection[str]:
        """The tensor ids whose range its toolchain sets, whatever it is given."""
        return ()

    def gates(self, quant: QuantModel) -> dict[str, SplitGate]:
        """By node."""
        return {}

    def with_gates_apart(self, quant: QuantModel, pair: Pair, nodes: Collection[str]) -> QuantModel:
        return quant

    def all_int16(self, quant: QuantModel) -> Recipe:
        return Recipe.of(
            Format(q.tensor_id, self.wide, WIDE) for group in self.int16_options(quant) for q in group.quantizers
        )

    @abstractmethod
    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain: ...

    @abstractmethod
    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        """The model files of a plan, by name."""

    def hb_config(self, quant: QuantModel, recipe: Recipe) -> str | None:
        """The user's hb_mapper config for these model files, if the target builds from one."""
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
    def how_to_apply(self, path: str) -> str: ...

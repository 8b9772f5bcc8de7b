"""result.json: the one description of its format.

It stays format 1 as long as no key is removed or changes its meaning. So a new key needs a default, as older files
lack it.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1

Verdict = Literal["healthy", "fixed", "out_of_reach", "not_quantization"]
Basis = Literal["simulated", "onnxruntime", "compiled"]
SampleSet = Literal["search", "holdout"]
# int8 is the model as given. `guarded` is that with guards: goals start from it, and results do not list it.
Role = Literal["int8", "plan", "all_int16", "best", "guarded"]
Ship = Literal["yes", "not_yet", "no"]
TestSet = Literal["holdout", "all", "search_and_holdout"]
DropSource = Literal["estimate", "labels", "evaluate"]
Bounds = tuple[float, float]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # a later release's keys survive `emit`


class Models(Record):
    float: str
    quantized: str
    dialect: str


class Alignment(Record):
    """How much of the quantized model was found in the float one."""

    activations: int
    activations_found: int
    weights: int
    weights_found: int


class Metric(Record):
    name: str
    unit: str
    goal: float | None
    recover: float | None
    max_latency: str | None = None
    max_latency_us: float | None = None
    max_drop: float | None = None  # if that is the goal
    task: str = "signal"  # what the outputs were read as


class Estimate(Record):
    value: float
    interval: Bounds  # the central 95% of a bootstrap over samples
    basis: Basis
    samples: SampleSet


class Score(Estimate):
    model: Role
    count: int


class Drop(Record):
    """The share of the task's accuracy that a model loses against float."""

    model: Role
    value: float
    interval: Bounds  # each end aims at 95%
    source: DropSource
    limited_by: str = ""  # in words: what sets an estimate
    decides: bool  # of this model's drops, the one that a verdict goes by
    count: int  # of samples, with near copies as one
    samples: TestSet
    basis: Basis


class Alternative(Record):
    """A plan that the user could choose, on the search's samples."""

    model: Literal["int8", "plan", "candidate"]
    drop: float
    value: float  # of the metric
    basis: Basis
    latency_us: float | None
    cost: float
    quantizers: int
    option: str  # that gets it


class Step(Record):
    """A step of the plan's recipe, so that another run can take it again."""

    remedy: str
    choice: str


class LabelScore(Estimate):
    model: Literal["float", "int8", "plan"]
    map50: float | None = None


class LabelScores(Record):
    """Against the user's labels, on the `count` held-out samples that have one."""

    metric: Literal["top1", "map", "custom"]
    count: int
    scores: list[LabelScore]


class Part(Record):
    part: str
    int8_db: float
    plan_db: float | None = None


class Operand(Record):
    tensor: str
    range: Bounds


class Histogram(Record):
    low: float
    high: float
    counts: list[int]


class Culprit(Record):
    node: str
    tensor: str
    share: float
    cause: str
    remedy: str  # in words
    basis: Basis
    in_plan: bool
    bits: int | None
    range: Bounds | None
    operands: list[Operand]
    warnings: list[str]
    histogram: Histogram | None


class Budget(Record):
    shares: dict[str, float]
    top_three_share: float
    spread: Literal["concentrated", "spread"]


class Size(Record):
    """What a plan changes. `cost` is a share of all int16's."""

    quantizers: int
    of: int
    constants: int
    weights: int
    cost: float


class FrontierPoint(Size):
    value: float
    basis: Basis
    samples: SampleSet
    chosen: bool


class Tensor(Record):
    """A tensor in the user's names, and its grid."""

    node: str
    tensor: str
    bits: int
    signed: bool
    symmetric: bool
    axis: int | None
    range: Bounds
    scales: list[float]
    zero_points: list[int]


class Reader(Record):
    node: str
    input: int


class Override(Tensor):
    remedy: str
    readers: list[Reader]
    remedies: list[str] = []  # all that change this tensor; `remedy` is the first
    computed: bool = False  # by a node, and so no input or constant
    scale_from: str | None = None  # the tensor whose grid ONNX Runtime's quantizer copies to this one


class Layer(Tensor):
    op: str
    constant: bool
    local_db: float
    accumulated_db: float
    share: float | None
    raised: bool
    window_share: float | None = None


class Change(Record):
    """What a plan does to the user's model besides int16."""

    remedy: str
    nodes: list[str]
    text: str


class Speed(Record):
    """Measured on this machine's CPU."""

    model: Literal["float", "int8", "plan"]
    latency_us: float


class CompilerFault(Record):
    node: str
    warnings: list[str]


class Build(Record):
    model: Literal["int8", "plan", "all_int16", "candidate"]
    quantizers: int | None
    value: float | None
    basis: Basis
    samples: SampleSet
    optimize_level: str | None = None
    latency_us: float | None
    fps: float | None
    ddr_bytes: int | None
    bpu_subgraphs: int | None
    objection: str | None
    error: str | None = None  # why it failed
    drop: float | None = None
    refused: list[str]
    spread: list[str]
    compiler_faults: list[CompilerFault]


class Window(Record):
    """A run of groups that was probed alone. `error` is in units of the quantized model's."""

    start: int
    stop: int
    first: str
    last: str
    error: float
    children: list["Window"]

    @property
    def finest_error(self) -> float:
        return sum(child.finest_error for child in self.children) if self.children else self.error


class WorstSample(Record):
    sample: str
    basis: Basis
    int8: float
    plan: float | None = None


class Batch(Record):
    inferences: int
    task_seconds: list[float]


class Work(Record):
    probes: int
    inferences: int
    reused: int
    workers: int
    nodes: dict[str, int]
    batches: list[Batch]


class Prescription(Record):
    """All that a target's config is written from, so that `emit` needs no models."""

    overrides: list[Override]
    layers: list[Layer] = []
    ranges: list[Tensor] = []  # of all activations, where the config is for float_fitted.onnx
    weights: list[Tensor] = []  # all that are quantized, for a target whose file lists them
    hb_config: str | None = None  # the user's config as it holds from the output folder, without the overrides


class Headline(Record):
    format_version: int
    verdict: Verdict
    summary: str
    advice: list[str]
    notes: list[str]


class Result(Prescription, Headline):
    models: Models
    alignment: Alignment
    target: str
    metric: Metric
    verified: bool
    scores: list[Score]
    gap_closed: Estimate | None
    parts: list[Part]
    culprits: list[Culprit]
    budget: Budget | None
    plan: Size
    frontier: list[FrontierPoint]
    builds: list[Build]
    bisection: dict[str, Window]
    worst_samples: list[WorstSample]
    work: Work
    files: list[str]
    changes: list[Change] = []
    speed: list[Speed] = []
    labels: LabelScores | None = None
    lang: Literal["en", "zh"] = "en"
    ship: Ship | None = None  # the answer to "Can I ship?"
    ship_files: list[str] = []  # those of `files` that go to the device
    measured_on: str = ""
    actions: list[str] = []  # that shipping needs
    config_is_whole: bool = True  # whether the target's config expresses all of the plan
    drops: list[Drop] = []
    alternatives: list[Alternative] = []
    steps: list[Step] = []
    digests: dict[str, str] = {}  # of the files that the run wrote

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)

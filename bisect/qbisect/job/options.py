"""A job: every option of a run, from flags, from a job file or from Python."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, FiniteFloat, InstanceOf, ValidationError, field_serializer, field_validator

from qbisect.errors import InputError, described
from qbisect.job.amounts import parse_duration, parse_share
from qbisect.job.functions import UserFunction
from qbisect.job.latency import LatencyLimit
from qbisect.job.sample_options import SampleOptions
from qbisect.job.yaml_files import check_keys, read_yaml
from qbisect.wording import speaking
from qbisect_workers.runtimes.toolchains import COMMAND

PATHS = (
    *("float_model", "quantized_model", "hb_config", "samples", "holdout", "labels"),
    *("output", "toolchain", "start_from"),
)
FUNCTIONS = ("metric", "preprocess", "evaluate")
GOALS = ("max_drop", "goal", "recover")  # a job has one of them
SCALES = ("scale", "std")
INTERNAL = ("mirror", "metric_function")


class Job(SampleOptions):
    float_model: Path | None = Field(None, description="The float ONNX model.")
    quantized_model: Path | None = Field(None, description="The quantized model. Without it, qbisect quantizes first.")
    hb_config: Path | None = Field(
        None, description="The config of the board's compiler, in place of the models. It is built if need be."
    )
    samples: Path | None = Field(None, description="Samples: a folder, a stacked array or a list file.")
    holdout: Path | None = Field(
        None, description="Samples for the final check alone. Default: a quarter of --samples."
    )
    state: tuple[str, ...] = Field(
        (), description="An output that is the next step's input; repeat for more. Default: found by name. Or none."
    )
    output: Path = Field(Path("qbisect-out"), description="Output folder. Running again with the same one resumes.")
    metric: str = Field(
        "auto", description="auto, sqnr, cosine, top1, detections, map, mask, embedding or FILE.py:function."
    )
    evaluate: InstanceOf[UserFunction] | None = Field(
        None,
        description="function(names, outputs) scores a set of samples, as mAP or WER do. --max-drop applies to it.",
    )
    output_layout: str | None = Field(
        None, description="A detector's layout, such as yolov8, or a mask's: nchw or nhwc. Default: from the outputs."
    )
    max_drop: float = Field(0.01, description="The share of the task's accuracy that may be lost. Default: 1%.")
    goal: FiniteFloat | None = Field(None, description="Or: the metric value to reach.")
    recover: float = Field(
        0.8,
        gt=0,
        le=1,
        description="Or: the share of the gap from int8 to the best plan that is to be closed, such as 0.8.",
    )
    max_latency: str | None = Field(None, description="The highest latency for a plan, such as 1.15x or 8ms.")
    time_limit: timedelta | None = Field(None, description="End by then with the best plan so far, such as 10m or 90s.")
    keep_float: tuple[str, ...] = Field((), description="Nodes that no plan quantizes, such as 'head/*'. It repeats.")
    start_from: Path | None = Field(None, description="An earlier run's output folder. Its plan is tried first.")
    chip: str | None = Field(None, description="The chip, for a target that has several.")
    remedies: frozenset[str] = Field(
        frozenset({"auto"}), description="What a plan may use: auto (the default), all, none, or a list such as int16."
    )
    target: str | None = Field(None, description="Where the model will run: {targets}. Default: from the model.")
    toolchain: Path | None = Field(
        None, description="The compiler's Python environment. Default: QBISECT_TOOLCHAIN, or PATH."
    )
    toolchain_command: str | None = Field(
        None, description="Or: a prefix that runs a program in the toolchain, such as 'docker run --rm -i IMAGE'."
    )
    builds: int = Field(10, ge=0, description="The most builds to try. 0 simulates only.")
    workers: int | None = Field(
        None, ge=1, le=4096, description="Number of workers. Default: one for each CPU, as memory allows."
    )
    address: str | None = Field(None, description="A Ray cluster. For run: HOST:PORT or auto. For submit: its URL.")
    cache_mib: int = Field(384, ge=1, description="Each worker's memory for cached float tensors, in MiB.")
    lang: Literal["en", "zh"] = Field("en", description="Language of the report and the summary: en or zh.")
    # Set by `submit`: the folder under which the submitter's files lie, each at its absolute path.
    mirror: Path | None = Field(None, exclude=True)
    # Set by `make_job` where `metric` is the user's own function.
    metric_function: InstanceOf[UserFunction] | None = Field(None, exclude=True)

    _a_share = field_validator("max_drop", mode="before")(parse_share)
    _a_duration = field_validator("time_limit", mode="before")(parse_duration)

    @field_serializer("time_limit", when_used="json-unless-none")
    def _in_seconds(self, limit: timedelta) -> float:
        return limit.total_seconds()

    @field_serializer("preprocess", "evaluate", when_used="json-unless-none")
    def _by_name(self, function: UserFunction) -> str:
        return str(function)

    @field_validator("remedies", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value.lower().replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("max_latency", mode="before")
    @classmethod
    def _a_limit(cls, value: Any) -> str:
        LatencyLimit.parse(str(value))
        return str(value)

    @field_validator("state", "keep_float", mode="before")
    @classmethod
    def _one_or_more(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("goal", "recover", "builds", "workers", "cache_mib", mode="before")
    @classmethod
    def _no_truth_values(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("give a number")
        return value

    @property
    def quantizes_first(self) -> bool:
        return not (self.quantized_model or self.hb_config)

    @property
    def goal_is_drop(self) -> bool:
        """Whether --max-drop decides, and not a score of the metric."""
        return self.goal is None and "recover" not in self.model_fields_set

    @property
    def functions(self) -> dict[str, UserFunction]:
        """The user's own, by option."""
        given = zip(FUNCTIONS, (self.metric_function, self.preprocess, self.evaluate), strict=True)
        return {name: function for name, function in given if function is not None}

    @property
    def latency_limit(self) -> LatencyLimit | None:
        return LatencyLimit.parse(self.max_latency) if self.max_latency else None

    @property
    def asked_remedies(self) -> frozenset[str]:
        """Where time is the cost, the remedies that take no time are wanted from the start."""
        timed = self.max_latency or self.target == "cpu"
        return frozenset({"all"}) if timed and "remedies" not in self.model_fields_set else self.remedies

    @property
    def toolchain_place(self) -> str | None:
        """As the workers take it."""
        if self.toolchain_command:
            return COMMAND + self.toolchain_command
        return str(self.toolchain.absolute()) if self.toolchain else None

    @property
    def wants_best(self) -> bool:
        """A limit on latency with no goal beside it asks for the most accurate plan within it."""
        return bool(self.max_latency and self.model_fields_set.isdisjoint(GOALS))

    def as_options(self) -> dict[str, Any]:
        """As JSON for `make_job`, with absolute paths, as the next command may start in another folder."""
        options = self.model_dump(mode="json", exclude_unset=True)
        options |= {name: str(path.absolute()) for name in PATHS if (path := getattr(self, name))}
        return options | {name: str(function) for name, function in self.functions.items()}

    def located(self, path: Path) -> Path:
        """Where one of the user's files is on this machine."""
        copy = self.mirror / path.relative_to(path.anchor) if self.mirror else path
        return copy if copy.exists() else path


def make_job(options: Mapping[str, Any], file: Path | None = None) -> Job:
    """The options win over the file. An option that is None is not given."""
    given = {name: value for name, value in options.items() if value is not None}
    check_keys("The options", given, Job.model_fields)
    filed = _read_job_file(file) if file else {}
    replaced = [name for rivals in (GOALS, SCALES) if given.keys() & rivals for name in rivals]
    settings = {name: value for name, value in filed.items() if name not in replaced} | given
    with speaking("zh" if str(settings.get("lang")).lower() == "zh" else "en"):
        return _checked(settings, given, file)


def _checked(settings: dict[str, Any], given: Mapping[str, Any], file: Path | None) -> Job:
    if len(goals := [_flag(name) for name in GOALS if name in settings]) > 1:
        raise InputError(f"{goals[0]} and {goals[1]} both say what to reach. Give one of them.")
    if settings.keys() >= {"labels", "evaluate"}:
        raise InputError("--labels and --evaluate both say what is right. Give one of them.")
    if settings.keys() >= set(SCALES):
        raise InputError("--scale and --std both say how to scale the pixels. Give one of them.")
    settings |= _functions(settings)
    try:
        job = Job(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        where = _flag(name) if name in given else f"{file}: {name}"
        reason = "Give a function, or FILE.py:function" if name in FUNCTIONS else problem["msg"]
        raise InputError(
            f"{where}: {described(problem['input'])} is not valid. {reason.removeprefix('Value error, ')}."
        ) from None
    models = [job.float_model, job.quantized_model]
    if any(models) if job.hb_config else not job.float_model:
        raise InputError("Give FLOAT.onnx, or FLOAT.onnx QUANT.onnx, or else --hb-config CONFIG.yaml.")
    if job.std and not all(job.std):
        raise InputError("--std: pixels cannot be divided by 0. Give one number or one a channel, such as 255.")
    return job.model_copy(update={"scale": tuple(1 / each for each in job.std), "std": None}) if job.std else job


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _functions(settings: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in FUNCTIONS:
        given = settings.get(name)
        if callable(given) or (isinstance(given, str) and (name != "metric" or ":" in given)):
            found[name] = UserFunction(_flag(name), given)
    if function := found.get("metric"):
        found |= {"metric": settings["metric"] if function.file else str(function), "metric_function": function}
    return found


def _read_job_file(file: Path) -> dict[str, Any]:
    """Its keys are the options' names, with - or _. Its paths start at its own folder."""
    _, written = read_yaml(file)
    settings = {str(key).replace("-", "_"): value for key, value in written.items()}
    check_keys(file, settings, (name for name in Job.model_fields if name not in INTERNAL))
    if len(settings) < len(written):
        raise InputError(f"{file}: a key is there twice, with - and with _. Keep one.")
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in PATHS:
        if isinstance(settings.get(name), str | int):
            settings[name] = file.parent / Path(str(settings[name]).replace("\\", "/")).expanduser()
    for name in FUNCTIONS:
        module, _, function = str(settings.get(name)).replace("\\", "/").rpartition(":")
        beside = file.parent / (module if module.lower().endswith(".py") else f"{module}.py")
        if module and beside.is_file():
            settings[name] = f"{beside}:{function}"
    return settings

"""A job: every option of a run, from flags, from a job file or from Python."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, FiniteFloat, ValidationError, field_validator

from qbisect.errors import InputError
from qbisect.job.latency import LatencyLimit
from qbisect.job.sample_options import SampleOptions
from qbisect.job.yaml_files import check_keys, read_yaml
from qbisect_workers.horizon.toolchain import COMMAND

PATHS = ("float_model", "quantized_model", "hb_config", "samples", "holdout", "labels", "output", "toolchain")
RIVALS = {"goal": "recover", "recover": "goal"}


class Job(SampleOptions):
    float_model: Path | None = Field(None, description="The float ONNX model.")
    quantized_model: Path | None = Field(None, description="The quantized model. Without it, qbisect quantizes first.")
    hb_config: Path | None = Field(
        None, description="An hb_mapper config, in place of the models. It is built if it never was."
    )
    samples: Path | None = Field(None, description="Samples: a folder, a stacked array or a list file.")
    holdout: Path | None = Field(
        None, description="Samples for the final check alone. Default: a quarter of --samples."
    )
    state: tuple[str, ...] = Field(
        (), description="An output that is the next step's input; repeat for more. Default: found by name. Or none."
    )
    output: Path = Field(Path("qbisect-out"), description="Output folder. Running again with the same one resumes.")
    metric: str = Field("auto", description="auto, sqnr, cosine, top1, detections, mask, embedding or module:function.")
    output_layout: str | None = Field(
        None, description="A detector's layout, such as yolov8, or a mask's: nchw or nhwc. Default: from the outputs."
    )
    labels: Path | None = Field(
        None, description="True labels: a folder for each class, a list, COCO JSON or a folder of YOLO text files."
    )
    goal: FiniteFloat | None = Field(None, description="The metric value to reach.")
    max_drop: float = Field(
        0.01, gt=0, lt=1, description="The share of the task's accuracy that may be lost, such as 1%. The default goal."
    )
    recover: float = Field(
        0.8,
        gt=0,
        le=1,
        description="Or: the share to close of the gap from int8 to the best plan. Unless given, it stops at healthy.",
    )
    max_latency: str | None = Field(None, description="The highest latency for a plan, such as 1.15x or 8ms.")
    time_limit: timedelta | None = Field(None, description="End by then with the best plan so far, such as 10m or 90s.")
    keep_float: tuple[str, ...] = Field((), description="Nodes that no plan quantizes, such as 'head/*'. It repeats.")
    start_from: Path | None = Field(None, description="An earlier run's output folder. Its plan is tried first.")
    chip: str | None = Field(None, description="The chip, for --target qnn or rknn.")
    remedies: frozenset[str] = Field(
        frozenset({"auto"}), description="What a plan may use: auto (the default), all, none, or a list such as int16."
    )
    target: str | None = Field(
        None, description="ort, cpu, aimet, qairt, hb_mapper or hb_compile. Default: from the model."
    )
    toolchain: Path | None = Field(
        None, description="hb_mapper's Python environment. Default: QBISECT_TOOLCHAIN, or PATH."
    )
    toolchain_command: str | None = Field(
        None, description="Or: a prefix that runs a program in the toolchain, such as 'docker run --rm -i IMAGE'."
    )
    builds: int = Field(10, ge=0, description="Most hb_mapper builds to try. 0 simulates only.")
    workers: int | None = Field(
        None, ge=1, le=4096, description="Number of workers. Default: one for each CPU, as memory allows."
    )
    address: str | None = Field(None, description="A Ray cluster. For run: HOST:PORT or auto. For submit: its URL.")
    cache_mib: int = Field(384, ge=1, description="Each worker's memory for cached float tensors, in MiB.")
    lang: Literal["en", "zh"] = Field("en", description="Language of the report and the summary: en or zh.")
    # Set by `submit`: the folder under which the submitter's files lie, each at its absolute path.
    mirror: Path | None = Field(None, exclude=True)

    @field_validator("remedies", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return value.lower().replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("max_latency", mode="before")
    @classmethod
    def _a_limit(cls, value: Any) -> str:
        LatencyLimit.parse(str(value))
        return str(value)

    @field_validator("state", mode="before")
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

    def located(self, path: Path) -> Path:
        """Where one of the user's files is on this machine."""
        copy = self.mirror / path.relative_to(path.anchor) if self.mirror else path
        return copy if copy.exists() else path


def make_job(options: Mapping[str, Any], file: Path | None = None) -> Job:
    """The options win over the file. An option that is None is not given."""
    given = {name: value for name, value in options.items() if value is not None}
    check_keys("The options", given, Job.model_fields)
    filed = _read_job_file(file) if file else {}
    settings = {name: value for name, value in filed.items() if RIVALS.get(name) not in given} | given
    if RIVALS.keys() <= settings.keys():
        raise InputError("--goal and --recover both say what to reach. Give one of them.")
    try:
        job = Job(**settings)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        where = f"--{name.replace('_', '-')}" if name in given else f"{file}: {name}"
        raise InputError(
            f"{where}: {problem['input']!r} is not valid. {problem['msg'].removeprefix('Value error, ')}."
        ) from None
    models = [job.float_model, job.quantized_model]
    if any(models) if job.hb_config else not job.float_model:
        raise InputError("Give FLOAT.onnx, or FLOAT.onnx QUANT.onnx, or else --hb-config with an hb_mapper config.")
    return job


def _read_job_file(file: Path) -> dict[str, Any]:
    """Its keys are the options' names, with - or _. Its paths start at its own folder."""
    _, written = read_yaml(file)
    settings = {str(key).replace("-", "_"): value for key, value in written.items()}
    check_keys(file, settings, (name for name in Job.model_fields if name != "mirror"))
    if len(settings) < len(written):
        raise InputError(f"{file}: a key is there twice, with - and with _. Keep one.")
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in PATHS:
        if isinstance(settings.get(name), str | int):
            settings[name] = file.parent / Path(str(settings[name]).replace("\\", "/")).expanduser()
    module, _, function = str(settings.get("metric")).rpartition(":")
    beside = file.parent / (module.removesuffix(".py") + ".py")
    if module and beside.is_file():
        settings["metric"] = f"{beside}:{function}"
    return settings

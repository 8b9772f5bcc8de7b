"""The options of a job as command-line parameters, so that `run` and `submit` take exactly what a job file does."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from qbisect.backends import BACKENDS
from qbisect.job.options import Job
from qbisect.samples import SampleOptions

Command = TypeVar("Command", bound=Callable[..., Any])
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the log on the terminal.")]
ARGUMENTS = {"float_model": "[FLOAT.onnx]", "quantized_model": "[QUANT.onnx]"}
ALIASES = {"output": ["-o"], "mean": ["--mean-values"], "std": ["--std-values"]}
METAVARS = {
    "labels": "PATH",
    "state": "OUTPUT=INPUT",
    "max_drop": "SHARE",
    "time_limit": "TIME",
    "keep_float": "PATTERN",
    "start_from": "DIR",
    "chip": "NAME",
    "preprocess": "FILE.py:function",
    "evaluate": "FILE.py:function",
    "goal": "VALUE",
    "recover": "SHARE",
    "builds": "N",
    "workers": "N",
    "cache_mib": "N",
    "output": "DIR",
    "toolchain": "DIR",
}


def with_job_options(command: Command) -> Command:
    """Give a command of the form `(config, ..., **options)` a parameter for each option. Job checks the values."""
    annotations: dict[str, Any] = {
        "config": Annotated[Path | None, typer.Option(help="A job file with any of these options; flags win.")]
    }
    for name, field in sorted(Job.model_fields.items(), key=lambda item: item[0] in SampleOptions.model_fields):
        if name == "metric_function":
            continue
        kind = _flag_type(field.annotation)
        has_default = kind is str and isinstance(field.default, str | int | Path)
        default = f" Default: {field.default}." if has_default else ""
        shown: dict[str, Any] = {
            "help": f"{field.description}{default}".format(targets=", ".join(BACKENDS)),
            "show_default": False,
        }
        if name in ARGUMENTS:
            parameter = typer.Argument(metavar=ARGUMENTS[name], **shown)
        else:
            flags = [f"--{name.replace('_', '-')}", *ALIASES.get(name, [])]
            panel = "Reading samples" if name in SampleOptions.model_fields else None
            metavar = None if kind is bool else METAVARS.get(name, "TEXT")
            parameter = typer.Option(
                *flags, metavar=metavar, hidden=bool(field.exclude), rich_help_panel=panel, **shown
            )
        annotations[name] = Annotated[kind | None, parameter]
    parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in annotations.items()
    ]
    for own in list(inspect.signature(command).parameters.values())[1:-1]:
        parameters.append(own.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        annotations[own.name] = own.annotation
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = annotations
    return command


def _flag_type(annotation: Any) -> Any:
    """A switch, a flag that repeats, or plain text."""
    if annotation in (bool, bool | None):
        return bool
    return list[str] if annotation in (tuple[str, ...], tuple[str, ...] | None) else str

"""qbisect finds the layers that cost an ONNX model its int8 accuracy, and gives a plan that keeps it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

import qbisect_workers  # noqa: F401  (first of all: it turns onnxruntime's telemetry off)
from qbisect.errors import InputError
from qbisect.job.typed import Result

if TYPE_CHECKING:
    from onnx import ModelProto

__all__ = ["InputError", "Result", "run"]

FilePath = str | PathLike[str]


class DataReader(Protocol):
    """Such as onnxruntime's CalibrationDataReader."""

    def get_next(self) -> Any: ...


def run(
    float_model: FilePath | ModelProto | None = None,
    quantized_model: FilePath | ModelProto | None = None,
    *,
    samples: FilePath | Iterable[Any] | DataReader | None = None,
    holdout: FilePath | Iterable[Any] | DataReader | None = None,
    labels: FilePath | Iterable[int] | None = None,
    preprocess: str | Callable[[Any], Any] | None = None,
    metric: str | Callable[[Any, Any], float] | None = None,
    evaluate: str | Callable[[Sequence[Any], Any], float] | None = None,
    config: FilePath | None = None,
    **options: Any,
) -> Result:
    """The job of `qbisect run`. Options have the flags' names, with _ for - and `output` for -o.

    Samples are a path, a stacked array or a dict of such, an iterable of arrays or dicts, or a CalibrationDataReader.
    Writes the output folder, and returns the content of its result.json. Raises InputError for bad input.
    """
    # Workers import this package for its metrics alone, and should start without the rest.
    from qbisect.inputs.from_python import job_from_python
    from qbisect.job.output_folder import read_result
    from qbisect.job.progress import Progress
    from qbisect.pipeline import run_job

    options |= {"float_model": float_model, "quantized_model": quantized_model, "samples": samples, "holdout": holdout}
    options |= {"labels": labels, "preprocess": preprocess, "metric": metric, "evaluate": evaluate}
    with job_from_python(options, Path(config) if config else None) as job:
        run_job(job, Progress())
        return cast(Result, read_result(job.output).as_json())

"""Metrics: how close a model's outputs are to the float model's. Higher is better, and none needs labels."""

from qbisect.errors import InputError
from qbisect.job.functions import UserFunction
from qbisect.metrics.custom import Custom
from qbisect.metrics.detections import Detections, MeanAp
from qbisect.metrics.embedding import Embedding
from qbisect.metrics.labels import Mask, Top1
from qbisect.metrics.scoring import Metric
from qbisect.metrics.signal import Auto, Cosine, Sqnr

METRICS: dict[str, Metric] = {
    metric.name: metric for metric in (Auto(), Sqnr(), Cosine(), Top1(), Detections(), MeanAp(), Mask(), Embedding())
}


def metric_named(name: str, function: UserFunction | None = None) -> Metric:
    if function or ":" in name:
        return Custom(function or UserFunction("--metric", name))
    if name not in METRICS:
        raise InputError(
            f"--metric {name}: there is no such metric. Give one of {', '.join(METRICS)}, or module:function."
        )
    return METRICS[name]

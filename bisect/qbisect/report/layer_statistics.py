"""What the report shows of single tensors: the error at each layer, and the culprits' histograms."""

import numpy as np

from qbisect import schema
from qbisect.backends.overrides import describe_qparams
from qbisect.diagnose.findings import Findings
from qbisect.metrics.scoring import decibels
from qbisect.model.recipe import Recipe
from qbisect.samples.split import spaced
from qbisect_workers.tasks.surveys import Drift, Glimpses

DRIFT_SAMPLES = 2
BINS = 64


def layers(findings: Findings, recipe: Recipe) -> list[schema.Layer]:
    evaluator, quant, total = findings.evaluator, findings.evaluator.quant, findings.total_error
    drifts = evaluator.executor.perform(
        [Drift(evaluator.subject, sample, quant.edits()) for sample in spaced(evaluator.samples.search, DRIFT_SAMPLES)]
    )
    described, windows = [], _window_errors(findings)
    for quantizer in quant.quantizers:
        signal, own, reached = np.nan_to_num(np.sum([drift[quantizer.tensor_id] for drift in drifts], axis=0))
        producer, error = quant.producer(quantizer), findings.rounding.get(quantizer.tensor_id)
        described.append(
            schema.Layer(
                node=quantizer.node,
                tensor=quantizer.tensor,
                op=producer.op_type if producer else "Constant" if quantizer.constant else "Input",
                constant=quantizer.constant,
                **describe_qparams(quantizer.qparams),
                local_db=float(decibels(signal, own)),
                accumulated_db=float(decibels(signal, reached)),
                share=None if error is None else error / total,
                window_share=windows[quantizer.tensor_id] / total if quantizer.tensor_id in windows else None,
                raised=quantizer.tensor_id in recipe.bits,
            )
        )
    return described


def _window_errors(findings: Findings) -> dict[str, float]:
    """By tensor id: the rounding error of the smallest window that was probed with it."""
    groups = [group for group in findings.evaluator.quant.groups if group.raisable]
    errors, windows = dict[str, float](), [tree for source, tree in findings.trees.items() if source == "rounding"]
    for window in windows:
        windows += window.children
        errors |= {q.tensor_id: window.error for group in groups[window.start : window.stop] for q in group.quantizers}
    return errors


def histograms(findings: Findings) -> dict[str, schema.Histogram]:
    """By tensor id. The bins span the values and the range, so that clipping and an oversized range both show."""
    evaluator = findings.evaluator
    qparams_by_id = {
        culprit.tensor_id: culprit.qparams for culprit in findings.culprits if culprit.tensor_id and culprit.qparams
    }
    glimpses = (
        evaluator.executor.perform([Glimpses(evaluator.subject, s, tuple(qparams_by_id)) for s in evaluator.few()])
        if qparams_by_id
        else []
    )
    described = {}
    for tensor_id, qparams in qparams_by_id.items():
        values = np.concatenate([glimpse.get(tensor_id, ()) for glimpse in glimpses], dtype=float)
        values = values[np.isfinite(values)]
        low, high = np.nan_to_num(qparams.bounds, posinf=0, neginf=0)
        counts, edges = np.histogram(values, BINS, (values.min(initial=low), values.max(initial=high)))
        described[tensor_id] = schema.Histogram(low=edges[0], high=edges[-1], counts=counts.tolist())
    return described

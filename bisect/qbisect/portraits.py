"""What the report shows of single tensors: the error at each layer, and the culprits' histograms."""

from typing import Any

import numpy as np

from qbisect.investigation import Investigation
from qbisect.metrics.scoring import decibels
from qbisect.overrides import describe_grid
from qbisect.sampling import spaced
from qbisect_workers.surveys import Drift, Glimpses

DRIFT_SAMPLES = 2
BINS = 64


def total_error(found: Investigation) -> float:
    """What shares are shares of: the sum over the finest windows that were probed."""
    return sum(leaf.error for kind in found.bisections.values() for leaf in kind.leaves) or 1.0


def layers(found: Investigation) -> list[dict[str, Any]]:
    study, twin, sources = found.study, found.study.twin, found.sources
    drifts = study.lab.perform(
        [Drift(study.subject, s, twin.edits()) for s in spaced(study.samples.search, DRIFT_SAMPLES)]
    )
    total, raised = total_error(found), found.plan.grids
    alone = sources.rounding.singles if sources else {}
    shares = {sources.raisable[index].head.slot: error / total for index, error in alone.items()} if sources else {}
    described = []
    for quantizer in twin.quantizers:
        signal, own, reached = np.nan_to_num(np.sum([drift[quantizer.slot] for drift in drifts], axis=0))
        producer = twin.producer(quantizer)
        described.append(
            {
                "node": quantizer.node,
                "tensor": quantizer.tensor,
                "op": producer.op_type if producer else "Constant" if quantizer.constant else "Input",
                "constant": quantizer.constant,
                **describe_grid(quantizer.grid),
                "local_db": float(decibels(signal, own)),
                "accumulated_db": float(decibels(signal, reached)),
                "share": shares.get(quantizer.slot),
                "raised": quantizer.slot in raised,
            }
        )
    return described


def histograms(found: Investigation) -> dict[str, dict[str, Any]]:
    """By slot. The bins span the values and the range, so that clipping and an oversized range both show."""
    study = found.study
    grids = {culprit.slot: culprit.grid for culprit in found.culprits if culprit.slot and culprit.grid}
    glimpses = study.lab.perform([Glimpses(study.subject, s, tuple(grids)) for s in study.few()]) if grids else []
    described = {}
    for slot, grid in grids.items():
        values = np.concatenate([glimpse.get(slot, ()) for glimpse in glimpses], dtype=float)
        values = values[np.isfinite(values)]
        low, high = grid.bounds
        counts, edges = np.histogram(values, BINS, (values.min(initial=low), values.max(initial=high)))
        described[slot] = {"low": float(edges[0]), "high": float(edges[-1]), "counts": counts.tolist()}
    return described

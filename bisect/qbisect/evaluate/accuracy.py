"""The true scores of the float model and of artefacts, on the held-out samples that have labels."""

from collections.abc import Mapping

import numpy as np

from qbisect import schema
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.intervals import draws, interval
from qbisect.metrics.truth import Truth
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Probe, Scoring

RESAMPLES = 200  # each needs the precision curves of all classes


def with_true_scores(
    result: schema.Result,
    evaluator: Evaluator,
    truth: Truth,
    reference: Probe,
    artefacts: Mapping[schema.Role, Probe | None],
) -> schema.Result:
    """`reference` is the float model. The artefacts are those that the result's held-out scores come from."""
    probes = {"float": reference} | {
        role: probe for role, probe in artefacts.items() if probe and role in ("int8", "plan")
    }
    basis = result.scores[0].basis
    scoring = Scoring(evaluator.subject, truth.predictor, reference, None, evaluator.padding, evaluator.samples.stream)
    tables = evaluator.executor.measure(scoring, list(probes.values()), truth.samples)
    count = len(truth.samples)
    scores = []
    for model, table in zip(probes, tables, strict=True):
        figures = truth.figures(table)
        drawn = np.array([figures(counts)["value"] for counts in draws(count, RESAMPLES)])
        fields = {"model": model, "interval": interval(drawn[np.isfinite(drawn)]), "basis": basis, "samples": "holdout"}
        scores.append(schema.LabelScore.model_validate(fields | figures(np.ones(count))))
    notes = []
    if scores[0].value <= truth.chance:
        notes.append(
            tr(
                "On your labels even the float model is no better than chance. "
                "Check the order of the classes, and how the images are prepared."
            )
        )
    labels = schema.LabelScores(metric=truth.name, count=count, scores=scores)
    return result.model_copy(update={"labels": labels, "notes": [*notes, *result.notes]})

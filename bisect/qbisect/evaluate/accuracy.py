"""True scores, by the user's labels or by their `evaluate`, and the drop that they show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from qbisect import schema
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import FLOAT_MODEL, Evaluator
from qbisect.evaluate.intervals import RESAMPLES, interval
from qbisect.metrics.custom import number_from, spoilt
from qbisect.metrics.truth import Labelled, Truth, UserScore
from qbisect.samples.split import spaced
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.padding import Padding
from qbisect_workers.tasks.probes import Measure, Outputs, Probe
from qbisect_workers.tasks.worker import Worker

CHECKED = 64  # samples on which the float model must beat chance, or the direction of a score is found
GROUPS = 16  # calls of the user's function for an interval
SHUFFLES = 4
SAMPLES_FOR_A_TASK = 8
MOST_STORED = 8 << 20  # bytes of a task's outputs that are kept for a later run


@dataclass(frozen=True)
class TrueScore:
    value: float
    drawn: np.ndarray  # the value in each draw of samples
    drop: float  # the share of the float model's value that is lost. A gain is negative.
    drops: np.ndarray  # in each draw. Both models get the same draws.
    map50: float | None = None


def check_truth(evaluator: Evaluator, truth: Truth) -> None:
    """Raises InputError if the truth does not fit the float model. It is cheap, so call it before the search."""
    if isinstance(truth, UserScore):
        if not truth.sign:
            _find_direction(evaluator, truth)
        return
    samples = spaced(truth.samples, CHECKED)
    (table,) = _predictions(evaluator, truth, [FLOAT_MODEL], samples)
    value = truth.figures(samples, table, np.ones((1, len(samples))))["value"].item()
    # Two standard errors over chance, unless that would refuse a model that is mostly right.
    luck = 2 * math.sqrt(truth.chance * (1 - truth.chance) / len(samples)) if truth.name == "top1" else 0
    if value <= min(truth.chance + luck, (1 + truth.chance) / 2):
        raise InputError(
            f"--labels: on them even the float model is no better than chance ({truth.name} {value:.3f}). "
            "Check the order of the classes, and how the images are prepared."
        )


def true_scores(
    evaluator: Evaluator, truth: Truth, reference: Probe, probes: Sequence[Probe], samples: Sequence[str]
) -> list[TrueScore]:
    """Of the reference, then of each probe, on those of the samples that the truth knows. Empty if it knows none."""
    if not (samples := known_samples(truth, samples)):
        return []
    if isinstance(truth, UserScore):
        return _user_scores(evaluator, truth, [reference, *probes], samples)
    counts = np.vstack([np.ones(len(samples)), evaluator.draws(samples)])
    figures = [truth.figures(samples, t, counts) for t in _predictions(evaluator, truth, [reference, *probes], samples)]
    floats, scores = np.nan_to_num(figures[0]["value"]), []
    for each in figures:
        values = np.nan_to_num(each["value"])
        drops = np.divide(floats - values, floats, out=np.zeros(len(floats)), where=floats > 0)
        map50 = float(np.nan_to_num(each["map50"][0])) if "map50" in each else None
        scores.append(TrueScore(values[0].item(), values[1:], drops[0].item(), drops[1:], map50))
    return scores


def known_samples(truth: Truth, samples: Sequence[str]) -> tuple[str, ...]:
    return tuple(filter(set(truth.samples).__contains__, dict.fromkeys(samples)))


def with_true_scores(
    result: schema.Result,
    evaluator: Evaluator,
    truth: Truth,
    reference: Probe,
    artefacts: Mapping[schema.Role, Probe | None],
) -> schema.Result:
    """`reference` is the float model. The artefacts are those that the result's held-out scores come from."""
    check_truth(evaluator, truth)
    probes = {role: probe for role, probe in artefacts.items() if probe and role in ("int8", "plan")}
    held = known_samples(truth, evaluator.samples.holdout)
    scores = [
        schema.LabelScore.model_validate(
            {"model": model, "value": score.value, "map50": score.map50, "interval": interval(score.drawn)}
            | {"basis": result.scores[0].basis, "samples": "holdout"}
        )
        for model, score in zip(
            ["float", *probes], true_scores(evaluator, truth, reference, [*probes.values()], held), strict=True
        )
    ]
    labels = schema.LabelScores.model_validate({"metric": truth.name, "count": len(held), "scores": scores})
    return result.model_copy(update={"labels": labels})


def _predictions(
    evaluator: Evaluator, truth: Labelled, probes: Sequence[Probe], samples: Sequence[str]
) -> list[np.ndarray]:
    return evaluator.executor.measure(evaluator.scoring(truth.predictor, probes[0]), probes, samples)


def _user_scores(
    evaluator: Evaluator, truth: UserScore, probes: Sequence[Probe], samples: tuple[str, ...]
) -> list[TrueScore]:
    """A jackknife: each group of scenes is left out once. It takes few calls, and no name comes twice in one."""
    check_truth(evaluator, truth)
    scenes = np.unique([evaluator.samples.scenes[sample] for sample in samples], return_inverse=True)[1] % GROUPS
    groups = scenes.max() + 1
    subsets = [np.arange(len(samples)), *(np.flatnonzero(scenes != group) for group in range(groups) if groups > 1)]
    tables = []
    for probe in probes:
        if (key := (repr((evaluator.subject, probe)), samples)) not in truth.known:
            outputs = _outputs(evaluator, truth, probe, samples)
            calls = (_call(evaluator, truth, [samples[at] for at in s], [outputs[at] for at in s]) for s in subsets)
            truth.known[key] = np.array([*calls])
        tables.append(truth.known[key])
    # An error that is 0 in float has no shares of its own, so it is measured against that of wrong outputs.
    whole = abs(tables[0][0]) if abs(tables[0][0]) > 1e-6 * truth.spoilt_by else truth.spoilt_by
    normal = np.array([NormalDist().inv_cdf((at + 0.5) / RESAMPLES) for at in range(RESAMPLES)])

    def drawn(values: np.ndarray) -> np.ndarray:
        return values[0] + normal * (math.sqrt((groups - 1) * values[1:].var()) if groups > 1 else 0)

    lost = (truth.sign * (tables[0] - values) / whole for values in tables)
    return [TrueScore(v[0].item(), drawn(v), d[0].item(), drawn(d)) for v, d in zip(tables, lost, strict=True)]


def _find_direction(evaluator: Evaluator, truth: UserScore) -> None:
    """The float model's outputs must score clearly better or worse than wrong ones."""
    samples, rng = spaced(truth.samples, CHECKED), np.random.default_rng(0)
    outputs = _outputs(evaluator, truth, FLOAT_MODEL, samples)
    right = _call(evaluator, truth, samples, outputs)

    def shuffled() -> list[Outputs]:
        """Each sample gets the outputs of another with the same shapes, so that they are still sound."""
        alike: dict[tuple[tuple[int, ...], ...], list[Outputs]] = {}
        for at in rng.permutation(len(outputs)):
            alike.setdefault(tuple(array.shape for array in outputs[at]), []).append(outputs[at])
        return [alike[tuple(array.shape for array in each)].pop() for each in outputs]

    wrong = np.array([_call(evaluator, truth, samples, shuffled()) for _ in range(SHUFFLES)])
    if abs(right - wrong.mean()) <= max(3 * wrong.std(ddof=1), 1e-6 * abs(right)):
        wrong = np.array([_call(evaluator, truth, samples, [*map(spoilt, outputs)])])
    if math.isclose(right, wrong.mean(), rel_tol=1e-6):
        raise InputError(
            f"--evaluate {truth.function.name} gives {right:g} for the float model's outputs, and the same for wrong "
            "ones. Check that it reads `outputs`, and that it finds the truth by `names`."
        )
    truth.sign, truth.spoilt_by = 1 if right > wrong.mean() else -1, abs(right - wrong.mean())


def _call(evaluator: Evaluator, truth: UserScore, samples: Sequence[str], outputs: Sequence[Outputs]) -> float:
    names = [evaluator.samples.given_name(sample) for sample in samples]
    return number_from(truth.function, names, [[array.copy() for array in each] for each in outputs])


def _outputs(evaluator: Evaluator, truth: UserScore, probe: Probe, samples: Sequence[str]) -> list[Outputs]:
    stream = evaluator.samples.stream
    scoring = replace(evaluator.scoring(evaluator.scorer, probe), padding=Padding())
    order = sorted(samples, key=stream.places.__getitem__) if stream else samples
    size = len(order) if stream else SAMPLES_FOR_A_TASK
    tasks = [Answers(scoring, (probe,), tuple(order[at : at + size])) for at in range(0, len(order), size)]
    found: Arrays = {}
    for arrays in evaluator.executor.perform(
        tasks, size, lambda got: sum(a.nbytes for a in got.values()) < MOST_STORED
    ):
        found |= arrays
    return [[found[f"{sample} {index}"] for index in truth.outputs] for sample in samples]


class Answers(Measure):
    """The task that gives the outputs of one probe as they are."""

    def run(self, worker: Worker) -> Arrays:  # type: ignore[override]
        run = self.scoring.start(worker, self.probes[0])
        return {f"{sample} {index}": output for sample in self.samples for index, output in enumerate(run(sample))}

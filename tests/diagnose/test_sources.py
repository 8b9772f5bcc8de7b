"""What 16 bits would gain at each group."""

from contextlib import closing, contextmanager

import numpy as np
import pytest

from jobs import InlinePool, run_inline
from models import Net, chain, make_twins
from qbisect.backends.ort import Ort
from qbisect.diagnose.overlap import Overlap, Rounding
from qbisect.diagnose.sources import RoundingErrors
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.job.progress import Progress
from qbisect.metrics.logits import logit_noise


@contextmanager
def metered(quants):
    case, folder = open_inputs(make_job(quants.options())), quants.float_model.parent
    with closing(CachedExecutor(InlinePool(case.catalog, folder / "shelf"), folder / "store", Progress())) as executor:
        yield Evaluator(executor, case.catalog, case.pair.quant, case.samples, case.metric)


def resolved(evaluator, shifts=True):
    sources = RoundingErrors(evaluator, Ort().all_int16(evaluator.quant), shifts)
    sources.bisection.resolve(0)
    sources.probe_shifts(0)
    return sources


def gains_by_node(quants, shifts=True):
    with metered(quants) as evaluator:
        return {
            evaluator.quant.by_id[tensor_id].node: gain
            for tensor_id, gain in resolved(evaluator, shifts).gains().items()
        }


def shifted_mean(tmp_path):
    """Each Add moves all values by nearly half a step, and averaging removes the rounding noise but not that."""
    net = Net(x=[1, 8, 32, 32])
    scaled = net("Mul", net("Relu", net("Conv", "x", np.eye(8).reshape(8, 8, 1, 1))), 2.0)
    mean = net("GlobalAveragePool", net("Add", scaled, -0.5 + 2 / 255 * 0.2, name="shift"))
    return make_twins(tmp_path, net.model(mean))


def test_a_shift_between_two_grids_is_ended_by_raising_the_add_alone(tmp_path):
    result = run_inline(**shifted_mean(tmp_path).options(metric="sqnr", goal=44))
    assert result["verdict"] == "fixed"
    assert {override["node"] for override in result["overrides"]} - {"GlobalAveragePool_4"} == {"shift"}


def test_a_shift_gains_nothing_where_a_fitted_bias_will_end_it(tmp_path):
    quants = shifted_mean(tmp_path)
    assert gains_by_node(quants)["shift"] > 10 * gains_by_node(quants, shifts=False)["shift"]


def test_of_two_equal_shifts_the_one_that_adds_to_the_weights_error_gains_more(tmp_path):
    def gains(lost):
        """Weights of this size round to zero, which moves every output one way."""
        net, eye = Net(x=[1, 8, 32, 32]), np.eye(8).reshape(8, 8, 1, 1)
        positive, *others = (net("Relu", net("Conv", "x", eye)) for _ in range(3))
        up, down = (
            net("GlobalAveragePool", net("Add", net("Mul", own, 2.0), -(60 + side) * 2 / 255, name=name))
            for own, name, side in zip(others, ("up", "down"), (0.4, -0.4), strict=True)
        )
        weighted = net("GlobalAveragePool", net("Conv", positive, eye + lost * (1 - eye)))
        return gains_by_node(make_twins(tmp_path / str(lost), net.model(net("Add", net("Add", up, down), weighted))))

    raising, lowering = gains(-0.003), gains(0.003)
    assert raising["up"] > 3 * raising["down"] and lowering["down"] > 3 * lowering["up"]


def test_cosines_count_only_where_they_are_beyond_chance():
    chance = [Rounding(0.01, 0.01, cosines) for cosines in np.random.default_rng(0).normal(0, 0.3, (100, 4))]
    assert {Overlap(chance, 0.2).harm(rounding) for rounding in chance} == {0.01}
    steady = [Rounding(0.01, 0.01, each.cosines / 10 + (-1) ** at * 0.3) for at, each in enumerate(chance)]
    worsening, offsetting = map(Overlap(steady, 0.2).harm, steady[:2])
    assert offsetting < 0.001 and worsening > 0.02


def softmax(logits, axis):
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return (powers / powers.sum(axis, keepdims=True)).astype("f")


@pytest.mark.parametrize("axis", [1, 2])
def test_the_error_of_logits_is_read_from_their_softmax(axis):
    logits, errors = np.random.default_rng(0).normal(size=(2, 1, 30, 50)) * np.reshape([5, 0.1], (2, 1, 1, 1))
    exact, noisy = softmax(logits, axis), softmax(logits + errors + 7, axis)
    expected = np.square(errors - errors.mean(axis, keepdims=True)).sum()
    assert logit_noise([exact], [noisy]) == pytest.approx(expected, rel=1e-3)
    assert np.isnan(logit_noise([exact], [np.round(noisy * 255) / 255]))
    assert np.isnan(logit_noise([exact, 2 * exact], [noisy, 2 * noisy]))


def test_behind_a_sure_softmax_each_group_still_gains_by_its_step(tmp_path):
    """The Convs keep the size of an error, so a group's share goes with the square of its step."""
    net, x = Net(x=[1, 8, 4, 4]), "x"
    for index in range(12):
        x = net.conv(x, f"layer_{index}")
    quants = make_twins(tmp_path, net.model(net("Softmax", net.conv(x, "head", gain=40), axis=1)))
    for index in range(1, 12, 2):
        quants.rescale(f"layer_{index}_out", 2)
    gains = gains_by_node(quants)
    fine, coarse = ([gains[f"layer_{index}"] for index in range(first, 12, 2)] for first in (0, 1))
    assert min(coarse) > 2 * max(fine) and sum(gains.values()) == pytest.approx(1, abs=0.35)


def test_an_error_that_is_spread_evenly_is_ranked_from_fewer_samples(tmp_path):
    with metered(make_twins(tmp_path, chain(150))) as evaluator:
        assert evaluator.int8
        before, sources = evaluator.executor.work.inferences, resolved(evaluator)
        assert sources.are_steady and len(sources.bisection.singles) == 151
        assert evaluator.executor.work.inferences - before < 3 * len(evaluator.executor.work.probes)
    _of_the_input, *gains = sources.gains().values()
    assert max(gains) < 4 * min(gains)

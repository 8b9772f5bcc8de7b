from dataclasses import replace

import numpy as np
import onnx
import pytest

from evaluators import metering
from models import Net, make_twins
from qbisect.metrics.embedding import Embedding
from qbisect.model.recipe import Recipe
from qbisect.samples.masks import padding_masks
from qbisect_workers.runtimes.sessions import OrtSession
from scores import sqnr_db

WIDTH = 12


def padded_twins(folder, lengths, batch=1, channels_first=False):
    """Its padding is 30 times as large as its tokens, so it would rule every score."""
    length = "length" if len(set(lengths)) > 1 else lengths[0]
    net = Net(x=[batch if batch > 1 else "batch", length, WIDTH], attention_mask=[batch, length])
    tokens = net("MatMul", "x", net.random.normal(size=(WIDTH, WIDTH)))
    masked = net("Add", tokens, net("Mul", net("Unsqueeze", "attention_mask", [2]), 0.0))
    output = net("Transpose", masked, perm=[0, 2, 1]) if channels_first else masked
    feeds = []
    for size in lengths:
        mask = np.arange(size) < net.random.integers(2, size, (batch, 1))
        x = net.random.uniform(-1, 1, (batch, size, WIDTH)) * np.where(mask, 1, 30)[..., None]
        feeds.append({"x": x.astype("f"), "attention_mask": mask.astype("f")})
    return make_twins(folder, net.model(output), feeds, op_types_to_quantize=["MatMul"])


def real_tokens(quants, channels_first=False):
    """Of each held-out sample, from the float and from the int8 file."""
    found = []
    for path in (quants.float_model, quants.quantized_model):
        session = OrtSession(onnx.load(path))
        outputs = ((*session.run(feed).values(), feed["attention_mask"] > 0) for feed in quants.feeds[3::4])
        found.append([(output.swapaxes(1, 2) if channels_first else output)[real] for output, real in outputs])
    return found


def held_out_scores(quants, metric):
    with metering(**quants.options(metric=metric)) as evaluator:
        probes = [evaluator.simulated(Recipe()), evaluator.whole(onnx.load(quants.quantized_model))]
        return [evaluator.metric.score(rows) for rows in evaluator.rows(probes, evaluator.samples.holdout)]


@pytest.mark.parametrize("metric", ["auto", "sqnr"])
@pytest.mark.parametrize(
    ("lengths", "batch", "channels_first"),
    [(range(5, 21), 1, False), (range(5, 21), 1, True), ([WIDTH] * 16, 1, False), (range(5, 21), 3, False)],
)
def test_padding_does_not_count(tmp_path, metric, lengths, batch, channels_first):
    quants = padded_twins(tmp_path, lengths, batch, channels_first)
    expected = float(sqnr_db(*map(np.concatenate, real_tokens(quants, channels_first))))
    assert expected < 15 and held_out_scores(quants, metric) == pytest.approx([expected] * 2, abs=0.1)


@pytest.mark.parametrize(
    ("ending", "axes"),
    [
        pytest.param(lambda net, tokens, mask: net("ReduceMax", tokens, axes=[2], keepdims=0), (1,), id="by token"),
        pytest.param(lambda net, tokens, mask: net("Mul", tokens, mask), (1,), id="zeros for the padding"),
        pytest.param(lambda net, tokens, mask: net("Transpose", tokens, perm=[0, 2, 1]), (2,), id="channels first"),
        pytest.param(lambda net, tokens, mask: net("Gather", tokens, 0, axis=1), (), id="the first token"),
        pytest.param(
            lambda net, tokens, mask: net("ReduceMean", net("Mul", tokens, mask), axes=[1], keepdims=0), (), id="pooled"
        ),
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_a_width_that_equals_the_padded_length_is_no_sequence(tmp_path, ending, axes, batch):
    net = Net(x=[batch, WIDTH, WIDTH], attention_mask=[batch, WIDTH])
    tokens = net("MatMul", "x", net.random.normal(size=(WIDTH, WIDTH)))
    model = net.model(ending(net, tokens, net("Unsqueeze", "attention_mask", [2])))
    masks = np.float32(np.arange(WIDTH) < net.random.integers(2, WIDTH + 1, (16, batch, 1)))
    feeds = [{"x": net.random.normal(size=(batch, WIDTH, WIDTH)).astype("f"), "attention_mask": m} for m in masks]
    with metering(**make_twins(tmp_path, model, feeds, op_types_to_quantize=["MatMul"]).options()) as evaluator:
        assert evaluator.padding.axes == ((axes,) if axes else ())


def test_a_decoder_of_the_same_length_is_not_cut_by_the_encoders_mask(tmp_path):
    net = Net(source=[1, "source", 6], attention_mask=[1, "source"], target=[1, "target", 6])
    encoded = net("Mul", net("MatMul", "source", np.eye(6)), net("Unsqueeze", "attention_mask", [2]))
    decoded = net("Add", net("MatMul", "target", np.eye(6)), net("ReduceMean", encoded, axes=[1]))
    masks = np.float32(np.arange(WIDTH) < net.random.integers(2, WIDTH, (16, 1, 1)))
    tokens = net.random.normal(size=(16, 2, 1, WIDTH, 6)).astype("f")
    feeds = [{"source": s, "target": t, "attention_mask": mask} for (s, t), mask in zip(tokens, masks, strict=True)]
    quants = make_twins(tmp_path, net.model(encoded, decoded), feeds, op_types_to_quantize=["MatMul"])
    with metering(**quants.options()) as evaluator:
        assert evaluator.padding.axes == ((1,), ())


@pytest.mark.parametrize("batch", [1, 3])
def test_embedding_pools_the_real_tokens_of_each_item(tmp_path, batch):
    quants = padded_twins(tmp_path, range(5, 21), batch)
    ends = [feed["attention_mask"].sum(axis=1, dtype=int).cumsum()[:-1] for feed in quants.feeds[3::4]]
    exact, rounded = (
        np.array([[item.mean(axis=0) for item in np.split(*each)] for each in zip(model, ends, strict=True)])
        for model in real_tokens(quants)
    )
    cosines = (exact * rounded).sum(axis=2) / np.linalg.norm(exact, axis=2) / np.linalg.norm(rounded, axis=2)
    with metering(**quants.options()) as evaluator:
        evaluator = replace(evaluator, metric=Embedding())
        (rows,) = evaluator.rows([evaluator.simulated(Recipe())], evaluator.samples.holdout)
    assert rows.tally[:, 0] == pytest.approx(cosines.mean(axis=1), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "values", "found"),
    [
        ("attention_mask", [0, 1, 1], True),
        ("mask", [1, 1, 0], True),
        ("src_key_padding_mask", [0, 0, 1], False),
        ("attention_mask", [0, 0, -1e4], False),
        ("token_type_ids", [1, 1, 0], False),
    ],
)
def test_only_a_mask_of_ones_at_the_tokens_tells_the_padding(name, values, found):
    assert bool(padding_masks({name: np.array([values])})) == found

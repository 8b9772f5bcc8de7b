"""A decoder gets its own KV cache back, from samples that hold only tokens."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from jobs import run_inline
from models import Net
from qbisect.errors import InputError
from qbisect.inputs.feeds import open_samples
from qbisect.job.options import make_job
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.tasks.blobs import Catalog, unpack
from scores import held_out

WORDS, WIDTH, LONGEST = 40, 16, 32
CACHES = ("key", "value")


def decoder_model(causal=True):
    """One attention layer, with the inputs of a merged export."""
    net = Net(**{f"past_key_values.0.{kind}": ["batch", "past", WIDTH] for kind in CACHES})
    for name, axis in (("input_ids", "length"), ("position_ids", "length"), ("attention_mask", "total")):
        net.inputs.append(helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", axis]))
    net.inputs.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))

    def dense(x, name, width=WIDTH):
        return net("MatMul", x, net.random.normal(size=(WIDTH, width)) / 4, name=name)

    words, places = (net.random.normal(size=(count, WIDTH)) for count in (WORDS, LONGEST))
    x = net("Add", net("Gather", words, "input_ids"), net("Gather", places, "position_ids"))
    for kind in CACHES:
        joined = [f"past_key_values.0.{kind}", dense(x, kind)]
        net.nodes.append(helper.make_node("Concat", joined, [f"present.0.{kind}"], f"all_{kind}", axis=1))
    scores = net("MatMul", dense(x, "query"), net("Transpose", "present.0.key", perm=[0, 2, 1]))
    seen = net("Unsqueeze", net("CumSum", "attention_mask", 1), [1])
    allowed = net("LessOrEqual", seen, net("Add", net("Unsqueeze", "position_ids", [2]), 1 if causal else LONGEST))
    weights = net("Softmax", net("Where", allowed, net("Mul", scores, 0.25), -30.0))
    logits = dense(net("MatMul", weights, "present.0.value"), "head", WORDS)
    return net.model(logits, *(f"present.0.{kind}" for kind in CACHES))


@pytest.fixture
def tokens(tmp_path):
    (folder := tmp_path / "tokens").mkdir()
    for index in range(16):
        np.save(folder / f"{index}.npy", np.random.default_rng(index).integers(WORDS, size=16 + index))
    return folder


def opened(model, samples):
    catalog = Catalog()
    return open_samples(make_job({"float_model": "f", "samples": samples}), model, model, None, catalog)[0], catalog


@pytest.mark.parametrize(("quick", "runs"), [(False, 16), (True, 6)])
def test_the_pieces_of_a_sequence_give_the_outputs_of_the_whole(tokens, quick, runs):
    split, catalog = opened(model := decoder_model(), tokens)
    session, feed, switches = OrtSession(model), unpack(catalog.read(split.search[0])), []

    def run(inputs):
        switches.append(inputs.get("use_cache_branch", [None])[0])
        return list(session.run(feed | inputs).values())

    for played, whole in zip(split.decoder.play(feed, run, quick), run({}), strict=True):
        np.testing.assert_allclose(played, whole, atol=1e-5)
    assert switches == [False, *[True] * (runs - 1), None]
    assert set(split.decoder.quick) == set(split.search) and split.distinct == 16


def test_calibration_gets_steps_with_a_full_cache(tokens):
    split, catalog = opened(decoder_model(), tokens)
    step = unpack(catalog.read(split.steps[0]))
    assert [step[name].shape[1] for name in ("input_ids", "attention_mask", "past_key_values.0.key")] == [1, 16, 15]
    assert step["position_ids"] == [[15]] and set(split.steps) < set(split.calibration) < split.scenes.keys()


def test_a_model_whose_cache_changes_its_outputs_is_refused(tokens):
    with pytest.raises(InputError, match=r"other outputs than without.*--state none"):
        opened(decoder_model(causal=False), tokens)


def test_a_fault_that_only_a_fed_back_cache_shows_is_found(tmp_path, tokens):
    onnx.save(model := decoder_model(), tmp_path / "float.onnx")
    rounded = ["past_key_values.0.value", "scale", "zero"]
    model.graph.initializer.extend(map(numpy_helper.from_array, (np.float32(4), np.uint8(128)), rounded[1:]))
    next(node for node in model.graph.node if node.name == "all_value").input[0] = "rounded"
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["codes", *rounded[1:]], ["rounded"], "dq"))
    model.graph.node.insert(0, helper.make_node("QuantizeLinear", rounded, ["codes"], "q"))
    onnx.save(model, tmp_path / "int8.onnx")
    files = {"float_model": tmp_path / "float.onnx", "quantized_model": tmp_path / "int8.onnx", "samples": tokens}
    result = run_inline(**files, metric="sqnr", goal=30, output=tmp_path / "out")
    assert held_out(result, "int8") < 15 and held_out(result, "plan") > 30
    assert [override["tensor"] for override in result["overrides"]] == rounded[:1]

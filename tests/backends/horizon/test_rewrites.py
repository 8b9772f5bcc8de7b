"""Each rewrite, for each activation function and in both widths: as written, and on the real compiler."""

import subprocess
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import onnx
import pytest

import camera_nets
from jobs import InlinePool
from qbisect.backends import toolchains_for
from qbisect.backends.horizon.integer import output_scales
from qbisect.backends.horizon.offsets import candidates
from qbisect.backends.horizon.pinning import pinned_model
from qbisect.backends.horizon.splits import splittable
from qbisect.backends.simulation import as_simulated
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.job.progress import Progress
from qbisect.metrics.scoring import decibels
from qbisect.model.dialects import hz_calibration
from qbisect.model.dialects.hz_ops import SPELLINGS
from qbisect.model.recipe import WIDE, Format, Recipe, Step
from qbisect.remedies.protocol import Draft
from qbisect.search.drafts import Drafts
from qbisect_workers.graph.edits import apply_edits
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.horizon.vendor import VendorProcess, VendorSession
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.tasks.blobs import Catalog, unpack

WIDTHS = {"int8": slice(0), "int16": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


@contextmanager
def drafting(config, folder, **options):
    job, catalog = make_job({"hb_config": config, "metric": "sqnr", "output": folder / "out", **options}), Catalog()
    pool = InlinePool(catalog, folder, toolchains_for(job))
    with closing(CachedExecutor(pool, folder / "measurements.sqlite", Progress())) as executor:
        inputs = open_inputs(job, None, catalog, executor)
        evaluator = Evaluator(executor, catalog, inputs.pair.quant, inputs.samples, inputs.metric)
        toolchain = inputs.backend.toolchain(evaluator, inputs.pair)
        yield Drafts(Draft(evaluator, inputs.backend, toolchain), inputs.backend.remedies)


def plan(drafts, *rewrites, widths="int8"):
    """The model with these rewrites wherever they can be made, and its formats."""
    steps = [Step("pinned"), Step("equalise"), Step("least_error", "256")]
    quant = drafts.of(Recipe.of(steps=steps[:1]))[0].quant
    steps += [Step(form, node) for form in ("gates", "dips") if form in rewrites for node in splittable(quant)]
    steps += [Step("asymmetric", linked[0].tensor) for linked, _ in candidates(quant) if "padded" in rewrites]
    steps += [Step("asymmetric")] if "asymmetric" in rewrites else []
    options = drafts.given.backend.int16_options(drafts.of(Recipe.of(steps=steps))[0].quant)[WIDTHS[widths]]
    formats = (Format(quantizer.tensor_id, "int16", WIDE) for option in options for quantizer in option.quantizers)
    draft, formats = drafts.of(Recipe.of(formats, steps))
    return draft.quant, formats


def outputs(quant, sample, edits=()):
    model = onnx.ModelProto.FromString(quant.graph.SerializeToString())
    apply_edits(model, edits, quant.swaps)
    return np.concatenate([output.ravel() for output in OrtSession(model).run(sample).values()])


def sqnr_db(exact, other):
    return float(decibels(np.square(exact).sum(), np.square(exact - other).sum()))


def first_sample(drafts):
    return unpack(drafts.given.evaluator.catalog.read(drafts.given.evaluator.samples.holdout[0]))


@pytest.fixture
def integer_ops(monkeypatch):
    """In standard ops, with the codes as floats."""

    def quantize(op):
        most = 2.0 ** (op.given["bits"] - 1)
        return op("Clip", op("Round", op("Div", op.x, op.node.input[1])), -most, most - 1)

    def table(op):
        places = op("Cast", op("Add", op.x, 128.0), to=onnx.TensorProto.INT64)
        return op("Gather", op("Cast", op.node.input[1], to=onnx.TensorProto.FLOAT), places)

    monkeypatch.setitem(SPELLINGS, "HzQuantize", quantize)
    monkeypatch.setitem(SPELLINGS, "HzLut", table)
    monkeypatch.setitem(SPELLINGS, "HzDequantize", lambda op: op("Mul", op.x, op.node.input[1]))


@pytest.mark.parametrize("name", ["every_op", "uneven_all16", "uneven_per_channel", "two_pictures"])
@pytest.mark.parametrize("form", ["gates", "dips"])
def test_rewrites_and_equalising_keep_the_float_function(build, tmp_path, name, form):
    with drafting(build(name) / "model.yaml", tmp_path) as drafts:
        quant, sample = plan(drafts, form, "padded")[0], first_sample(drafts)
    assert len(quant.applied.steps_of(form)) == (2 if name == "every_op" else 0)
    assert any(each.remedy == "equalise" for each in quant.applied.formats)
    assert all(len(quantizer.qparams.scales) == 1 for quantizer in quant.quantizers)
    assert sqnr_db(outputs(drafts.given.quant, sample), outputs(quant, sample)) > 80


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(("name", "form"), [("every_op", ""), ("every_op", "dips"), ("uneven", "")])
def test_symmetric_quantizers_with_offsets_compute_what_asymmetric_ones_do(
    build, tmp_path, integer_ops, name, form, widths
):
    with drafting(build(name) / "model.yaml", tmp_path) as drafts:
        (quant, formats), sample = plan(drafts, form, "padded", widths=widths), first_sample(drafts)
    assert any(not quantizer.qparams.signed for quantizer in quant.quantizers)
    model = pinned_model(quant, formats)
    model.graph.value_info.extend(quant.graph.graph.value_info)
    written = hz_calibration.read(model, drafts.given.backend.float_model)
    exact, simulated = outputs(quant, sample), outputs(quant, sample, quant.edits(formats))
    assert sqnr_db(simulated, outputs(written, sample, written.edits())) > sqnr_db(exact, simulated) + 3


def test_an_asymmetric_range_halves_the_step_behind_a_silu(build, tmp_path):
    with drafting(build("every_op") / "model.yaml", tmp_path) as drafts:
        (before, _), (after, _) = plan(drafts), plan(drafts, "padded")
    ratios = [
        before.by_id[ids[1]].qparams.step / after.by_id[ids[1]].qparams.step for ids in splittable(before).values()
    ]
    assert max(ratios) > 1.7 and min(ratios) > 0.99


def test_a_dip_keeps_the_asymmetric_range_that_a_gate_loses(build, tmp_path):
    with drafting(build("every_op") / "model.yaml", tmp_path) as drafts:
        outputs = [ids[1] for ids in splittable(plan(drafts)[0]).values()]
        whole, gates, dips = (
            {name for name in outputs if not plan(drafts, form, "padded")[0].by_id[name].qparams.signed}
            for form in ("", "gates", "dips")
        )
    assert whole and dips == whole and not gates


@pytest.fixture(params=["yolo11", "mobile"])
def compiling(request, toolchain, tmp_path):
    model = getattr(camera_nets, request.param)()
    on_bpu = {"ON": "BPU", "InputType": "int8", "OutputType": "int8"}  # as the model zoo's configs ask
    softmaxes = {node.name: dict(on_bpu) for node in model.graph.node if node.op_type == "Softmax"}
    config = camera_nets.write_project(tmp_path / "project", model, node_info=softmaxes)
    with drafting(config, tmp_path, toolchain=toolchain) as drafts:
        yield drafts


def test_every_rewrite_compiles_to_what_was_simulated_and_free_ones_add_no_step(compiling):
    evaluator, compiler = compiling.given.evaluator, compiling.given.toolchain
    given = compiler.given()
    cases = [(("asymmetric",), "int8"), (("gates",), "int8"), (("gates",), "int16"), (("padded",), "int8")]
    cases += [(("padded",), "even"), (("gates", "padded"), "odd"), (("dips", "padded"), "int8"), (("dips",), "odd")]
    for rewrites, widths in cases:
        quant, formats = plan(compiling, *rewrites, widths=widths)
        built = compiler.build(quant, formats)
        assert not (built.objection or built.spoiled), (rewrites, widths)
        simulated, compiled = evaluator.rows([as_simulated(evaluator, quant, formats), built.probe])
        assert evaluator.metric.score(compiled) > evaluator.metric.score(simulated) - 3, (rewrites, widths)
        if rewrites == ("asymmetric",):
            ours, theirs = (Counter(node.op_type for node in each.integer.graph.node) for each in (built, given))
            assert ours.total() <= theirs.total() and "HzPad" not in ours
            assert built.speed.latency_us <= given.speed.latency_us


@pytest.mark.parametrize(("rewrite", "widths"), [("", "int8"), ("", "int16"), ("padded", "even"), ("padded", "odd")])
def test_each_function_compiles_with_its_own_attributes(toolchain, tmp_path, rewrite, widths):
    """hb_mapper itself ignores those of a HardSigmoid, and the count_include_pad of an AveragePool."""
    config = camera_nets.write_project(tmp_path / "project", camera_nets.functions())
    with drafting(config, tmp_path, toolchain=toolchain) as drafts:
        (quant, formats), sample = plan(drafts, rewrite, widths=widths), first_sample(drafts)
        built = drafts.given.toolchain.build(quant, formats)
    compiled = VendorSession(VendorProcess(Toolchain(str(toolchain))), built.integer, ["images"]).run(sample)
    exact, simulated = (np.split(outputs(quant, sample, edits), len(compiled)) for edits in ((), quant.edits(formats)))
    assert not built.objection
    for name, each, ours in zip(compiled, exact, simulated, strict=True):
        assert sqnr_db(each, compiled[name].ravel()) > sqnr_db(each, ours) - 3, name


def test_the_bin_computes_what_the_integer_model_does_with_our_tables_and_padding(toolchain, tmp_path):
    """On the vendor's simulator of the BPU's instructions."""
    config = camera_nets.write_project(tmp_path / "project", camera_nets.mobile())
    with drafting(config, tmp_path, toolchain=toolchain) as drafts:
        built, sample = drafts.given.toolchain.build(*plan(drafts, "padded")), first_sample(drafts)
    tools, yuv = Toolchain(str(toolchain)), (sample["images"][0].round().clip(-128, 127) + 128).astype(np.uint8)
    (tmp_path / "model.bin").write_bytes(built.files["model.bin"])
    np.append(yuv[0], yuv[1:, ::2, ::2].transpose(1, 2, 0)).tofile(tmp_path / "image.yuv")
    simulate = "hbdk-sim -f model.hbm -n net_subgraph_0 -i image.yuv --yuv-size 64x64 --yuv-stride 64 -o ."
    for command in ("hb_extract_hbm model.bin", simulate):
        subprocess.run(command.split(), cwd=tmp_path, env=tools.environment, check=True)
    (expected,) = VendorSession(VendorProcess(tools), built.integer, ["images"]).run(sample).values()
    (scales,) = output_scales(built.integer).values()
    codes = np.array(np.loadtxt(next(tmp_path.glob("*_elem_int.txt")))).reshape(expected.shape)
    np.testing.assert_allclose(codes * np.reshape(scales, (-1, 1, 1)), expected, rtol=1e-5)

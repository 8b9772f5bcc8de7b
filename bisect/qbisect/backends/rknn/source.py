"""A job for Rockchip starts from the float model, which the toolkit builds as it would by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx

from qbisect.backends.emulation import require
from qbisect.backends.quantizer import prepare
from qbisect.backends.rknn.builds import Builder
from qbisect.backends.rknn.matching import Matching, cycles_by_op, find_ops, find_owners, on_cpu
from qbisect.backends.rknn.simulated import qdq_model
from qbisect.backends.source import Source
from qbisect.errors import InputError, listing
from qbisect.evaluate.executor import CachedExecutor
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.model.dialects import dialect_of
from qbisect.model.graphs import Topology, copy_of, with_shapes
from qbisect.model.onnx_files import external_files, load_model
from qbisect.model.pair import Pair, input_specs, reading
from qbisect.model.recipe import Span
from qbisect.samples.split import Split, spaced
from qbisect.wording import tr
from qbisect_workers.graph.subgraphs import fed_inputs, varying_tensors
from qbisect_workers.graph.weights import kept_in
from qbisect_workers.rknn.simulator import RknnToolchain
from qbisect_workers.tasks.blobs import Catalog, pack
from qbisect_workers.tasks.surveys import Extremes
from qbisect_workers.tasks.worker import Subject

MOST_CALIBRATED = 32  # a build may calibrate again. Rockchip advises 20 to 200, and plans set ranges of their own.
HOW_TO_INSTALL = (
    "Install rknn-toolkit2 in a Python environment of its own, and give that with --toolchain DIR. "
    "docs/rknn.md has the commands."
)


@dataclass(frozen=True, eq=False)
class RknnSource(Source):
    @kept_in(None)  # the toolkit and the quantizer read whole models
    def models(
        self, executor: CachedExecutor | None, catalog: Catalog, samples_for: Callable[[onnx.ModelProto], Split]
    ) -> tuple[Path, Path] | None:
        job, state = self.job, self.job.output / output_folder.STATE
        if executor is None:  # the files are only checked, before they go to a cluster
            return super().models(executor, catalog, samples_for)
        if not job.float_model or dialect_of(given := load_model(job.located(job.float_model))):
            raise InputError("--target rknn: RKNN quantizes the model itself. Give the float model.")
        require(RknnToolchain(job.toolchain_place), job, executor, HOW_TO_INSTALL)
        output_folder.check_not_overwritten(job.output, [output_folder.INT8], [job.float_model])
        paths, split = (state / "float" / job.float_model.name, state / output_folder.INT8), samples_for(given)
        paths[0].parent.mkdir(exist_ok=True)
        with reading(job.float_model):
            model = prepare(_sized(given, split), paths[0])
        builder = Builder(job, executor, catalog, model, spaced(split.calibration, MOST_CALIBRATED))
        content = users_file(job, model) or model.SerializeToString()
        first, error = builder.build(builder.probe(content))
        if error:
            raise InputError(f"{job.float_model}: rknn-toolkit2 cannot build it: {error}\nCorrect that in the export.")
        owners = find_owners(first, _extremes(builder))
        ops = find_ops(first.nodes, owners)
        wide, error = builder.build(builder.probe(content, wide=list(ops), calibrates=False))
        narrow, more = cycles_by_op(first, ops), {} if error else cycles_by_op(wide, ops)
        quantized = qdq_model(model, first, owners)
        Matching(
            samples=tuple(builder.samples),
            owners=owners,
            others={name: span for name, span in first.ranges.items() if name not in owners},
            ops=ops,
            costs={op: more.get(op, 2 * cycles) - cycles for op, cycles in narrow.items()},
            refused=frozenset(() if error else on_cpu(wide, ops) - on_cpu(first, ops)),
            cycles_a_kib=first.cycles_a_kib,
        ).keep_in(quantized)
        onnx.save(quantized, paths[1])
        return paths

    def notes(self, pair: Pair) -> list[str]:
        if unused := self.job.quantized_model:
            return [tr("{path} is not used: RKNN quantizes the float model itself.", path=unused)]
        return []


def users_file(job: Job, shaped: onnx.ModelProto) -> bytes | None:
    """Their float model, if the toolkit can take it as it is in place of this one."""
    assert job.float_model
    path = job.located(job.float_model)
    model = load_model(path)
    names = ([value.name for value in each.graph.output] for each in (model, shaped))
    is_same = input_specs(model) == input_specs(shaped) and next(names) == next(names)
    return path.read_bytes() if is_same and not external_files(path) else None


def _sized(model: onnx.ModelProto, split: Split) -> onnx.ModelProto:
    if varying := [name for name, shapes in split.shapes.items() if len(shapes) > 1]:
        raise InputError(
            f"--target rknn: the samples of {listing(varying)} differ in shape, and the NPU needs one shape. "
            "Resize or pad them to the shape that you will deploy."
        )
    model = copy_of(model)
    for value in fed_inputs(model.graph):
        (shape,) = split.shapes[value.name]
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    return with_shapes(model)


def _extremes(builder: Builder) -> dict[str, Span]:
    model, catalog = builder.shaped, builder.catalog
    values, varying = Topology(model.graph).values, varying_tensors(model.graph)
    names = [
        n for n, each in values.items() if n in varying and each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    ]
    subject = Subject(catalog.add(model.SerializeToString()), catalog.add(pack({})))
    surveys = builder.executor.perform([Extremes(subject, sample, tuple(names)) for sample in builder.samples])
    seen = zip(*(survey["extremes"].tolist() for survey in surveys), strict=True)
    return {n: (min(low for low, _ in own), max(high for _, high in own)) for n, own in zip(names, seen, strict=True)}

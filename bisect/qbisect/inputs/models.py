"""The model files of a job: the user's two, or the stages of a build."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import onnx

from qbisect.backends.horizon.build import Build, find_build
from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair, load_pair, output_names, reading, showing
from qbisect.wording import tr
from qbisect_workers.graph import weights
from qbisect_workers.pool.protocol import disk_full
from qbisect_workers.pool.scratch import scratch_folder


@contextmanager
def shared_weights(job: Job) -> Iterator[None]:
    """For a whole job. The models of a build stay whole: the vendor's tools read them, and they are small."""
    parent = Path(tempfile.gettempdir())
    try:
        with ExitStack() as stack:
            if job.quantizes_first or not find_build(job):
                stack.enter_context(weights.kept_in(stack.enter_context(scratch_folder(parent))))
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InputError(f"{disk_full(parent)}.") from None
        raise


def model_paths(job: Job, build: Build | None) -> tuple[Path, Path]:
    """The float and the quantized model to bisect. Of a build, those are two of its stages."""
    if (
        build
        and job.located(build.stage("calibrated")).is_file()
        and job.located(build.stage("optimized_float")).is_file()
    ):
        return build.stage("optimized_float"), build.stage("calibrated")
    if build and (job.hb_config or _is_integer_model(job.located(job.quantized_model or Path()))):
        raise InputError(
            f"{job.hb_config or job.quantized_model}: the search needs {build.stage('optimized_float').name} and "
            f"{build.stage('calibrated').name} in {build.folder}. "
            "Copy them from the build, or run hb_mapper makertbin again."
        )
    assert job.float_model and job.quantized_model
    return job.float_model, job.quantized_model


def open_pair(job: Job, build: Build | None) -> Pair:
    return load_pair(*map(job.located, model_paths(job, build)), keep_boxes=job.metric == "detections")


def originals(job: Job, build: Build | None, pair: Pair) -> dict[str, onnx.ModelProto]:
    """The float models from before the compiler optimized them, as far as they take the same input."""
    if build is None:
        return {}
    paths = [job.located(build.stage("original_float"))]
    paths = [path for path in paths if path.is_file()] + ([job.located(job.float_model)] if job.float_model else [])
    originals, outputs = {}, output_names(pair.float_model)
    for path in (path for path in paths if path.resolve() != pair.float_path.resolve()):
        with reading(path):
            model = in_standard_ops(load_model(path))
        converts = any(node.name.startswith("HZ_PREPROCESS") for node in model.graph.node)
        computed = {name for node in model.graph.node for name in node.output}
        if not computed >= set(outputs) and path.name != build.stage("original_float").name:
            raise InputError(
                f"{path}: it lacks the outputs of {build.stage('calibrated')}. Give the model that was built."
            )
        if converts == _preprocesses(pair) and computed >= set(outputs):
            originals[path.name] = showing(model, outputs)
    return originals


def build_notes(job: Job, build: Build | None, pair: Pair) -> list[str]:
    notes = [*build.notes] if build else []
    if build and build.config and not job.hb_config:
        notes.append(tr("{path} builds these models, so the plan is merged into it.", path=build.config.path))
    if job.samples and not job.hb_config and _preprocesses(pair):
        notes.append(
            tr(
                "This build converts its input itself, so the samples were taken to be in its runtime format, "
                "less 128. With --hb-config they are converted from the training format."
            )
        )
    return notes


def _is_integer_model(path: Path) -> bool:
    return any(node.op_type.startswith(("HzQuantize", "HzSQuantized")) for node in load_model(path).graph.node)


def _preprocesses(pair: Pair) -> bool:
    return any(node.op_type == "HzPreprocess" for node in pair.quant.source.graph.node)

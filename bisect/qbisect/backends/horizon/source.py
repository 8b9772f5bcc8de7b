"""A job that starts from a config, or from the stages of a build."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

from qbisect.backends.horizon import inputs
from qbisect.backends.horizon.build import Build
from qbisect.backends.horizon.calibration import as_chosen
from qbisect.backends.horizon.config import CALIBRATION, INPUT, MODEL, HbConfig, changed
from qbisect.backends.horizon.first_build import build_first
from qbisect.backends.horizon.pipeline_check import check_pipeline
from qbisect.backends.horizon.staleness import files_of
from qbisect.backends.source import Source
from qbisect.diagnose.premises import Objection
from qbisect.errors import InputError
from qbisect.evaluate.executor import CachedExecutor
from qbisect.model.dialects.hz_calibration import PREPROCESSING
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair, input_specs, output_names, reading, showing
from qbisect.samples import InputSpec, SampleSet
from qbisect.samples.split import Split
from qbisect.wording import tr
from qbisect_workers.graph.edits import Nv12Params
from qbisect_workers.tasks.blobs import Catalog


@dataclass(frozen=True, eq=False)
class BuildSource(Source):
    build: Build

    @property
    def config(self) -> HbConfig | None:
        return self.build.config

    def models(
        self, executor: CachedExecutor | None, catalog: Catalog, samples_for: Callable[[onnx.ModelProto], Split]
    ) -> tuple[Path, Path] | None:
        job, build = self.job, self.build
        if build.is_ours:
            self._try_samples()
            build_first(job, build, executor, catalog)
        stages = build.stage("optimized_float"), build.stage("calibrated")
        if all(job.located(stage).is_file() for stage in stages):
            return job.located(stages[0]), job.located(stages[1])
        if _is_integer_model(job.located(job.quantized_model or Path())):
            raise InputError(
                f"{job.quantized_model}: the search needs {stages[0].name} and {stages[1].name} in "
                f"{build.folder}. Copy them from the build, or run hb_mapper makertbin again."
            )
        return super().models(executor, catalog, samples_for)

    def _try_samples(self) -> None:
        """So that a missing --resize is told before the build. The config may fix a size that the model leaves open."""
        models = self.config.paths(MODEL, "onnx_model") if self.config else []
        for model in filter(Path.is_file, map(self.job.located, models)):
            specs = input_specs(load_model(model))
            if all(spec.shape and None not in spec.shape[1:] for spec in specs):
                for path in filter(None, (self.job.samples, self.job.holdout)):
                    if found := self.samples(path, specs):
                        found.samples[0].read()

    def as_deployed(self, pair: Pair) -> Pair:
        """nv12 halves the colour. The float model gets the image itself, so that loss counts against a plan."""
        if not (self.config and self.config.preprocesses) or pair.quant.is_qdq:
            return pair
        settings, topology, quantizers = inputs.input_settings(self.config, pair.inputs), pair.quant.topology, []
        for quantizer in pair.quant.quantizers:
            fed = settings.get(topology.origin(quantizer.tensor_id, ("Identity", "Transpose")))
            shape, old = topology.shape(quantizer.tensor_id), quantizer.qparams
            if fed and fed.runtime == "nv12" and shape and old.step == 1:
                axis, size = (1, shape[2:]) if shape[1] == 3 else (3, shape[1:3])
                qparams = Nv12Params(old.scales, old.zero_points, 8, True, axis, size=(size[0] or 1, size[1] or 1))
                quantizer = replace(quantizer, qparams=qparams)
            quantizers.append(quantizer)
        return replace(pair, quant=replace(pair.quant, quantizers=tuple(quantizers)))

    def default_target(self, pair: Pair) -> str | None:
        return self.config.compiler if self.config and not pair.quant.is_qdq else None

    def originals(self, pair: Pair) -> dict[str, onnx.ModelProto]:
        """The float models from before the compiler optimized them, as far as they take the same input."""
        job, build = self.job, self.build
        paths = [job.located(build.stage("original_float"))]
        paths = [path for path in paths if path.is_file()] + ([job.located(job.float_model)] if job.float_model else [])
        originals, outputs = {}, output_names(pair.float_model)
        for path in (path for path in paths if path.resolve() != pair.float_path.resolve()):
            with reading(path):
                model = in_standard_ops(load_model(path))
            converts = any(node.name.startswith(PREPROCESSING) for node in model.graph.node)
            computed = {name for node in model.graph.node for name in node.output}
            if not computed >= set(outputs) and path.name != build.stage("original_float").name:
                raise InputError(
                    f"{path}: it lacks the outputs of {build.stage('calibrated')}. Give the model that was built."
                )
            if converts == _preprocesses(pair) and computed >= set(outputs):
                originals[path.name] = showing(model, outputs)
        return originals

    def samples(self, path: Path | None, specs: Sequence[InputSpec]) -> SampleSet | None:
        if not self.config or (self.job.samples and not self.job.hb_config):
            return None
        if path:
            return inputs.given_samples(self.job.located(path), self.config, specs, self.job)
        return inputs.calibration_samples(self.config, specs)

    def converted(self, samples: SampleSet, specs: Sequence[InputSpec]) -> SampleSet:
        assert self.config
        return inputs.converted(samples, self.config, specs)

    def check(self, pair: Pair, floats: Collection[onnx.ModelProto]) -> tuple[Objection | None, list[str]]:
        return check_pipeline(self.job, self.config, pair.inputs, floats)

    def notes(self, pair: Pair) -> list[str]:
        job, notes = self.job, [*self.build.notes]
        if self.config and not job.hb_config:
            notes.append(tr("{path} builds these models, so the plan is merged into it.", path=self.config.path))
        if job.samples and not job.hb_config and _preprocesses(pair):
            notes.append(
                tr(
                    "This build converts its input itself, so the samples were taken to be in its runtime format, "
                    "less 128. With --hb-config they are converted from the training format."
                )
            )
        return notes

    @property
    def user_files(self) -> list[Path]:
        built_from = [self.config.path, *self.config.paths(MODEL, "onnx_model")] if self.config else []
        return [*super().user_files, *built_from]

    @property
    def further_files(self) -> list[Path]:
        return files_of(self.build)

    @property
    def base_config(self) -> str | None:
        if not self.config:
            return None
        chosen = {} if self.config.preprocesses else as_chosen(self.build)  # quant_config.json repeats them
        return changed(
            self.config.portable(self.build.plan_folder), {(CALIBRATION, key): chosen[key] for key in chosen}
        )

    @property
    def colours(self) -> str:
        formats = self.config.each(INPUT, "input_type_rt") if self.config else []
        return next((name for name in formats if name != "featuremap"), super().colours)


def _is_integer_model(path: Path) -> bool:
    return any(node.op_type.startswith(("HzQuantize", "HzSQuantized")) for node in load_model(path).graph.node)


def _preprocesses(pair: Pair) -> bool:
    return any(node.op_type == "HzPreprocess" for node in pair.quant.source.graph.node)

"""The user's models, as the files of one kind of job hold them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from qbisect.diagnose.premises import Objection
from qbisect.evaluate.executor import CachedExecutor
from qbisect.job.options import Job
from qbisect.model.pair import Pair
from qbisect.samples import InputSpec, SampleSet
from qbisect.samples.split import Split
from qbisect_workers.tasks.blobs import Catalog


@dataclass(frozen=True, eq=False)
class Source:
    """One or two plain ONNX files. A backend whose compiler quantizes for itself has a subclass."""

    job: Job

    def models(
        self, executor: CachedExecutor | None, catalog: Catalog, samples_for: Callable[[onnx.ModelProto], Split]
    ) -> tuple[Path, Path] | None:
        """The float and the quantized model on this machine, built if need be. None leaves quantizing to qbisect."""
        job = self.job
        return (
            (job.located(job.float_model), job.located(job.quantized_model))
            if job.float_model and job.quantized_model
            else None
        )

    def as_deployed(self, pair: Pair) -> Pair:
        """With what the device does to the input, where the quantized model's file does not hold that."""
        return pair

    def default_target(self, pair: Pair) -> str | None:
        return None

    def originals(self, pair: Pair) -> dict[str, onnx.ModelProto]:
        """By file name: further float models that the quantized one must agree with, once it is unquantized."""
        return {}

    def samples(self, path: Path | None, specs: Sequence[InputSpec]) -> SampleSet | None:
        """As the user has them, if they are read in a way of its own. With no path, those that its config names."""
        return None

    def converted(self, samples: SampleSet, specs: Sequence[InputSpec]) -> SampleSet:
        """Its own samples, as the models take them."""
        return samples

    def check(self, pair: Pair, floats: Collection[onnx.ModelProto]) -> tuple[Objection | None, list[str]]:
        """What is surely wrong with how the models get their input, and the suspicions."""
        return None, []

    def notes(self, pair: Pair) -> list[str]:
        return []

    @property
    def user_files(self) -> list[Path]:
        """Those that could lie in the output folder under the name of a result."""
        return [*filter(None, (self.job.float_model, self.job.quantized_model, self.job.labels))]

    @property
    def further_files(self) -> list[Path]:
        """Files and folders that a cluster needs besides those that the job names."""
        return []

    @property
    def base_config(self) -> str | None:
        """The user's own config for a compiler, as it holds from the output folder."""
        return None

    @property
    def colours(self) -> str:
        """Of the samples as the models take them."""
        return self.job.color or "rgb"

"""One build by rknn-toolkit2: what it is asked for, and what it reports."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import onnx

from qbisect.backends.emulation import built
from qbisect.errors import InputError
from qbisect.evaluate.executor import CachedExecutor
from qbisect.job.options import Job
from qbisect.model.pair import input_specs, output_names
from qbisect.model.recipe import Span
from qbisect_workers.rknn import handlers
from qbisect_workers.rknn.simulator import OnRknn
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.blobs import Catalog

# What a wide layer is on each chip. float16 needs no range, and the compiler keeps more ops on the NPU in it.
CHIPS = {
    **dict.fromkeys(("rk3588", "rk3576", "rk3568", "rk3566", "rk3562", "rv1126b"), "float16"),
    **dict.fromkeys(("rv1106", "rv1103"), "int16"),
}
EFFORT = 100  # a build's worth in inferences
ROW = re.compile(r"\] \d+ +(\S+) +\S+ +(NPU|CPU) .* (\d+)/\d+/(\d+) +(\d+) +[^:\s]+:(.*?) *$", re.MULTILINE)


class Node(NamedTuple):
    op: str
    name: str
    inputs: list[str]
    outputs: list[str]


class Layer(NamedTuple):
    name: str  # it starts with that of its node
    on_cpu: bool
    cycles: int  # as the compiler counts them
    uncounted: float  # for one that it gives no cycles: those of its memory traffic


@dataclass(frozen=True, eq=False)
class Report:
    arrays: Arrays

    def text(self, name: str) -> str:
        return self.arrays[name].tobytes().decode()

    @property
    def nodes(self) -> list[Node]:
        return [Node(*each) for each in json.loads(self.text("nodes"))]

    @cached_property
    def found(self) -> dict[str, dict[str, Any]]:
        """By activation: the type and the range that the toolkit chose, and the range that it saw."""
        return json.loads(self.text("found"))

    @property
    def ranges(self) -> dict[str, Span]:
        """Of the activations in int8."""
        return {name: (min(e["min"]), max(e["max"])) for name, e in self.found.items() if e["dtype"] == "int8"}

    @cached_property
    def layers(self) -> list[Layer]:
        return [
            Layer(name, place == "CPU", int(cycles), 0 if int(cycles) else int(kib) * self.cycles_a_kib)
            for kind, place, _, cycles, kib, name in self._rows
            if "Operator" not in kind  # the model's inputs and outputs
        ]

    @cached_property
    def cycles_a_kib(self) -> float:
        """Of memory traffic, in the layers for which the compiler gives both."""
        return median([int(ddr) / int(kib) for _, _, ddr, _, kib, _ in self._rows if int(ddr) and int(kib)] or [0])

    @cached_property
    def _rows(self) -> list[tuple[str, ...]]:
        return ROW.findall(self.text("log"))


@dataclass(frozen=True, eq=False)
class Builder:
    job: Job
    executor: CachedExecutor
    catalog: Catalog
    shaped: onnx.ModelProto  # any model with the inputs and outputs of those to build
    samples: Sequence[str]

    def probe(
        self, model: bytes, ranges: Mapping[str, Span] | None = None, wide: Sequence[str] = (), calibrates: bool = True
    ) -> OnRknn:
        """`wide` names layers by their outputs. Calibration takes most of the time, and needs one sample at least."""
        chip, outputs = chip_of(self.job), output_names(self.shaped)
        settings = {
            "chip": chip,
            "inputs": [spec.name for spec in input_specs(self.shaped)],
            "outputs": outputs,
            "normalization": normalization(self.job, self.shaped),
            "ranges": ranges or {},
            "layers": dict.fromkeys(wide, CHIPS[chip]),
        }
        samples = (
            (f"{handlers.SAMPLES}/{at:03}", key) for at, key in enumerate(self.samples[: None if calibrates else 1])
        )
        files = ((handlers.MODEL, self.catalog.add(model)), *samples)
        return OnRknn(files, json.dumps(settings, sort_keys=True), tuple(outputs))

    def build(self, probe: OnRknn) -> tuple[Report, str | None]:
        arrays, error = built(self.executor, probe, EFFORT)
        return Report(arrays), error


def chip_of(job: Job) -> str:
    if job.chip and job.chip not in CHIPS:
        raise InputError(f"--chip {job.chip}: rknn-toolkit2 does not build for it. Give one of {', '.join(CHIPS)}.")
    return job.chip or next(iter(CHIPS))


def normalization(job: Job, model: onnx.ModelProto) -> dict[str, list[list[float]]]:
    """The toolkit's mean_values and std_values, which it has only for images with their channels first."""
    specs = input_specs(model)
    channels = [spec.shape[1] for spec in specs if spec.shape and len(spec.shape) == 4 and spec.layout == "nchw"]
    if not (job.mean or job.scale) or len(channels) < len(specs) or 0 in (job.scale or ()):
        return {}
    values = {"mean_values": np.array(job.mean or 0.0), "std_values": np.round(1 / np.array(job.scale or 1.0), 9)}
    return {key: [np.broadcast_to(each, count or 1).tolist() for count in channels] for key, each in values.items()}

"""Fitting a model's weights on the workers, a layer at a time. The samples are cut into shards, which stay there."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from qbisect.evaluate.executor import CachedExecutor
from qbisect.job.progress import FIT_PASSES
from qbisect_workers.fitting.layers import Layer, Step
from qbisect_workers.fitting.sums import QUARTERS, SHARDS, merged
from qbisect_workers.graph.edits import Edit, apply_edits
from qbisect_workers.graph.subgraphs import Extractor, fed_inputs, reads, varying_tensors
from qbisect_workers.graph.weights import Stored, tensor_of
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.blobs import Catalog, digest, pack, unpack
from qbisect_workers.tasks.shards import Gather, Solve, Stage
from qbisect_workers.tasks.worker import Subject

# Of a layer's input, over all samples. Four times the rows fitted FastestDet and MobileNetV3 no better.
ROWS_FOR_AN_INPUT, LEAST_ROWS, MOST_VALUES = 32, 2**12, 2**23
SAMPLES_IN_A_TASK = 4  # with fewer, opening a layer's session takes longer than running it

_FITS = itertools.count()


def fit_layers(
    executor: CachedExecutor,
    catalog: Catalog,
    subject: Subject,
    edits: Sequence[Edit],
    layers: Sequence[Layer],
    steps: Sequence[Step],
    samples: Sequence[str],
    others: Sequence[Layer] = (),
) -> Arrays:
    """New weights and biases by their initializers' names, and under each layer's output the scales and zero points.

    `edits` quantize all but the weights and biases of these layers. `others` are layers that another fit of this
    subject may have, so that they share the float pass. Each layer's result is cached, so a fit resumes where it was.
    """
    model, swaps = onnx.load_from_string(catalog.read(subject.graph)), unpack(catalog.read(subject.swaps))
    targets = catalog.add(pack(_targets(model, [*layers, *others], len(samples))))
    ends = [len(samples) * index // SHARDS for index in range(SHARDS + 1)]
    shards = [(SHARDS + index, tuple(samples[slice(*run)])) for index, run in enumerate(itertools.pairwise(ends))]
    count = min(executor.pool.size, SHARDS, math.ceil(len(samples) / SAMPLES_IN_A_TASK))
    groups = [tuple(shards[SHARDS * index // count : SHARDS * (index + 1) // count]) for index in range(count)]
    home, stages, found = next(_FITS) * count, tuple[Stage, ...](), Arrays()
    effort = math.ceil(FIT_PASSES * len(samples) / len(layers))
    for number, (layer, before) in enumerate(_stages(model, edits, Stored.from_brief(swaps), layers, found), 1):
        stages += tuple(Stage(catalog.add(content), alive) for content, alive in before)
        solve = Solve(subject, layer, tuple(steps), digest(repr((targets, stages, shards)).encode()))
        if (solved := executor.cached(solve)) is None:
            is_last = number == len(layers)
            tasks = [Gather(subject, targets, stages, layer, each, is_last, at) for at, each in enumerate(groups, home)]
            parts: list[Any] = executor.perform(tasks, 0, keep=lambda _: False)
            quarters = merged({node: sums for part in parts for node, sums in part.items()})
            sums = [each for node in QUARTERS if (each := quarters[node])]
            (solved,) = executor.perform([replace(solve, sums=sums, home=home)], effort)
        found |= solved
    return found


def _targets(model: onnx.ModelProto, layers: Sequence[Layer], samples: int) -> Arrays:
    """For each layer's output: the axis of its channels, and how many places of a sample are taken."""
    shapes, targets = {tensor.name: tensor.dims for tensor in model.graph.initializer}, {}
    for layer in sorted(layers, key=lambda layer: layer.output):
        shape, groups = shapes[layer.weights], layer.window.groups if layer.window else 1
        inputs = math.prod(shape) // shape[0 if layer.outputs_first else 1]
        rows = min(max(ROWS_FOR_AN_INPUT * inputs, LEAST_ROWS), MOST_VALUES // (groups * inputs))
        targets[layer.output] = np.array([1 if layer.window else -1, max(rows // samples, 1)])
    return targets


def _stages(
    model: onnx.ModelProto, edits: Sequence[Edit], swaps: Stored, layers: Sequence[Layer], fitted: Arrays
) -> Iterator[tuple[Layer, list[tuple[bytes, tuple[str, ...]]]]]:
    """Each layer in the graph's order, with the stage that leads to it, if any. `fitted` grows meanwhile."""
    extractor, by_output, varying = (
        Extractor(model),
        {each.output: each for each in layers},
        varying_tensors(model.graph),
    )
    nodes = [node for node in model.graph.node if not varying.isdisjoint(reads(node))]
    starts = [place for place, node in enumerate(nodes) if node.output[0] in by_output]
    last_read = {name: place for place, node in enumerate(nodes[: starts[-1] + 1]) for name in reads(node)}
    alive = [value.name for value in fed_inputs(model.graph)]
    for start, stop in itertools.pairwise([0, *starts]):
        made = [name for node in nodes[start:stop] for name in node.output if last_read.get(name, -1) >= stop]
        before = []
        if made:
            stage = extractor.extract(made, alive)
            for tensor in (tensor for tensor in stage.graph.initializer if tensor.name in fitted):
                tensor.CopyFrom(tensor_of(fitted[tensor.name], tensor.name))
            apply_edits(stage, edits, swaps)
            alive = [name for name in alive if last_read.get(name, -1) >= stop] + made
            before = [(stage.SerializeToString(), tuple(alive))]
        yield by_output[nodes[stop].output[0]], before

"""Samples as the steps of a stream. Each gets the state that the float model has there, and is then a whole feed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from qbisect.errors import InputError, listing
from qbisect.samples.records import InputSpec, Sample, SampleSet
from qbisect.samples.states import NO_STATE, State
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import Arrays, ModelError, OrtSession

MOST_STEPS = 8192  # the float model's state at each step is held in memory


def find_steps(
    find: Callable[[Sequence[InputSpec]], SampleSet], inputs: Sequence[InputSpec], states: Sequence[State]
) -> SampleSet:
    """The samples with their states if they hold them, and else without."""
    if not states:
        return find(inputs)
    try:
        found = find(inputs)
        found.samples[0].read()
    except InputError:
        return find([spec for spec in inputs if spec not in [state.input for state in states]])
    return found


def with_states(found: SampleSet, states: Sequence[State], float_model: onnx.ModelProto) -> SampleSet:
    if not states:
        return found
    first, steps, notes = found.samples[0].read(), [], [*found.notes]
    values = {state.input.name: first.get(state.input.name, _zeros(state.input)) for state in states}
    if not values.keys() <= first.keys():
        notes.append(tr("The samples hold no state, so the stream starts from zeros."))
    if len(found.samples) > MOST_STEPS:
        notes.append(tr("Only the first {most} of {count} steps were used.", most=MOST_STEPS, count=len(found.samples)))
    remedy = f"Check the samples and --state. If this model has no state, give --state {NO_STATE}."
    try:
        session = OrtSession(float_model)
        for sample in found.samples[:MOST_STEPS]:
            steps.append(replace(sample, read=partial(_read, sample, values)))
            outputs = list(session.run(steps[-1].read()).values())
            for state in states:
                before, after = values[state.input.name], outputs[state.index]
                if (before.shape, before.dtype) != (after.shape, after.dtype):
                    raise InputError(
                        f"--state {state}: {before.dtype} {list(before.shape)} goes in, and {after.dtype} "
                        f"{list(after.shape)} comes out. A state must keep its shape and type. {remedy}"
                    )
            values = {state.input.name: outputs[state.index] for state in states}
    except ModelError as error:
        raise InputError(f"--state {listing(states)}: the float model fails on the stream: {error}\n{remedy}") from None
    return replace(found, samples=tuple(steps), notes=tuple(notes), unrun=len(found.samples) - len(steps))


def _zeros(spec: InputSpec) -> np.ndarray:
    return np.zeros([size or 1 for size in spec.shape or ()], spec.dtype)


def _read(sample: Sample, values: Arrays) -> Arrays:
    return sample.read() | values

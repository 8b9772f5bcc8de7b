"""Token samples for a decoder with a KV cache, whose inputs have the names that Hugging Face's exporters give."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from qbisect.errors import InputError
from qbisect.samples.records import InputSpec, Sample, SampleSet
from qbisect.samples.split import Split, spaced
from qbisect.samples.states import NO_STATE
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import Arrays, ModelError, OrtSession
from qbisect_workers.tasks.blobs import Catalog, pack, unpack
from qbisect_workers.tasks.decoders import QUICK_PIECES, Decoder

TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
POSITIONS = ("position_ids", "cache_position")
STEPS = 8  # each holds a whole cache
SAME_OUTPUTS = 0.01  # of their spread. Rounding in float16 stays below it, and a missing causal mask far above.


def find_decoder(inputs: Sequence[InputSpec], outputs: Sequence[str]) -> Decoder | None:
    """A cache goes in as past_key_values.0.key or past_0, and comes out as present.0.key or present_0."""
    names = {spec.name for spec in inputs}
    presents = {
        re.sub(r"^present(_key_values)?", "", name): at for at, name in enumerate(outputs) if name.startswith("present")
    }
    pasts = [spec for spec in inputs if spec.name.startswith("past") and None in (spec.shape or ())[1:]]
    feedback = [(presents.get(re.sub(r"^past(_key_values)?", "", spec.name), -1), spec.name) for spec in pasts]
    tokens = next((name for name in TOKENS if name in names), None)
    if not (tokens and feedback) or min(feedback)[0] < 0:
        return None
    mask = "decoder_attention_mask" if tokens == TOKENS[0] else "attention_mask"
    sequences = (tokens, *(name for name in (*POSITIONS, "token_type_ids") if name in names))
    switch = "use_cache_branch" if "use_cache_branch" in names else None
    return Decoder(tuple(feedback), sequences, mask if mask in names else None, switch)


def find_sequences(
    find: Callable[[Sequence[InputSpec]], SampleSet], inputs: Sequence[InputSpec], decoder: Decoder
) -> SampleSet:
    """The samples need not hold what follows from their tokens."""
    own = {name for _, name in decoder.feedback} | {decoder.switch}
    for lacking in (set(), own, {*own, *POSITIONS}):
        with suppress(InputError):
            (found := find([spec for spec in inputs if spec.name not in lacking])).samples[0].read()
            break
    else:
        found = find([spec for spec in inputs if spec.name not in {*own, *POSITIONS, decoder.mask}])
    samples = (replace(sample, read=partial(_completed, sample, inputs, decoder)) for sample in found.samples)
    return replace(found, samples=tuple(samples))


def with_decoder(split: Split, decoder: Decoder, float_model: onnx.ModelProto, catalog: Catalog) -> Split:
    """Checks on the float model that the cache is fed back rightly, and finds how many tokens may follow it."""
    some = {key: unpack(catalog.read(key)) for key in spaced(split.search, STEPS)}
    if not (
        feeds := {key: feed for key, feed in some.items() if decoder.length(feed) > 1 and not decoder.has_cache(feed)}
    ):
        return replace(split, decoder=decoder)
    session, longest = OrtSession(float_model), max(feeds.values(), key=decoder.length)

    def run(feed: Arrays, inputs: Arrays) -> list[np.ndarray]:
        return list(session.run(feed | inputs).values())

    def agrees(quick: bool) -> bool:
        real = longest[decoder.mask] != 0 if decoder.mask else ...
        played = decoder.play(longest, partial(run, longest), quick)
        pairs = ((whole[at][real], played[at][real]) for at in decoder.joined)
        return all(np.std(one - other, dtype=float) <= SAME_OUTPUTS * np.std(one, dtype=float) for one, other in pairs)

    def last_step(feed: Arrays) -> Arrays:
        length = decoder.length(feed)
        before = run(feed, decoder.piece(feed, 0, length - 1))
        return feed | decoder.piece(feed, length - 1, length) | {name: before[at] for at, name in decoder.feedback}

    remedy = f"Check the samples. To run each in one piece, with all its inputs, give --state {NO_STATE}."
    try:
        whole, caches = run(longest, {}), dict(decoder.feedback)
        pairs = enumerate(zip(run(longest, decoder.piece(longest, 0, 1)), whole, strict=True))
        along = (at for at, (one, all_) in pairs if one.shape[1:2] + all_.shape[1:2] == (1, decoder.length(longest)))
        decoder = replace(decoder, joined=tuple(at for at in along if at not in caches))
        if not agrees(quick=False):
            raise InputError(f"With its KV cache, the float model gives other outputs than without. {remedy}")
        steps = [last_step(feed) for feed in feeds.values()]
    except ModelError as error:
        raise InputError(f"The float model fails with its KV cache: {error}\n{remedy}") from None
    with suppress(ModelError, ValueError):
        if decoder.length(longest) > 2 * QUICK_PIECES and decoder.joined and agrees(quick=True):
            decoder = replace(decoder, quick=split.search + split.others)
    # A size that is the same in all samples may be taken as fixed, and these sizes change from step to step.
    shapes = {name: {*seen, *(step[name].shape for step in steps)} for name, seen in split.shapes.items()}
    note = tr("Each sample ran as a sequence of steps, and each model got its own KV cache back.")
    keys = tuple(catalog.add(pack(step)) for step in steps)
    scenes = {**split.scenes, **{step: split.scenes[key] for step, key in zip(keys, feeds, strict=True)}}
    return replace(split, decoder=decoder, steps=keys, scenes=scenes, shapes=shapes, notes=(*split.notes, note))


def _completed(sample: Sample, inputs: Sequence[InputSpec], decoder: Decoder) -> Arrays:
    feed = sample.read()
    size = feed[decoder.sequences[0]].shape[:2]
    mask = feed.get(decoder.mask or "", np.ones(size))
    made = {decoder.mask: mask, decoder.switch: [False], "cache_position": np.arange(size[1])}
    made["position_ids"] = np.maximum(np.cumsum(mask, axis=1) - 1, 0)

    def missing(spec: InputSpec) -> np.ndarray:
        if spec.name in made:
            return np.asarray(made[spec.name], spec.dtype)
        shape = [*(spec.shape or ())]
        time = max(axis for axis, length in enumerate(shape) if length is None)
        return np.zeros([0 if axis == time else length or size[0] for axis, length in enumerate(shape)], spec.dtype)

    return {spec.name: feed[spec.name] if spec.name in feed else missing(spec) for spec in inputs}

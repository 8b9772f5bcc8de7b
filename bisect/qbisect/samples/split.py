"""Which samples steer the search, and which are held out for the final check."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from qbisect.errors import listing
from qbisect.samples import Sample, SampleSet
from qbisect.samples.masks import padding_masks
from qbisect.samples.states import State
from qbisect.wording import tr
from qbisect_workers.tasks.blobs import Catalog, digest, pack
from qbisect_workers.tasks.streams import Stream

HOLD_OUT_EVERY = 4
MOST_SEARCHED = 64  # beyond that, the noise of rounding outweighs that of sampling
FEW_HELD_OUT = 8


@dataclass(frozen=True)
class Split:
    """Samples are named by their blobs."""

    search: tuple[str, ...]
    holdout: tuple[str, ...]
    names: Mapping[str, str]
    shapes: Mapping[str, set[tuple[int, ...]]]  # of each input
    notes: tuple[str, ...]
    given: int  # samples in all, used or not
    distinct: int  # whatever their state
    mask: str | None  # the input that tells the padding
    stream: Stream | None
    others: tuple[str, ...]  # neither searched nor held out: they calibrate and fit
    scenes: Mapping[str, int]  # near copies, such as frames of a video, have one number
    masked: tuple[str, ...] = ()  # the inputs that the mask may be for


def split_samples(
    samples: SampleSet, holdout: SampleSet | None, catalog: Catalog, states: Sequence[State] = ()
) -> Split:
    """Reads every sample, one at a time, so that a bad one is refused before any work."""
    names: dict[str, str] = {}
    shapes, masks, frames = defaultdict(set), set[frozenset[str]](), set[str]()
    fed_back = {state.input.name for state in states}

    def packed(sample: Sample) -> bytes:
        arrays = sample.read()
        for name, array in arrays.items():
            shapes[name].add(array.shape)
        masks.add(frozenset(padding_masks(arrays)))
        if states:
            frames.add(digest(pack({name: array for name, array in arrays.items() if name not in fed_back})))
        return pack(arrays)

    def register(sample: Sample) -> str:
        key = catalog.add_lazily(partial(packed, sample))
        names[key] = sample.name
        return key

    runs = tuple(tuple(map(register, found.samples)) for found in (samples, holdout) if found)
    search, notes = list(runs[0]), [*samples.notes]
    if holdout:
        held = list(runs[1])
        notes += [note for note in holdout.notes if note not in notes]
        searched = set(search)
        fresh = [key for key in held if key not in searched]
        if 0 < len(fresh) < len(held):
            notes.append(
                tr("{count} held-out samples are among --samples too, and were left out.", count=len(held) - len(fresh))
            )
            held = fresh
    elif states:
        held = search[-max(len(search) // HOLD_OUT_EVERY, 1) :]
        search = [key for key in search if key not in held] or search
    else:
        distinct = list(dict.fromkeys(search))
        held = distinct[HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY] or distinct[-1:]
        search = [key for key in search if key not in held] or search
    if len(search) > MOST_SEARCHED:
        notes.append(
            tr("The search used {most} of its {count} samples, evenly spaced.", most=MOST_SEARCHED, count=len(search))
        )
        search = list(spaced(search, MOST_SEARCHED))
    if seen := len(set(held) & set(search)):
        notes.append(
            tr(
                "{count} held-out samples also steered the search, so the check flatters. Give others with --holdout.",
                count=seen,
            )
        )
    if len(held) < FEW_HELD_OUT:
        notes.append(
            tr(
                "Too few samples were held out for a firm check: {count}. Give {least} or more with --holdout.",
                count=len(held),
                least=FEW_HELD_OUT,
            )
        )
    stream = Stream(tuple((state.index, state.input.name) for state in states), runs) if states else None
    if stream:
        notes.append(
            tr(
                "The samples ran in order, as one stream of {count} steps, and each model got its own state back: "
                "{states}. Error can grow in a longer stream. If the model has no state, give --state none.",
                count=len(runs[0]),
                states=listing(states),
            )
        )
    always = set(frozenset.intersection(*masks))
    mask = always.pop() if len(always) == 1 else None
    given = sum(map(len, runs))
    others, scenes = (
        tuple(key for key in names if key not in {*search, *held}),
        {key: at for at, key in enumerate(names)},
    )
    return Split(
        tuple(search),
        tuple(held),
        names,
        shapes,
        tuple(notes),
        given,
        len(frames or names),
        mask,
        stream,
        others,
        scenes,
    )


def spaced(samples: Sequence[str], count: int) -> tuple[str, ...]:
    """Some samples from all over the list, since neighbours are often frames of one scene."""
    count = min(count, len(samples))
    return tuple(samples[index * len(samples) // count] for index in range(count))

"""Which samples steer the search, and which are held out for the final check."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from qbisect.errors import listing
from qbisect.samples import Sample, SampleSet
from qbisect.samples.masks import padding_masks
from qbisect.samples.scenes import Sketch, find_scenes, sketch
from qbisect.samples.states import State
from qbisect.wording import tr
from qbisect_workers.tasks.blobs import Catalog, digest, pack
from qbisect_workers.tasks.decoders import Decoder
from qbisect_workers.tasks.streams import Stream

HOLD_OUT_EVERY = 4
MOST_SEARCHED = 64  # beyond that, the noise of rounding outweighs that of sampling
SEARCHED_STEPS = 384  # of a stream, which every probe runs from its start. The final check runs all of it.
LARGE_BYTES = 2**21  # the search takes half as many of such samples, which are slow and each show more
MOST_READERS = 8  # each holds a sample in memory

T = TypeVar("T")


@dataclass(frozen=True)
class Split:
    """Samples are named by their blobs."""

    search: tuple[str, ...]
    holdout: tuple[str, ...]
    others: tuple[str, ...]  # neither searched nor near a held-out sample: they calibrate and fit
    samples: Mapping[str, Sample]  # all that were given, also those that lie between the two sides of a video
    scenes: Mapping[str, int]  # near copies, such as frames of a video, have one number
    leaks: bool  # the held-out samples are copies or near copies of the others, so they check nothing
    shapes: Mapping[str, set[tuple[int, ...]]]  # of each input
    notes: tuple[str, ...]
    given: int  # samples in all, with their copies
    unrun: int  # steps of a stream that is too long, which no model gets
    files: tuple[Path, ...]  # all that it takes to read them
    mask: str | None  # the input that tells the padding
    stream: Stream | None
    masked: tuple[str, ...] = ()  # the inputs that the mask may be for
    decoder: Decoder | None = None
    steps: tuple[str, ...] = ()  # of a decoder: one token after a full cache. They calibrate, and are timed.
    are_large: bool = False
    mirrors: Mapping[str, str] = field(default_factory=dict)  # by the image

    @cached_property
    def names(self) -> dict[str, str]:
        return {key: sample.name for key, sample in self.samples.items()}

    @property
    def distinct(self) -> int:
        return len(set(self.scenes.values()))

    @property
    def held_scenes(self) -> int:
        return self.count_scenes(self.holdout)

    @property
    def calibration(self) -> tuple[str, ...]:
        """All that ranges and weights may be fitted to, in the order given."""
        usable = {*self.search, *self.others}
        return (*(key for key in self.samples if key in usable), *self.steps)

    @property
    def feedback(self) -> tuple[tuple[int, str], ...]:
        """The index of each output that is a state or a cache, and the input that it becomes."""
        return fed.feedback if (fed := self.stream or self.decoder) else ()

    def count_scenes(self, samples: Iterable[str]) -> int:
        return len({self.scenes[key] for key in samples})

    def given_name(self, key: str) -> str | int:
        """As the user's function gets it: a file's name, or the index in an array or an iterable."""
        sample = self.samples[key]
        return sample.name if sample.index is None else sample.index


@dataclass(frozen=True)
class _Seen:
    """What one reading of a sample tells."""

    key: str
    shapes: Mapping[str, tuple[int, ...]]
    size: int  # in bytes
    masks: set[str]
    sketch: Sketch


def split_samples(
    samples: SampleSet, holdout: SampleSet | None, catalog: Catalog, states: Sequence[State] = (), has_goal: bool = True
) -> Split:
    """Reads every sample, so that a bad one is refused before any work.

    A search with no goal to hit only compares plans on the same samples, so it takes half as many.
    """
    sets = [found for found in (samples, holdout) if found]
    given = [sample for found in sets for sample in found.samples]
    seen = _read_all(given, {state.input.name for state in states})
    keys, by_key = [each.key for each in seen], {each.key: each for each in seen}
    named = dict(zip(keys, given, strict=True))
    for key, sample in named.items():
        catalog.add_known(key, partial(_packed, sample))
    runs = tuple(filter(None, (tuple(keys[: len(samples.samples)]), tuple(keys[len(samples.samples) :]))))
    notes = [*dict.fromkeys(note for found in sets for note in found.notes)]

    if states:  # steps are alike by their nature, so only equal ones count as one
        firsts: dict[object, int] = {}
        scenes = {key: firsts.setdefault(each.sketch.kind, len(firsts)) for key, each in by_key.items()}
        links: Mapping[int, set[int]] = {}
    else:
        found = find_scenes([each.sketch for each in by_key.values()])
        scenes, links = dict(zip(by_key, found.numbers, strict=True)), found.links
    pool, held = list(dict.fromkeys(runs[0])), list(dict.fromkeys(runs[-1]))
    sides = {key: at for at, key in enumerate(by_key)} if states else scenes

    def apart(some: Sequence[str], others: Iterable[str]) -> list[str]:
        near = {scene for other in {sides[key] for key in others} for scene in (other, *links.get(other, ()))}
        return [key for key in some if sides[key] not in near]

    if holdout:
        fresh = apart(held, pool)
        if 0 < len(fresh) < len(held):
            count = len(held) - len(fresh)
            notes.append(tr("{count} held-out samples repeat some of --samples, and were left out.", count=count))
        held = fresh or held
    else:
        chosen = _held_scenes(list(dict.fromkeys(scenes.values())), links)
        held = pool[-max(len(pool) // HOLD_OUT_EVERY, 1) :] if states else [k for k in pool if scenes[k] in chosen]
        fresh = apart(pool, held)
        pool = fresh or pool
    are_large = max(each.size for each in seen) > LARGE_BYTES
    most = MOST_SEARCHED // 2 if are_large else MOST_SEARCHED
    search = _spread(pool[:SEARCHED_STEPS] if states else pool, scenes, most if has_goal else most // 2)

    if not states and (distinct := len(set(scenes.values()))) < len(scenes):
        notes.append(
            tr(
                "Some samples are near copies, as frames of a video are. The {count} samples count as {distinct}.",
                count=len(given),
                distinct=distinct,
            )
        )
    if states:
        notes.append(
            tr(
                "The samples ran in order, as one stream of {count} steps, and each model got its own state back: "
                "{states}. If the model has no state, give --state none.",
                count=len(runs[0]),
                states=listing(states),
            )
        )
    masks = set.intersection(*(each.masks for each in seen))
    return Split(
        search=search,
        holdout=tuple(held),
        others=tuple(key for key in pool if key not in search),
        samples=named,
        scenes=scenes,
        leaks=not fresh,
        shapes={name: {each.shapes[name] for each in seen} for name in seen[0].shapes},
        notes=tuple(notes),
        given=len(given),
        unrun=sum(found.unrun for found in sets),
        files=tuple(file for found in sets for file in found.files),
        mask=masks.pop() if len(masks) == 1 else None,
        stream=Stream(tuple((state.index, state.input.name) for state in states), runs) if states else None,
        are_large=are_large,
    )


def spaced(samples: Sequence[T], count: int) -> tuple[T, ...]:
    """Some samples from all over the list, since neighbours are often alike."""
    count = min(count, len(samples))
    return tuple(samples[index * len(samples) // count] for index in range(count))


def _packed(sample: Sample) -> bytes:
    return pack(sample.read())


def _read_all(samples: Sequence[Sample], fed_back: Collection[str]) -> list[_Seen]:
    """Side by side: decoding, arithmetic and hashing all leave Python's lock."""

    def read(sample: Sample) -> _Seen:
        feed = sample.read()
        frame = {name: array for name, array in feed.items() if name not in fed_back}
        drawn = Sketch((digest(pack(frame)),), ()) if fed_back else sketch(feed)
        shapes, content = {name: array.shape for name, array in feed.items()}, pack(feed)
        return _Seen(digest(content), shapes, len(content), padding_masks(feed), drawn)

    context, first = copy_context(), read(samples[0])  # alone, as it may unpack the stack of all
    # Readers silence Pillow's warnings, which threads would leave silenced.
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_READERS)) as readers:
        return [first, *readers.map(lambda sample: context.copy().run(read, sample), samples[1:])]


def _held_scenes(scenes: Sequence[int], links: Mapping[int, set[int]]) -> set[int]:
    """Every fourth video or lone scene. Of a video that is too long to go to one side, the far end."""
    videos, found = [], set[int]()
    for first in (scene for scene in scenes if scene not in found):
        videos.append(video := [first])
        found.add(first)
        for scene in video:  # it grows, so it ends up in the order of the distance from its first scene
            video += (further := sorted(links.get(scene, set()) - found))
            found.update(further)
    most = max(len(scenes) // HOLD_OUT_EVERY, HOLD_OUT_EVERY - 1)
    sides = [video for video in videos if len(video) <= most][HOLD_OUT_EVERY - 1 :: HOLD_OUT_EVERY]
    sides += [video[-(len(video) // HOLD_OUT_EVERY) :] for video in videos if len(video) > most]
    return {scene for side in sides or videos[-1:] for scene in side}


def _spread(samples: Sequence[str], scenes: Mapping[str, int], most: int) -> tuple[str, ...]:
    """The search's samples, in their order: as many from one scene as from another."""
    frames = defaultdict(list)
    for key in samples:
        frames[scenes[key]].append(key)
    each = max(n for n in range(1, most + 1) if n == 1 or _taken(frames.values(), n) <= most)
    chosen = {key for scene in spaced(list(frames.values()), most) for key in spaced(scene, each)}
    return tuple(key for key in samples if key in chosen)


def _taken(scenes: Iterable[Sequence[str]], each: int) -> int:
    return sum(min(len(scene), each) for scene in scenes)

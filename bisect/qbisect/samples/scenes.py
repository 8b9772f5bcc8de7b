"""Which samples are near copies of each other, such as the frames of a video.

Each sample is shrunk to a sketch, with a radius. Two are near copies if they lie within the radius of both. The radius
is small beside the sample's own contrast, so quiet samples stay apart, and small beside the spread of all samples, so
an offset that they share merges nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qbisect_workers.tasks.blobs import digest

SKETCH_VALUES = 768  # 16 x 16 x 3, at which a shaking camera changes little
# Radii, as shares of the contrast. Of 1,350 different photos and text lines, no two lay within 2.5 radii.
IMAGE_RADIUS, STILL_RADIUS, NOISE_RADIUS = 0.2, 0.15, 0.04
# The most that one block of an image may change. A camera that shakes by 1% gave up to 1, and a new small object more.
OBJECT_CONTRAST = 1.2
REACH = 2.5  # in radii. Samples within it stay on one side, and are one scene if they also follow each other.
LEAST_VALUES = 8  # samples that differ in fewer values lie near each other by chance
LEAF, TREES = 512, 4  # all pairs are compared within a leaf. Among 10,000 samples, four trees miss under 1% of pairs.


@dataclass(frozen=True)
class Sketch:
    kind: tuple[object, ...]  # all that near copies have exactly in common: shapes, and ids such as tokens
    inputs: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Scenes:
    numbers: list[int]  # of each sample: the index of the first sample of its scene
    links: Mapping[int, set[int]]  # of each scene: those that it drifts into


def sketch(feed: Mapping[str, np.ndarray]) -> Sketch:
    ids = {name for name, array in feed.items() if array.dtype.kind != "f" and array.itemsize > 2}
    kind = tuple((array.shape, digest(array.tobytes()) if name in ids else "") for name, array in feed.items())
    return Sketch(kind, tuple(_shrunk(array) for name, array in feed.items() if name not in ids and array.size))


def find_scenes(sketches: Sequence[Sketch]) -> Scenes:
    kinds, numbers, links = defaultdict(list), list(range(len(sketches))), defaultdict(set)
    for index, each in enumerate(sketches):
        if each.inputs:
            kinds[each.kind].append(index)
    for members in (members for members in kinds.values() if len(members) > 1):
        spaces = [_Space(np.stack(column)) for column in zip(*(sketches[at].inputs for at in members), strict=True)]
        if sum(space.points.any(axis=0).sum() for space in spaces) < LEAST_VALUES:
            continue
        firsts, pairs = _cluster(spaces, len(members))
        for at, first in zip(members, firsts, strict=True):
            numbers[at] = members[first]
        for one, other in pairs:
            links[members[one]].add(members[other])
            links[members[other]].add(members[one])
    return Scenes(numbers, links)


def _shrunk(array: np.ndarray) -> np.ndarray:
    """The means of blocks. The longest axis is cut down first, which keeps an image's channels."""
    shape = list(array.shape)
    while np.prod(shape) > SKETCH_VALUES:
        shape[int(np.argmax(shape))] = max(shape) * 7 // 8
    for axis, size in enumerate(shape):
        if size < array.shape[axis]:
            edges = np.arange(size + 1) * array.shape[axis] // size
            widths = np.diff(edges).reshape([-1 if other == axis else 1 for other in range(array.ndim)])
            array = np.add.reduceat(array, edges[:-1], axis, np.float64) / widths
    return array.astype(np.float32)


class _Space:
    """One input's sketches as points, each with its radius."""

    def __init__(self, stack: np.ndarray) -> None:
        values = stack.reshape(len(stack), -1).astype(np.float64)
        low, middle, high = np.quantile(values, (0.1, 0.5, 0.9), axis=0)  # so that a few outliers set no scale
        spread = (high - low) / 2  # about the distance of two samples
        axes = [axis for axis in range(1, stack.ndim) if stack.shape[axis] > 1]
        if stack.ndim > 4 and len(axes) > 1:
            images, channels = values.reshape(stack.shape), min(range(2, stack.ndim), key=stack.shape.__getitem__)
            # The frames of one still scene have no spread but their noise. So their pattern gives a least radius.
            contrast = _contrast(images, [channels])
            radii = np.clip(
                IMAGE_RADIUS * _rms(spread), STILL_RADIUS * _contrast(images, axes), IMAGE_RADIUS * contrast
            )
            self.points, self.peaks = values - middle, OBJECT_CONTRAST * contrast
        else:  # each value may have a unit of its own
            units = np.where(spread > 0, spread, np.abs(values - middle).max(axis=0) * NOISE_RADIUS**2)
            own = np.divide(values, spread, out=np.zeros_like(values), where=spread > 0)
            radii = NOISE_RADIUS * np.minimum(own.std(axis=1), _rms(spread > 0))
            self.points = (values - middle) / np.where(units > 0, units, 1)
            self.peaks = np.full(len(values), np.inf)
        self.squared_radii = radii**2 * values.shape[1]

    def are_near(self, one: int, others: np.ndarray, reach: float = 1) -> np.ndarray:
        apart, radii = np.abs(self.points[others] - self.points[one]), self.squared_radii
        is_close = np.square(apart).sum(axis=1) <= reach**2 * np.minimum(radii[one], radii[others])
        return is_close & (apart.max(axis=1) <= self.peaks[one])

    def close_pairs(self, some: np.ndarray) -> np.ndarray:
        """Within reach by distance alone, which is quick."""
        products, radii = self.points[some] @ self.points[some].T, self.squared_radii[some]
        return np.add.outer(*[products.diagonal()] * 2) - 2 * products <= REACH**2 * np.minimum.outer(radii, radii)


def _cluster(spaces: Sequence[_Space], count: int) -> tuple[np.ndarray, set[tuple[int, int]]]:
    """The first sample of each sample's scene, and the scenes that touch. A scene stays near its first sample."""

    def near(one: int, others: np.ndarray, reach: float = 1) -> np.ndarray:
        return others[np.all([space.are_near(one, others, reach) for space in spaces], axis=0)]

    firsts, touching = np.arange(count), set[tuple[int, int]]()
    for at in range(1, count):
        if near(at - 1, np.array([at]), REACH).size:
            touching.add((at - 1, at))
            firsts[near(firsts[at - 1], np.array([at]), REACH)] = firsts[at - 1]
    points, random = max((space.points for space in spaces), key=np.size), np.random.default_rng(0)
    for _ in range(TREES if count > LEAF else 1):
        for leaf in _leaves(points, np.arange(count), random):
            close = np.triu(np.all([space.close_pairs(leaf) for space in spaces], axis=0), 1)
            for one, is_close in zip(leaf, close, strict=True):
                if (others := leaf[is_close & (firsts[leaf] != firsts[one])]).size:
                    others = near(one, others, REACH)
                    if firsts[one] == one:
                        firsts[near(one, others[firsts[others] == others])] = one
                    touching.update((firsts[one], first) for first in np.unique(firsts[others]))
    for at in range(count):
        firsts[at] = firsts[firsts[at]]
    return firsts, {(firsts[one], firsts[other]) for one, other in touching if firsts[one] != firsts[other]}


def _leaves(points: np.ndarray, some: np.ndarray, random: np.random.Generator) -> Iterator[np.ndarray]:
    """Halves along random directions, which seldom part near points."""
    if len(some) <= LEAF:
        yield np.sort(some)
        return
    order = np.argsort(points[some] @ random.normal(size=points.shape[1]))
    for half in np.array_split(some[order], 2):
        yield from _leaves(points, half, random)


def _contrast(images: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """Of each image, without the offset that each place along these axes has."""
    for axis in axes:
        images = images - images.mean(axis=tuple({*range(1, images.ndim)} - {axis}), keepdims=True)
    return _rms(images.reshape(len(images), -1))


def _rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(np.square(values, dtype=np.float64), axis=-1))

"""Near copies count as one sample, and stay on one side of the split."""

import numpy as np
import pytest
from PIL import Image

from qbisect.samples import Sample, SampleSet, scenes
from qbisect.samples.split import split_samples
from qbisect_workers.tasks.blobs import Catalog

SHAPES = [(1, 3, 32, 32), (1, 16, 4, 4), (1, 20, 8), (1, 12)]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def split_of(arrays, held=None):
    def as_set(some):
        return SampleSet(tuple(Sample("", lambda x=x: {"x": x}, index=at) for at, x in enumerate(some)), (), ())

    return split_samples(as_set(arrays), None if held is None else as_set(held), Catalog())


def places(split, keys):
    return np.array([split.given_name(key) for key in keys])


def landscape(rng, width):
    return np.float32(Image.fromarray(rng.random((8, width // 8), np.float32)).resize((width, 64)))[None, None]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("shuffled", [False, True])
def test_frames_of_a_scene_count_as_one_and_stay_together(rng, shape, shuffled):
    scene = rng.permutation(np.arange(120) // 10) if shuffled else np.arange(120) // 10
    split = split_of(rng.normal(size=(12, *shape))[scene] + rng.normal(0, 0.01, (120, *shape)))
    assert (split.distinct, split.held_scenes, split.leaks) == (12, 3, False)
    assert not set(scene[places(split, split.holdout)]) & set(scene[places(split, split.search + split.others)])
    assert len(split.search + split.others + split.holdout) == 120


def test_one_still_scene_is_one_sample_and_checks_nothing(rng):
    split = split_of(landscape(rng, 64) + rng.normal(0, 0.01, (40, 1, 1, 64, 64)))
    assert (split.distinct, split.leaks) == (1, True)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["offset", "offset of each channel", "quiet ones", "one large value", "tokens"])
def test_different_samples_are_never_merged(rng, shape, kind):
    x = rng.normal(size=(64, *shape))
    if kind == "offset":
        x = 1000 + x / 10
    elif kind == "offset of each channel":
        x += rng.normal(0, 1000, (shape[1], *[1] * (len(shape) - 2)))
    elif kind == "quiet ones":
        x[20:] /= 1000
    elif kind == "one large value":
        x.reshape(64, -1)[:, 0] *= 1000 if len(shape) < 4 else 5
    else:
        x = np.tile(rng.integers(1, 30000, shape), (64, *[1] * len(shape)))
        x.reshape(64, -1)[:, 3] += np.arange(64)
    split = split_of(x)
    assert split.distinct == 64 and list(places(split, split.holdout)) == list(range(3, 64, 4))


def test_other_objects_before_one_background_are_other_samples(rng):
    x = np.tile(landscape(rng, 64), (32, 1, 1, 1, 1))
    for at, image in enumerate(x):
        image[..., at // 8 * 16 :, at % 8 * 8 :][..., :5, :5] = 1.5
    assert split_of(x).distinct == 32


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_slow_pan_is_cut_with_a_gap(rng, shuffled):
    wide, start = landscape(rng, 2048), rng.permutation(600) if shuffled else np.arange(600)
    split = split_of([wide[..., at // 3 :][..., :64] * np.float32(1 + at * 1e-6) for at in start])
    held, rest = start[places(split, split.holdout)], start[places(split, split.search + split.others)]
    assert np.abs(held[:, None] - rest).min() > 3 and 100 < len(held) < 250 and len(rest) > 350
    assert 8 < split.distinct <= 200 and len(split.names) == 600


def test_the_search_takes_from_every_scene(rng):
    scene = np.r_[np.zeros(300, int), 1:40]
    split = split_of(rng.normal(size=(40, 1, 3, 8, 8))[scene] + rng.normal(0, 0.01, (339, 1, 3, 8, 8)))
    assert len(set(scene[places(split, split.search)])) == 30


@pytest.mark.parametrize(("limit", "searched"), [(2**20, 64), (100, 32)])
def test_the_search_takes_fewer_large_samples_and_the_rest_calibrate(rng, monkeypatch, limit, searched):
    monkeypatch.setattr("qbisect.samples.split.LARGE_BYTES", limit)
    split = split_of(rng.normal(size=(100, 1, 32)))
    assert (len(split.search), len(split.calibration), len(split.holdout)) == (searched, 75, 25)


def test_given_held_out_samples_that_repeat_a_scene_are_left_out(rng):
    x = rng.normal(size=(24, 1, 3, 8, 8))
    split = split_of(x[:16], x[12:] + 0.001)
    assert (list(places(split, split.holdout)), split.leaks) == (list(range(4, 12)), False)
    assert split_of(x, x + 0.001).leaks


def test_pairs_far_apart_in_a_large_set_are_found_within_leaves(rng, monkeypatch):
    monkeypatch.setattr(scenes, "LEAF", 64)
    x = rng.normal(size=(500, 1, 3, 4, 4))
    assert 500 <= split_of(np.concatenate([x, x + rng.normal(0, 0.03, x.shape)])).distinct <= 503

"""Which samples a fit and its preview learn from."""

import numpy as np
import pytest

from qbisect.remedies.protocol import fit_samples, preview_samples
from qbisect.samples import InputSpec, Sample, SampleSet
from qbisect.samples.mirrors import with_mirrors
from qbisect.samples.split import split_samples
from qbisect_workers.tasks.blobs import Catalog, unpack


def opened(shape, count, **settings):
    arrays, catalog = np.random.default_rng(0).normal(size=(count, *shape)).astype("f"), Catalog()
    samples = SampleSet(tuple(Sample("", lambda x=x: {"x": x}) for x in arrays), (), ())
    split = split_samples(samples, None, catalog, **settings)
    return with_mirrors(split, [InputSpec("x", arrays.dtype, shape)], catalog), catalog


@pytest.mark.parametrize(("shape", "columns"), [((1, 3, 6, 8), 3), ((1, 6, 8, 3), 2)])
def test_each_image_that_is_not_held_out_gets_a_mirror(shape, columns):
    split, catalog = opened(shape, 16)
    assert split.mirrors.keys() == set(split.samples) - set(split.holdout)
    for pair in split.mirrors.items():
        image, mirror = (unpack(catalog.read(key))["x"] for key in pair)
        assert np.array_equal(mirror, np.flip(image, columns))


@pytest.mark.parametrize(("shape", "count"), [((1, 8, 6, 6), 16), ((1, 3, 20), 16), ((1, 3, 6, 8), 80)])
def test_other_inputs_and_many_images_get_none(shape, count):
    assert not opened(shape, count)[0].mirrors


def test_with_spare_samples_a_preview_sees_none_of_the_search():
    many, few = (opened((1, 12), count)[0] for count in (160, 32))
    assert len(preview_samples(many)) > 24 and set(preview_samples(many)) <= set(many.others)
    assert preview_samples(few) == fit_samples(few)


def test_a_search_with_no_goal_leaves_more_samples_to_the_fit_and_as_many_to_the_test():
    usual, brief = (opened((1, 12), 160, has_goal=has_goal)[0] for has_goal in (True, False))
    assert (len(usual.search), len(brief.search), usual.holdout) == (64, 32, brief.holdout)
    assert len(fit_samples(brief)) > len(fit_samples(usual))

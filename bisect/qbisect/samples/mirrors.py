"""Mirrored images as more samples to fit on. They need no labels, as the float model gives the answer for any input."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qbisect.samples.records import InputSpec
from qbisect.samples.split import Split
from qbisect_workers.tasks.blobs import Catalog, pack, unpack

ENOUGH = 48  # images. With more, a fit gains too little for twice its time.


def with_mirrors(split: Split, specs: Sequence[InputSpec], catalog: Catalog) -> Split:
    """For a model that takes one colour image."""
    if len(specs) != 1 or len(shape := specs[0].shape or ()) != 4 or len(split.calibration) >= ENOUGH:
        return split
    channels, columns = (specs[0].layout.index(axis) for axis in "cw")
    keys = split.calibration if shape[channels] == 3 else ()
    return replace(split, mirrors={key: catalog.add_lazily(partial(_mirrored, catalog, key, columns)) for key in keys})


def _mirrored(catalog: Catalog, key: str, axis: int) -> bytes:
    return pack({name: np.flip(image, axis).copy() for name, image in unpack(catalog.read(key)).items()})

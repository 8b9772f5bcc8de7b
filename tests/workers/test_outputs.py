"""Reference outputs are computed once for a node, and their files stay within a budget."""

import numpy as np

from qbisect_workers.tasks.blobs import BlobCache
from qbisect_workers.tasks.outputs import OutputCache


def test_workers_share_large_outputs_and_remove_the_oldest(tmp_path):
    first, second = (OutputCache(BlobCache(tmp_path), 2**19) for _ in range(2))
    made = []

    def value(cache, key, size=2**18):
        return cache.get(key, lambda: made.append(key) or [np.full(size, ord(key), "f")])[0][0]

    assert [value(first, key) for key in "abac"] == [97, 98, 97, 99]
    assert [value(second, key) for key in "ac"] + [value(first, "s", 1) for _ in range(2)] == [97, 99, 115, 115]
    assert made == [*"abcs"] and sorted(path.name[-1] for path in tmp_path.iterdir()) == ["a", "c"]

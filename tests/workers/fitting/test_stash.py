import numpy as np

from qbisect_workers.tasks.worker import Worker


def test_a_fit_takes_its_memory_from_the_cached_activations_and_spills_the_rest(tmp_path):
    worker, made = Worker(tmp_path, 3000), []

    def cached(key):
        return worker.activations(key, lambda: made.append(key) or {"x": np.zeros(1000, np.uint8)})

    for key in "abc":
        cached(key)
    small, large = (worker.stash.keep(np.full(size, 7, np.uint8)) for size in (1500, 2000))
    assert [file.stat().st_size for file in tmp_path.iterdir()] == [2000]
    assert (small().sum(), large().sum()) == (7 * 1500, 7 * 2000)
    for key in "cb":
        cached(key)
    assert made == [*"abcb"]

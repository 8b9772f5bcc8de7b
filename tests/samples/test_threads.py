import gc
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from qbisect.samples.arrays import open_npy
from qbisect_workers.tasks.blobs import pack, unpack


def test_threads_read_arrays_while_the_collector_interrupts_the_parsing_of_a_header(tmp_path):
    np.save(path := tmp_path / "a.npy", array := np.arange(6).reshape(2, 3))
    readers = [lambda: open_npy(path).whole(), lambda: unpack(pack({"a": array}))["a"]]

    def give_way(*_):
        if sys._getframe(1).f_code.co_name == "parse":
            time.sleep(0.001)

    usual = gc.get_threshold()
    gc.callbacks.append(give_way)
    gc.set_threshold(5)
    try:
        with ThreadPoolExecutor(4) as threads:
            found = list(threads.map(lambda read: read(), readers * 30))
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*usual)
    assert (np.array(found) == array).all()

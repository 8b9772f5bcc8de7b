"""The default number of workers."""

import os

import pytest

from qbisect.evaluate.capacity import Capacity, capacity

GIB = 2**30
V2 = {
    "proc/self/cgroup": "0::/pod/job\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.current": "5000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 3000\ninactive_file 2000\n",
    "sys/fs/cgroup/pod/job/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/job/memory.max": "max\n",
    "sys/fs/cgroup/pod/job/memory.current": "100\n",
}
V1_IN_DOCKER = {  # its own group is mounted as the root, under another name than the listed one
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
    "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 2000\n",
}
NO_LIMIT = {
    "proc/self/cgroup": "1:cpu:/\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize("files", [V2, V1_IN_DOCKER], ids=["v2", "v1"])
def test_the_tightest_cgroup_counts_and_its_file_cache_is_free(tmp_path, files):
    assert capacity(system(tmp_path, files)) == Capacity(cpus=1, free_bytes=6000)


@pytest.mark.parametrize("files", [NO_LIMIT, {}])
def test_without_limits_the_whole_machine_counts(tmp_path, files):
    found = capacity(system(tmp_path, files))
    assert found.cpus == len(os.sched_getaffinity(0)) and found.free_bytes > 2**20


def test_less_memory_a_larger_model_or_a_toolchain_means_fewer_workers_and_never_none():
    def workers(free_gib, model_gib, build_bytes=0):
        return Capacity(64, free_gib * GIB).workers(int(model_gib * GIB), 384 * 2**20, build_bytes)

    assert workers(256, 0.01) == 64
    assert 64 > workers(16, 0.01) > workers(16, 0.01, build_bytes=GIB) > workers(16, 0.5) > workers(16, 2) == 1
    assert workers(0, 0.01) == 1

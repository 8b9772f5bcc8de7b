"""Connecting to Ray: a private one that stays on loopback, or the user's cluster."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from filelock import FileLock, Timeout

SOCKET_FOLDER = Path("/tmp")  # Ray's socket paths must stay under 108 bytes, which TMPDIR often does not allow
PREFIX = "qbisect-ray-"
OBJECT_STORE_BYTES = 256 * 2**20
_TOKEN = secrets.token_hex(32)  # other users of this machine can reach loopback too

# Without these Ray finds its address by a socket toward a public server, listens on it, and reports usage.
LOOPBACK_ONLY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def private_environment(home: Path) -> dict[str, str]:
    """The environment for the processes of a Ray that we start."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # where this file is, Ray asks no cloud for its metadata
    return LOOPBACK_ONLY | {"HOME": str(home), "TMPDIR": str(home), "OMP_NUM_THREADS": "1"}


@contextmanager
def private_ray(cpus: int, resources: Mapping[str, float]) -> Iterator[None]:
    _remove_abandoned_folders()
    with ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix=PREFIX, dir=SOCKET_FOLDER))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.enter_context(FileLock(home / "lock"))
        stack.enter_context(mock.patch.dict(os.environ, {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}))
        with mock.patch.dict(os.environ, private_environment(home)):
            import ray
            from ray._private import ray_constants
            from ray._raylet import AuthenticationTokenLoader

            # Ray remembers the first token that a process reads, and ours is for this Ray alone.
            AuthenticationTokenLoader.instance().reset_cache()
            stack.callback(AuthenticationTokenLoader.instance().reset_cache)

            # Ray reads these two on import, which the caller may have done already.
            off = {"ENABLE_RAY_CLUSTER": False, "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False}
            stack.enter_context(mock.patch.multiple(ray_constants, **off))
            stack.callback(ray.shutdown, wait_for_processes=True)
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                resources=dict(resources),
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                _temp_dir=str(home),
            )
        yield


@contextmanager
def joined_ray(address: str, packages: Sequence[Path]) -> Iterator[None]:
    """Join a cluster. `packages` are sent along, so that its workers run this very code."""
    import ray
    from ray._private import ray_constants

    with mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False):  # or it uploads the current folder
        try:
            environment = {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
            runtime = {"py_modules": [str(package) for package in packages], "env_vars": environment}
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, runtime_env=runtime)
            yield
        finally:
            ray.shutdown()


def _remove_abandoned_folders() -> None:
    """A run that was killed leaves its folder, with its samples in it, and no longer holds the lock."""
    for lock in SOCKET_FOLDER.glob(f"{PREFIX}*/lock"):
        with suppress(Timeout, OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)

"""The host's side of a hosted pool: a program that drives Ray, and answers on a pipe. Its output is the log."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil
import ray
from ray.exceptions import AuthenticationError

from qbisect_workers.pool.actors import Pool, own_node
from qbisect_workers.pool.hosted import END_S, Need, Order
from qbisect_workers.pool.protocol import Done, JoinError

LOG = logging.getLogger("qbisect_workers.pool.host")
VITAL = ("raylet", "gcs_server")
ENDING = threading.Event()


class ParentsBlobs:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def read(self, key: str) -> bytes:
        self._pipe.send(Need(key))
        return self._pipe.recv()


def serve(pipe: Connection) -> None:
    order: Order = pipe.recv()
    is_private = order.address == "local"
    _in_background(_end_with_parent, is_private)
    try:
        ray.init(order.address, log_to_driver=False, logging_level=logging.WARNING, **order.options)
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        if not is_private:
            pipe.send(JoinError(str(error), isinstance(error, AuthenticationError)))
        raise
    LOG.info("Ray %s is up", ray.__version__)
    _in_background(_end_with_processes if is_private else _end_with_node)
    with closing(Pool(ParentsBlobs(pipe), order.size, order.cache_bytes, order.toolchains)) as pool:
        pipe.send((pool.size, pool.resources))
        results: Iterator[Done] = iter(())
        while True:
            if tasks := pipe.recv():
                results = pool.run(tasks)
            try:
                pipe.send(next(results))
            except Exception as error:
                LOG.exception("A task failed")  # its traceback does not pass through the pipe
                pipe.send(error)


def _in_background(watch: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=watch, args=arguments, daemon=True).start()


def _end_with_parent(is_private: bool) -> None:
    os.read(sys.stdin.fileno(), 1)
    if not is_private:  # a cluster lives on, so the pool must clear its nodes
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        time.sleep(END_S / 2)
    _end()


def _end_with_processes() -> None:
    """A driver whose raylet has died may wait for ever."""
    vital = {child: child.name() for child in psutil.Process().children() if child.name() in VITAL}
    while not (dead := [name for process, name in vital.items() if not _lives(process)]):
        time.sleep(0.5)
    if not ENDING.is_set():
        LOG.error("Ray's process %s has ended", dead[0])
        _end()


def _end_with_node() -> None:
    while own_node()["Alive"]:
        time.sleep(3)
    LOG.error("The cluster has lost this node")
    _end()


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _end() -> NoReturn:
    """Our processes hold nothing that is worth a slow, clean end."""
    ENDING.set()
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    while any(map(_lives, children)):  # so that none writes into the folder while it is removed
        time.sleep(0.01)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIG_IGN
    logging.basicConfig(format="%(message)s")
    logging.getLogger("qbisect_workers").setLevel(logging.INFO)
    handle = int(sys.argv[1])
    os.set_inheritable(handle, False)
    try:
        serve(Connection(handle))
    except (KeyboardInterrupt, EOFError, BrokenPipeError):
        pass  # the parent has ended
    except Exception:
        LOG.exception("Ray failed")
    finally:
        _end()


if __name__ == "__main__":
    main()

"""The host's side of a hosted pool: a program that drives Ray. Its errors' stream is the log."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import NoReturn

import cloudpickle
import psutil
import ray
from ray.exceptions import AuthenticationError

from qbisect_workers.pool.actor import own_node
from qbisect_workers.pool.actors import ActorPool
from qbisect_workers.pool.hosted import Order
from qbisect_workers.pool.protocol import Done, JoinError, PoolError, Request, Wire

LOG = logging.getLogger("qbisect_workers.pool.host")
VITAL = ("raylet", "gcs_server")
ENDING = threading.Event()


class Host:
    def __init__(self, wire: Wire, order: Order) -> None:
        self._wire, self._order, self._is_private = wire, order, order.address == "local"
        self._pool: ActorPool | None = None
        self._calls: SimpleQueue[tuple[str, Request]] = SimpleQueue()  # they wait here while Ray starts
        self._requests: dict[int, Request] = {}
        self._blobs: dict[int, Future[tuple[bytes, Sequence[str]]]] = {}
        self._numbers = count()

    def serve(self) -> NoReturn:
        _in_background(self._listen)
        try:
            ray.init(self._order.address, log_to_driver=False, logging_level=logging.WARNING, **self._order.options)
        except (AuthenticationError, ConnectionError, RuntimeError) as error:
            if not self._is_private:
                self._wire.send("refused", JoinError(str(error), isinstance(error, AuthenticationError)))
            raise
        LOG.info("Ray %s is up", ray.__version__)
        self._wire.send("joined")
        _in_background(_end_with_processes if self._is_private else _end_with_node)
        try:
            self._pool = pool = ActorPool(self._fetch, self._order.workers)
        except PoolError as error:
            self._wire.send("refused", error)
            raise
        self._wire.send("ready", pool.size, pool.kinds)
        while True:
            call, request = self._calls.get()
            (pool.submit if call == "submit" else pool.update)(request)

    def _listen(self) -> None:
        """Until the parent closes the pipe, or is killed."""
        try:
            self._receive()
        finally:
            try:
                if self._pool and not self._is_private:  # a cluster lives on, so the pool must clear its nodes
                    self._pool.close()
            finally:
                _end()

    def _receive(self) -> None:
        """It never sends, so the two processes cannot wait for each other."""
        for message in self._wire:
            match message:
                case "submit", number, task, urgency:
                    request = self._requests[number] = Request(task, urgency)
                    request.future.add_done_callback(partial(self._answer, number))
                    self._calls.put(("submit", request))
                case "update", number, urgency if known := self._requests.get(number):
                    known.urgency = urgency
                    self._calls.put(("update", known))
                case "blob", number, content, others:
                    self._blobs.pop(number).set_result((content, others))

    def _answer(self, number: int, future: Future[Done]) -> None:
        del self._requests[number]
        if error := future.exception():
            self._wire.send("failed", number, cloudpickle.dumps(error))
        else:
            self._wire.send("done", number, future.result())

    def _fetch(self, key: str) -> tuple[bytes, Sequence[str]]:
        future = self._blobs[number := next(self._numbers)] = Future()
        self._wire.send("need", number, key)
        return future.result()


def _in_background(watch: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=watch, args=arguments, daemon=True).start()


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
    wire = Wire(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Ray's processes inherit these two
    os.dup2(2, 1)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("qbisect_workers").setLevel(logging.INFO)
    try:
        for (order,) in wire:
            Host(wire, order).serve()
    except Exception:
        LOG.exception("Ray failed")
    finally:
        _end()


if __name__ == "__main__":
    main()

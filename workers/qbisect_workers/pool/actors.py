"""A pool of Ray actors, with a thread for each. A lost worker costs the task that it was running, which runs again."""

import logging
import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count, cycle, islice, zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qbisect_workers.pool.actor import Place, QbisectWorker, node_kinds
from qbisect_workers.pool.protocol import Done, Kinds, Packed, Pool, PoolError, Request, Urgency, Workers
from qbisect_workers.pool.schedule import Schedule, WorkerSlot
from qbisect_workers.runtimes.stopping import POLL_S, Stopped

LOG = logging.getLogger(__name__)
PIECE_BYTES = 32 * 2**20
MOST_ATTEMPTS = 6  # a task that keeps losing its worker is what kills it
CPU_SHARE = 0.5  # what a worker reserves, so that a second job starts at once and the two share the cores
TOOLCHAIN_SHARE = 0.001
NODE_WAIT_S = 180  # for a cluster to replace the last node that can run a task
CLEAR_WAIT_S = 2

Fetch = Callable[[str], tuple[bytes, Sequence[str]]]  # a blob, and the others that it refers to


@dataclass
class Delivery:
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_done: bool = False


class ActorPool(Pool):
    def __init__(self, fetch: Fetch, workers: Workers) -> None:
        self._fetch = fetch
        self._actor_class: Any = ray.remote(QbisectWorker)
        self._arguments = (uuid.uuid4().hex[:12], workers.cache_bytes, workers.toolchains)
        self._deliveries: dict[tuple[str, str], Delivery] = {}  # by blob cache and key
        self._attempts: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
        self._opens: set[Request] = set()  # those that were packed here
        self._actors: dict[WorkerSlot, Any] = {}
        self._numbers, self._has_given_up = count(), False
        self.kinds, slots = choose_slots(_surveyed_nodes(workers.resources), workers.size)
        self.size, self._schedule = len(slots), Schedule(slots)
        self._threads = [threading.Thread(target=self._serve, args=(slot,), daemon=True) for slot in slots]
        for thread in (*self._threads, threading.Thread(target=self._watch, daemon=True)):
            thread.start()

    def submit(self, request: Request) -> None:
        if not isinstance(request.task, Packed):
            request.task = Packed.of(request.task)
            self._opens.add(request)
        self._schedule.add(request)
        if request.urgency is Urgency.DROPPED:
            self.update(request)

    def update(self, request: Request | None = None) -> None:
        for dropped in self._schedule.without_dropped():
            self._end(dropped, Stopped())

    def close(self) -> None:
        self._schedule.close()
        deadline = time.monotonic() + CLEAR_WAIT_S
        for thread in self._threads:  # a call on Ray after the caller's ray.shutdown() would start another Ray
            thread.join(max(deadline - time.monotonic(), 0))
        actors = dict(self._actors)
        clearing = [actor.clear.remote() for slot, actor in actors.items() if slot.serves is not None]
        with suppress(RayError):
            ray.wait(clearing, num_returns=len(clearing), timeout=CLEAR_WAIT_S)
        for actor in actors.values():
            ray.kill(actor)

    def _serve(self, slot: WorkerSlot) -> None:
        """Fills the slot again and again, unless its workers die without finishing a task."""
        failures = 0
        while not self._schedule.is_closed and failures < MOST_ATTEMPTS:
            actor = self._actors[slot] = self._actor_class.options(
                num_cpus=CPU_SHARE,
                max_concurrency=2,
                resources=dict.fromkeys(slot.wanted_resources, TOOLCHAIN_SHARE),
                scheduling_strategy=NodeAffinitySchedulingStrategy(slot.wanted_node, soft=True),
            ).remote(*self._arguments)
            try:
                place: Place = self._answer(actor.place.remote())
                slot.serves = frozenset(name for name, kind in self.kinds.items() if place.kinds.get(name) == kind)
                while request := self._schedule.take(slot):
                    self._run(slot, place, request)
                    failures = 0
            except RayError as error:
                LOG.info("A worker was lost: %s", error)
                slot.serves, slot.running, failures = None, None, failures + 1
                ray.kill(actor)
                self.update()
            except Stopped:
                return
        self._has_given_up |= failures >= MOST_ATTEMPTS

    def _run(self, slot: WorkerSlot, place: Place, request: Request) -> None:
        """Raises if the worker is lost."""
        actor, has_started = self._actors[slot], False
        try:
            if request in self._attempts:  # others may have gone with its last worker, and are no fault of this task
                self._answer(actor.place.remote())
            self._deliver(actor, place, request, request.task.blobs)
            has_started, number = True, next(self._numbers)
            reference = actor.run.remote(number, request.task.content)
            if self._is_in_the_way(slot, request, reference):
                actor.stop.remote(number)
            answer = self._answer(reference)
            if answer and request in self._opens:
                answer = pickle.loads(answer[0]), answer[1]
        except Exception as error:
            if not _is_loss(error, place):
                LOG.exception("A task failed")
                return self._end(request, error.cause if isinstance(error, RayTaskError) else error)
            self._attempts[request] = self._attempts.get(request, 0) + has_started
            if self._attempts[request] < MOST_ATTEMPTS:
                self._schedule.add(request, first=True)
            else:
                self._end(request, _dying())
            raise
        self._schedule.release(slot, request)
        if answer is None:
            self._schedule.add(request)
            return self.update()
        return self._end(request, Done(answer[0], place.node, answer[1]))

    def _is_in_the_way(self, slot: WorkerSlot, request: Request, reference: ray.ObjectRef) -> bool:
        """Waits for a task's end. Work ahead gives way once it has kept others waiting for half of its time."""
        start, blocked = time.monotonic(), 0.0
        while not self._is_ready(reference):
            if request.urgency is not Urgency.NOW and self._schedule.needed_of(slot):
                blocked += POLL_S
                if request.urgency is Urgency.DROPPED or 2 * blocked > time.monotonic() - start:
                    return True
        return False

    def _is_ready(self, reference: ray.ObjectRef) -> bool:
        if self._schedule.is_closed:
            raise Stopped
        return bool(ray.wait([reference], timeout=POLL_S)[0])

    def _answer(self, reference: ray.ObjectRef) -> Any:
        while not self._is_ready(reference):
            pass
        return ray.get(reference)

    def _end(self, request: Request, outcome: Done | BaseException) -> None:
        self._opens.discard(request)
        if isinstance(outcome, Done):
            request.future.set_result(outcome)
        else:
            request.future.set_exception(outcome)

    def _deliver(self, actor: Any, place: Place, request: Request, blobs: Sequence[str]) -> None:
        """Each blob reaches a node once. Those that another worker is bringing are left for last."""
        deliveries = {key: self._deliveries.setdefault((place.blob_cache, key), Delivery()) for key in blobs}
        for waits in (False, True):
            for key, delivery in deliveries.items():
                if delivery.is_done or not delivery.lock.acquire(waits):
                    continue
                try:
                    if not delivery.is_done:
                        content, others = request.context.run(self._fetch, key)
                        self._deliver(actor, place, request, others)
                        for offset in range(0, max(len(content), 1), PIECE_BYTES):
                            self._answer(actor.receive.remote(key, offset, content[offset : offset + PIECE_BYTES]))
                        delivery.is_done = True
                finally:
                    delivery.lock.release()

    def _watch(self) -> None:
        """Ends the requests that no worker will ever take."""
        last_hope = time.monotonic()
        while not self._schedule.is_closed:
            unserved = self._schedule.unserved()
            stranded = [request for request in unserved if not self._is_coming(request.task.resource)]
            if self._has_given_up:
                for request in self._schedule.remove(unserved):
                    self._end(request, _dying())
            elif not stranded:
                last_hope = time.monotonic()
            elif time.monotonic() > last_hope + NODE_WAIT_S:
                for request in self._schedule.remove(stranded):
                    resource = request.task.resource
                    what = f"the resource {resource}" if resource else "the kind of CPU that this job began on"
                    self._end(request, PoolError(f"The cluster has lost its last node with {what}. Start one"))
            time.sleep(1)

    def _is_coming(self, resource: str | None) -> bool:
        """Whether a worker for it is starting, or waits for a node that is full."""
        starting = [slot for slot in self._schedule.slots if slot.serves is None]
        if not any(resource in slot.wanted_resources for slot in self._schedule.slots):
            return bool(starting)
        offered = any(node["Alive"] and resource in node["Resources"] for node in ray.nodes())
        return offered and any(resource in slot.wanted_resources for slot in starting)


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    kinds: Kinds
    toolchains: frozenset[str]


def choose_slots(nodes: Sequence[Node], size: int | None) -> tuple[Kinds, list[WorkerSlot]]:
    """For each resource the kind with the most CPUs, and a slot for each CPU of those kinds, dealt over the nodes."""
    kinds: dict[str | None, str] = {}
    for name in dict.fromkeys([None, *(name for node in nodes for name in node.kinds)]):
        cpus = Counter(node.kinds[name] for node in nodes if name in node.kinds for _ in range(node.cpus))
        kinds[name] = max(sorted(cpus), key=cpus.__getitem__)
    served = {node.name: {name for name in kinds if node.kinds.get(name) == kinds[name]} for node in nodes}
    useful = sorted((node for node in nodes if served[node.name]), key=lambda node: -len(served[node.name]))
    needed = {name: next(node for node in useful if name in served[node.name]) for name in kinds}
    first = list({node.name: node for node in needed.values()}.values())
    by_node = [[node] * (node.cpus - (node in first)) for node in sorted(useful, key=lambda node: node in first)]
    places = [*first, *(node for node in chain.from_iterable(zip_longest(*by_node)) if node)]
    chosen = islice(cycle(places), max(size or len(places), len(first)))
    return kinds, [WorkerSlot(node.name, node.toolchains) for node in chosen]


def _surveyed_nodes(resources: Collection[str]) -> list[Node]:
    survey, own = ray.remote(node_kinds), ray.get_runtime_context().get_node_id()
    while not (nodes := [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]):
        ray.get(survey.options(num_cpus=1).remote(resources))  # this makes a cluster grow that scales from zero
    asked = {
        name: survey.options(num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(name, soft=False)).remote(
            resources
        )
        for name in {node["NodeID"] for node in nodes} - {own}
    }
    found = []
    for node in nodes:
        with suppress(RayError):  # it is lost already
            name, offered = node["NodeID"], node["Resources"]
            kinds = ray.get(asked[name]) if name in asked else node_kinds(resources)
            found.append(Node(name, int(offered["CPU"]), kinds, frozenset(offered.keys() & resources)))
    if not found:
        raise PoolError("No node of the cluster can start a worker. Install qbisect's dependencies there")
    return found


def _is_loss(error: Exception, place: Place) -> bool:
    """A worker can outlive its node's files by a moment."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return isinstance(cause, RayError) or (
        isinstance(cause, FileNotFoundError) and f"{place.blob_cache}/" in str(cause)
    )


def _dying() -> PoolError:
    return PoolError("Workers keep dying. If memory is short, lower --workers or --cache-mib")

"""Which worker gets which task."""

from qbisect_workers.pool.actors import Node, choose_slots
from qbisect_workers.pool.protocol import Packed, Request, Urgency
from qbisect_workers.pool.schedule import Schedule, WorkerSlot


def schedule_of(count, *requests):
    schedule = Schedule([WorkerSlot("node", serves=frozenset([None])) for _ in range(count)])
    for request in requests:
        schedule.add(request)
    return schedule


def request(urgency=Urgency.NOW, home=None, resource=None):
    return Request(Packed(b"", (), resource, home), urgency)


def test_work_ahead_comes_last_and_leaves_a_worker_free():
    ahead, more, needed = request(Urgency.AHEAD), request(Urgency.AHEAD), request()
    schedule = schedule_of(2, ahead, more, needed)
    first, second = schedule.slots
    assert [schedule.take(first), schedule.take(first)] == [needed, ahead]
    assert schedule.next_for(second) is None


def test_a_home_keeps_its_worker_until_that_is_lost():
    schedule = schedule_of(3, homed := request(home=4))
    assert [schedule.next_for(slot) for slot in schedule.slots] == [None, homed, None]
    schedule.slots[1].serves = None
    assert [schedule.next_for(slot) for slot in schedule.slots].count(homed) == 1


def test_a_mixed_cluster_computes_on_its_most_common_cpu_and_builds_where_it_can():
    nodes = [
        Node("old", 2, {None: "avx2"}, frozenset()),
        Node("new", 4, {None: "vnni"}, frozenset()),
        Node("builder", 1, {None: "avx2", "compiler": "avx2"}, frozenset(["compiler"])),
    ]
    kinds, slots = choose_slots(nodes, None)
    assert kinds == {None: "vnni", "compiler": "avx2"} == choose_slots(nodes[::-1], 1)[0]
    assert sorted(slot.wanted_node for slot in slots) == ["builder", *["new"] * 4]
    assert {slot.wanted_node for slot in choose_slots(nodes, 1)[1]} == {"builder", "new"}

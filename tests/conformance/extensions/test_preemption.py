"""Guarantees are lent out, and won back by an ask that is repeated until it is met."""

import time

from tests.support.lending import (
    AWARE,
    borrow,
    claim,
    ended,
    next_ask,
    start,
    victims,
    wait_withdrawn,
)
from tests.support.waiting import eventually


def test_an_idle_guarantee_is_lent_and_nothing_is_asked_back(cluster):
    start(cluster, owner=4)
    guest, _ = borrow(cluster)
    guest.expect_none("PREEMPTION", victims)


def test_without_preemption_it_is_held_idle(cluster):
    start(cluster, mode="off", owner=3)
    guest, _ = borrow(cluster, tasks=1)
    guest.expect_no_offer(cpus=0.5)


def test_the_ask_is_repeated_whole_and_its_deadline_stands(cluster):
    start(cluster, owner=4)
    guest, tasks = borrow(cluster)
    claim(cluster, count=2)
    asks = [next_ask(guest, 2) for _ in range(5)]
    assert all(set(ask) == set(tasks[2:]) for ask in asks)
    left = [ask[tasks[3]]["seconds_left"] for ask in asks]
    assert left == sorted(left, reverse=True)
    assert left[0] - left[-1] > 0.5


def test_at_the_deadline_the_victim_is_killed_and_the_claimant_gets_the_room(cluster):
    start(cluster, grace=2, owner=4)
    guest, tasks = borrow(cluster)
    began = time.monotonic()
    owner = claim(cluster)
    status = guest.status(tasks[-1], "TASK_KILLED")
    assert time.monotonic() - began >= 2
    assert status["reason"] == "REASON_CONTAINER_PREEMPTED"
    assert "owner" in status["message"]
    owner.start(cpus=1)
    guest.expect_no_offer(cpus=0.5, seconds=3)
    assert ended(guest, tasks) == {tasks[-1]}


def test_releasing_another_task_spares_the_victim(cluster):
    start(cluster, grace=4, owner=4)
    guest, tasks = borrow(cluster)
    owner = claim(cluster)
    next_ask(guest, 1)
    guest.kill(tasks[0])
    owner.start(cpus=1)
    wait_withdrawn(guest)
    time.sleep(5)
    assert ended(guest, tasks) == {tasks[0]}


def test_the_ask_is_withdrawn_when_the_demand_goes(cluster):
    start(cluster, grace=3, owner=4)
    guest, tasks = borrow(cluster)
    owner = claim(cluster)
    next_ask(guest, 1)
    owner.send("REQUEST", requests=[])
    wait_withdrawn(guest)
    time.sleep(4)
    assert not ended(guest, tasks)


def test_a_framework_that_missed_the_ask_learns_it_on_resubscribing(cluster):
    start(cluster, owner=4)
    guest, tasks = borrow(cluster)
    guest.disconnect()
    claim(cluster)
    eventually(lambda: cluster.master.ok("GET_PREEMPTION").get("victims"))
    assert set(next_ask(guest.subscribe(), 1)) == {tasks[-1]}


def test_low_priority_goes_before_youth(cluster):
    start(cluster, owner=4)
    guest, [cheap] = borrow(cluster, tasks=1, priority=-1)
    for _ in range(3):
        guest.start(cpus=1)
    claim(cluster)
    assert set(next_ask(guest, 1)) == {cheap}


def test_victims_for_one_large_request_share_an_agent(cluster):
    start(cluster, agents=2, owner=4)
    guest = cluster.framework(["guest"], AWARE)
    for agent in cluster.agents * 4:
        guest.start(offer=guest.offer(agent=agent, cpus=1, mem=64), cpus=1)
    claim(cluster, cpus=3)
    assert len({victim["agent_id"]["value"] for victim in next_ask(guest, 3).values()}) == 1
    guest.expect_none("PREEMPTION", lambda ask: len(victims(ask)) > 3)


def test_nothing_is_asked_for_a_request_that_fits_no_agent(cluster):
    start(cluster, agents=2, owner=8)
    guest, _ = borrow(cluster, tasks=8)
    claim(cluster, cpus=5)
    guest.expect_none("PREEMPTION", victims, seconds=2)


def test_a_role_keeps_its_own_guarantee(cluster):
    start(cluster, owner=1, guest=3)
    guest, _ = borrow(cluster)
    claim(cluster, count=4)
    next_ask(guest, 1)
    guest.expect_none("PREEMPTION", lambda ask: len(victims(ask)) > 1, seconds=2)


def test_unmodified_frameworks_take_part_and_see_no_new_event(cluster):
    start(cluster, grace=1, owner=2)
    guest, tasks = borrow(cluster, capabilities=())
    owner = cluster.framework(["owner"], base=())
    assert owner.offer(cpus=2)
    eventually(lambda: ended(guest, tasks) == set(tasks[2:]))
    assert "PREEMPTION" not in {event["type"] for event in guest.stream.events}


def test_a_task_is_signalled_once_so_that_it_can_checkpoint(cluster):
    start(cluster, owner=4)
    notes = cluster.root / "notes"
    script = f"trap 'echo saved >> {notes}' USR1; : > {notes}; while :; do sleep 0.1; done"
    guest = cluster.framework(["guest"], AWARE)
    guest.start(script, cpus=4, notice_signal=10)
    eventually(notes.exists)
    claim(cluster)
    for _ in range(8):
        next_ask(guest, 1)
    assert notes.read_text() == "saved\n"

"""Stated demand: what it is offered, what is refused, and why it waits."""

import time

from tests.support.builders import ident, scalar
from tests.support.lending import (
    asked_for,
    borrow,
    claim,
    demanding,
    next_ask,
    request,
    start,
    victims,
)
from tests.support.waiting import FOREVER, settles

MAX_REQUESTS = 1000


def offered(framework):
    return sorted((offer.amount("cpus"), offer.amount("mem")) for offer in framework.held())


def explain(framework, wanted):
    answer = framework.master.ok("EXPLAIN", framework_id=ident(framework.id), request=wanted)
    return {reason["type"]: reason for reason in answer["reasons"]}


def test_a_demand_driven_framework_is_offered_only_what_it_still_needs(cluster):
    framework = demanding(cluster.start(), "dev")
    framework.expect_no_offer()
    framework.send("REQUEST", requests=[request(count=2)])
    settles(lambda: offered(framework), [(2, 128)])
    framework.start(cpus=1)
    settles(lambda: offered(framework), [(1, 64)])
    framework.start(cpus=1)
    framework.expect_no_offer()


def test_a_new_subscription_has_no_demand(cluster):
    cluster.start_master()
    framework = cluster.framework(capabilities=["DEMAND_DRIVEN"], failover_timeout=FOREVER)
    framework.send("REQUEST", requests=[request()])
    framework.subscribe()
    cluster.start_agent()
    framework.expect_no_offer()


def test_a_gang_is_offered_over_two_agents_at_once_or_not_at_all(cluster):
    framework = demanding(cluster.start(), "dev", request(cpus=3, count=2, gang=True))
    framework.expect_no_offer()
    cluster.start_agent()
    offers = framework.wait("OFFERS")["offers"]
    assert {offer["agent_id"]["value"] for offer in offers} == {a.id for a in cluster.agents}
    assert offered(framework) == [(3, 64)] * 2


def test_distinct_agents_spreads_what_one_agent_could_hold(cluster):
    start(cluster, agents=2)
    framework = demanding(cluster, "dev", request(count=3, distinct_agents=True))
    settles(lambda: offered(framework), [(1, 64)] * 2)
    framework.expect_no_offer(cpus=2)


def test_a_gangs_claim_is_offered_only_once_both_agents_have_room(cluster):
    start(cluster, agents=2, owner=6)
    guest = cluster.framework(["guest"], ["PREEMPTION_AWARE"])
    tasks = [guest.start(cpus=4) for _ in cluster.agents]
    owner = demanding(cluster, "owner", request(cpus=3, count=2, gang=True))
    assert set(next_ask(guest, 2)) == set(tasks)
    guest.kill(tasks[0])
    guest.status(tasks[0], "TASK_KILLED")
    owner.expect_no_offer()
    guest.expect_no_offer(cpus=2)
    guest.kill(tasks[1])
    assert len(owner.wait("OFFERS")["offers"]) == 2
    assert offered(owner) == [(3, 64)] * 2


def test_a_gang_over_two_agents_is_one_victim(cluster):
    start(cluster, grace=1, agents=2, owner=1)
    guest = cluster.framework(["guest"])
    tasks = [guest.start(cpus=4, gang_id="ring") for _ in cluster.agents]
    claim(cluster).start(cpus=1)
    for task in tasks:
        assert guest.status(task, "TASK_KILLED")["reason"] == "REASON_CONTAINER_PREEMPTED"


def test_a_bad_request_is_refused_whole_and_the_earlier_demand_stands(cluster):
    start(cluster, owner=4)
    guest, tasks = borrow(cluster)
    owner = demanding(cluster, "owner", request())
    next_ask(guest, 1)
    cases = [
        ("stranger", [request(role="stranger")]),
        ("count", [request(count=0)]),
        ("count", [request(count=-1)]),
        ("cpus", [request(cpus=-1)]),
        ("cpus", [request(cpus=1e300)]),
        ("cpus", [{"resources": [scalar("cpus", "NaN")]}]),
        ("resources", [{}]),
        (f"at most {MAX_REQUESTS}", [request()] * MAX_REQUESTS),
    ]
    for cause, requests in cases:
        response = owner.call("REQUEST", requests=[request(cpus=3), *requests])
        assert response.status == 400, cause
        assert cause in response.body.decode()
    guest.expect_none("PREEMPTION", lambda ask: len(victims(ask)) > 1)
    assert asked_for(cluster) == {tasks[-1]}
    guest.kill(tasks[-1])
    settles(lambda: offered(owner), [(1, 64)])


def test_a_revive_that_overtakes_the_last_decline_is_explained_by_the_filter(framework):
    offer = framework.offer(cpus=4)
    framework.send("REVIVE")
    before = time.time()
    framework.decline(offer, refuse=FOREVER)
    after = time.time()
    framework.expect_no_offer()
    reasons = explain(framework, request())
    assert list(reasons) == ["FILTERED"]
    assert reasons["FILTERED"]["agents"] == 1
    until = int(reasons["FILTERED"]["until"]["nanoseconds"]) / 1e9
    assert before - 1 <= until - FOREVER <= after + 1

    framework.send("REVIVE")
    framework.offer(cpus=4)
    assert "FILTERED" not in explain(framework, request())


def test_explain_refuses_an_unknown_framework_and_a_bad_request(framework):
    for framework_id, wanted in [("nobody", request()), (framework.id, request(cpus=-1))]:
        call = {"framework_id": ident(framework_id), "request": wanted}
        assert framework.master.call("EXPLAIN", **call).status == 400

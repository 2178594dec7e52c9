"""What is offered, to whom and when; filters, suppression and constraints."""

import time

import pytest

from tests.support.builders import ident, launch, task_info
from tests.support.framework import Framework, Offer
from tests.support.resources import port_set
from tests.support.waiting import FOREVER, settles


def constraints(*groups):
    """Offer constraints for role "dev": any group may match; all within a group must."""
    groups = [{"attribute_constraints": group} for group in groups]
    return {"role_constraints": {"dev": {"groups": groups}}}


def attribute(name, **predicate):
    return {"selector": {"attribute_name": name}, "predicate": predicate}


def test_offer_describes_the_agent_and_all_its_resources(cluster):
    cluster.start_master()
    agent = cluster.start_agent(
        "cpus:2.5;mem:512;disk:100;ports:[31000-31001,31005-31005];licences:{a,b}",
        attributes="rack:r1;level:3;slots:[1-4]",
    )
    framework = cluster.framework()
    offer = framework.offer(cpus=2.5, mem=512, disk=100)
    assert [offer.amount(name) for name in ("cpus", "mem", "disk")] == [2.5, 512, 100]
    assert port_set(offer.resources) == {31000, 31001, 31005}
    (licences,) = [r for r in offer.resources if r["name"] == "licences"]
    assert sorted(licences["set"]["item"]) == ["a", "b"]
    assert {r["allocation_info"]["role"] for r in offer.resources} == {"dev"}
    part = offer.parts[0]
    assert (part["agent_id"], part["hostname"]) == (ident(agent.id), agent.hostname)
    assert part["framework_id"] == ident(framework.id)
    assert {a["name"]: a[a["type"].lower()] for a in part["attributes"]} == {
        "rack": {"value": "r1"},
        "level": {"value": 3},
        "slots": {"range": [{"begin": 1, "end": 4}]},
    }


def test_held_resources_go_to_another_framework_only_once_declined(cluster, framework):
    offer = framework.offer(cpus=4, mem=1024)
    other = cluster.framework()
    other.expect_no_offer()
    framework.decline(offer, refuse=FOREVER)
    other.offer(cpus=4, mem=1024)


def test_declined_resources_return_when_the_refusal_expires(framework):
    offer = framework.offer(cpus=4)
    declined = time.monotonic()
    framework.decline(offer, refuse=2)
    again = framework.offer(cpus=4)
    assert time.monotonic() - declined >= 1.9
    assert not any(offer_id in offer.ids for offer_id in again.ids)


def test_decline_without_filters_refuses_for_five_seconds(framework):
    offer = framework.offer(cpus=4)
    declined = time.monotonic()
    framework.send("DECLINE", offer_ids=offer.ids)
    framework.offer(lambda held: any(offer_id not in offer.ids for offer_id in held.ids))
    assert time.monotonic() - declined >= 4.9


def test_revive_clears_refusals(framework):
    framework.decline(framework.offer(cpus=4), refuse=FOREVER)
    framework.expect_no_offer()
    framework.send("REVIVE")
    framework.offer(cpus=4)


def test_refusal_of_leftovers_ends_when_more_becomes_free(framework, job):
    framework.start(job.command, offer=framework.offer(cpus=4), refuse=FOREVER)
    framework.expect_no_offer()
    job.finish()
    framework.offer(cpus=4)


def test_suppress_stops_offers_until_revive(framework):
    offer = framework.offer(cpus=4)
    framework.send("SUPPRESS")
    framework.decline(offer)
    framework.expect_no_offer()
    framework.send("REVIVE")
    framework.offer(cpus=4)


def test_suppress_and_revive_apply_to_the_named_roles_only(cluster):
    framework = cluster.start().framework(["a", "b"])
    offer = framework.offer(cpus=4)
    framework.send("SUPPRESS", roles=["a"])
    framework.decline(offer)
    offer = framework.offer(role="b", cpus=4)
    framework.send("SUPPRESS", roles=["b"])
    framework.decline(offer)
    framework.send("REVIVE", roles=["a"])
    framework.decline(framework.offer(role="a", cpus=4), refuse=FOREVER)
    framework.expect_no_offer()


def test_roles_suppressed_at_subscription_wait_for_update_framework(cluster):
    cluster.start_master()
    framework = Framework(cluster, ["a", "b"]).subscribe(suppressed_roles=["a", "b"])
    cluster.start_agent()
    framework.expect_no_offer()
    assert framework.update(suppressed_roles=["a"]).status == 200
    assert framework.offer(cpus=4).role == "b"


def test_update_framework_rescinds_offers_of_a_dropped_role(cluster, framework):
    offer = framework.offer(cpus=4)
    assert framework.update({"roles": ["ops"], "name": "renamed"}).status == 200
    assert framework.wait("RESCIND")["offer_id"] in offer.ids
    framework.offer(role="ops", cpus=4)
    info = cluster.frameworks()[framework.id]["framework_info"]
    assert (info["name"], info["roles"]) == ("renamed", ["ops"])


def test_update_framework_rejects_immutable_and_inconsistent_changes(cluster):
    cluster.start_master()
    framework = cluster.framework(name="original", principal="alice")
    for change in ({"user": "other"}, {"checkpoint": True}, {"principal": "bob"}, {"roles": ["-"]}):
        assert framework.update(change | {"name": "changed"}).status == 400, change
    assert framework.update(suppressed_roles=["not-mine"]).status == 400
    assert cluster.frameworks()[framework.id]["framework_info"]["name"] == "original"


def test_unanswered_offer_is_rescinded_after_the_offer_timeout(cluster):
    framework = cluster.start(offer_timeout="1secs").framework()
    stale = Offer(framework.wait("OFFERS")["offers"][:1])
    framework.wait("RESCIND", lambda rescind: rescind["offer_id"] in stale.ids)
    task = framework.launch(offer=stale)
    assert framework.status(task, "TASK_LOST")["reason"] == "REASON_INVALID_OFFERS"
    framework.wait("OFFERS")


@pytest.mark.parametrize(
    ("capabilities", "state"), [([], "TASK_LOST"), (["PARTITION_AWARE"], "TASK_DROPPED")]
)
def test_an_offer_can_be_used_only_once(cluster, capabilities, state):
    framework = cluster.start().framework(capabilities=capabilities)
    offer = framework.offer(cpus=4)
    first = framework.start(offer=offer)
    status = framework.status(framework.launch(offer=offer), state)
    assert (status["reason"], status["source"]) == ("REASON_INVALID_OFFERS", "SOURCE_MASTER")
    assert "uuid" not in status
    assert cluster.tasks() == {first: "TASK_RUNNING"}


def test_offers_of_one_agent_can_be_accepted_together(framework, job):
    framework.start(job.command, cpus=2)
    framework.offer(cpus=2)
    job.finish()
    framework.run("true", offer=framework.offer(cpus=4, mem=1024), cpus=4, mem=1024)


def test_offers_of_different_agents_cannot_be_combined(cluster, framework):
    agents = [cluster.agent, cluster.start_agent()]
    parts = [part for agent in agents for part in framework.offer(agent=agent, cpus=4).parts]
    framework.accept(Offer(parts), launch(task_info(agents[0].id, task_id="wide")))
    assert framework.status("wide", "TASK_LOST")["reason"] == "REASON_INVALID_OFFERS"
    for agent in agents:
        framework.offer(agent=agent, cpus=4)


def test_offer_constraints_select_agents_by_attribute(cluster):
    cluster.start_master()
    on_fast_disk_in_rack_one = [
        attribute("rack", text_matches={"regex": "r1.*"}),
        attribute("ssd", exists={}),
    ]
    in_rack_three = [attribute("rack", text_equals={"value": "r3"})]
    framework = cluster.framework()
    wanted = constraints(on_fast_disk_in_rack_one, in_rack_three)
    assert framework.update(offer_constraints=wanted).status == 200
    attributes = ("rack:r1a;ssd:yes", "rack:r3", "rack:r1b", "rack:xr1;ssd:yes")
    agents = [cluster.start_agent(attributes=text) for text in attributes]
    for agent in agents[:2]:
        framework.offer(agent=agent)
    framework.expect_no_offer(lambda offer: offer.agent_id in (agents[2].id, agents[3].id))
    assert framework.update().status == 200
    for agent in agents[2:]:
        framework.offer(agent=agent)


def test_invalid_offer_constraints_are_rejected(cluster):
    cluster.start_master()
    framework = cluster.framework()
    for invalid in (
        constraints([attribute("rack", text_matches={"regex": "("})]),
        constraints([attribute("rack")]),
        constraints([]),
        {"role_constraints": {"not-mine": {"groups": []}}},
    ):
        assert framework.update(offer_constraints=invalid).status == 400, invalid


def test_leftovers_below_min_allocatable_resources_are_not_offered(cluster, job):
    framework = cluster.start(min_allocatable_resources="cpus:2;mem:128|disk:4096").framework()
    framework.start(job.command, offer=framework.offer(cpus=4), cpus=2.5)
    framework.expect_no_offer()
    job.finish()
    framework.offer(cpus=4)


def test_framework_can_set_its_own_minimum_offer_size(cluster):
    minimum = {"quantities": [{"quantities": {"cpus": {"value": 3}}}]}
    cluster.start("cpus:2;mem:512;disk:512")
    framework = cluster.framework(offer_filters={"dev": {"min_allocatable_resources": minimum}})
    framework.offer(agent=cluster.start_agent(), cpus=4)
    framework.expect_no_offer(agent=cluster.agent)


def test_agents_with_gpus_are_offered_only_to_gpu_aware_frameworks(cluster):
    unaware = cluster.start("cpus:4;mem:1024;disk:1024;gpus:2").framework()
    unaware.expect_no_offer()
    assert cluster.framework(capabilities=["GPU_RESOURCES"]).offer(gpus=2).amount("gpus") == 2


def test_offers_held_by_a_disconnected_framework_go_to_others(cluster):
    leaver = cluster.start().framework(failover_timeout=FOREVER)
    leaver.offer(cpus=4)
    other = cluster.framework()
    leaver.disconnect()
    other.offer(cpus=4)
    settles(lambda: cluster.frameworks()[leaver.id].get("offers", []), [])

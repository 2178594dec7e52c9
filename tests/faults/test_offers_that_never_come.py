"""Ways in which a framework with work has been left without offers."""

import pytest

from tests.support.builders import ports, quota
from tests.support.resources import port_set
from tests.support.waiting import FOREVER, eventually


def offers_declined_before_the_workers(worker, idlers, refuse):
    declined = 0
    while not worker.held():
        eventually(lambda: any(framework.held() for framework in (worker, *idlers)))
        for idler in idlers:
            for offer in idler.held():
                idler.decline(offer, refuse)
                declined += 1
        assert declined <= 2 * len(idlers) + 1, "the worker is starving"
    return declined


@pytest.mark.parametrize("refuse", [0, 5])
def test_fifty_idle_decliners_delay_the_largest_framework_by_one_answer(cluster, refuse):
    """As in apache/spark#10924 and marathon#1931."""
    worker = cluster.start().framework(roles=["work"])
    worker.start(cpus=2)
    worker.offer(cpus=2)
    idlers = [cluster.framework(roles=[f"idle{n}"]) for n in range(50)]

    delays = []
    for _ in range(6):
        worker.launch(cpus=0.1, mem=32)
        delays.append(offers_declined_before_the_workers(worker, idlers, refuse))
    assert delays[0] >= len(idlers), "each has the smaller share, and is asked once"
    assert max(delays[1:]) <= 1


def test_a_hoarder_cannot_keep_the_cluster_even_with_default_settings(cluster):
    """As in ngageoint/scale#1516, where the hoarder got each rescinded offer straight back."""
    hoarder = cluster.start(allocation_interval="1secs").framework(roles=["hoarder"])
    hoarder.offer(cpus=4)
    worker = cluster.framework(roles=["worker"])
    worker.start(cpus=4)
    assert hoarder.wait("RESCIND")
    assert not [offer for offer in hoarder.held() if offer.amount("cpus")]


def test_an_offer_trimmed_to_a_quota_leaves_no_useless_remnant_for_long(cluster):
    """MESOS-8935 and MESOS-9324: all the memory and ports went with the one permitted CPU."""
    hold = 2
    cluster.start("cpus:4;mem:4096;disk:1024;ports:[31000-31009]", offer_hold=f"{hold}secs")
    cluster.master.ok("UPDATE_QUOTA", quota_configs=[quota("limited", limits={"cpus": 1})])
    assert cluster.framework(roles=["limited"]).offer().amount("cpus") == 1
    worker = cluster.framework(roles=["worker"])

    def is_usable(offer):
        is_large = offer.amount("cpus") >= 1 and offer.amount("mem") >= 512
        return is_large and 31000 in port_set(offer.resources)

    if not is_usable(remnant := worker.offer()):  # If it were held, it would be taken back too.
        worker.decline(remnant, refuse=FOREVER)
    offers = worker.stream.until(lambda: list(filter(is_usable, worker.held())), timeout=hold + 2)
    assert offers, f"only remnants: {worker.held()}"
    worker.run("true", offer=offers[0], cpus=1, mem=512, extra=[ports(31000, 31000)])


def test_revive_after_the_last_decline_brings_the_offer_back(framework):
    """As in marathon#2181. Each call has a connection of its own."""
    framework.decline(framework.offer(cpus=4), refuse=FOREVER)
    framework.send("REVIVE")
    assert framework.offer(cpus=4)


def test_revive_that_overtakes_a_decline_leaves_its_filter_until_the_next_revive(framework):
    offer = framework.offer(cpus=4)
    framework.send("REVIVE")
    framework.decline(offer, refuse=FOREVER)
    framework.expect_no_offer()
    framework.send("REVIVE")
    assert framework.offer(cpus=4)


def test_reviving_one_role_keeps_the_filters_of_the_others(cluster):
    """MESOS-9856."""
    framework = cluster.start().framework(roles=["a", "b"])
    for _ in range(2):
        framework.decline(framework.offer(cpus=4), refuse=FOREVER)
    framework.send("REVIVE", roles=["a"])
    offer = framework.offer(cpus=4)
    assert offer.role == "a"
    framework.decline(offer, refuse=FOREVER)
    framework.expect_no_offer()


def test_reconfiguring_an_agent_does_not_undo_suppression(cluster, framework):
    """MESOS-9124."""
    offer = framework.offer(cpus=4)
    framework.send("SUPPRESS")
    framework.decline(offer, refuse=FOREVER)

    cluster.agent.restart(attributes="rack:new")
    eventually(lambda: cluster.agent_entry().get("agent_info", {}).get("attributes"))
    cluster.wait_registered(cluster.agent)
    framework.expect_no_offer()

    # The filter, on the other hand, was for the agent as it used to be.
    assert framework.call("UNSUPPRESS").status == 200
    assert framework.offer(cpus=4).parts[0]["attributes"][0]["text"] == {"value": "new"}

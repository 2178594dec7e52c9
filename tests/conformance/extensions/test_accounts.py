"""Offered, allocated, reserved and consumed; quota anywhere in the role tree."""

from tests.support.builders import quota, reserved, scalar, tagged
from tests.support.waiting import FOREVER, settles


def accounts(cluster, role):
    [entry] = [r for r in cluster.master.ok("GET_ACCOUNTS")["roles"] if r["name"] == role]
    names = ("offered", "allocated", "reserved", "consumed")
    return [entry.get(name, {}).get("cpus", {}).get("value", 0) for name in names]


def test_the_four_accounts_follow_a_reservation_and_a_task(cluster):
    framework = cluster.start().framework(roles=["eng/ml"])
    offer = framework.offer(cpus=4)
    assert accounts(cluster, "eng/ml") == [4, 0, 0, 0]

    framework.accept(offer, tagged("RESERVE", resources=[reserved(scalar("cpus", 1), "eng/ml")]))
    offer = framework.offer(lambda o: o.amount("cpus", "eng/ml") == 1, cpus=4)
    assert accounts(cluster, "eng/ml") == [4, 0, 1, 1]

    framework.start(offer=offer, cpus=2)
    offer = framework.offer(cpus=2)
    assert accounts(cluster, "eng/ml") == accounts(cluster, "eng") == [2, 2, 1, 3]

    framework.decline(offer, refuse=FOREVER)
    settles(lambda: accounts(cluster, "eng/ml"), [0, 2, 1, 3])


def test_a_sub_role_obeys_its_own_limit_and_its_parents(cluster):
    cluster.start()
    configs = [quota("eng", limits={"cpus": 3}), quota("eng/ml", limits={"cpus": 1})]
    cluster.master.ok("UPDATE_QUOTA", quota_configs=configs)
    ml = cluster.framework(roles=["eng/ml"])
    offer = ml.offer(cpus=1)
    assert offer.amount("cpus") == 1
    ml.send("SUPPRESS")
    ml.start(offer=offer, cpus=1)
    web = cluster.framework(roles=["eng/web"])
    assert web.offer(cpus=2)
    web.expect_no_offer(cpus=2.001)


def test_children_cannot_be_guaranteed_more_than_their_parent(cluster):
    cluster.start()
    fitting = [quota("eng", guarantees={"cpus": 3}), quota("eng/ml", guarantees={"cpus": 2})]
    cluster.master.ok("UPDATE_QUOTA", quota_configs=fitting)
    response = cluster.master.call(
        "UPDATE_QUOTA", quota_configs=[quota("eng/web", guarantees={"cpus": 2})]
    )
    assert response.status == 400

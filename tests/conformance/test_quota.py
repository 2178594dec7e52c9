"""Quota limits and guarantees."""

from tests.support.builders import quota, reserved, scalar


def set_quota(cluster, *configs, force=False):
    return cluster.master.call("UPDATE_QUOTA", quota_configs=list(configs), force=force).status


def test_limit_caps_offers_and_tasks_together_until_it_is_lifted(cluster):
    cluster.start()
    assert set_quota(cluster, quota("dev", limits={"cpus": 1.5, "mem": 256})) == 200
    framework = cluster.framework()
    offer = framework.offer(cpus=1.5, mem=256)
    assert (offer.amount("cpus"), offer.amount("mem")) == (1.5, 256)
    framework.start(cpus=1)
    framework.offer(cpus=0.5)
    framework.expect_no_offer(cpus=0.501)
    assert set_quota(cluster, quota("dev")) == 200
    framework.offer(cpus=3)


def test_reservations_count_against_the_limit(cluster):
    cluster.start()
    assert cluster.operate("RESERVE_RESOURCES", resources=[reserved(scalar("cpus", 2))]) == 202
    assert set_quota(cluster, quota("dev", limits={"cpus": 3})) == 200
    framework = cluster.framework()
    offer = framework.offer(cpus=3)
    assert (offer.amount("cpus", "dev"), offer.amount("cpus", "*")) == (2, 1)
    framework.expect_no_offer(cpus=3.001)


def test_guarantee_is_held_back_from_other_roles_even_while_unused(cluster):
    cluster.start()
    assert set_quota(cluster, quota("prod", guarantees={"cpus": 3, "mem": 512})) == 200
    other = cluster.framework()
    other.offer(cpus=1, mem=512)
    other.expect_no_offer(lambda offer: offer.amount("cpus") > 1 or offer.amount("mem") > 512)
    cluster.framework(["prod"]).run("true", cpus=3, mem=512)


def test_new_guarantee_rescinds_offers_that_stand_in_its_way(cluster, framework):
    offer = framework.offer(cpus=4)
    entitled = cluster.framework(["prod"])
    assert set_quota(cluster, quota("prod", guarantees={"cpus": 3, "mem": 512})) == 200
    assert framework.wait("RESCIND")["offer_id"] in offer.ids
    entitled.offer(cpus=3, mem=512)


def test_quota_is_reported_until_reset(cluster):
    master = cluster.start().master
    config = quota("dev", guarantees={"cpus": 1}, limits={"cpus": 2, "mem": 512})
    assert set_quota(cluster, config) == 200
    assert master.ok("GET_QUOTA")["status"]["configs"] == [config]
    assert master.get("/quota")["configs"] == [config]
    assert set_quota(cluster, quota("dev")) == 200
    assert master.ok("GET_QUOTA")["status"].get("configs", []) in ([], [quota("dev")])


def test_invalid_quota_is_rejected_together_with_the_rest_of_its_request(cluster):
    cluster.start()
    for invalid in (
        quota("dev", guarantees={"cpus": 2}, limits={"cpus": 1}),
        quota("dev", limits={"cpus": -1}),
        quota("bad role", limits={"cpus": 1}),
    ):
        assert set_quota(cluster, quota("fine", limits={"cpus": 1}), invalid) == 400, invalid
    assert cluster.master.ok("GET_QUOTA")["status"].get("configs", []) == []


def test_force_is_needed_to_overcommit_or_to_limit_below_consumption(cluster, framework):
    task = framework.start(cpus=2)
    for config in (quota("dev", limits={"cpus": 1}), quota("prod", guarantees={"cpus": 100})):
        assert set_quota(cluster, config) == 400
        assert set_quota(cluster, config, force=True) == 200
    assert cluster.tasks() == {task: "TASK_RUNNING"}

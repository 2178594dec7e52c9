"""What /roles and GET_ROLES say each role has."""

from tests.support.builders import ident, quota, reserved, scalar
from tests.support.resources import amount
from tests.support.waiting import FOREVER, settles


def cpus(cluster, name):
    """A role's CPUs as (offered, allocated, reserved, consumed)."""
    role = cluster.roles()[name]
    parts = (role["offered"], role["allocated"], role["reserved"], role["quota"]["consumed"])
    return tuple(part.get("cpus", 0) for part in parts)


def test_cpus_move_from_offered_to_allocated_and_back(cluster, framework, job):
    offer = framework.offer(cpus=4)
    assert cpus(cluster, "dev") == (4, 0, 0, 0)
    framework.start(job.command, offer=offer, cpus=1.5)
    offer = framework.offer(cpus=2.5)
    assert cpus(cluster, "dev") == (2.5, 1.5, 0, 1.5)
    assert cluster.roles()["dev"]["resources"]["cpus"] == 4
    framework.send("SUPPRESS")
    framework.decline(offer)
    settles(lambda: cpus(cluster, "dev"), (0, 1.5, 0, 1.5))
    job.finish()
    settles(lambda: cpus(cluster, "dev"), (0, 0, 0, 0))


def test_reservation_is_consumed_once_whether_used_or_not(cluster):
    cluster.start("cpus:2;cpus(dev):2;mem:1024;disk:1024")
    assert cpus(cluster, "dev") == (0, 0, 2, 2)
    framework = cluster.framework()
    mixed = [reserved(scalar("cpus", 1), kind="STATIC"), scalar("cpus", 0.5), scalar("mem", 64)]
    framework.start(offer=framework.offer(cpus=4), resources=mixed, refuse=FOREVER)
    settles(lambda: cpus(cluster, "dev"), (0, 1.5, 2, 2.5))


def test_parent_role_sums_its_children(cluster):
    cluster.start()
    held = reserved(scalar("cpus", 1), "eng/db")
    assert cluster.operate("RESERVE_RESOURCES", resources=[held]) == 202
    framework = cluster.framework(["eng/web"])
    framework.start(cpus=2)
    framework.offer(cpus=1)
    assert cpus(cluster, "eng/web") == (1, 2, 0, 2)
    assert cpus(cluster, "eng/db") == (0, 0, 1, 1)
    assert cpus(cluster, "eng") == (1, 2, 1, 3)
    assert cluster.roles()["eng"]["frameworks"] == []


def test_role_is_listed_while_it_has_a_framework_weight_or_quota(cluster):
    master = cluster.start_master()
    master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": "weighted", "weight": 2}])
    master.ok("UPDATE_QUOTA", quota_configs=[quota("limited", limits={"cpus": 3})])
    framework = cluster.framework(["used"])
    roles = cluster.roles()
    assert (roles["weighted"]["weight"], roles["used"]["weight"]) == (2, 1)
    assert roles["limited"]["quota"]["limit"] == {"cpus": 3}
    assert roles["used"]["frameworks"] == [framework.id]
    framework.send("TEARDOWN")
    settles(lambda: set(cluster.roles()) - {"*"}, {"weighted", "limited"})


def test_get_roles_adds_offered_and_allocated_resources(cluster, framework):
    framework.start(cpus=1)
    offer = framework.offer(cpus=3)

    def role():
        return next(r for r in cluster.master.ok("GET_ROLES")["roles"] if r["name"] == "dev")

    assert (role()["weight"], role()["frameworks"]) == (1, [ident(framework.id)])
    assert amount(role()["resources"], "cpus") == 4
    framework.decline(offer, refuse=FOREVER)
    settles(lambda: amount(role()["resources"], "cpus"), 1)

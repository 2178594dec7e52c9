"""HTTP basic authentication and ACLs."""

import pytest

from tests.support.builders import ident, quota, reserved, scalar, tagged, with_id
from tests.support.resources import amount
from tests.support.secure import (
    ALICE,
    ANY,
    BOB,
    NONE,
    credentials,
    framework_of,
    only,
    start_secure_master,
)
from tests.support.waiting import settles

WRONG_PASSWORD = ("alice", "guess")


def test_scheduler_api_demands_valid_credentials_on_every_call(cluster):
    start_secure_master(cluster)
    for auth in (None, WRONG_PASSWORD):
        stream = framework_of(cluster, auth).connect()
        assert stream.status == 401
        assert stream.headers["WWW-Authenticate"].startswith("Basic")
    framework = framework_of(cluster, ALICE, principal="alice").subscribe()
    assert framework.call("REVIVE").status == 202
    framework.master = cluster.master.as_user(None)
    assert framework.call("REVIVE").status == 401


def test_framework_is_bound_to_the_principal_that_authenticated(cluster):
    start_secure_master(cluster)
    assert framework_of(cluster, BOB, principal="alice").connect().status == 400
    framework = framework_of(cluster, ALICE).subscribe()
    assert cluster.frameworks()[framework.id]["framework_info"]["principal"] == "alice"
    framework.master = cluster.master.as_user(BOB)
    assert framework.call("TEARDOWN").status == 400


@pytest.mark.parametrize(
    ("flag", "state", "api"),
    [("authenticate_http_readonly", 401, 200), ("authenticate_http_readwrite", 200, 401)],
)
def test_read_only_and_read_write_endpoints_are_guarded_separately(cluster, flag, state, api):
    listed = credentials(cluster)
    master = cluster.start_master(auth=ALICE, credentials=listed, **{flag: True})
    agent = cluster.start_agent(auth=ALICE, http_credentials=listed, **{flag: True})
    for server in (master, agent):
        for auth in (None, WRONG_PASSWORD):
            assert server.as_user(auth).request("GET", "/state").status == state
            assert server.as_user(auth).call("GET_STATE").status == api
        assert server.as_user(BOB).request("GET", "/state").status == 200
        assert server.as_user(BOB).call("GET_STATE").status == 200
        assert server.as_user(None).request("GET", "/health").status == 200


def test_acl_limits_the_roles_a_principal_may_subscribe_to(cluster):
    rules = [
        {"principals": only("alice"), "roles": only("prod")},
        {"principals": NONE, "roles": only("prod")},
    ]
    start_secure_master(cluster, acls={"register_frameworks": rules})
    framework_of(cluster, ALICE, ["prod"], principal="alice").subscribe()
    refused = framework_of(cluster, BOB, ["prod"], principal="bob").connect()
    assert refused.wait("ERROR")["message"]
    allowed = framework_of(cluster, BOB, ["dev"], principal="bob").subscribe()
    assert allowed.update({"roles": ["prod"]}).status == 403


def test_acl_forbids_running_tasks(cluster):
    start_secure_master(cluster, acls={"run_tasks": [{"principals": only("bob"), "users": NONE}]})
    cluster.start_agent()
    bob = framework_of(cluster, BOB, principal="bob").subscribe()
    assert bob.status(bob.launch(), "TASK_ERROR")["reason"] == "REASON_TASK_UNAUTHORIZED"
    bob.send("TEARDOWN")
    framework_of(cluster, ALICE, principal="alice").subscribe().run("true")


def test_acl_governs_reservations_by_operators_and_frameworks(cluster):
    acls = {"reserve_resources": [{"principals": only("bob"), "roles": NONE}]}
    start_secure_master(cluster, acls=acls)
    cluster.start_agent()
    for_alice, for_bob = (reserved(scalar("cpus", 1), principal=p) for p in ("alice", "bob"))

    def reserve(auth, resource):
        call = cluster.master.as_user(auth).call
        return call(
            "RESERVE_RESOURCES", agent_id=ident(cluster.agent.id), resources=[resource]
        ).status

    assert reserve(BOB, for_bob) == 403
    assert reserve(ALICE, for_bob) == 400
    assert reserve(ALICE, for_alice) == 202
    bob = framework_of(cluster, BOB, principal="bob").subscribe()
    bob.accept(bob.offer(cpus=4), with_id(tagged("RESERVE", resources=[for_bob]), "op"))
    assert bob.operation_status("op")["state"] == "OPERATION_ERROR"
    assert amount(cluster.total(), "cpus", "dev") == 1


def test_non_permissive_acls_deny_whatever_no_rule_allows(cluster):
    acls = {"permissive": False, "update_quotas": [{"principals": only("alice"), "roles": ANY}]}
    master = start_secure_master(cluster, acls=acls)
    configs = [quota("dev", limits={"cpus": 1})]
    assert master.as_user(ALICE).call("UPDATE_QUOTA", quota_configs=configs).status == 200
    assert master.as_user(BOB).call("UPDATE_QUOTA", quota_configs=configs).status == 403
    weights = [{"role": "dev", "weight": 2}]
    assert master.as_user(ALICE).call("UPDATE_WEIGHTS", weight_infos=weights).status == 403


def test_acls_hide_frameworks_and_protect_them_from_teardown(cluster):
    acls = {
        "view_frameworks": [{"principals": only("bob"), "users": NONE}],
        "teardown_frameworks": [{"principals": only("bob"), "framework_principals": NONE}],
    }
    master = start_secure_master(cluster, acls=acls)
    framework = framework_of(cluster, ALICE, principal="alice").subscribe()
    assert master.as_user(BOB).request("GET", "/state").json()["frameworks"] == []
    assert master.as_user(BOB).ok("GET_FRAMEWORKS").get("frameworks", []) == []
    assert master.as_user(BOB).call("TEARDOWN", framework_id=ident(framework.id)).status == 403
    assert list(cluster.frameworks()) == [framework.id]
    assert master.as_user(ALICE).call("TEARDOWN", framework_id=ident(framework.id)).status == 200
    settles(cluster.frameworks, {})

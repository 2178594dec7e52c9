"""What Mesos refuses is refused, with its status."""

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.net.http_server.messages import http_status
from tests.master.world import World
from tests.support.builders import b64, ident, launch, reserved, scalar, scalars, volume

DISK = reserved(scalar("disk", 64), "a", "STATIC")


@pytest.fixture
def world():
    world = World()
    world.agent("cpus:4;mem:1024;disk(a):64")
    return world


def refusal(world, kind, **body):
    with pytest.raises(Refusal) as caught:
        world.operate(kind, agent_id=ident(world.agents[0].id), **body)
    return http_status(caught.value.code), str(caught.value)


def test_destroying_a_volume_that_does_not_exist_is_a_bad_request(world):
    status, text = refusal(world, "DESTROY_VOLUMES", volumes=[volume(DISK, "absent")])
    assert (status, "'absent'" in text) == (400, True)


def test_an_operator_cannot_reserve_with_allocation_info(world):
    stamped = reserved(scalar("cpus", 1, allocation_info={"role": "a"}), "a")
    status, text = refusal(world, "RESERVE_RESOURCES", resources=[stamped])
    assert (status, "allocation_info" in text) == (400, True)


@pytest.mark.parametrize(
    ("guarantee", "expected"),
    [
        ([], 400),
        ([scalar("cpus", 1), scalar("cpus", 1)], 400),
        ([scalar("cpus", -1)], 400),
        ([reserved(scalar("cpus", 1))], 400),
        ([scalar("cpus", 5)], 409),
    ],
)
def test_set_quota_refuses_a_bad_guarantee(world, guarantee, expected):
    request = {"role": "a", "guarantee": guarantee}
    assert refusal(world, "SET_QUOTA", quota_request=request)[0] == expected
    assert world.ledger.roles.quotas == {}


def test_set_quota_is_also_a_limit_until_remove_quota(world):
    framework = world.framework("b")
    request = {"role": "b", "guarantee": scalars(cpus=1)}
    assert world.operate("SET_QUOTA", quota_request=request) == [None]
    assert framework.amount("cpus") == 1
    assert refusal(world, "SET_QUOTA", quota_request=request)[0] == 400
    assert world.operate("REMOVE_QUOTA", role="b") == [None]
    assert framework.amount("cpus") == 4
    assert refusal(world, "REMOVE_QUOTA", role="b")[0] == 400


def test_a_parent_keeps_the_quota_that_its_children_need(world):
    world.quota("a", {"cpus": 2})
    world.quota("a/b", {"cpus": 1})
    assert refusal(world, "REMOVE_QUOTA", role="a")[0] == 400
    assert list(world.ledger.roles.quotas) == ["a", "a/b"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"resources": [volume(DISK, shared={})]}, "shared"), ({"type": "UNKNOWN"}, "CUSTOM")],
)
def test_an_invalid_executor_is_a_task_error(world, fields, cause):
    volumes = [volume(DISK, shared={})]
    world.operate("CREATE_VOLUMES", agent_id=ident(world.agents[0].id), volumes=volumes)
    framework = world.framework("a")
    executor = {"executor_id": ident("e"), "command": {"value": "work"}} | fields
    (offer,) = framework.held()
    framework.answer([offer], launch(framework.task(offer, scalars(cpus=1), executor=executor)))
    (status,) = framework.statuses.values()
    assert (status.state, cause in (status.message or "")) == ("TASK_ERROR", True)


def test_an_operation_status_is_acknowledged_with_its_agent(world):
    with pytest.raises(Refusal, match="agent_id"):
        world.framework("a").call(
            "ACKNOWLEDGE_OPERATION_STATUS", uuid=b64(bytes(16)), operation_id=ident("op")
        )


@pytest.mark.parametrize(("role", "rescinds"), [("a", True), ("a/b", True), ("a/b/c", False)])
def test_a_new_weight_rescinds_offers_only_if_a_framework_is_under_it(world, role, rescinds):
    framework = world.framework("a/b")
    world.operate("UPDATE_WEIGHTS", weight_infos=[{"role": role, "weight": 2}])
    assert any(event.rescind for event in framework.events) == rescinds


def test_a_call_of_the_type_unknown_is_not_implemented(cluster):
    master = cluster.start_master()
    assert master.call("UNKNOWN").status == cluster.framework().call("UNKNOWN").status == 501
    assert master.call("FROM_THE_FUTURE").status == 400

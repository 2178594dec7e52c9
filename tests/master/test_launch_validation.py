"""Commands, checks and task groups that are refused, each with its cause."""

import pytest

from tests.master.world import World, want
from tests.support.builders import b64, ident, launch, scalars, tagged

POD = {
    "type": "DEFAULT",
    "executor_id": ident("pod"),
    "resources": scalars(cpus=0.1, mem=32, disk=1),
}
OWN_CGROUPS = {"type": "MESOS", "linux_info": {"share_cgroups": False}}


@pytest.fixture
def framework():
    world = World(preemption="on", preemption_grace=1)
    world.agent("cpus:4;mem:1024;disk:64")
    return world.framework("a")


def variable(**fields):
    return {"command": {"value": "x", "environment": {"variables": [{"name": "V", **fields}]}}}


def secret(data):
    return {"type": "VALUE", "value": {"data": b64(data)}}


def launch_group(framework, executor, *members):
    (offer,) = framework.held()
    tasks = [framework.task(offer, scalars(cpus=1, mem=64)) | fields for fields in members]
    group = tagged("LAUNCH_GROUP", executor=executor, task_group={"tasks": tasks})
    framework.answer([offer], group)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"command": {"value": "x", "uris": [{"value": " "}]}}, "empty value"),
        ({"command": {"value": "x", "uris": [{"value": "a", "output_file": "../b"}]}}, "inside"),
        ({"command": {"value": "x", "working_directory": "a\0"}}, "NUL"),
        ({"command": {"shell": False}}, "command.value is missing"),
        (variable(value="/out", sandbox_directory=True), "inside the sandbox"),
        (variable(type="SECRET", value="x"), "needs a secret and no value"),
        (variable(secret=secret(b"x")), "the type SECRET"),
        (variable(type="SECRET", secret=secret(b"\0")), "NUL"),
        (variable(type="SECRET", secret={"type": "REFERENCE"}), "REFERENCE secrets are not"),
        ({"health_check": {}}, "health_check.type"),
        ({"health_check": {"type": "HTTP"}}, "health_check.http is needed"),
        ({"health_check": {"type": "HTTP", "http": {"port": 1, "scheme": "ftp"}}}, "scheme"),
        ({"check": {"type": "HTTP", "http": {"port": 1, "path": "/\r\nA: b"}}}, "one line"),
        ({"check": {"type": "TCP", "tcp": {"port": 65536}}}, "check.tcp.port"),
        ({"check": {"type": "TCP", "tcp": {"port": 1}, "delay_seconds": -1}}, "delay_seconds"),
        ({"check": {"type": "COMMAND", "command": {"command": {}}}}, "value is missing"),
        ({"executor": POD}, "use LAUNCH_GROUP"),
    ],
)
def test_an_invalid_task_is_an_error_with_its_cause(framework, fields, cause):
    (offer,) = framework.held()
    framework.answer([offer], launch(framework.task(offer, scalars(cpus=1), **fields)))
    (status,) = framework.statuses.values()
    assert status.state == "TASK_ERROR"
    assert cause in status.message


@pytest.mark.parametrize(
    ("executor", "members", "cause"),
    [
        ({"command": {"value": "x"}}, [{}], "no command"),
        ({"resources": scalars(cpus=1, mem=32)}, [{}], "some disk"),
        ({}, [{"task_id": ident("same")}] * 2, "an id of its own"),
        ({}, [{"executor": POD | {"name": "other"}}], "the group's"),
        ({}, [{"gang_id": "a"}, {"gang_id": "b"}], "same gang_id"),
        ({}, [{"limits": {"cpus": {"value": 2}}}], "share_cgroups to be false"),
        ({}, [{}, {"container": OWN_CGROUPS}], "same for all"),
        ({}, [{}] * 4, "left of the offer"),
    ],
)
def test_an_invalid_group_is_refused_whole_and_holds_nothing(framework, executor, members, cause):
    launch_group(framework, POD | executor, *members)
    for status in framework.statuses.values():
        assert status.reason == "REASON_TASK_GROUP_INVALID"
        assert cause in status.message
    assert framework.statuses
    assert framework.world.ledger.roles.root.allocated == {}


def test_a_group_is_one_victim_also_after_a_restart(framework):
    world = framework.world
    launch_group(framework, POD, {}, {}, {})
    world.quota("b", {"cpus": 1})
    world.restart()
    world.agents[0].connect()
    world.framework("b", capabilities=["DEMAND_DRIVEN"]).request(want(cpus=1))
    world.advance(5)
    assert sorted(world.preempted()) == sorted(framework.statuses)
    assert len(world.preempted()) == 3

"""Only MULTI_ROLE frameworks see allocation_info."""

import json

import pytest

from tests.support.builders import ROLE, launch, scalar, tagged, task_info
from tests.support.workloads import Executor


def stamped(message):
    return "allocation_info" in json.dumps(message)


def test_a_single_role_framework_never_sees_it(cluster):
    framework = cluster.start().framework(base=())
    framework.run("true")
    assert not stamped(framework.stream.events)


def test_nor_does_it_after_a_reservation(cluster):
    framework = cluster.start().framework(base=())
    cpus = scalar("cpus", 1, role=ROLE, reservation={})
    reserve = tagged("RESERVE", resources=[cpus]) | {"id": {"value": "reserve"}}
    framework.accept(framework.offer(cpus=4), reserve)
    assert framework.operation_status("reserve")["state"] == "OPERATION_FINISHED"
    framework.run("true")
    assert not stamped(framework.stream.events)


def test_nor_does_its_executor(cluster):
    executor = Executor(cluster.start().framework(base=()))
    executor.start()
    assert not stamped([executor.wait("SUBSCRIBED"), executor.wait("LAUNCH")])


def test_a_multi_role_framework_sees_it_on_the_offer_and_on_each_resource(framework):
    offer = framework.offer()
    assert offer.role == ROLE
    assert all(resource["allocation_info"] == {"role": ROLE} for resource in offer.resources)


@pytest.mark.parametrize("stamp", [{}, {"allocation_info": {"role": ROLE}}])
def test_a_single_role_framework_may_launch_with_or_without_it(cluster, stamp):
    framework = cluster.start().framework(base=())
    offer = framework.offer(cpus=1)
    task = task_info(offer.agent_id, "true", task_id="t")
    task["resources"] = [resource | stamp for resource in task["resources"]]
    framework.accept(offer, launch(task))
    assert framework.status("t", "TASK_FINISHED")


def test_it_appears_once_the_framework_opts_in(cluster):
    framework = cluster.start().framework(base=(), failover_timeout=60)
    assert not stamped(framework.offer().parts)
    framework.disconnect()
    del framework.info["role"]
    framework.info |= {"roles": [ROLE], "capabilities": [{"type": "MULTI_ROLE"}]}
    assert framework.subscribe().offer().role == ROLE

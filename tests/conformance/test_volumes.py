"""Persistent volumes: their life cycle, sharing and resizing."""

import pytest

from tests.support.builders import launch, reserved, scalar, tagged, task_info, volume, with_id
from tests.support.resources import amount, volumes
from tests.support.waiting import settles


def disk(size, role="dev"):
    return reserved(scalar("disk", size), role)


def create(*made):
    return tagged("CREATE", volumes=list(made))


def destroy(*made):
    return tagged("DESTROY", volumes=list(made))


def grow(target, addition):
    return tagged("GROW_VOLUME", volume=target, addition=addition)


def shrink(target, size):
    return tagged("SHRINK_VOLUME", volume=target, subtract={"value": size})


VOLUME = volume(disk(100))
SHARED = volume(disk(100), "common", shared={})


@pytest.fixture
def owner(cluster):
    """A framework whose role has 500 MB of the agent's disk reserved."""
    cluster.start()
    assert cluster.operate("RESERVE_RESOURCES", resources=[disk(500)]) == 202
    return cluster.framework(capabilities=["SHARED_RESOURCES"])


def everything(framework):
    return framework.offer(cpus=4, mem=1024, disk=1024)


def apply(framework, operation):
    """Apply one operation to the whole agent; return its final state."""
    name = f"op-{len(framework.stream.events)}"
    framework.accept(everything(framework), with_id(operation, name))
    return framework.operation_status(name)["state"].removeprefix("OPERATION_")


def run_on(framework, made, command):
    framework.run(command, offer=everything(framework), extra=[made])


def test_data_outlives_the_task_and_the_framework_that_wrote_it(cluster, framework):
    offer = everything(framework)
    writer = task_info(offer.agent_id, "echo kept > data/file", task_id="writer", extra=[VOLUME])
    reserve = tagged("RESERVE", resources=[disk(100)])
    framework.accept(offer, reserve, create(VOLUME), launch(writer))
    framework.status("writer", "TASK_FINISHED")
    framework.send("TEARDOWN")
    heir = cluster.framework()
    (offered,) = [r for r in everything(heir).resources if "disk" in r]
    assert offered["disk"] == VOLUME["disk"]
    run_on(heir, VOLUME, "grep kept data/file")


def test_destroy_erases_the_data_and_keeps_the_reservation(owner):
    assert apply(owner, create(VOLUME)) == "FINISHED"
    run_on(owner, VOLUME, "touch data/file")
    assert apply(owner, destroy(VOLUME)) == "FINISHED"
    offer = everything(owner)
    assert (offer.volumes, offer.amount("disk", "dev")) == ({}, 500)
    assert apply(owner, create(VOLUME)) == "FINISHED"
    run_on(owner, VOLUME, "test -d data && test ! -e data/file")


def test_invalid_volume_operations_report_an_error(owner):
    assert apply(owner, create(VOLUME)) == "FINISHED"
    cases = {
        "unreserved disk": create(volume(scalar("disk", 10), "other")),
        "duplicate id": create(volume(disk(10))),
        "too large": create(volume(disk(450), "other")),
        "slash in the id": create(volume(disk(10), "a/b")),
        "unknown volume": destroy(volume(disk(100), "other")),
        "unreserving a volume": tagged("UNRESERVE", resources=[VOLUME]),
    }
    assert {why: apply(owner, op) for why, op in cases.items()} == dict.fromkeys(cases, "ERROR")
    assert everything(owner).volumes == {"vol": 100}


def test_volume_in_use_is_neither_offered_nor_destroyable(cluster, owner, job):
    assert apply(owner, create(VOLUME)) == "FINISHED"
    owner.start(job.command, offer=everything(owner), extra=[VOLUME])
    owner.expect_no_offer(lambda offer: offer.volumes)
    assert cluster.operate("DESTROY_VOLUMES", volumes=[VOLUME]) == 400
    job.finish()
    assert everything(owner).volumes == {"vol": 100}
    assert cluster.operate("DESTROY_VOLUMES", volumes=[VOLUME]) == 202
    settles(lambda: volumes(cluster.total()), {})


def test_shared_volume_serves_several_tasks_at_once(cluster, owner):
    assert apply(owner, create(SHARED)) == "FINISHED"
    wait = "until [ -e data/signal ]; do sleep 0.1; done"
    waiter = owner.start(wait, offer=everything(owner), extra=[SHARED])
    assert cluster.operate("DESTROY_VOLUMES", volumes=[SHARED]) == 400
    offer = owner.offer(lambda offer: offer.volumes, cpus=1)
    owner.run("touch data/signal", offer=offer, extra=[SHARED])
    owner.status(waiter, "TASK_FINISHED")


def test_shared_volumes_need_the_capability(cluster):
    cluster.start()
    assert cluster.operate("RESERVE_RESOURCES", resources=[disk(500)]) == 202
    assert cluster.operate("CREATE_VOLUMES", volumes=[SHARED]) == 202
    framework = cluster.framework()
    offer = framework.offer(cpus=4, disk=924)
    framework.expect_no_offer(lambda offer: offer.volumes)
    framework.accept(offer, with_id(create(volume(disk(10), "mine", shared={})), "op"))
    assert framework.operation_status("op")["state"] == "OPERATION_ERROR"


def test_framework_grows_and_shrinks_a_volume_without_losing_data(owner):
    assert apply(owner, create(VOLUME)) == "FINISHED"
    run_on(owner, VOLUME, "echo kept > data/file")
    assert apply(owner, grow(VOLUME, disk(400))) == "FINISHED"
    assert everything(owner).volumes == {"vol": 500}
    assert apply(owner, shrink(volume(disk(500)), 450)) == "FINISHED"
    offer = everything(owner)
    assert (offer.volumes, offer.amount("disk", "dev")) == ({"vol": 50}, 500)
    run_on(owner, volume(disk(50)), "grep kept data/file")


def test_invalid_resizes_by_a_framework_report_an_error(owner):
    assert apply(owner, create(VOLUME)) == "FINISHED"
    cases = {
        "grow by nothing": grow(VOLUME, disk(0)),
        "grow beyond the reservation": grow(VOLUME, disk(401)),
        "grow with unreserved disk": grow(VOLUME, scalar("disk", 10)),
        "grow plain disk": grow(disk(100), disk(10)),
        "grow with a stale size": grow(volume(disk(90)), disk(10)),
        "shrink by nothing": shrink(VOLUME, 0),
        "shrink to nothing": shrink(VOLUME, 100),
        "shrink plain disk": shrink(disk(100), 10),
    }
    assert {why: apply(owner, op) for why, op in cases.items()} == dict.fromkeys(cases, "ERROR")
    assert everything(owner).volumes == {"vol": 100}


@pytest.mark.parametrize(
    ("resize", "size"),
    [(grow(VOLUME, disk(50)), 150), (shrink(VOLUME, 50), 50)],
    ids=["grow", "shrink"],
)
def test_resized_volume_cannot_be_used_later_in_the_same_accept(owner, resize, size):
    offer = everything(owner)
    task = task_info(offer.agent_id, task_id="early", extra=[volume(disk(size))])
    owner.accept(offer, create(VOLUME), resize, launch(task))
    assert owner.status("early", "TASK_ERROR")["reason"] == "REASON_TASK_INVALID"
    owner.offer(lambda offer: offer.volumes == {"vol": size})


def test_operator_creates_grows_and_shrinks_a_volume(cluster, owner):
    steps = [
        ("CREATE_VOLUMES", {"volumes": [VOLUME]}, 100),
        ("GROW_VOLUME", {"volume": VOLUME, "addition": disk(100)}, 200),
        ("SHRINK_VOLUME", {"volume": volume(disk(200)), "subtract": {"value": 170}}, 30),
    ]
    for kind, body, size in steps:
        offer = everything(owner)
        assert cluster.operate(kind, **body) == 202
        owner.wait("RESCIND", lambda rescind, ids=offer.ids: rescind["offer_id"] in ids)
        owner.send("REVIVE")
        owner.offer(lambda offer, size=size: offer.volumes == {"vol": size})
    assert amount(cluster.total(), "disk", "dev") == 500


def test_invalid_resizes_by_an_operator_are_bad_requests_or_conflicts(cluster):
    operate = cluster.start().operate
    assert operate("RESERVE_RESOURCES", resources=[disk(500)]) == 202
    assert operate("CREATE_VOLUMES", volumes=[VOLUME, SHARED]) == 202
    assert operate("GROW_VOLUME", volume=VOLUME, addition=disk(10, "other")) == 400
    assert operate("GROW_VOLUME", volume=SHARED, addition=disk(10)) == 400
    assert operate("GROW_VOLUME", volume=VOLUME, addition=disk(301)) == 409
    assert operate("SHRINK_VOLUME", volume=VOLUME, subtract={"value": 100}) == 400
    assert operate("SHRINK_VOLUME", volume=SHARED, subtract={"value": 10}) == 400
    assert operate("SHRINK_VOLUME", volume=volume(disk(100), "x"), subtract={"value": 10}) == 409
    assert cluster.master.call("GROW_VOLUME", volume=VOLUME, addition=disk(10)).status == 400
    assert volumes(cluster.total()) == {"vol": 100, "common": 100}

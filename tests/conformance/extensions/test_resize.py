"""Resizing by target, confirmed by the agent, and never at the cost of data."""

import pytest

from tests.support.builders import ident, reserved, scalar, tagged, volume
from tests.support.waiting import FOREVER


def disk(size):
    return reserved(scalar("disk", size))


def sized(size):
    return volume(disk(size))


def resize(kind, **body):
    return tagged(kind, volume=sized(64), **body) | {"id": ident("resize")}


def offer_with(framework, size):
    return framework.offer(lambda o: o.volumes == {"vol": size}, cpus=4, disk=1024)


@pytest.fixture
def owner(cluster):
    """A framework with 256 MB reserved, of which 64 MB are a volume that holds 8 MB."""
    framework = cluster.start().framework(checkpoint=True, failover_timeout=FOREVER)
    framework.accept(
        framework.offer(disk=1024),
        tagged("RESERVE", resources=[disk(256)]),
        tagged("CREATE", volumes=[sized(64)]),
    )
    fill = "head -c 8388608 /dev/urandom > data/blob && md5sum data/blob > data/sum"
    framework.run(fill, offer=offer_with(framework, 64), extra=[sized(64)])
    return framework


def assert_intact(framework, size):
    offer = offer_with(framework, size)
    assert offer.amount("disk", "dev") == 256
    framework.run("md5sum -c data/sum", offer=offer, extra=[sized(size)])


@pytest.mark.parametrize(("kind", "size"), [("GROW_VOLUME", 200), ("SHRINK_VOLUME", 16)])
def test_a_target_gives_the_new_size(owner, kind, size):
    owner.accept(offer_with(owner, 64), resize(kind, target=sized(size)))
    assert owner.operation_status("resize")["state"] == "OPERATION_FINISHED"
    assert_intact(owner, size)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"target": sized(16), "subtract": {"value": 48}},
        {"target": sized(100)},
        {"target": volume(disk(16), name="other")},
    ],
)
def test_an_unclear_shrink_is_an_error(owner, body):
    offer = offer_with(owner, 64)
    operations = [resize("SHRINK_VOLUME", **body)]
    filters = {"refuse_seconds": 0}
    response = owner.call("ACCEPT", offer_ids=offer.ids, operations=operations, filters=filters)
    assert response.status == 202
    assert owner.operation_status("resize")["state"] == "OPERATION_ERROR"


def test_a_volume_is_not_shrunk_below_what_it_holds(owner):
    owner.accept(offer_with(owner, 64), resize("SHRINK_VOLUME", subtract={"value": 60}))
    assert owner.operation_status("resize")["state"] == "OPERATION_FAILED"
    assert_intact(owner, 64)


def test_the_operator_is_refused_too(cluster, owner):
    offer = offer_with(owner, 64)
    response = cluster.master.call(
        "SHRINK_VOLUME", agent_id=ident(cluster.agent.id), volume=sized(64), subtract={"value": 60}
    )
    assert response.status == 409
    owner.wait("RESCIND", lambda rescind: rescind["offer_id"] in offer.ids)
    assert_intact(owner, 64)


def test_the_volume_is_withheld_until_the_agent_confirms(cluster, owner):
    offer = offer_with(owner, 64)
    cluster.agent.pause()
    owner.accept(offer, resize("GROW_VOLUME", addition=disk(64)))
    owner.expect_no_offer(lambda o: o.volumes)
    cluster.agent.resume()
    assert_intact(owner, 128)


def test_the_new_size_survives_a_crash_of_both_servers(cluster, owner):
    owner.accept(offer_with(owner, 64), resize("SHRINK_VOLUME", target=sized(32)))
    assert owner.operation_status("resize")["state"] == "OPERATION_FINISHED"
    cluster.agent.kill()
    cluster.master.restart()
    cluster.agent.start()
    cluster.wait_registered(cluster.agent)
    assert_intact(owner.subscribe(), 32)

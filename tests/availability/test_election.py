"""What keeps a master from leading, and what it does when ZooKeeper fails it."""

import contextlib
import json
import shutil

import pytest

from runrig._internal.net.address import parse_zookeeper
from tests.availability.quotas import limits, set_limit
from tests.cli.program import runrig
from tests.support.builders import reserved, scalar, volume
from tests.support.resources import volumes
from tests.support.transport import HOST, SCHEDULER, send
from tests.support.waiting import DEADLINE, eventually, settles
from tests.support.zookeeper import Ensemble, leads, running_zookeeper, shares_zookeeper

pytestmark = shares_zookeeper

DISK = reserved(scalar("disk", 100))
VOLUME = volume(DISK)
MESOS = json.dumps({"id": "x", "ip": 1, "port": 1, "address": {"ip": HOST, "port": 1}}).encode()


def refusal(ensemble, work_dir="refused"):
    flags = (f"--zk={ensemble.url}", "--port=0", f"--work_dir={ensemble.root / work_dir}")
    result = runrig("master", *flags)
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def test_a_master_of_mesos_in_the_same_path_is_noticed(ensemble, zookeeper):
    leader, path = ensemble.start_masters(1), parse_zookeeper(ensemble.url).path
    with zookeeper.client() as mesos:
        mesos.create(f"{path}/json.info_", MESOS, ephemeral=True, sequence=True)
        eventually(lambda: "a master that is not Runrig's" in leader.log.read_text())
        assert leads(leader)
        assert "in use by another process" in refusal(ensemble, leader.name)
        assert "stop Mesos's masters" in refusal(ensemble)


def test_a_store_from_a_newer_release_is_refused_and_untouched(ensemble, zookeeper):
    set_limit(ensemble.start_masters(1), "dev", 1)
    ensemble.master.process.terminate()
    ensemble.master.process.wait(DEADLINE)
    head = f"{parse_zookeeper(ensemble.url).path}/log_replicas/runrig"
    with zookeeper.client() as client:
        client.set(head, client.get(head)[0].replace(b'"format":1', b'"format":2'))
        before = client.get(head)
        assert f"{ensemble.url} has format 2, from a newer release" in refusal(ensemble)
        assert client.get(head) == before


def make_a_volume_with_data(cluster):
    assert cluster.operate("RESERVE_RESOURCES", resources=[DISK]) == 202
    assert cluster.operate("CREATE_VOLUMES", volumes=[VOLUME]) == 202
    use_the_volume(cluster, "echo kept > data/file")


def use_the_volume(cluster, command):
    framework = cluster.framework()
    framework.run(command, offer=framework.offer(lambda offer: offer.volumes), extra=[VOLUME])
    framework.send("TEARDOWN")


def check_the_volume_is_back(cluster):
    cluster.wait_registered(cluster.agent)
    assert volumes(cluster.total()).keys() == {"vol"}
    use_the_volume(cluster, "grep kept data/file")
    settles(lambda: cluster.operate("DESTROY_VOLUMES", volumes=[VOLUME]), 202)
    assert cluster.operate("CREATE_VOLUMES", volumes=[VOLUME]) == 202


def test_volumes_outlive_a_wiped_master(cluster):
    make_a_volume_with_data(cluster.start())
    cluster.master.kill()
    shutil.rmtree(cluster.master.work_dir)
    cluster.master.start()
    check_the_volume_is_back(cluster)


@pytest.fixture
def own_zookeeper(request, tmp_path_factory):
    with (
        running_zookeeper(tmp_path_factory.mktemp("zookeeper")) as zookeeper,
        contextlib.closing(
            Ensemble(tmp_path_factory.mktemp("cluster"), zookeeper.start().new_url())
        ) as request.node.cluster,
    ):
        yield zookeeper, request.node.cluster


def test_a_leader_steps_down_without_zookeeper_and_volumes_outlive_a_rebuilt_one(own_zookeeper):
    zookeeper, ensemble = own_zookeeper
    leader = ensemble.start_masters(1)
    ensemble.start_agent()
    make_a_volume_with_data(ensemble)
    set_limit(leader, "other", 1)

    zookeeper.kill()
    settles(lambda: leader.call("GET_QUOTA").status if not leads(leader) else None, 503)
    zookeeper.start()
    assert limits(ensemble.await_leader()) == {"other": 1}

    # The agent has to learn a new address from a ZooKeeper that knows less than the last.
    leader.kill()
    zookeeper.wipe()
    zookeeper.start()
    assert limits(ensemble.start_masters(1)) == {}
    check_the_volume_is_back(ensemble)


def test_a_scheduler_is_not_sent_back_to_a_leader_that_has_just_gone(ensemble):
    old = ensemble.start_masters(2)
    (standby,) = (each for each in ensemble.masters if each is not old)
    assert standby.request("POST", SCHEDULER, {}).status == 307
    standby.pause()
    old.process.terminate()
    old.process.wait()
    with contextlib.closing(send(standby.port, "POST", SCHEDULER, {}, {}, None)) as connection:
        standby.resume()
        assert connection.getresponse().status in (400, 503)

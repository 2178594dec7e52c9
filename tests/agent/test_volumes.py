"""Persistent volumes on a real disk, and through crashes."""

import hashlib
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.support import server
from tests.support.builders import launch, reserved, scalar, tagged, task_info, volume, with_id
from tests.support.resources import amount, volumes
from tests.support.waiting import DEADLINE, FOREVER, eventually, settles
from tests.support.workloads import Executor


def disk(size):
    return reserved(scalar("disk", size))


def sized(size, **fields):
    return volume(disk(size), **fields)


def directory(cluster):
    return cluster.agent.work_dir / "volumes/roles/dev/vol"


def checksum(cluster):
    return hashlib.sha256((directory(cluster) / "blob").read_bytes()).digest()


def offer_with(framework, size):
    return framework.offer(lambda offer: offer.volumes == {"vol": size}, cpus=4, disk=1024)


def on_agent(cluster):
    return volumes(cluster.agent.get("/state")["reserved_resources_full"]["dev"])


def restart(cluster, **flags):
    cluster.agent.kill()
    eventually(lambda: not cluster.agent_entry().get("active"))
    cluster.agent.start(**flags)
    cluster.wait_registered(cluster.agent)


def restart_to_crash(cluster, step, moment):
    wrapper = (sys.executable, str(Path(__file__).with_name("crash.py")), step, moment)
    with mock.patch.object(server, "RUNRIG", wrapper):
        restart(cluster)


@pytest.fixture
def owner(cluster):
    """A framework with 256 MB reserved, of which 64 MB are a volume that holds 8 MB."""
    framework = cluster.start().framework(checkpoint=True, failover_timeout=FOREVER)
    offer = framework.offer(disk=1024)
    fill = "head -c 8388608 /dev/urandom > data/blob"
    framework.accept(
        offer,
        tagged("RESERVE", resources=[disk(256)]),
        tagged("CREATE", volumes=[sized(64)]),
        launch(task_info(offer.agent_id, fill, task_id="fill", extra=[sized(64)])),
    )
    framework.status("fill", "TASK_FINISHED")
    return framework


@pytest.mark.parametrize(("kind", "target"), [("GROW_VOLUME", 200), ("SHRINK_VOLUME", 16)])
@pytest.mark.parametrize(
    ("step", "moment", "resized"),
    [
        ("resize", "before", False),
        ("resize", "after", False),
        ("commit", "before", False),
        ("commit", "after", True),
        ("report", "before", True),
        ("report", "after", True),
    ],
)
def test_crashes_in_a_resize_leave_one_size_and_all_data(
    cluster, owner, kind, target, step, moment, resized
):
    before, size = checksum(cluster), target if resized else 64
    restart_to_crash(cluster, step, moment)
    owner.auto_ack = False
    resize = tagged(kind, volume=sized(64), target=sized(target))
    owner.accept(offer_with(owner, 64), with_id(resize, "resize"))
    assert cluster.agent.process.wait(DEADLINE) == -signal.SIGKILL
    cluster.master.restart()
    restart(cluster)
    assert on_agent(cluster) == volumes(cluster.total()) == {"vol": size}
    assert amount(cluster.total(), "disk", "dev") == 256
    assert checksum(cluster) == before
    owner.auto_ack = True
    owner.subscribe().run("test -s data/blob", offer=offer_with(owner, size), extra=[sized(size)])
    if resized:
        assert owner.operation_status("resize")["state"] == "OPERATION_FINISHED"


@pytest.mark.parametrize(("moment", "size"), [("before", 64), ("after", 16)])
def test_a_master_that_stays_up_learns_how_an_interrupted_resize_ended(
    cluster, owner, moment, size
):
    restart_to_crash(cluster, "commit", moment)
    offer_with(owner, 64)
    assert cluster.operate("SHRINK_VOLUME", volume=sized(64), target=sized(16)) == 503
    restart(cluster)
    assert on_agent(cluster) == volumes(cluster.total()) == {"vol": size}
    owner.send("REVIVE")
    offer_with(owner, size)


@pytest.mark.parametrize(
    ("step", "moment", "destroyed"),
    [("commit", "before", False), ("commit", "after", True), ("erase", "after", True)],
)
def test_a_crash_in_destroy_leaves_the_whole_volume_or_none(
    cluster, owner, step, moment, destroyed
):
    before = checksum(cluster)
    restart_to_crash(cluster, step, moment)
    owner.accept(offer_with(owner, 64), tagged("DESTROY", volumes=[sized(64)]))
    assert cluster.agent.process.wait(DEADLINE) == -signal.SIGKILL
    restart(cluster)
    assert on_agent(cluster) == volumes(cluster.total()) == ({} if destroyed else {"vol": 64})
    if not destroyed:
        assert checksum(cluster) == before
        return
    owner.accept(owner.offer(disk=1024), tagged("CREATE", volumes=[sized(64)]))
    command = "test ! -e data/blob && touch data/new"
    owner.run(command, offer=offer_with(owner, 64), extra=[sized(64)])
    restart(cluster)
    owner.run("test -e data/new", offer=offer_with(owner, 64), extra=[sized(64)])


def test_a_refused_shrink_gives_both_sizes(owner):
    shrink = tagged("SHRINK_VOLUME", volume=sized(64), target=sized(4))
    owner.accept(offer_with(owner, 64), with_id(shrink, "shrink"))
    message = owner.operation_status("shrink")["message"]
    assert message.startswith("Volume 'vol' holds 8")
    assert message.endswith("cannot shrink to 4 MB")


def test_fewer_resources_are_refused_with_a_remedy_that_keeps_the_volume(cluster, owner):
    agent, before, old_id = cluster.agent, checksum(cluster), cluster.agent.id
    agent.kill()
    agent.spawn(resources="cpus:4;mem:512;disk:1024;ports:[31000-31009]")
    assert agent.process.wait(DEADLINE) != 0
    line = agent.log.read_text().splitlines()[-1]
    assert "lacks mem:512" in line
    assert "--reconfiguration_policy=any" in line
    restart(cluster, reconfiguration_policy="any")
    assert agent.id != old_id
    assert (volumes(cluster.total()), checksum(cluster)) == ({"vol": 64}, before)


def test_a_volume_outlives_an_agent_that_is_marked_gone(cluster, owner):
    before, old_id = checksum(cluster), cluster.agent.id
    assert cluster.operate("MARK_AGENT_GONE") == 200
    cluster.agent.process.wait(DEADLINE)
    restart(cluster)
    assert cluster.agent.id != old_id
    assert (volumes(cluster.total()), checksum(cluster)) == ({"vol": 64}, before)


def test_destroy_follows_no_link_and_passes_read_only_directories(cluster, owner, tmp_path):
    (tmp_path / "kept").touch()
    command = f"cd data; mkdir sub; ln -s {tmp_path} out; ln -s {tmp_path} sub; chmod 0 sub"
    owner.run(command, offer=offer_with(owner, 64), extra=[sized(64)])
    owner.accept(offer_with(owner, 64), tagged("DESTROY", volumes=[sized(64)]))
    eventually(lambda: not directory(cluster).exists())
    assert (tmp_path / "kept").exists()


def test_a_volume_is_linked_and_served_only_while_its_task_runs(cluster, owner):
    executor = Executor(owner)
    offer_with(owner, 64)
    task = executor.start(extra=[sized(64, path="deep/er/place")])
    link = Path(cluster.sandbox(executor.id), "deep/er/place")
    assert cluster.agent.get("/files/read", path=link / "blob")["offset"] == 8388608
    executor.tell(b"finish")
    owner.status(task, "TASK_FINISHED")
    assert not link.is_symlink()
    link.symlink_to(directory(cluster))
    assert cluster.agent.call("LIST_FILES", path=str(link)).status == 403


def test_a_volume_is_not_linked_through_a_link_in_the_sandbox(cluster, owner, tmp_path):
    executor = Executor(owner)
    executor.start()
    Path(cluster.sandbox(executor.id), "planted").symlink_to(tmp_path)
    offer = owner.offer(lambda offer: offer.volumes, cpus=1)
    wanted = [sized(64, path="planted/data")]
    task = owner.launch(None, offer=offer, executor=executor.info, extra=wanted)
    assert "'planted/data'" in owner.status(task, "TASK_FAILED")["message"]
    assert list(tmp_path.iterdir()) == []
    assert executor.alive()


def test_a_volume_belongs_to_its_tasks_user(cluster, owner):
    user = "nobody" if os.geteuid() == 0 else owner.info["user"]
    owner.run({"value": "true", "user": user}, offer=offer_with(owner, 64), extra=[sized(64)])
    assert directory(cluster).owner() == user


def declared_disk(kind, root):
    source = {"type": kind, kind.lower(): {"root": str(root)}}
    return reserved(scalar("disk", 100, disk={"source": source}), kind="STATIC")


def resources_with(extra):
    return json.dumps([scalar("cpus", 4), scalar("mem", 1024), extra])


@pytest.mark.parametrize(("kind", "inner"), [("PATH", "volumes/roles/dev/vol"), ("MOUNT", "")])
def test_a_volume_on_its_own_disk_is_kept_and_erased_there(cluster, tmp_path, kind, inner):
    plain = declared_disk(kind, tmp_path)
    made = volume(plain)
    made["disk"] |= plain["disk"]
    framework = cluster.start(resources_with(plain)).framework()
    framework.accept(framework.offer(disk=100), tagged("CREATE", volumes=[made]))
    offer = framework.offer(lambda offer: offer.volumes, cpus=4)
    framework.run("echo kept > data/file", offer=offer, extra=[made])
    assert (tmp_path / inner / "file").read_text() == "kept\n"
    assert cluster.operate("DESTROY_VOLUMES", volumes=[made]) == 202
    settles(lambda: list(tmp_path.rglob("file")), [])
    assert tmp_path.is_dir()


def test_a_mount_disk_that_holds_the_work_directory_is_refused(cluster):
    agent = cluster.start().agent
    agent.kill()
    agent.spawn(resources=resources_with(declared_disk("MOUNT", cluster.root)))
    assert agent.process.wait(DEADLINE) != 0
    assert "make that a PATH disk" in agent.log.read_text()

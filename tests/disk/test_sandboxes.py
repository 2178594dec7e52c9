"""Quotas, the cap on logs and the collection of sandboxes, on a real agent."""

import os
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import pytest

from tests.disk.test_archives import tar_of
from tests.disk.test_fetcher import working_in
from tests.support.builders import launch, reserved, scalar, tagged, task_info, volume
from tests.support.waiting import DEADLINE, FOREVER, eventually

MB = 2**20
VOLUME = volume(reserved(scalar("disk", 4)))


def start(cluster, **flags):
    cluster.start_master()
    cluster.start_agent(**flags)
    return cluster.framework(checkpoint=True, failover_timeout=FOREVER)


def fill(path, megabytes):
    return f"head -c {megabytes * MB} /dev/urandom > {path}"


def launch_with_volume(framework, command):
    offer = framework.offer(disk=1024)
    framework.accept(
        offer,
        tagged("RESERVE", resources=[reserved(scalar("disk", 4))]),
        tagged("CREATE", volumes=[VOLUME]),
        launch(task_info(offer.agent_id, command, task_id="user", extra=[VOLUME])),
    )
    return "user"


def statistics(cluster, task):
    entries = cluster.agent.get("/monitor/statistics")
    return next(entry["statistics"] for entry in entries if entry["executor_id"] == task)


def test_a_task_over_its_disk_is_killed_and_its_neighbours_live(cluster, job):
    framework = start(
        cluster, enforce_container_disk_quota=True, container_disk_watch_interval="50ms"
    )
    hog = launch_with_volume(framework, f"{fill('data/big', 5)}; sleep 600")
    assert "(4MB) in volume 'vol'" in framework.status(hog, "TASK_FAILED")["message"]
    within = framework.start(f"{fill('a', 1)}; {job.command}", extra=[scalar("disk", 2)])
    unlimited = framework.start(f"{fill('a', 3)}; {job.command}")
    hog = framework.launch(f"{fill('a', 3)}; sleep 600", extra=[scalar("disk", 2)])
    status = framework.status(hog, "TASK_FAILED")
    assert status["reason"] == "REASON_CONTAINER_LIMITATION_DISK"
    assert "exceeds quota (2MB)" in status["message"]
    assert [(r["name"], r["scalar"]["value"]) for r in status["limitation"]["resources"]] == [
        ("disk", 2)
    ]
    eventually(lambda: statistics(cluster, unlimited).get("disk_used_bytes", 0) >= 3 * MB)
    job.finish()
    for task in (within, unlimited):
        framework.status(task, "TASK_FINISHED")


def test_the_isolator_alone_only_measures(cluster, job):
    framework = start(cluster, isolation="disk/du", container_disk_watch_interval="50ms")
    task = framework.start(f"{fill('a', 3)}; {job.command}", extra=[scalar("disk", 2)])
    eventually(lambda: statistics(cluster, task).get("disk_used_bytes", 0) >= 3 * MB)
    assert statistics(cluster, task)["disk_limit_bytes"] == 2 * MB
    job.finish()
    framework.status(task, "TASK_FINISHED")


def test_a_bad_archive_or_a_kill_during_a_fetch_ends_that_task_alone(cluster, web, tmp_path):
    framework = start(cluster)
    (tmp_path / "big.tgz").write_bytes(tar_of(("file", "a", "0" * 2 * MB), compression="gz"))
    command = {"value": "true", "uris": [{"value": f"{web.url}/big.tgz"}]}
    status = framework.status(framework.launch(command, extra=[scalar("disk", 1)]), "TASK_FAILED")
    assert status["reason"] == "REASON_CONTAINER_LAUNCH_FAILED"
    assert "more than the task's disk of 1 MB" in status["message"]
    web.routes["/stalled"] = lambda handler: handler.rfile.read()
    stalled = framework.launch({"value": "true", "uris": [{"value": f"{web.url}/stalled"}]})
    eventually(lambda: "/stalled" in web.hits)
    framework.run(command, extra=[scalar("disk", 3)])
    framework.kill(stalled)
    framework.status(stalled, "TASK_KILLED")
    framework.launch({"value": "true", "uris": [{"value": f"{web.url}/stalled"}]})
    eventually(lambda: web.hits.count("/stalled") == 2)
    cluster.agent.kill()
    eventually(lambda: not working_in(cluster.agent.work_dir / "slaves"))


def test_logs_keep_their_end_and_their_offsets(cluster, job):
    framework = start(cluster, max_log_size="64KB")
    lines = "".join(f"{number}\n" for number in range(1, 200_001))
    task = framework.start(f"seq 100000; {job.command}; seq 100001 200000; seq 200000 >&2")
    sandbox = Path(cluster.sandbox(task))
    eventually(lambda: cluster.agent.get("/files/read", path=sandbox / "stdout").get("start"))
    job.finish()
    framework.status(task, "TASK_FINISHED")
    for log in (sandbox / "stdout", sandbox / "stderr"):
        assert log.stat().st_blocks * 512 <= 2**16 + 2**13
        kept = cluster.agent.get("/files/read", path=log)["start"]
        assert 2**16 <= len(lines) - kept <= 2**16 + 2**12
        assert cluster.agent.get("/files/read", path=log, offset=kept)["data"] == lines[kept:]
        download = "/files/download?path=" + urllib.parse.quote(str(log))
        assert cluster.agent.request("GET", download).body.decode() == lines[kept:]


def test_the_cap_follows_no_link(cluster, tmp_path):
    framework = start(cluster, max_log_size="4KB")
    (tmp_path / "other").write_bytes(b"x" * MB)
    framework.run(f"ln -sf {tmp_path}/other stdout")
    assert (tmp_path / "other").read_bytes() == b"x" * MB


def test_old_sandboxes_go_and_those_in_use_stay_through_a_restart(cluster, job):
    framework = start(cluster)
    running = framework.start(job.command)
    before, in_use = Path(cluster.sandbox(framework.run("true"))), Path(cluster.sandbox(running))
    os.utime(in_use, (0, 0))
    cluster.agent.restart(gc_delay="300ms")
    eventually(lambda: not before.parent.parent.exists())
    assert in_use.exists()
    job.finish()
    framework.status(running, "TASK_FINISHED")
    eventually(lambda: not os.listdir(cluster.agent.work_dir / "slaves"))
    framework.run("true")


def test_collection_under_a_new_id_spares_a_volume_that_is_still_linked_and_mounted(cluster, mount):
    framework, agent = start(cluster), cluster.agent
    task = launch_with_volume(framework, "echo precious > data/file; ln -s data/ again; sleep 600")
    framework.status(task, "TASK_RUNNING")
    sandbox, data = Path(cluster.sandbox(task)), agent.work_dir / "volumes/roles/dev/vol"
    eventually((sandbox / "again").exists)
    (sandbox / "bound").mkdir()
    mount("--bind", data, sandbox / "bound")
    old_id = agent.id
    agent.kill()
    eventually(lambda: not cluster.agent_entry().get("active"))
    agent.start(
        resources="cpus:1;mem:512;disk:1024", reconfiguration_policy="any", gc_delay="0secs"
    )
    eventually(lambda: agent.get("/state").get("id") not in (old_id, "", None))
    eventually(lambda: os.listdir(sandbox) == ["bound"])
    assert (data / "file").read_text() == "precious\n"


@pytest.fixture
def small_disk(cluster, mount):
    """Starts an agent whose sandboxes have 20 MB."""

    def start_on_it(**flags):
        framework = start(cluster)
        cluster.agent.process.terminate()
        cluster.agent.process.wait(DEADLINE)
        (slaves := cluster.agent.work_dir / "slaves").mkdir(exist_ok=True)
        mount("-t", "tmpfs", "-o", "size=20m", "tmpfs", slaves)
        cluster.agent.start(**flags)
        return framework

    return start_on_it


def test_a_noisy_crash_loop_does_not_fill_a_small_disk_that_has_an_undeletable_file(
    cluster, small_disk
):
    framework = small_disk(disk_watch_interval="50ms", gc_disk_headroom=0.6)
    stuck = Path(cluster.sandbox(framework.run("touch stuck other")))
    subprocess.run(["chattr", "+i", stuck / "stuck"], check=True)
    for _ in range(12):
        task = framework.launch(f"{fill('core', 2)} && head -c {3 * MB} /dev/urandom && exit 7")
        assert "status 7" in framework.status(task, "TASK_FAILED")["message"]
        eventually(lambda: shutil.disk_usage(stuck).used < 9 * MB)
    assert os.listdir(stuck) == ["stuck"]
    assert Path(cluster.sandbox(task), "stdout").stat().st_blocks * 512 <= MB + 2**13
    assert cluster.agent_entry()["active"]

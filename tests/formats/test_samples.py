"""The real programs open what each release stored. `make.py` says what that holds."""

import base64
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from runrig._internal.scheduling.usage.hourly import DAY, DAYS_KEPT
from tests.formats.make import AGENT_RESOURCES, IMAGE_ARCHIVES, job_states, succeed
from tests.support.builders import ident
from tests.support.framework import Framework
from tests.support.resources import amount, volumes
from tests.support.waiting import eventually
from tests.support.zookeeper import shares_zookeeper

SAMPLES = Path(__file__).with_name("samples")
CPU_SECONDS = {"1": 0.2936, "2": 0.3958, "3": 0.2186}  # Of the jobs in `master`, by sample.
AGELESS = {"registry_max_agent_age": "5200weeks"}


@pytest.fixture(params=sorted(SAMPLES.iterdir()), ids=lambda path: path.name)
def samples(request):
    return request.param


def copied(cluster, samples, name):
    return shutil.copytree(samples / name, cluster.root / f"stored-{name}")


def only_named(frameworks, name):
    (found,) = [key for key, entry in frameworks.items() if entry["framework_info"]["name"] == name]
    return found


def check_registry(cluster):
    master = cluster.master
    assert master.get("/weights") == [{"role": "dev", "weight": 2.5}]
    (quota,) = master.ok("GET_QUOTA")["status"]["configs"]
    assert quota == {
        "role": "ops",
        "guarantees": {"cpus": {"value": 0.5}},
        "limits": {"mem": {"value": 512}},
        "preemptible": False,
        "grace_seconds": 120,
        "min_run_seconds": 60,
    }
    maintenance = master.get("/maintenance/status")
    assert maintenance["down_machines"] == [{"hostname": "down.localhost"}]
    assert maintenance["draining_machines"][0]["id"] == {"hostname": "due.localhost"}
    awaited = {a["hostname"]: a["id"]["value"] for a in master.ok("GET_AGENTS")["recovered_agents"]}
    assert sorted(awaited) == ["agent1.localhost", "agent4.localhost"]
    assert only_named(cluster.frameworks(), "keeper")

    asker, stem = cluster.framework(capabilities=["PARTITION_AWARE"]), awaited["agent1.localhost"]
    states = [asker.reconcile("any", f"{stem[:-1]}{n}")["state"] for n in (1, 2)]  # Ids count up.
    assert states == ["TASK_GONE_BY_OPERATOR", "TASK_UNREACHABLE"]


def check_jobs(master):
    assert job_states(master) == {
        "sweep": "failed",
        "skipped": "skipped",
        "sent": "succeeded",
        "each": "cancelled",
        **dict.fromkeys(("grid", "gang", "service"), "waiting"),
    }
    tasks = master.get("/jobs/tasks", job="sweep", first=0)["tasks"]
    assert [[a["exit_code"] for a in task["attempts"]] for task in tasks] == [[0], [1, 1], [0]]
    grid = master.get("/jobs/tasks", job="grid")["job"]
    expected = {"user": "nobody", "tasks": 2, "env": ["KEY"], "time_seconds": 7200, "priority": 3}
    assert expected.items() <= grid.items()


def check_usage(master, samples):
    """The samples' queues counted their attempts themselves. Usage is kept for only so long."""
    began = master.get("/jobs/tasks", job="sweep")["job"]["submitted_at"]
    if time.time() - began < (DAYS_KEPT - 1) * DAY:
        (row,) = master.get("/jobs/usage", since=f"{DAYS_KEPT}d", by="user")["rows"]
        expected = pytest.approx(CPU_SECONDS[samples.name], abs=1e-4)
        assert (row["name"], row["cpu_hours"] * 3600) == ("nobody", expected)


def test_the_masters_store(cluster, samples):
    cluster.start_master(work_dir=copied(cluster, samples, "master"), **AGELESS)
    check_registry(cluster)
    check_jobs(cluster.master)
    check_usage(cluster.master, samples)


def test_a_backup(cluster, samples):
    succeed("restore", f"--work_dir={cluster.root}/restored", samples / "backup.gz")
    cluster.start_master(work_dir=cluster.root / "restored", **AGELESS)
    check_registry(cluster)
    check_jobs(cluster.master)


@shares_zookeeper
def test_the_store_in_zookeeper(ensemble, zookeeper, samples):
    root = ensemble.url.partition(zookeeper.address)[2]
    with zookeeper.client() as client:
        for path, data in json.loads((samples / "zookeeper.json").read_text()).items():
            client.create(f"{root}/{path}", base64.b64decode(data), makepath=True)
    files = {}
    if (samples / "zookeeper-master").exists():
        files["work_dir"] = copied(ensemble, samples, "zookeeper-master")
    ensemble.start_masters(1, **files, **AGELESS)
    check_registry(ensemble)
    check_jobs(ensemble.master)


def test_the_agents_store_and_journal(cluster, samples):
    cluster.start_master(work_dir=copied(cluster, samples, "master"), **AGELESS)
    keeper_id = only_named(cluster.frameworks(), "keeper")
    keeper = Framework(cluster, id=ident(keeper_id), user="nobody", checkpoint=True).subscribe()
    cluster.start_agent(
        AGENT_RESOURCES, work_dir=copied(cluster, samples, "agent"), switch_user=False
    )
    assert (amount(cluster.total(), "cpus", "dev"), volumes(cluster.total())) == (1, {"db": 16})
    assert (cluster.root / "stored-agent/volumes/roles/dev/db/note").read_text() == "kept\n"
    assert keeper.operation_status("reservation")["state"] == "OPERATION_FINISHED"
    for unacknowledged in ("TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"):
        keeper.status("finished", unacknowledged)
    assert "status 3" in keeper.status("ends-unseen", "TASK_FAILED")["message"]
    keeper.status("running", "TASK_LOST")


@pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("runc") and shutil.which("skopeo")),
    reason="images need root, runc and skopeo",
)
def test_the_image_cache(cluster, samples):
    cache = copied(cluster, samples, "images")
    cluster.start_master()
    agent = cluster.start_agent(docker_registry=IMAGE_ARCHIVES, docker_store_dir=cache)
    agent.ok("PRUNE_IMAGES", excluded_images=[{"type": "DOCKER", "docker": {"name": "sample"}}])
    assert [note.read_text() for note in cache.glob("layers/*/files/note")] == ["kept\n"]
    agent.ok("PRUNE_IMAGES")
    eventually(lambda: not any(cache.glob("layers/*")))

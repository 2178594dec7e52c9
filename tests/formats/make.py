"""Make a sample of each stored format with the real programs: python -m tests.formats.make DIR

It needs root, ZooKeeper, runc and skopeo. The samples hold no path or name of this machine.
"""

import contextlib
import hashlib
import io
import json
import re
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path

from tests.cli.program import runrig
from tests.containers.registry import layer
from tests.support import builders as make
from tests.support.cluster import Cluster
from tests.support.waiting import eventually, settles
from tests.support.zookeeper import Ensemble, ZooKeeper

AGENT_RESOURCES = "cpus:4;mem:4096;disk:1024;ports:[31000-31009]"
IMAGE_ARCHIVES = Path("/tmp/runrig-sample-images")  # An image's record names its source.
USER, YEARS = "nobody", 10**9
COMMITS_THAT_FILL_ZOOKEEPERS_LOG = 500
# For the queue's process, so that a few jobs are enough to need the history.
SMALL_BOUNDS = """
from runrig._internal.queue.core.model.state import QueueBounds, QueueSettings
small = QueueBounds(ended_jobs=1, ended_tasks=1)
defaults = QueueSettings.__new__.__defaults__
changed = tuple(small if each == QueueBounds() else each for each in defaults)
QueueSettings.__new__.__defaults__ = changed
"""


def post(master, route, body):
    response = master.request("POST", f"/jobs/{route}", body)
    assert response.status == 200, response
    return response.json()


def job_states(master):
    return {job["name"]: job["state"] for job in master.get("/jobs")["jobs"]}


def add_absent_agents(cluster):
    gone, lost, held = (cluster.start_agent("cpus:1;mem:32") for _ in range(3))
    cluster.master.ok("MARK_AGENT_GONE", agent_id=make.ident(gone.id))
    lost.kill()
    cluster.master.restart(agent_reregister_timeout="10secs")
    eventually(lambda: cluster.master.get("/metrics/snapshot")["master/slaves_unreachable"] == 1)
    cluster.master.ok("DRAIN_AGENT", agent_id=make.ident(held.id), deadline=make.duration(YEARS))
    held.kill()


def add_policy(master):
    master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": "dev", "weight": 2.5}])
    settings = {"preemptible": False, "grace_seconds": 120, "min_run_seconds": 60}
    quota = make.quota("ops", {"cpus": 0.5}, {"mem": 512}) | settings
    master.ok("UPDATE_QUOTA", quota_configs=[quota])
    machines = [{"hostname": "down.localhost"}, {"hostname": "due.localhost"}]
    window = {"machine_ids": machines, "unavailability": {"start": make.duration(4 * YEARS)}}
    master.ok("UPDATE_MAINTENANCE_SCHEDULE", schedule={"windows": [window]})
    master.ok("START_MAINTENANCE", machines=machines[:1])


def add_jobs(master):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("work/sent"))
    upload = post(master, "uploads", archive.getvalue())["id"]
    unplaceable = {"on": {"rack": "none"}, "env": {"KEY": "value"}, "time": "2h", "priority": 3}
    jobs = [
        {"name": "sweep", "array": "1-3", "command": "test {index} != 2", "retries": 1},
        {"name": "skipped", "after": ["sweep"], "command": ["true"]},
        {"name": "sent", "send": upload, "command": "test -e sent"},
        {"name": "grid", "grid": {"x": [1, 2]}, "parallel": 1, "command": ["true"], **unplaceable},
        {"name": "each", "each": ["a", "b"], "notice": "USR1", "command": ["true"], **unplaceable},
        {"name": "gang", "nodes": 2, "gpus": 1, "image": "none", "mount": ["/data:/data:ro"]},
        {"name": "service", "service": True, "port": ["http"], "check": "/", **unplaceable},
    ]
    jobs = [{"command": ["true"]} | job for job in jobs]
    post(master, "submit", {"jobs": jobs, "user": USER, "force": True})
    post(master, "cancel", {"jobs": ["each"], "user": USER})
    settles(lambda: [job_states(master)[n] for n in ("skipped", "sent")], ["skipped", "succeeded"])


def add_tasks(cluster):
    """Nothing that the framework `keeper` is told gets acknowledged."""
    cluster.framework(name="removed", user=USER).send("TEARDOWN")
    keeper = cluster.framework(
        name="keeper", user=USER, checkpoint=True, failover_timeout=YEARS, ack=False
    )
    disk, cpu = (make.reserved(each) for each in make.scalars(disk=16, cpus=1))
    volume, agent_id = make.volume(disk, "db"), cluster.agent.id
    commands = {"running": make.SLEEP, "ends-unseen": "until rm gate; do sleep 0.1; done; exit 3"}
    tasks = [make.task_info(agent_id, command, task_id=name) for name, command in commands.items()]
    writer = make.task_info(agent_id, "echo kept > data/note", task_id="finished", extra=[volume])
    keeper.accept(
        keeper.offer(agent=cluster.agent, cpus=3, disk=64),
        make.with_id(make.tagged("RESERVE", resources=[disk, cpu]), "reservation"),
        make.tagged("CREATE", volumes=[volume]),
        make.launch(writer, *tasks),
        refuse=YEARS,
    )
    states = dict.fromkeys(commands, "TASK_RUNNING") | {"finished": "TASK_FINISHED"}
    eventually(lambda: states.items() <= cluster.tasks().items())


def stop(server):
    server.process.terminate()
    assert server.process.wait() == 0


def keep(work_dir, destination, *patterns):
    for path in (path for pattern in patterns for path in work_dir.glob(pattern)):
        copy = destination / path.relative_to(work_dir)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def keep_agent(cluster, destination):
    gate = Path(cluster.sandbox("ends-unseen"), "gate")
    stop(cluster.agent)
    gate.touch()
    (journal,) = cluster.agent.work_dir.glob("meta/*/journal")
    eventually(lambda: '"wait_status": 768' in journal.read_text())
    keep(cluster.agent.work_dir, destination, "meta/agent.sqlite", "meta/*/journal", "vol*/**/note")
    with contextlib.closing(sqlite3.connect(destination / "meta/agent.sqlite")) as store:
        store.executescript("DELETE FROM records WHERE key = 'origin'; VACUUM")  # This machine's.
    # To every reader the machine has rebooted since, so none looks for the journal's processes.
    copy = destination / journal.relative_to(cluster.agent.work_dir)
    text = copy.read_text().replace(str(cluster.root), "/nonexistent")
    copy.write_text(re.sub(r'(?<="boot": ")[^"]+', str(uuid.UUID(int=0)), text))


def succeed(*arguments):
    result = runrig(*map(str, arguments))
    assert result.returncode == 0, result.stderr


def make_stores(root, samples):
    with contextlib.closing(Cluster(root)) as cluster:
        (root / "sitecustomize.py").write_text(SMALL_BOUNDS)
        cluster.start_master(environment={"PYTHONPATH": str(root)})
        cluster.start_agent(AGENT_RESOURCES, switch_user=False)
        add_absent_agents(cluster)
        add_policy(cluster.master)
        add_jobs(cluster.master)
        add_tasks(cluster)
        keep_agent(cluster, samples / "agent")
        stop(cluster.master)
        keep(cluster.master.work_dir, samples / "master", "registry.db", "history.*", "snapshots/*")
        succeed("backup", f"--work_dir={cluster.master.work_dir}", samples / "backup.gz")


def make_zookeeper_dump(root, samples):
    """With pages, an index and a log."""
    with contextlib.closing(ZooKeeper(root)) as zookeeper:
        url = f"zk://{zookeeper.start().address}/sample"
        succeed("restore", f"--zk={url}", samples / "backup.gz")
        with contextlib.closing(Ensemble(root, url)) as cluster:
            master = cluster.start_masters(1)
            eventually(lambda: "sweep" in job_states(master))
            for weight in [*range(1, COMMITS_THAT_FILL_ZOOKEEPERS_LOG + 1), 2.5]:
                master.ok("UPDATE_WEIGHTS", weight_infos=[{"role": "dev", "weight": weight}])
            stop(master)
            keep(master.work_dir, samples / "zookeeper-master", "history.*", "snapshots/*")
        with zookeeper.client() as client:
            head = "log_replicas/runrig"
            paths = [head, *(f"{head}/{name}" for name in client.get_children(f"/sample/{head}"))]
            nodes = {path: make.b64(client.get(f"/sample/{path}")[0]) for path in sorted(paths)}
    (samples / "zookeeper.json").write_text(json.dumps(nodes, indent=0) + "\n")


def make_image_cache(root, samples):
    """The image is one file. Its task cannot start, but it has been pulled by then."""
    files = layer(("note", b"kept\n"))
    rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files).hexdigest()}"]}
    config = {"os": "linux", "architecture": "amd64", "config": {}, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": ["sample:latest"], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    members = [(name, json.dumps(document).encode()) for name, document in documents.items()]
    IMAGE_ARCHIVES.mkdir()
    with contextlib.closing(Cluster(root)) as cluster:
        cluster.cleanup.callback(shutil.rmtree, IMAGE_ARCHIVES)
        (IMAGE_ARCHIVES / "sample.tar").write_bytes(layer(("layer.tar", files), *members))
        cluster.start_master()
        cluster.start_agent(docker_registry=IMAGE_ARCHIVES, docker_store_dir=root / "images")
        framework, image = cluster.framework(), {"type": "DOCKER", "docker": {"name": "sample"}}
        task = framework.launch(container={"type": "MESOS", "mesos": {"image": image}})
        framework.status(task, "TASK_FAILED")
        keep(root / "images", samples / "images", "format", "images/*", "**/size", "**/note")


if __name__ == "__main__":
    (samples := Path(sys.argv[1]).absolute()).mkdir(parents=True)
    for step in (make_stores, make_zookeeper_dump, make_image_cache):
        with tempfile.TemporaryDirectory() as directory:
            step(Path(directory), samples)

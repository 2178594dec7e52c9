"""A cluster that several tests share, and builders of ContainerInfo."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import server
from tests.support.builders import b64, ident, scalars, serial, tagged, task_info
from tests.support.framework import TERMINAL
from tests.support.waiting import eventually

RESOURCES = "cpus:32;mem:8192;disk:4096;ports:[31000-31009]"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    missing += ["root"] if os.geteuid() != 0 else []
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


class Result(NamedTuple):
    status: dict
    output: str

    @property
    def failure(self):
        assert self.status["state"] == "TASK_FAILED", self
        assert self.status["reason"] == "REASON_CONTAINER_LAUNCH_FAILED", self
        return self.status["message"]


class Rig:
    def __init__(self, cluster, resources=RESOURCES, **agent_flags):
        self.cluster = cluster
        cluster.start_master()
        self.agent = cluster.start_agent(resources, **agent_flags)
        self.framework = cluster.framework(capabilities=["GPU_RESOURCES"], checkpoint=True)
        self._started = []

    def launch(self, command, container=None, **fields):
        fields |= {"container": container} if container else {}
        self._started.append(task := self.framework.launch(command, **fields))
        return task

    def start(self, command, container=None, **fields):
        task = self.launch(command, container, **fields)
        self.framework.status(task, "TASK_RUNNING")
        return task

    def run(self, command, container=None, **fields):
        return self.result(self.launch(command, container, **fields))

    def output(self, command, container=None, **fields):
        """What a task that must succeed has printed."""
        task = self.launch(command, container, **fields)
        result = self.result(task)
        assert result.status["state"] == "TASK_FINISHED", (result, self.read(task, "stderr"))
        return result.output

    def result(self, task):
        status = self.end_of(task)
        return Result(status, "" if status["state"] == "TASK_ERROR" else self.read(task))

    def end_of(self, task):
        ends = lambda: [s for s in self.framework.statuses(task) if s["state"] in TERMINAL]  # noqa: E731
        return self.framework.stream.until(ends)[0]

    def stop(self, task):
        self.framework.kill(task, kill_policy={"grace_period": {"nanoseconds": 0}})
        return self.end_of(task)

    def read(self, task, name="stdout"):
        return Path(self.cluster.sandbox(task), name).read_text().strip()

    def said(self, task):
        """Wait for a running task's first output."""
        return eventually(lambda: self.read(task))

    def statistics(self, task):
        (entry,) = [e for e in self.agent.get("/monitor/statistics") if e["executor_id"] == task]
        return entry["statistics"]

    def launch_group(self, *members, container=None):
        """Each member is a command and further fields. Return the executor's id and the tasks'."""
        offer, name = self.framework.offer(cpus=4, mem=1024), f"group-{next(serial)}"
        tasks = [task_info(offer.agent_id, command, **fields) for command, fields in members]
        executor = {
            "type": "DEFAULT",
            "executor_id": ident(name),
            "framework_id": ident(self.framework.id),
            "resources": scalars(cpus=0.1, mem=32, disk=32),
        } | ({"container": container} if container else {})
        launch = tagged("LAUNCH_GROUP", executor=executor, task_group={"tasks": tasks})
        self.framework.accept(offer, launch)
        self._started += (ids := [task["task_id"]["value"] for task in tasks])
        return name, ids

    def member_output(self, group, task):
        status = self.end_of(task)
        sandbox = Path(self.cluster.sandbox(group), "tasks", task)
        assert status["state"] == "TASK_FINISHED", (status, (sandbox / "stderr").read_text())
        return (sandbox / "stdout").read_text().strip()

    def restart_agent(self, **flags):
        self.agent.restart(**flags)
        self.cluster.wait_registered(self.agent)

    def close(self):
        """Ending them properly lets runc remove its own cgroups."""
        for task in self._started:
            if not any(status["state"] in TERMINAL for status in self.framework.statuses(task)):
                self.stop(task)


@contextlib.contextmanager
def shared_rig(request, new_cluster, resources=RESOURCES, **agent_flags):
    with new_cluster() as cluster:
        request.node.cluster = cluster
        with contextlib.closing(Rig(cluster, resources, **agent_flags)) as rig:
            yield rig


@contextlib.contextmanager
def servers_apart(script, *prefix):
    """Start servers in a mount namespace that `script` has furnished, and under `prefix`."""
    command = ["unshare", "--mount", "sh", "-ec", f"{script}\necho ready; read until_closed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n"
        enter = ("nsenter", "--mount", f"--target={holder.pid}")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(server, "RUNRIG", (*enter, *prefix, *server.RUNRIG))
            yield


def in_image(name, *, cached=True, config=None, **fields):
    secret_config = {"config": secret(config)} if config else {}
    image = {"type": "DOCKER", "docker": {"name": name, **secret_config}, "cached": cached}
    return {"type": "MESOS", "mesos": {"image": image}, **fields}


def on_host(**fields):
    return {"type": "MESOS", **fields}


def in_docker(image, *parameters, volumes=(), network_infos=(), **fields):
    pairs = [dict(zip(("key", "value"), text.split("=", 1), strict=True)) for text in parameters]
    docker = {"image": image, "parameters": pairs, **fields}
    return {"type": "DOCKER", "docker": docker, "volumes": volumes, "network_infos": network_infos}


def mounted(container_path, mode="RW", **source):
    (kind,) = source
    return {"container_path": container_path, "mode": mode, "source": tagged(kind.upper()) | source}


def secret(text):
    return {"type": "VALUE", "value": {"data": b64(text.encode())}}


def as_user(user, command):
    return {"value": command, "user": user}


def variables(**values):
    return {"variables": [{"name": name, "value": value} for name, value in values.items()]}

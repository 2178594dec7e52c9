"""The rules for jobs hold under runc: as root, as another user, and on an agent without root."""

import base64
import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import runrig
from tests.cli.jobs.user import User
from tests.containers.rig import needs, servers_apart
from tests.containers.test_without_root import AS_NOBODY, script_that_opens
from tests.support import server
from tests.support.waiting import eventually

pytestmark = [
    needs("runc", "skopeo", "docker-registry", "busybox", "setpriv"),
    pytest.mark.xdist_group("job-rules-under-runc"),
]


class Lab(User):
    """Its jobs run in the image, where their working directory is `home`."""

    def __init__(self, cluster, image, user):
        super().__init__(cluster)
        self.home, self._image, self._user = cluster.root / "home", image, user
        self.home.mkdir()
        self.home.chmod(0o777)

    def start(self, *command, **options):
        place = {"image": self._image, "mount": [f"{self.home}:/home"], "cwd": "/home"}
        spec = {"command": command, "cpus": 0.1, "mem": "64M"} | place | options
        body = {"jobs": [spec], "user": self._user, "umask": 0o027, "stack_limit": 4000 * 1024}
        headers = {"Content-Type": "application/json"}
        response = self._server.request("POST", "/jobs/submit", json.dumps(body).encode(), headers)
        assert response.status == 200, response
        return response.json()["jobs"][0]["id"]

    def script(self, text, **options):
        return self.start("job.sh", script=base64.b64encode(text.encode()).decode(), **options)

    def end(self, job):
        eventually(lambda: self.state(job) not in ("waiting", "running"))
        return self.tasks(job)[0]


@pytest.fixture(scope="module", params=["root", "nobody", "rootless"])
def lab(request, new_cluster, registry, image):
    spawn, is_rootless = server.Server.spawn, request.param == "rootless"

    def spawn_as_owner(self, **flags):
        shutil.chown(self.work_dir, "nobody")
        spawn(self, **flags)

    with contextlib.ExitStack() as stack:
        if is_rootless:
            needed = {Path(sys.base_prefix), Path(sys.prefix), Path(runrig.__file__).parent}
            needed |= {Path(pytest.__file__).parents[1]}
            stack.enter_context(servers_apart(script_that_opens(*sorted(needed)), *AS_NOBODY))
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(server.Server, "spawn", spawn_as_owner)
        cluster = request.node.cluster = stack.enter_context(new_cluster())
        cluster.start_master()
        cluster.start_agent("cpus:4;mem:2048", docker_registry=f"http://{registry.address}")
        yield (lab := Lab(cluster, image, "nobody" if is_rootless else request.param))
        lab.cancel_all()  # Ending them properly frees their mounts and runc's cgroups.
        eventually(lambda: not lab.jobs(state="running"))


def test_a_script_has_its_limits_streams_and_results(lab):
    text = """#!/bin/sh -e
        umask; ulimit -s; echo again > /dev/stdout; echo kept > $RUNRIG_OUT/file
        touch $RUNRIG_DONE; (sleep 1; echo late > /dev/stderr) &
    """
    job = lab.script(text, output=f"{lab.home}/log", results=f"{lab.home}/kept")
    task = lab.end(job)
    assert (task["state"], task["attempts"][0]["killed_processes"]) == ("succeeded", 0), task
    assert (lab.home / "log").read_text().split() == ["0027", "4000", "again", "late"]
    assert (lab.home / "kept/0/file").read_text() == "kept\n"


def test_a_program_that_cannot_start_gets_its_cause(lab):
    for name, content in (
        ("foreign", Path(shutil.which("true")).read_bytes()),
        ("windows.sh", b"#!/bin/sh\r\n"),
    ):
        (lab.home / name).write_bytes(content)
        (lab.home / name).chmod(0o755)
    jobs = {
        lab.start("./foreign"): (126, "needs the loader"),
        lab.start("./windows.sh"): (126, "CRLF"),
        lab.start("windows.sh"): (127, "write ./windows.sh"),
        lab.script("#!/bin/zsh\n"): (126, "'/bin/zsh' in its #! line does not exist"),
    }
    for job, (code, cause) in jobs.items():
        task = lab.end(job)
        assert (task["exit_code"], cause in task["cause"]) == (code, True), task


def test_signals_spare_shells_and_late_processes_are_counted(lab):
    def saving_on(name):
        saver = f'trap "sleep 1; echo saved; exit" {name}; echo ready; while :; do sleep 0.1; done'
        return f"sh -c '{saver}'; echo over"

    stray = lab.script("sleep 600 & sleep 600 &")
    noticed = lab.script(saving_on("USR1"), notice="USR1@598s", time="10m")
    cancelled = lab.script(saving_on("TERM"))
    lab.until(cancelled, "running")
    eventually(lambda: "ready" in lab.run("logs", cancelled).stdout)
    lab.ok("cancel", cancelled)
    assert lab.end(cancelled)["attempts"][0]["outcome"] == "cancelled"
    assert lab.ok("logs", cancelled).split() == ["ready", "saved"]
    assert lab.end(noticed)["attempts"][0]["outcome"] == "time_limit"
    assert lab.ok("logs", noticed).split() == ["ready", "saved", "over"]
    task = lab.end(stray)
    assert (task["state"], task["attempts"][0]["killed_processes"]) == ("succeeded", 2)

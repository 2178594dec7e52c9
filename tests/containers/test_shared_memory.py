"""A job's task has its own /dev/shm and IPC objects, without an image too.

The servers have a mount and an IPC namespace that stand for the machine's. As under systemd, its
mounts are shared.
"""

import base64
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.features import Features
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.runtime.shared_memory import SharedMemoryIsolator
from runrig.wire import mesos
from tests.agent.supervised import NOTHING
from tests.cli.jobs.user import User
from tests.containers.rig import needs, servers_apart
from tests.support.builders import serial
from tests.support.waiting import eventually
from tests.support.workloads import Job

pytestmark = [needs("ipcmk"), pytest.mark.xdist_group("shared-memory")]
MACHINE = "mount -t tmpfs -o size=8m,noexec,mode=1777 machine /dev/shm; mount --make-rshared /"


class Machine(User):
    def __init__(self, cluster):
        super().__init__(cluster)
        self.pid = cluster.agent.process.pid
        self.shm = Path(f"/proc/{self.pid}/root/dev/shm")
        (home := cluster.root / "home").mkdir()
        home.chmod(0o777)
        self.home = home

    def shell(self, script):
        enter = ("nsenter", "--mount", "--ipc", f"--target={self.pid}")
        return subprocess.check_output([*enter, "sh", "-ec", script], text=True)

    def start(self, script, user="nobody", **options):
        """What it prints is then in `self.log`."""
        self.log = self.home / f"log-{next(serial)}"
        text = base64.b64encode(f"set -e; exec > {self.log} 2>&1\n{script}".encode()).decode()
        spec = {"command": ["job.sh"], "script": text, "cpus": 0.1, "mem": "128M"} | options
        body = json.dumps({"jobs": [spec], "user": user}).encode()
        headers = {"Content-Type": "application/json"}
        response = self._server.request("POST", "/jobs/submit", body, headers)
        assert response.status == 200, response
        return response.json()["jobs"][0]["id"]

    def output(self, job):
        eventually(lambda: self.state(job) not in ("waiting", "running"))
        printed = self.log.read_text() if self.log.exists() else None
        assert self.state(job) == "succeeded", (printed, self.tasks(job))
        return printed.split()


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master()
        with servers_apart(MACHINE, "unshare", "--ipc"):
            cluster.start_agent()
        yield Machine(cluster)


@pytest.fixture
def machine(shared):
    shared.shell("find /dev/shm -mindepth 1 -delete")
    return shared


@pytest.mark.parametrize("under_runc", [False, pytest.param(True, marks=needs("runc"))])
def test_what_a_task_leaves_goes_with_it_and_what_others_left_stays(machine, under_runc):
    machine.shell("touch /dev/shm/other; chown nobody /dev/shm/other")
    mounts = machine.shell("cat /proc/self/mountinfo")
    options = {"mount": [f"{machine.home}:in:ro"]} if under_runc else {}
    script = "touch /dev/shm/left; ipcmk -M 4096 -S 1 -Q >/dev/null; ls /dev/shm"
    assert machine.output(machine.start(script, **options)) == ["left"]
    assert os.listdir(machine.shm) == ["other"]
    assert "nobody" not in machine.shell("ipcs")
    assert machine.shell("cat /proc/self/mountinfo") == mounts


def test_a_logout_takes_nothing_from_a_running_task(machine):
    """logind deletes what it finds of the user's in /dev/shm and in /proc/sysvipc."""
    gate = Job(machine.home)
    check = "cat /dev/shm/held; ipcs -s | grep -c nobody"
    job = machine.start(f"echo kept > /dev/shm/held; ipcmk -S 1 >&2; {gate.command}; {check}")
    gate.pid()
    machine.shell("find /dev/shm -user nobody -delete; ipcrm --all")
    gate.finish()
    assert machine.output(job)[-2:] == ["kept", "1"]


RANKS = """
from multiprocessing import shared_memory
import subprocess, sys
block = shared_memory.SharedMemory("ranks", create=True, size=1)
rank = "import mmap, os; mmap.mmap(os.open('/dev/shm/ranks', os.O_RDWR), 1)[0] += 1"
for _ in range(3):
    subprocess.run([sys.executable, "-ISc", rank], start_new_session=True, check=True)
print(block.buf[0])
block.unlink()
"""


def test_the_processes_of_a_task_share_memory_within_the_machines_limits(machine):
    limits = "df -k --output=size /dev/shm; findmnt -no OPTIONS /dev/shm | tail -1"
    script = f"{sys.executable} -ISc {shlex.quote(RANKS)}; {limits}"
    count, _, size, flags = machine.output(machine.start(script, user="root"))
    assert (count, size, "noexec" in flags) == ("3", "8192", True)


def test_what_a_job_names_in_the_machines_stays_in_view(machine):
    machine.shell(
        "cd /dev/shm; mkdir -m 777 data here; echo a > data/a; echo b > file; echo c > unnamed\n"
        f"echo secret > closed; chmod 600 closed; ln -s data link; ln -s $PWD/here {machine.home}/"
    )
    script = "cat /dev/shm/link/a $FILE; cat /dev/shm/closed 2>&- || ls /dev/shm\n"
    script += "echo made > made; echo result > $RUNRIG_OUT/r"
    options = {"cwd": f"{machine.home}/here", "results": "/dev/shm/my results"}
    job = machine.start(script, env={"FILE": "/dev/shm/file"}, **options)
    shown = ["closed", "data", "file", "here", "link", "my", "results"]
    assert machine.output(job) == ["a", "b", *shown]
    assert (machine.shm / "here/made").read_text() == "made\n"
    assert [path.read_text() for path in machine.shm.glob("my results/*/r")] == ["result\n"]


@pytest.mark.parametrize(
    "options",
    [{"cwd": "/dev/shm"}, pytest.param({"mount": ["/dev/shm:/dev/shm"]}, marks=needs("runc"))],
)
def test_a_job_that_names_dev_shm_itself_shares_the_machines(machine, options):
    (namespace,) = machine.output(
        machine.start("touch /dev/shm/for-all; readlink /proc/self/ns/ipc", **options)
    )
    assert os.listdir(machine.shm) == ["for-all"]
    assert namespace == os.readlink(f"/proc/{machine.pid}/ns/ipc")


def test_a_running_task_sees_what_the_machine_mounts_later(machine):
    gate, late = Job(machine.home), machine.home / "late"
    job = machine.start(f"{gate.command}; ls {late}")
    gate.pid()
    machine.shell(f"mkdir {late}; mount -t tmpfs -o size=1m late {late}; touch {late}/mounted")
    gate.finish()
    assert machine.output(job) == ["mounted"]


def test_a_work_directory_in_dev_shm_works(cluster):
    cluster.start_master()
    with servers_apart(MACHINE.replace("8m", "2g")):
        cluster.start_agent(work_dir="/dev/shm/agent")
    machine = Machine(cluster)
    script = "touch $TMPDIR/scratch $RUNRIG_OUT/result /dev/shm/left; ls /dev/shm"
    assert machine.output(machine.start(script, user="root")) == ["agent", "left"]
    assert os.listdir(machine.shm) == ["agent"]
    assert list(machine.shm.glob("agent/jobs/*/*/out/result"))


@pytest.mark.parametrize(
    ("isolation", "job", "is_own"),
    [
        (None, mesos.JobInfo("1-a"), True),
        (None, None, False),
        (frozenset({"posix/cpu"}), mesos.JobInfo("1-a"), False),
    ],
)
def test_it_is_for_jobs_unless_isolation_leaves_it_out(isolation, job, is_own):
    launch = Launch(id="c", kind="task", sandbox="/s", account=None, resources=NOTHING, job=job)
    SharedMemoryIsolator(Features(isolation, set())).prepare(launch)
    assert (launch.setup.own_shm is not None) == is_own

"""An agent signals, takes over and removes only what is its own."""

import contextlib
import os
import signal
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from runrig._internal.agent import identity
from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.containerizer import leftovers
from runrig._internal.agent.isolators.cgroups.v1 import CgroupV1
from runrig._internal.agent.isolators.cgroups.v2 import CgroupV2
from runrig._internal.agent.isolators.marking import mark_of
from runrig._internal.supervisor.container import AdoptedProcess
from runrig._internal.supervisor.linux import processes
from runrig._internal.supervisor.linux.markers import ProcessScan
from tests.agent.supervised import AS_ROOT
from tests.agent.test_restarts import DURABLE, supervisor_above
from tests.support import server
from tests.support.cgroups import roots_of
from tests.support.server import Server
from tests.support.waiting import DEADLINE, eventually
from tests.support.workloads import Job, running
from tests.upgrade.test_in_place import release  # noqa: F401 (fixture)


@pytest.fixture
def signalled(monkeypatch):
    """No signal is really sent."""
    sent = []
    fake = SimpleNamespace(**vars(os) | {"kill": lambda pid, _: sent.append(pid)})
    monkeypatch.setattr(processes, "os", fake)
    return sent


@pytest.fixture
def sleeper():
    with contextlib.ExitStack() as stack:

        def start(*prefix, stderr=None, **environment):
            command = [*prefix, "sh", "-c", "echo; exec sleep 600"]
            environment["PATH"] = os.environ["PATH"]
            process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=stderr)
            stack.enter_context(process)
            stack.callback(lambda: process.poll() is None and process.kill())
            eventually(lambda: process.name() == "sleep" and process.environ())
            return process

        yield start


def ancestors():
    return [os.getpid(), *(parent.pid for parent in psutil.Process().parents())]


def covering(place, directory):
    """A command prefix under which `directory` is at `place`."""
    script = 'mount --bind "$0" "$1"; shift; exec "$@"'
    return "unshare", "--mount", "sh", "-ec", script, str(directory), str(place)


def test_no_signal_goes_to_pid_0_pid_1_an_ancestor_or_their_groups(sleeper, signalled):
    child = sleeper("setsid").pid
    for pid in (0, 1, -1, *ancestors(), *(-os.getpgid(pid) for pid in ancestors()), child, -child):
        processes.send_signal(pid, signal.SIGKILL)
    assert signalled == [child, -child]
    assert AdoptedProcess(os.getppid(), processes.start_time_of(os.getppid())).has_ended()


@pytest.mark.parametrize(("kind", "controller"), [(CgroupV1, "pids"), (CgroupV2, "")])
def test_a_cgroup_that_lists_pid_0_kills_only_the_others(
    kind, controller, tmp_path, sleeper, signalled
):
    child = sleeper().pid
    (tmp_path / "cgroup.procs").write_text(f"0\n{child}\n0\n")
    kind({controller: str(tmp_path)}).kill()
    assert signalled == [child]


@pytest.mark.parametrize("inmate", [1, os.getppid(), os.getpid()], ids=["init", "parent", "self"])
def test_a_cgroup_that_holds_an_ancestor_is_neither_killed_nor_frozen_whole(
    inmate, tmp_path, sleeper, signalled
):
    child = sleeper().pid
    (tmp_path / "cgroup.procs").write_text(f"{inmate}\n{child}\n")
    for switch in (switches := [tmp_path / "cgroup.kill", tmp_path / "cgroup.freeze"]):
        switch.touch()
    CgroupV2({"": str(tmp_path)}).kill()
    assert (signalled, [switch.read_text() for switch in switches]) == ([child], ["", ""])


def test_orphans_are_known_by_their_mark_and_not_by_a_path(tmp_path, sleeper):
    (sandbox := tmp_path / "slaves/one").mkdir(parents=True)
    ours, path = mark_of(tmp_path), {"MESOS_SANDBOX": str(sandbox)}
    with (sandbox / "stderr").open("w") as stderr:
        orphans = [sleeper(RUNRIG_MARK=f"{ours}:ended"), sleeper(stderr=stderr)]
        others = [
            sleeper(),
            sleeper(**path),
            sleeper(RUNRIG_MARK="", MESOS_SANDBOX=""),
            sleeper(RUNRIG_MARK=f"{ours}:wanted"),
            sleeper(RUNRIG_MARK=f"{mark_of(sandbox)}:ended", stderr=stderr, **path),
        ]
    leftovers.end_all_but(tmp_path, {"wanted"}, (), ())
    assert [running(each.pid) for each in orphans + others] == [False] * 2 + [True] * 5


def test_one_containers_orphans_include_the_nested_and_the_releases(tmp_path, sleeper):
    (sandbox := tmp_path / "one").mkdir()
    ours = mark_of(tmp_path)
    orphans = [sleeper(RUNRIG_MARK=f"{ours}:{name}") for name in ("a", "a.b")]
    orphans.append(sleeper(MESOS_SANDBOX=str(sandbox)))
    others = [sleeper(RUNRIG_MARK=f"{ours}:ab"), sleeper(MESOS_SANDBOX=f"{sandbox}/inner")]
    leftovers.end_those_of(tmp_path, "a", str(sandbox))
    assert [running(each.pid) for each in orphans + others] == [False] * 3 + [True] * 2


@AS_ROOT
def test_the_same_path_in_another_mount_namespace_is_anothers(tmp_path, sleeper):
    for name in ("ours", "theirs"):
        (tmp_path / name / "slaves/one").mkdir(parents=True)
        (tmp_path / name / "slaves/one/stderr").touch()
    work_dir, sandbox = tmp_path / "ours", str(tmp_path / "ours/slaves/one")
    logging = ("sh", "-c", 'exec "$@" 2>> $MESOS_SANDBOX/stderr', "sh")
    theirs = sleeper(*covering(work_dir, tmp_path / "theirs"), *logging, MESOS_SANDBOX=sandbox)
    ours = sleeper(*logging, MESOS_SANDBOX=sandbox)
    assert ProcessScan().processes_with({sandbox, ""}) == {ours.pid}
    leftovers.end_all_but(work_dir, (), (), ())
    leftovers.end_those_of(work_dir, "a", sandbox)
    assert (running(ours.pid), running(theirs.pid)) == (False, True)


def start_on_copy(cluster, original, monkeypatch, *, same_path):
    """With a master that is not there, so that only the machine can tell it from its original."""
    flags = original.flags | {"master": f"127.0.0.1:{cluster.free_port()}"}
    del flags["port"], flags["work_dir"]
    cluster.agents.append(copy := Server(cluster, f"copy{len(cluster.agents)}", "agent", flags))
    subprocess.run(["cp", "-a", f"{original.work_dir}/.", copy.work_dir], check=True)
    with monkeypatch.context() as patch:
        if same_path:
            prefix = covering(original.work_dir, copy.work_dir)
            patch.setattr(server, "RUNRIG", (*prefix, *server.RUNRIG))
            copy.flags["work_dir"] = original.work_dir
        copy.start()
    return copy


@pytest.mark.parametrize(
    ("is_release", "same_path", "shares_runtime_dir"),
    [
        (False, False, False),
        (True, False, False),
        pytest.param(True, True, False, marks=AS_ROOT),
        pytest.param(False, True, True, marks=AS_ROOT),
    ],
    ids=["copy", "copy-of-release", "same-path-as-release", "same-path-and-runtime-dir"],
)
def test_an_agent_on_a_copy_leaves_the_originals_tasks_and_cgroups(
    is_release, same_path, shares_runtime_dir, request, cluster, tmp_path, monkeypatch
):
    flags = {"environment": request.getfixturevalue("release")} if is_release else {}
    flags |= {"runtime_dir": tmp_path / "run"} if shares_runtime_dir else {}
    cluster.start_master()
    original, framework = cluster.start_agent(**flags), cluster.framework(**DURABLE)
    job = Job(tmp_path)
    task = framework.start(job.command)
    cgroups = [root.containers() for root in roots_of(original.work_dir)]
    original.kill()  # Then it holds no lock, and its supervisor would greet any agent.

    copy = start_on_copy(cluster, original, monkeypatch, same_path=same_path)
    copy.process.send_signal(signal.SIGUSR1)  # It ends all the tasks that it thinks it has.
    assert copy.process.wait(DEADLINE) == 0
    assert psutil.Process(job.pid()).status() in ("sleeping", "running", "disk-sleep")
    assert [root.containers() for root in roots_of(original.work_dir)] == cgroups

    original.environment = {}
    original.start()
    job.finish()
    framework.status(task, "TASK_FINISHED")
    eventually(lambda: not any(root.containers() for root in roots_of(original.work_dir)))


def test_a_copy_drops_workspaces_before_recovery_can_undo_them(tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    for directory in ("meta", "workspaces/one/state"):
        (original / directory).mkdir(parents=True)
    for work_dir in (original, copy, original):
        if work_dir is copy:
            subprocess.run(["cp", "-a", original, copy], check=True)
        identity.disown_copied_tasks(AgentConfig(master="localhost:1", work_dir=work_dir), work_dir)
    assert [os.listdir(each / "workspaces") for each in (original, copy)] == [["one"], []]


def test_tasks_end_once_their_stopped_agents_work_directory_is_removed(cluster, job):
    cluster.start().framework(**DURABLE).start(job.command)
    supervisor = supervisor_above(job)
    cluster.agent.kill()
    subprocess.run(["rm", "-rf", cluster.agent.work_dir / "meta/supervisor"], check=True)
    eventually(lambda: not job.alive() and not running(supervisor.pid))

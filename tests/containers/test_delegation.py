"""Which cgroups an agent uses, and asking for one. Plain files and scripts stand in for systemd."""

import asyncio
import os
from pathlib import Path

import pytest

from runrig._internal.agent.host import systemd
from runrig._internal.agent.isolators.cgroups import root, scope
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.factory import build_pipeline
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.base.errors import StartupError
from runrig._internal.resources import NOTHING
from tests.containers.rig import needs

MANAGER = "/user.slice/user-1000.slice/user@1000.service"
TERMINAL = f"{MANAGER}/app.slice/tmux-spawn-1.scope"
SYSTEMCTL = """#!/bin/sh
for unit; do :; done
[ "$1" = --user ] && unit=user:$unit
case $unit in user:given.scope | given.service | user@*) echo yes;; *) echo no;; esac
"""
BUSCTL = """#!/bin/sh
echo "$*" > {top}/asked
for word; do
    case $word in runrig-local-*) echo 0::{manager}/given.scope/$word > {top}/own; esac
done
"""


class Machine:
    def __init__(self, top, monkeypatch):
        self.top, self.hierarchy = top, top / "cgroup"
        (top / "mountinfo").write_text(f"1 1 0:1 / {self.hierarchy} rw - cgroup2 none rw\n")
        monkeypatch.setattr("runrig._internal.base.mounts._TABLE", str(top / "mountinfo"))
        monkeypatch.setattr("runrig._internal.agent.host.cgroup_membership._OWN_FILE", top / "own")
        monkeypatch.setattr(systemd, "is_running", lambda: True)
        monkeypatch.setenv("PATH", str(top))
        self.install("systemctl", SYSTEMCTL)
        self.install("busctl", BUSCTL.format(top=top, manager=MANAGER))

    def install(self, name, script):
        (self.top / name).write_text(script)
        (self.top / name).chmod(0o755)

    def enter(self, path, *others):
        (self.top / "own").write_text(f"0::{path}\n")
        place = Path(f"{self.hierarchy}{path}")
        (place / "runrig-agents").mkdir(parents=True)
        for name in ("cgroup.type", "cgroup.subtree_control", "runrig-agents/cgroup.procs"):
            (place / name).touch()
        (place / "cgroup.controllers").write_text("memory pids\n")
        (place / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in (os.getpid(), *others)))
        return place

    def own_cgroup(self):
        return root.own_cgroup(self.hierarchy, None, ["memory"])

    def ask(self, **flags):
        config = IsolationConfig(cgroups_hierarchy=self.hierarchy, **flags)
        scope.move_to_delegated_cgroup(config, keep_session=False)
        return (self.top / "asked").read_text() if (self.top / "asked").exists() else None


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def written_in(place):
    names = ("cgroup.subtree_control", "runrig-agents/cgroup.procs")
    return [(place / name).read_text() for name in names]


@pytest.mark.parametrize(
    "path",
    [
        TERMINAL,
        f"{TERMINAL}/inner",
        f"{MANAGER}/app.slice",
        MANAGER,
        "/user.slice/user-0.slice/session-1.scope",
        "/system.slice/cron.service",
        "/",
    ],
)
def test_a_cgroup_that_systemd_manages_is_left_alone_although_it_can_be_written(machine, path):
    place = machine.enter(path)
    assert machine.own_cgroup() is None
    assert written_in(place) == ["", ""]


@pytest.mark.parametrize(
    "path",
    [f"{MANAGER}/app.slice/given.scope", "/system.slice/given.service/inner", "/docker/0123"],
)
def test_an_agent_that_is_alone_in_a_delegated_cgroup_moves_itself(machine, path):
    place = machine.enter(path)
    assert "memory" in machine.own_cgroup().paths
    assert written_in(place) == ["+memory", "0"]


def test_systemds_sign_on_a_unit_needs_no_asking(machine):
    place = machine.enter("/system.slice/docker-1.scope/inner")
    try:
        os.setxattr(place.parent, "user.delegate", b"1")
    except OSError:
        pytest.skip("needs extended attributes in the temporary directory")
    assert "memory" in machine.own_cgroup().paths


@pytest.mark.parametrize("other", [os.getppid(), 0], ids=["shell", "other-pid-namespace"])
def test_beside_another_process_the_agent_moves_nothing_and_does_without(machine, other):
    place = machine.enter("/system.slice/given.service", other)
    assert "memory" not in machine.own_cgroup().paths
    assert written_in(place) == ["", ""]


def test_a_parent_that_is_not_delegated_is_refused_by_name(machine):
    machine.enter(parent := "/system.slice/cron.service")
    config = IsolationConfig(cgroups_hierarchy=machine.hierarchy, cgroups_parent=parent)
    with pytest.raises(StartupError, match="is systemd's; name a unit that has Delegate=yes"):
        build_pipeline(config, machine.top, NOTHING, [])


@needs()
def test_runc_is_not_let_make_a_cgroup_in_one_that_is_not_delegated(machine):
    machine.enter("/system.slice/cron.service")
    machine.install("runc", "")
    config, errors = IsolationConfig(cgroups_hierarchy=machine.hierarchy), []
    sandbox = str(machine.top)
    launch = Launch(id="a", kind="task", sandbox=sandbox, account=None, resources=NOTHING)
    launch.require_runc()

    async def prepare():
        pipeline, _ = build_pipeline(config, machine.top, NOTHING, [])
        pipeline.prepare(launch, errors.append)
        await pipeline.close()

    asyncio.run(prepare())
    assert errors[0].machine_fault and "give its unit Delegate=yes" in str(errors[0])


def test_a_local_cluster_asks_for_a_scope_for_itself_alone(machine):
    place = machine.enter(TERMINAL, os.getppid())
    assert f" PIDs au 1 {os.getpid()} Delegate b true " in machine.ask()
    assert written_in(place) == ["", ""]


def test_a_local_cluster_goes_on_without_if_systemd_refuses(machine):
    machine.install("busctl", "#!/bin/sh\nexit 1\n")
    machine.enter(TERMINAL, os.getppid())
    machine.ask()
    assert machine.own_cgroup() is None


@pytest.mark.parametrize(
    ("path", "limit", "flags"),
    [
        (TERMINAL, ("memory.max", "4096"), {}),
        (TERMINAL, ("cpu.max", "50000 100000"), {}),
        (TERMINAL, None, {"cgroups_parent": "/elsewhere"}),
        ("/system.slice/cron.service", None, {}),
        (f"{MANAGER}/app.slice/given.scope/runrig-0/container-1/leaf", None, {}),
    ],
    ids=["memory-limit", "cpu-limit", "parent", "service", "task"],
)
def test_a_local_cluster_escapes_nothing_that_is_meant_to_hold_it(machine, path, limit, flags):
    place = machine.enter(path, os.getppid())
    if limit:
        (place / limit[0]).write_text(f"{limit[1]}\n")
    assert machine.ask(**flags) is None

"""Limits on a real kernel. `test_cgroups_v2.py` runs this file again, on one with cgroups v2."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from runrig._internal.agent.host.cgroup_membership import UNIFIED
from runrig._internal.agent.isolators.cgroups.hierarchies import is_delegated, own_cgroups
from runrig._internal.agent.isolators.cgroups.isolator import CgroupsIsolator
from runrig._internal.agent.isolators.cgroups.root import is_occupied, own_cgroup, root_name
from runrig._internal.agent.isolators.config import IsolationConfig
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.resources import from_wire
from runrig.wire import mesos
from tests.containers.rig import needs, on_host, shared_rig
from tests.support.cgroups import roots_of
from tests.support.waiting import eventually

HIERARCHY = Path("/sys/fs/cgroup")


def may_limit(controller):
    """Whether the agents that the tests start get that controller."""
    own = own_cgroups(HIERARCHY)
    if not is_delegated(HIERARCHY, None) or not ("pids" in own or UNIFIED in own):
        return False
    if "pids" in own:
        return controller in own and os.access(own[controller], os.W_OK)
    path = own[UNIFIED].removesuffix("/runrig-agents")
    is_given = controller in Path(path, "cgroup.controllers").read_text().split()
    return is_given and os.access(path, os.W_OK) and not is_occupied(path)


pytestmark = [
    needs(),
    pytest.mark.skipif(not may_limit("memory"), reason="needs a delegated memory cgroup"),
    pytest.mark.xdist_group("cgroups"),
]
HOG = "head -c 300M /dev/zero | tail"
OOM = "REASON_CONTAINER_LIMITATION_MEMORY"
WAIT = "until test -e go; do sleep 0.1; done"


@pytest.fixture(scope="module")
def rig(request, new_cluster):
    kmsg = {"device": {"path": "/dev/kmsg"}, "access": {"read": True}}
    flags = {"isolation": "cgroups/all,linux/capabilities", "cgroups_pids_limit": 40}
    flags |= {"allowed_devices": {"allowed_devices": [kmsg]}, "cgroups_limit_swap": True}
    with shared_rig(request, new_cluster, **flags) as rig:
        yield rig


def container_cgroups(rig):
    return [name for root in roots_of(rig.agent.work_dir) for name in root.containers()]


def test_a_memory_hog_dies_and_its_neighbour_lives(rig):
    neighbour = rig.start(f"{WAIT}; echo alive")
    status = rig.run(f"{HOG}; sleep 600").status
    assert (status["state"], status["reason"]) == ("TASK_FAILED", OOM)
    assert status["message"].startswith("Memory limit exceeded: Requested: 96MB Maximum Used: ")
    assert status["limitation"]["resources"][0]["name"] == "mem"
    Path(rig.cluster.sandbox(neighbour), "go").touch()
    assert rig.result(neighbour).output == "alive"


def test_a_hog_fails_its_task_even_if_the_shell_exits_with_zero(rig):
    assert rig.run(f"{HOG}; exit 0").status["reason"] == OOM


def test_a_task_inherits_no_use_and_no_limit_from_the_one_before(rig):
    def run(command, **fields):
        task = rig.launch(command, report_peak_memory=True, **fields)
        status = rig.end_of(task)
        assert status["state"] == "TASK_FINISHED"
        return int(status.get("peak_memory_bytes", 0)) / 2**20

    rig.run("true")
    assert rig.run(HOG).status["reason"] == OOM
    assert run("head -c 40M /dev/zero | tail >/dev/null") > 40
    assert run("true") < 20
    assert run("head -c 110M /dev/zero | tail >/dev/null", mem=256) > 110
    run("timeout 0.5 sh -c 'while :; do :; done'; true")
    statistics = rig.statistics(idle := rig.start("exec sleep 600"))
    assert statistics["cpus_user_time_secs"] < 0.3
    assert statistics["mem_limit_bytes"] == 96 * 2**20
    rig.stop(idle)


def test_a_task_may_go_past_its_request_up_to_its_limit(rig):
    burst = "head -c 110M /dev/zero | tail | wc -c"
    assert int(rig.output(burst, limits={"mem": {"value": 400}})) == 110 * 2**20


def test_a_task_of_a_group_can_have_limits_of_its_own(rig):
    own = {"container": on_host(linux_info={"share_cgroups": False})}
    _, (hog, sibling) = rig.launch_group((HOG, own), ("sleep 600", own | {"mem": 512}))
    assert rig.end_of(hog)["reason"] == OOM
    assert rig.end_of(sibling)["state"] == "TASK_KILLED"


def test_a_job_cannot_swap_past_its_memory_although_a_frameworks_task_can(tmp_path):
    (tmp_path / "meta").mkdir()
    root = own_cgroup(HIERARCHY, None, ["memory"]).child(f"swap-{os.getpid()}")
    resources = from_wire([mesos.Resource("mem", "SCALAR", scalar=mesos.Value.Scalar(96))])

    def swap_allowed(cgroups, job):
        launch = Launch(
            id="a", kind="task", sandbox="/", account=None, resources=resources, job=job
        )
        cgroups.prepare(launch)
        place = Path(cgroups.place_of(launch).paths["memory"])
        if UNIFIED in root.paths:
            allowed = (place / "memory.swap.max").read_text() != "0\n"
        else:
            allowed = int((place / "memory.memsw.limit_in_bytes").read_text()) != 128 * 2**20
        cgroups.destroy(launch)
        return allowed

    async def one_after_another():  # Under v1, a task may get the cgroup of the one before.
        cgroups = CgroupsIsolator(IsolationConfig(), root, ["memory"], tmp_path)
        try:
            if not cgroups.counts_swap:
                pytest.skip("needs a kernel that counts swap")
            return [swap_allowed(cgroups, job) for job in (None, mesos.JobInfo("1-a"), None)]
        finally:
            await cgroups.close()

    assert asyncio.run(one_after_another()) == [True, False, True]


@pytest.mark.parametrize("is_alone", [True, False])
def test_an_agent_moves_no_process_but_itself(is_alone):
    own = own_cgroup(HIERARCHY, None, ["memory"])
    place = own.child(f"shell-{os.getpid()}")
    place.create()
    enter = "; ".join(f"echo $$ > {path}/cgroup.procs" for path in place.directories)
    program = (
        "import pathlib, runrig._internal.agent.isolators.cgroups.root as root;"
        f"print('memory' in root.own_cgroup(pathlib.Path('{HIERARCHY}'), None, ['memory']).paths)"
    )
    script = f'{enter}; {"exec" * is_alone} "$0" -c "$1"; cat /proc/$$/cgroup'
    try:
        said = subprocess.check_output(["sh", "-ec", script, sys.executable, program], text=True)
    finally:
        eventually(place.remove)
    has_memory, *shells = said.split()
    assert has_memory == str(is_alone or UNIFIED not in own.paths)
    assert is_alone or any(line.endswith(f"/shell-{os.getpid()}") for line in shells)


def test_an_agent_that_comes_back_with_other_controllers_keeps_its_own_cgroup(tmp_path):
    (tmp_path / "meta").mkdir()
    name = root_name("runrig", tmp_path)
    before, now = (own_cgroup(HIERARCHY, None, [each]).child(name) for each in ("cpu", "memory"))
    before.create()
    (tmp_path / "meta/cgroups.json").write_text(json.dumps([before.paths]))

    async def restart():
        cgroups = CgroupsIsolator(IsolationConfig(), now, ["memory"], tmp_path)
        await cgroups.recover({}, None)
        left = set(filter(os.path.exists, before.directories + now.directories))
        await cgroups.close()
        return left

    assert asyncio.run(restart()) == set(now.directories)


def test_a_cpu_limit_throttles_and_statistics_say_so(rig):
    spin = "ulimit -t 60; while :; do :; done"
    task = rig.start(spin, cpus=0.05, limits={"cpus": {"value": 0.05}})
    eventually(
        lambda: (
            rig.statistics(task)["cpus_nr_throttled"]
            and rig.statistics(task)["cpus_user_time_secs"]
        )
    )
    statistics = rig.statistics(task)
    assert (statistics["cpus_limit"], statistics["processes"]) == (0.05, 1)
    assert 0 < statistics["mem_rss_bytes"] <= statistics["mem_limit_bytes"] == 96 * 2**20
    rig.stop(task)


def test_processes_are_limited(rig):
    task = rig.launch("for i in $(seq 60); do sleep 600 & done")
    assert rig.end_of(task)["state"] == "TASK_FAILED"
    assert "fork" in rig.read(task, "stderr")


def test_only_listed_devices_can_be_opened(rig):
    script = """
        attempt() { (eval "true $1") 2>&1 | grep -c 'not permitted'; }
        attempt '> /dev/null'; attempt '< /dev/kmsg'; attempt '> /dev/kmsg'
        mknod other c 240 0; attempt '< other'
    """
    assert rig.output(script).split() == ["0", "0", "1", "1"]


def test_a_daemonising_task_leaves_nothing(rig):
    forks = "for _ in $(seq 200); do sleep 600 & sleep 0.2; done; wait"
    daemon = f"setsid env -i sh -c '{forks}' >/dev/null 2>&1 &"
    pid = int(rig.output(f"({daemon} echo $!)"))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
    eventually(lambda: not container_cgroups(rig))


def test_the_cgroup_ends_a_process_that_no_one_else_knows_of(rig):
    task = rig.start("sleep 600")
    (root,) = roots_of(rig.agent.work_dir)
    (name,) = root.containers()
    with psutil.Popen([sys.executable, "-ISc", "input()"], stdin=-1) as stranger:
        for procs_file in root.child(name).join_paths():
            Path(procs_file).write_text(str(stranger.pid))
        rig.stop(task)
        assert stranger.wait(40) == -9
    assert not container_cgroups(rig)


@needs("runc")
def test_runc_runs_within_the_limits(rig):
    container = on_host(linux_info={"bounding_capabilities": {"capabilities": ["CHOWN"]}})
    task = rig.launch(f"grep CapBnd /proc/self/status; {HOG}; sleep 600", container)
    status, output = rig.result(task)
    assert (status["reason"], output.split()[-1]) == (OOM, "0000000000000001")


def test_a_restarted_agent_takes_up_its_cgroups_and_removes_them_as_it_leaves(rig):
    early, late = (rig.start(f"{WAIT}; {HOG}; echo over; sleep 600") for _ in range(2))
    paths = [Path(rig.cluster.sandbox(task), "go") for task in (early, late)]
    (root,) = roots_of(rig.agent.work_dir)
    rig.agent.kill()
    (orphan := root.child("container-orphan")).create()
    paths[0].touch()
    eventually(lambda: any(root.child(name).oom_kills() for name in root.containers()))
    rig.restart_agent()
    assert not orphan.exists()
    paths[1].touch()
    assert [rig.end_of(task)["reason"] for task in (early, late)] == [OOM, OOM]
    rig.agent.process.terminate()
    rig.agent.process.wait()
    assert not any(map(Path.exists, map(Path, root.directories)))

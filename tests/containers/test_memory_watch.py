"""Memory limits where there is no cgroup."""

import asyncio
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from runrig._internal.agent.isolators import memory_watcher
from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.agent.isolators.memory_watcher import MemoryWatcher
from runrig._internal.agent.isolators.workspaces import Workspaces
from runrig._internal.resources import from_wire
from runrig._internal.supervisor.linux.processes import process_tree
from runrig.wire import mesos
from tests.cli.jobs.user import User, sh
from tests.containers.rig import Rig, on_host, shared_rig
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("memory-watch")
MB = 2**20
OOM = "REASON_CONTAINER_LIMITATION_MEMORY"


def holding(megabytes):
    program = f"import time; held = b'x' * ({megabytes} << 20); time.sleep(60)"
    return shlex.join([sys.executable, "-ISc", program])


@pytest.fixture(scope="module")
def rig(request, new_cluster):
    with shared_rig(request, new_cluster, cgroups_hierarchy="/nonexistent") as rig:
        yield rig


def outcome_of(user, job):
    user.until(job, "failed")
    (task,) = user.tasks(job)
    return task["attempts"][0]["outcome"], task["exit_code"]


@pytest.mark.parametrize(
    "script",
    [
        f"{holding(60)} & (setsid env -i {holding(60)} &); {holding(60)}",
        f"trap '' TERM; {holding(200)} & exit 0",
    ],
    ids=["together", "after-the-command"],
)
def test_a_job_whose_processes_hold_too_much_is_out_of_memory(rig, script):
    user = User(rig.cluster)
    assert outcome_of(user, user.submit("--mem", "128M", *sh(script))) == ("out_of_memory", 137)


def test_a_hog_dies_after_its_agents_restart_and_its_neighbour_lives(rig):
    wait = "until test -e go; do sleep 0.05; done"
    hog, neighbour = rig.start(f"{wait}; {holding(150)}"), rig.start(f"{wait}; echo alive")
    rig.restart_agent()
    Path(rig.cluster.sandbox(hog), "go").touch()
    status = rig.end_of(hog)
    assert (status["state"], status["reason"]) == ("TASK_FAILED", OOM)
    assert status["message"].startswith("Memory limit exceeded: Requested: 96MB Maximum Used: ")
    Path(rig.cluster.sandbox(neighbour), "go").touch()
    assert rig.result(neighbour).output == "alive"


def test_a_groups_tasks_share_a_limit_unless_they_have_their_own(rig):
    _, tasks = rig.launch_group((holding(100), {}), (holding(100), {}))
    assert [rig.end_of(task)["reason"] for task in tasks] == [OOM, OOM]
    own = {"container": on_host(linux_info={"share_cgroups": False})}
    _, (hog, sibling) = rig.launch_group((holding(100), own), ("sleep 600", own | {"mem": 512}))
    assert rig.end_of(hog)["reason"] == OOM
    assert rig.end_of(sibling)["state"] == "TASK_KILLED"


def test_under_posix_mem_only_jobs_are_limited(cluster):
    rig, user = Rig(cluster, isolation="posix/cpu,posix/mem"), User(cluster)
    task = rig.start(holding(150))
    eventually(lambda: rig.statistics(task)["mem_rss_bytes"] > 150 * MB)
    assert outcome_of(user, user.submit("--mem", "64M", *sh(holding(150))))[0] == "out_of_memory"
    assert rig.stop(task)["state"] == "TASK_KILLED"


def test_an_executors_limit_is_never_lowered_even_by_a_restart(tmp_path):
    def sized(megabytes):
        return from_wire([mesos.Resource("mem", "SCALAR", scalar=mesos.Value.Scalar(megabytes))])

    async def limit_after(*sizes):
        launch = Launch(id="a", kind="executor", sandbox="/", account=None, resources=sized(100))
        watcher = MemoryWatcher(Workspaces(tmp_path), lambda _: True)
        await watcher.recover({"a": launch}, None)
        for launch.resources in map(sized, sizes):
            watcher.update(launch)
        await watcher.close()
        return watcher.usage(launch)["mem_limit_bytes"] // MB

    assert [asyncio.run(limit_after(*sizes)) for sizes in ((), (500, 100), ())] == [100, 500, 500]


FORKS = """
    for _ in range(3):
        if not os.fork():
            {}
            os.write(1, b"."), os.read(0, 1), os._exit(0)
"""


@pytest.mark.parametrize(
    ("program", "dots", "megabytes"),
    [
        ("held = b'x' * SIZE\n" + textwrap.dedent(FORKS.format("pass")), 3, 40),
        ("held = mmap.mmap(-1, SIZE)\n" + textwrap.dedent(FORKS.format("touch(held)")), 3, 40),
        (textwrap.dedent(FORKS.format("held = b'x' * SIZE")), 3, 120),
        ("held = mmap.mmap(os.open(sys.argv[1], 0), SIZE, prot=mmap.PROT_READ); touch(held)", 0, 0),
        (
            "held = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE); held.write(bytes(SIZE))\n"
            "held.madvise(mmap.MADV_FREE)",
            0,
            0,
        ),
    ],
    ids=["copy-on-write", "shared", "private", "page-cache", "given-back"],
)
def test_each_page_counts_once_and_the_page_cache_not_at_all(program, dots, megabytes, tmp_path):
    (file := tmp_path / "file").touch()
    os.truncate(file, 40 * MB)
    if "sys.argv" in program and subprocess.getoutput(f"stat -fc %T {tmp_path}") == "tmpfs":
        pytest.skip("needs a temporary directory on a disk")
    start = "import mmap, os, sys\nSIZE = 40 << 20\ntouch = lambda pages: pages[::4096]\n"
    command = [sys.executable, "-ISc", f"{start}{program}\nos.write(1, b'.'), os.read(0, 1)", file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(dots + 1)
        held = memory_watcher.proportional_bytes(
            processes := process_tree(process.pid), with_swap=True
        )
        assert megabytes <= held / MB < megabytes + 20
        assert memory_watcher.resident_bytes(processes, with_swap=True) >= held


def test_a_child_that_has_yet_to_exec_does_not_double_its_parents_memory(tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    opening = f"[(os.POSIX_SPAWN_OPEN, 0, {str(gate)!r}, os.O_RDONLY, 0)]"
    spawn = f"os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={opening})"
    command = [sys.executable, "-ISc", f"import os; held = b'x' * (40 << 20); {spawn}"]
    with subprocess.Popen(command) as process:
        eventually(lambda: len(process_tree(process.pid)) == 2)
        held = memory_watcher.proportional_bytes(process_tree(process.pid), with_swap=False)
        gate.write_text("")
    assert 40 <= held / MB < 60


def test_a_process_whose_first_thread_has_ended_still_counts():
    program = (
        "import ctypes, os, threading; held = b'x' * (40 << 20);"
        "threading.Thread(target=os.read, args=(0, 1)).start(); ctypes.CDLL(None).pthread_exit(0)"
    )
    with subprocess.Popen([sys.executable, "-ISc", program], stdin=subprocess.PIPE) as process:
        eventually(lambda: ") Z " in Path(f"/proc/{process.pid}/stat").read_text())
        held = memory_watcher.proportional_bytes([process.pid], with_swap=False)
        process.kill()
    assert 40 <= held / MB < 60


def test_swap_counts_only_if_asked(monkeypatch):
    files = {
        "status": b"\nPPid:\t1\nVmSize:\t900 kB\nRssAnon:\t10 kB\nRssFile:\t5 kB\nVmSwap:\t600 kB",
        "smaps_rollup": b"1-2 ---p\nPss: 15 kB\nPss_Anon: 10 kB\nPss_Shmem: 0 kB\nSwapPss: 300 kB",
    }
    monkeypatch.setattr(memory_watcher, "read_proc", lambda _, name: files[name])
    monkeypatch.setattr(memory_watcher, "_rollup", lambda _: files["smaps_rollup"])
    assert [memory_watcher.resident_bytes([7], each) // 1024 for each in (False, True)] == [10, 610]
    assert [memory_watcher.proportional_bytes([7], each) // 1024 for each in (False, True)] == [
        10,
        310,
    ]

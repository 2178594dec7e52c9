"""An agent whose work directory has 200 MiB and 5,000 inodes, in a mount namespace of its own."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.jobs.user import User, sh
from tests.containers.rig import needs, servers_apart
from tests.support.waiting import eventually
from tests.support.workloads import Job

pytestmark = [needs(), pytest.mark.xdist_group("short-disk")]
MB = 2**20
HOG = "head -c 400M /dev/zero"
OUT = '"$RUNRIG_OUT"'


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master()
        (disk := cluster.root / "disk").mkdir()
        with servers_apart(f"mount -t tmpfs -o size=200m,nr_inodes=5000,mode=755 small {disk}"):
            cluster.start_agent("cpus:8;mem:8192", work_dir=disk)
        cluster.disk = Path(f"/proc/{cluster.agent.process.pid}/root{disk}")
        yield cluster


@pytest.fixture
def user(request, shared):
    request.node.cluster = shared
    yield (user := User(shared))
    (shared.disk / "other-files").unlink(missing_ok=True)
    user.cancel_all()
    eventually(lambda: not user.jobs(state="waiting,running"))
    user.ok("rm", *(job["id"] for job in user.jobs()))
    eventually(lambda: shutil.disk_usage(shared.disk).free > 180 * MB)


def fill(disk, percent):
    """With somebody else's file."""
    usage = shutil.disk_usage(disk)
    with contextlib.suppress(OSError), open(disk / "other-files", "ab", buffering=0) as file:
        file.write(bytes(usage.total * percent // 100 - usage.used))


def submit(user, script, *options):
    return user.submit("--mem=512M", *options, *sh(script))


def outcome(user, job):
    eventually(lambda: user.state(job) not in ("waiting", "running"))
    return user.tasks(job)[0]["attempts"][-1]["outcome"]


def start_neighbours(user, tmp_path):
    """One holds much and logs a little all the time, and fails if a line cannot be written."""
    gate = Job(tmp_path)
    script = f'head -c 90M /dev/zero > "$TMPDIR/held"; {gate.command}'
    job = submit(user, script.replace("sleep 0.1", "seq 50 || exit 1; sleep 0.02"))
    gate.pid()
    return job, gate


UNLINKED = (
    "import tempfile\nf = tempfile.TemporaryFile()\nfor _ in range(400): f.write(bytes(2**20))"
)


@pytest.mark.parametrize(
    "script",
    [
        HOG,
        f"{HOG} > {OUT}/big",
        f'{HOG} > "$TMPDIR/big"; sleep 600',
        f'cd "$MESOS_SANDBOX"; {HOG} | split -b 2M; exit 0',
        f"{sys.executable} -c '{UNLINKED}'",
        'cd "$TMPDIR"; seq 6000 | xargs touch; sleep 600',
    ],
    ids=["log", "result", "tmpdir", "scratch", "unlinked", "inodes"],
)
def test_a_task_that_would_fill_the_disk_fails_and_its_neighbour_lives(
    user, shared, tmp_path, script
):
    neighbour, gate = start_neighbours(user, tmp_path)
    hog = submit(user, f"echo began >&2; {script}")
    assert outcome(user, hog) == "out_of_disk"
    assert "its agent's disk" in user.ok("status", hog)
    sandbox = Path(f"{shared.disk}{user.tasks(hog)[0]['attempts'][0]['sandbox']}")
    assert set(os.listdir(sandbox)) == {"stdout", "stderr", "out"}
    assert (sandbox / "stderr").read_text().startswith("began\n")
    gate.finish()
    assert outcome(user, neighbour) == "succeeded"


def test_several_hogs_all_fail(user):
    # The slowest may find that the others have filled the disk. It is a hog only if it tries again.
    script = f'for _ in $(seq 600); do {HOG} >> "$TMPDIR/big"; sleep 0.1; done; sleep 600'
    job = submit(user, script, "--array=1-4")
    user.until(job, "failed")
    assert [task["attempts"][-1]["outcome"] for task in user.tasks(job)] == ["out_of_disk"] * 4


def test_others_files_stop_new_tasks_only_at_the_very_end_and_kill_none(user, shared, tmp_path):
    neighbour, gate = start_neighbours(user, tmp_path)
    fill(shared.disk, 91)
    kept = submit(user, f"echo log; head -c 5M /dev/zero > {OUT}/r")
    assert outcome(user, kept) == "succeeded"
    fill(shared.disk, 99)
    eventually(lambda: "takes no new task" in shared.agent.log.read_text().splitlines()[-1])
    waiting = submit(user, "true")
    eventually(lambda: "next to no free space" in user.ok("why", waiting))
    assert user.ok("logs", kept).split() == ["log"]
    gate.finish()
    assert outcome(user, neighbour) == outcome(user, waiting) == "succeeded"


def test_rm_works_on_a_full_disk(user, shared):
    job = submit(user, f"head -c 50M /dev/zero > {OUT}/r")
    assert outcome(user, job) == "succeeded"
    fill(shared.disk, 100)
    eventually(lambda: shutil.disk_usage(shared.disk).free)  # The ballast is given up.
    fill(shared.disk, 100)
    user.ok("rm", job)
    assert outcome(user, submit(user, "echo log")) == "succeeded"


def test_only_a_task_that_fails_on_a_full_disk_is_out_of_disk(user, shared, tmp_path):
    gate, other = Job(tmp_path), Job(tmp_path)
    failing = submit(user, f"{gate.command}; head -c 1M /dev/zero > {OUT}/r")
    innocent = submit(user, other.command)
    gate.pid(), other.pid()
    fill(shared.disk, 100)
    eventually(lambda: shutil.disk_usage(shared.disk).free)
    fill(shared.disk, 100)
    gate.finish(), other.finish()
    eventually(lambda: not (gate.alive() or other.alive()))
    eventually(lambda: not list(shared.disk.glob("jobs/*/*/tmp")))
    (shared.disk / "other-files").unlink()
    assert (outcome(user, failing), outcome(user, innocent)) == ("out_of_disk", "succeeded")


def test_scratch_makes_way_for_a_task(user, shared):
    earlier = submit(user, 'echo log; head -c 120M /dev/zero > "$MESOS_SANDBOX/left"')
    assert outcome(user, earlier) == "succeeded"
    script = f"for i in $(seq 30); do head -c 4M /dev/zero; sleep 0.02; done > {OUT}/r"
    assert outcome(user, submit(user, script)) == "succeeded"
    assert user.ok("logs", earlier).split() == ["log"]

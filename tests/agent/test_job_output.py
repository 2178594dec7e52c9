"""A job's logs and results: whole, in order, and never a success if they are not."""

import json
import os
import resource
import zlib

import psutil
import pytest

from runrig._internal.supervisor import messages
from tests.agent.supervised import AS_ROOT, nobody, supervised, until_there
from tests.support.waiting import eventually
from tests.support.workloads import running

LINES = 300_000
# It writes without a pause, but no more than 80 MB.
COUNTING = (
    "n=0; until [ -e go -o $n = 10000000 ]; do echo $((n += 1)); done; "
    f"{until_there('go')}; echo $n >&2"
)
NUMBERS = "".join(f"{number}\n" for number in range(1, LINES + 1))


@pytest.fixture
def supervisor():
    with supervised() as supervisor:
        yield supervisor


@pytest.fixture(params=["sandbox", "own file"])
def log(request, supervisor):
    """The options that put a task's stdout there, and how to read it."""
    if request.param == "sandbox":
        return {}, lambda task: task.log()
    path = supervisor.home / "log"
    return {"stdout_path": str(path)}, lambda _: path.read_text() if path.exists() else ""


@pytest.mark.parametrize("user", [None, pytest.param(nobody, marks=AS_ROOT)])
def test_reopening_a_stream_erases_nothing(supervisor, user):
    script = "echo one; echo two > /dev/stdout; echo three | tee /dev/stderr; echo 4 >/dev/fd/2"
    task = supervisor.sh(f"{script}; ls /proc/$$/fd", account=user and user())
    assert task.end().wait_status == 0
    assert (task.log(), task.log("stderr")) == ("one\ntwo\nthree\n0\n1\n2\n", "three\n4\n")


def test_the_end_is_reported_after_the_last_byte(supervisor, log):
    options, read = log
    task = supervisor.launch("seq", str(LINES), **options)
    assert task.end().wait_status == 0
    assert read(task) == NUMBERS
    eventually(lambda: supervisor.relays() == [])


def test_a_terminals_output_is_whole_too(supervisor, log):
    options, read = log
    task = supervisor.launch("seq", "50000", terminal=True, **options)
    assert task.end().wait_status == 0
    assert read(task).split() == NUMBERS.split()[:50000]


def test_a_task_writes_on_and_ends_with_no_supervisor(supervisor, log):
    options, read = log
    task = supervisor.sh(f"{until_there('go')}; seq {LINES}", **options)
    task.report(messages.ContainerStarted)
    (relay,) = supervisor.relays()
    assert relay.cmdline()[0] == "task-log-relay"
    supervisor.kill()
    supervisor.write("go", "")
    eventually(lambda: not running(relay.pid))
    assert read(task) == NUMBERS


def test_the_next_supervisor_takes_over_the_pipes(supervisor, log):
    options, read = log
    task = supervisor.sh(COUNTING, **options)
    eventually(lambda: read(task))
    (relay,) = supervisor.relays()
    supervisor.kill()
    supervisor.start()
    eventually(lambda: not running(relay.pid) and supervisor.relays())
    supervisor.write("go", "")
    assert task.end().fault is None
    assert read(task).split() == [str(n + 1) for n in range(int(task.log("stderr")))]


def test_a_killed_relay_is_replaced_and_no_byte_is_lost(supervisor):
    task = supervisor.sh(COUNTING)
    task.says("1\n")
    for _ in range(3):
        (relay,) = eventually(supervisor.relays)
        relay.kill()
        eventually(lambda: not psutil.pid_exists(relay.pid))  # noqa: B023
    supervisor.write("go", "")
    assert task.end().wait_status == 0
    assert task.log().split() == [str(n + 1) for n in range(int(task.log("stderr")))]


def test_a_task_that_lost_both_supervisor_and_relay_is_no_success(supervisor):
    task = supervisor.sh(f"trap '' PIPE; {until_there('go')}")
    task.report(messages.ContainerStarted)
    (relay,) = supervisor.relays()
    supervisor.kill()
    relay.kill()
    eventually(lambda: not running(relay.pid))
    supervisor.start()
    assert "may be lost" in task.end().fault[1]


def test_a_log_that_cannot_be_written_is_held_back_and_then_no_success(supervisor):
    patient = supervisor.sh(f"{until_there('go')}; seq {LINES}")
    patient.report(messages.ContainerStarted)
    (relay,) = supervisor.relays()
    eventually(lambda: relay.status() == "sleeping")
    resource.prlimit(relay.pid, resource.RLIMIT_FSIZE, (1000, -1))
    supervisor.write("go", "")
    end = supervisor.launch("seq", "1000").end()
    assert (end.wait_status, end.fault[0]) == (0, "log")
    assert end.fault[1].endswith("/stdout': File too large")
    resource.prlimit(relay.pid, resource.RLIMIT_FSIZE, (-1, -1))
    assert patient.end().fault is None
    assert patient.log() == NUMBERS


def test_a_failed_write_to_the_users_file_ends_the_task(supervisor):
    brief = supervisor.launch("echo", "lost", stdout_path="/dev/full")
    lasting = supervisor.sh("echo lost; exec sleep 600", stdout_path="/dev/full")
    for task in (brief, lasting):
        assert task.end().fault[1].endswith("'/dev/full': No space left on device")


def test_a_users_file_that_hangs_holds_up_no_other_task(supervisor):
    stuck = supervisor.sh(f"{until_there('go')}; echo late", stdout_path=f"{supervisor.home}/log")
    stuck.report(messages.ContainerStarted)
    (relay,) = supervisor.relays()
    relay.suspend()
    supervisor.write("go", "")
    other = supervisor.launch("echo", "free")
    assert (other.end().wait_status, other.log()) == (0, "free\n")
    relay.resume()
    assert stuck.end().wait_status == 0
    assert (supervisor.home / "log").read_text() == "late\n"


def test_attempts_append_and_the_sandbox_says_where(supervisor):
    path = supervisor.home / "new/logs/both"
    for attempt in "12":
        script = f"for n in a b; do echo {attempt}$n; echo e$n > /dev/stderr; done"
        task = supervisor.sh(script, stdout_path=str(path), stderr_path=str(path), umask=0o027)
        task.end()
    assert path.read_text().split() == ["1a", "ea", "1b", "eb", "2a", "ea", "2b", "eb"]
    assert [each.stat().st_mode & 0o777 for each in (path, path.parent)] == [0o640, 0o750]
    places = json.loads((task.sandbox / ".runrig/places.json").read_text())
    check = [12, zlib.crc32(path.read_bytes()[12:])]
    assert places == {"stdout": {"path": str(path), "start": 12, "end": 24, "check": check}}


def test_only_stderr_may_go_to_the_users_file(supervisor):
    task = supervisor.sh("echo out; echo err >&2", stderr_path=f"{supervisor.home}/errors")
    task.end()
    assert (task.log(), (supervisor.home / "errors").read_text()) == ("out\n", "err\n")


@AS_ROOT
def test_the_users_files_are_opened_with_the_users_rights(supervisor):
    home, account = supervisor.home, nobody()
    supervisor.write("private", "root's", 0o600)
    refused = supervisor.launch("true", account=account, stdout_path=f"{home}/private")
    assert refused.end().failure.endswith("private': Permission denied")
    paths = {"stdout_path": f"{home}/logs/out", "results_path": f"{home}/kept/0"}
    supervisor.sh("id -un; touch $RUNRIG_OUT/r", account=account, **paths).end()
    assert (home / "logs/out").read_text() == "nobody\n"
    assert {path.owner() for path in home.rglob("*") if path.name != "private"} == {"nobody"}


@pytest.mark.parametrize(
    ("name", "cause"), [("fifo", "It is a pipe"), ("/dev/stdout", "It is a pipe"), (".", "Is a d")]
)
def test_a_log_must_be_a_file(supervisor, name, cause):
    os.mkfifo(supervisor.home / "fifo")
    end = supervisor.launch("true", stdout_path=str(supervisor.home / name)).end()
    assert cause in end.failure


def test_results_never_go_into_another_jobs(supervisor):
    kept = supervisor.home / "kept"

    def failure(key, place="0"):
        task = supervisor.sh(f"touch $RUNRIG_OUT/{key}", key=key, results_path=f"{kept}/{place}")
        return task.end().failure or ""

    assert [failure("1-a"), failure("1-a"), failure("2-b", "1")] == ["", "", ""]
    assert "belongs to another job (1)" in failure("2-b")
    assert "belongs to another job (1)" in failure("2-b", "0/inner/0")
    (kept / "0/1-a").unlink()
    assert "belongs to another job (1)" in failure("1-f")
    (kept / "0").rmdir()
    assert failure("2-b") == ""
    assert os.listdir(kept / "0") == ["2-b"]
    (kept / "2").mkdir()
    (kept / "3/thesis").mkdir(parents=True)
    assert failure("2-b", "2") == ""
    assert "holds files that are not this job's" in failure("2-b", "3")


def test_of_jobs_that_claim_results_at_once_one_wins(supervisor):
    place = f"{supervisor.home}/kept/0"
    tasks = [supervisor.launch("true", key=f"{n}-a", results_path=place) for n in range(8)]
    assert [task.end().failure is not None for task in tasks].count(False) == 1


def test_a_launch_fails_with_its_cause_once_descriptors_run_out():
    with supervised("prlimit", "--nofile=40") as supervisor:
        tasks = [supervisor.sh(f"echo up; {until_there('go')}; echo down") for _ in range(20)]
        assert "Too many open files" in tasks[-1].end().failure
        supervisor.write("go", "")
        started = [task for task in tasks[:-1] if task.end().failure is None]
        assert len(started) >= 5
        assert {task.log() for task in started} == {"up\ndown\n"}

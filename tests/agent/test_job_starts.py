"""What a job's task starts with: its script, input and limits; or why it cannot start."""

import errno
import resource
import shutil
from pathlib import Path

import pytest

from runrig._internal.agent.isolators.job_launch import stack_limits
from runrig._internal.supervisor import messages
from runrig.wire import mesos
from tests.agent.supervised import AS_ROOT, PYTHON, nobody, supervised

pytestmark = pytest.mark.xdist_group("job-starts")


@pytest.fixture(scope="module")
def supervisor():
    with supervised() as supervisor:
        yield supervisor


@pytest.mark.parametrize(
    ("script", "output"),
    [
        (b'echo "${0##*/}" "$1"', "job.sh a b\n"),
        (b'#! /bin/sh -e \necho "$1"; false; echo on', "a b\n"),
        (b"#!/usr/bin/env cat\n", None),
        (b"#!/bin/sh\necho long\nexit\n" + b"\xff" * 2**20, "long\n"),
    ],
    ids=["bare", "option", "env", "binary"],
)
def test_a_stored_script_runs_under_its_own_first_line(supervisor, script, output):
    task = supervisor.launch("some/job.sh", "a b", script=script)
    assert task.end().failure is None
    assert task.log() == (output or script.decode())


@pytest.mark.parametrize(
    ("content", "code", "cause"),
    [
        (b"#!/bin/sh\r\ntrue\r\n", 126, "CRLF"),
        (b"#!/bin/sh -e\r\ntrue\r\n", 126, "CRLF"),
        (b"#!/usr/bin/env sh\r\ntrue\r\n", 126, "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 126, "byte order mark"),
        (b"#!/bin/nonesuch\n", 126, "the interpreter '/bin/nonesuch' in its #! line does not"),
        (b"#!/usr/bin/env nonesuch\n", 127, "'nonesuch' in its #! line is not on PATH"),
        (b"#!/etc/passwd\n", 126, "is not executable"),
    ],
)
def test_a_bad_first_line_is_named_whether_the_script_is_stored_or_not(
    supervisor, content, code, cause
):
    supervisor.write("bad.sh", content)
    for task in (supervisor.launch("./bad.sh"), supervisor.launch("bad.sh", script=content)):
        end = task.end()
        assert (end.start_failure, cause in end.failure) == (code, True), end


@pytest.fixture(scope="module")
def programs(supervisor):
    supervisor.write("here.sh", "#!/bin/sh\n")
    supervisor.write("data.sh", "#!/bin/sh\n", 0o644)
    supervisor.write("bare.sh", "true\n")
    supervisor.write("noise", b"\0\1\2")
    supervisor.write("foreign", Path(shutil.which("true")).read_bytes().replace(b"/ld-", b"/xx-"))
    (supervisor.home / "folder").mkdir()
    (supervisor.home / "dangling").symlink_to("gone")


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [
        ("here.sh", 127, "not on PATH; write ./here.sh"),
        ("data.sh", 127, "write ./data.sh, and give it execute permission"),
        ("./data.sh", 126, "chmod +x ./data.sh"),
        ("./bare.sh", 126, "no #! line"),
        ("./noise", 126, "no program for this kind of machine"),
        ("./foreign", 126, "needs the loader '/lib"),
        ("./folder", 126, "is a directory"),
        ("./dangling", 127, "a link to 'gone', which does not exist"),
        ("echo hello", 127, "no shell reads the command, so use sh -c"),
        ("nonesuch", 127, "No such file or directory"),
        ("./nonesuch", 127, "No such file or directory"),
    ],
)
def test_a_program_that_cannot_start_gets_its_cause(supervisor, programs, program, code, cause):
    end = supervisor.launch(program).end()
    assert (end.start_failure, cause in end.failure) == (code, True), end


def test_a_start_that_a_system_call_failed_has_its_errno(supervisor, programs):
    ends = [supervisor.launch(program).end() for program in ("./nonesuch", "./noise")]
    assert [end.errno for end in ends] == [errno.ENOENT, errno.ENOEXEC]


def test_done_is_reported_only_if_the_task_said_so(supervisor):
    ends = [supervisor.sh(script).end() for script in ("touch $RUNRIG_DONE", "true")]
    assert [end.is_done for end in ends] == [True, False]


@pytest.mark.parametrize("user", [None, pytest.param(nobody, marks=AS_ROOT)])
def test_input_is_passed_whole_and_then_ends(supervisor, user):
    task = supervisor.launch("cat", "/dev/stdin", stdin=True, account=user and user())
    data = bytes(range(256)) * 1024
    for piece in (data, data, b""):
        task.order(messages.WriteInput, piece)
        task.report(messages.InputWritten)
    task.order(messages.BreakInput)
    end = task.end()
    assert (end.wait_status, end.fault is not None) == (0, False)
    assert (task.sandbox / "stdout").read_bytes() == 2 * data


def test_input_that_breaks_off_is_not_taken_for_its_end():
    with supervised() as supervisor:
        task = supervisor.sh("cat; echo ended", stdin=True)
        task.order(messages.WriteInput, b"half\n")
        task.says("half")
        task.order(messages.BreakInput)
        task.order(messages.WriteInput, b"")
        supervisor.launch("sleep", "0.1").end()
        assert task.log() == "half\n"
        supervisor.kill()
        supervisor.start()
        assert task.end().fault[0] == "input"


def test_how_the_agent_was_started_makes_no_difference(supervisor):
    odd = (
        "import os, resource as r, signal as s, sys; os.umask(0o077);"
        "s.signal(s.SIGUSR1, s.SIG_IGN); s.pthread_sigmask(s.SIG_BLOCK, [s.SIGTERM, s.SIGCHLD]);"
        "os.geteuid() or os.nice(5);"
        "[r.setrlimit(w, (2**31, r.getrlimit(w)[1])) for w in (r.RLIMIT_AS, r.RLIMIT_FSIZE)];"
        "r.setrlimit(r.RLIMIT_STACK, (2**22, r.getrlimit(r.RLIMIT_STACK)[1]));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    script = "umask; nice; cat /proc/self/limits; exec grep -E 'Sig(Ign|Blk)' /proc/self/status"
    with supervised(*PYTHON.split(), "-c", odd) as other:
        tasks = [each.sh(script) for each in (supervisor, other)]
        assert [task.end().wait_status for task in tasks] == [0, 0]
        assert tasks[0].log() == tasks[1].log()
        assert tasks[0].log().startswith("0022\n")


def test_the_umask_and_stack_limit_are_the_submitters(supervisor):
    for asked in (4000 * 1024, -1):
        task = supervisor.sh("umask; ulimit -Ss; ulimit -Hs", umask=0o002, stack_limit=asked)
        assert task.end().wait_status == 0
        umask, soft, hard = task.log().split()
        assert (umask, soft) == ("0002", hard if asked < 0 else "4000")


def test_the_stack_limit_is_capped_at_the_hard_one(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2**20, 2**24))
    asked = (None, -1, 2**30, 2**22)
    limits = [stack_limits(mesos.JobInfo("1-a", stack_limit=each)) for each in asked]
    assert limits == [(soft, 2**24) for soft in (2**23, 2**24, 2**24, 2**22)]

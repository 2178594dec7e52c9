"""What runs is what the submitter meant, and commands do what they report."""

import os
import subprocess
from pathlib import Path

import pytest

from runrig.jobs import Client
from tests.cli.jobs.user import SHARED, sh
from tests.support.proxy import Proxy
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, eventually

pytestmark = SHARED

GATE = sh("until [ -e go ]; do sleep 0.05; done")


def piped(data, *words):
    return subprocess.run([*RUNRIG, *words], input=data, capture_output=True, timeout=DEADLINE)


def test_a_script_runs_as_it_was_with_all_that_follows_it(user):
    Path("job.sh").write_bytes(b'#!/bin/bash\r\nwords=("$@")\r\nprintf "%s|" "${words[@]}"\r\n')
    Path("jobs.toml").write_text('[jobs.filed]\nscript = "job.sh"\nargs = ["file", 1]\n')
    gate = user.submit(*GATE)
    typed = user.submit("--after", gate, "job.sh", "--after_any", "--", "-h", "a b")
    filed = user.submit("--after", gate, "-f", "jobs.toml")
    with Client() as client:
        called = client.submit(script=Path("job.sh"), args=["python"], after=gate).id
    Path("job.sh").unlink()
    Path("go").touch()
    user.ok("wait", typed, filed, called)
    printed = [user.ok("logs", job) for job in (typed, filed, called)]
    assert printed == ["--after_any|--|-h|a b|", "file|1|", "python|"]


def test_a_script_may_be_piped_but_not_to_a_bare_shell(user):
    assert piped(b"echo $1", "run", "-", "piped").stdout == b"piped\n"
    assert "runrig submit - < job.sh" in user.fails("submit", "--", "bash")
    assert user.fails("submit", "python", "x.py").endswith("runrig submit -- python x.py")


@pytest.mark.parametrize("size", [0, 5 * 2**20 + 1])
def test_stdin_is_passed_on_byte_for_byte(user, size):
    data = os.urandom(size)
    result = piped(data, "run", "--stdin", "--", "cat")
    assert (result.returncode, result.stderr, result.stdout == data) == (0, b"", True)


def test_a_task_need_not_read_all_of_its_input(user):
    with open("/dev/zero") as endless:
        command = [*RUNRIG, "run", "--stdin", "--", "head", "-c3"]
        result = subprocess.run(command, stdin=endless, capture_output=True, timeout=DEADLINE)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"\0\0\0", b"")


def test_half_of_the_input_is_no_success(user, shared_cluster):
    with Proxy(shared_cluster.master.port) as proxy:
        words = ["run", "--master", proxy.address, "--name=half", "--stdin", *sh("cat > got")]
        with subprocess.Popen(
            [*RUNRIG, *words], stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
        ) as run:
            run.stdin.write(b"half")
            eventually(lambda: Path("got").exists() and Path("got").read_text() == "half")
            proxy.cut()
            assert run.wait(DEADLINE) == 125
            assert b"did not get all of its input" in run.stderr.read()
    assert user.state("half") == "cancelled"


def test_tools_limits_and_what_is_asked_for_are_carried(user):
    task = "echo $(umask) $(ulimit -s) $VIRTUAL_ENV $LAB_A $OTHER"
    mine = {"VIRTUAL_ENV": "/venv", "LAB_A": "a", "OTHER": "other"}

    def seen(*options):
        shell = ["sh", "-c", 'umask 027; ulimit -S -s 4000; exec "$@"', "sh"]
        command = [*shell, *RUNRIG, "run", *options, *sh(task)]
        return subprocess.check_output(command, env=os.environ | mine, timeout=DEADLINE)

    assert seen("--env=LAB_*") == b"0027 4000 /venv a\n"
    assert seen("--env-all", "--env=LAB_A=b") == b"0027 4000 /venv b other\n"


def test_cancel_takes_the_newest_unfinished_and_names_the_others(user):
    oldest, older = (user.submit("--name=twins", *GATE) for _ in range(2))
    user.until(newest := user.submit("--name=twins", "--", "true"), "succeeded")
    assert user.run("cancel", "twins").stderr.endswith(f"named twins go on: {oldest}\n")
    assert (user.state(oldest) == "cancelled", user.state(older)) == (False, "cancelled")
    assert user.run("cancel", newest).stderr == f"job {newest} (twins) had already ended\n"


def test_retry_says_what_it_did_not_do(user):
    job = user.submit("--array=1-2", *sh("[ $RUNRIG_INDEX = 2 ] && sleep 999"))
    user.until(f"{job}.1", "failed")
    user.until(f"{job}.2", "running")
    assert "has nothing to run again" in user.run("retry", f"{job}.2").stderr
    user.fails("retry", f"{job}.2", "--time=1h")
    assert "stay in force for 1 running task" in user.run("retry", job, "--time=1h").stderr


def test_what_is_kept_shows_until_it_is_removed(user):
    job = user.submit("--name=kept", "--role=keeper", "--no-requeue", *sh("head -c2048 /dev/zero"))
    user.until(job, "succeeded")
    status = user.ok("status", job)
    assert "keeps 2K of output" in status and "--no-requeue" in status
    header, *rows = user.rows("usage")
    assert header[-2:] == ["KEPT-JOBS", "KEPT"]
    assert [row[-2:] for row in rows if row[0] == "keeper"] == [["1", "2K"]]
    assert "is a task" in user.fails("rm", "kept.0")
    assert user.ok("rm", "--older-than=30d") == "removed no jobs\n"
    assert user.ok("rm", "kept") == f"removed job {job}, with 2K of output\n"
    assert user.ok("rm", job) == f"already removed: job {job}\n"
    user.fails("status", job)


@pytest.mark.parametrize("words", [[], ["1", "--older-than=1d"]])
def test_rm_takes_jobs_or_an_age(user, words):
    assert "but not both" in user.fails("rm", *words)


def test_status_and_run_tell_of_processes_that_were_killed(user):
    result = user.run("run", "--name=leaver", *sh("sleep 999 &"))
    said = "killed 1 process that outlived the command"
    assert (result.returncode, said in result.stderr) == (0, True)
    assert said in user.ok("status", "leaver") and said in user.ok("status", "leaver.0")

"""`logs` and `run` give every byte as it comes, or say that they could not."""

import hashlib
import json
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from runrig.jobs import Client, Refused, Unreachable
from tests.cli.jobs.test_get import sandbox_of
from tests.cli.jobs.user import SHARED, User, sh
from tests.cli.program import runrig, started
from tests.support.proxy import Proxy
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, eventually

pytestmark = SHARED


def ended(user, *words):
    job = user.submit(*words)
    user.run("wait", job)
    return job


def first_task(user, job):
    with Client(user.master) as client:
        return client.job(job).tasks()[0]


def shown(process, text):
    """All that it has printed once that holds the text."""
    os.set_blocking(process.stdout.fileno(), False)
    output = bytearray()
    eventually(lambda: output.extend(process.stdout.read() or b"") or text in output)
    os.set_blocking(process.stdout.fileno(), True)
    return bytes(output)


def test_every_byte_comes_once_through_broken_connections(user, shared_cluster):
    script = "head -c 3000000 /dev/zero; seq 4000000"
    expected = hashlib.sha256(subprocess.check_output(["sh", "-c", script]))
    with (
        Proxy(shared_cluster.master.port) as proxy,
        started("run", f"--master={proxy.address}", *sh(script), text=False) as run,
    ):
        digest = hashlib.sha256()
        while data := run.stdout.read(5_000_000):
            digest.update(data)
            proxy.cut()
        assert (run.wait(DEADLINE), digest.digest()) == (0, expected.digest())


def test_a_stdout_that_never_blocks_loses_nothing_and_a_full_one_fails(user):
    job = ended(user, "--", "seq", "200000")
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with started("logs", job, stdout=writing) as logs, open(reading) as pipe:
        os.close(writing)
        assert pipe.read().split() == [str(number) for number in range(1, 200001)]
        assert logs.wait(DEADLINE) == 0
    with open("/dev/full", "wb") as full, started("logs", job, stdout=full) as logs:
        assert (logs.wait(DEADLINE), "No space left" in logs.stderr.read()) == (2, True)


def test_a_prompt_and_a_progress_bar_are_shown_while_an_array_runs(user, job):
    script = f"[ {{index}} = 1 ] && exit; printf '10%%\\r20%%\\rname? '; {job.command}; echo ok"
    with started("run", "--array=1-2", *sh(script), text=False) as run:
        assert shown(run, b"name? ") == b"2: 10%\r20%\rname? "
        job.finish()
        assert (run.stdout.read(), run.wait(DEADLINE)) == (b"ok\n", 0)


def test_long_lines_of_several_tasks_stay_whole(user):
    script = "head -c 3000000 /dev/zero | tr '\\0' {index}; printf '\\nend'; printf err >&2"
    expected = [f"{index}: {text}" for index in "12" for text in (index * 3_000_000, "end", "err")]
    for words in (["run", "--name=long", "--array=1-2", *sh(script)], ["logs", "long"]):
        output = subprocess.check_output([*RUNRIG, *words], stderr=subprocess.STDOUT, text=True)
        assert sorted(map(hash, output.splitlines())) == sorted(map(hash, expected))


def test_every_attempt_is_followed_and_can_be_read_later(user):
    result = user.run("run", "--name=stubborn", "--retries=12", *sh("echo $RUNRIG_ATTEMPT; false"))
    assert result.stdout.split() == [str(number) for number in range(1, 14)]
    assert user.ok("logs", "stubborn", "--attempt=2") == "2\n"


def test_a_log_that_was_cut_or_removed_is_a_failure(user, shared_cluster):
    job = ended(user, "--array=1-3", "--", "echo", "whole")
    first, second, _ = (sandbox_of(shared_cluster, task["attempts"][0]) for task in user.tasks(job))
    os.truncate(first / "stdout", 2)
    shutil.rmtree(second)
    result = user.run("logs", job)
    assert (result.returncode, result.stdout) == (2, "1: wh\n3: whole\n")
    assert "only 2 of the 6 bytes" in result.stderr and "only 0 of the 6 bytes" in result.stderr
    with pytest.raises(Refused, match="only 2 of the 6 bytes"):
        first_task(user, job).stdout()


@pytest.mark.parametrize(
    "deletion", ["rm stdout; echo later", ": > stdout", "rm -r * .runrig; echo x"]
)
def test_so_is_a_log_that_its_own_task_deleted_on_the_way(user, deletion):
    script = f"cd $MESOS_SANDBOX; echo early; until [ -s stdout ]; do sleep 0.01; done; {deletion}"
    user.until(job := user.submit(*sh(script)), "succeeded")
    assert user.run("logs", job).returncode == 2


def test_each_attempt_has_its_own_part_of_the_users_file(user):
    script = "echo out$RUNRIG_ATTEMPT; echo err >&2; [ $RUNRIG_ATTEMPT = 2 ]"
    result = user.run("run", "--name=appends", "--retries=1", "--output=log", *sh(script))
    assert (result.returncode, result.stdout) == (0, "out1\nerr\nout2\nerr\n")
    assert user.ok("logs", "appends", "--attempt=1") == "out1\nerr\n"
    task = first_task(user, "appends")
    assert (task.stdout(), task.stderr()) == ("out2\nerr\n", "")

    os.truncate("log", 9)
    assert "has been cut from 18 bytes to 9" in user.fails("logs", "appends")
    os.unlink("log")
    assert "No such file" in user.fails("logs", "appends")
    os.mkfifo("log")
    assert "It is a pipe" in user.fails("logs", "appends")


@pytest.mark.parametrize(
    ("option", "expected"), [("--error=log", ("out\n", "err\n")), ("--output=/dev/null", ("", ""))]
)
def test_one_stream_elsewhere_or_both_discarded(user, option, expected):
    result = user.run("run", option, *sh("echo out; echo err >&2"))
    assert (result.returncode, result.stdout, result.stderr) == (0, *expected)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run a task as another user")
def test_the_users_files_are_read_with_only_that_users_rights(user, shared_cluster):
    job = ended(user, "--output=log", "--", "echo", "mine")
    sandbox = sandbox_of(shared_cluster, user.tasks(job)[0]["attempts"][0])
    os.chown(sandbox, pwd.getpwnam("nobody").pw_uid, -1)
    with tempfile.NamedTemporaryFile("w", buffering=1, dir="/tmp") as file:
        file.write("root's\n")
        (sandbox / ".runrig/places.json").write_text(json.dumps({"stdout": {"path": file.name}}))
        os.chmod(file.name, 0o660)
        assert "Permission denied" in user.fails("logs", job)
        os.chmod(file.name, 0o604)
        assert user.ok("logs", job) == "root's\n"


def test_following_tells_of_processes_that_were_killed(user):
    job = ended(user, *sh("sleep 999 & echo done"))
    result = user.run("logs", "-f", job)
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "killed 1 process that outlived the command" in result.stderr


def test_reading_outlasts_restarts_a_hung_reader_and_the_agent(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = User(cluster.start())
    script = "echo log; echo 1 > $RUNRIG_OUT/r"
    own = ended(user, "--mem=64M", "--output=log", "--results=kept", *sh(script))
    large = ended(user, "--mem=64M", "--", "seq", "5000000")
    with started("logs", large, f"--master={user.master}", text=False) as logs:
        output = b""
        for server in cluster.servers:
            output += logs.stdout.read(2**20)
            server.restart()
        output += logs.stdout.read()
        is_intact = output == subprocess.check_output(["seq", "5000000"])
        assert (logs.wait(DEADLINE), is_intact) == (0, True)

    assert user.ok("logs", own) == "log\n"
    children = psutil.Process(cluster.agent.process.pid).children()
    (reader,) = [child for child in children if "user_files" in " ".join(child.cmdline())]
    reader.suspend()  # As on a file system that hangs.
    with started("logs", own, f"--master={user.master}") as one, started(*one.args[-3:]) as two:
        eventually(lambda: 0 in (one.poll(), two.poll()))
        assert {one.poll(), two.poll()} == {0, None}
    eventually(lambda: not reader.is_running())

    cluster.agent.kill()
    eventually(lambda: not cluster.agent_entry()["active"])
    monkeypatch.setattr("runrig._internal.jobs.client.reader._SILENT_AGENT_TIMEOUT_SECONDS", 0)
    with Client(user.master) as client:
        assert client.job(own).tasks()[0].stdout() == "log\n"
        client.job(own).get("got")
        assert Path("got/0/r").read_text() == "1\n"
        Path("kept/.runrig/0").write_text("1-ffff\n")
        with pytest.raises(Unreachable, match="disconnected"):
            client.job(own).get("again")
        with pytest.raises(Unreachable, match="disconnected"):
            client.job(large).tasks()[0].stdout()


def test_a_services_capped_log_is_a_failure(cluster):
    cluster.start_master()
    cluster.start_agent(max_log_size="64KB")
    user = User(cluster)
    job = user.submit("--service", "--mem=64M", *sh("seq 200000; sleep 999"))
    eventually(lambda: "--max_log_size" in user.run("logs", job).stderr)
    result = runrig("logs", job, f"--master={user.master}")
    assert (result.returncode, result.stdout.endswith("199999\n200000\n")) == (2, True)

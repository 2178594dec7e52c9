"""`runrig exec`, and `Job.exec`."""

import contextlib
import os
import subprocess
import termios

import pytest

from runrig._internal.jobs.client import tunnel
from runrig._internal.jobs.client.exec_session import ExecSession
from runrig._internal.jobs.client.queue import QueueClient
from runrig.jobs import Client, Refused
from tests.cli.jobs.user import Terminal, sh
from tests.support.local_users import needs_root
from tests.support.processes import sleepers
from tests.support.server import RUNRIG
from tests.support.site import auth_of
from tests.support.waiting import DEADLINE, eventually, settles

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]

FACTS = "id; pwd; umask; echo $A $TMPDIR; cat /proc/self/cgroup; readlink /proc/self/ns/*"
UNTIL_TOLD = "until test -e $TMPDIR/go; do sleep 0.1; done"


@pytest.fixture
def job(lab, monkeypatch):
    """A job of nobody's, who is also the user of commands that are started by hand."""
    for name in ("RUNRIG_MASTER", "RUNRIG_CREDENTIAL"):
        monkeypatch.setenv(name, lab.nobody.environment[name])
    job = lab.nobody.submit("--env=A=b", *sh(f'echo "$({FACTS})"; {UNTIL_TOLD}'))
    lab.until_running(job, 1)
    return job


def started(job, script):
    """A command that has printed its first line."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([*RUNRIG, "exec", job, *sh(script)], **pipes)
    assert process.stdout.readline() == b"up\n"
    return process


def test_owner_and_operator_get_what_the_task_has_and_others_are_refused(lab, job):
    facts = eventually(lambda: lab.nobody.ok("logs", job))
    assert lab.nobody.ok("exec", job, *sh(FACTS)) == facts
    answer = lab.operator.run(
        "exec", "--json", "--env=B=c", job, *sh("id -un; echo $B >&2; exit 7")
    )
    assert answer.returncode == 7
    assert '"stdout": "nobody\\n"' in answer.stdout
    assert '"stderr": "c\\n"' in answer.stdout
    assert "belongs to 'nobody'" in lab.daemon.fails("exec", job, "--", "id", code=125)
    assert "Cannot run 'nope'" in lab.nobody.fails("exec", job, "--", "nope", code=127)


def test_the_agent_refuses_a_user_who_knows_the_container(lab, job, monkeypatch):
    with contextlib.closing(QueueClient(None)) as queue:
        task = tunnel.running_task(queue, job)
    monkeypatch.setenv("RUNRIG_CREDENTIAL", lab.daemon.credential)
    with contextlib.closing(QueueClient(None)) as queue, pytest.raises(Refused, match="of yours"):
        ExecSession(queue.transport, task, ["id"], {})
    path = f"/exec?container={task.attempt['container_id']}"
    for agent in lab.cluster.agents:
        direct = agent.as_user(auth_of(lab.cluster, "daemon"))
        assert direct.request("GET", path, headers={"Upgrade": "runrig-exec"}).status == 401


def test_python_passes_every_byte_and_its_timeout_kills(lab, job):
    data = os.urandom(3 * 2**20)
    with Client() as client:
        running = client.job(job)
        result = running.exec("tee /dev/stderr; kill -TERM $$", input=data)
        assert (result.exit_code, result.stdout, result.stderr) == (143, data, data)
        assert running.exec(["head", "-c", 3], input=data).stdout == data[:3]
        assert running.exec("echo $N", env={"N": 1}).stdout == b"1\n"
        assert running.exec(["/etc/passwd"]).exit_code == 126
        with pytest.raises(TimeoutError):
            running.exec("sleep 71001", timeout=0.2)
        with pytest.raises(ValueError, match="null character"):
            running.exec(["a\0b"])
    settles(lambda: sleepers(71001), 0)


def test_a_terminal_has_its_size_and_is_restored(job):
    script = "stty size; trap 'stty size' WINCH; trap 'exit 4' INT; echo up; " + UNTIL_TOLD
    with Terminal("exec", job, *sh(script), size=(30, 90)) as terminal:
        terminal.shows("30 90\r\nup")
        termios.tcsetwinsize(terminal.device, (40, 70))
        terminal.shows("40 70")
        terminal.type("\x03")
        assert terminal.exit_code() == 4
        assert termios.tcgetattr(terminal.device) == terminal.usual_mode


def test_input_that_ends_within_a_line_ends_on_a_terminal_too(job):
    command = [*RUNRIG, "exec", "--tty", job, "--", "wc", "-c"]
    assert subprocess.check_output(command, input=b"abc", timeout=DEADLINE) == b"abc3\r\n"


def test_nothing_outlives_the_client_or_the_task(lab, job):
    script = "(setsid env -i sleep 71002 &); echo up; cat; touch $TMPDIR/whole"
    with started(job, script) as client:
        settles(lambda: sleepers(71002), 1)
        client.kill()
    settles(lambda: sleepers(71002), 0)

    with started(job, "trap 'exit 9' TERM; echo up; while :; do sleep .1; done") as client:
        client.terminate()
        assert client.wait() == 9

    script = "(setsid sleep 71002 &); test -e $TMPDIR/whole || echo up; touch $TMPDIR/go; cat"
    with started(job, script) as client:
        assert client.wait() == 137
        assert b"its task has ended" in client.stderr.read()
    lab.nobody.until(job, "succeeded")
    assert sleepers(71002) == 0
    assert lab.job(job)["killed_processes"] == 0
    assert "up" not in lab.nobody.ok("logs", job).split()
    assert "has ended" in lab.nobody.fails("exec", job, "--", "true", code=125)

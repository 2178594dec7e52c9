"""The examples, run as their docstrings say."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.lending import demanding, request, start
from tests.support.proxy import Proxy
from tests.support.transport import HOST
from tests.support.waiting import DEADLINE, eventually, settles
from tests.support.workloads import running

EXAMPLES = Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def started(name, *arguments, **environment):
    with subprocess.Popen(
        [sys.executable, "-u", EXAMPLES / name, *arguments],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Even under `make &`.
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def on(cluster):
    return {"RUNRIG_MASTER": f"{HOST}:{cluster.master.port}"}


def outcome(process):
    lines = process.communicate(timeout=2 * DEADLINE)[0].splitlines()
    return process.returncode, lines


def test_the_framework_is_under_50_lines():
    assert len((EXAMPLES / "framework.py").read_text().splitlines()) < 50


def test_the_framework_runs_more_commands_than_fit_at_once(cluster, tmp_path):
    cluster.start("cpus:1;mem:256")
    commands = [f"touch {tmp_path}/{index}" for index in range(4)]
    with started("framework.py", *commands, "false", **on(cluster)) as process:
        code, lines = outcome(process)
    assert code == 1
    assert sorted(lines) == [
        *(f"task-{n} TASK_FINISHED" for n in range(4)),
        "task-4 TASK_FAILED: Command exited with status 1",
    ]
    assert len(list(tmp_path.iterdir())) == 4
    assert cluster.frameworks() == {}


def test_the_framework_suppresses_when_idle_and_survives_the_master(cluster, job):
    with (
        Proxy(cluster.start().master.port) as proxy,
        started("framework.py", job.command, RUNRIG_MASTER=proxy.address) as process,
    ):
        assert job.alive()
        eventually(lambda: b'"SUPPRESS"' in proxy.sent)
        cluster.master.restart()
        eventually(lambda: b'"suppressed_roles":["*"]' in proxy.sent)
        job.finish()
        assert outcome(process) == (0, ["task-0 TASK_FINISHED"])


@pytest.mark.parametrize(
    "command", [("framework.py", "sleep 1000"), ("preemptible_framework.py", "{tmp}", "90000")]
)
def test_ctrl_c_ends_a_frameworks_tasks(cluster, tmp_path, command):
    cluster.start()
    with started(*(word.format(tmp=tmp_path) for word in command), **on(cluster)) as process:
        eventually(lambda: "TASK_RUNNING" in cluster.tasks().values())
        process.send_signal(signal.SIGINT)
        assert outcome(process) == (130, [])
    assert cluster.frameworks() == {}


def test_the_framework_refuses_an_empty_command(cluster):
    with started("framework.py", "", **on(cluster.start())) as process:
        assert outcome(process) == (1, [])
    assert cluster.frameworks() == {}


def test_the_custom_executor_serves_all_tasks_from_one_process(cluster):
    cluster.start()
    with started("executor_framework.py", "2026", "97", "x", **on(cluster)) as process:
        code, lines = outcome(process)
    assert (code, lines[:2]) == (1, ["2026 = 2 x 1013", "97 = 97"])
    assert lines[2].startswith("x failed: invalid literal")
    (framework,) = eventually(lambda: cluster.agent.get("/state")["completed_frameworks"])
    assert len(framework["completed_executors"]) == 1


def test_the_preemptible_framework_finishes_more_jobs_than_fit_at_once(cluster, tmp_path):
    cluster.start("cpus:2;mem:256")
    with started("preemptible_framework.py", tmp_path, "1", "2", "3", **on(cluster)) as process:
        code, lines = outcome(process)
    assert (code, sorted(lines)) == (0, [f"job-{n} TASK_FINISHED" for n in range(3)])
    assert cluster.frameworks() == {}


def test_the_preemptible_framework_checkpoints_releases_another_task_and_resumes(cluster, tmp_path):
    def attempts(job):
        """What each attempt has printed, oldest first."""
        paths = cluster.agent.work_dir.glob(f"**/{job}-*/runs/latest/stdout")
        return [path.read_text() for path in sorted(paths, key=lambda path: path.stat().st_mtime)]

    def owner_starts():
        owner.send("REQUEST", requests=[request()])
        return owner.start(cpus=1)

    start(cluster, resources="cpus:2;mem:256", owner=1)
    owner = demanding(cluster, "owner")
    in_the_way = owner_starts()  # So that the short job starts last, and is the one asked for.
    with started("preemptible_framework.py", tmp_path, "90000", "50000", **on(cluster)) as process:
        settles(lambda: attempts("job-0"), ["starting at step 0\n"])
        owner.kill(in_the_way)
        settles(lambda: attempts("job-1"), ["starting at step 0\n"])

        claimant = owner_starts()
        assert process.stdout.readline() == "job-0 TASK_KILLED\n"
        eventually((tmp_path / "job-1").exists)  # Saved on the notice alone.
        saved = int((tmp_path / "job-0").read_text())
        assert saved > 0

        owner.kill(claimant)
        settles(lambda: attempts("job-0")[1:], [f"starting at step {saved}\n"])
        (spared,) = [state for task, state in cluster.tasks().items() if task.startswith("job-1")]
        assert (spared, len(attempts("job-1"))) == ("TASK_RUNNING", 1)


def test_in_the_demo_a_sweep_gives_way_and_resumes_from_its_checkpoint(tmp_path):
    with started("demo.py", TMPDIR=str(tmp_path)) as process:
        code, lines = outcome(process)
    text = "\n".join(lines)
    assert code == 0, text
    assert "(train): succeeded (2 succeeded)" in text
    assert "(sweep): succeeded (4 succeeded)" in text
    assert re.search(r"saved at step ([1-9]\d*)\n.*\nstarting at step \1\n", text), text
    assert list(tmp_path.iterdir()) == []


def test_an_interrupted_demo_leaves_nothing_behind(tmp_path):
    with started("demo.py", TMPDIR=str(tmp_path)) as process:
        next(line for line in process.stdout if "Now speech has work" in line)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        assert outcome(process)[0] == 130
    assert descendants
    eventually(lambda: not any(running(each.pid) for each in descendants))
    assert list(tmp_path.iterdir()) == []

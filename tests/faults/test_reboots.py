"""An orderly shutdown sends SIGTERM to every task, and must not decide how the task ended."""

import json
import os
import signal

import psutil
import pytest

from runrig._internal.supervisor.journal import ended_by_shutdown
from tests.cli.jobs.user import User, sh
from tests.support.waiting import DEADLINE, eventually
from tests.support.workloads import Job


def outcomes(user, job):
    return [attempt["outcome"] for attempt in user.tasks(job)[0]["attempts"]]


def start(user, tmp_path, trap):
    """Return the job, and its task once that runs."""
    task = Job(tmp_path)
    job = user.submit("--mem=64M", *sh(f"{trap}; {task.command}"))
    eventually(lambda: task.alive() and user.tasks(job)[0]["attempts"][0]["started_at"])
    return job, task


def stop(agent):
    agent.process.terminate()
    assert agent.process.wait(DEADLINE) == 0


def test_an_agent_that_systemd_stops_for_a_shutdown_requeues_its_tasks_at_once(cluster, tmp_path):
    (systemctl := tmp_path / "systemctl").write_text("#!/bin/sh\necho stopping; exit 1\n")
    systemctl.chmod(0o755)
    cluster.start_master()
    agent = cluster.start_agent(environment={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    job, task = start(user := User(cluster), tmp_path, "trap 'exit 0' TERM")
    stop(agent)
    user.until(job, "waiting")
    assert "its machine is shutting down" in user.tasks(job)[0]["cause"]
    task.finish()
    agent.start()
    user.until(job, "succeeded")
    assert outcomes(user, job) == ["lost", "succeeded"]


def test_after_a_reboot_an_exit_that_sigterm_explains_is_requeued(cluster, tmp_path):
    user, journal = User(cluster.start()), cluster.agent.work_dir / "meta/supervisor/journal"
    started = [start(user, tmp_path, trap) for trap in (":", "trap 'exit 0' TERM")]
    stop(cluster.agent)
    for _, task in started:
        psutil.Process(task.pid()).terminate()
    eventually(lambda: journal.read_text().count('"is_done"') == 2)
    eventually(lambda: not psutil.pid_exists(started[0][1].pid()))
    head, *lines = journal.read_text().splitlines(keepends=True)
    eventually(lambda: not supervisors(cluster))
    journal.write_text(json.dumps(json.loads(head) | {"boot": "earlier"}) + "\n" + "".join(lines))
    for _, task in started:
        task.finish()
    cluster.agent.start()
    for job, _ in started:
        user.until(job, "succeeded")
        assert outcomes(user, job) == ["lost", "succeeded"]


def supervisors(cluster):
    home = str(cluster.agent.work_dir / "meta/supervisor")
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == home]


def exit_at(time, wait_status=0, **more):
    return {"unattended_at": time, "wait_status": wait_status} | more


@pytest.mark.parametrize(
    ("entry", "is_struck"),
    [
        (exit_at(5), False),
        (exit_at(5, 3 << 8), False),
        (exit_at(5, signal.SIGSEGV), False),
        (exit_at(5, signal.SIGTERM), True),
        (exit_at(5, 143 << 8), True),
        (exit_at(5, catches_sigterm=True), True),
        (exit_at(5, catches_sigterm=True, is_done=True), False),
        (exit_at(5, signal.SIGTERM, was_terminated=True), False),
        ({"wait_status": 0, "catches_sigterm": True}, False),
        (exit_at(99.9), True),
    ],
)
def test_which_exits_a_reboot_strikes_beside_one_that_sigterm_ended(entry, is_struck):
    entries = {"killed": exit_at(100, signal.SIGTERM), "other": entry}
    assert ended_by_shutdown(entries) == (["killed", "other"] if is_struck else ["killed"])

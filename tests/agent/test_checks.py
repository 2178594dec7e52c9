"""Checks on a real agent, beyond what Mesos's own behaviour shows."""

from pathlib import Path

import psutil

from tests.conformance.test_checks import checked, health_check, healthy
from tests.support.builders import default_executor, launch_group, task_info
from tests.support.waiting import DEADLINE, FOREVER, eventually


def test_checks_resume_after_the_agent_is_killed_or_stopped(cluster, job, tmp_path):
    framework = cluster.start().framework(checkpoint=True, failover_timeout=FOREVER)
    probe = health_check("COMMAND", failures=2, value=f"sleep 0.1; test ! -e {tmp_path}/sick")
    code = {"command": {"value": "exit $(cat code)"}}
    check = {"type": "COMMAND", "command": code, "delay_seconds": 0, "interval_seconds": 0}
    task = framework.launch(job.command, health_check=probe, check=check)
    framework.status(task, "TASK_RUNNING", healthy(True))
    cluster.agent.restart()
    Path(cluster.sandbox(task), "code").write_text("5")
    assert framework.status(task, "TASK_RUNNING", checked("command", exit_code=5))["healthy"]
    cluster.agent.process.terminate()
    cluster.agent.process.wait(DEADLINE)
    assert not any(map(healthy(False), framework.statuses(task)))
    (tmp_path / "sick").touch()
    cluster.agent.start()
    assert framework.status(task, "TASK_KILLED")["healthy"] is False


def test_an_unhealthy_task_takes_its_group_with_it(framework):
    offer = framework.offer(cpus=2, mem=256, disk=32)
    probe = health_check("COMMAND", failures=1, value="test -e mine && rm mine")
    sick = task_info(offer.agent_id, "touch mine; sleep 600", task_id="sick", health_check=probe)
    other = task_info(offer.agent_id, task_id="other")
    framework.accept(offer, launch_group(default_executor(framework), sick, other))
    framework.status("sick", "TASK_RUNNING", healthy(True))
    assert framework.status("sick", "TASK_KILLED")["healthy"] is False
    assert "healthy" not in framework.status("other", "TASK_KILLED")


def test_a_probe_that_hangs_or_cannot_start_fails_and_leaves_nothing(cluster, framework):
    hangs = health_check("COMMAND", grace=0, value="setsid sleep 600 & echo $! >> pids; wait")
    task = framework.launch(health_check=hangs | {"timeout_seconds": 1})
    missing = health_check("COMMAND", grace=0, value="/missing", shell=False)
    other = framework.launch(health_check=missing)
    assert "/missing" in framework.status(other, "TASK_RUNNING", healthy(False))["message"]
    assert "no answer in 1 s" in framework.status(task, "TASK_RUNNING", healthy(False))["message"]
    pids = Path(cluster.sandbox(task), "pids")
    first = int(eventually(lambda: pids.exists() and pids.read_text()).split()[0])
    eventually(lambda: not psutil.pid_exists(first))

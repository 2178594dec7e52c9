"""Emulated agents under a real master."""

import subprocess

import pytest

from tests.cli.jobs.user import User
from tests.support.builders import ident, reserved, scalar, tagged, with_id
from tests.support.resources import amount
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, FOREVER, settles

COUNT = 3


def agents(cluster):
    return [entry for entry in cluster.master.ok("GET_AGENTS").get("agents", []) if entry["active"]]


@pytest.fixture
def framework(cluster):
    flags = [f"--master=127.0.0.1:{cluster.start_master().port}", f"--count={COUNT}"]
    with subprocess.Popen([*RUNRIG, "emulate", *flags, "--resources=cpus:2;mem:256"]) as emulator:
        try:
            settles(lambda: len(agents(cluster)), COUNT)
            yield cluster.framework(checkpoint=True, failover_timeout=FOREVER)
        finally:
            emulator.terminate()
        assert emulator.wait(DEADLINE) == 0


def test_each_agent_has_its_own_name_and_runs_only_sleep(cluster, framework):
    assert len({entry["agent_info"]["hostname"] for entry in agents(cluster)}) == COUNT
    for command in ("sleep 0", "sleep 0.05"):
        states = [status["state"] for status in framework.statuses(framework.run(command))]
        assert (states[0], states[-1]) == ("TASK_RUNNING", "TASK_FINISHED")
    assert "sleep SECONDS" in framework.status(framework.launch("make"), "TASK_FAILED")["message"]


def test_it_takes_the_tasks_of_jobs_and_says_that_they_left_nothing(cluster, framework):
    framework.call("TEARDOWN")  # It holds all offers.
    user = User(cluster)
    job = user.submit("--mem=64M", "--", "make")
    user.until(job, "failed")
    (attempt,) = user.tasks(job)[0]["attempts"]
    assert ("sleep SECONDS" in attempt["cause"], attempt["log_bytes"]) == (True, 0)


def test_kills_drains_and_teardowns_end_tasks(cluster, framework):
    killed = framework.start()
    framework.kill(killed)
    framework.status(killed, "TASK_KILLED")
    offer = framework.offer(cpus=2)
    drained = framework.start(offer=offer)
    cluster.master.ok("DRAIN_AGENT", agent_id=ident(offer.agent_id))
    assert framework.status(drained, "TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    framework.start()
    framework.send("TEARDOWN")
    heir = cluster.framework()
    settles(lambda: sum(offer.amount("cpus") for offer in heir.held()), 2 * (COUNT - 1))


def test_tasks_and_reservations_come_back_after_the_master_restarts(cluster, framework):
    reserve = tagged("RESERVE", resources=[reserved(scalar("cpus", 1))])
    framework.accept(framework.offer(cpus=2), with_id(reserve, "reserve"))
    assert framework.operation_status("reserve")["state"] == "OPERATION_FINISHED"
    task = framework.start()
    cluster.master.restart()
    settles(lambda: len(agents(cluster)), COUNT)
    assert cluster.tasks() == {task: "TASK_RUNNING"}
    assert sum(amount(entry["total_resources"], "cpus", "dev") for entry in agents(cluster)) == 1

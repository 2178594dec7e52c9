"""Tasks that will not go: a deadline holds all the same, and never comes early."""

import signal
import time

import pytest

from tests.support.builders import duration
from tests.support.lending import AWARE, claim, next_ask, start, victims
from tests.support.waiting import FOREVER, eventually
from tests.support.workloads import Executor

GRACE, KILL_GRACE = 2, 1
CAPPED = {"preemption_max_kill_grace": f"{KILL_GRACE}secs"}
PATIENT = {"grace_period": duration(FOREVER)}


class Stubborn:
    """A task that only writes down the signals that it gets."""

    def __init__(self, framework, cpus):
        self._notes = notes = framework.master.cluster.root / f"signals-{time.monotonic_ns()}"
        traps = "".join(f"trap 'echo {name} >> {notes}' {name}; " for name in ("USR1", "TERM"))
        self.id = framework.start(
            f"{traps}: > {notes}; while :; do sleep 0.1; done",
            cpus=cpus,
            notice_signal=signal.SIGUSR1,
            kill_policy=PATIENT,
        )
        eventually(notes.exists)

    def signals(self):
        return self._notes.read_text().split()


def test_a_guaranteed_request_runs_although_its_victims_ignore_sigterm(cluster):
    start(cluster, grace=GRACE, flags=CAPPED, owner=4)
    guest = cluster.framework(["guest"], AWARE)
    tasks = [Stubborn(guest, cpus=2) for _ in range(2)]
    began = time.monotonic()
    owner = claim(cluster, cpus=4)
    assert all(0 <= victim["seconds_left"] <= GRACE for victim in next_ask(guest, 2).values())
    offer = owner.offer(cpus=4)
    assert time.monotonic() - began >= GRACE + KILL_GRACE
    owner.start(offer=offer, cpus=4)
    for task in tasks:
        assert guest.status(task.id, "TASK_KILLED")["reason"] == "REASON_CONTAINER_PREEMPTED"
        assert task.signals() == ["USR1", "TERM"]


def test_an_executor_that_ignores_the_kill_is_destroyed(cluster):
    start(cluster, grace=GRACE, flags=CAPPED, owner=4)
    guest = cluster.framework(["guest"], AWARE)
    executor = Executor(guest, "stubborn", "unkillable")
    task = executor.start(cpus=3.75, kill_policy=PATIENT)
    began = time.monotonic()
    owner = claim(cluster, cpus=2)
    status = guest.status(task, "TASK_KILLED")
    assert time.monotonic() - began >= GRACE + KILL_GRACE
    assert status["reason"] == "REASON_CONTAINER_PREEMPTED"
    assert "owner" in status["message"]
    (kill,) = executor.events("KILL")
    assert kill["kill"]["kill_policy"] == {"grace_period": duration(KILL_GRACE)}
    owner.start(cpus=2)
    assert not executor.alive()


def drain(cluster, seconds):
    answer = cluster.operate(
        "DRAIN_AGENT", deadline=duration(seconds), max_grace_period={"seconds": KILL_GRACE}
    )
    assert answer == 200


def strict_seconds_left(framework, task):
    ask = framework.wait("PREEMPTION", victims)
    assert not ask.get("negotiable")
    assert set(victims(ask)) == {task}
    return victims(ask)[task]["seconds_left"]


@pytest.mark.parametrize("mode", ["on", "observe", "off"])
def test_a_drain_asks_strictly_gives_notice_once_and_kills_at_its_deadline(cluster, mode):
    start(cluster, mode=mode)
    framework = cluster.framework(capabilities=AWARE)
    task = Stubborn(framework, cpus=1)
    began = time.monotonic()
    drain(cluster, 3)
    first, second = (strict_seconds_left(framework, task.id) for _ in range(2))
    assert 3 >= first > second
    assert framework.held() == []
    assert framework.status(task.id, "TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    assert time.monotonic() - began >= 3 + KILL_GRACE
    assert task.signals() == ["USR1", "TERM"]
    eventually(lambda: cluster.agent_entry()["drain_info"]["state"] == "DRAINED")


def test_a_restart_of_the_master_neither_moves_a_drains_deadline_nor_repeats_its_notice(cluster):
    start(cluster, mode="off")
    framework = cluster.framework(capabilities=AWARE, failover_timeout=FOREVER, checkpoint=True)
    task = Stubborn(framework, cpus=1)
    drain(cluster, FOREVER)
    drained_at = time.monotonic()
    eventually(task.signals)
    cluster.master.restart()
    passed = time.monotonic() - drained_at
    assert FOREVER / 2 < strict_seconds_left(framework.subscribe(), task.id) <= FOREVER - passed
    framework.expect_no_offer()
    assert task.signals() == ["USR1"]


def test_a_drains_deadline_is_kept_by_the_next_master(cluster):
    start(cluster, mode="off")
    framework = cluster.framework(failover_timeout=FOREVER, checkpoint=True)
    task = Stubborn(framework, cpus=1)
    framework.disconnect()
    began = time.monotonic()
    drain(cluster, 4)
    cluster.master.restart()
    assert framework.subscribe().status(task.id, "TASK_KILLED")["reason"] == "REASON_AGENT_DRAINING"
    assert time.monotonic() - began >= 4


def test_a_negative_deadline_is_refused_and_drains_nothing(cluster):
    cluster.start()
    assert cluster.operate("DRAIN_AGENT", deadline=duration(-1)) == 400
    assert cluster.framework().offer(cpus=4)

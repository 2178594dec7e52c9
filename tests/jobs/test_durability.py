"""Crashes, a failing store, lost agents, and the queue's bounds."""

import pytest

from runrig._internal.base.errors import Refusal, StartupError
from runrig._internal.net.http_server.messages import http_status
from runrig._internal.queue.core.model.state import QueueBounds
from tests.jobs.rig import Rig
from tests.support.builders import ident

AGENT = "cpus:4;mem:4096"


@pytest.fixture
def rig():
    return Rig(AGENT)


def test_a_repeated_submission_makes_one_job_even_across_a_restart(rig):
    job = rig.submit(key="k")
    rig.restart_master()
    assert rig.submit(key="k") == job
    assert rig.submit(key="k", user="bob") != job and len(rig.launched()) == 2


def test_a_crash_between_storing_an_attempt_and_launching_it_loses_nothing(rig):
    def crash(call):
        if call.accept:
            raise SystemExit

    rig.before_call = crash
    with pytest.raises(SystemExit):
        rig.submit()
    rig.before_call = lambda call: None
    rig.restart()
    assert rig.running() == ["1.0.2"] and rig.outcomes(1) == ["lost", None]


def test_an_outcome_that_was_not_stored_is_not_acknowledged(rig):
    job = rig.submit()
    rig.slow_disk = True
    rig.exit("1.0.1", 3)
    assert rig.agents[0].updates
    rig.slow_disk = False
    rig.restart()
    assert (rig.task(job).exit_code, len(rig.launched())) == (3, 1) and not rig.agents[0].updates


def test_a_failing_store_refuses_new_jobs_and_holds_back_the_rest_until_it_works(rig):
    job = rig.submit(array="1-5")
    rig.disk_failure = "No space left on device"
    with pytest.raises(Refusal, match=r"not taken.*No space left") as refusal:
        rig.submit(key="k")
    rig.exit("1.1.1")
    rig.advance(10)
    assert http_status(refusal.value.code) == 507 and len(rig.launched()) == 4
    assert "cannot write its records: No space left" in rig.why(job)
    rig.disk_failure = None
    rig.advance(2)
    rig.restart()
    rig.finish(job)
    assert list(rig.queue.jobs) == [job] and rig.state(job) == "succeeded"
    assert rig.state(rig.submit(key="k")) == "running"


def lose(rig, agent):
    agent.disconnect()
    rig.advance(1000)


def test_an_unreachable_task_runs_elsewhere_and_is_killed_if_it_returns(rig):
    job = rig.submit()
    rig.world.agent(AGENT)
    lose(rig, rig.agents[0])
    assert rig.outcomes(job) == ["lost", None]
    rig.agents[0].connect()
    rig.settle()
    assert rig.running() == ["1.0.2"]


@pytest.mark.parametrize("finishes", [False, True])
def test_an_unreachable_task_that_nothing_has_replaced_is_taken_back(rig, finishes):
    job = rig.submit()
    lose(rig, rig.agents[0])
    assert rig.state(job) == "waiting"
    if finishes:
        rig.exit("1.0.1")
    rig.agents[0].connect()
    rig.advance(10)
    assert rig.outcomes(job) == ["succeeded" if finishes else None] and len(rig.launched()) == 1


def test_the_queue_outlives_a_teardown(rig):
    job = rig.submit()
    rig.world.operate("TEARDOWN", framework_id=ident(rig.queue.meta.framework_id))
    rig.restart()
    rig.advance(10)
    first, second = rig.queue.jobs[job].tasks[0].attempts
    assert rig.running() == ["1.0.2"] and first.framework_id != second.framework_id


def test_a_task_that_the_records_do_not_know_is_killed(rig):
    rig.finish(rig.submit())
    backup = rig.disk
    rig.submit()
    rig.disk = backup
    rig.restart()
    assert not rig.running()


def test_a_damaged_record_is_named(rig):
    rig.submit()
    rig.disk["task/1/0"] = b"\xc1"
    with pytest.raises(StartupError, match="'task/1/0' is damaged"):
        rig.restart()


def test_a_full_queue_refuses():
    rig = Rig(AGENT, bounds=QueueBounds(unfinished_jobs=2))
    rig.submit()
    with pytest.raises(Refusal, match="the queue is full"):
        rig.submit_all({}, {})


def test_one_user_cannot_fill_the_queue_for_others():
    rig = Rig(AGENT, bounds=QueueBounds(unfinished_jobs=100))
    rig.submit_all(*[{}] * 100)
    with pytest.raises(Refusal, match="the queue is full"):
        rig.submit()
    assert rig.state(rig.submit(user="bob")) in ("waiting", "running")


def test_one_user_cannot_take_all_roles(rig):
    gate = rig.submit(role="r0")
    rig.submit_all(*({"role": f"r{number}", "after": [gate]} for number in range(1, 900)))
    with pytest.raises(Refusal, match="one user's in 900"):
        rig.submit(role="one-more")
    assert (
        rig.state(rig.submit(role="r7")) == rig.state(rig.submit(user="bob", role="b")) == "running"
    )


def test_a_role_is_left_once_it_has_no_jobs(rig):
    rig.finish(rig.submit(role="once"))
    rig.advance(5)
    assert "once" not in rig.world.ledger.roles.by_name

"""`--until-rank`, `--check-grace` and ports that other programs have taken, on the cores."""

import errno

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.net.link.messages import AgentCondition
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.execution.attempts import LAST_WORD_SECONDS
from runrig._internal.queue.core.model.state import QueueBounds
from runrig.wire import mesos
from tests.jobs.rig import Rig, variables

AGENT = "cpus:4;mem:4096;ports:[31000-31003]"


@pytest.fixture
def rig():
    rig = Rig(AGENT, AGENT)
    yield rig
    audit.check(rig.queue)


def ending(rig, job):
    view = rig.job(job)
    return view.state, view.exit_code, view.cause


@pytest.mark.parametrize("rank", [0, 1])
def test_the_success_of_one_rank_is_the_gangs(rig, rank):
    gang = rig.submit(nodes=2, until_rank=rank, retries=3)
    dependent = rig.submit(after=[gang])
    rig.exit(f"1.{rank}.1")
    assert ending(rig, gang) == ("succeeded", 0, None) and rig.running() == [f"{dependent}.0.1"]
    worker = rig.task(gang, 1 - rank)
    assert (worker.state, worker.exit_code, worker.attempt) == ("succeeded", 0, 1)
    assert rig.outcomes(gang, 1 - rank) == ["gang_ended"]


def test_its_failure_is_retried_and_is_then_the_gangs(rig):
    gang = rig.submit(nodes=2, until_rank=0, retries=1)
    rig.exit("1.0.1", 7)
    rig.exit("1.1.2")
    rig.advance(60)
    assert rig.running() == ["1.0.2"]
    rig.exit("1.0.2", 8)
    assert ending(rig, gang) == ("failed", 8, "rank 0: exited with status 8")


@pytest.mark.parametrize("restarts", [False, True])
def test_a_worker_that_fails_first_fails_the_gang(rig, restarts):
    gang = rig.submit(nodes=2, until_rank=0)
    rig.exit("1.1.1", 3)
    if restarts:
        rig.restart()
    rig.advance(LAST_WORD_SECONDS + 1)
    assert ending(rig, gang) == ("failed", 3, "rank 1: exited with status 3")


@pytest.mark.parametrize(("status", "state"), [(0, "succeeded"), (7, "failed")])
def test_a_worker_that_fails_as_its_head_shuts_down_does_not_count(rig, status, state):
    gang = rig.submit(nodes=2, until_rank=0)
    rig.exit("1.1.1", 3)
    rig.advance(LAST_WORD_SECONDS - 1)
    rig.exit("1.0.1", status)
    assert ending(rig, gang)[:2] == (state, status)


def test_a_workers_failure_does_not_stop_the_next_attempt(rig):
    rig.submit(nodes=2, until_rank=0, retries=1)
    rig.exit("1.1.1", 3)
    rig.exit("1.0.1", 3)
    rig.advance(60)
    assert sorted(rig.running()) == ["1.0.2", "1.1.2"]


def test_a_success_that_is_heard_late_stands(rig):
    gang = rig.submit(nodes=2, until_rank=0)
    (head,) = (agent for agent in rig.agents if any(key[1] == "1.0.1" for key in agent.running()))
    head.disconnect()
    rig.exit("1.0.1")
    rig.advance(1000)
    assert rig.outcomes(gang, 1) == ["gang_ended"]
    head.connect()
    rig.advance(10)
    assert ending(rig, gang) == ("succeeded", 0, None) and not rig.running()


def test_a_late_success_keeps_the_other_ranks_attempts_from_the_history():
    rig = Rig(*["cpus:1;mem:1024"] * 3, bounds=QueueBounds(attempts=1))
    gang, rig.slow_history = rig.submit(nodes=2, until_rank=0), True
    (head,) = (agent for agent in rig.agents if any(key[1] == "1.0.1" for key in agent.running()))
    head.disconnect()
    rig.exit("1.0.1")
    rig.advance(1000)
    assert "1.1.2" in rig.running()  # So the first attempts are on their way to the history.
    head.connect()
    rig.advance(10)
    rig.finish_history_write()
    assert (rig.state(gang), rig.task(gang, 1).attempt) == ("succeeded", 1)


def test_a_cancelled_gang_is_no_success(rig):
    gang = rig.submit(nodes=2, until_rank=0)
    rig.cancel(gang)
    assert rig.state(gang) == "cancelled"


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"until_rank": 0}, "give nodes too"),
        ({"nodes": 2, "until_rank": 2}, "ranks are 0 to 1"),
        ({"nodes": 2, "until_rank": 0, "service": True}, "leave out until_rank"),
        ({"service": True, "check_grace": "5m"}, "give check too"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(rig, spec, cause):
    with pytest.raises(Refusal, match=cause):
        rig.submit(**spec)


def test_the_grace_of_a_check_reaches_the_agent(rig):
    rig.submit(port=["http"], check="/")
    rig.submit(port=["http"], check="/", check_grace="5m")
    graces = [rig.launched(job)[0].health_check.grace_period_seconds for job in (1, 2)]
    assert graces == [30, 300]


def take(rig, agent, *spans):
    rig.agents[agent].send(AgentCondition(taken_ports=spans))
    rig.settle()


def refuse_for_port(rig, task_id):
    end = mesos.JobTaskEnd(machine_fault=True, errno=errno.EADDRINUSE)
    rig.end(task_id, "TASK_FAILED", reason="REASON_CONTAINER_LAUNCH_FAILED", job_end=end)


@pytest.mark.parametrize("roomy", [0, 1])
def test_a_task_waits_for_a_port_that_is_really_free_and_goes_where_it_is(rig, roomy):
    for agent in (0, 1):
        take(rig, agent, (31000, 31003))
    job = rig.submit(port=["http"])
    rig.advance(600)
    assert not rig.launched() and "waits for 1 free port" in rig.why(job)
    take(rig, roomy, (31000, 31001), (31003, 31003))
    (info,) = rig.launched()
    assert variables(info)["RUNRIG_PORT_HTTP"] == "31002" and rig.agents[roomy].running()


def test_a_gang_meets_on_a_port_that_is_free_for_its_first_rank(rig):
    for agent in (0, 1):
        take(rig, agent, (20000, 24999), (25001, 29999))
    rig.submit(nodes=2)
    assert {variables(info)["MASTER_PORT"] for info in rig.launched()} == {"25000"}
    checked = {info.task_id.value: info.job.rendezvous_port for info in rig.launched()}
    assert checked == {"1.0.1": 25000, "1.1.1": None}


def test_a_port_that_was_just_taken_costs_no_retry_and_no_busy_loop():
    rig = Rig(AGENT)
    job = rig.submit(port=["http"], no_requeue=True)
    refuse_for_port(rig, "1.0.1")
    for number in range(2, 14):
        refuse_for_port(rig, f"1.0.{number}")
        assert not rig.running()
        rig.advance(61)
    rig.finish(job)
    assert rig.state(job) == "succeeded" and not rig.job(job).set_aside

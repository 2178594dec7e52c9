"""Agents that return after the queue has given up their tasks."""

import pytest

from runrig._internal.jobs.api import Cancellation, Submission
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.net.link import messages
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.execution import status_updates
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.state import QueueBounds
from tests.jobs.rig import ANN, Rig, job_end

AGENT = "cpus:4;mem:4096"


@pytest.fixture(params=[10, 0], ids=["in memory", "in the history"])
def rig(request):
    return Rig(AGENT, bounds=QueueBounds(ended_jobs=request.param))


def lose(rig, agent=0):
    """Until the moment that the queue hears of it."""
    rig.agents[agent].disconnect()
    while rig.queue.runs_on.get(rig.agents[agent].id):
        rig.advance(0.5)


def comes_back(rig, agent=0):
    rig.agents[agent].connect()
    rig.advance(1)
    audit.check(rig.queue)


def pauses(rig):
    agent = rig.agents[0]
    agent.finish(agent.running()[0], "TASK_RUNNING", paused=True)


def was_resumed(rig):
    return any(isinstance(o, messages.Acknowledge) and o.resume for o in rig.agents[0].obeyed)


def test_a_lost_task_is_replaced_only_once_it_must_be_paused(rig):
    job = rig.submit()
    rig.world.agent(AGENT)
    lose(rig)
    rig.restart()
    rig.advance(status_updates.PAUSE_SECONDS - 1)
    assert rig.outcomes(job) == ["lost"]
    rig.advance(2)
    assert rig.outcomes(job) == ["lost", None]


@pytest.mark.parametrize("no_requeue", [False, True])
def test_a_retry_also_waits_until_the_lost_task_must_be_paused(no_requeue):
    rig = Rig(AGENT)
    job = rig.submit(no_requeue=no_requeue)
    rig.world.agent(AGENT)
    lose(rig)
    rig.cancel(job)
    rig.retry(job)
    rig.restart()
    rig.advance(status_updates.PAUSE_SECONDS - 1)
    assert rig.outcomes(job) == ["lost"]
    rig.advance(2)
    assert rig.outcomes(job) == ["lost", None]


def test_tasks_that_succeeded_meanwhile_never_start_again(rig):
    job = rig.submit(array="1-4")
    lose(rig)
    rig.advance(60)
    for task_id in rig.running():
        rig.exit(task_id, wrote=2**20)
    comes_back(rig)
    assert rig.state(job) == "succeeded" and len(rig.launched()) == 4
    assert rig.job(job).kept_mb == 4


def test_a_late_success_cancels_the_replacement_and_its_output_counts(rig):
    job = rig.submit()
    later = rig.submit(after=[job])
    rig.world.agent(AGENT)
    lose(rig)
    rig.advance(10)
    rig.exit("1.0.1")
    comes_back(rig)
    assert rig.outcomes(job) == ["succeeded", "cancelled"]
    assert (rig.state(job), rig.task(job).attempt, rig.task(job).exit_code) == ("succeeded", 1, 0)
    assert rig.running() == [f"{later}.0.1"]


def test_a_late_success_outranks_the_replacements_failure_and_revives_what_was_skipped(rig):
    job = rig.submit()
    later = rig.submit(after=[job])
    rig.world.agent(AGENT)
    lose(rig)
    rig.advance(10)
    rig.exit("1.0.2", 3)
    assert rig.state(later) == "skipped"
    rig.exit("1.0.1")
    comes_back(rig)
    assert (rig.state(job), rig.job(job).cause, rig.job(job).exit_code) == ("succeeded", None, 0)
    assert rig.state(later) == "running"


def test_a_replacement_that_is_stored_but_not_yet_launched_never_starts(rig):
    job = rig.submit()
    lose(rig)
    rig.advance(10)
    rig.exit("1.0.1")
    rig.slow_disk = True
    rig.world.agent(AGENT)
    rig.settle()
    assert "1.0.2" in rig.queue.runs
    comes_back(rig)
    rig.slow_disk = False
    rig.advance(1)
    assert rig.state(job) == "succeeded" and len(rig.launched()) == 1


def test_a_gang_succeeds_when_its_last_rank_reports_late(rig):
    rig.world.agent(AGENT)
    rig.agents = list(rig.world.agents)
    job = rig.submit(nodes=2)
    here, there = ([task_id for _, task_id in agent.running()] for agent in rig.agents)
    rig.exit(*there)
    lose(rig)
    rig.advance(10)
    rig.exit(*here)
    comes_back(rig)
    assert rig.state(job) == "succeeded" and len(rig.launched()) == 2


@pytest.mark.parametrize("no_requeue", [False, True])
def test_a_paused_task_goes_on_if_nothing_has_replaced_it(rig, no_requeue):
    job = rig.submit(no_requeue=no_requeue)
    later = rig.submit(after=[job])
    lose(rig)
    pauses(rig)
    rig.advance(60)
    comes_back(rig)
    assert (rig.outcomes(job), rig.state(later), was_resumed(rig)) == ([None], "waiting", True)
    rig.finish(job)
    assert rig.state(later) == "running"


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_paused_task_that_was_replaced_or_cancelled_is_killed_and_never_resumed(
    rig, is_cancelled
):
    job = rig.submit()
    rig.world.agent(AGENT)
    if is_cancelled:
        rig.agents[0].disconnect()
        rig.begin(JobQueue.cancel, Cancellation(jobs=(str(job),)), ANN)
    lose(rig)
    pauses(rig)
    rig.advance(10)
    comes_back(rig)
    assert not rig.agents[0].running() and not was_resumed(rig)


def test_no_requeue_starts_no_second_attempt_unasked(rig):
    job = rig.submit(no_requeue=True, retries=3)
    rig.world.agent(AGENT)
    lose(rig)
    rig.advance(600)
    assert (rig.state(job), rig.outcomes(job)) == ("failed", ["lost"])
    rig.exit("1.0.1", 7)
    comes_back(rig)
    assert (rig.state(job), rig.job(job).exit_code, len(rig.launched())) == ("failed", 7, 1)
    rig.retry(job)
    assert rig.running() == ["1.0.2"]


def test_no_requeue_still_repeats_a_launch_that_was_dropped(rig):
    rig.slow_disk = True
    spec = Spec(command=("work",), mem="64M", no_requeue=True)
    rig.begin(JobQueue.submit, Submission(jobs=(spec,)), "ann")
    while "1.0.1" not in rig.queue.runs:
        rig.finish_commit()
        rig.settle()
    rig.agents[0].connect()  # Its offer is void.
    rig.slow_disk = False
    rig.advance(2)
    assert rig.outcomes(1) == ["lost", None]


def test_a_full_disk_and_killed_processes_are_on_record(rig):
    full, stray = rig.submit(), rig.submit()
    reason = "REASON_CONTAINER_LIMITATION_DISK"
    rig.end("1.0.1", "TASK_FAILED", reason=reason, message="It wrote 9G", job_end=job_end(1))
    rig.end("2.0.1", "TASK_FINISHED", job_end=job_end(killed_processes=2))
    assert (rig.outcomes(full), rig.job(full).cause) == (
        ["out_of_disk"],
        "out of disk: it wrote 9G",
    )
    assert rig.job(stray).killed_processes == rig.task(stray).attempts[0].killed_processes == 2

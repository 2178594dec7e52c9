"""What the queue tells an agent to put in $RUNRIG_IN, and what it does when that fails."""

import pytest

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig.wire import mesos
from tests.jobs.rig import Rig

NEVER_RAN = mesos.JobTaskEnd(output=mesos.JobOutput(False, 0, 0, 0))


@pytest.fixture
def rig():
    """Job 1, align, and job 2, genome, have succeeded."""
    rig = Rig("cpus:2;mem:4096", "cpus:2;mem:4096")
    rig.finish(rig.submit(name="align", array="1-2"))
    rig.finish(rig.submit(name="genome"))
    return rig


def inputs_of(rig, task):
    info = rig.launched(task)[-1]
    return [(each.tasks, each.directory, bool(each.by_index)) for each in info.job.inputs]


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"after": ["align"]}, []),
        ({"after_each": ["align"]}, [("1.2", None, False)]),
        ({"results_of": ["align"]}, [("1", None, True)]),
        ({"results_of": ["1.1", "1.2"]}, [("1.1", None, True), ("1.2", None, True)]),
        ({"results_of": ["1.1", "1"], "after_each": ["1"]}, [("1", None, True)]),
        ({"results_of": ["1.2"], "after_each": ["1"]}, [("1.2", None, True)]),
        (
            {"results_of": ["genome"], "after_each": ["align"]},
            [("2", "genome", True), ("1.2", "align", False)],
        ),
    ],
)
def test_each_source_has_its_place(rig, options, inputs):
    job = rig.submit(array="1-2", **options)
    assert inputs_of(rig, f"{job}.2") == inputs


def test_a_source_goes_by_its_id_if_its_name_will_not_do(rig):
    for name in ("align", "a/b", ".."):
        rig.finish(rig.submit(name=name))
    job = rig.submit(results_of=[1, 2, 3, 4, 5])
    assert [place for _, place, _ in inputs_of(rig, job)] == ["1", "genome", "3", "4", "5"]


def test_the_directories_outlast_a_restart_and_a_retry(rig):
    job = rig.submit(results_of=["align", "genome"])
    rig.exit(f"{job}.0.1", 1)
    rig.restart()
    rig.retry(job, cpus=2)
    assert inputs_of(rig, job) == [("1", "align", True), ("2", "genome", True)]


@pytest.mark.parametrize("option", ["after_each", "results_of"])
def test_another_users_job_is_no_source(rig, option):
    with pytest.raises(Refusal, match=f"{option}: job 2 belongs to 'ann'") as caught:
        rig.submit(user="bob", **{option: [2]})
    assert caught.value.code == ErrorCode.FORBIDDEN


def keep_staging(agent):
    """Have its tasks never report that they run, as while their inputs are fetched."""
    finish = agent.finish
    agent.finish = lambda key, state, **more: state == "TASK_RUNNING" or finish(key, state, **more)


def test_a_task_whose_source_is_away_makes_room_and_spends_no_retry(rig):
    for agent in rig.agents:
        keep_staging(agent)
    job = rig.submit(results_of=["align"], no_requeue=True)
    assert "waits for $RUNRIG_IN to be copied" in rig.why(job)
    away = {"reason": "REASON_AGENT_DISCONNECTED", "message": "It is away", "job_end": NEVER_RAN}
    rig.end(f"{job}.0.1", "TASK_DROPPED", **away)
    for attempt, pause in enumerate([1, 2, 4, 8, 16, 32, 60, 60], 2):
        rig.end(f"{job}.0.{attempt}", "TASK_DROPPED", **away)
        assert "it is away" in rig.why(job)
        rig.advance(pause - 0.5)
        assert not rig.running(job)
        rig.advance(0.6)
    rig.finish(job)
    assert rig.state(job) == "succeeded"


def test_results_that_are_gone_fail_the_task_and_not_its_agent(rig):
    rig.finish(rig.submit(name="many", array="1-40"))
    job = rig.submit(array="1-40", after_each=["many"])
    gone = {"reason": "REASON_TASK_INVALID", "message": "They are gone", "job_end": NEVER_RAN}
    unlucky, other = rig.agents
    while running := [task for _, task in unlucky.running()]:
        rig.end(running[0], "TASK_FAILED", **gone)
    view = rig.job(job)
    assert (view.counts["failed"], view.set_aside) == (40 - len(other.running()), ())
    assert view.cause.endswith("they are gone")

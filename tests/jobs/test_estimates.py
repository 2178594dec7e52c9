"""Estimated starts, held against what then happens when each task uses its whole time limit."""

import random

import pytest

from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.state import QueueBounds
from runrig._internal.queue.core.requests import estimates
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.core.scheduling import extensions, planner
from tests.jobs.rig import Rig
from tests.jobs.test_limits import set_role

AGENT = "cpus:4;mem:8192"
HOUR = 3600


def estimate(rig, job):
    """In how many seconds it is to start, or None."""
    start = estimates.with_estimate(rig.enter(), rig.job(job)).estimated_start
    return None if start is None else start - rig.now


def assert_comes_true(rig, jobs):
    rig.advance(6)
    waiting = [job for job in jobs if rig.state(job) == "waiting"]
    foreseen = {job: rig.now + estimate(rig, job) for job in waiting}
    while any(rig.state(job) == "waiting" for job in waiting):
        dues = [run.due_at for run in rig.queue.runs.values()]
        rig.advance(min([*dues, *(t for t in foreseen.values() if t > rig.now)]) - rig.now)
        for run in [run for run in rig.queue.runs.values() if run.due_at <= rig.now + 30]:
            rig.end(run.task_id, "TASK_FINISHED", settle=False)
        rig.advance(2)
    started = {job: rig.task(job).attempts[0].launched_at for job in waiting}
    assert started == pytest.approx(foreseen, abs=60, rel=0)
    return waiting


def test_a_job_behind_a_time_limit():
    rig = Rig(AGENT)
    blocker, job = rig.submit(cpus=4, time="3h"), rig.submit()
    rig.advance(600)
    assert estimate(rig, job) == pytest.approx(3 * HOUR - 600)
    assert rig.why(job).endswith("Going by time limits, it should start in about 2h50m.")
    assert estimate(rig, blocker) is None
    rig.update(blocker, time="+1h", caller=Requester("olga", is_operator=True))
    assert estimate(rig, job) == pytest.approx(4 * HOUR - 600)


def test_there_is_none_where_no_time_limit_tells():
    rig = Rig(AGENT)
    rig.submit(cpus=4, time="1h")
    endless, behind = rig.submit(cpus=4), rig.submit(cpus=4, time="1h")
    held, huge = rig.submit(hold=True), rig.submit(cpus=64, force=True)
    on_failure = rig.submit(after_fail=["1"])
    assert estimate(rig, endless) == pytest.approx(HOUR)
    assert [estimate(rig, job) for job in (behind, held, huge, on_failure)] == [None] * 4
    assert "should start" not in rig.why(behind)


def test_a_service_never_makes_room():
    rig = Rig(AGENT)
    rig.submit(cpus=3, service=True)
    rig.submit(time="1h")
    assert estimate(rig, rig.submit(cpus=2)) is None


def test_a_line_with_backfill_a_gang_and_arrays():
    rig = Rig(AGENT, AGENT)
    jobs = [
        rig.submit(cpus=4, time="1h"),
        rig.submit(cpus=4, time="3h"),
        rig.submit(cpus=4, nodes=2, time="1h"),
        rig.submit(cpus=2, time="5h"),
        rig.submit(cpus=1, time="30m", array="0-9", parallel=3),
        rig.submit(cpus=4, time="1h"),
    ]
    assert len(assert_comes_true(rig, jobs)) == 4


def test_dependencies_and_begin():
    rig = Rig(AGENT)
    first = rig.submit(cpus=2, array="0-3", time="1h")
    jobs = [
        rig.submit(cpus=1, array="0-3", time="10m", after_each=[str(first)]),
        rig.submit(time="1h", after=[str(first)]),
        rig.submit(time="1h", after_any=[f"{first}.2"]),
        rig.submit(cpus=4, time="1h", begin="90m"),
        rig.submit(time="1h", begin="20h"),
    ]
    assert len(assert_comes_true(rig, jobs)) == 5


def test_each_task_of_an_array_has_its_own():
    rig = Rig(AGENT)
    job = rig.submit(cpus=4, array="0-2", time="1h")
    assert estimate(rig, job) == pytest.approx(HOUR)
    assert rig.why(f"{job}.2").endswith("in about 2h.")


@pytest.mark.parametrize("limit", ["limits", "user_limits"])
def test_under_a_limit(limit):
    rig = Rig("cpus:32;mem:8192")
    set_role(rig, **{limit: {"cpus": 4}})
    jobs = [rig.submit(role="ml", cpus=n, time=f"{n}h") for n in (3, 4, 2, 2)]
    assert len(assert_comes_true(rig, jobs)) == 3


def test_another_roles_guarantee_is_not_planned_with_unless_it_is_lent():
    for preemption, wait in (("off", 2 * HOUR), ("on", HOUR)):
        rig = Rig(AGENT, preemption=preemption)
        rig.submit(cpus=2, time="1h"), rig.submit(cpus=2, time="2h")
        rig.world.quota("ml", guarantees={"cpus": 2})
        assert estimate(rig, rig.submit(cpus=2)) == pytest.approx(wait)


@pytest.mark.parametrize("seed", range(6))
def test_random_lines_of_several_users(seed):
    chance, rig = random.Random(seed), Rig("cpus:8;mem:8192")
    jobs = [
        rig.submit(
            user=chance.choice(["ann", "bob", "cy"]),
            cpus=chance.randint(1, 8),
            time=f"{chance.randint(10, 300)}m",
        )
        for _ in range(10)
    ]
    assert assert_comes_true(rig, jobs)


def test_planning_changes_nothing_and_its_work_is_bounded():
    rig = Rig(AGENT)
    rig.submit(array="1-1000000", time="1m")
    last = rig.submit()
    before = (
        rig.job(1),
        dict(rig.queue.runs),
        rig.queue.pending.class_of(rig.queue.jobs[1]).startable,
    )
    assert estimate(rig, last) is None
    assert rig.queue.plan.steps < 1.1 * planner._MOST_STEPS
    after = rig.job(1), rig.queue.runs, rig.queue.pending.class_of(rig.queue.jobs[1]).startable
    assert before == after


def test_the_bound_holds_for_jobs_that_all_begin_at_once(monkeypatch):
    monkeypatch.setattr(planner, "_MOST_STEPS", 100)
    rig = Rig(AGENT)
    jobs = rig.submit_all(*[{"begin": "1h"}] * 100)
    assert estimate(rig, jobs[-1]) is None and rig.queue.plan.steps < 200


def test_a_follower_that_is_being_stored_does_not_break_the_plan():
    rig = Rig(AGENT, bounds=QueueBounds(ended_jobs=0))
    rig.finish(archived := rig.submit())
    running, waiting = rig.submit(cpus=4, time="1h"), rig.submit()
    rig.slow_disk = True
    follower = Spec(command=("work",), after_each=(str(running), str(archived)))
    assert not rig.begin(JobQueue.submit, Submission(jobs=(follower,)), "ann")
    assert estimate(rig, waiting) == pytest.approx(HOUR)


def test_an_extension_delays_only_a_job_that_needs_its_room():
    rig = Rig("cpus:8;mem:8192")
    jobs = [rig.submit(cpus=n, time=time) for n, time in ((4, "2h"), (2, "1h"), (1, "1h"))]
    waiting = rig.submit(user="bob", cpus=7)

    def delayed(job, hours):
        run = rig.queue.runs[rig.running(job)[0]]
        found = extensions.delayed_by(rig.enter(), [(run, hours * HOUR)])
        return found and found.id

    assert [delayed(job, 3) for job in jobs] == [waiting, waiting, None]
    assert delayed(jobs[1], 2) is None

"""Updating, holding, releasing and requeueing jobs, and beginning later."""

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import UpdateOptions
from runrig._internal.net.link import messages
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.requests import updates
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import ANN, Rig
from tests.jobs.test_admission import HOUR, OPERATOR, limit_of, set_policy
from tests.jobs.test_limits import set_role

BOB = Requester("bob")


@pytest.fixture
def rig():
    rig = Rig("cpus:2;mem:1024")
    yield rig
    audit.check(rig.queue)


def amended(rig):
    """The time limit that agents were last sent, by task id."""
    orders = (o for a in rig.world.agents for o in a.obeyed if isinstance(o, messages.Amend))
    limits = {o.amendment.task_id.value: o.amendment.max_completion_time for o in orders}
    return {task: limit and limit.nanoseconds / 1e9 for task, limit in limits.items()}


# update


def test_waiting_tasks_take_the_new_options_and_running_ones_only_the_time(rig):
    job = rig.submit(array="1-3", time="1h")
    rig.update(job, time="2h", mem="100M", name="fit")
    assert amended(rig) == {"1.1.1": 2 * HOUR, "1.2.1": 2 * HOUR}
    rig.restart()
    rig.exit("1.1.1")
    assert (limit_of(rig, job), rig.launched(job)[-1].name) == (2 * HOUR, "fit.3")
    assert rig.job("fit").mem_mb == 100
    with pytest.raises(Refusal, match="no job 'work'"):
        rig.job("work")


def test_a_smaller_job_starts_at_once_also_in_another_role(rig):
    rig.submit()
    job = rig.submit(cpus=2)
    rig.update(job, cpus=1, role="other")
    assert rig.running(job) == ["2.0.1"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mem": "1G"}, "--mem is for waiting tasks"),
        ({"begin": "1h"}, "--begin is for waiting tasks"),
        ({"priority": "high"}, "priority 'high'"),
        ({"time": "+3h"}, "maximum time in role 'default' is 3h"),
        ({"time": "+"}, "time ''"),
        ({"time": "+99999w"}, "at most 15000weeks"),
        ({"notify": ["end"]}, "sends no notifications"),
    ],
)
def test_one_refused_option_changes_nothing(rig, options, cause):
    set_policy(rig, "default", max_seconds=3 * HOUR)
    job = rig.submit(time="1h")
    before = dict(rig.disk)
    with pytest.raises(Refusal, match=cause):
        rig.update(job, **{"time": "2h", "name": "other"} | options)
    assert (rig.disk, amended(rig), rig.job(job).name) == (before, {}, "work")


def test_what_cannot_be_updated_is_refused_with_its_cause(rig):
    ended, unlimited = rig.submit(), rig.submit(array="1-3")
    rig.finish(ended)
    for job, options, cause in [
        (ended, {"name": "x"}, "job 1 has succeeded"),
        (unlimited, {}, "give an option"),
        (unlimited, {"time": "+1h"}, "no time limit to add to"),
        (unlimited, {"cpus": 9}, "cannot fit"),
        (f"{unlimited}.1", {"mem": "1M"}, "--mem is for a whole job"),
        (f"{unlimited}.3", {"time": "1h"}, "task 2.3 is waiting"),
        (unlimited, {"time": "1h", "caller": BOB}, "belongs to 'ann'"),
    ]:
        with pytest.raises(Refusal, match=cause):
            rig.update(job, **options)


def test_time_is_added_once_however_often_the_order_comes(rig):
    job = rig.submit(time="1h")
    for key in "aabab":
        rig.update(job, key=key, time="+1h")
        rig.restart()
    assert (rig.job(job).time_seconds, amended(rig)) == (3 * HOUR, {"1.0.1": 3 * HOUR})


def test_time_adds_to_the_roles_default_and_to_each_tasks_own(rig):
    set_policy(rig, "default", default_seconds=HOUR)
    job = rig.submit(array="1-3")
    rig.update(f"{job}.2", time="+1h")
    assert (rig.job(job).time_seconds, amended(rig)) == (HOUR, {"1.2.1": 2 * HOUR})
    rig.update(job, time="+1h")
    assert amended(rig) == {"1.1.1": 2 * HOUR, "1.2.1": 3 * HOUR}
    assert rig.task(job, 2).attempts[-1].time_seconds == 3 * HOUR


def test_a_running_task_keeps_the_limits_of_the_role_in_which_it_started(rig):
    set_policy(rig, "short", max_seconds=HOUR)
    job = rig.submit(array="1-3", role="short")
    rig.update(job, role="default")
    with pytest.raises(Refusal, match="maximum time in role 'short'"):
        rig.update(job, time="5h", caller=OPERATOR)


def test_no_extension_for_one_who_could_start_nothing(rig):
    job = rig.submit(role="ml", time="2h")
    set_policy(rig, "ml", members=["bob"])
    with pytest.raises(Refusal, match="not a member"):
        rig.update(job, time="+1h")
    set_role(rig, budget={"cpus": 10}, period=10**9)
    rig.advance(100)
    with pytest.raises(Refusal, match="budget of cpus"):
        rig.update(job, time="+1h")
    rig.update(job, time="1h")
    rig.update(job, time="+2h", caller=OPERATOR)
    assert amended(rig) == {"1.0.1": 3 * HOUR}


def test_only_an_operator_extends_into_held_room(rig):
    rig.submit(time="2h", user="bob")
    large = rig.submit(cpus=2, user="bob")
    small = rig.submit(time="10m")
    rig.advance(10)
    rig.update(small, time="1h")
    with pytest.raises(Refusal, match=f"held for job {large}"):
        rig.update(small, time="+2h")
    rig.update(small, time="+2h", caller=OPERATOR)
    assert amended(rig) == {"3.0.1": 3 * HOUR}


@pytest.mark.parametrize("crash", [Rig.settle, Rig.restart, Rig.restart_master])
@pytest.mark.parametrize("away", [1, 1000])
def test_an_agent_that_was_away_is_told_when_it_returns(rig, crash, away):
    job, (agent,) = rig.submit(time="1h"), rig.agents
    agent.disconnect()
    rig.advance(away)
    rig.update(job, time="+1h")
    assert amended(rig) == {}
    crash(rig)
    if crash is not Rig.restart_master:
        agent.connect()
    rig.advance(0.1)
    assert amended(rig) == {"1.0.1": 2 * HOUR}
    rig.sent.clear()
    rig.advance(10)
    assert not [call for call in rig.sent if call.amend]


def test_a_task_that_is_being_stopped_is_not_extended(rig):
    cancelled, late = rig.submit(time="1h"), rig.submit(time="1h")
    rig.agents[0].ignores_kills = True
    rig.cancel(cancelled)
    rig.end("2.0.1", "TASK_KILLING")
    for job in (cancelled, late):
        with pytest.raises(Refusal, match="being stopped, so it is too late for --time"):
            rig.update(job, time="+1h")


@pytest.mark.parametrize("retries", [0, 1])
def test_an_update_that_the_old_limit_overtakes_is_undone_unless_a_retry_has_it(rig, retries):
    job, (agent,) = rig.submit(time="1h", retries=retries), rig.agents
    order = api.Update(job=str(job), options=UpdateOptions(time="+1h", name="new"), key="key")
    before = updates.before(rig.enter(), order, ANN)
    agent.disconnect()
    rig.update(job, key="key", time="+1h", name="new")
    rig.advance(1)
    rig.end("1.0.1", "TASK_FAILED", reason="REASON_MAX_COMPLETION_TIME_REACHED")
    agent.connect()
    rig.settle()
    assert updates.was_in_vain(order, before) == (not retries)
    if not retries:
        rig.core.undo_update(order, before, lambda jobs: None, rig.now)
        rig.settle()
        assert rig.job("work").time_seconds == HOUR
        rig.restart()
        assert rig.job("work").time_seconds == rig.task(job).attempts[0].time_seconds == HOUR


def test_undoing_an_update_does_not_bring_back_a_removed_job(rig):
    job = rig.submit(time="1h")
    order = api.Update(job=str(job), options=UpdateOptions(time="+1h"))
    before = updates.before(rig.enter(), order, ANN)
    rig.finish(job)
    rig.remove(job)
    rig.core.undo_update(order, before, lambda jobs: None, rig.now)
    assert not rig.queue.jobs


def test_a_task_of_the_first_release_is_refused_by_name(rig):
    job = rig.submit(time="1h")
    rig.queue.runs["1.0.1"].attempt.in_job_directory = False
    with pytest.raises(Refusal, match="started by an earlier release"):
        rig.update(job, time="+1h")


@pytest.mark.parametrize("raised", [1, 2])
def test_a_running_tasks_priority_decides_who_is_preempted(raised):
    rig = Rig("cpus:2;mem:1024", preemption="on", preemption_grace=1)
    rig.world.quota("owed", guarantees={"cpus": 1, "mem": 64})
    rig.submit(), rig.submit(user="bob")
    rig.update(raised, priority=5, caller=OPERATOR)
    rig.submit(role="owed", user="cat")
    rig.advance(30)
    assert sorted(rig.running()) == [f"{raised}.0.1", "3.0.1"]


def test_an_owner_neither_keeps_an_operators_high_rank_nor_sheds_a_low_one(rig):
    high, low = rig.submit(time="1h"), rig.submit(time="1h")
    rig.update(high, priority=5, caller=OPERATOR)
    rig.update(low, priority=-5, caller=OPERATOR)
    rig.update(high, name="kept")
    assert rig.queue.runs["1.0.1"].priority == (5, True)
    with pytest.raises(Refusal, match="an operator has lowered"):
        rig.update(low, priority=0)
    for job in (high, low):
        rig.update(job, time="+1h")
    assert [run.priority for run in rig.queue.runs.values()] == [(5, False), (-5, True)]


def test_a_retry_does_not_shed_an_operators_low_rank(rig):
    job = rig.submit()
    rig.update(job, priority=-5, caller=OPERATOR)
    rig.cancel(job)
    with pytest.raises(Refusal, match="an operator has lowered"):
        rig.retry(job, priority=0)
    rig.retry(job)
    assert rig.queue.runs["1.0.2"].priority == (-5, True)


# hold and release


def test_a_held_job_starts_nothing_holds_no_room_and_its_tasks_go_on(rig):
    job = rig.submit(array="1-9")
    large = rig.submit(cpus=2, priority=1, hold=True)
    rig.hold(job)
    rig.exit("1.1.1")
    rig.restart_master()
    assert (rig.running(), rig.queue.subscription.demand or []) == (["1.2.1"], [])
    assert (rig.job(large).hold, "held by its owner" in rig.why(large)) == ("owner", True)
    rig.release(job)
    assert rig.running() == ["1.2.1", "1.3.1"]


def test_an_owner_has_no_way_round_an_operators_hold(rig):
    job = rig.submit()
    rig.hold(job, caller=OPERATOR)
    rig.requeue(job)
    rig.hold(job)
    with pytest.raises(Refusal, match="only an operator can release"):
        rig.release(job)
    rig.update(job, begin="0s", role="other", name="new")
    rig.cancel(job)
    rig.retry(job)
    assert (rig.running(), "held by an operator" in rig.why(job)) == ([], True)
    rig.release(job, caller=OPERATOR)
    assert rig.running() == ["1.0.2"]


def test_an_operators_hold_is_lifted_from_a_job_that_has_ended(rig):
    job = rig.submit()
    rig.hold(job, caller=OPERATOR)
    rig.exit("1.0.1", 1)
    rig.release(job, caller=OPERATOR)
    rig.retry(job)
    assert rig.running() == ["1.0.2"]


def test_a_selection_releases_what_it_may(rig):
    own, operators, others = (rig.submit(hold=True, user=user) for user in ("ann", "ann", "bob"))
    rig.hold(operators, caller=OPERATOR)
    assert rig.release(select={"states": ["waiting"]}) == [operators, own]
    assert [rig.job(job).hold for job in (own, operators, others)] == [None, "operator", "owner"]


def test_an_owners_hold_ends_with_the_job(rig):
    job = rig.submit(array="1-2", hold=True)
    rig.hold(f"{job}.1")
    rig.cancel(job)
    with pytest.raises(Refusal, match="has already ended"):
        rig.hold(job)
    rig.retry(job)
    assert len(rig.running()) == 2


def test_a_held_task_is_passed_over_until_its_release(rig):
    job = rig.submit(array="1-4")
    rig.hold(f"{job}.1", f"{job}.3")
    rig.requeue(f"{job}.1")
    rig.restart()
    assert (rig.running(), rig.job(job).held_tasks) == (["1.2.1", "1.4.1"], 2)
    rig.finish(job)
    assert (rig.job(job).hold, rig.queue.subscription.demand or []) == ("owner", [])
    assert "until `runrig release 1.3`" in rig.why(f"{job}.3")
    rig.release(f"{job}.3")
    assert rig.running() == ["1.3.1"]
    rig.release(select={"states": ["held"]})
    assert rig.running() == ["1.3.1", "1.1.2"]


def test_why_looks_past_a_held_task_to_what_the_others_wait_for(rig):
    later = rig.submit(array="1-2", after_each=[rig.submit(array="1-2")])
    rig.hold(f"{later}.1")
    rig.exit("1.1.1")
    assert "waits for task 2 of job 1" in rig.why(later)


def test_one_task_of_a_held_job_is_released_alone(rig):
    job = rig.submit(array="1-1000000", hold=True)
    rig.release(f"{job}.7")
    assert (rig.running(), rig.task(job, 8).hold) == (["1.7.1"], "owner")
    rig.release(job)
    assert rig.running() == ["1.7.1", "1.1.1"]


def test_an_owner_has_no_way_round_an_operators_hold_on_a_task(rig):
    job = rig.submit(array="1-2", hold=True)
    rig.hold(f"{job}.2", caller=OPERATOR)
    rig.release(job)
    for named in (job, f"{job}.2"):
        with pytest.raises(Refusal, match="only an operator can release"):
            rig.release(named)
    rig.cancel(job)
    rig.retry(job)
    assert rig.running() == ["1.1.2"]
    rig.release(job, caller=OPERATOR)
    assert rig.running() == ["1.1.2", "1.2.1"]


def test_a_deferred_service_leaves_the_old_one_running(rig):
    rig.submit(name="web", service=True)
    new = rig.submit(name="web", service=True, hold=True, begin="1m")
    rig.release(new)
    assert rig.running() == ["1.0.1"]
    rig.advance(61)
    assert rig.running() == ["2.0.1"]


# requeue


@pytest.mark.parametrize(
    "options", [{}, {"service": True}, {"nodes": 2}, {"nodes": 2, "until_rank": 1}]
)
@pytest.mark.parametrize("status", [0, 255])
def test_a_requeue_is_free_and_dependents_wait_on(options, status):
    rig = Rig("cpus:1;mem:1024", "cpus:1;mem:1024")
    job = rig.submit(**options)
    later = rig.submit(after_any=[job])
    for agent in rig.agents:
        agent.ignores_kills = True
    for _ in range(2):
        rig.requeue(f"{job}.0", key="once")
    rig.restart()
    for task in rig.running():
        rig.end(task, "TASK_FAILED" if status else "TASK_KILLED")
    rig.requeue(job, key="once")
    assert rig.outcomes(job) == ["requeued", None]
    assert not any(run.attempt.stop for run in rig.queue.runs.values())
    assert (len(rig.running()), rig.state(later)) == (options.get("nodes", 1), "waiting")
    assert rig.queue.jobs[job].tasks[0].failures == 0


def test_one_job_that_cannot_be_requeued_refuses_them_all(rig):
    plain, once, waiting = rig.submit(), rig.submit(no_requeue=True), rig.submit()
    for other, cause in ((once, "has --no-requeue"), (waiting, "is waiting")):
        with pytest.raises(Refusal, match=cause):
            rig.requeue(plain, other)
    assert rig.running() == ["1.0.1", "2.0.1"]


def test_one_task_of_an_array_is_requeued_alone(rig):
    job = rig.submit(array="1-2")
    rig.requeue(f"{job}.2")
    assert rig.running() == ["1.1.1", "1.2.2"]


# begin


def test_a_job_begins_on_time_through_a_restart_and_holds_no_room_before(rig):
    job = rig.submit(cpus=2, begin="60s", priority=1)
    rig.finish(rig.submit())
    rig.advance(30)
    rig.restart_master()
    assert rig.why(job).startswith("Job 1 waits for its --begin, in 30s.")
    rig.advance(29)
    assert rig.running() == []
    rig.advance(1.1)
    assert rig.running() == ["1.0.1"]


def test_begin_is_moved_both_ways(rig):
    sooner, later = rig.submit(begin="1h"), rig.submit(begin="5s")
    rig.update(sooner, begin="0s")
    rig.update(later, begin="2100-01-01T00:00+01:00")
    rig.advance(10)
    assert (rig.running(), rig.job(later).begin_at) == (["1.0.1"], 4102441200)
    with pytest.raises(Refusal, match="with its zone"):
        rig.update(later, begin="2100-01-01T00:00")

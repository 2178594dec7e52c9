"""Replays under fair share that remembers, and under roles' policies."""

import pytest

from runrig._internal.scheduling.policy import Policy
from runrig._internal.scheduling.settings import PreemptionSettings
from runrig._internal.simulation.traces import SkipReason
from tests.simulation.test_replay import Replay, job, quota

HOUR, DAY, WEEK = 3600, 86400, 7 * 86400


def governed(*jobs, **policy):
    return Replay(*jobs, quotas={"lab": quota(policy=Policy(**policy))})


def cluster_weeks(result, user, until, half_life=None):
    """Return how much of the cluster the user has had, recounted from the runs."""
    runs = [each.runs[-1] for each in result.records if each.job.user == user]
    return sum(
        (run.end - run.start) * (0.5 ** ((until - run.end) / half_life) if half_life else 1)
        for run in runs
        if run.end <= until
    ) / (result.report["cpus"] * WEEK)


@pytest.mark.parametrize("role", ["lab", None], ids=["users", "roles"])
def test_two_equals_converge_after_one_had_the_cluster_alone_for_a_week(role):
    jobs = [job("early", 0, DAY, 1, role=role)] * 70
    jobs += [job(user, WEEK, DAY, 1, role=role) for user in ("early", "late")] * 120
    remembered, forgotten = Replay(*jobs, agents=5), Replay(*jobs, agents=5, usage_half_life=0)

    def lead(result, weeks, half_life=None):
        early, late = (cluster_weeks(result, u, weeks * WEEK, half_life) for u in ("early", "late"))
        return early - late

    assert lead(remembered, 1) == lead(forgotten, 1) == lead(forgotten, 3) == 1
    assert abs(lead(remembered, 3, WEEK)) < lead(forgotten, 3, WEEK) / 3
    assert 0 < lead(remembered, 3) < 0.75  # The rest had decayed before it could be repaid.


def test_with_a_long_half_life_the_plain_totals_become_equal_too():
    jobs = [job("early", 0, DAY, 1, role="lab")] * 28
    jobs += [job(user, WEEK, DAY, 1, role="lab") for user in ("early", "late")] * 60
    result = Replay(*jobs, usage_half_life=52 * WEEK)
    early, late = (cluster_weeks(result, user, 3 * WEEK) for user in ("early", "late"))
    assert early == pytest.approx(late, rel=0.05)


@pytest.mark.parametrize("half_life", [0, WEEK])
def test_a_guarantee_is_served_as_fast_after_a_week_of_the_whole_cluster(half_life):
    jobs = [job("hog", 0, WEEK, 4), *[job("other", WEEK, DAY, 1)] * 8]
    jobs += [job("hog", WEEK + HOUR, HOUR, 1)] * 2
    preemption = PreemptionSettings(mode="on", round_limit=1)
    quotas = {"hog": quota(2)}
    result = Replay(*jobs, quotas=quotas, preemption=preemption, usage_half_life=half_life)
    assert result.starts[-2:] == [WEEK + HOUR + 15] * 2


def test_a_user_limit_holds_each_user_and_skips_what_could_never_meet_it():
    jobs = [
        job(user, 0, 10, cpus, role="lab") for user, cpus in zip("aabb", (1, 1, 1, 2), strict=True)
    ]
    result = governed(*jobs, user_limits={"cpus": 1000})
    assert (result.starts, result.skipped) == ([0, 10, 0], {SkipReason.OVER_USER_LIMIT: 1})


def test_a_role_s_times_end_jobs_and_skip_those_that_ask_for_more():
    jobs = [job("a", 0, 500, 1, role="lab/sub", limit=limit) for limit in (None, 50, 101)]
    result = governed(*jobs, max_seconds=100, default_seconds=30)
    assert (result.runs, result.skipped) == ([[(0, 30)], [(0, 100)]], {SkipReason.OVER_MAX_TIME: 1})
    assert (result.report["jobs_ended_by_role_time"], result.report["cpu_seconds"]) == (2, 130)


@pytest.mark.parametrize(("setting", "start_of_b"), [("budget", 30 * DAY), ("user_budget", 200)])
def test_a_spent_budget_holds_jobs_until_its_period_turns(setting, start_of_b):
    jobs = [job(user, at, 100, 1, role="lab") for user, at in (("a", 0), ("a", 200), ("b", 200))]
    assert governed(*jobs, **{setting: {"cpus": 50_000.0}}).starts == [0, 30 * DAY, start_of_b]


def test_a_budget_of_nothing_skips_every_job():
    result = governed(job("a", 0, 1, 1, role="lab"), budget={"cpus": 0.0})
    assert result.skipped == {SkipReason.NO_BUDGET: 1}


def test_a_role_admits_only_its_members_who_use_no_other():
    jobs = [job(user, 0, 1, 1, role=role) for user in ("Ann B", "b") for role in ("lab", "other")]
    result = governed(*jobs, members=("Ann B",))
    assert [(each.job.user, each.job.role) for each in result.records] == [
        ("Ann B", "lab"),
        ("b", "other"),
    ]
    assert result.skipped == {SkipReason.NOT_A_MEMBER: 2}


def test_a_trace_s_roles_are_never_taken_for_mistakes():
    roles = ("vision", "vison", "visn", "*", "defaults")
    result = Replay(*(job(role, 0, 1, 1) for role in roles), weights={"vision": 2})
    assert len(result.records) == len(roles)

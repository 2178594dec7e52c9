"""Small replays whose results are worked out by hand, and what holds for every replay."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runrig._internal.resources.text import parse_resources
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import PreemptionSettings
from runrig._internal.simulation.replay.driver import replay
from runrig._internal.simulation.replay.report import report
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.traces import SkipReason, Trace, TraceJob

ON = PreemptionSettings(mode="on")


def job(user, submit, run, cpus, *, role=None, mem=0, priority=0):
    return user, role or user, submit, run, cpus, mem, priority


def quota(guarantee=0, limit=None, **settings):
    limits = {} if limit is None else {"cpus": limit * 1000}
    return Quota({"cpus": guarantee * 1000} if guarantee else {}, limits, **settings)


class Replay:
    """By default on two agents of two CPUs."""

    def __init__(self, *jobs, agents=2, resources="cpus:2", **settings):
        trace = Trace([TraceJob(line, *fields) for line, fields in enumerate(jobs)])
        each = parse_resources(resources).resources()
        scenario = Scenario(agents=agents, resources=each, **settings)
        self.outcome = replay(trace.jobs, scenario, lambda done, total: None)
        self.report = report(trace, self.outcome)
        self.histories = sorted(self.outcome.finished, key=lambda history: history.job.line)
        self.runs = [history.runs for history in self.histories]
        self.starts = [runs[0].start for runs in self.runs]


def test_the_figures_follow_their_definitions():
    result = Replay(job("a", 1000, 100, 4), job("b", 1010, 50, 3), job("b", 1200, 0, 1))
    assert result.runs == [[(0, 100)], [(100, 150)], [(200, 200)]]
    expected = {
        "jobs_read": 3,
        "jobs_skipped": {},
        "jobs_finished": 3,
        "utilisation": (400 + 150) / (4 * 200),
        "wait_p50_s": 0,
        "wait_p99_s": 90,
        "wait_max_s": 90,
        "preemptions": 0,
        "work_lost": 0,
        "span_s": 200,
    }
    assert {name: result.report[name] for name in expected} == expected
    assert [role["cpu_seconds"] for role in result.report["roles"].values()] == [400, 150]


def test_load_brings_arrivals_closer_in_whatever_order_they_are_listed():
    result = Replay(job("a", 500, 10, 1), job("a", 100, 10, 1), load=4)
    assert result.runs == [[(100, 110)], [(0, 10)]]


@pytest.mark.parametrize(("weights", "of_a"), [({}, 2), ({"a": 3}, 3)])
def test_roles_share_by_weight(weights, of_a):
    result = Replay(*[job("a", 0, 10, 1)] * 4, *[job("b", 0, 10, 1)] * 4, weights=weights)
    assert (result.starts[:4].count(0), result.starts[4:].count(0)) == (of_a, 4 - of_a)


def test_users_share_their_role_and_may_have_several():
    shared = [job(user, 0, 10, 1, role="lab") for user in "aaabbb"]
    result = Replay(*shared, job("a", 50, 10, 1))
    assert result.starts == [0, 0, 10, 0, 0, 10, 50]
    assert list(result.report["roles"]) == ["a", "lab"]


def test_a_users_jobs_start_by_priority_and_then_in_order():
    jobs = [job("a", 0, 10, 4), job("a", 1, 10, 4), job("a", 2, 10, 4)]
    assert Replay(*jobs, job("a", 3, 10, 4, priority=1)).starts == [0, 20, 30, 10]


def test_more_jobs_than_are_asked_for_at_once_start_together():
    assert Replay(*[job("a", 0, 10, 1)] * 50, agents=25).starts == [0] * 50


def test_gangs_that_share_an_offer_each_hold_their_own():
    result = Replay(
        job("a", 0, 10, 3), job("a", 0, 20, 1), job("a", 0, 5, 3), agents=1, resources="cpus:4"
    )
    assert result.starts == [0, 0, 10]


@pytest.mark.parametrize("other", ["a", "b"], ids=["its own user's", "another's"])
def test_a_wide_job_is_not_starved_by_small_ones(other):
    small = [job(other, submit, 20, 1) for submit in range(0, 400, 12)]
    result = Replay(job("a", 1, 10, 4), *small)
    # It is overtaken until 31. The last job to do so runs from 24 to 44.
    assert result.starts[:5] == [44, 0, 12, 24, 54]


def test_memory_counts_on_each_agent():
    jobs = [job("a", 0, 10, 2, mem=600), job("b", 1, 10, 1, mem=600), job("c", 2, 5, 2, mem=400)]
    assert Replay(*jobs, resources="cpus:2;mem:1000").starts == [0, 10, 2]


BORROWER_THEN_OWNER = job("b", 0, 1000, 2), job("b", 1, 1000, 2), job("a", 100, 50, 2)


@pytest.mark.parametrize("mode", ["off", "observe"])
def test_a_guarantee_is_held_idle(mode):
    preemption = PreemptionSettings(mode=mode)
    result = Replay(*BORROWER_THEN_OWNER, quotas={"a": quota(2)}, preemption=preemption)
    assert result.runs == [[(0, 1000)], [(1000, 2000)], [(100, 150)]]


def test_a_lent_guarantee_is_won_back_and_the_victim_starts_again():
    result = Replay(*BORROWER_THEN_OWNER, quotas={"a": quota(2)}, preemption=ON)
    assert result.runs == [[(0, 1000)], [(1, 115), (165, 1165)], [(115, 165)]]
    figures = result.report
    assert (figures["preemptions"], figures["work_lost"]) == (1, 228 / (4100 + 228))
    assert figures["utilisation"] == 4100 / (4 * 1165)
    assert figures["utilisation_during_arrivals"] == 2 * 100 / (4 * 100)
    assert (figures["guaranteed"]["wait_p99_s"], figures["roles"]["b"]["wait_p99_s"]) == (15, 0)


def test_guarantees_that_are_not_honoured_still_say_what_to_report():
    result = Replay(
        *BORROWER_THEN_OWNER, quotas={"a": quota(2)}, honours_guarantees=False, preemption=ON
    )
    assert result.starts == [0, 1, 1000]
    assert result.report["guaranteed"]["wait_p50_s"] == 900


@pytest.mark.parametrize(
    ("settings", "start"),
    [({"grace_seconds": 60}, 160), ({"min_run_seconds": 300}, 315), ({"preemptible": False}, 100)],
)
def test_a_borrowers_settings_apply(settings, start):
    quotas = {"a": quota(2), "b": quota(**settings)}
    assert Replay(*BORROWER_THEN_OWNER, quotas=quotas, preemption=ON).starts[2] == start


def test_a_victim_that_ends_within_its_grace_is_not_preempted():
    result = Replay(job("b", 0, 110, 4), job("a", 100, 5, 1), quotas={"a": quota(2)}, preemption=ON)
    assert result.runs == [[(0, 110)], [(110, 115)]]


def test_a_burst_of_guaranteed_jobs_waits_for_one_grace():
    jobs = job("b", 0, 1000, 20), *[job("a", 100, 50, 1)] * 20
    result = Replay(*jobs, agents=10, quotas={"a": quota(20)}, preemption=ON)
    assert result.starts[1:] == [115] * 20


def test_guaranteed_work_is_what_fits_beside_the_roles_unfinished_jobs():
    jobs = job("a", 0, 10, 1), job("a", 1, 10, 2), job("a", 20, 10, 2), job("b", 20, 10, 1)
    histories = Replay(*jobs, quotas={"a": quota(2)}).histories
    assert [history.guaranteed for history in histories] == [True, False, True, False]


@pytest.mark.parametrize(
    ("impossible", "settings", "reason"),
    [
        (job("a", 0, 1, 5), {}, SkipReason.TOO_MANY_PROCESSORS),
        (job("a", 0, 1, 3), {"resources": "cpus:1.5"}, SkipReason.TOO_MANY_PROCESSORS),
        (job("a", 0, 1, 3, mem=600), {"resources": "cpus:2;mem:1000"}, SkipReason.TOO_MUCH_MEMORY),
        (job("a", 0, 1, 3), {"quotas": {"a": quota(limit=2)}}, SkipReason.OVER_LIMIT),
        (job("a/b", 0, 1, 3), {"quotas": {"a": quota(limit=2)}}, SkipReason.OVER_LIMIT),
        (
            job("a", 0, 1, 3),
            {"quotas": {"b": quota(2)}, "preemption": PreemptionSettings(mode="off")},
            SkipReason.HELD_IDLE,
        ),
        (
            job("a", 0, 1, 3),
            {"quotas": {"a": quota(preemptible=False), "b": quota(2)}, "preemption": ON},
            SkipReason.HELD_IDLE,
        ),
    ],
)
def test_a_job_that_could_never_run_is_counted_and_delays_nobody(impossible, settings, reason):
    result = Replay(impossible, job("a", 100, 10, 1), **settings)
    assert (result.report["jobs_skipped"], result.runs) == ({reason: 1}, [[(0, 10)]])


def test_with_no_job_left_there_is_still_a_report():
    figures = Replay(job("a", 0, 1, 5)).report
    assert (figures["jobs_finished"], figures["utilisation"], figures["wait_p50_s"]) == (0, 0, None)


JOBS = st.lists(
    st.builds(
        job,
        st.sampled_from(["a", "b", "c", "c/d"]),
        st.integers(0, 300),
        st.integers(0, 200),
        st.integers(1, 9),
        mem=st.sampled_from([0, 100, 500]),
        priority=st.integers(0, 1),
    ),
    min_size=8,
    max_size=25,
)
QUOTAS = st.fixed_dictionaries(
    {
        role: st.builds(
            quota,
            st.integers(0, most),
            st.none() | st.integers(4, 8),
            preemptible=st.sampled_from([None, None, False]),
        )
        for role, most in {"a": 4, "b": 2, "c": 2}.items()
    }
)


@settings(max_examples=100)
@given(JOBS, QUOTAS, st.sampled_from(["off", "observe", "on"]), st.booleans())
def test_every_job_is_accounted_for_and_nothing_is_overcommitted(jobs, quotas, mode, balance):
    preemption = PreemptionSettings(mode=mode, balance=balance)
    result = Replay(*jobs, resources="cpus:4;mem:1000", quotas=quotas, preemption=preemption)
    skipped = result.outcome.skipped
    assert len(result.histories) + skipped.total() == len(jobs)
    assert SkipReason.NEVER_STARTED not in skipped
    changes = []
    for history in result.histories:
        last, cpus = history.runs[-1], history.job.processors
        assert history.wait >= 0
        assert last.end - last.start == history.job.run_time
        assert mode == "on" or history.runs == [last]
        for run in history.runs:
            changes += [(run.start, cpus), (run.end, -cpus)]
    assert max(itertools.accumulate(change for _, change in sorted(changes)), default=0) <= 8


@settings(max_examples=100)
@given(JOBS, st.integers(1, 5), st.integers(0, 3), st.sampled_from(["off", "on"]))
def test_guaranteed_work_waits_for_no_more_than_the_grace_and_two_rounds(jobs, of_a, of_b, mode):
    alike = [(*fields[:5], 0, 0) for fields in jobs]  # Without memory or priorities.
    quotas = {"a": quota(of_a), "b": quota(of_b)}
    preemption = PreemptionSettings(mode=mode, round_limit=1)
    result = Replay(*alike, agents=4, quotas=quotas, preemption=preemption)
    assert (result.report["guaranteed"]["wait_max_s"] or 0) <= (17 if mode == "on" else 0)

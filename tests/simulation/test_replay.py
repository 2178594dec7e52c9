"""Small replays whose results are worked out by hand, and what holds for every replay."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runrig._internal.queue.core.requests import submissions
from runrig._internal.resources.text import parse_resources
from runrig._internal.scheduling.roles import Quota
from runrig._internal.scheduling.settings import PreemptionSettings
from runrig._internal.simulation.replay.driver import replay
from runrig._internal.simulation.replay.report import report
from runrig._internal.simulation.replay.scenario import JobShaper, Scenario
from runrig._internal.simulation.traces import SkipReason, Trace, TraceJob

ON = PreemptionSettings(mode="on")


def job(user, submit, run, cpus, *, role=None, mem=0, priority=0, limit=None):
    return user, role or user, submit, run, cpus, mem, priority, limit


def quota(guarantee=0, limit=None, **settings):
    limits = {} if limit is None else {"cpus": limit * 1000}
    return Quota({"cpus": guarantee * 1000} if guarantee else {}, limits, **settings)


class Replay:
    """By default on two agents of two CPUs."""

    def __init__(self, *jobs, agents=2, resources="cpus:2", **settings):
        trace = Trace([TraceJob(line, *fields) for line, fields in enumerate(jobs)])
        each = parse_resources(resources).resources()
        scenario = Scenario(agents=agents, resources=each, **settings)
        result = replay(trace.jobs, scenario, lambda done, total: None)
        self.skipped, self.first_refusal = result.skipped, result.first_refusal
        self.report = report(trace, result)
        self.records = sorted(result.finished, key=lambda record: record.job.line)
        self.runs = [record.runs for record in self.records]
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


def test_any_text_can_name_a_user():
    users = "root", "Bo Li", "zo\udceb", "a\0b"
    assert Replay(*[job(user, 0, 10, 1, role="lab") for user in users]).starts == [0] * 4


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


@pytest.mark.parametrize(
    ("other", "starts"),
    [
        # The queue holds room for it from 6 on, and the master from 31, after --offer_hold.
        pytest.param("a", [20, 0, 30, 30, 36], id="its own user's"),
        pytest.param("b", [44, 0, 12, 24, 54], id="another's"),
    ],
)
def test_a_wide_job_is_not_starved_by_small_ones(other, starts):
    small = [job(other, submit, 20, 1) for submit in range(0, 400, 12)]
    assert Replay(job("a", 1, 10, 4), *small).starts[:5] == starts


@pytest.mark.parametrize(
    ("run", "limit", "start"),
    [
        pytest.param(50, 60, 20, id="its limit ends in time"),
        pytest.param(50, 300, 110, id="its limit is too long"),
        pytest.param(50, None, 110, id="it has no limit"),
        pytest.param(300, 60, 110, id="it outlasted its limit"),
    ],
)
def test_a_small_job_is_backfilled_if_it_cannot_delay_the_first_in_line(run, limit, start):
    running, first = job("a", 0, 100, 3, limit=200), job("b", 10, 10, 4, limit=60)
    small = job("c", 20, run, 1, limit=limit)
    in_one_role = [(user, "lab", *rest) for user, _, *rest in (running, first, small)]
    result = Replay(*in_one_role, agents=1, resources="cpus:4")
    assert result.runs == [[(0, 100)], [(100, 110)], [(start, start + run)]]
    figures = result.report["jobs_with_time_limit"], result.report["jobs_over_time_limit"]
    assert figures == (2 + (limit is not None), run > (limit or run))


def test_within_a_role_the_user_who_holds_least_goes_first():
    holders = job("a", 0, 500, 2, role="lab"), job("b", 0, 500, 1, role="lab")
    blocker = job("d", 0, 100, 1, role="lab")
    waiting = [job(user, submit, 10, 1, role="lab") for submit, user in enumerate("abc", 1)]
    result = Replay(*holders, blocker, *waiting, agents=1, resources="cpus:4")
    assert result.starts[3:] == [120, 110, 100]


def test_a_priority_passes_no_other_user_of_the_role():
    jobs = [job(user, submit, 10, 4, role="lab") for submit, user in enumerate("ab")]
    assert Replay(*jobs, job("a", 2, 10, 4, role="lab", priority=1)).starts == [0, 10, 20]


@pytest.mark.parametrize(
    ("cpus", "mem", "shape"),
    [
        (4, 0, (1, 4000, 1000)),
        (5, 10, (2, 2500, 25_000)),
        (12, 250, (3, 4000, 1_000_000)),
        (4, 400, (2, 2000, 800_000)),
    ],
)
def test_a_job_takes_the_fewest_agents_that_hold_it(cpus, mem, shape):
    scenario = Scenario(agents=3, resources=parse_resources("cpus:4;mem:1000").resources())
    assert JobShaper(scenario).shape(TraceJob(1, *job("a", 0, 1, cpus, mem=mem)))[:3] == shape


def test_memory_counts_on_each_agent():
    jobs = [job("a", 0, 10, 2, mem=600), job("b", 1, 10, 1, mem=600)]
    jobs += [job("c", 2, 5, 1, mem=400)] * 2
    assert Replay(*jobs, resources="cpus:2;mem:1000").starts == [0, 10, 2, 2]


def test_a_quota_of_memory_binds_nothing_where_memory_does_not_count():
    quotas = {"a": Quota({}, {"mem": 0}), "b": Quota({"mem": 10**12}, {})}
    preemption = PreemptionSettings(mode="off")
    assert Replay(job("a", 0, 10, 4), quotas=quotas, preemption=preemption).starts == [0]


def test_a_job_that_the_queue_refuses_is_counted_with_the_cause(monkeypatch):
    monkeypatch.setattr(submissions, "MAX_ROLES", 2)
    result = Replay(*[job(user, 0, 10, 1) for user in "abc"])
    assert result.report["jobs_finished"] + result.skipped[SkipReason.REFUSED] == 3
    assert "the queue is full" in result.first_refusal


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
    records = Replay(*jobs, quotas={"a": quota(2)}).records
    assert [record.guaranteed for record in records] == [True, False, True, False]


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
        limit=st.none() | st.integers(1, 300),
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
    skipped = result.skipped
    assert len(result.records) + skipped.total() == len(jobs)
    assert SkipReason.NEVER_STARTED not in skipped
    changes = []
    for record in result.records:
        last, cpus = record.runs[-1], record.job.processors
        assert record.wait >= 0
        assert last.end - last.start == record.job.run_time
        assert mode == "on" or record.runs == [last]
        for run in record.runs:
            changes += [(run.start, cpus), (run.end, -cpus)]
    assert max(itertools.accumulate(change for _, change in sorted(changes)), default=0) <= 8


@settings(max_examples=100)
@given(JOBS, st.integers(1, 5), st.integers(0, 3), st.sampled_from(["off", "on"]))
def test_guaranteed_work_waits_for_no_more_than_the_grace_and_two_rounds(jobs, of_a, of_b, mode):
    alike = [(*fields[:5], 0, 0) for fields in jobs]  # Without memory, priorities or limits.
    # On agents of one CPU, no guaranteed job can lack anything but an amount.
    quotas = {"a": quota(of_a), "b": quota(of_b)}
    preemption = PreemptionSettings(mode=mode, round_limit=1)
    result = Replay(*alike, agents=8, resources="cpus:1", quotas=quotas, preemption=preemption)
    assert (result.report["guaranteed"]["wait_max_s"] or 0) <= (17 if mode == "on" else 0)


@settings(max_examples=100)
@given(JOBS, st.integers(1, 5), st.integers(0, 3), st.sampled_from(["off", "on"]))
def test_guaranteed_jobs_of_one_cpu_wait_no_longer_on_agents_of_two(jobs, of_a, of_b, mode):
    """Such a job fits wherever the guaranteed amount lies, if no gang leaves halves of CPUs."""
    jobs = [
        job(user, submit, run, 1 if role in ("a", "b") or cpus % 2 else cpus, role=role)
        for user, role, submit, run, cpus, *_ in jobs
    ]
    quotas = {"a": quota(of_a), "b": quota(of_b)}
    preemption = PreemptionSettings(mode=mode, round_limit=1)
    result = Replay(*jobs, agents=4, quotas=quotas, preemption=preemption)
    assert (result.report["guaranteed"]["wait_max_s"] or 0) <= (17 if mode == "on" else 0)

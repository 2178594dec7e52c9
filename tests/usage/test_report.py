"""What /jobs/usage answers, and the times that it takes."""

import asyncio
import math
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.base.moments import parse_moment, portable_moment
from runrig._internal.jobs.usage_query import UsageQuery
from runrig._internal.master.api.usage import report
from runrig._internal.queue import queries
from tests.jobs.rig import Rig

HOUR = 3600


@pytest.fixture
def rig():
    """Ann ran in ml/vision for the first two of three hours, and Bob still runs in ml."""
    rig = Rig("cpus:8;mem:4096;gpus:2", agent_ping_timeout=1e6)
    policy = {
        "budget": {"gpus": {"value": 10 * HOUR}},
        "user_budget": {"cpus": {"value": 3 * HOUR}},
    }
    rig.world.quota("ml", policy=policy)
    rig.submit(cpus=2, mem="1G", gpus=1, role="ml/vision")
    rig.submit(cpus=0.5, mem="2G", user="bob", role="ml")
    rig.advance(2 * HOUR)
    rig.exit("1.0.1")
    rig.advance(HOUR)
    rig.restart_master()
    return rig


def ask(rig, by="role", back=math.inf, hidden=(), **query):
    return asyncio.run(report(rig.world.view, UsageQuery(by, rig.now - back, **query), hidden))


def hours(answer):
    return {
        row.name: pytest.approx((row.cpu_hours, row.mem_gb_hours, row.gpu_hours))
        for row in answer.rows
    }


def test_a_role_sums_its_sub_roles_over_the_time_asked_for(rig):
    assert hours(ask(rig)) == {"ml": (5.5, 8, 2), "ml/vision": (4, 2, 2)}
    assert hours(ask(rig, "user", 1.5 * HOUR)) == {"ann": (1, 0.5, 0.5), "bob": (0.75, 3, 0)}
    early = ask(rig, "user", role="ml/vision", until=rig.now - 2 * HOUR)
    assert hours(early) == {"ann": (2, 1, 1)}
    with pytest.raises(Refusal, match="did you mean ml/vision"):
        ask(rig, role="ml/vison")


def test_budgets_show_what_is_left_whatever_the_time_asked_for(rig):
    left = {(b.user, b.resource): (b.spent_hours, b.left_hours) for b in ask(rig, back=1).budgets}
    assert left == {
        (None, "gpus"): pytest.approx((2, 8)),
        ("ann", "cpus"): pytest.approx((4, 0)),
        ("bob", "cpus"): pytest.approx((1.5, 1.5)),
        ("*", "cpus"): (0, 3),
    }


def test_a_hidden_user_is_in_no_row(rig):
    answer = ask(rig, "user", hidden={"ann"})
    assert list(hours(answer)) == ["bob"] and "ann" not in {b.user for b in answer.budgets}


def test_real_use_is_unknown_until_it_is_measured(rig):
    rig.world.ledger.usage.add_use("ml/vision", "ann", {"cpus": 1000 * HOUR, "gpus": 0})
    ann, bob = ask(rig, "user").rows
    assert (ann.cpu_hours_used, ann.gpu_hours_used, ann.mem_gb_hours_used) == (1, 0, None)
    assert bob.cpu_hours_used is None


@pytest.fixture
def _two_hours_east(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EAST-2")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.usefixtures("_two_hours_east")
@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("36H", "12-14T00:00", "12-14T00:00"),
        ("yesterday", "12-13T22:00", "12-14T22:00"),
        ("2026-09-01", "08-31T22:00", "09-01T22:00"),
        ("Sep 1, 2026", "08-31T22:00", "09-01T22:00"),
        ("2026-02", "01-31T22:00", "02-28T22:00"),
        ("2026-09-01 14:30", "09-01T12:30", "09-01T12:30"),
        ("2026-09-01T14:30:00Z", "09-01T14:30", "09-01T14:30"),
    ],
)
def test_a_moment_is_local_and_a_date_counts_whole(text, start, end):
    now = datetime(2026, 12, 15, 12, tzinfo=UTC).timestamp()
    for expected, is_end in ((start, False), (end, True)):
        moment = parse_moment(portable_moment(text, now, is_end=is_end), now)
        assert moment == datetime.fromisoformat(f"2026-{expected}Z").timestamp()


@pytest.mark.parametrize("text", ["", "30", "01/09/2026", "2026-02-30", "0001-01-01", "soon"])
def test_what_is_no_moment_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="2026-09-01"):
        portable_moment(text, 0)


def test_until_alone_gives_the_30_days_before_it():
    query = queries.usage(SimpleNamespace(query={"until": "90d"}), now=1000 * HOUR * 24)
    assert (query.since, query.until) == (880 * 24 * HOUR, 910 * 24 * HOUR)

"""The meter's arithmetic: decay, budgets and their periods, and the hourly sums."""

import math

import pytest

from runrig._internal.scheduling.policy import NO_POLICY, Policy
from runrig._internal.scheduling.usage import hourly
from runrig._internal.scheduling.usage.hourly import (
    DAY,
    DAYS_KEPT,
    HOUR,
    Hour,
    HourlyUsage,
    hours_of,
)
from runrig._internal.scheduling.usage.meter import Meter

START = 1000 * DAY
GPU = {"gpus": 1000}
GPU_HOUR = 1000 * HOUR


def new_meter(half_life=7 * DAY):
    meter = Meter(half_life)
    meter.hourly = HourlyUsage()
    meter.set_time(START)
    return meter


def wait(meter, seconds):
    meter.set_time(meter.now + seconds)


def budgets(period=DAY, start=START, **hours):
    amounts = {field: {"gpus": n * GPU_HOUR} for field, n in hours.items()}
    return Policy(budget_period_seconds=period, budget_start=start, **amounts)


def gpu_hours(meter, since=0, until=math.inf):
    total = Hour(0, 0)
    for _, day in meter.days(since, until):
        for hour in hours_of(day):
            total.add(hour, since, until)
    return total.allocated.get("gpus", 0) / GPU_HOUR


def test_usage_halves_in_each_half_life_and_counts_for_every_ancestor():
    meter = new_meter()
    meter.hold("ml/vision", "ann", GPU)
    wait(meter, 1)
    meter.release("ml/vision", "ann", GPU)
    wait(meter, 14 * DAY)
    for whose in (("ml",), ("ml/vision",), ("ml", "ann")):
        assert meter.decayed(*whose) == {"gpus": pytest.approx(250)}
    assert meter.decayed("ml", "bob") == meter.decayed("m") == {}


def test_a_half_life_of_zero_ignores_the_past_but_budgets_and_reports_do_not():
    meter = new_meter(half_life=0)
    meter.set_policy("ml", budgets(budget=1))
    meter.hold("ml", "ann", GPU)
    wait(meter, HOUR)
    assert meter.decayed("ml") == {} and meter.spent_budget("ml", "bob")
    assert gpu_hours(meter) == pytest.approx(1)


def test_a_budget_is_spent_at_its_deadline_and_whole_again_when_its_period_turns():
    meter = new_meter()
    meter.set_policy("ml", budgets(budget=10, user_budget=2))
    meter.hold("ml/vision", "ann", {"gpus": 2000})
    assert meter.next_deadline() == START + HOUR
    wait(meter, HOUR - 1)
    assert not meter.spent_budget("ml", "ann")
    wait(meter, 1)
    assert meter.spent_budget("ml/nlp", "ann") == ("ml", "ann", "gpus", 2 * GPU_HOUR, START + DAY)
    assert not (meter.spent_budget("ml", "bob") or meter.spent_budget("web", "ann"))
    wait(meter, 4 * HOUR)
    assert meter.spent_budget("ml", "bob").user is None
    meter.set_time(START + DAY + HOUR / 2)  # The task has run on into the next period.
    assert not meter.spent
    assert meter.spending("ml", "ann").spent == {"gpus": GPU_HOUR}


@pytest.mark.parametrize("field", ["budget", "user_budget"])
def test_a_budget_of_nothing_binds_users_who_have_no_account(field):
    meter = new_meter()
    meter.set_policy("ml", budgets(**{field: 0}))
    assert meter.spent_budget("ml", "stranger")


def test_what_is_spent_counts_from_the_first_budget_and_outlasts_changes():
    meter = new_meter()
    meter.hold("ml", "ann", GPU)
    wait(meter, 5 * HOUR)
    start = meter.now
    meter.set_policy("ml", budgets(start=start, budget=3))
    wait(meter, 3 * HOUR)
    assert meter.spent_budget("ml", "bob")
    meter.set_policy("ml", budgets(start=start, budget=4, user_budget=3))
    assert meter.spent_budget("ml", "ann") and not meter.spent_budget("ml", "bob")
    meter.set_policy("ml", budgets(period=2 * HOUR, start=start, budget=4))
    assert meter.spending("ml", None).spent == {"gpus": pytest.approx(GPU_HOUR)}
    meter.set_policy("ml", NO_POLICY)
    assert not meter.spendings() and meter.next_deadline() == math.inf


def test_too_much_hourly_usage_has_its_old_days_merged_and_keeps_its_sums(monkeypatch):
    meter = new_meter()
    for user in ("ann", "bob", "cy"):
        meter.hold("ml", user, GPU)
    wait(meter, 40 * DAY)
    meter.catch_up(3)
    stored = meter.hourly.take_changes(meter.now)
    meter.hourly.merge_old(meter.now, 2)
    assert not meter.hourly.take_changes(meter.now)
    monkeypatch.setattr(hourly, "_MOST_BYTES", 0)
    for _ in range(20):
        meter.hourly.merge_old(meter.now, 2)
        stored |= meter.hourly.take_changes(meter.now)
    lengths = [len(hours_of(record)) for key, record in sorted(stored.items()) if key.user == "cy"]
    assert lengths[:39] == [1] * 5 + [24] * 34
    assert gpu_hours(meter) == pytest.approx(3 * 40 * 24)
    assert gpu_hours(meter, START + DAY / 2, START + DAY) == pytest.approx(3 * 12)


def test_usage_goes_by_the_hour_and_forgets_old_days():
    meter = new_meter()
    wait(meter, HOUR / 2)
    meter.hold("ml", "ann", GPU)
    wait(meter, 2 * DAY)
    meter.release("ml", "ann", GPU)
    assert gpu_hours(meter) == pytest.approx(48)
    assert gpu_hours(meter, START + DAY - HOUR / 4, START + DAY + HOUR) == pytest.approx(1.25)
    assert all(meter.hourly.take_changes(meter.now).values())
    wait(meter, (DAYS_KEPT - 1) * DAY)
    assert meter.hourly.take_changes(meter.now) == {(1000, "ml", "ann"): None}

"""The ways in which people write `--begin`."""

import datetime
import time

import pytest

from runrig._internal.jobs.options import begin

NOW = datetime.datetime.fromisoformat("2027-01-10T09:00+01:00").timestamp()


@pytest.fixture(autouse=True)
def _nine_in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("22:00", "2027-01-10T21:00"),
        ("08:00:30", "2027-01-11T07:00:30"),
        ("8pm", "2027-01-10T19:00"),
        ("midnight", "2027-01-10T23:00"),
        ("Tomorrow at 8:30 AM", "2027-01-11T07:30"),
        ("2027-03-01", "2027-02-28T23:00"),
        ("2027-07-01T22:00", "2027-07-01T20:00"),
        ("1 Mar 2027 14:00", "2027-03-01T13:00"),
        ("2027-03-01 22:00 UTC", "2027-03-01T22:00"),
        ("2027-10-31T02:30+01:00", "2027-10-31T01:30"),
        (datetime.datetime(2027, 3, 1, 22, 0, 0, 5), "2027-03-01T21:00"),
        (datetime.date(2027, 3, 1), "2027-02-28T23:00"),
        (datetime.time(22), "2027-01-10T21:00"),
    ],
)
def test_a_date_is_in_the_submitters_zone(written, meant):
    expected = datetime.datetime.fromisoformat(f"{meant}Z").timestamp()
    assert begin.check(begin.read(written, NOW)).at(0) == expected


@pytest.mark.parametrize(
    "written", ["2h", "+2h", "now+2hours", "120min", "0-02:00:00", datetime.timedelta(hours=2)]
)
def test_a_delay_counts_from_the_queues_clock(written):
    assert begin.check(begin.read(written, NOW)).at(1000) == 8200


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        *((each, "year first") for each in ("01/03/2027", "5", "", "25:00", "2027-02-30", "-2h")),
        ("2027-03-28 02:30", "is skipped"),
        ("2027-10-31 02:30", "comes twice"),
    ],
)
def test_what_is_unclear_is_refused(written, cause):
    with pytest.raises(ValueError, match=cause):
        begin.read(written, NOW)

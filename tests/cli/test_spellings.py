"""The spellings that people type, and the suggestions for those that they mistype."""

import tomllib
from datetime import timedelta

import pytest

from runrig._internal.base.spelling import nearest
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.jobs import exec, submit
from runrig._internal.jobs.client.specs import spec_of
from runrig._internal.jobs.options import checks
from runrig._internal.jobs.options.table import OPTIONS


def spec(line):
    given = submit.given_spec(submit.parse_with_command(submit._parser(), f"{line} -- x".split()))
    del given["command"]
    return given


@pytest.mark.parametrize(
    ("text", "hours"),
    [("02:00:00", 2), ("48:30:00", 48.5), ("1-12:00:00", 36), ("1-0:30", 24.5), ("2-0", 48)],
)
def test_a_time_may_be_written_as_for_slurm(text, hours):
    assert checks.seconds(text) == hours * 3600


@pytest.mark.parametrize(
    ("text", "problem"),
    [("10:30", "10h30m or 10m30s"), ("00:00:00", "above 0"), ("1:2:3:4", "unit"), ("90", "unit")],
)
def test_a_time_that_is_unclear_is_refused(text, problem):
    with pytest.raises(ValueError, match=problem):
        checks.seconds(text)


def test_a_time_may_be_tomls_or_pythons_own():
    for given in (tomllib.loads("time = 02:00:00"), {"time": timedelta(hours=2)}):
        assert checks.seconds(spec_of(given)["time"]) == 7200


def test_exec_without_the_dashes_asks_for_them_whatever_the_command_has():
    with pytest.raises(CommandError, match="give the command after --"):
        exec.main(["train", "ls", "-l", "--color"])


def test_short_options_and_an_arrays_throttle():
    long = "--cpus 4 --time 1h --name a --array 1-9:2 --parallel 2 --gpus 1 --nodes 3 --hold"
    assert spec("-c4 -t 1h -J a -a 1-9:2%2 -G 1 -N 3 -H") == spec(long)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--array 1-9%", "after %"),
        ("--array 1-9%0", "after %"),
        ("--array 1-9%2 --parallel 3", "given too"),
        ("-n 4", "unknown option '-n'"),
        ("--export ALL", "unknown option '--export'; see --help"),
    ],
)
def test_a_spelling_that_is_not_taken_is_refused(line, problem):
    with pytest.raises(CommandError, match=problem):
        spec(line)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *(("memory", "mem"), ("cpu", "cpus"), ("tiem", "time"), ("paralell", "parallel")),
        *(("after-ayn", "after_any"), ("gres", None), ("account", None), ("requeue", None)),
        *(("partition", None), ("ntasks", None), ("in", None), ("x" * 10**5, None)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_only_a_close_name_is_suggested(typed, meant):
    assert nearest(typed, OPTIONS) == meant

"""`runrig simulate`, run as a user runs it."""

import json
import random
from pathlib import Path

import numpy
import pytest

from runrig._internal.cli import simulate
from runrig._internal.cli.cluster.role_settings import read_role_file
from runrig._internal.simulation.replay.chart import mean_use
from runrig._internal.simulation.replay.report import Interval, JobRecord
from runrig._internal.simulation.traces import TraceJob
from tests.cli.program import refusal, runrig
from tests.simulation.traces import swf, swf_line

CLUSTER = ["--agents", "2", "--resources", "cpus:2"]
TRACE = swf((0, 1000, 2, 10), (1, 1000, 2, 10), (100, 50, 2, 7), (5, -1, 1, 7), (5, 9, 64, 7))
TABLE = """\
ROLE               JOBS  CPU HOURS  USE    WAIT P50  WAIT P99  PREEMPTED  WORK LOST
7                  1     0.0        2.1%   15s       15s       0          0.0%
10                 2     1.1        85.8%  0s        0s        1          5.4%
(guaranteed work)  1     0.0        2.1%   15s       15s       0          0.0%
(all work)         3     1.1        88.0%  0s        15s       1          5.3%

Utilisation: 88.0% of 4 CPUs over 19.4m, and 50.0% until the last submission
Jobs: 5 read, 3 finished, 2 skipped
  unknown_run_time: 1
  more_processors_than_cluster: 1
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path))
    Path("a.swf").write_text(TRACE)
    Path("roles.toml").write_text("[roles.7]\nguarantee = { cpus = 2 }\n")


def succeed(*arguments, **options):
    result = runrig("simulate", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def test_the_table_goes_to_stdout_and_progress_to_stderr():
    result = succeed("a.swf", *CLUSTER, "--roles", "roles.toml", "--preemption=on")
    assert result.stdout == TABLE
    assert result.stderr.splitlines()[-1].startswith("Replayed 3 of 3 jobs (100%)")


@pytest.mark.parametrize(
    ("flags", "wait"),
    [
        ("", 15),
        ("--preemption=off", 0),
        ("--no-guarantees", 900),
        ("--no-guarantees --load 2", 950),
        ("--preemption on --preemption-grace 1mins --no-preemption_balance", 60),
        ("--preemption=on --preemption_grace=0secs --offer-hold=5secs", 0),
    ],
)
def test_flags_are_spelled_as_the_masters_and_the_trace_may_come_last(flags, wait):
    result = succeed(*CLUSTER, "--roles=roles.toml", *flags.split(), "--json", "a.swf")
    assert json.loads(result.stdout)["roles"]["7"]["wait_p50_s"] == wait


@pytest.mark.parametrize(
    ("flags", "finished"),
    [
        (["--resources=cpus:2"], 1),
        (["--resources=cpus:2;mem:1000"], 0),
        (["--resources=cpus:2;mem:1000", "--swf_memory=bytes_per_job"], 1),
    ],
)
def test_memory_counts_only_if_the_agents_have_some(flags, finished):
    Path("a.swf").write_text(swf_line(0, 10, 1, c10=2**21))
    result = succeed("a.swf", "--agents=1", "--json", *flags)
    assert json.loads(result.stdout)["jobs_finished"] == finished
    assert ("--swf_memory" in result.stderr) == (not finished)


def test_a_default_role_gathers_the_users():
    result = succeed("a.swf", *CLUSTER, "--default_role=lab", "--json")
    assert list(json.loads(result.stdout)["roles"]) == ["lab"]


def test_what_is_doubtful_is_warned_of_and_the_replay_goes_on():
    Path("a.csv").write_text("submit_time,run_time,cpus,user,priorty\n0,5,1,bo,1\n0,soon,1,bo,1\n")
    Path("roles.toml").write_text("[roles.bob]\nguarantee = { cpus = 5, gpus = 1 }\n")
    flags = "--roles=roles.toml", "--preemption=on", "--preemption_max_kill_grace=1secs", "--json"
    result = succeed("a.csv", *CLUSTER, *flags)
    report = json.loads(result.stdout)
    assert (report["jobs_read"], report["jobs_finished"]) == (2, 1)
    assert (report["jobs_skipped"], report["unreadable_lines"]) == ({"unreadable_line": 1}, [3])
    for warning in (
        "a.csv: line 3 is skipped: run_time is 'soon'",
        "not used: priorty",
        "'bob', but no job has that role",
        "'gpus', which no replayed job uses",
        "cpus add up to 5, but the cluster has 4",
        "--preemption_max_kill_grace has no effect",
    ):
        assert warning in result.stderr


def test_the_same_input_gives_the_same_output():
    Path("roles.toml").write_text("[roles.7]\nguarantee = { cpus = 4 }\n")
    pick = random.Random(1).randrange
    jobs = [(pick(3000), pick(300), pick(1, 6), pick(5, 10)) for _ in range(150)]
    Path("a.swf").write_text(swf(*jobs))
    flags = "--agents=4", "--resources=cpus:3", "--roles=roles.toml", "--preemption=on", "--json"
    first, second = (
        succeed("a.swf", *flags, f"--plot={seed}.svg", env={"PYTHONHASHSEED": seed}).stdout
        for seed in "12"
    )
    assert first == second
    assert json.loads(first)["preemptions"] > 0
    assert Path("1.svg").read_text() == Path("2.svg").read_text()


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF")])
@pytest.mark.parametrize("cpus", [1, 99], ids=["one job", "none"])
def test_a_chart_is_written_in_the_format_that_its_name_says(name, start, cpus, tmp_path):
    Path("a.swf").write_text(swf((0, 0, cpus, "_$x^$")))
    assert simulate.main(["a.swf", *CLUSTER, "--plot", name]) == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_the_chart_shows_mean_use_with_preempted_runs():
    records = [
        JobRecord(TraceJob(1, "a", "a", 0, 10, 4), 0, 10, runs=[Interval(0, 5), Interval(15, 25)]),
        JobRecord(TraceJob(2, "a", "a", 0, 10, 1), 0, 10, runs=[Interval(5, 15)]),
    ]
    assert list(mean_use(records, numpy.linspace(0, 40, 5))) == [2.5, 2.5, 2, 0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "simulate TRACE --agents N"),
        (["--faults", "--runs", "0"], "--runs"),
        (CLUSTER, "name one trace file"),
        (["a.swf", "--agents=2"], "--resources=NAME:AMOUNT;... is required"),
        (["b.swf", *CLUSTER], "b.swf: cannot be read (No such file"),
        ([".", *CLUSTER], "Is a directory"),
        (["a.swf", *CLUSTER, "--laod=2"], "--load"),
        (["a.swf", *CLUSTER, "--load=0"], "invalid --load"),
        (["a.swf", "--agents=2", "--resources=mem:64"], "a CPU or more"),
        (["a.swf", "--agents=2", "--resources=cpus(7):4"], "cannot reserve"),
        (["a.swf", *CLUSTER, "--plot=a.txt"], "ends in .png"),
        (["a.swf", *CLUSTER, "--plot=nowhere/a.png"], "not a directory"),
    ],
)
def test_a_mistake_is_refused_in_one_line(arguments, cause):
    assert cause in refusal("simulate", *arguments)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[roles.7]\nwieght = 2", "line 2"),
        ('[roles."a/b"]\nguarantee = { cpus = 1 }', "sub-roles of 'a'"),
        ('[roles."*"]\nlimit = { cpus = 1 }', "cannot have quota"),
    ],
)
def test_roles_that_a_master_would_refuse_are_refused(text, cause):
    Path("roles.toml").write_text(text)
    assert cause in refusal("simulate", "a.swf", *CLUSTER, "--roles=roles.toml")


@pytest.mark.parametrize(("trace", "cpus"), [("cerit", 1152), ("hpc2n", 112)])
def test_the_examples_guarantee_what_the_manual_says(trace, cpus):
    roles = read_role_file(Path(__file__).parents[2] / f"examples/{trace}-roles.toml")
    assert sum(role.guarantee["cpus"] for role in roles.values()) == cpus


def test_a_role_file_s_policy_is_replayed_and_waits_are_shown_by_user():
    jobs = "submit_time,run_time,cpus,user\n0,90,1,root\n0,90,1,root\n0,9,1,ann\n0,9,1,eve\n"
    Path("jobs.csv").write_text(jobs)
    Path("roles.toml").write_text(
        '[roles.lab]\nmembers = ["ann", "@root", "amy"]\nuser_limit = { cpus = 1 }\n'
        'max_time = "1m"\nbudget = { gpus = "5h" }\nidle_gpu_limit = "2h"\n'
    )
    flags = "--roles=roles.toml", "--default_role=lab", "--usage_half_life=0"
    result = succeed("jobs.csv", *CLUSTER, *flags)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[:2] + row[5:6] for row in rows[5:7]] == [["ann", "1", "0s"], ["root", "2", "60s"]]
    assert result.stdout.endswith("not_a_member: 1\nEnded early by their roles' time limits: 2\n")
    assert all(word in result.stderr for word in ("'amy'", "'gpus'", "idle_gpu_limit"))

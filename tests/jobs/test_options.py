"""Reading options, and what they become for a task."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runrig._internal.base.errors import Refusal
from runrig._internal.queue.core.model.index_set import IndexSet, union
from tests.jobs.rig import Rig, variables

AWKWARD = "a  b'\"$(echo no)`echo no`;*{index}\\\n\x1b[2J"


@pytest.fixture
def rig():
    return Rig("cpus:8;mem:16384")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"command": []}, "command: it names no program"),
        ({"command": " "}, "command ' ': it is empty"),
        ({"command": ["a\0"]}, "NUL"),
        ({"command": ["x" * 2**17]}, "128 KiB"),
        ({"mem": 512}, "mem '512': write a size with its unit"),
        ({"time": "90"}, "time '90': write a time with its unit"),
        ({"time": "0s"}, "above 0"),
        ({"cpus": "nan"}, "cpus 'nan': write a number"),
        ({"cpus": 0}, "from 0.001"),
        ({"gpus": "0.5"}, "whole number"),
        ({"array": "5-1"}, "5-1 is empty"),
        ({"array": "1-"}, "write numbers and ranges"),
        ({"array": "0-1000000"}, "1,000,001 tasks, and the limit is 1,000,000"),
        ({"array": "9999999999"}, "at most 2,147,483,647"),
        ({"each": []}, "the list is empty"),
        ({"grid": {"a": [*range(1001)], "b": [*range(1000)]}}, "1,001,000 tasks"),
        ({"grid": {"index": [1]}}, "'index' cannot be a key"),
        ({"array": "1-2", "nodes": 2}, "array and nodes do not go together"),
        ({"name": "17"}, "taken for a job's id"),
        ({"notice": "KILL"}, "a signal that a program can catch"),
        ({"check": "/up"}, "needs a port"),
        ({"port": ["8080"]}, "name each port"),
        ({"port": ["a-b", "A_B"]}, "same name"),
        ({"service": True, "retries": 2}, "always restarts"),
        ({"mount": ["data:/data"]}, "HOST begins with /"),
        ({"volume": ["db:../x"]}, "no place for '../x'"),
        ({"env": {"A=B": "hidden"}}, "env: a variable's name"),
        ({"send": "x", "cwd": "../up"}, "within what is sent"),
        ({"after": ["nothing"]}, "there is no job 'nothing'"),
        ({"name": "me", "after": ["me"]}, "cycle: 'me' after 'me'"),
    ],
)
def test_a_mistake_is_named(rig, spec, expected):
    with pytest.raises(Refusal) as refusal:
        rig.submit_all(spec)
    assert expected in str(refusal.value) and "hidden" not in str(refusal.value)


def test_a_submission_is_taken_whole_or_not_at_all(rig):
    with pytest.raises(Refusal, match=r"^job 'b': mem") as refusal:
        rig.submit_all({"name": "a"}, {"name": "b", "mem": "much"})
    assert (refusal.value.position, refusal.value.option) == (1, "mem")
    ring = [{"name": name, "after": [after]} for name, after in ("ab", "bc", "ca")]
    with pytest.raises(Refusal, match="cycle: 'a' after 'b' after 'c' after 'a'"):
        rig.submit_all(*ring)
    assert not rig.queue.jobs and rig.submit() == 1


@pytest.mark.parametrize(("cpus", "mem"), [(None, 1024), ("2.5", 2560), (0.1, 128)])
def test_memory_follows_cpus(rig, cpus, mem):
    assert rig.job(rig.submit(cpus=cpus, mem=None)).mem_mb == mem


def test_a_grid_fills_its_keys_and_leaves_other_braces(rig):
    grid = {"lr": [0.1, "1e-3"], "deep": [True, False]}
    rig.submit(grid=grid, command=["fit", "{lr}/{deep}/{index}", "{print $1} {other}"])
    filled = [info.command.arguments[1:] for info in rig.launched()]
    assert [words[0] for words in filled] == [
        "0.1/true/1",
        "0.1/false/2",
        "1e-3/true/3",
        "1e-3/false/4",
    ]
    assert filled[0][1] == "{print $1} {other}"
    assert variables(rig.launched()[1])["RUNRIG_ITEM"] == rig.task(1, 2).item == "lr=0.1,deep=false"


@pytest.mark.parametrize(
    "command",
    [
        ["printf", "%s", "<{item}>"],
        "printf %s \\<{item}\\>",
        'printf %s "<{item}>"',
        "printf %s '<{item}>'",
        """printf %s "<$(printf %s {item})>" """,
        """: "it's" '\\'; item=; printf %s "<${item}"{item}">" """,
        "# it's a comment\nprintf %s '<'{item}'>'",
    ],
)
def test_an_item_stays_data_in_any_quoting(rig, command):
    rig.submit(each=[AWKWARD], command=command)
    (info,) = rig.launched()
    environment = variables(info) | {"PATH": "/usr/bin:/bin"}
    output = subprocess.check_output(info.command.arguments, env=environment, text=True)
    assert output == f"<{AWKWARD}>"


@pytest.mark.parametrize(
    ("spec", "directory"),
    [
        ({}, "/home/ann"),
        ({"cwd": "/data"}, "/data"),
        ({"image": "busybox"}, None),
        ({"mount": ["/data:in:ro"]}, None),
        ({"mount": ["/data:/in"]}, "/home/ann"),
        ({"send": "abc", "cwd": "src"}, "work/src"),
    ],
)
def test_where_a_task_starts_and_what_it_inherits(rig, spec, directory):
    environment = {"PATH": "/mine", "LANG": "C", "TOKEN": "x"}
    spec = spec | {"env": {"OMP_NUM_THREADS": "9"}, "cpus": 1.5}
    rig.submit_all(spec, directory="/home/ann", environment=environment)
    (info,) = rig.launched()
    given = variables(info)
    assert (info.command.working_directory, info.command.user) == (directory, "ann")
    assert given.get("PATH") == (None if "image" in spec else "/mine") and "TOKEN" not in given
    assert (given["OMP_NUM_THREADS"], given["RUNRIG_CPUS"], given["LANG"]) == ("9", "1.5", "C")


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(1, 8))))
def test_ranges_are_sets(steps):
    ranges, model = IndexSet(), set()
    for adding, start, length in steps:
        span = range(start, start + length)
        assert ranges.count_in(span.start, span.stop) == len(model.intersection(span))
        (ranges.add if adding else ranges.remove)(span.start, span.stop)
        model = model.union(span) if adding else model.difference(span)
        assert (list(ranges), len(ranges)) == (sorted(model), len(model))
        assert ranges.page(start, length) == sorted(model)[start : start + length]
        assert ranges.edges == union(range(index, index + 1) for index in model).edges

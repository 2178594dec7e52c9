"""Scripts, bare shells, places for output and variables, which need no server."""

import base64
import os
import shlex

import pytest

from runrig._internal.jobs.client.specs import (
    OptionError,
    asked_variables,
    spec_of,
    submitter_fields,
)
from runrig._internal.jobs.constants import MAX_SCRIPT_BYTES
from runrig._internal.net.errors import Refused

SCRIPT = b"#!/bin/sh\n# note\necho \xe9\n"


def stored(tmp_path, content, **options):
    (tmp_path / "job.sh").write_bytes(content)
    spec = spec_of({"script": "job.sh", "args": ["--", 1]}, str(tmp_path), **options)
    assert spec["command"] == ["job.sh", "--", "1"]
    return base64.b64decode(spec["script"])


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT,
        SCRIPT.replace(b"\n", b"\r\n"),
        SCRIPT.replace(b"\n", b"\r"),
        SCRIPT.replace(b"\n", b"\r\n").replace(b"\r\n", b"\n", 1),
        b"\xef\xbb\xbf" + SCRIPT,
    ],
)
def test_a_script_is_the_same_however_it_was_saved(tmp_path, saved):
    assert stored(tmp_path, saved) == SCRIPT


def test_data_in_a_script_stays_as_it_is_up_to_the_limit(tmp_path):
    content = (SCRIPT + b"exit\n\0\r\n").ljust(MAX_SCRIPT_BYTES, b"\xff")
    assert stored(tmp_path, content) == content
    with pytest.raises(OptionError, match="over the limit of 1M"):
        stored(tmp_path, content + b"x")


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"\x7fELF\2\1\1\0\n", "binary"),
        ("echo".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_what_is_no_script_is_refused(tmp_path, content, problem):
    with pytest.raises(OptionError, match=problem):
        stored(tmp_path, content)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"script": "/dev/zero"}, "binary"),
        ({"script": "/"}, "is a directory"),
        ({"script": "/no/such"}, "there is no script"),
        ({"script": "a", "command": "b"}, "not both"),
        ({"script": "-", "each": "-"}, "cannot hold both"),
        ({"command": "a", "args": ["b"]}, "for a script"),
        ({"command": None}, "give a command or a script"),
        ({"output": "logs/"}, "is a directory"),
        ({"results": ""}, "is empty"),
    ],
)
def test_a_mistake_is_named(given, problem):
    with pytest.raises(OptionError, match=problem):
        spec_of(given)


def test_slurms_options_are_not_passed_over_in_silence(tmp_path):
    warnings = []
    stored(tmp_path, b"#!/bin/sh\n#SBATCH --mem=4G\ntrue\n", warn=warnings.append)
    assert warnings == ["the #SBATCH lines of job.sh are not read; give them as options"]


BARE = """bash, /bin/sh, bash -l, zsh -e, sh -s, sh -s a b, bash -, bash --, bash /dev/stdin,
    bash -euo pipefail, bash --login, bash --rcfile rc -i, env bash, /usr/bin/env -u A B=c bash,
    busybox sh, python, python3.12 -u, python - a, perl, R --no-save"""
NOT_BARE = """bash -c true, bash -lc true, bash job.sh, bash -eo pipefail job.sh, sh -- job.sh -s,
    bash --version, env, env A=b bash job.sh, python -V, python -m http.server, python -u a.py,
    python -c pass, cat, shasum"""


@pytest.mark.parametrize("line", [line.strip() for line in BARE.split(",")])
def test_a_shell_with_nothing_to_read_is_refused(line):
    for command in (line, shlex.split(line)):
        with pytest.raises(OptionError, match="would have nothing to read"):
            spec_of({"command": command})
        assert spec_of({"command": command}, has_input=True) == {"command": command}


@pytest.mark.parametrize(
    "command", [*map(shlex.split, NOT_BARE.split(",")), "bash < job.sh", "sh -s <<E\ntrue\nE"]
)
def test_a_shell_with_something_to_do_is_taken(command):
    assert spec_of({"command": command}) == {"command": command}


def test_places_for_output_are_absolute_and_only_the_users_braces_are_placeholders(monkeypatch):
    monkeypatch.setenv("HOME", "/{name}")
    given = {"output": "../{index}.log", "error": "/{job}", "results": "~/{job}", "image": "a"}
    assert spec_of(given, "/a{job}/b") == {
        "output": "/a{{job}}/{index}.log",
        "error": "/{job}",
        "results": "/{{name}}/{job}",
        "image": "a",
    }


@pytest.fixture
def variables(monkeypatch):
    lab = {"LAB_A": "1", "LAB_B": "2", "LAB_PATH": "/lab", "LAB_ODD": "\udcff"}
    monkeypatch.setattr(os, "environ", lab | {"TZ": "UTC", "TMPDIR": "/t", "RUNRIG_JOB": "1"})


def asked(given, in_image=False):
    warnings = []
    return asked_variables(spec_of(given), warnings.append, in_image=in_image), warnings


def test_a_pattern_takes_what_it_matches_but_no_path_into_an_image(variables):
    given = {"env": ["LAB_B=own", "LAB_*"]}
    odd = ["the variable 'LAB_ODD' is left out: it is not UTF-8 text"]
    assert asked(given) == ({"env": {"LAB_A": "1", "LAB_B": "own", "LAB_PATH": "/lab"}}, odd)
    assert asked(given, in_image=True) == ({"env": {"LAB_A": "1", "LAB_B": "own"}}, odd)


def test_runrigs_own_variables_are_taken_only_by_name(variables):
    taken = asked({"env_all": True})[0]["env_all"].keys() - {"PYTEST_CURRENT_TEST"}
    assert taken == {"LAB_A", "LAB_B", "LAB_PATH", "TZ"}
    spec, (warning,) = asked({"env": ["RUNRIG_*", "TMPDIR"]})
    assert spec == {"env": {"TMPDIR": "/t"}}
    assert "'RUNRIG_*' matches no variable" in warning


def test_a_carried_variable_that_is_not_text_is_refused_by_name(variables):
    assert submitter_fields([])["environment"] == {"TZ": "UTC"}
    os.environ["PYTHONPATH"] = "\udcff"
    with pytest.raises(Refused, match="'PYTHONPATH' is not UTF-8"):
        submitter_fields([])

"""Options, lists and snapshots, which need no server."""

import io
import os
import subprocess
import tarfile

import pytest

from runrig._internal.base.units import short_duration_text
from runrig._internal.jobs.client.archive import DirectoryArchive
from runrig._internal.jobs.client.specs import OptionError, spec_of
from runrig._internal.jobs.constants import MAX_UPLOAD_BYTES


@pytest.mark.parametrize(
    "saved",
    [
        b"a b\n{c}\n",
        b"a b\r\n{c}\r\n",
        b"a b\r{c}\r",
        b"\xef\xbb\xbfa b\n{c}",
        b"\n\na b\n \t\n{c}\n\n",
    ],
)
def test_a_list_is_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "list").write_bytes(saved)
    assert spec_of({"each": "list"}, str(tmp_path)) == {"each": ["a b", "{c}"]}


def test_only_the_end_of_a_line_ends_an_item(tmp_path):
    (tmp_path / "list").write_text(" a\x0cb\u2028c \n")
    assert spec_of({"each": tmp_path / "list"}) == {"each": [" a\x0cb\u2028c "]}


@pytest.mark.parametrize(
    ("saved", "problem"), [("a\n".encode("utf-16"), "save it as UTF-8"), (b"\r\n", "has no lines")]
)
def test_a_list_that_cannot_be_used(tmp_path, saved, problem):
    (tmp_path / "list").write_bytes(saved)
    with pytest.raises(OptionError, match=problem):
        spec_of({"each": tmp_path / "list"})


@pytest.mark.parametrize(
    ("words", "values"),
    [
        ({"grid": ["lr=0.1, 0.01", "n=1"]}, {"grid": {"lr": [0.1, 0.01], "n": range(1, 2)}}),
        ({"env": ["A=b=c", "N=1", "T=true"]}, {"env": {"A": "b=c", "N": 1, "T": True}}),
        ({"on": "rack=1", "after-any": "7"}, {"on": {"rack": 1}, "after_any": [7]}),
        ({"array": "0-90:10", "cpus": "0.5"}, {"array": range(0, 100, 10), "cpus": 0.5}),
    ],
)
def test_words_and_typed_values_mean_the_same(words, values):
    assert spec_of(words) == spec_of(values)


def test_paths_are_relative_to_the_base_unless_the_task_is_elsewhere():
    given = {"cwd": "work", "mount": "data:/data:ro"}
    assert spec_of(given, "/base") == {"cwd": "/base/work", "mount": ["/base/data:/data:ro"]}
    assert spec_of({"cwd": "work", "send": "."}, "/base") == {"cwd": "work", "send": "/base"}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"memory": "1G"}, "did you mean mem?"),
        ({"grid": ["a=1", "a=2"]}, "'a' is given twice"),
        ({"on": "rack"}, "as in rack=a"),
        ({"env": "NOT_SET_ANYWHERE"}, "is not set"),
        ({"service": "yes"}, "true or false"),
        ({"cpus": [1]}, "not a list"),
        ({"command": []}, "name is empty"),
        ({"command": ["echo", "caf\udce9"]}, "not UTF-8"),
    ],
)
def test_a_malformed_option_is_named(given, problem):
    with pytest.raises(OptionError, match=problem) as raised:
        spec_of(given)
    assert [raised.value.option] == list(given)


def test_an_error_never_shows_a_variables_value():
    with pytest.raises(OptionError) as raised:
        spec_of({"env": "KEY=secret\udcff"})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.26, "0.3s"), (59.6, "1m"), (5430, "1h30m"), (86405, "1d")]
)
def test_times_are_shown_as_they_are_written(seconds, text):
    assert short_duration_text(seconds) == text


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, newline="")


def members(directory):
    with tarfile.open(fileobj=io.BytesIO(DirectoryArchive(str(directory)).pack(int))) as archive:
        return {each.name.removeprefix("work/"): each for each in archive if not each.isdir()}


@pytest.mark.parametrize("sent", [".", "src"])
def test_a_snapshot_holds_what_git_would_keep(tmp_path, sent):
    names = "a.py a.log keep.log build/x build/keep.log top src/top src/b.log src/c.log src/d/e.tmp"
    write(tmp_path, dict.fromkeys(names.split(), ""))
    rules = "\ufeff*.log\r\n!keep.log\r\n\r\n# note\r\nbuild/\r\n/top\r\n"
    write(tmp_path, {".gitignore": rules, "src/.gitignore": "!c.log\n**/*.tmp\n"})
    subprocess.run(["git", "init", "--quiet", "--template="], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    kept = subprocess.check_output(listing, cwd=tmp_path / sent, text=True).split()
    assert sorted(members(tmp_path / sent)) == kept
    assert len(kept) >= 3


def test_an_ignored_directory_can_be_sent_by_name(tmp_path):
    write(tmp_path, {".git/HEAD": "", ".gitignore": "build/\n", "build/app": ""})
    assert list(members(tmp_path / "build")) == ["app"]


def test_links_that_leave_and_pipes_are_left_out_by_name(tmp_path):
    write(tmp_path, {"sent/file": "", "outside": ""})
    (tmp_path / "sent/inner").symlink_to(tmp_path / "sent/file")
    (tmp_path / "sent/outer").symlink_to("../outside")
    os.mkfifo(tmp_path / "sent/pipe")
    found = members(tmp_path / "sent")
    assert (list(found), found["inner"].linkname) == (["file", "inner"], "file")
    left_out = DirectoryArchive(str(tmp_path / "sent")).left_out
    assert [line.split()[0] for line in left_out] == ["outer", "pipe"]


def test_a_snapshot_over_the_limit_names_its_bulk(tmp_path):
    write(tmp_path, {"a.py": "x", "data/big": ""})
    os.truncate(tmp_path / "data/big", MAX_UPLOAD_BYTES)
    with pytest.raises(OptionError, match="limit of 256M, much of it in 'data'"):
        DirectoryArchive(str(tmp_path))

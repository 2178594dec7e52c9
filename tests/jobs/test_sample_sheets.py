"""From a sheet's file to its tasks' commands."""

import os
import subprocess

import msgspec
import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.client.sample_sheets import sheet_options
from runrig._internal.jobs.client.specs import OptionError, spec_of
from runrig._internal.queue.core.spec import sweeps
from runrig._internal.queue.core.spec.building import new_spec

ECHO = ["echo", "{sample_id}", "{reads}"]
PLAIN = 'sample_id,reads\n007,"a,1.fq"\nB,\n'
SAVED = [
    PLAIN,
    "\ufeff" + PLAIN.replace("\n", "\r\n"),
    PLAIN.replace("\n", "\r").rstrip(),
    "sample_id;reads\n007;a,1.fq\nB;\n",
    "sample_id\treads\n007\ta,1.fq\nB\t\n",
    "sep=;\nsample_id;reads\n007;a,1.fq\nB;\n",
    '"sample_id","reads"\n"007","a,1.fq"\n"B",""\n',
    ',,,\n,sample_id,reads,\n\n,007,"a,1.fq",\n,,,\n,B,,\n,,,\n',
    ' Sample ID , READS\n 007 , "a,1.fq"\nB, \n',
    "Run 7, by Ann\nExported;2025-01-31\n\nsample_id;reads\n007;a,1.fq\nB;\n",
    "Reads,\n" + PLAIN,
]


def stored(options):
    submission = msgspec.convert({"jobs": [options]}, api.Submission)
    return new_spec(submission.jobs[0], submission, "ann", 0)[0]


@pytest.fixture
def read(tmp_path):
    def read(text, command=ECHO):
        (tmp_path / "s.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        spec = spec_of({"command": command, "each": "s.csv", "columns": True}, str(tmp_path))
        return stored(spec | sheet_options(spec, lambda warning: None))

    return read


def commands(spec):
    return [sweeps.arguments_for(spec, n + 1)[0][1:] for n in range(len(spec.items))]


@pytest.mark.parametrize("text", SAVED)
def test_a_sheet_gives_the_same_tasks_however_it_was_saved(read, text):
    assert commands(read(text)) == [("007", "a,1.fq"), ("B", "")]


@pytest.mark.parametrize("text", [*SAVED[:9], "Samples,\n" + PLAIN])
def test_so_it_does_for_a_command_that_names_no_column(read, text):
    assert commands(read(text, ["echo", "{index}:{item}"])) == [('1:007,"a,1.fq"',), ("2:B,",)]


def test_one_column_has_no_delimiter_to_guess(read):
    assert commands(read("Title\nname\na;b\nc|d\n", ["echo", "{name}"])) == [("a;b",), ("c|d",)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (PLAIN + "\nC,c,d\n", "line 5: it has 3 cells, but the header in line 1 has 2"),
        (PLAIN + '"C\nD",c\nTotal\n', "line 6: it has 1 cell,"),
        (PLAIN + 'C,"c\nD,d\n', "line 4: not valid CSV"),
        (PLAIN + "Total,\n", "line 4: it looks like a row of totals"),
        ("Who,,What\nname,lane,file\nA,1,a\n", "line 2: it has values for which line 1 has no"),
        (PLAIN + PLAIN, "line 4: it repeats the header"),
        (PLAIN + "C,\0\n", "line 4: it holds a NUL"),
        ("sample_id,reads,Reads\n1,2,3\n", "line 1: two columns are named 'Reads'"),
        ("\nsample_id,reads\n,\n", "line 2: no row follows"),
        ("sep=,\n,,\n", "line 1: it has no header"),
        (PLAIN.encode() + b"caf\xe9,c\n", "not UTF-8 text, at line 4"),
        (PLAIN.encode("utf-16"), "not UTF-8 text, at line 1"),
    ],
)
def test_a_mistake_has_its_line(read, text, expected):
    with pytest.raises(OptionError, match=expected):
        read(text)


def test_any_name_can_be_filled_and_other_braces_stay(read):
    words = ["{größe (mm)}", "{{Größe (mm)}}", "{{word}}", "${a}", "{1..3}", "{print}", "{}"]
    spec = read("Größe (mm),a\n{a},2\n", ["echo", *words])
    assert commands(spec) == [("{a}", "{Größe (mm)}", "{word}", *words[3:])]
    assert sweeps.combination(spec, 1) == {"Größe (mm)": "{a}", "a": "2"}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("echo {raeds}", r"no column \{raeds\}; did you mean reads\?"),
        ("echo {Sampel ID}", "did you mean sample id"),
        ("echo {lane}", "it has Sample ID, reads, index"),
        ("echo {index}", "both a column and"),
        ("echo $(( {reads} ))", r"\{reads\} is inside"),
        (["sh", "-c", "echo $(( {reads} ))"], r"\{reads\} is inside"),
    ],
)
def test_a_placeholder_that_cannot_be_filled_is_refused(read, command, expected):
    with pytest.raises(Refusal, match=expected):
        read("Sample ID,reads,index\nA,a.fq,ACGT\n", command)


def output_of(spec):
    words, variables = sweeps.arguments_for(spec, 1)
    return subprocess.check_output(words, env=os.environ | variables, text=True)


@pytest.mark.parametrize(
    "shell", [None, "sh -c", "/bin/sh -ec", "sh -c -e --", "bash --norc -euo pipefail -c"]
)
def test_a_shell_reads_no_value_as_code(read, shell):
    value = "$(echo no) `echo no` '\"; *\n{b}"
    quoted = value.replace('"', '""')
    script = """printf '%s|' {a} "{A}" '{a}' $(( {b} + 1 ))"""
    spec = read(f'a,b\n"{quoted}",2\n', [*shell.split(), script] if shell else script)
    assert output_of(spec) == f"{value}|" * 3 + "3|"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["sh", "-c", 'printf "%s|" {a} "$1"', "sh", "{a}"], "echo  x|echo  x|"),
        (["sh", "-c", "{a}"], "x\n"),
        (["sh", "-c", "eval {a}"], "x\n"),
        (["echo", "-c", "<{a}>"], "-c <echo  x>\n"),
    ],
)
def test_only_the_script_of_a_shell_is_rewritten(read, command, expected):
    assert output_of(read("a\necho  x\n", command)) == expected


@pytest.mark.parametrize("each", [None, ["1"], ['1,"2', '3"'], ["1,2\n3,4"]])
def test_the_queue_refuses_items_that_are_not_rows(each):
    with pytest.raises(Refusal, match=r"as each|not a line of CSV"):
        stored({"command": ["true"], "columns": ["a", "b"], "each": each})

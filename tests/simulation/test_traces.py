"""Reading traces as archives publish them and as people save them."""

import gzip
from dataclasses import replace

import pytest

from runrig._internal.simulation import traces
from runrig._internal.simulation.traces import SkipReason, TraceError, TraceJob, jobs, read_trace
from tests.simulation.traces import swf, swf_line

SWF = "; Version: 2.2\n" + swf((0, 100, 4, 7), (30, 0, 1, 12))
SWF_JOBS = [TraceJob(2, "7", "7", 0, 100, 4), TraceJob(3, "12", "12", 30, 0, 1)]
CSV = """\
submit_time,run_time,cpus,user,role,mem,priority
0,100,4,zoë,,2G,
30.5,0,1,bo,eng/ml,,-3
"""
CSV_JOBS = [
    TraceJob(2, "zoë", "zoë", 0, 100, 4, 512),
    TraceJob(3, "bo", "eng/ml", 30.5, 0, 1, 0, -3),
]
HEADER = "submit_time,run_time,cpus,user\n"
SAVED = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines after": lambda text: (text + "\n \n").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="trace.swf", memory_unit="kb_per_cpu", role=None):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, memory_unit, role)

    return read


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(
    ("name", "text", "expected"), [("a.swf", SWF, SWF_JOBS), ("a.CSV", CSV, CSV_JOBS)], ids="sc"
)
def test_the_jobs_are_the_same_however_the_file_was_saved(read, save, name, text, expected):
    for trace in read(save(text), name), read(gzip.compress(save(text)), name + ".gz"):
        assert (trace.jobs, trace.jobs_read) == (expected, 2)


def test_swf_may_have_more_columns_decimals_any_status_and_stray_bytes_in_comments(read):
    line = swf_line(1356996147, 56.5, 2, 62, c6=552.21, c11=0) + " {1241,1241} q_1d 1:ppn=2#excl"
    trace = read(b"; Klus\xe1cek\n\n\t" + line.encode())
    assert trace.jobs == [TraceJob(3, "62", "62", 1356996147, 56.5, 2)]


@pytest.mark.parametrize(("given", "asked", "expected"), [(4, 8, 4), (-1, 8, 8), (0, 8, 8)])
def test_processors_are_those_given_else_those_asked_for(read, given, asked, expected):
    assert read(swf_line(0, 1, given, c8=asked)).jobs[0].processors == expected


@pytest.mark.parametrize(
    ("unit", "used", "asked", "megabytes"),
    [
        ("kb_per_cpu", 1024, 4096, 4),
        ("kb_per_cpu", 1024, -1, 1),
        ("kb_per_cpu", -1, -1, 0),
        ("bytes_per_job", 1024, 2**30, 256),
        (None, 1024, "unreadable", 0),
    ],
)
def test_memory_is_what_was_asked_for_else_what_was_used(read, unit, used, asked, megabytes):
    trace = read(swf_line(0, 1, 4, c7=used, c10=asked), memory_unit=unit)
    assert trace.jobs[0].mem_per_processor == megabytes


@pytest.mark.parametrize(("text", "limit"), [(3600, 3600), (-1, None), (0, None)])
def test_a_time_limit_is_swfs_requested_time_or_a_csv_column(read, text, limit):
    as_csv = read(f"time_limit,{HEADER}{text},0,1,1,bo\n,0,1,1,bo", "a.csv")
    assert [job.time_limit for job in as_csv.jobs] == [limit, None]
    assert read(swf_line(0, 1, 1, c9=text)).jobs[0].time_limit == limit


def test_a_default_role_takes_the_place_of_users_but_not_of_named_roles(read):
    assert [job.role for job in read(SWF, role="lab").jobs] == ["lab", "lab"]
    trace = read(CSV + "0,1,1,Bo Li", "a.csv", role="lab")
    assert [job.role for job in trace.jobs] == ["lab", "eng/ml", "lab"]


def test_every_job_that_cannot_run_is_counted_under_its_reason(read):
    trace = read(swf((0, 5, 1, -1), (-1, 5, 1), (0, -1, 1), (0, -1, 1), (0, -136e7, 1), (0, 5, -1)))
    assert [job.role for job in trace.jobs] == ["unknown"]
    assert trace.jobs_read == 6
    assert trace.skipped == {
        SkipReason.UNKNOWN_SUBMIT_TIME: 1,
        SkipReason.UNKNOWN_RUN_TIME: 2,
        SkipReason.NEGATIVE_RUN_TIME: 1,
        SkipReason.NO_PROCESSORS: 1,
    }


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("3 10 0 5", "4 of SWF's 18 columns"),
        (swf_line("noon", 1, 1), "(column 2) is 'noon'"),
        (swf_line(0, "nan", 1), "not a number"),
        (swf_line(0, "inf", 1), "beyond 10,000,000,000"),
        (swf_line(0, 1, 1.5), "not a whole number"),
        (swf_line(0, 1, 1, ".."), "cannot name a role"),
    ],
)
def test_an_unreadable_swf_line_is_named_and_counted(read, line, why):
    trace = read(SWF + line)
    assert (trace.jobs, trace.skipped) == (SWF_JOBS, {SkipReason.UNREADABLE: 1})
    assert why in trace.unreadable[4]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        (b"0,1,1", "3 cells, but the header has 7"),
        (b"0,1,5,1,bo,,1G,0", "8 cells"),
        (b"01/02/2025 09:30,1,1,bo", "like 2025-01-31T09:30:00"),
        (b"0,01:30:00,1,bo", "run_time is '01:30:00'"),
        (b"0,1,1,bo,,4096", "with its unit"),
        (b"0,1,1,bo,,,high", "priority is 'high'"),
        (b"0,1,1,Bo Li", "user cannot name a role"),
        (b"0,1,1,zo\xeb", "UTF-8"),
    ],
)
def test_an_unreadable_csv_row_is_named_and_counted(read, row, why):
    trace = read(CSV.encode() + row, "a.csv")
    assert (trace.jobs, trace.skipped) == (CSV_JOBS, {SkipReason.UNREADABLE: 1})
    assert why in trace.unreadable[4]


def test_only_the_first_unreadable_lines_are_named_but_all_are_counted(read):
    trace = read(SWF + "?\n" * 150)
    assert (list(trace.unreadable), trace.jobs_read) == (list(range(4, 104)), 152)


@pytest.mark.parametrize("delimiter", [";", "\t", "|", " , "])
def test_csv_may_have_another_delimiter(read, delimiter):
    assert read(CSV.replace(",", delimiter), "a.csv").jobs == CSV_JOBS


def test_csv_columns_go_by_name_and_lines_are_counted_through_quotes(read):
    text = '\nNote,User,CPUs,Run time,Submit-Time,\n"a,\nb",bo,2,60,5,\n,,,,,\n,bo,2,60,5\n'
    trace = read(text, "a.csv")
    job = TraceJob(3, "bo", "bo", 5, 60, 2)
    assert (trace.jobs, trace.ignored_columns) == ([job, replace(job, line=6)], ["note"])


@pytest.mark.parametrize("moment", ["1970-01-02T00:01:00", "1970-01-02 02:01+02:00", "8.646e4"])
def test_a_csv_submit_time_may_be_a_date(read, moment):
    assert read(f"{HEADER}{moment},1,1,bo", "a.csv").jobs[0].submit_time == 86460


def test_an_empty_csv_cell_is_unknown(read):
    trace = read(HEADER + ",1,1,bo\n0,,1,bo\n0,1,,bo\n0,1,1,\n", "a.csv")
    assert [job.role for job in trace.jobs] == ["unknown"]
    assert list(trace.skipped) == [
        SkipReason.UNKNOWN_SUBMIT_TIME,
        SkipReason.UNKNOWN_RUN_TIME,
        SkipReason.NO_PROCESSORS,
    ]


UNUSABLE = {
    "empty": ("a.swf", "; nothing\n", "has no jobs"),
    "only a header": ("a.csv", HEADER, "has no jobs"),
    "no header": ("a.csv", "0,1,1,bo\n", "line 1: the header lacks submit_time, run_time"),
    "a column twice": ("a.csv", "cpus," + HEADER, "has cpus twice"),
    "open quote": ("a.csv", HEADER + '0,1,1,"bo\n0,1,1,bo\n', "line 2: not valid CSV"),
    "csv by another name": ("a.txt", CSV, r"line 1: .* must end in \.csv"),
    "utf-16": ("a.csv", CSV.encode("utf-16"), "save it as UTF-8"),
    "gzip by another name": ("a.swf", gzip.compress(SWF.encode(), mtime=0), r"name in \.gz"),
    "not gzip": ("a.swf.gz", SWF, "not a whole gzip file"),
    "cut gzip": ("a.swf.gz", gzip.compress(SWF.encode())[:-12], "not a whole gzip file"),
    "endless line": ("a.swf", SWF + "1" * (traces.MAX_LINE_LENGTH + 1), "line 4: longer than"),
}


@pytest.mark.parametrize(("name", "content", "why"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_is_refused_with_the_cause(read, name, content, why):
    with pytest.raises(TraceError, match=why):
        read(content, name)


def test_the_number_of_jobs_has_a_limit(read, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 2)
    assert read(SWF).jobs_read == 2
    with pytest.raises(TraceError, match="line 4: more than 2 jobs"):
        read(SWF + swf_line(0, 1, 1))

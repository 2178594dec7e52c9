"""Pipelines through the command line, on two agents that share no directory."""

import csv

import pytest

from runrig.jobs import Client
from tests.cli.jobs.user import sh
from tests.support.local_users import needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]

SAMPLES = range(1, 401)
PIPELINE = """
[jobs.align]
each = "samples.csv"
columns = true
command = 'test {sample} != "$BAD" && echo {reads} > $RUNRIG_OUT/reads'
env = { BAD = "s137" }

[jobs.count]
array = "1-400"
after_each = "align"
command = 'read n < $RUNRIG_IN/reads && echo $((2 * n)) > $RUNRIG_OUT/count'

[jobs.label]
each = "samples.csv"
columns = true
after_each = "count"
command = 'read n < $RUNRIG_IN/count && echo {sample}=$n > $RUNRIG_OUT/line'

[jobs.merge]
results_of = "label"
command = 'cat $RUNRIG_IN/*/line'
"""


def until_ended(lab, job):
    """Each further task gives it more time, so that a slow machine will do."""
    while (before := lab.job(job))["ended_at"] is None:
        eventually(lambda: lab.job(job)["counts"] != before["counts"])
    return {state: count for state, count in before["counts"].items() if count}


def test_400_samples_survive_a_failure_and_a_killed_master_and_one_retry_completes_them(
    lab, scratch
):
    user = lab.nobody
    with (scratch / "samples.csv").open("w") as sheet:
        csv.writer(sheet).writerows([("sample", "reads"), *((f"s{n}", n) for n in SAMPLES)])
    (scratch / "pipeline.toml").write_text(PIPELINE)
    align, count, label, merge = user.ok("submit", "-f", scratch / "pipeline.toml").split()
    assert until_ended(lab, align) == {"succeeded": 399, "failed": 1}
    eventually(lambda: lab.job(count)["counts"]["succeeded"] > 20)
    lab.master.restart()  # While results are being copied.
    assert until_ended(lab, count) == until_ended(lab, label) == {"succeeded": 399, "skipped": 1}
    assert f"task {align}.137 (align) failed" in user.ok("why", f"{count}.137")
    assert f"retry job {align} (align)" in user.fails("retry", merge)
    assert "belongs to 'nobody'" in lab.www_data.fails("retry", align)

    user.ok("retry", align, "--env", "BAD=none")
    user.ok("wait", label, merge)
    assert sorted(user.ok("logs", merge).split()) == sorted(f"s{n}={2 * n}" for n in SAMPLES)
    stages = [user.tasks(job) for job in (align, count, label)]
    hosts = [[task["attempts"][-1]["host"] for task in tasks] for tasks in stages]
    assert hosts[0] != hosts[1] != hosts[2]


def test_jobs_wait_for_one_task_or_for_a_failure(lab, scratch):
    user = lab.nobody
    (scratch / "jobs.toml").write_text("""
        [jobs.fit]
        name = "renamed"
        array = "0-1"
        command = "exit {index}"
        [jobs.good]
        after = "fit.0"
        command = "true"
        [jobs.needless]
        after-fail = "fit.0"
        command = "true"
    """)
    fit, good, needless = user.ok("submit", "-f", scratch / "jobs.toml").split()
    assert user.ok("run", "--after-fail", fit, *sh("echo mourned")) == "mourned\n"
    user.ok("wait", good)
    assert user.state(needless) == "skipped"
    assert f"{fit}.0" in user.ok("status", needless)
    mismatch = user.fails("submit", "--array=1-2", "--after-each", fit, "--", "true")
    assert "only this job has 2 and only that one has 0" in mismatch
    for option in ("--after-each", "--after-fail", "--results-of"):
        refusal = lab.www_data.fails("submit", "--array=0-1", option, fit, "--", "true")
        assert "belongs to 'nobody'" in refusal


def test_python_takes_jobs_and_warns_of_a_removed_source(lab, monkeypatch):
    monkeypatch.setenv("RUNRIG_CREDENTIAL", lab.nobody.credential)
    with Client(lab.nobody.master) as client:
        first = client.submit("echo {index} > $RUNRIG_OUT/code", array=range(2))
        second = client.submit("exit $(cat $RUNRIG_IN/code)", array=range(2), after_each=first)
        assert second.wait() == "failed" and [task.index for task in second.failed()] == [1]
        with pytest.warns(UserWarning, match=f"can no longer be retried: {second.id}"):
            first.remove()

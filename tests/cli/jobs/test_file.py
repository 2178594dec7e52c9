"""`runrig submit -f`"""

from pathlib import Path

import pytest

from tests.cli.jobs.user import SHARED

pytestmark = SHARED

FILE = """
[jobs.report]
command = "cat ../ran | sort > summary"
after-any = "fit"
cwd = "."

[jobs.fit]
command = ["sh", "-c", "echo {lr} {seed} $A $B >> ran"]
grid = { lr = [0.1, 0.01], seed = [1, 2] }
env = { A = 1, B = "file" }
"""


@pytest.mark.parametrize("saved", [FILE, "\ufeff" + FILE.replace("\n", "\r\n\r\n")])
def test_a_file_prints_an_id_per_job_and_its_paths_are_its_own(user, saved):
    Path("plan").mkdir()
    Path("plan/jobs.toml").write_text(saved, newline="")
    report, fit = user.ok("submit", "-f", "plan/jobs.toml", "--env=B=flag").split()
    user.until(report, "succeeded")
    assert len(user.tasks(fit)) == 4
    lines = [f"{lr} {seed} 1 flag" for lr in (0.01, 0.1) for seed in (1, 2)]
    assert sorted(Path("plan/summary").read_text().splitlines()) == lines


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (
            'command = "true"\nmemory = "1G"',
            "line 6: jobs.b.memory: unknown key; did you mean mem?",
        ),
        ('command = "true"\nmem = 512', "line 6: jobs.b.mem: "),
        ('command = "true"\ncpus = 999', "largest"),
        ('command = "true"\nafter-any = ["nobody"]', "line 6: jobs.b.after-any: "),
        ('command = "true"\nsend = "nowhere"', "line 6: jobs.b.send: cannot read"),
        ("command = 7.5\nservice = 1", "line 6: jobs.b.service: write true or false"),
        ("cpus = 1", "line 4: jobs.b: needs a line such as command"),
        ("command = true false", "line 5"),
    ],
)
def test_a_mistake_has_its_line_and_nothing_is_taken(user, rest, expected):
    Path("jobs.toml").write_text(f'[jobs.a]\ncommand = "true"\n\n[jobs.b]\n{rest}\n')
    before = user.jobs(limit=1)
    assert expected in user.fails("submit", "-f", "jobs.toml")
    assert user.jobs(limit=1) == before


def test_a_cycle_is_named(user):
    jobs = [("hen", "egg"), ("egg", "hen")]
    text = "".join(f'[jobs.{a}]\ncommand = "true"\nafter = ["{b}"]\n' for a, b in jobs)
    Path("jobs.toml").write_text(text)
    line = user.fails("submit", "-f", "jobs.toml")
    assert all(word in line for word in ("cycle", "hen", "egg")), line

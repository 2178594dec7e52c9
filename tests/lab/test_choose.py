"""Filters, a bare `status`, `logs --tail` and `login`, as a lab's members use them."""

import json
import shutil
import stat
import subprocess
import sys

import pytest

from tests.cli.jobs.user import sh
from tests.support.local_users import needs_root
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, settles

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]


def ids(document):
    return [job["id"] for job in document["jobs"]]


def test_filters_change_only_ones_own_jobs_unless_an_operator_names_a_user(lab):
    ann, bob = lab.nobody, lab.www_data
    anns, bobs = (each.submit("-J", "pick-me", "--", "sleep", "100") for each in (ann, bob))
    assert ids(bob.json("status", "--name", "pick-*", "--user", "nobody")) == [anns]
    assert "only an operator" in bob.fails("cancel", "--user", "nobody")
    assert "not both" in bob.fails("cancel", bobs, "--state", "waiting")
    assert (
        lab.operator.run("cancel", "--name", "*").stderr == "no unfinished job of yours matches\n"
    )
    assert bob.ok("cancel", "--name", "pick-*").startswith(f"job {bobs} (pick-me): cancelled")
    shown = bob.ok("status")
    assert [row.split()[0] for row in shown.splitlines() if "pick-me" in row] == [anns]
    assert lab.cluster.agent.id not in shown
    (ended,) = lab.operator.json("cancel", "--user", "nobody", "--since", "1h")["jobs"]
    assert (ended["job"]["id"], ended["state"]) == (anns, "cancelled")
    assert ann.json("rm", "--state", "cancelled", "--name", "pick-*")["jobs"] == [anns]


def test_tail_gives_each_tasks_last_lines_and_follows_from_there(lab, scratch):
    wait = f"until [ -e {scratch}/go ]; do sleep 0.05; done"
    script = sh(f"seq 50000; {wait}; printf end")
    job = lab.nobody.submit("--array=1-2", "-o", scratch / "{index}.log", *script)
    last = "1: 49999\n1: 50000\n2: 49999\n2: 50000\n"
    settles(lambda: lab.nobody.ok("logs", job, "--tail=2"), last)
    assert "only they or an operator" in lab.www_data.fails("logs", job, "--tail=2")
    command = [*RUNRIG, "logs", f"{job}.2", "--tail=1", "-f"]
    with subprocess.Popen(command, env=lab.nobody.environment, stdout=subprocess.PIPE) as logs:
        first = logs.stdout.readline()
        (scratch / "go").touch()
        assert first + logs.communicate(timeout=DEADLINE)[0] == b"50000\nend"


def test_after_a_login_a_line_in_a_crontab_works(lab, tmp_path):
    def cron(*command):
        home = {"HOME": str(tmp_path)}
        return subprocess.run(command, env=home, capture_output=True, text=True, timeout=DEADLINE)

    config, given = tmp_path / ".config/runrig/config.toml", tmp_path / "given"
    login = [*RUNRIG, "login", given, "--master", lab.nobody.master]
    with open(lab.nobody.credential) as file:
        given.write_text(json.dumps(json.load(file) | {"principal": "www-data"}))
    assert (cron(*login).returncode, config.exists()) == (2, False)
    shutil.copy(lab.nobody.credential, given)
    assert " as nobody; " in cron(*login).stdout
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    given.unlink()
    config.write_text(config.read_text() + '[defaults]\nmem = "77M"\ncpus = 3\n')

    spellings = ["--time", "02:00:00", "--array", "1-10%2", "-c", "1"]
    job = lab.job(cron(*RUNRIG, "submit", *spellings, "--", "true").stdout.strip())
    fields = ("user", "time_seconds", "parallel", "cpus", "mem_mb")
    assert [job[field] for field in fields] == ["nobody", 7200, 2, 1, 77]
    program = "import runrig.jobs; print(runrig.jobs.Client().submit('true').id)"
    assert lab.job(cron(sys.executable, "-c", program).stdout.strip())["cpus"] == 3
    config.write_text(config.read_text() + 'time = "soon"\n')
    assert "config.toml: defaults.time: " in cron(*RUNRIG, "submit", "--", "true").stderr

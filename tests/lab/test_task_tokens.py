"""Tasks that call their own cluster, and estimated starts, through the real command line."""

import os
import subprocess
import time

import pytest

from tests.cli.jobs.user import sh
from tests.lab.conftest import Member
from tests.support.local_users import needs_root
from tests.support.server import RUNRIG
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]
SLEEP = ("--", "sleep", "100")
JSON = {"Content-Type": "application/json"}


class Inside:
    """Runs commands with a task's variables. Its user may be unable to run this installation."""

    def __init__(self, member, scratch, *options):
        path = scratch / "variables"
        script = f"env -0 > {path}.new; mv {path}.new {path}; sleep 100"
        self.job = member.submit(*options, *sh(script))
        eventually(path.exists)
        pairs = (pair.partition("=") for pair in path.read_text().split("\0") if pair)
        self.variables = {name: value for name, _, value in pairs} | {"PATH": os.environ["PATH"]}

    def run(self, *words):
        command = [*RUNRIG, *words]
        return subprocess.run(
            command, env=self.variables, capture_output=True, text=True, timeout=60, check=False
        )

    def ok(self, *words):
        done = self.run(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def fails(self, *words):
        done = self.run(*words)
        assert done.returncode == 2
        return done.stderr


def test_a_driver_runs_a_job_as_its_owner_behind_a_wide_one_and_across_a_restart(lab, scratch):
    driver = Inside(lab.nobody, scratch, "--env-all")
    assert "RUNRIG_CREDENTIAL" not in driver.variables
    wide = lab.www_data.submit("--nodes", "2", "--cpus", "4", "--", "true")
    lab.master.restart()
    assert driver.ok("run", "--", "id", "-un") == "nobody\n"
    assert lab.job(wide)["state"] == "waiting"
    assert "belongs to 'www-data'" in driver.fails("cancel", wide)

    secret = driver.variables["RUNRIG_TOKEN"].rpartition("~")[2]
    agent_id = lab.operator.tasks(driver.job)[0]["attempts"][0]["agent_id"]
    for path in ("/state", "/jobs", f"/agents/{agent_id}/state"):
        assert secret not in str(lab.master.get(path))

    lab.nobody.ok("cancel", driver.job)
    lab.operator.until(driver.job, "cancelled")
    assert "the task has ended" in driver.fails("submit", "--", "true")
    lab.operator.until(wide, "succeeded")


def test_an_operators_task_is_no_operator(lab, scratch):
    other = lab.www_data.submit(*SLEEP)
    lab.until_running(other, 1)
    operator = Member(lab.cluster, "root")  # Who ran `init`.
    operator.ok("logs", other)
    task = Inside(operator, scratch)
    assert "only for the jobs of 'root'" in task.fails("role", "set", "ml", "--weight", "2")
    assert "belongs to 'www-data'" in task.fails("cancel", other)
    assert "belongs to 'www-data'" in task.fails("logs", other)
    assert "www-data" in task.ok("status")

    def post(path, body):
        headers = {"Authorization": f"Bearer {task.variables['RUNRIG_TOKEN']}"}
        return lab.master.as_user(None).request("POST", path, body, headers | JSON)

    assert post("/sign-in", b"").json() == {"token": None, "principal": "root", "operator": False}
    assert post("/api/v1/scheduler", b'{"type": "SUBSCRIBE"}').status == 403


def test_why_and_status_say_when_a_job_will_start(lab):
    blocker = lab.nobody.submit("--nodes", "2", "--cpus", "4", "--time", "3h", *SLEEP)
    lab.until_running(blocker, 2)
    job = lab.www_data.submit("--", "true")
    assert "it should start in about " in lab.www_data.ok("why", job)
    in_three_hours = pytest.approx(time.time() + 3 * 3600, abs=600, rel=0)
    assert lab.www_data.json("status", job)["job"]["estimated_start"] == in_three_hours
    (row,) = [line for line in lab.www_data.ok("status").splitlines() if " waiting " in line]
    assert " in 2h" in row or " in 3h" in row

"""What a lab's administrator prevents with one command, tried by real users on the command line."""

import re

import pytest

from tests.cli.jobs.user import sh
from tests.support.local_users import needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.xdist_group("gpu-lab")]
SLEEP = ("--", "sleep", "100")


@pytest.fixture
def lab(gpu_lab):
    return gpu_lab


def test_one_user_cannot_hold_every_gpu_for_a_month(lab):
    lab.operator.ok("role", "set", "ml", "--user-limit", "gpus=2", "--max-time", "3d")
    hoarder, gpu = lab.nobody, ("--role", "ml", "--gpus")
    assert "3d" in hoarder.fails("submit", *gpu, "1", "--time", "30d", "--force", *SLEEP)
    assert "2 GPUs" in hoarder.fails("submit", *gpu, "3", "--force", *SLEEP)
    hoard = hoarder.submit(*gpu, "1", "--array", "1-4", *SLEEP)
    lab.until_running(hoard, 2)
    assert lab.www_data.ok("run", *gpu, "2", "--", "id", "-un") == "www-data\n"
    assert lab.job(hoard)["counts"]["running"] == 2
    assert "limit" in hoarder.ok("why", hoard)


def test_a_job_without_a_time_limit_gets_the_roles(lab):
    lab.operator.ok("role", "set", "short", "--max-time", "1s")
    assert lab.www_data.run("run", "--role", "short", *SLEEP).returncode == 124


def test_priority_preempts_ones_own_tasks_and_no_teammates(lab):
    lab.operator.ok("role", "set", "ml", "--guarantee", "gpus=4", "--grace", "0s")
    paper = lab.nobody.submit("--role", "ml", "--array", "1-3", "--gpus", "1", *SLEEP)
    lab.until_running(paper, 3)
    own = lab.www_data.submit("--role", "ml", "--gpus", "1", *SLEEP)
    lab.until_running(own, 1)
    urgent = ("--role", "ml", "--priority", "1000000", "--gpus", "1")
    lab.until_running(lab.www_data.submit(*urgent, "--array", "1-3", *SLEEP), 1)
    assert lab.operator.tasks(own)[0]["attempts"][0]["outcome"] == "preempted"
    attempts = [each for task in lab.operator.tasks(paper) for each in task["attempts"]]
    assert [each["outcome"] for each in attempts] == [None] * 3


def test_a_mistyped_role_passes_no_limit(lab):
    lab.operator.ok("role", "set", "vision", "--limit", "cpus=4")
    assert "vision" in lab.nobody.fails("submit", "--role", "visoin", "--", "true")
    assert lab.job(lab.nobody.submit("--", "true"))["role"] == "default"


def test_a_role_admits_only_its_members_who_need_not_name_it(lab):
    lab.operator.ok("role", "set", "ml", "--members", "nobody")
    lab.operator.ok("role", "set", "bio", "--members", "@www-data")
    for user, role in ((lab.nobody, "bio"), (lab.nobody, "default"), (lab.daemon, "ml/sub")):
        assert role in user.fails("submit", "--role", role, "--", "true")
    assert lab.job(lab.nobody.submit("--", "true"))["role"] == "ml"
    assert lab.job(lab.www_data.submit("--", "true"))["role"] == "bio"


def test_work_without_gpus_leaves_the_free_ones_usable(lab):
    filler = lab.nobody.submit("--array", "1-16", *SLEEP)
    lab.until_running(filler, 4)
    lab.www_data.ok("run", "--gpus", "4", "--cpus", "4", "--", "true")


def test_everyone_sees_the_queue_and_nothing_private(lab):
    script = sh("echo private-text; sleep 100")
    job = lab.nobody.submit("--name", "folding", "--env", "KEY=private-value", *script)
    eventually(lambda: lab.nobody.ok("logs", job))
    assert any({"folding", "nobody"} <= set(row) for row in lab.www_data.rows("status"))
    for view in ("status --json", f"status {job}", f"status {job} --json", f"logs {job}"):
        result = lab.www_data.run(*view.split())
        assert "private-" not in result.stdout + result.stderr, view


def test_why_names_the_job_that_fills_the_roles_own_guarantee(lab):
    for user, role, name in ((lab.daemon, "ml", "training"), (lab.nobody, "bio", "unfolding")):
        lab.operator.ok("role", "set", role, "--guarantee", "gpus=2")
        job = user.submit("--name", name, "--role", role, "--array", "1-2", "--gpus", "1", *SLEEP)
        lab.until_running(job, 2)
    lab.www_data.submit("--name", "late", "--role", "bio", "--gpus", "1", "--", "true")
    why = lab.www_data.ok("why", "late")
    assert "unfolding" in why
    assert not re.search(r"\bml\b", why)

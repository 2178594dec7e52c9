"""Users change their jobs, through the real command line and the Python client."""

import time

import pytest

from runrig.client import Refused
from runrig.jobs import Client
from tests.cli.jobs.user import sh
from tests.support.local_users import needs_root
from tests.support.waiting import eventually, settles

pytestmark = [needs_root, pytest.mark.xdist_group("lab")]


def outcomes(lab, job):
    return [attempt["outcome"] for attempt in lab.operator.tasks(job)[0]["attempts"]]


def test_a_running_tasks_limit_is_moved_by_its_owner_alone(lab):
    owner = lab.nobody
    job = owner.submit("--name", "train", "--time", "1h", "--", "sleep", "600")
    lab.until_running(job, 1)
    assert "belongs to" in lab.www_data.fails("update", job, "--time", "+1h")
    assert "--mem is for waiting tasks" in owner.fails("update", job, "-t", "9h", "--mem", "2G")
    updated = owner.json("update", "train", "--time", "+12h")
    assert (updated["jobs"][0]["time_seconds"], updated["unconfirmed"]) == (13 * 3600, 0)
    owner.ok("update", job, "--time", "1s")
    owner.until(job, "failed")
    assert lab.job(job)["cause"] == "reached its time limit of 1secs"


def test_a_job_is_held_changed_released_and_requeued(lab, scratch):
    owner = lab.nobody
    script = f"trap 'exit 0' TERM; touch {scratch}/$WORD$RUNRIG_ATTEMPT; sleep 600 & wait"
    job = owner.submit("--hold", "--begin", "tomorrow 11pm", *sh(script))
    assert lab.job(job)["begin_at"] > time.time() + 3600
    lab.operator.ok("hold", "--user", "nobody")
    assert "only an operator" in owner.fails("release", job)
    owner.ok("update", job, "--begin", "now", "--env", "WORD=new")
    assert "held by an operator" in owner.ok("why", job)
    lab.operator.ok("release", job)
    eventually((scratch / "new1").exists)
    assert "belongs to" in lab.www_data.fails("requeue", job)
    owner.ok("requeue", job)
    eventually((scratch / "new2").exists)
    assert outcomes(lab, job) == ["requeued", None]


def test_the_python_client_does_the_same(lab, monkeypatch):
    monkeypatch.setenv("RUNRIG_CREDENTIAL", lab.nobody.credential)
    with Client(lab.nobody.master) as client:
        job = client.submit(["sleep", 600], begin="1h", time="1h", array="0-1")
        job.hold()
        job.update(begin="now", name="renamed")
        assert (job.name, "held" in job.why()) == ("renamed", True)
        with pytest.raises(Refused, match="nothing to requeue"):
            job.requeue()
        job.release()
        lab.until_running(job.id, 2)
        assert lab.nobody.ok("hold", f"{job.id}.1").startswith(f"task {job.id}.1 (renamed): held;")
        job.release(1)
        job.update(1, time="+1h")
        limits = [task["attempts"][0]["time_seconds"] for task in lab.operator.tasks(job.id)]
        assert limits == [3600, 7200]
        job.requeue(0)
        settles(lambda: outcomes(lab, job.id), ["requeued", None])

"""A job's output on a real agent: it stays until it is removed, and its TMPDIR does not."""

import os
import shutil
from pathlib import Path

import pytest

from tests.cli.jobs.user import User, sh
from tests.support.waiting import DEADLINE, eventually

pytestmark = pytest.mark.xdist_group("kept-output")


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master()
        cluster.start_agent(gc_delay="100ms", disk_watch_interval="50ms", max_log_size="8KB")
        yield cluster


@pytest.fixture
def user(request, shared):
    request.node.cluster = shared
    return User(shared)


def sandbox_of(user, cluster, job):
    return Path(f"{cluster.agent.work_dir}{user.tasks(job)[0]['attempts'][-1]['sandbox']}")


def test_each_task_has_a_private_tmpdir_which_goes(user, tmp_path):
    script = f'touch "$TMPDIR/a"; stat -c "%a %n" "$TMPDIR" > {tmp_path}/{{index}}; echo log'
    user.ok("run", "--array=1-2", *sh(script))
    modes, places = zip(*((tmp_path / index).read_text().split() for index in "12"), strict=True)
    assert modes == ("700", "700") and places[0] != places[1]
    assert not any(map(os.path.exists, places))


def test_a_log_is_whole_past_the_cap(user):
    assert user.ok("run", "--", "seq", "100000").split() == list(map(str, range(1, 100_001)))


def test_output_outlasts_its_scratch_and_the_agents_id_until_it_is_removed(user, shared, tmp_path):
    job = user.submit(*sh('echo log; echo 42 > "$RUNRIG_OUT/r"; touch "$MESOS_SANDBOX/left"'))
    user.until(job, "succeeded")
    sandbox, attempt = sandbox_of(user, shared, job), user.tasks(job)[0]["attempts"][0]
    eventually(lambda: not (sandbox / "left").exists())
    (queue,) = shared.frameworks()
    as_in_mesos = f"/frameworks/{queue}/executors/{attempt['task_id']}/runs/latest/stdout"
    assert shared.agent.get("/files/read", path=as_in_mesos, offset=0)["data"] == "log\n"

    shared.agent.process.terminate()
    shared.agent.process.wait(DEADLINE)
    shutil.rmtree(shared.agent.work_dir / "meta")
    shared.agent.start()
    eventually(lambda: shared.agent.get("/state")["id"] not in ("", attempt["agent_id"]))
    user.ok("get", job, tmp_path / "got")
    assert (tmp_path / "got/0/r").read_text() == "42\n"
    assert user.ok("logs", job).split() == ["log"]

    user.ok("rm", job)
    eventually(lambda: not sandbox.parent.exists())


def test_a_silent_task_leaves_no_copy_of_its_upload(user, shared, tmp_path):
    (tmp_path / "data").write_text("42")
    job = user.submit(f"--send={tmp_path}", "--", "test", "-s", "data")
    user.until(job, "succeeded")
    assert not sandbox_of(user, shared, job).parent.exists()
    assert user.ok("logs", job) == ""

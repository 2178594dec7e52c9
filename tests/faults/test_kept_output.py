"""A job's output on a real agent: it stays until it is removed, and its TMPDIR does not."""

import os
import shutil
import sys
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


def test_a_socket_fits_in_tmpdir_however_long_the_work_directory(user, shared, tmp_path):
    bind = "import socket, sys; socket.socket(socket.AF_UNIX).bind(sys.argv[1])"
    script = f"""{sys.executable} -c '{bind}' "$TMPDIR/{"s" * 40}" && cd "$TMPDIR" && pwd -P &&
        echo "$TMPDIR" && echo 42 > r && ln -s "$TMPDIR/r" "$RUNRIG_OUT/r" """
    job = user.submit(*sh(script))
    user.until(job, "succeeded")
    real, given = user.ok("logs", job).split()
    assert len(real) > 64 and real == f"{sandbox_of(user, shared, job)}/tmp"
    assert not os.path.lexists(os.path.dirname(given))
    user.ok("get", job, str(tmp_path))
    assert (tmp_path / "0/r").read_text() == "42\n"


def test_get_fails_if_some_results_have_left_the_users_directory(user, tmp_path):
    job = user.submit(f"--results={tmp_path}/kept", *sh('cd "$RUNRIG_OUT"; mkdir d; touch a d/b'))
    user.until(job, "succeeded")
    user.ok("get", job, f"{tmp_path}/whole")
    (tmp_path / "kept/0/d/b").unlink()
    result = user.run("get", job, f"{tmp_path}/part")
    assert result.returncode == 2 and "only 2 of its 3 files" in result.stderr
    assert (tmp_path / "part/0/a").exists()


def test_logs_fails_if_the_users_file_now_holds_other_bytes(user, tmp_path):
    log = tmp_path / "log"
    job = user.submit(f"--output={log}", "--", "seq", "100000")
    user.until(job, "succeeded")
    user.ok("run", f"--output={log}", "--", "echo", "more")
    assert user.ok("logs", job).split()[-1] == "100000"
    log.write_text(log.read_text().replace("\n50000\n", "\n50001\n"))
    result = user.run("logs", job)
    assert result.returncode == 2 and "has been changed since the task wrote it" in result.stderr


def test_another_writer_to_the_users_file_is_no_loss(user, tmp_path):
    log = tmp_path / "log"
    script = f"echo a; until [ -s {log} ]; do sleep 0.01; done; echo b >> {log}; echo c"
    job = user.submit(f"--output={log}", *sh(script))
    user.until(job, "succeeded")
    assert user.ok("logs", job).split() == ["a", "b", "c"]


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

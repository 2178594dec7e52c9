"""Jobs through the agent: across supervisors, and when a launch or an input fails."""

import os
import shutil
import subprocess
from pathlib import Path

import runrig
from tests.agent.test_restarts import DURABLE, refusal, supervisor_above
from tests.cli.jobs.user import User, sh
from tests.support.release import release  # noqa: F401 (a fixture)
from tests.support.server import RUNRIG
from tests.support.waiting import eventually
from tests.support.workloads import Job, running


def test_the_first_releases_supervisor_keeps_its_tasks_beside_a_new_one(cluster, release, tmp_path):  # noqa: F811
    cluster.start_master()
    agent = cluster.start_agent(environment=release)
    framework = cluster.framework(**DURABLE)
    unseen, ending, killed, fresh = (Job(tmp_path) for _ in range(4))
    tasks = [framework.start(f"{job.command}; exit 3") for job in (unseen, ending, killed)]
    former = supervisor_above(ending)
    agent.kill()
    unseen.finish()
    eventually(lambda: not unseen.alive())
    agent.environment = {}
    agent.start()
    assert framework.status(tasks[0], "TASK_FAILED")["message"].endswith("exited with status 3")
    framework.start(fresh.command)
    assert supervisor_above(fresh) != former

    agent.restart()
    ending.finish()
    assert framework.status(tasks[1], "TASK_FAILED")["message"].endswith("exited with status 3")
    framework.kill(tasks[2])
    framework.status(tasks[2], "TASK_KILLED")
    eventually(lambda: not running(former.pid))
    eventually(lambda: not list(agent.work_dir.glob("meta/supervisor.*")))
    assert fresh.alive()


def test_a_supervisor_of_an_unknown_version_is_refused_and_keeps_its_tasks(cluster, tmp_path):
    other = tmp_path / "other/runrig"
    shutil.copytree(Path(runrig.__file__).parent, other)
    with open(other / "_internal/supervisor/protocol.py", "a") as protocol:
        protocol.write("VERSION = 2\n")
    cluster.start_master()
    agent = cluster.start_agent(environment={"PYTHONPATH": str(other.parent)})
    framework, job = cluster.framework(**DURABLE), Job(tmp_path)
    task = framework.start(f"{job.command}; exit 3")
    supervisor = supervisor_above(job)
    agent.kill()
    its_own, agent.environment = agent.environment, {}
    assert "speaks version 2" in refusal(agent)
    agent.environment = its_own
    agent.start()
    assert supervisor_above(job) == supervisor
    job.finish()
    assert framework.status(task, "TASK_FAILED")["message"].endswith("exited with status 3")


def test_a_job_outlives_its_supervisor_and_its_agent(cluster, tmp_path):
    user, first, late = User(cluster.start()), Job(tmp_path), Job(tmp_path)
    job = user.submit(*sh(f"echo one; {first.command}; seq 2 100000; ({late.command}; echo end) &"))
    supervisor = supervisor_above(first)
    cluster.agent.kill()
    supervisor.kill()
    cluster.agent.start()
    first.finish()
    assert late.pid()
    cluster.agent.restart()
    late.finish()
    eventually(lambda: user.state(job) != "running")
    assert user.ok("logs", job).split() == ["one", *map(str, range(2, 100001)), "end"]


def test_a_launch_that_fails_leaves_no_files(cluster):
    user = User(cluster.start())
    job = user.submit("--", "nonesuch")
    user.until(job, "failed")
    assert user.tasks(job)[0]["exit_code"] == 127
    eventually(lambda: not list(cluster.agent.work_dir.glob("jobs/*/*")))


def test_a_task_whose_input_breaks_off_is_ended_and_sees_no_end_of_it(cluster, tmp_path):
    user = User(cluster.start())
    command = [*RUNRIG, "run", "--stdin", *sh(f"cat; touch {tmp_path}/ended")]
    environment = os.environ | {"RUNRIG_MASTER": user.master}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, bufsize=0, **pipes) as run:
        run.stdin.write(b"half\n")
        assert run.stdout.readline() == b"half\n"
        run.kill()
        run.wait()
    eventually(lambda: user.state("1") != "running")
    assert user.state("1") != "succeeded"
    assert not (tmp_path / "ended").exists()

"""Real tasks: their users and environment, and that none leaves a process behind."""

import contextlib
import getpass
import os
import pwd
import signal
from pathlib import Path

import psutil
import pytest

from runrig._internal.agent.host.users import UserError, account_for
from tests.support.builders import duration
from tests.support.waiting import DEADLINE, FOREVER, eventually
from tests.support.workloads import Job, running


def daemon(job):
    """Runs the job in a new session, with no parent, no environment and no files."""
    return f"(env -i setsid /bin/sh -c '{job.command}' >/dev/null 2>&1 &)"


def supervisor_of(agent):
    (process,) = psutil.Process(agent.process.pid).children()
    return process


@pytest.fixture
def jobs(tmp_path):
    """A task's command and its daemon. They are let go at the end, since no mark betrays them."""
    pair = Job(tmp_path), Job(tmp_path)
    yield pair
    for job in pair:
        job.finish()


def start_with_daemon(framework, jobs, **fields):
    task = framework.start(f"{daemon(jobs[1])}; {jobs[0].command}", **fields)
    assert all(job.alive() for job in jobs)
    return task


def test_a_daemon_lives_as_long_as_its_task_and_no_longer(framework, jobs):
    task = start_with_daemon(framework, jobs)
    framework.run("true")
    assert jobs[1].alive()
    jobs[0].finish()
    framework.status(task, "TASK_FINISHED")
    assert not jobs[1].alive()


def test_a_killed_task_that_keeps_forking_leaves_nothing(cluster, framework, tmp_path):
    fork = f"setsid sleep 600 & echo $! >> {tmp_path}/pids; sleep 0.01"
    policy = {"grace_period": duration(0.2)}
    forks = f"for _ in $(seq 1000); do ({fork}); done"
    task = framework.start(f"trap '' TERM; {forks}; sleep 600", kill_policy=policy)
    eventually((tmp_path / "pids").exists)
    framework.kill(task)
    framework.status(task, "TASK_KILLED")
    assert not any(map(running, (tmp_path / "pids").read_text().split()))
    eventually(lambda: supervisor_of(cluster.agent).children() == [])


def test_a_task_starts_although_the_children_forked_ahead_of_it_were_killed(cluster, framework):
    supervisor = supervisor_of(cluster.agent)

    def kill_spares():
        framework.run("true")
        spares = supervisor.children()
        for spare in spares:
            with contextlib.suppress(psutil.NoSuchProcess):
                spare.kill()
        return spares

    spares = eventually(kill_spares)
    eventually(lambda: not any(running(spare.pid) for spare in spares))
    assert framework.status(framework.launch("true"), "TASK_FINISHED")


def test_a_child_keeps_its_grace_when_its_shell_dies_first(framework, job, tmp_path):
    child = f'trap "touch {tmp_path}/asked" TERM; {job.command}; touch {tmp_path}/saved'
    policy = {"grace_period": duration(FOREVER)}
    task = framework.start(f"sh -c '{child}' & wait", kill_policy=policy)
    assert job.alive()
    framework.kill(task)
    eventually((tmp_path / "asked").exists)
    framework.run("true")
    job.finish()
    framework.status(task, "TASK_KILLED")
    assert (tmp_path / "saved").exists()


def test_a_drain_sends_the_notice_signal_before_it_kills(cluster, framework, job, tmp_path):
    traps = f"trap '' TERM; trap 'touch {tmp_path}/saved; exit' USR1"
    policy = {"grace_period": duration(FOREVER)}
    task = framework.start(f"{traps}; {job.command}", notice_signal=10, kill_policy=policy)
    assert job.alive()
    assert cluster.operate("DRAIN_AGENT") == 200
    framework.status(task, "TASK_KILLED")
    assert (tmp_path / "saved").exists()


def test_sigterm_to_the_agent_ends_every_process_and_tells_the_framework(cluster, framework, jobs):
    task = start_with_daemon(framework, jobs)
    supervisor = supervisor_of(cluster.agent)
    cluster.agent.process.terminate()
    assert cluster.agent.process.wait(DEADLINE) == 0
    assert not any(job.alive() for job in jobs)
    assert not supervisor.is_running()
    assert framework.status(task, "TASK_LOST")["message"] == "The agent was stopped"


def test_sigusr1_makes_the_agent_leave_for_good(cluster):
    agent = cluster.start().agent
    old_id = agent.id
    agent.process.send_signal(signal.SIGUSR1)
    assert agent.process.wait(DEADLINE) == 0
    eventually(lambda: not cluster.agent_entry())
    agent.start()
    cluster.wait_registered(agent)
    assert agent.id != old_id


def test_sigkill_to_the_agent_ends_every_process(cluster, framework, jobs):
    start_with_daemon(framework, jobs)
    supervisor = supervisor_of(cluster.agent)
    cluster.agent.kill()
    eventually(lambda: not running(supervisor.pid))
    assert not any(job.alive() for job in jobs)


def test_a_restarted_agent_ends_what_outlived_both_it_and_its_supervisor(cluster, framework, jobs):
    task = start_with_daemon(framework, jobs)
    supervisor, agent_id = supervisor_of(cluster.agent), cluster.agent.id
    supervisor.send_signal(signal.SIGSTOP)
    cluster.agent.kill()
    supervisor.kill()
    assert all(job.alive() for job in jobs)
    cluster.agent.start()
    assert not any(job.alive() for job in jobs)
    framework.status(task, "TASK_LOST")
    assert framework.offer(cpus=4).agent_id == agent_id


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ({"shell": False, "value": "nonesuch"}, "Cannot run 'nonesuch': No such file or directory"),
        ({"shell": False, "value": "/"}, "Cannot run '/': Permission denied"),
        ({"value": "true " + "x" * 2**20}, "Cannot run '/bin/sh': Argument list too long"),
        ({"value": "true", "user": "nonesuch"}, "There is no user 'nonesuch' on this agent"),
    ],
    ids=["missing", "not-executable", "too-long", "unknown-user"],
)
def test_a_task_that_cannot_start_says_why(framework, command, message):
    status = framework.status(framework.launch(command), "TASK_FAILED")
    assert status["reason"] == "REASON_CONTAINER_LAUNCH_FAILED"
    assert status["message"].startswith(message)
    framework.run("true", cpus=4)


def test_a_task_inherits_no_file_and_no_ignored_signal(cluster, framework):
    task = framework.run("ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status")
    words = Path(cluster.sandbox(task), "stdout").read_text().split()
    assert words[:4] == ["0", "1", "2", "SigBlk:"]
    assert [int(mask, 16) % 2**31 for mask in words[4::2]] == [0, 0]


def test_the_commands_variables_come_between_the_agents_and_its_identity(cluster):
    cluster.start_master()
    cluster.start_agent(executor_environment_variables={"SITE": "agent", "MINE": "agent"})
    variables = [{"name": name, "value": "task"} for name in ("MINE", "MESOS_EXECUTOR_ID")]
    command = {"value": "echo $SITE $MINE $MESOS_EXECUTOR_ID"}
    cluster.framework().run(command | {"environment": {"variables": variables}}, task_id="t")
    assert Path(cluster.sandbox("t"), "stdout").read_text() == "agent task t\n"


def test_another_users_task_runs_as_that_user_only_under_root(cluster, framework):
    other = "root" if os.geteuid() else "nobody"
    task = framework.launch({"value": "id -un; touch file", "user": other})
    if os.geteuid():
        assert "--no-switch_user" in framework.status(task, "TASK_FAILED")["message"]
        return
    framework.status(task, "TASK_FINISHED")
    sandbox = Path(cluster.sandbox(task))
    assert (sandbox / "stdout").read_text() == "nobody\n"
    assert {path.owner() for path in (sandbox, *sandbox.iterdir())} == {"nobody"}


def test_an_agent_that_is_not_root_refuses_other_users(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: pwd.getpwnam("nobody").pw_uid)
    assert account_for("nobody", switch_user=True) is None
    with pytest.raises(UserError, match="not root"):
        account_for("root", switch_user=True)


def test_without_switch_user_every_task_runs_as_the_agent(cluster):
    cluster.start_master()
    cluster.start_agent(switch_user=False)
    task = cluster.framework(user="nonesuch").run("id -un")
    assert Path(cluster.sandbox(task), "stdout").read_text() == f"{getpass.getuser()}\n"

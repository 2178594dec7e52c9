"""Checkpointed tasks through upgrades, reboots, killed supervisors, and full or damaged stores."""

import contextlib
import json
import resource
import signal
import sqlite3

import psutil
import pytest

from runrig._internal.supervisor.journal import Journal, JournalError
from tests.agent.test_processes import daemon
from tests.conformance.test_task_groups import start_group
from tests.support.builders import SLEEP
from tests.support.waiting import DEADLINE, FOREVER, eventually
from tests.support.workloads import Job, running

DURABLE = {"checkpoint": True, "failover_timeout": FOREVER, "capabilities": ["PARTITION_AWARE"]}


@pytest.fixture
def new_job(tmp_path):
    """They are let go at the end, since no mark betrays a daemon."""
    with contextlib.ExitStack() as stack:

        def make():
            stack.callback((job := Job(tmp_path)).finish)
            return job

        yield make


def supervisor_above(job):
    parents = psutil.Process(job.pid()).parents()
    return next(parent for parent in parents if "supervisor" in " ".join(parent.cmdline()))


def refusal(agent, **flags):
    agent.spawn(**flags)
    assert agent.process.wait(DEADLINE) != 0
    return agent.log.read_text().splitlines()[-1]


def test_sigterm_leaves_only_checkpointed_tasks_and_cleanup_ends_them(cluster, new_job, tmp_path):
    cluster.start_master()
    agent = cluster.start_agent(runtime_dir=tmp_path / ("deep" * 40))
    framework, member, quick, other = cluster.framework(**DURABLE), new_job(), new_job(), new_job()
    start_group(framework, member=member.command, quick=quick.command)
    framework.decline(framework.offer(cpus=2), refuse=FOREVER)
    cluster.framework().start(other.command)
    assert other.alive()
    supervisor = supervisor_above(member)
    agent.process.terminate()
    assert agent.process.wait(DEADLINE) == 0
    assert (member.alive(), other.alive()) == (True, False)

    quick.finish()
    eventually(lambda: not quick.alive())
    agent.spawn(recover="cleanup")
    assert agent.process.wait(DEADLINE) == 0
    assert not member.alive()
    eventually(lambda: not running(supervisor.pid))
    agent.start(recover="reconnect")
    framework.status("quick", "TASK_FINISHED")
    framework.status("member", "TASK_GONE")


def test_tasks_run_on_when_the_supervisor_is_killed(cluster, new_job):
    framework = cluster.start().framework(**DURABLE)
    ending, killed, unseen, stray = (new_job() for _ in range(4))
    tasks = [
        framework.start(f"{daemon(stray)}; {ending.command}; exit 3"),
        framework.start(killed.command),
        framework.start(unseen.command),
    ]
    assert all(job.alive() for job in (ending, killed, unseen, stray))
    supervisor_above(ending).kill()
    framework.start(f"exec {SLEEP}")
    ending.finish()
    message = framework.status(tasks[0], "TASK_FAILED")["message"]
    assert message.endswith(("exited with status 3", "its exit status is lost"))  # By the kernel.
    assert not stray.alive()

    (supervisor,) = psutil.Process(cluster.agent.process.pid).children()
    cluster.agent.kill()
    supervisor.kill()
    unseen.finish()
    eventually(lambda: not psutil.pid_exists(unseen.pid()))
    cluster.agent.start()
    assert "its exit status is lost" in framework.status(tasks[2], "TASK_FAILED")["message"]
    assert killed.alive()
    framework.kill(tasks[1])
    framework.status(tasks[1], "TASK_KILLED")
    assert not killed.alive()


def test_tasks_end_with_the_recovery_timeout_and_with_a_reboot(cluster, new_job):
    cluster.start_master()
    agent = cluster.start_agent(recovery_timeout="100ms")
    framework, abandoned, done, cut_off = cluster.framework(**DURABLE), *(new_job() for _ in "123")
    task = framework.start(abandoned.command)
    supervisor = supervisor_above(abandoned)
    agent.kill()
    eventually(lambda: not running(supervisor.pid))
    assert not abandoned.alive()
    agent.start(recovery_timeout="15mins")
    assert "--recovery_timeout" in framework.status(task, "TASK_FAILED")["message"]

    tasks = [framework.start(job.command) for job in (done, cut_off)]
    supervisor, journal = supervisor_above(cut_off), agent.work_dir / "meta/supervisor/journal"
    agent.kill()
    done.finish()
    eventually(lambda: '"wait_status": 0' in journal.read_text())
    supervisor.kill()
    psutil.Process(cut_off.pid()).kill()
    _, *lines = journal.read_text().splitlines(keepends=True)
    journal.write_text(json.dumps({"format": 1, "boot": "earlier"}) + "\n" + "".join(lines))
    agent.start()
    framework.status(tasks[0], "TASK_FINISHED")
    assert framework.status(tasks[1], "TASK_GONE")["reason"] == "REASON_AGENT_RESTARTED"
    assert framework.offer(cpus=4).agent_id == agent.id


def test_a_full_disk_refuses_launches_and_a_damaged_record_is_named(cluster, new_job):
    framework, job, victim = cluster.start().framework(**DURABLE), new_job(), new_job()
    agent, task = cluster.agent, framework.start(job.command)
    framework.start(victim.command, task_id="victim")
    limited = agent.process.pid, resource.RLIMIT_FSIZE
    resource.prlimit(*limited, (0, resource.RLIM_INFINITY))
    message = framework.status(framework.launch("true"), "TASK_FAILED")["message"]
    assert message.startswith("Cannot record the launch: ")
    assert "agent.sqlite" in message
    job.finish()
    eventually(lambda: agent.ok("GET_TASKS").get("terminated_tasks"))
    resource.prlimit(*limited, (resource.RLIM_INFINITY,) * 2)
    framework.status(task, "TASK_FINISHED")

    framework.start(new_job().command, task_id="sound")
    agent.kill()
    with contextlib.closing(sqlite3.connect(agent.work_dir / "meta/agent.sqlite")) as store, store:
        store.execute(
            "UPDATE records SET value = x'00' WHERE key LIKE 'task/%' AND instr(value, ?)",
            [b"victim"],
        )
    assert "agent.sqlite has a damaged record (task/" in refusal(agent)
    assert victim.alive()
    agent.start(strict=False)
    framework.status("victim", "TASK_GONE")
    assert not victim.alive()
    assert framework.reconcile("sound")["state"] == "TASK_RUNNING"


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("meta/supervisor/journal", "[]\n", "is damaged at line 1"),
        ("images/format", "runrig images 3\n", "is not a store of images in this release's format"),
    ],
)
def test_an_agent_that_cannot_recover_ends_with_the_cause(cluster, file, text, cause):
    agent = cluster.start().agent
    (supervisor,) = psutil.Process(agent.process.pid).children()
    agent.kill()
    eventually(lambda: not running(supervisor.pid))
    (path := agent.work_dir / file).parent.mkdir(exist_ok=True)
    path.write_text(text)
    assert cause in refusal(agent)
    assert "Traceback" not in agent.log.read_text()


def test_a_journal_is_compacted_and_a_torn_last_line_is_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal = Journal(strict=True)
    journal.note("kept", {"wait_status": signal.SIGKILL})
    for _ in range(2000):
        journal.note("brief", {"pid": 1, "birth": 1})
        journal.note("brief", {"forgotten": True})
    assert len((tmp_path / "journal").read_text().splitlines()) < 3100
    with (tmp_path / "journal").open("a") as file:
        file.write('{"id": "torn", "wait_')
    assert Journal(strict=True).entries == {"kept": {"id": "kept", "wait_status": signal.SIGKILL}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"format": 2}\n', "format 2, from a newer release"), ("[]\n", "damaged at line 1")],
)
def test_a_newer_or_damaged_journal_is_refused_and_left(tmp_path, monkeypatch, text, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "journal").write_text(text)
    with pytest.raises(JournalError, match=cause):
        Journal(strict=True)
    assert (tmp_path / "journal").read_text() == text

"""A job's notice, SIGTERM and pause, and the processes that outlive its command."""

import shutil
import signal
import time

import psutil
import pytest

from runrig._internal.supervisor import messages
from tests.agent.supervised import PYTHON, supervised, until_there
from tests.support.waiting import eventually, settles
from tests.support.workloads import running

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")

# It counts the signals that it gets until it is let go.
TRAIN = """\
import os, signal, sys, time

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

number, how, got = signal.Signals["SIG" + sys.argv[1]], sys.argv[2:], []
if how == ["late"]:
    print("ready", flush=True)
    wait_for("begin")
if how == ["waits"]:
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
else:
    signal.signal(number, lambda *_: got.append(number))
print("ready", flush=True)
if how == ["waits"]:
    got.append(signal.sigwait([number]))
while not got:
    time.sleep(0.02)
print("saving", flush=True)
wait_for("go")
print("saved", len(got), flush=True)
"""
TORCHRUN = """\
import signal, subprocess, sys
worker = subprocess.Popen([sys.executable, "-IS", *sys.argv[1:]], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: worker.kill())
sys.exit(worker.wait())
"""
RUN = f"{PYTHON} train.py"


@pytest.fixture
def supervisor():
    with supervised() as supervisor:
        supervisor.write("train.py", TRAIN)
        supervisor.write("torchrun", TORCHRUN)
        yield supervisor


def notify(task, name="USR1"):
    task.order(messages.NotifyContainer, int(signal.Signals[f"SIG{name}"]))


@pytest.mark.parametrize(
    ("shell", "name", "script"),
    [
        ("sh", "USR1", f"{RUN} USR1"),
        ("sh", "INT", f"{RUN} INT"),
        ("sh", "USR2", f"{RUN} USR2 waits"),
        ("bash", "USR1", f"{RUN} USR1 | tee copy"),
        ("bash", "USR1", f"trap 'echo bye' EXIT; timeout 60 setsid -w {RUN} USR1"),
        ("bash", "TERM", f"trap 'echo bye' EXIT; timeout 60 {RUN} TERM"),
        ("bash", "INT", f"{RUN} INT & wait"),
        ("bash", "TERM", f"{PYTHON} torchrun train.py TERM"),
    ],
    ids=["sh", "int", "sigwait", "pipeline", "exit-trap", "timeout", "wait", "torchrun"],
)
def test_a_notice_reaches_the_program_once_and_kills_nothing(supervisor, shell, name, script):
    task = supervisor.launch(shell, "-c", f"{script}; echo over $?")
    task.says("ready")
    notify(task, name)
    task.says("saving")
    supervisor.write("go", "")
    end = task.end()
    assert "saved 1\nover 0\n" in task.log()
    assert end.wait_status == 0
    assert end.noticed_at < end.exited_at


@pytest.mark.parametrize("name", ["USR1", "INT"])
@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shells_own_trap_runs_and_its_sleep_is_spared(supervisor, shell, name):
    traps = f"trap 'echo bye' EXIT\ntrap 'echo noticed; exit' {name}"
    supervisor.write("job.sh", f"{traps}\necho ready\nwhile sleep 0.1; do :; done\necho broken")
    task = supervisor.launch(shell, "job.sh")
    task.says("ready")
    notify(task, name)
    task.end()
    assert task.log() == "ready\nnoticed\nbye\n"


def test_a_notice_waits_for_the_handler_and_leaves_others_their_grace(supervisor):
    late, deaf = supervisor.sh(f"{RUN} USR1 late; true"), supervisor.sh(until_there("go"))
    late.says("ready")
    notify(deaf)
    notify(late)
    supervisor.launch("sleep", "0.2").end()
    supervisor.write("begin", "")
    late.says("saving")
    supervisor.write("go", "")
    assert [task.end().wait_status for task in (late, deaf)] == [0, 0]


def test_late_processes_get_a_few_seconds_or_the_grace_that_they_were_promised(supervisor):
    noticed = supervisor.sh(f"trap exit USR1; {RUN} USR1 & wait")
    asked = supervisor.sh(f"{RUN} TERM | tee copy; true")
    for task in (noticed, asked):
        task.says("ready")
    notify(noticed)
    asked.order(messages.TerminateContainer)
    for task in (noticed, asked):
        task.says("saving")

    strays = {
        "sleep 600 &": 1,
        "setsid sleep 600 >&- 2>&- & setsid env -i sleep 600 &": 2,
        "trap '' TERM; (sleep 600 & sleep 600 & wait) &": 3,
        "setsid sh -c 'sleep 0.3; echo whole' &": 0,
        "true": 0,
    }
    tasks = {supervisor.sh(f"{until_there('now')}; {s}"): count for s, count in strays.items()}
    for task in tasks:
        task.report(messages.ContainerStarted)
    supervisor.write("now", "")
    *_, slow, plain = tasks
    assert time.time() - plain.end().exited_at < 4
    assert (slow.end().killed_processes or 0, slow.log()) == (0, "whole\n")
    for task, count in list(tasks.items())[:3]:
        end = task.end()
        assert (end.wait_status, end.killed_processes) == (0, count)

    supervisor.write("go", "")
    ends = [task.end() for task in (noticed, asked)]
    assert [task.log() for task in (noticed, asked)] == ["ready\nsaving\nsaved 1\n"] * 2
    assert [end.was_terminated for end in ends] == [False, True]


def test_a_stop_after_the_commands_exit_cuts_no_late_process_unsaid(supervisor):
    finishing = supervisor.sh(f"({until_there('go')}; echo whole) &")
    killed = supervisor.sh("sleep 600 &")
    settles(lambda: (supervisor.root / "own/journal").read_text().count('"exit"'), 2)
    for task in (finishing, killed):
        task.order(messages.TerminateContainer)
    supervisor.launch("true").end()
    killed.order(messages.KillContainer)
    supervisor.write("go", "")
    assert [task.end().killed_processes for task in (finishing, killed)] == [None, 1]
    assert finishing.log() == "whole\n"


def test_an_exit_status_and_late_processes_outlast_the_supervisor(supervisor):
    task = supervisor.sh(f"({until_there('go')}; echo late; touch $RUNRIG_DONE) & exit 3")
    eventually(lambda: '"exit"' in (supervisor.root / "own/journal").read_text())
    supervisor.kill()
    supervisor.start()
    supervisor.write("go", "")
    end = task.end()
    assert (end.wait_status, end.is_done, task.log()) == (3 << 8, True, "late\n")


def states_of(pid):
    first = psutil.Process(pid)
    return {process.status() for process in (first, *first.children(True))} - {"zombie"}


TICKING = "setsid sh -c 'while :; do echo; sleep 0.01; done' & while :; do sleep 0.01; done"


def test_a_task_is_paused_when_the_lease_runs_out_and_until_it_is_resumed(supervisor):
    task, exempt = supervisor.sh(TICKING, pausable=True), supervisor.sh(TICKING)
    pid = task.report(messages.ContainerStarted).pid
    task.says("\n")
    supervisor.send(messages.RenewLease(time.monotonic() + 0.1))
    since = task.report(messages.ContainerPaused).since
    settles(lambda: states_of(pid) - {"disk-sleep"}, {"stopped"})
    assert psutil.Process(exempt.report(messages.ContainerStarted).pid).status() != "stopped"

    supervisor.kill()
    supervisor.start()
    assert task.report(messages.ContainerPaused).since == since
    task.order(messages.ResumeContainer)
    assert task.report(messages.ContainerPaused).since == since
    newcomer = supervisor.launch("sleep", "600", pausable=True)
    newcomer.report(messages.ContainerPaused)

    supervisor.send(messages.RenewLease(time.monotonic() + 600))
    supervisor.launch("true", pausable=True).end()
    assert states_of(pid) - {"disk-sleep"} == {"stopped"}
    before = task.log()
    task.order(messages.ResumeContainer)
    eventually(lambda: len(task.log()) > len(before) + 2)


def test_a_paused_task_is_killed_without_running_again(supervisor):
    script = (
        "ulimit -t 60; set -m; (trap 'echo woke' HUP CONT; echo up; while :; do :; done) & wait"
    )
    task = supervisor.launch("bash", "-c", script, pausable=True)
    pid = task.report(messages.ContainerStarted).pid
    task.says("up")
    (child,) = psutil.Process(pid).children()
    supervisor.send(messages.RenewLease(0.0))
    task.report(messages.ContainerPaused)
    settles(lambda: states_of(pid), {"stopped"})
    task.order(messages.KillContainer)
    assert task.end().wait_status == signal.SIGKILL
    assert (running(child.pid), task.log()) == (False, "up\n")


def test_an_agent_that_reads_nothing_keeps_no_task_from_its_pause(supervisor):
    task = supervisor.launch("sleep", "600", pausable=True)
    pid = task.report(messages.ContainerStarted).pid
    for _ in range(20_000):  # The answers are more than the socket holds.
        task.order(messages.WriteInput, b"x")
    supervisor.send(messages.RenewLease(time.monotonic() + 0.1))
    settles(lambda: states_of(pid), {"stopped"})

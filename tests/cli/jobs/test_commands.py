"""submit, status, logs, wait, cancel, retry, get and usage."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from runrig._internal.jobs.client import queue
from tests.cli.jobs.user import SHARED, Terminal, User, sh
from tests.cli.program import started
from tests.support.proxy import Proxy
from tests.support.server import RUNRIG
from tests.support.waiting import DEADLINE, eventually
from tests.support.workloads import running

pytestmark = SHARED


def test_a_sweep_with_a_failing_task_is_diagnosed_retried_and_collected(user):
    script = """
        echo {index} >> ran; echo out {index}
        [ {index} != 2 ] || [ "$FIXED" ] || { echo no data >&2; exit 7; }
        mkdir "$RUNRIG_OUT/a b"; printf '\\377{index}' > "$RUNRIG_OUT/a b/fit"
    """
    job = user.submit("--name=sweep", "--array=1-3", *sh(script))
    waited = user.run("wait", "sweep")
    assert waited.returncode == 1
    assert f"job {job} (sweep): failed (1 failed, 2 succeeded)" in waited.stdout

    header, first, *_ = user.ok("status", "sweep").partition("\n\n")[2].splitlines()
    assert {"TASK", "STATE", "PEAK-MEM", "EXIT", "CAUSE"} <= set(header.split())
    assert first.split()[:2] == [f"{job}.2", "failed"]
    assert "status 7" in first
    logs = user.run("logs", "sweep")
    assert (logs.stdout, logs.stderr) == ("1: out 1\n2: out 2\n3: out 3\n", "2: no data\n")

    assert user.ok("retry", "sweep", "--env=FIXED=1") == f"{job}\n"
    user.ok("wait", job)
    assert sorted(Path("ran").read_text().split()) == ["1", "2", "2", "3"]
    assert user.run("logs", f"{job}.2").stderr == ""
    assert user.run("logs", f"{job}.2", "--attempt=1").stderr == "no data\n"
    assert "has no attempt 3" in user.fails("logs", job, "--attempt=3")

    assert user.ok("get", "sweep", "results") == "copied 3 files of 3 tasks to results\n"
    found = {str(path): path.read_bytes() for path in Path("results").rglob("fit")}
    assert found == {f"results/{n}/a b/fit": b"\xff%d" % n for n in (1, 2, 3)}
    assert "cannot write ran" in user.fails("get", "sweep", "ran")
    (row,) = [row for row in user.json("usage")["rows"] if row["name"] == "default"]
    assert row["cpu_hours"] > 0
    hours = ["CPU-HOURS", "MEM-GB-HOURS", "GPU-HOURS"]
    heading = user.rows("usage", "--by=user")[0]  # What was really used comes in between.
    assert heading[:5] + heading[-2:] == ["USER", *hours, "CPU-USED", "KEPT-JOBS", "KEPT"]


def test_arguments_items_and_names_stay_data(user):
    item = 'it\'s "$(touch hacked)" {index} \x1b[2J'
    Path("items").write_text(f"{item}\n")
    words = ["{item}", "", "--help", "a\nb;*", "{unknown}"]
    job = user.submit("--name=a b/?&\x1b[31m", "--each=items", "--", "printf", "%s|", *words)
    user.ok("wait", "a b/?&\x1b[31m")
    assert user.ok("logs", f"{job}.1") == "|".join([item, *words[1:], ""])
    for shown in (user.ok("status", "--all"), user.ok("status", job)):
        assert "\x1b" not in shown
        assert r"a b/?&\x1b[31m" in shown
    assert user.json("status", job)["tasks"][0]["item"] == item
    assert not Path("hacked").exists()


def test_a_task_gets_only_the_promised_environment_whose_values_are_never_shown(user):
    options = ["--cpus=2", "--env=KEY=hunter2", "--env=PASSED", "--on=rack=b"]
    job = user.submit(*options, "--", "env", PASSED="yes", OTHER="no", RUNRIG_ROLE="lab")
    user.ok("wait", job)
    variables = dict(line.split("=", 1) for line in user.ok("logs", job).splitlines())
    expected = {"KEY": "hunter2", "PASSED": "yes", "PATH": os.environ["PATH"], "RUNRIG_JOB": job}
    assert expected.items() <= variables.items()
    assert "OTHER" not in variables
    shown = user.ok("status", job)
    assert "role lab" in shown
    assert "agent2.localhost" in shown
    assert "hunter2" not in shown + user.ok("status", job, "--json")


def test_each_task_starts_in_a_copy_of_what_was_sent(user):
    Path("code").mkdir()
    Path("code/.gitignore").write_text("*.bin\n")
    Path("code/weights.bin").touch()
    Path("code/noise").write_bytes(os.urandom(5 * 2**20))  # More than one piece.
    Path("code/go").write_text("#!/bin/sh\necho *; wc -c < noise; touch mine\n")
    Path("code/go").chmod(0o755)
    output = user.ok("run", "--send=code", "--array=1-2", "--parallel=1", "--", "./go")
    assert output == "".join(f"{n}: go noise\n{n}: {5 * 2**20}\n" for n in (1, 2))
    assert not Path("code/mine").exists()


@pytest.mark.parametrize(("option", "cwd"), [("--send=code", "part"), ("--cwd=code", "code/part")])
def test_a_retry_takes_cwd_as_a_submit_would(user, option, cwd):
    Path("code/part").mkdir(parents=True)
    Path("code/part/note").write_text("found\n")
    job = user.submit(option, "--", "cat", "note")
    user.until(job, "failed")
    user.ok("retry", job, f"--cwd={cwd}")
    user.ok("wait", job)
    assert user.ok("logs", job) == "found\n"


def test_a_relative_volume_lies_in_the_copy_of_what_was_sent(user):
    Path("code").mkdir()
    Path("code/note").write_text("kept\n")
    user.ok("volume", "create", "notes", "10M")
    user.ok("run", "--send=code", "--volume=notes:data", "--", "cp", "note", "data")
    assert user.ok("run", "--volume=notes:data", "--", "cat", "data/note") == "kept\n"


def test_tasks_that_run_together_see_only_their_own_gpus(user):
    script = (
        "touch {index}; until [ -e 1 -a -e 2 ]; do sleep 0.05; done; echo $CUDA_VISIBLE_DEVICES"
    )
    output = user.ok("run", "--gpus=1", "--on=rack=a", "--array=1-2", *sh(script))
    assert sorted(line.split()[1] for line in output.splitlines()) == ["0", "1"]


def test_lists_have_each_entry_once_though_they_change_between_pages(user, monkeypatch):
    monkeypatch.setattr(queue, "MAX_PAGE", 1)
    never = "--on=rack=none", "--force", "--", "true"
    sweep, other = (user.submit("--array=1-3", *never) for _ in range(2))
    with contextlib.closing(queue.QueueClient(None)) as client:
        waiting = client.tasks(sweep, state="waiting")
        assert next(waiting)["index"] == 1
        user.ok("cancel", f"{sweep}.1")
        assert [task["index"] for task in waiting] == [2, 3]

        seen = []
        for job in client.jobs():
            seen.append(job["id"])
            if job["id"] == other:
                user.ok("cancel", other)
        assert (seen.count(sweep), seen.count(other)) == (1, 1)


def test_status_lists_a_long_array_whole_and_in_the_order_of_a_short_one(user):
    job = user.submit("--array=1-1500", "--on=rack=none", "--force", "--", "true")
    user.ok("cancel", f"{job}.2")
    tasks = json.loads(user.ok("status", job, "--json"))["tasks"]
    assert [task["index"] for task in tasks] == [1, *range(3, 1501), 2]


def test_a_grid_makes_a_task_of_each_combination(user):
    output = user.ok("run", "--grid=lr=0.1,0.01", "--grid=depth=2,4", "--", "echo", "{lr}/{depth}")
    assert sorted(output.splitlines()) == ["1: 0.1/2", "2: 0.1/4", "3: 0.01/2", "4: 0.01/4"]


def test_the_notice_comes_ahead_of_the_time_limit(user):
    script = "trap 'echo noticed' USR1; while :; do sleep 0.1; done"
    result = user.run("run", "--time=3s", "--notice=USR1", *sh(script))
    assert (result.returncode, result.stdout) == (124, "noticed\n")


def test_a_service_is_checked_on_its_port_and_replaced_by_its_name(user):
    options = ["--service", "--name=web", "--port=http", "--check=/"]
    script = f"exec {sys.executable} -m http.server --bind 127.0.0.1 $RUNRIG_PORT_HTTP"
    first = user.submit(*options, *sh(script))
    eventually(lambda: any(attempt["healthy"] for attempt in user.tasks(first)[0]["attempts"]))
    assert re.search(r"http=\d+ +healthy", user.ok("status", "web"))
    second = user.submit(*options, *sh(script))
    user.until(second, "running")
    assert user.state(first) == "cancelled"


def test_usage_counts_only_what_came_since(user):
    def roles(since):
        rows = user.json("usage", f"--since={since}")["rows"]
        return [row["name"] for row in rows if row["cpu_hours"]]

    user.ok("run", "--role=brief", "--", "true")
    assert "brief" in roles("1h")
    assert "brief" not in roles("1ms")


def test_logs_follow_a_task_through_its_attempts(user, job):
    script = f"echo try $RUNRIG_ATTEMPT; {job.command}; [ $RUNRIG_ATTEMPT = 2 ]"
    submitted = user.submit("--retries=1", *sh(script))
    with started("logs", submitted, "-f") as logs:
        assert logs.stdout.readline() == "try 1\n"
        job.finish()
        output, errors = logs.communicate(timeout=DEADLINE)
    assert (logs.returncode, output) == (0, "try 2\n")
    assert "runs again after attempt 1" in errors
    assert user.json("logs", submitted)["tasks"] == [
        {"index": 0, "attempt": 2, "stdout": "try 2\n", "stderr": ""}
    ]


def test_one_task_can_be_awaited_followed_and_cancelled_alone(user, job):
    array = user.submit(
        "--array=1-3", "--parallel=2", *sh(f"[ {{index}} = 1 ] && exit; {job.command}")
    )
    assert user.ok("wait", f"{array}.1").endswith("): succeeded\n")
    with started("logs", "-f", f"{array}.3") as logs:
        assert user.ok("cancel", f"{array}.3").endswith("): cancelled\n")
        assert logs.wait(DEADLINE) == 0
    assert [task["state"] for task in user.tasks(array)] == ["succeeded", "running", "cancelled"]


def test_a_timeout_leaves_the_job_and_why_names_what_it_waits_for(user, job):
    first = user.submit("--name=first", *sh(job.command))
    second = user.submit("--after=first", "--", "true")
    late = user.run("wait", first, second, "--timeout=100ms")
    assert (late.returncode, late.stderr.count("\n")) == (124, 1)
    assert re.search(rf"first|job {first}\b", why := user.ok("why", second))
    assert why.strip().removeprefix(f"Job {second} ") in user.ok("status")
    assert user.run("logs", second).stderr.endswith("has not run: it is waiting\n")
    job.finish()
    assert [each["state"] for each in user.json("wait", first, second)["jobs"]] == ["succeeded"] * 2


@pytest.mark.parametrize("command", ["status", "why", "logs", "wait", "cancel", "retry"])
def test_an_unknown_job_is_refused(user, command):
    assert "no-such-job" in user.fails(command, "no-such-job")


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("--mem=512", "unit"),
        ("--cpus=nan", "number"),
        ("--role=..", "role '..'"),
        ("--array=1-1000001", "1,000,000"),
    ],
)
def test_a_wrong_value_is_refused(user, option, expected):
    assert expected in user.fails("submit", option, "--", "true")


def test_an_absent_master_is_exit_code_3_but_125_for_run(user, shared_cluster):
    nobody = f"--master=127.0.0.1:{shared_cluster.free_port()}"
    assert "cannot connect" in user.fails("submit", nobody, "--", "true", code=3)
    assert "cannot connect" in user.fails("wait", nobody, "1", "--timeout=0s", code=3)
    assert "cannot connect" in user.fails("run", nobody, "--", "true", code=125)


def test_a_submit_whose_answer_is_lost_makes_one_job(user, shared_cluster):
    with Proxy(shared_cluster.master.port) as proxy:
        proxy.lose_answer_to(b"/jobs/submit")
        job = user.submit("--name=once", "--", "true", RUNRIG_MASTER=proxy.address)
        assert proxy.sent.count(b"POST /jobs/submit") == 2
    assert [each["id"] for each in user.jobs() if each["name"] == "once"] == [job]


def test_run_gives_the_first_failures_exit_code(user):
    result = user.run("run", "--array=3-5", "--parallel=1", *sh("printf {index}; exit {index}"))
    assert (result.returncode, result.stdout) == (3, "3: 3\n4: 4\n5: 5\n")
    assert "3 failed" in result.stderr


def test_run_outlasts_a_lost_connection_and_repeats_no_output(user, shared_cluster, job):
    script = f"echo before; {job.command}; echo after; exit 9"
    with (
        Proxy(shared_cluster.master.port) as proxy,
        started("run", f"--master={proxy.address}", *sh(script)) as run,
    ):
        assert run.stdout.readline() == "before\n"
        with proxy.outage():
            assert "trying again" in run.stderr.readline()
            job.finish()
        assert (run.stdout.read(), run.wait(DEADLINE)) == ("after\n", 9)


def test_ctrl_c_cancels_and_a_second_one_kills(user):
    script = "trap 'echo asked' TERM; echo $$; while :; do sleep 0.1; done"
    with started("run", "--name=stubborn", *sh(script)) as run:
        pid = int(run.stdout.readline())
        run.send_signal(signal.SIGINT)
        assert run.stdout.readline() == "asked\n"
        run.send_signal(signal.SIGINT)
        assert run.wait(DEADLINE) == 130
    assert (user.state("stubborn"), running(pid)) == ("cancelled", False)


def test_a_hang_up_does_not_cancel(user, job):
    with started("run", "--name=hung-up", *sh(job.command)) as run:
        assert job.alive()
        run.send_signal(signal.SIGHUP)
        run.wait(DEADLINE)
    job.finish()
    user.until("hung-up", "succeeded")


def test_a_terminal_shows_progress(user, job):
    Path("file").write_text("x")
    script = f"echo x > $RUNRIG_OUT/x; [ {{index}} = 1 ] || {{ {job.command}; }}"
    with Terminal("run", "--name=bars", "--send=.", "--array=1-2", *sh(script)) as run:
        run.shows("sending")
        run.shows("1/2")
        with Terminal("wait", "bars") as wait:
            wait.shows("1 running, 1 succeeded")
            job.finish()
            assert (wait.exit_code(), run.exit_code()) == (0, 0)
    with Terminal("get", "bars", "out") as get:
        get.shows("0/2")
        assert get.exit_code() == 0


def test_the_fast_path_imports_nothing_heavy(user):
    command = [sys.executable, "-X", "importtime", *RUNRIG[1:], "run", "--", "true"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "runrig._internal.cli.jobs.following" in imported
    heavy = "asyncio dataclasses http.client logging msgspec ssl tarfile tomllib tqdm"
    assert not imported & set(heavy.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("runrig su", "submit"),
        ("runrig submit --after-a", "--after-any"),
        ("runrig role se", "set"),
        ("runrig master --work_", "--work_dir"),
        ("runrig logs tab-", "tab-me"),
    ],
)
def test_bash_completes(user, line, expected):
    if "logs" in line:
        user.submit("--name=tab-me", "--", "true")
    script = """
        runrig() { "$PYTHON" -m runrig "$@"; }; compopt() { :; }
        eval "$(runrig completion bash)"
        _python_argcomplete runrig; echo "${COMPREPLY[@]}"
    """
    variables = {"PYTHON": sys.executable, "COMP_LINE": line, "COMP_POINT": str(len(line))}
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | variables, text=True)
    assert output.split() == [expected]


def test_output_on_an_agent_that_is_away_is_exit_code_3(cluster):
    user = User(cluster.start())
    job = user.submit("--mem=64M", "--", "echo", "kept")
    user.until(job, "succeeded")
    cluster.agent.kill()
    eventually(lambda: not cluster.agent_entry()["active"])
    logs = user.run("logs", job)
    assert (logs.returncode, "task 0 on agent1.localhost" in logs.stderr) == (3, True)

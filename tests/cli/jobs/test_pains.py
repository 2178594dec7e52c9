"""What hurts in Slurm, HyperQueue and Dask, and must not here."""

import signal
from pathlib import Path

from tests.cli.jobs.user import SHARED, sh
from tests.cli.program import started
from tests.support.proxy import Proxy
from tests.support.waiting import DEADLINE, eventually, settles
from tests.support.workloads import running

pytestmark = SHARED


def test_a_job_too_big_for_every_agent_is_refused_unless_forced(user):
    line = user.fails("submit", "--cpus=5", "--", "true")
    assert all(word in line for word in ("largest", "4", "--force")), line
    job = user.submit("--cpus=5", "--force", "--", "true")
    assert "largest" in user.ok("status", job)


def test_a_limit_counts_from_the_moment_that_it_is_set_or_lifted(user):
    submit = ("submit", "--role=capped", "--cpus=2", "--", "true")
    user.ok(*submit)
    user.ok("role", "set", "capped", "--limit=cpus=1")
    assert "role 'capped' has a limit of 1 CPU" in user.fails(*submit)
    user.ok("role", "remove", "capped")
    user.ok(*submit)


def test_fractions_units_and_large_arrays_are_accepted(user):
    options = ["--mem=1.5G", "--time=2h", "--cpus=0.5", "--array=1-2000"]
    job = user.json("status", user.submit(*options, "--", "sleep", "999"))
    sizes = [job["job"][field] for field in ("mem_mb", "time_seconds", "cpus")]
    assert (sizes, len(job["tasks"])) == ([1536, 7200, 0.5], 2000)


def test_memory_follows_cpus_so_that_small_tasks_share_an_agent(user):
    two = ("--array=1-2", "--on=host=agent1.localhost", "--", "sleep", "999")
    job, on_gpus = user.submit(*two), user.submit("--gpus=1", *two)  # Two CPUs are kept for those.
    settles(lambda: [t["state"] for t in user.tasks(job) + user.tasks(on_gpus)], ["running"] * 4)
    assert "--cpus 1 --mem 1G" in user.ok("status", job)


def test_a_job_behind_a_failed_one_is_skipped_and_retry_revives_it(user):
    first = user.submit("--", "test", "-e", "fixed")
    second = user.submit("--after", first, "--", "touch", "done")
    waited = user.run("wait", second)
    assert (waited.returncode, "skipped" in waited.stdout) == (1, True)
    Path("fixed").touch()
    user.ok("retry", first)
    user.ok("wait", second)
    assert Path("done").exists()


def test_a_missing_directory_fails_the_task_with_the_cause(user):
    job = user.submit("--cwd=missing", "--", "pwd")
    user.until(job, "failed")
    assert str(Path("missing").absolute()) in user.tasks(job)[0]["cause"]
    assert user.tasks(job)[0]["cause"] in user.ok("status", job)
    assert user.ok("logs", job) == ""


def test_a_gang_ends_whole(user):
    script = """
        [ $RUNRIG_INDEX = 0 ] && { echo $$ > draft; mv draft pid; exec sleep 999; }
        until [ -e pid ]; do sleep 0.1; done; exit 5
    """
    assert user.run("run", "--nodes=2", *sh(script)).returncode == 5
    assert not running(int(Path("pid").read_text()))


def test_results_are_pushed(user, shared_cluster, job):
    """The answer comes on a request that was made before the end."""
    submitted = user.submit(*sh(job.command))
    assert job.alive()
    with (
        Proxy(shared_cluster.master.port) as proxy,
        started("wait", submitted, f"--master={proxy.address}") as wait,
    ):
        eventually(lambda: b"wait=" in proxy.sent)
        job.finish()
        assert wait.wait(DEADLINE) == 0
        assert proxy.sent.count(b"wait=") <= 2


def test_failures_cancel_nothing_and_no_attempt_overwrites_a_log(user):
    script = "echo {index}/$RUNRIG_ATTEMPT; [ {index} -gt 12 ]"
    job = user.submit("--array=1-16", "--retries=1", *sh(script))
    assert "12 failed, 4 succeeded" in user.run("wait", job).stdout
    for attempt, last in [(1, 16), (2, 12)]:
        lines = [f"{n}: {n}/{attempt}" for n in range(1, last + 1)]
        assert user.ok("logs", job, f"--attempt={attempt}").splitlines() == lines


def test_cancel_kills_and_a_job_outlives_its_client(user):
    with started("run", "--name=orphan", *sh("setsid sleep 999 & echo $$ $!; wait")) as run:
        pids = [int(word) for word in run.stdout.readline().split()]
        run.send_signal(signal.SIGKILL)
        run.wait(DEADLINE)
    assert (user.state("orphan"), [*map(running, pids)]) == ("running", [True, True])
    user.ok("cancel", "orphan")
    assert [*map(running, pids)] == [False, False]

"""Faults that users of other job queues have reported, through the real command line."""

import os
import signal

import psutil
import pytest

from tests.cli.jobs.user import User, sh
from tests.support.cluster import FAST_PINGS
from tests.support.waiting import eventually, settles
from tests.support.workloads import Job

pytestmark = pytest.mark.xdist_group("job-faults")


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        cluster.start_master(preemption="on", preemption_grace="200ms", preemption_interval="100ms")
        cluster.start_agent("cpus:2;mem:4096")
        yield cluster


@pytest.fixture
def user(request, shared):
    request.node.cluster = shared
    yield (user := User(shared))
    user.cancel_all()


def attempts(user, job):
    return [attempt["outcome"] for attempt in user.tasks(job)[0]["attempts"]]


def test_a_job_that_no_agent_can_hold_says_so_at_once(user):
    largest = "the largest agent, 'agent1.localhost', has 2 CPUs"
    assert largest in user.fails("submit", "--cpus=3", "--", "true")
    job = user.submit("--cpus=3", "--force", "--", "true")
    assert largest in user.ok("status", job) and largest in user.ok("why", job)


def test_a_preempted_job_runs_again_and_spends_no_retry(user, tmp_path):
    victim, claimant = Job(tmp_path), Job(tmp_path)
    user.ok("role", "set", "owner", "--guarantee=cpus=2")
    job = user.submit("--cpus=2", *sh(victim.command))
    victim.pid()
    user.submit("--role=owner", *sh(claimant.command))
    claimant.pid()
    assert (user.state(job), attempts(user, job)) == ("waiting", ["preempted"])
    assert "within the guarantee of role 'owner'" in user.ok("why", job)
    victim.finish()
    claimant.finish()
    user.ok("wait", job)
    assert attempts(user, job) == ["preempted", "succeeded"]


def test_a_failure_that_is_sent_again_counts_once(user, shared, tmp_path):
    first = Job(tmp_path)
    script = f'[ "$RUNRIG_ATTEMPT" = 2 ] || {{ {first.command}; exit 3; }}'
    job = user.submit("--retries=1", *sh(script))
    first.pid()
    settles(lambda: bool(user.tasks(job)[0]["attempts"][0]["started_at"]), True)
    (queue,) = psutil.Process(shared.master.process.pid).children()
    queue.suspend()
    try:
        first.finish()
        eventually(lambda: "TASK_FAILED" in shared.tasks().values())
        shared.agent.restart()  # It sends the failure again, since that is not acknowledged.
        shared.wait_registered(shared.agent)
    finally:
        queue.resume()
    user.ok("wait", job)
    settles(shared.tasks, {})
    assert attempts(user, job) == ["exited", "succeeded"]
    assert len({attempt["task_id"] for attempt in user.tasks(job)[0]["attempts"]}) == 2


def test_waiting_gpu_tasks_do_not_hold_back_cpu_tasks(cluster):
    user = User(cluster.start("cpus:64;mem:262144;gpus:4"))
    high = user.submit("--array=1-20", "--gpus=1", "--priority=10", "--", "sleep", "3600")
    user.until(high, "running")
    low = user.submit("--array=1-12", "--cpus=16", "--", "sleep", "3600")
    settles(lambda: {job["id"]: job["counts"]["running"] for job in user.jobs()}, {high: 4, low: 3})


def test_a_stateful_job_waits_for_its_agent_and_then_reuses_its_data(cluster, tmp_path):
    cluster.start_master(**FAST_PINGS | {"max_agent_ping_timeouts": 3})
    holder = cluster.start_agent("cpus:1;mem:1024;disk:100")
    cluster.start_agent("cpus:1;mem:1024;disk:100")
    user, first = User(cluster), Job(tmp_path)
    user.ok("volume", "create", "db", "10M", "--agent", holder.hostname)
    script = f"echo $RUNRIG_ATTEMPT >> data/runs; {first.command}; cat data/runs"
    job = user.submit("--volume=db:data", *sh(script))
    pid = first.pid()
    holder.kill()
    user.until(job, "waiting")
    assert "volume 'db' is on 'agent1.localhost', which is away" in user.ok("why", job)

    os.killpg(os.getpgid(pid), signal.SIGKILL)
    first.finish()
    holder.start()
    user.ok("wait", job)
    assert user.ok("logs", job) == "1\n2\n"
    assert len(user.json("volume", "list")["volumes"]) == 1

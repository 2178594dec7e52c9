"""`runrig.dask.RunrigCluster`, with real workers."""

import os
import time

import dask
import distributed
import pytest

from runrig.dask import RunrigCluster
from tests.cli.jobs.user import User
from tests.support import lending
from tests.support.waiting import DEADLINE, eventually, settles

TIMEOUT = 3 * DEADLINE  # A worker takes seconds of CPU to start.


@pytest.fixture
def user(cluster, monkeypatch):
    lending.start(cluster, grace=TIMEOUT, resources="cpus:2;mem:2048;disk:1024", owner=1)
    user = User(cluster)
    monkeypatch.setenv("RUNRIG_MASTER", user.master)
    return user


def test_a_computation_is_right_and_repeats_nothing_while_a_worker_is_preempted(user, tmp_path):
    ledger, gate = tmp_path / "squared", tmp_path / "gate"

    def square(number):
        with ledger.open("a") as file:
            print(number, file=file)
        return number**2

    def add_later(number):
        while not gate.exists():
            time.sleep(0.05)
        return number + 1

    def workers():
        """Not from `scheduler_info`, which a periodic update without workers may overwrite."""
        return client.run_on_scheduler(
            lambda dask_scheduler: {w.name: w.address for w in dask_scheduler.workers.values()}
        )

    with RunrigCluster(security=True) as cluster, distributed.Client(cluster) as client:
        cluster.scale(cores=2)
        client.wait_for_workers(2, TIMEOUT)
        before = workers()
        squares = client.map(square, range(40))
        scattered = client.scatter([1000, 2000], hash=False)  # These cannot be computed again.
        distributed.wait(squares)
        assert all(client.has_what().values())
        total = client.submit(sum, [*client.map(add_later, squares), *scattered])

        claimant = user.submit("--role=owner", "--", "sleep", "999")
        settles(lambda: user.state(claimant), "running", TIMEOUT / 2)  # Before any kill.
        (gone,) = before.keys() - workers().keys()
        gate.touch()
        assert total.result(TIMEOUT) == sum(n**2 + 1 for n in range(40)) + 3000
        assert sorted(map(int, ledger.read_text().split())) == list(range(40))

        user.ok("cancel", claimant)
        eventually(lambda: gone in workers(), TIMEOUT)
        assert [each["outcome"] for each in user.tasks(gone)[0]["attempts"]] == ["preempted", None]
    assert user.jobs(state="waiting,running") == []


def test_it_adapts_from_no_workers_and_back(user):
    with RunrigCluster(cores=1, memory="512MiB", walltime="01:00:00", role="lab") as cluster:
        cluster.adapt(maximum_jobs=1, interval="100ms", wait_count=2)
        with distributed.Client(cluster):
            job_id = dask.delayed(os.getenv)("RUNRIG_JOB").compute()
        settles(lambda: user.jobs(state="waiting,running"), [])
    (job,) = [job for job in user.jobs() if job["id"] == job_id]
    assert (job["role"], job["mem_mb"], job["time_seconds"]) == ("lab", 512, 3600)


def names(user, state):
    return [job["name"] for job in user.jobs(state=state)]


def job_of_the_worker(client):
    return client.submit(os.getenv, "RUNRIG_JOB", pure=False).result(TIMEOUT)


def test_a_worker_whose_lifetime_is_over_is_replaced(user):
    with RunrigCluster(worker_options={"lifetime": "1s"}, name="w") as cluster:
        cluster.adapt(minimum=1, maximum=1, interval="100ms")
        eventually(lambda: names(user, "succeeded") and names(user, "running"), TIMEOUT)
    assert {job["name"] for job in user.jobs()} == {"w-0"}
    assert names(user, "waiting,running") == []


def test_a_worker_whose_walltime_is_over_is_replaced(user):
    with RunrigCluster(1, walltime="00:00:01", retries=0):
        eventually(lambda: names(user, "failed") and names(user, "running"), TIMEOUT)
    assert {job["exit_code"] for job in user.jobs(state="failed")} == {124}
    assert names(user, "waiting,running") == []


def test_a_worker_that_is_retired_while_its_notice_stands_does_not_come_back(user):
    with RunrigCluster(1, cores=2) as cluster, distributed.Client(cluster) as client:
        job = job_of_the_worker(client)
        held = client.scatter(1)  # With nowhere to move this, it works on after the notice.
        user.submit("--role=owner", "--", "true")
        eventually(lambda: "retire" in str(client.get_events()), TIMEOUT)
        assert held.result() == 1
        cluster.loop.add_callback(cluster.scheduler.close_worker, *client.nthreads())
        user.until(job, "succeeded")
        settles(lambda: cluster.plan, set())
        assert len(user.tasks(job)[0]["attempts"]) == 1
        assert len(user.jobs()) == 2


def test_http_ports_stay_on_loopback_and_jobqueues_words_are_taken(user, tmp_path):
    """127.0.0.2 stands for the address that faces the network."""
    facing = {"host": "127.0.0.2"}
    with (
        RunrigCluster(
            1,
            queue="lab",
            local_directory="$SCRATCH/spill",
            env={"SCRATCH": str(tmp_path)},
            scheduler_options=facing,
            worker_options=facing,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.wait_for_workers(1, TIMEOUT)
        assert cluster.scheduler.http_server.address == "127.0.0.1"
        assert client.dashboard_link.startswith("http://127.0.0.1:")
        found = client.run(
            lambda dask_worker: (dask_worker.http_server.address, dask_worker.local_directory)
        )
        [(address, directory)] = found.values()
        assert (address, directory.startswith(f"{tmp_path}/spill/")) == ("127.0.0.1", True)
        assert [job["role"] for job in user.jobs()] == ["lab"]


@pytest.mark.parametrize(("asked", "address"), [(None, "127.0.0.1"), ("127.0.0.3:0", "127.0.0.3")])
def test_only_an_address_moves_the_dashboard(asked, address):
    options = {"host": "127.0.0.2", "dashboard_address": asked}
    with RunrigCluster(scheduler_options=options) as cluster:
        assert cluster.scheduler.http_server.address == address
        assert cluster.dashboard_link.startswith(f"http://{address}:")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"queue": "a", "role": "b"}, "give only one"),
        ({"account": "lab"}, "account is not supported; give role"),
        ({"job_script_prologue": []}, "job_script_prologue is not supported"),
    ],
)
def test_what_it_cannot_take_from_jobqueue_is_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=cause):
        RunrigCluster(**options)

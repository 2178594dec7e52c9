"""`runrig.jobs.Client`"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runrig.jobs import Client, Refused, Unreachable
from tests.cli.jobs.user import SHARED

pytestmark = SHARED


@pytest.fixture
def client(user):
    with Client() as client:
        yield client


def test_a_sweep_is_followed_retried_and_collected(client):
    script = 'echo {index} | tee "$RUNRIG_OUT/n"; [ {index} != 2 -o $RUNRIG_CPUS = 2 ]'
    job = client.submit(["sh", "-c", script], array="1-3", mem="64M")
    ended = [(task.index, task.state, task.exit_code, task.stdout()) for task in job.as_completed()]
    assert sorted(ended) == [
        (1, "succeeded", 0, "1\n"),
        (2, "failed", 1, "2\n"),
        (3, "succeeded", 0, "3\n"),
    ]
    assert [task.index for task in job.failed()] == [2]
    job.retry(cpus=2)
    assert (job.wait(timeout="1h"), job.failed()) == ("succeeded", [])
    client.job(job.id).get("out")
    assert [Path(f"out/{n}/n").read_text() for n in (1, 2, 3)] == ["1\n", "2\n", "3\n"]


def test_tasks_come_as_they_end_and_those_that_never_ran_come_too(client):
    job = client.submit(["sleep", "{item}"], each=[0, 999, 999], parallel=1)
    ends = job.as_completed()
    assert (next(ends).item, job.state in ("running", "waiting")) == ("0", True)
    later = client.submit("echo never", after=job)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.05)
    with pytest.raises(TimeoutError):
        next(later.as_completed("50ms"))
    assert job.id in later.why()
    job.cancel()
    assert sorted((task.index, task.state) for task in ends) == [(2, "cancelled"), (3, "cancelled")]
    assert [(task.state, task.stdout()) for task in later.as_completed()] == [("skipped", "")]


def test_a_retry_takes_cwd_within_what_was_sent(client):
    Path("part").mkdir()
    Path("part/note").write_text("found")
    job = client.submit(["cat", "note"], send=".")
    assert job.wait() == "failed"
    job.retry(cwd="part")
    assert (job.wait(), job.tasks()[0].stdout()) == ("succeeded", "found")


def test_threads_share_a_client(client):
    def echo(number):
        (task,) = client.submit(["echo", number]).as_completed()
        return int(task.stdout())

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(echo, range(12))) == list(range(12))


def test_mistakes(client, shared_cluster):
    with pytest.raises(ValueError, match="did you mean mem"):
        client.submit(["true"], memory="1G")
    with pytest.raises(Refused, match="unit"):
        client.submit(["true"], mem=512)
    with pytest.raises(Refused, match="nobody"):
        client.job("nobody")
    with Client(f"127.0.0.1:{shared_cluster.free_port()}") as absent, pytest.raises(Unreachable):
        absent.submit(["true"])

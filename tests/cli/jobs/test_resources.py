"""`--resource`, through the real commands."""

from pathlib import Path

import pytest

from runrig.jobs import Client
from tests.support.waiting import settles

pytestmark = pytest.mark.xdist_group("job-resources")


@pytest.fixture(scope="module")
def shared_cluster(new_cluster):
    """Not the other tests' cluster, whose `usage` would gain a column."""
    with new_cluster() as cluster:
        cluster.start_master()
        cluster.start_agent("cpus:4;mem:4096;disk:1024;licence:2")
        yield cluster


def test_tasks_hold_a_resource_and_a_retry_drops_it(user):
    job = user.submit("--array", "1-3", "--resource", "licence=1", "--", "sleep", "999")

    def running():
        return sum(task["state"] == "running" for task in user.tasks(job))

    settles(running, 2)
    status = user.json("status", job)
    assert status["job"]["resources"] == {"licence": 1}
    assert status["job"]["counts"]["running"] == 2 and "licence" in status["why"]
    assert "--resource licence=1" in user.ok("status", job)
    with Client() as client:
        client.job(job).retry(resource={"licence": 0})
    settles(running, 3)
    assert user.json("status", job)["job"]["resources"] == {}
    assert "LICENCE-HOURS" in user.ok("usage")


def test_usage_shows_disk_in_the_unit_of_memory(user):
    options = ["--role", "scratch", "--mem", "512M", "--resource", "disk=512M"]
    user.until(user.submit(*options, "--", "true"), "succeeded")
    header, *rows = (line.split() for line in user.ok("usage").splitlines())
    (row,) = (dict(zip(header, row, strict=True)) for row in rows if row[0] == "scratch")
    assert row["DISK-GB-HOURS"] == row["MEM-GB-HOURS"] != "0"


def test_an_unknown_resource_gets_the_nearest_name_at_its_line(user):
    Path("jobs.toml").write_text('[jobs.a]\ncommand = "true"\nresource = { license = 1 }\n')
    line = user.fails("submit", "-f", "jobs.toml")
    assert "line 3: jobs.a.resource" in line and "did you mean" in line and "licence" in line

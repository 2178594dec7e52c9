"""Output goes only on its owner's or an operator's word, and then even from an absent agent."""

import time

from tests.cli.jobs.user import User, sh
from tests.support.waiting import eventually, settles


def kept_on(agent):
    return {path.name.partition("-")[0] for path in agent.work_dir.glob("jobs/*")}


def test_an_absent_agent_deletes_on_its_return_also_after_the_masters_restart(cluster):
    user = User(cluster.start("cpus:4;mem:4096"))
    gone, kept = (user.submit(*sh("echo log")) for _ in range(2))
    user.ok("wait", gone, kept)
    cluster.agent.kill()
    user.ok("rm", gone)
    cluster.master.restart()
    assert kept_on(cluster.agent) == {gone, kept}
    cluster.agent.start()
    settles(lambda: kept_on(cluster.agent), {kept})
    assert user.ok("logs", kept) == "log\n"


def test_a_roles_keep_is_dated_in_the_status_and_expires_only_that_roles_jobs(cluster):
    user = User(cluster.start("cpus:4;mem:4096"))
    inner, other = (user.submit("--role", role, *sh("echo log")) for role in ("ml/a", "bio"))
    user.ok("wait", inner, other)
    user.ok("role", "set", "ml", "--keep", "30d")
    job = user.json("status", inner)["job"]
    assert job["expires_at"] == job["ended_at"] + 30 * 86400
    assert time.strftime("%Y-%m-%d", time.localtime(job["expires_at"])) in user.ok("status", inner)
    assert user.json("status", other)["job"]["expires_at"] is None
    user.ok("role", "set", "ml", "--keep", "1s")
    eventually(lambda: kept_on(cluster.agent) == {other})
    assert "it was removed" in user.fails("status", inner)

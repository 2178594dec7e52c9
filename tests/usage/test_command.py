"""`runrig usage` on real servers, which are killed."""

import time

import msgspec
import pytest

from runrig._internal.store import namespace
from runrig._internal.store.sqlite import SqliteStore
from tests.cli.jobs.user import User
from tests.support.waiting import eventually


def cpu_seconds(cluster):
    return {
        row["name"]: row["cpu_hours"] * 3600 for row in cluster.master.get("/jobs/usage")["rows"]
    }


def test_an_earlier_releases_usage_a_job_and_a_framework_outlast_sigkill(cluster):
    (work_dir := cluster.root / "earlier").mkdir()
    store = SqliteStore(work_dir / namespace.FILE_NAME, namespace.FORMAT_VERSION)
    first = time.time() - 7200
    hour = msgspec.msgpack.encode([["old", "ann", first, first + 1, [5000.0, 0.0, 0.0]]])
    store.commit({"jobs": b"1", f"jobs/usage/{first // 3600:.0f}": hour})
    store.close()
    cluster.start_master(work_dir=work_dir)
    cluster.start_agent()
    user = User(cluster)
    user.ok("role", "set", "ml", "--budget", "cpus=10h")

    framework = cluster.framework(roles=["web"], failover_timeout=60)
    framework.run("sleep 0.2", cpus=1)
    cluster.master.restart()
    eventually(lambda: cpu_seconds(cluster).get("web", 0) >= 0.2)

    user.ok("run", "--role=ml/vision", "--", "sleep", "0.2")
    cluster.agent.kill()
    cluster.master.restart()
    seconds = cpu_seconds(cluster)
    assert seconds["ml"] == seconds["ml/vision"] >= 0.2 and seconds["old"] == pytest.approx(5)
    *_, heading, budget = user.rows("usage", "--since=yesterday")
    assert heading[3:6] == ["BUDGET", "SPENT", "LEFT"]
    assert budget[:4] == ["ml", "(all)", "cpus", "10h"] and float(budget[4].rstrip("s")) >= 0.2

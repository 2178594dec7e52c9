"""Real use and idle GPUs through the command line, with real processes and a stand-in for NVML."""

import json
import shutil
import sys

import pytest

from tests.cli.jobs.user import User, sh
from tests.containers.nvml import Nvml
from tests.support.waiting import eventually

# It holds 60M, and stops by itself.
WORK = "import time; held = b'x' * 60 * 2**20; sum(range(10**7)); time.sleep(60)"


@pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")
@pytest.mark.parametrize("flags", [{}, {"launcher": "posix"}], ids=["usual", "no cgroups"])
def test_use_is_shown_and_only_the_idle_task_is_ended(cluster, tmp_path, flags):
    nvml = Nvml(tmp_path)
    for gpu, busy in ((2, "80"), (1, None), (0, "0")):  # In the order in which they are given.
        nvml.set(f"{gpu}.memory", "40960")
        nvml.set(f"{gpu}.used", "2048")
        if busy:
            nvml.set(f"{gpu}.busy", busy)
    cluster.start_master()
    cluster.start_agent("cpus:4;mem:4096;gpus:3", environment=nvml.variables, **flags)
    user = User(cluster)
    user.ok("role", "set", "default", "--idle-gpu-limit=2s")
    polite = sh("trap 'exit 0' TERM; sleep 60 & wait")
    busy = user.submit("--gpus=1", "--", sys.executable, "-c", WORK)
    user.until(busy, "running")
    unknown = user.submit("--gpus=1", *polite)
    user.until(unknown, "running")

    ended = user.run("run", "--name", idle := "idle", "--gpus=1", "--retries=3", *polite)
    assert (ended.returncode, "warning: idle GPUs" in ended.stderr) == (125, True)
    (attempt,) = user.tasks(idle)[0]["attempts"]
    assert (user.state(idle), attempt["outcome"]) == ("failed", "idle_gpus")
    assert attempt["use"]["gpu_utilization"] == 0

    eventually(lambda: user.tasks(unknown)[0]["attempts"][0]["use"])
    shown = {
        job["id"]: job["use"] for job in json.loads(user.ok("top", "--jobs", "--json"))["jobs"]
    }
    assert (shown[busy]["gpu_utilization"], shown[busy]["gpu_mem_mb"]) == (80, 2048)
    assert 60 < shown[busy]["mem_mb"] < 100
    assert shown[unknown]["gpu_utilization"] is None
    assert user.tasks(busy)[0]["attempts"][0]["use"]["cpu_seconds"] > 0.05
    assert "80%" in user.ok("status", busy)
    assert "80%" in user.ok("top", "--jobs")
    (row,) = json.loads(user.ok("usage", "--json"))["rows"]
    assert 0 < row["gpu_hours_used"] < row["gpu_hours"] and row["cpu_hours_used"] > 0

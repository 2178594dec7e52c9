"""A queue that hangs is replaced, and /health says so meanwhile."""

import concurrent.futures
import sys

import psutil
import pytest

from runrig._internal.master.transports.queue_watch import QueueWatch
from tests.support import server
from tests.support.waiting import eventually, settles

# The same master, with its pings ten times as often.
HASTY = (
    "import runpy, runrig._internal.master.transports.queue_watch as watch;"
    " watch.PING_SECONDS = 0.1;"
    " runpy.run_module('runrig', run_name='__main__')"
)
JOB = {"jobs": [{"command": ["true"]}], "force": True}


def test_a_stopped_queue_is_reported_and_replaced(cluster, monkeypatch):
    monkeypatch.setattr(server, "RUNRIG", (sys.executable, "-c", HASTY))
    master = cluster.start_master()
    eventually(lambda: master.request("POST", "/jobs/submit", JOB).status == 200)
    settles(lambda: master.request("GET", "/health").status, 200)
    (queue,) = psutil.Process(master.process.pid).children()
    queue.suspend()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(master.request, "GET", "/jobs")
        eventually(lambda: b"has not answered for" in master.request("GET", "/health").body)
        assert master.request("GET", "/health").status == 503
        assert master.ok("GET_HEALTH") == {"healthy": False}
        assert waiting.result().status == 503
    settles(lambda: master.request("GET", "/health").status, 200)
    assert not queue.is_running()
    assert master.get("/jobs")["total"] == 1


def pings_until_killed(watch):
    return next(count for count in range(1, 10_000) if watch.pinged())


@pytest.mark.parametrize("has_answered", [False, True])
def test_a_queue_has_half_a_minute_also_while_it_starts(has_answered):
    watch = QueueWatch()
    for _ in range(3):
        watch.started(records=100, size=10_000)
        if has_answered:
            watch.answered()
        assert pings_until_killed(watch) == 31
        watch.ended()


def test_a_large_store_gets_longer_to_load_until_it_is_enough():
    watch, waits = QueueWatch(), []
    for _ in range(2):
        watch.started(records=100_000, size=10 * 2**20)
        waits.append(pings_until_killed(watch))
        watch.ended()
    assert waits == [61, 121]
    watch.started(records=100_000, size=10 * 2**20)
    watch.answered()
    assert pings_until_killed(watch) == 31


def test_one_quick_restart_is_no_problem_but_a_crash_loop_is():
    watch, problems = QueueWatch(), []
    for _ in range(4):
        watch.started(0, 0)
        watch.answered()
        watch.ended()
        problems.append(watch.problem())
    assert problems[:3] == [None] * 3 and "keeps failing" in problems[3]
    for _ in range(6):
        watch.answered()
    assert watch.problem() is None

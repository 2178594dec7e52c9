"""A task that was told to stop is no success unless it says so, through the real command line."""

import pytest

from tests.cli.jobs.user import User
from tests.support.waiting import eventually

pytestmark = pytest.mark.xdist_group("stopped-tasks")


@pytest.fixture(scope="module")
def shared(new_cluster):
    with new_cluster() as cluster:
        yield cluster.start("cpus:8;mem:16384")


@pytest.fixture
def user(request, shared):
    request.node.cluster = shared
    yield (user := User(shared))
    user.cancel_all()


def trapping(signal, action, mark):
    return "--", "bash", "-c", f"trap '{action}' {signal}; touch {mark}; sleep 100 & wait"


def outcome(user, job):
    def first():
        attempts = user.tasks(job)[0]["attempts"]
        return attempts and attempts[0]["outcome"]

    return eventually(first)


def test_an_exit_near_the_time_limit_counts_as_the_limit_unless_the_task_is_done(user, tmp_path):
    early, done = ("--time=1h", "--notice=USR1@3597s"), 'touch "$RUNRIG_DONE"'
    cases = [
        (early, "USR1", "exit 0", "time_limit"),
        (early, "USR1", "exit 1", "time_limit"),
        (early, "USR1", f"{done}; exit 0", "succeeded"),
        (early, "USR1", f"{done}; exit 3", "exited"),
        (("--time=3s",), "TERM", f"sleep 1; touch {tmp_path}/cleaned; exit 0", "time_limit"),
        (("--time=3s",), "TERM", f"{done}; exit 143", "succeeded"),
    ]
    jobs = [
        user.submit(*options, *trapping(signal, action, tmp_path / "began"))
        for options, signal, action, _ in cases
    ]
    follower = user.submit(f"--after={jobs[0]}", "--", "true")
    assert [outcome(user, job) for job in jobs] == [case[-1] for case in cases]
    assert ["$RUNRIG_DONE" in user.ok("status", job) for job in jobs[:2]] == [True, False]
    assert (tmp_path / "cleaned").exists()
    user.until(follower, "skipped")


def test_a_cancelled_task_that_exits_with_0_is_cancelled(user, tmp_path):
    job = user.submit(*trapping("TERM", "exit 0", tmp_path / "began"))
    eventually((tmp_path / "began").exists)
    user.ok("cancel", job)
    assert outcome(user, job) == "cancelled"


@pytest.mark.parametrize("has_deadline", [True, False])
def test_a_drain_lets_a_task_act_on_its_notice_and_is_no_success(
    user, shared, tmp_path, has_deadline
):
    action = f"sleep 1; touch {tmp_path}/saved; exit 0"
    job = user.submit("--notice=USR1", *trapping("USR1", action, tmp_path / "began"))
    eventually((tmp_path / "began").exists)
    deadline = {"deadline": {"nanoseconds": 60 * 10**9}} if has_deadline else {}
    assert shared.operate("DRAIN_AGENT", **deadline) == 200
    assert (outcome(user, job), (tmp_path / "saved").exists()) == ("drained", True)
    user.ok("cancel", job)
    eventually(lambda: shared.operate("REACTIVATE_AGENT") == 200)

"""Who goes first, who may backfill, and who gives way."""

from collections import Counter

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.net.link import messages
from runrig._internal.queue.core.requests import lookup
from runrig.wire import codec
from tests.jobs.rig import Rig, job_end
from tests.support.builders import ident

AGENT = "cpus:4;mem:4096"


def churn(rig, job, until, rounds):
    """End the job's oldest task each second. Return how many ended before `until` ran."""
    for count in range(rounds):
        if rig.running(until):
            return count
        rig.advance(1)
        if running := rig.running(job):
            rig.exit(min(running, key=lambda task_id: int(task_id.split(".")[1])))
    raise AssertionError(f"job {until} never started: {rig.why(until)}")


def test_higher_priority_starts_first_and_then_the_older():
    rig = Rig(AGENT)
    for priority in (0, 0, 5, -1, 5):
        rig.submit(cpus=4, priority=priority)
    assert "behind job 3 (work) and job 5 (work): the room is taken by job 1" in rig.why(2)
    while running := rig.running():
        rig.exit(running[0])
    assert [info.task_id.value[0] for info in rig.launched()] == list("13524")


def test_a_roles_users_come_to_hold_equal_shares():
    rig = Rig("cpus:12;mem:4096")
    for user, cpus in (("ann", 1), ("ann", 1), ("bob", 1), ("cy", 2)):
        rig.submit(user=user, cpus=cpus, array="1-100")
    rig.advance(10)
    for task_id in rig.running():
        rig.exit(task_id)
        rig.advance(1)
    assert Counter(task_id[0] for task_id in rig.running()) == {"1": 4, "3": 4, "4": 2}


def test_users_take_turns_at_a_single_slot():
    rig = Rig("cpus:1;mem:4096")
    rig.submit(array="1-3")
    rig.submit(array="1-3", user="bob")
    while running := rig.running():
        rig.exit(running[0])
    assert [info.task_id.value[0] for info in rig.launched()] == list("121212")


def test_only_what_will_end_in_time_backfills_around_a_large_job():
    rig = Rig(AGENT)
    rig.submit(cpus=2, time="100s")
    large = rig.submit(cpus=4)
    endless, long, short = (rig.submit(time=time) for time in (None, "101s", "50s"))
    rig.advance(10)
    assert rig.running() == ["1.0.1", f"{short}.0.1"]
    assert rig.why(long) == (
        "Job 4 waits because the free room is held for job 2 (work), which is ahead of it."
        " With a --time of at most 90s it could start now."
    )
    assert "A task with 1 CPU and 64M of memory would fit now." in rig.why(large)
    rig.finish(short)
    rig.finish(1)
    assert rig.running() == [f"{large}.0.1"]
    rig.finish(large)
    rig.advance(1)
    assert rig.state(endless) == rig.state(long) == "running"


def test_room_that_the_large_job_will_not_need_is_not_held():
    rig = Rig(AGENT)
    rig.submit(cpus=2, time="100s")
    rig.submit(cpus=3)
    small = rig.submit(array="1-5")
    rig.advance(10)
    assert len(rig.running(small)) == 1


@pytest.mark.parametrize(
    ("agents", "large", "limits"),
    [
        (1, {"cpus": 4}, None),
        (2, {"cpus": 3, "nodes": 2}, None),
        (3, {"cpus": 4}, {"cpus": 4}),
        (1, {"cpus": 4, "role": "other"}, None),
    ],
)
def test_small_jobs_do_not_overtake_a_large_one_for_ever(agents, large, limits):
    rig = Rig(*[AGENT] * agents)
    if limits:
        rig.world.quota("default", limits=limits)
    small = rig.submit(array="1-1000")
    assert churn(rig, small, rig.submit(user="bob", **large), 50) > 0


def test_a_user_with_a_larger_share_is_not_overtaken_for_ever():
    rig = Rig(AGENT)
    rig.submit(service=True)
    small = rig.submit(array="1-1000", user="bob", cpus=0.5)
    assert churn(rig, small, rig.submit(cpus=3), 150) > 0


def test_nothing_is_held_for_a_job_that_waiting_cannot_help():
    rig = Rig(AGENT)
    rig.submit(service=True)
    rig.submit(cpus=4, priority=1)
    rig.submit(cpus=5, priority=1, force=True)
    rig.advance(10)
    assert len(rig.running(rig.submit(array="1-9"))) == 3


def test_waiting_gpu_tasks_do_not_hold_back_cpu_tasks():
    rig = Rig("cpus:64;mem:65536;gpus:4")
    high = rig.submit(array="1-20", gpus=1, priority=10)
    rig.advance(60)
    low = rig.submit(array="1-12", cpus=16)
    assert (len(rig.running(high)), len(rig.running(low))) == (4, 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"cpus": 5}, "it needs 5 CPUs and 64M of memory, and the largest agent, '{0}', has 4"),
        ({"mem": "9G"}, "the largest agent, '{1}', has 2 CPUs and 8G of memory"),
        ({"gpus": 1}, "but no GPU"),
        (
            {"nodes": 3},
            "it needs 3 agents with 1 CPU and 64M of memory each, and the cluster has 2",
        ),
        ({"on": {"rack": "z"}}, "no agent has 'rack=z'"),
        ({"volume": ["db:data"]}, "no agent has a volume 'db'"),
        ({"port": ["http"]}, "it needs 1 port"),
        ({"role": "team/a", "cpus": 3}, "it needs 3 CPUs, and role 'team' has a limit of 2 CPUs"),
    ],
)
def test_what_can_never_fit_is_refused_or_says_so(options, expected):
    rig = Rig(AGENT, "cpus:2;mem:8192")
    rig.world.quota("team", limits={"cpus": 2})
    expected = expected.format(*(agent.info.hostname for agent in rig.agents))
    with pytest.raises(Refusal) as refusal:
        rig.submit(**options)
    assert expected in str(refusal.value) and not rig.queue.jobs
    job = rig.submit(force=True, **options)
    assert expected in rig.job(job).cause and expected in rig.why(job)


def test_a_forced_job_starts_when_an_agent_for_it_joins():
    rig = Rig()
    job = rig.submit(force=True, port=["http"])
    rig.world.agent(f"{AGENT};ports:[31000-31000]")
    rig.advance(5)
    assert rig.state(job) == "running"


def test_why_gives_the_masters_reasons_and_hides_what_the_acls_hide():
    rig = Rig(AGENT)
    rig.world.quota("small", limits={"cpus": 1})
    limited = rig.submit(role="small", array="1-3")
    assert rig.why(limited) == (
        "Job 1 has 1 task running; the next of its other 2 waits for 1 CPU and 64M of memory:"
        " role 'small' is at its limit of 1 CPU, taken by its own tasks."
    )
    rig.cancel(limited)
    rig.submit(user="bob", name="secret", cpus=4)
    mine = rig.submit()
    assert "taken by job 2 (secret, of bob)" in rig.why(mine)
    assert "taken by another user's job" in rig.why(mine, lookup.Requester("ann", False, {"bob"}))
    rig.world.operate("DEACTIVATE_AGENT", agent_id=ident(rig.agents[0].id))
    assert "drained or disconnected" in rig.why(mine)


def test_why_does_not_take_a_roles_name_for_a_limit():
    rig = Rig(AGENT, preemption="on")
    rig.world.quota("unlimited", {"cpus": 3})
    rig.submit(role="unlimited", cpus=3)
    assert rig.why(rig.submit(cpus=2)).endswith(
        "role 'unlimited'. A task with 1 CPU and 64M of memory would fit now."
    )


def lending(cpus=1):
    rig = Rig(AGENT, preemption="on")
    rig.world.quota("owner", {"cpus": cpus})
    return rig


def test_why_tells_of_room_being_won_back_and_does_not_name_a_job_as_its_own_obstacle():
    rig = lending()
    sweep = rig.submit(array="1-9")
    assert "the room is taken by its own tasks." in rig.why(sweep)
    claimant = rig.submit(role="owner")
    rig.advance(2)
    assert rig.why(claimant).endswith("kept for its role, as tasks end or are preempted.")


def test_the_youngest_task_gives_way_and_runs_again_for_free():
    rig = lending()
    rig.submit(cpus=3)
    rig.advance(100)
    young = rig.submit()
    claimant = rig.submit(role="owner")
    rig.advance(20)
    assert rig.running() == ["1.0.1", f"{claimant}.0.1"]
    assert "preempted to make room for role 'owner'" in rig.task(young).cause
    rig.finish(claimant)
    rig.finish(young)
    assert rig.outcomes(young) == ["preempted", "succeeded"]


@pytest.mark.parametrize("status", [0, 1])
def test_a_task_that_leaves_after_its_notice_is_requeued_whatever_its_exit_code(status):
    rig = lending(4)
    job = rig.submit(cpus=4, notice="usr1")
    rig.submit(role="owner")
    rig.advance(2)
    assert any(isinstance(order, messages.Notice) for order in rig.agents[0].obeyed)
    rig.restart()
    rig.end("1.0.1", "TASK_KILLED", reason="REASON_CONTAINER_PREEMPTED", job_end=job_end(status))
    assert (rig.state(job), rig.outcomes(job)) == ("waiting", ["preempted"])


@pytest.mark.parametrize("status", [0, 1])
def test_so_is_a_task_of_the_first_format_whose_agent_does_not_judge_that(status):
    rig = lending(4)
    job = rig.submit(cpus=4, notice="usr1")
    rig.queue.runs["1.0.1"].attempt.in_job_directory = False
    rig.submit(role="owner")
    rig.advance(2)
    rig.restart()
    state = "TASK_FAILED" if status else "TASK_FINISHED"
    rig.end("1.0.1", state, message=f"Command exited with status {status}")
    assert (rig.state(job), rig.outcomes(job)) == ("waiting", ["preempted"])


def test_a_task_that_is_not_requeued_fails_when_preempted_and_never_goes_in_anothers_place():
    rig = lending()
    old = rig.submit(cpus=3, no_requeue=True, retries=2)
    rig.advance(100)
    young = rig.submit(no_requeue=True)
    rig.submit(role="owner")
    rig.advance(3)
    assert rig.state(old) == rig.state(young) == "running"
    rig.advance(20)
    assert (rig.state(young), rig.outcomes(young)) == ("failed", ["preempted"])
    assert rig.task(young).exit_code == rig.job(young).exit_code == 125
    assert rig.task(young).cause.endswith("it is not requeued")


@pytest.mark.parametrize("user", ["bob", "ann"])
def test_a_thousand_sizes_that_wait_for_a_busy_agent_hide_no_job_that_could_start(user):
    rig = Rig("cpus:1;mem:65536", AGENT)
    busy = {"host": rig.agents[0].info.hostname}
    rig.submit(on=busy)
    rig.submit(user="bob", cpus=2)
    for first in (0, 600):
        sizes = range(1000 + first, 1600 + first)
        rig.submit_all(*({"on": busy, "mem": f"{size}M"} for size in sizes))
    small = rig.submit(user=user)
    rig.advance(0 if user == "bob" else 10)
    assert rig.state(small) == "running"


def test_large_tasks_are_launched_in_calls_of_a_bounded_size():
    rig = Rig("cpus:64;mem:65536")
    job = rig.submit(array="1-60", command=["work", *["\1" * 100_000] * 9])
    assert len(rig.running(job)) == 60
    assert max(len(codec.encode(call)) for call in rig.sent) < 16 * 2**20


def test_a_batch_task_goes_in_place_of_a_younger_service():
    rig = lending()
    batch = rig.submit(array="1-3")
    rig.advance(100)
    service = rig.submit(service=True)
    claimant = rig.submit(role="owner")
    rig.advance(60)
    assert rig.state(claimant) == "running" and rig.outcomes(service) == [None]
    assert sorted(rig.task(batch, index).state for index in (1, 2, 3))[1:] == ["running", "waiting"]


def test_a_drain_requeues_for_free():
    rig = Rig(AGENT)
    job = rig.submit()
    rig.world.agent(AGENT)
    rig.world.operate("DRAIN_AGENT", agent_id=ident(rig.agents[0].id))
    rig.settle()
    assert rig.outcomes(job) == ["drained", None]

"""User limits, limits on a GPU model and spent budgets, for jobs and frameworks together."""

import asyncio
import functools

import pytest
from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE
from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.master.api import explain
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.requests import why
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.resources.text import parse_attributes
from runrig._internal.scheduling import audit
from runrig.wire import master, mesos
from tests.jobs.rig import Rig
from tests.master.world import want
from tests.support.builders import launch, scalars

FOUR_GPUS = "cpus:16;mem:16384;gpus:4"


def set_role(rig, role="ml", limits=None, period=None, **policy):
    fields = {
        key: {name: {"value": value} for name, value in amounts.items()}
        for key, amounts in policy.items()
    }
    rig.world.quota(role, limits=limits, policy=fields | {"budget_period_seconds": period})
    rig.settle()


def with_models(*models, **flags):
    rig = Rig(**flags)
    rig.agents = [rig.world.agent(FOUR_GPUS, f"gpu_model:{model}") for model in models]
    rig.settle()
    return rig


def submit_first_in_line(rig, **spec):
    """Submit a job of ann's with an operator's priority, which ranks it across the role."""
    submit = functools.partial(JobQueue.submit, who=Requester("ann", is_operator=True))
    submission = api.Submission(jobs=[Spec(command=("work",), mem="64M", priority=1, **spec)])
    ((job,),) = rig.begin(submit, submission, "ann")
    return job.id


def reasons(rig, job):
    request = why.question(rig.queue, rig.target(job).job)
    call = master.Call.Explain(mesos.FrameworkID(rig.queue.meta.framework_id), request)
    found = asyncio.run(explain.explain(rig.world.master.view(ANYONE), call))["reasons"]
    return [(reason.type, reason.roles, reason.resource) for reason in found]


def is_quiet(rig):
    """Return whether the queue and the master soon talk less than once a minute."""
    rig.advance(30)
    calls = len(rig.sent)
    rig.advance(600)
    return len(rig.sent) < calls + 10


def test_a_user_stays_within_the_limit_across_sub_roles_and_is_in_nobodys_way():
    rig = Rig(FOUR_GPUS, FOUR_GPUS)
    set_role(rig, user_limits={"gpus": 2})
    first = rig.submit(role="ml/a", gpus=1)
    many = submit_first_in_line(rig, role="ml/b", gpus=1, array="1-9")
    assert (len(rig.running(first)), len(rig.running(many))) == (1, 1)
    assert reasons(rig, many) == [("AT_USER_LIMIT", ("ml",), "gpus")]
    others = rig.submit(user="bob", role="ml/b", gpus=1, array="1-9")
    assert len(rig.running(others)) == 2
    assert rig.running(rig.submit(role="ml/b"))  # It needs no GPU.
    assert is_quiet(rig)
    rig.finish(first)
    assert len(rig.running(many)) == 2
    assert not any(rig.outcomes(many, index) == ["lost"] for index in range(1, 10))


def test_what_a_limited_users_task_frees_is_not_lost_to_a_role_with_more():
    rig = Rig("cpus:8;mem:4096")
    set_role(rig, user_limits={"cpus": 2})
    limited = rig.submit(role="ml", array="1-9")
    rig.submit(user="bob", role="batch", array="1-99")
    for _ in range(4):
        rig.exit(rig.running(limited)[0])
        assert len(rig.running(limited)) == 2


def test_a_change_of_the_limit_reaches_waiting_jobs():
    rig = Rig("cpus:16;mem:4096")
    set_role(rig, user_limits={"cpus": 2})
    job = rig.submit(role="ml", array="1-30")
    set_role(rig, user_limits={"cpus": 4})
    assert len(rig.running(job)) == 4
    set_role(rig, user_limits={"cpus": 1})
    for left in (3, 2, 1, 1):
        rig.exit(rig.running(job)[0])
        assert len(rig.running(job)) == left
    set_role(rig)
    assert len(rig.running(job)) == 16


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"gpus": 3}, "3 GPUs, and role 'ml' has a limit of 2 GPUs for each user"),
        ({"cpus": 3, "nodes": 2}, "6 CPUs, and role 'ml' has a limit of 4 CPUs for each user"),
        ({"gpus": "a100:2"}, "has a limit of 1 a100 GPU$"),
        ({"cpus": 5, "service": True, "name": "s"}, "a limit of 4 CPUs for each user"),
    ],
)
def test_a_job_that_could_never_meet_a_limit_is_refused_even_if_forced(spec, cause):
    rig = with_models("a100", "h100")
    set_role(rig, limits={"gpus:a100": 1}, user_limits={"gpus": 2, "cpus": 4})
    for force in (False, True):
        with pytest.raises(Refusal, match=cause):
            rig.submit(role="ml/sub", force=force, **spec)
    assert rig.running(rig.submit(role="ml", gpus=2))


def test_a_users_small_tasks_do_not_starve_their_large_one_under_the_limit():
    rig = Rig(FOUR_GPUS)
    set_role(rig, user_limits={"gpus": 2})
    small = rig.submit(role="ml", gpus=1, array="1-9")
    large = rig.submit(role="ml", gpus=2, priority=1)
    rig.exit(rig.running(small)[0])
    assert len(rig.running(small)) == 1
    assert rig.running(rig.submit(user="bob", role="ml", gpus=2))
    assert is_quiet(rig)
    rig.exit(rig.running(small)[0])
    assert rig.running(large)


def test_a_short_task_backfills_the_limit_that_a_large_one_waits_for():
    rig = Rig(FOUR_GPUS)
    set_role(rig, user_limits={"gpus": 2})
    rig.submit(role="ml", gpus=1, time="1h")
    rig.submit(role="ml", gpus=2)
    assert not rig.running(rig.submit(role="ml", gpus=1, time="2h"))
    short = rig.submit(role="ml", gpus=1, time="10m")
    rig.advance(2)
    assert rig.running(short)


@pytest.mark.parametrize("setting", ["limits", "user_limits"])
def test_a_models_limit_sends_jobs_that_name_none_to_other_models(setting):
    rig = with_models("a100", "a100", "h100")
    if setting == "limits":
        set_role(rig, limits={"gpus:a100": 3})
    else:
        set_role(rig, user_limits={"gpus:a100": 3})
    job = rig.submit(role="ml", gpus=1, array="1-12")
    *a100, h100 = (len(agent.running()) for agent in rig.agents)
    assert (sum(a100), h100) == (3, 4)
    assert {resource for _, _, resource in reasons(rig, job)} >= {"gpus:a100"}
    assert is_quiet(rig)
    rig.finish(job)
    assert rig.state(job) == "succeeded"


def test_small_tasks_do_not_starve_a_large_one_under_a_roles_model_limit():
    rig = with_models("a100", "a100")
    set_role(rig, limits={"gpus:a100": 2})
    small = rig.submit(role="ml", gpus=1, array="1-9")
    large = rig.submit(user="bob", role="ml", gpus=2)
    for _ in range(2):
        rig.exit(rig.running(small)[0])
    assert rig.running(large)


def test_tasks_count_under_the_model_that_their_agent_comes_to_advertise():
    rig = Rig(FOUR_GPUS)
    set_role(rig, user_limits={"gpus:a100": 2})
    job = rig.submit(role="ml", gpus=1, array="1-9")
    (agent,) = rig.agents
    agent.disconnect()
    agent.info = replace(agent.info, attributes=parse_attributes("gpu_model:a100"))
    agent.connect()
    for left in (3, 2, 2):
        rig.exit(rig.running(job)[0])
        assert len(rig.running(job)) == left
    assert rig.queue.limits.held("ml", "ann")["gpus:a100"] == 2000
    audit.check(rig.world.ledger)


def test_a_gang_takes_as_many_of_a_model_as_it_may_and_the_rest_elsewhere():
    rig = with_models("a100", "a100", "a100", "h100")
    set_role(rig, limits={"gpus:a100": 4})
    with pytest.raises(Refusal, match=r"12 GPUs, and .* 4 a100 GPUs; to queue it anyway"):
        rig.submit(role="ml", gpus=4, nodes=3)
    assert len(rig.running(rig.submit(role="ml", gpus=4, nodes=2))) == 2
    assert rig.agents[-1].running()


def test_reserved_resources_count_against_a_user():
    rig = Rig("cpus(ml):8;mem:4096")
    set_role(rig, user_limits={"cpus": 3})
    assert len(rig.running(rig.submit(role="ml", array="1-8"))) == 3


def test_a_users_frameworks_and_jobs_share_one_limit():
    rig = Rig("cpus:8;mem:4096")
    set_role(rig, user_limits={"cpus": 3})
    one, two = (rig.world.framework("ml/x", user="ann") for _ in range(2))
    assert one.amount("cpus") + two.amount("cpus") == 3
    (task, _) = one.launch(2)
    for framework in (one, two):
        framework.call("SUPPRESS")
        framework.answer(framework.held())
    job = submit_first_in_line(rig, role="ml", array="1-5")
    others = rig.submit(user="bob", role="ml", array="1-5")
    assert (len(rig.running(job)), len(rig.running(others))) == (1, 3)
    rig.end(task, "TASK_FINISHED")
    assert len(rig.running(job)) == 2
    with pytest.raises(Refusal, match="only the job queue"):
        one.request(want(user="bob"))
    audit.check(rig.world.ledger)


def test_a_lowered_limit_rescinds_a_frameworks_offer():
    rig = Rig("cpus:8;mem:4096")
    framework = rig.world.framework("ml", user="ann")
    set_role(rig, user_limits={"cpus": 3})
    assert framework.amount("cpus") == 3


def test_the_launch_is_refused_if_the_users_jobs_have_since_taken_the_room():
    rig = Rig("cpus:2;mem:1024", "cpus:2;mem:1024")
    set_role(rig, user_limits={"cpus": 2})
    framework = rig.world.framework("ml", user="ann")
    offer, without_cpus = framework.held()
    framework.call("SUPPRESS")
    framework.answer([without_cpus])
    job = submit_first_in_line(rig, role="ml")
    rig.advance(1)
    assert not rig.running(job)  # The offer counts.
    rig.submit(user="bob", role="ml")  # The queue fills the offer for him with her job.
    rig.advance(1)
    assert rig.running(job)
    task = framework.task(offer, scalars(cpus=2, mem=64))
    framework.answer([offer], launch(task))
    status = framework.statuses[task["name"]]
    assert status.state == "TASK_DROPPED" and "past the limit of cpus:2" in status.message


def test_a_launch_that_the_master_refuses_is_tried_again_later_and_blocks_nobody():
    rig = Rig("cpus:8;mem:4096")
    set_role(rig, user_limits={"cpus": 1})
    stray = ("ml", "ann", {"cpus": 1000})
    rig.world.ledger.usage.hold(*stray)  # As a task does that the queue has forgotten.
    job = submit_first_in_line(rig, role="ml")
    assert rig.running(rig.submit(user="bob", role="ml"))
    assert rig.outcomes(job) == ["lost"]
    assert "past the limit" in rig.task(job).attempts[0].cause
    rig.world.ledger.usage.release(*stray)
    rig.finish(rig.submit(user="cat", role="ml"))
    rig.advance(3)
    assert rig.running(job)


def test_jobs_on_an_agent_that_is_not_back_after_a_fail_over_still_count():
    rig = Rig(*["cpus:2;mem:1024"] * 6)
    set_role(rig, user_limits={"cpus": 2})
    job = rig.submit(role="ml", cpus=2, array="1-5")
    rig.world.restart()
    for agent in rig.agents:
        if not agent.running():
            agent.connect()
    rig.session = None
    rig.restart()
    others = rig.submit(user="bob", role="ml")
    rig.advance(20)
    assert (len(rig.running(job)), len(rig.running(others))) == (1, 1)


def test_after_a_fail_over_no_offer_is_made_before_a_slower_agent_has_reported():
    rig = Rig("cpus:2;mem:1024", "cpus:2;mem:1024")
    set_role(rig, user_limits={"cpus": 2})
    framework = rig.world.framework("ml", user="ann")
    framework.launch(2, agent=rig.agents[0])
    rig.world.restart()
    framework.subscribe()
    for agent in reversed(rig.agents):
        agent.connect()
        rig.world.advance(3)
        assert framework.amount("cpus") == 0
    assert framework.held()


def test_a_group_past_the_limit_is_dropped_whole():
    rig = Rig("cpus:8;mem:4096;disk:100")
    set_role(rig, user_limits={"cpus": 3})
    framework = rig.world.framework("ml", user="ann")
    (offer,) = framework.held()
    rig.world.ledger.usage.hold("ml", "ann", {"cpus": 1000})  # As by a job, since the offer.
    one = scalars(cpus=1, mem=64)
    tasks = [framework.task(offer, one) for _ in range(2)]
    executor = {
        "type": "DEFAULT",
        "executor_id": {"value": "e"},
        "resources": scalars(cpus=1, mem=64, disk=32),
    }
    group = {"executor": executor, "task_group": {"tasks": tasks}}
    framework.answer([offer], {"type": "LAUNCH_GROUP", "launch_group": group})
    assert [status.state for status in framework.statuses.values()] == ["TASK_DROPPED"] * 2
    assert not rig.agents[0].executors


def test_nothing_starts_from_when_a_roles_budget_is_spent_until_the_period_turns():
    rig = Rig(FOUR_GPUS)
    set_role(rig, budget={"gpus": 100}, period=1000)
    long = rig.submit(role="ml/a", gpus=2)
    framework = rig.world.framework("ml/b", user="cat", capabilities=["GPU_RESOURCES"])
    assert framework.held()
    rig.advance(51)
    assert not framework.held() and rig.running(long)
    framework.call("SUPPRESS")
    job = rig.submit(user="bob", role="ml")
    assert reasons(rig, job) == [("BUDGET_SPENT", ("ml",), "gpus")]
    assert rig.running(rig.submit(role="other"))
    assert is_quiet(rig) and not rig.running(job)
    rig.advance(1000 - 51 - 630)
    assert rig.running(job)


def test_a_users_spent_budget_stops_only_them_and_can_be_raised():
    rig = Rig("cpus:4;mem:4096")
    set_role(rig, user_budget={"cpus": 10})
    job = submit_first_in_line(rig, role="ml", cpus=4, array="1-3")
    rig.advance(5)
    rig.exit(rig.running(job)[0])
    others = rig.submit(user="bob", role="ml", array="1-4")
    assert (len(rig.running(job)), len(rig.running(others))) == (0, 4)
    assert rig.outcomes(job, 2) == []  # It was not tried in the offers for the others.
    assert reasons(rig, job) == [("USER_BUDGET_SPENT", ("ml",), "cpus")]
    rig.finish(others)
    set_role(rig, user_budget={"cpus": 100})
    assert rig.running(job)

"""`why` names the limit, the budget or the jobs that are really in the way."""

import pytest

from runrig._internal.auth.acls import Users
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import Rig

GPU_AGENT = "cpus:8;mem:16384;gpus:4"
NEEDS_A_GPU = "waits for 1 CPU, 64M of memory and 1 GPU"


def amounts(**values):
    return {name: {"value": value} for name, value in values.items()}


def cause(rig, job):
    return rig.why(job).partition(": ")[2]


@pytest.mark.parametrize("preemption", ["on", "off"])
def test_the_jobs_that_fill_the_roles_own_guarantee_are_named(preemption):
    rig = Rig(GPU_AGENT, GPU_AGENT, preemption=preemption)
    for role in ("ml", "bio"):
        rig.world.quota(role, {"gpus": 4})
    rig.submit(name="training", role="ml", user="cy", array="1-4", gpus=1)
    rig.submit(name="folding", role="bio", user="bob", array="1-4", gpus=1)
    assert cause(rig, rig.submit(role="bio", gpus=1)).startswith(
        "the guarantee of role 'bio', 4 GPUs, is taken by job 2 (folding, of bob),"
        " and the rest is within other roles' guarantees."
    )
    assert cause(rig, rig.submit(gpus=1)).startswith("the room is taken by job 1 (training, of cy)")


def test_room_that_stands_idle_for_a_guarantee_is_not_said_to_fit():
    rig = Rig(GPU_AGENT, GPU_AGENT, preemption="off")
    for role in ("ml", "bio"):
        rig.world.quota(role, {"gpus": 4})
    rig.submit(name="folding", role="bio", gpus=4)
    assert cause(rig, rig.submit(role="bio", gpus=1)) == (
        "the guarantee of role 'bio', 4 GPUs, is taken by job 1 (folding), and what is free is held"
        " for the guarantee of role 'ml', since lending is off (see the master's --preemption)."
    )


@pytest.mark.parametrize("setting", ["budget", "user_budget"])
def test_a_budget_of_nothing_is_not_said_to_turn(setting):
    rig = Rig(GPU_AGENT)
    rig.world.quota("ml", policy={setting: amounts(gpus=0)})
    assert cause(rig, rig.submit(role="ml")) == (
        "role 'ml' has a budget of 0 GPU-hours, so nothing starts until it is raised."
    )


def test_it_is_not_the_turn_of_a_role_that_waits_at_a_limit():
    rig = Rig(GPU_AGENT)
    rig.world.quota("ml", policy={"user_limits": amounts(gpus=1)})
    rig.submit(role="ml", user="bob", array="1-2", gpus=1)
    rig.submit(role="bio", gpus=3)
    waiting = rig.submit(role="bio", gpus=1)
    assert "turn" not in rig.why(waiting)
    rig.world.quota("ml", policy={})
    assert "it is the turn of role 'ml'" in rig.why(waiting)


def test_a_limit_is_given_with_the_role_that_sets_it_and_the_jobs_that_fill_it():
    rig = Rig(GPU_AGENT)
    rig.world.quota("lab", limits={"gpus": 3})
    rig.submit(name="outside", user="cy", gpus=1)
    rig.submit(name="hog", role="lab/a", user="bob", gpus=2)
    assert cause(rig, rig.submit(role="lab/b", gpus=2)) == (
        "role 'lab' would pass its limit of 3 GPUs, with 2 GPUs taken by job 2 (hog, of bob)."
    )


def test_a_user_limit_names_that_users_jobs_and_puts_nobody_behind_them():
    rig = Rig(GPU_AGENT)
    rig.world.quota("ml", policy={"user_limits": amounts(gpus=2)})
    rig.submit(name="first", role="ml", gpus=2)
    rig.submit(name="his", role="ml", user="bob", array="1-2", gpus=1)
    held = rig.submit(role="ml", gpus=1)
    assert rig.why(held) == (
        f"Job 3 {NEEDS_A_GPU}: user 'ann' is at the user limit of role 'ml', 2 GPUs,"
        " taken by job 1 (first)."
    )
    later = rig.submit(role="ml", user="cy", gpus=1)
    assert rig.why(later, Requester("cy")).startswith(f"Job 4 {NEEDS_A_GPU}: the room is taken by")


def test_a_models_limit_is_named_beside_what_fills_the_other_models():
    rig = Rig()
    for model in ("a100", "v100"):
        rig.world.agent(GPU_AGENT, f"gpu_model:{model}")
    rig.world.quota("ml", limits={"gpus:a100": 1})
    rig.submit(name="new", role="ml", gpus="a100:1")
    rig.submit(name="old", role="ml", gpus="v100:4")
    limit = "role 'ml' is at its limit of 1 a100 GPU, taken by job 1 (new)."
    picky = rig.submit(role="ml", gpus="a100:1")
    assert rig.why(picky) == f"Job 3 {NEEDS_A_GPU} (a100): {limit}"
    assert rig.why(rig.submit(role="ml", gpus=1)) == (
        f"Job 4 {NEEDS_A_GPU}: {limit} On other agents, the room is taken by job 2 (old)."
    )


@pytest.mark.parametrize(
    ("setting", "spent"),
    [
        ("budget", "role 'ml' has spent its budget of 2 GPU-hours"),
        ("user_budget", "user 'ann' has spent their budget of 2 GPU-hours in role 'ml'"),
    ],
)
def test_a_spent_budget_is_given_with_the_turn_of_its_period(setting, spent):
    rig = Rig(GPU_AGENT)
    rig.world.quota("ml", policy={setting: amounts(gpus=7200), "budget_period_seconds": 86400})
    rig.submit(role="ml/sub", gpus=4)
    rig.advance(1800)
    assert cause(rig, rig.submit(role="ml/sub")) == (
        f"{spent}. The period turns in 23h30m, on 1970-01-13 at 13:46 UTC."
    )


def test_the_margin_of_free_gpus_is_named():
    rig = Rig("cpus:4;mem:16384;gpus:2")
    rig.submit(cpus=2)
    assert "is kept for free GPUs" in rig.why(rig.submit())


def test_jobs_on_other_agents_are_neither_holders_nor_ahead():
    rig = Rig()
    for rack in "ab":
        rig.world.agent("cpus:4;mem:4096", f"rack:{rack}")
    for rack in "abab":
        last = rig.submit(name=rack, cpus=4, on={"rack": rack})
    assert rig.why(last).startswith(
        "Job 4 waits for 4 CPUs and 64M of memory: the room is taken by job 2 (b)."
    )


def test_the_largest_holders_are_named_first():
    rig = Rig("cpus:9;mem:4096")
    for cpus in (1, 1, 1, 1, 5):
        rig.submit(cpus=cpus)
    assert cause(rig, rig.submit(cpus=6)).startswith(
        "the room is taken by job 5 (work), job 1 (work), job 2 (work) and 2 more."
    )


def test_jobs_are_not_named_where_the_margin_would_keep_it_out_anyway():
    rig = Rig("cpus:4;mem:8192", "cpus:4;mem:8192;gpus:2")
    rig.submit(name="plain")
    rig.submit(name="training", gpus=1)
    assert cause(rig, rig.submit(cpus=4)).startswith("the room is taken by job 1 (plain).")


def test_frameworks_are_named_by_their_user_unless_that_one_is_hidden():
    rig = Rig("cpus:2;mem:4096")
    framework = rig.world.framework("dev", user="bob")
    framework.launch(2)
    framework.call("SUPPRESS")
    framework.answer(framework.held())
    job = rig.submit()
    assert "the room is taken by frameworks of bob" in rig.why(job)
    assert "by other frameworks" in rig.why(job, Requester("ann", hidden=Users(frozenset({"bob"}))))


def test_borrowers_that_are_being_preempted_are_not_said_to_be_within_a_guarantee():
    rig = Rig(GPU_AGENT, GPU_AGENT, GPU_AGENT, preemption="on")
    rig.world.quota("ml", {"gpus": 8})
    rig.world.quota("bio", {"gpus": 4})
    rig.submit(name="training", role="ml", array="1-3", gpus=4, notice="USR1")
    job = rig.submit(role="bio", gpus=4)
    rig.advance(5)
    assert cause(rig, job) == (
        "the room is taken by job 1 (training)."
        " Room is being kept for its role, as tasks end or are preempted."
    )

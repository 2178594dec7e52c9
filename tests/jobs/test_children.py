"""Jobs that tasks submit: they pass room that waits for their parent, and starve nobody."""

import pytest

from runrig._internal.auth import task_tokens
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import Rig, variables
from tests.jobs.test_limits import set_role

AGENT = "cpus:8;mem:8192"


def child_of(rig, parent, user="ann", **options):
    """Submit a job from within the running task of another."""
    (task_id,) = rig.running(parent)
    submission = api.Submission(jobs=(Spec(command=("work",), mem="64M", **options),))
    requester = Requester(user, task=task_id)
    ((job,),) = rig.begin(
        lambda core, order, who, answer, now: core.submit(order, user, answer, now, who),
        submission,
        requester,
    )
    return job.id


def held_behind_a_driver(*agents, driver=None, wide=None):
    rig = Rig(*agents or [AGENT], offer_hold=30)
    parent = rig.submit(**driver or {})
    waiting = rig.submit(**{"user": "bob", "cpus": 8} | (wide or {}))
    rig.advance(60)
    return rig, parent, waiting


@pytest.mark.parametrize("driver", [{}, {"time": "1h"}, {"role": "ml"}])
@pytest.mark.parametrize("wide", [{}, {"role": "bio"}, {"user": "ann"}])
def test_a_child_passes_room_that_is_held_until_its_parent_ends(driver, wide):
    rig, parent, waiting = held_behind_a_driver(driver=driver, wide=wide)
    stranger = rig.submit()
    for _ in range(3):
        child = child_of(rig, parent)
        rig.advance(3)
        assert rig.state(child) == "running"
        rig.finish(child)
        rig.advance(40)
    rig.cancel(stranger)
    rig.finish(parent)
    rig.advance(3)
    assert rig.state(waiting) == "running"


@pytest.mark.parametrize("is_held", [False, True])
def test_a_job_that_a_task_retries_or_releases_becomes_its_child(is_held):
    rig = Rig(AGENT, offer_hold=30)
    job = rig.submit(hold=is_held)
    if not is_held:
        rig.exit(f"{job}.0.1", 1)
    (task_id,) = rig.running(rig.submit())
    rig.submit(user="bob", cpus=8)
    rig.advance(60)
    driver = Requester("ann", task=task_id)
    if is_held:
        rig.release(job, caller=driver)
    else:
        rig.begin(JobQueue.retry, api.Retry(job=str(job)), driver)
    rig.advance(3)
    assert rig.state(job) == "running"


def test_only_children_pass_and_only_those_of_their_own_user():
    rig, parent, _ = held_behind_a_driver()
    others = [rig.submit(), child_of(rig, parent, user="cy")]
    child = child_of(rig, parent)
    rig.advance(600)
    assert [rig.state(job) for job in (*others, child)] == ["waiting", "waiting", "running"]


def test_a_child_does_not_pass_room_that_comes_without_its_parents_end():
    rig = Rig(AGENT)
    parent, blocker = rig.submit(), rig.submit(cpus=4, time="1h")
    wide = rig.submit(user="bob", cpus=7)
    child = child_of(rig, parent)
    rig.advance(600)
    assert rig.state(child) == "waiting"
    rig.finish(blocker)
    rig.advance(3)
    assert rig.state(wide) == "running"


def test_a_child_that_has_outlived_its_parent_waits_its_turn():
    rig = Rig(AGENT)
    parent, other, filler = rig.submit(), rig.submit(), rig.submit(cpus=6)
    rig.submit(user="bob", cpus=8)
    orphan, child = child_of(rig, parent), child_of(rig, other)
    rig.finish(parent)
    rig.finish(filler)
    rig.advance(10)
    assert (rig.state(orphan), rig.state(child)) == ("waiting", "running")


def test_two_drivers_of_which_either_could_make_the_room():
    rig = Rig(AGENT)
    drivers = [rig.submit(), rig.submit()]
    rig.submit(user="bob", cpus=7)
    rig.advance(60)
    children = [child_of(rig, driver) for driver in drivers]
    rig.advance(3)
    assert {rig.state(child) for child in children} == {"running"}


def test_a_grandchild_passes_after_its_own_parent_has_ended_and_after_a_restart():
    rig, driver, _ = held_behind_a_driver()
    middle = child_of(rig, driver)
    rig.advance(3)
    blocker = child_of(rig, driver, cpus=6)
    rig.advance(3)
    grandchild = child_of(rig, middle, cpus=3)
    rig.finish(middle)
    rig.restart_master()
    rig.advance(60)
    rig.finish(blocker)
    rig.advance(3)
    assert rig.state(grandchild) == "running"


def test_a_child_passes_a_gang():
    rig, parent, _ = held_behind_a_driver(AGENT, AGENT, wide={"nodes": 2})
    children = [child_of(rig, parent, cpus=6) for _ in range(2)]
    rig.advance(3)
    assert {rig.state(child) for child in children} == {"running"}


@pytest.mark.parametrize("limit", ["limits", "user_limits"])
def test_a_child_passes_under_a_limit(limit):
    rig = Rig("cpus:32;mem:8192")
    set_role(rig, **{limit: {"cpus": 8}})
    parent = rig.submit(role="ml")
    rig.submit(role="ml", cpus=8)
    rig.advance(60)
    stranger, child = rig.submit(role="ml"), child_of(rig, parent, role="ml")
    rig.advance(3)
    assert (rig.state(stranger), rig.state(child)) == ("waiting", "running")


def test_a_driver_that_came_in_by_backfill_gets_its_children():
    rig = Rig(AGENT)
    rig.submit(time="10h")
    rig.submit(user="bob", cpus=8)
    rig.advance(7200)
    driver = rig.submit(time="10m")
    rig.advance(3)
    child = child_of(rig, driver)
    rig.advance(8)
    assert rig.state(child) == "running"


@pytest.mark.parametrize("wide", [{}, {"role": "bio"}])
def test_a_job_that_submits_its_successor_does_not_keep_the_room(wide):
    rig, link, waiting = held_behind_a_driver(wide=wide)
    for _ in range(8):
        successor = child_of(rig, link)
        rig.advance(60)
        rig.finish(link)
        rig.advance(3)
        if rig.state(waiting) == "running":
            return
        link = successor
    pytest.fail("the wide job starves")


def test_each_attempt_has_a_secret_token_that_env_cannot_replace():
    rig = Rig(AGENT)
    rig.submit(array="0-1", env={"RUNRIG_TOKEN": "mine"}, user="ann~é")
    for info in rig.launched():
        token = variables(info)["RUNRIG_TOKEN"].encode()
        claims = task_tokens.verified(rig.queue.meta.task_key, token)
        assert (claims.task_id, claims.owner) == (info.task_id.value, "ann~é")
        assert task_tokens.verified(b"another key", token) is None
        assert task_tokens.verified(rig.queue.meta.task_key, b"9" + token) is None
        (kind,) = [v.type for v in info.command.environment.variables if v.name == "RUNRIG_TOKEN"]
        assert kind == "SECRET"


def test_a_child_passes_an_earmark_that_others_guarantees_keep_waiting_for_its_parent():
    rig = Rig(AGENT, AGENT, preemption="off")
    rig.world.quota("idle", guarantees={"cpus": 8})
    parent = rig.submit()
    waiting = rig.submit(user="bob", role="bio", cpus=8)
    rig.advance(60)
    child = child_of(rig, parent)
    rig.advance(3)
    assert (rig.state(waiting), rig.state(child)) == ("waiting", "running")

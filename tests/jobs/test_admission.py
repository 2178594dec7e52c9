"""Members, defined roles and time limits, as they bind jobs."""

import pytest

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import Options, Spec
from runrig._internal.queue.core.model.messages import GroupsFound
from runrig._internal.queue.core.requests import admission
from runrig._internal.queue.core.requests.lookup import Requester
from tests.jobs.rig import Rig

HOUR = 3600
OPERATOR = Requester("root", is_operator=True)


@pytest.fixture
def rig():
    return Rig("cpus:1;mem:1024")


def set_policy(rig, role, **policy):
    rig.world.quota(role, policy=policy)
    rig.settle()


def set_groups(rig, user, *groups):
    rig.core.handle(GroupsFound({user: frozenset(groups)}), rig.now)
    rig.settle()


def submission(role=None):
    return api.Submission(jobs=(Spec(command=("work",), role=role, mem="64M"),))


def default_role(rig, user, by_operator=False):
    chosen = admission.with_roles(rig.enter(), submission(), user, by_operator=by_operator)
    return chosen.jobs[0].role


def limit_of(rig, job):
    limit = rig.launched(job)[-1].max_completion_time
    return limit and limit.nanoseconds / 1e9


@pytest.mark.parametrize(
    ("user", "admitted"),
    [
        ("ann", {"ml", "ml/new", "ml/vision"}),
        ("bob", {"ml/vision", "open/secret"}),
        ("cat", {"default", "open", "open/new"}),
    ],
)
def test_a_role_admits_its_members_and_a_member_uses_no_other(rig, user, admitted):
    set_policy(rig, "ml", members=["ann"])
    set_policy(rig, "ml/vision", members=["bob"])
    set_policy(rig, "open", max_seconds=HOUR)
    set_policy(rig, "open/secret", members=["bob"])
    for role in ("default", "ml", "ml/new", "ml/vision", "open", "open/new", "open/secret"):
        if role in admitted:
            rig.submit(user=user, role=role)
        else:
            with pytest.raises(Refusal, match=f"not a member of role '{role}'"):
                rig.submit(user=user, role=role, force=True)


def test_every_role_admits_an_operator(rig):
    set_policy(rig, "ml", members=["ann"])
    rig.core.submit(submission("ml"), "root", lambda _: None, rig.now, OPERATOR)
    rig.settle()
    assert rig.running() == ["1.0.1"]


def test_a_member_of_one_topmost_role_needs_to_name_none(rig):
    set_policy(rig, "ml", members=["ann", "bob"])
    set_policy(rig, "ml/vision", members=["ann"])
    set_policy(rig, "bio", members=["bob"])
    assert (default_role(rig, "ann"), default_role(rig, "cat")) == ("ml", None)
    with pytest.raises(Refusal, match="'bio' and 'ml'; choose one"):
        default_role(rig, "bob")
    assert default_role(rig, "bob", by_operator=True) is None


def test_a_waiting_job_follows_its_owners_membership(rig):
    first, second = rig.submit(role="ml"), rig.submit(role="ml")
    set_policy(rig, "ml", members=["bob"])
    assert rig.running(first)
    rig.finish(first)
    rig.restart_master()
    assert not rig.running() and "not a member of role 'ml'" in rig.why(second)
    assert rig.running(rig.submit(user="bob", role="ml"))
    set_policy(rig, "ml", members=["ann"])
    rig.finish(3)
    assert rig.running(second)


def test_nothing_starts_until_its_owners_groups_are_known(rig):
    first, second = rig.submit(), rig.submit()
    set_policy(rig, "ml", members=["@vision"])
    rig.finish(first)
    assert "still being looked up" in rig.why(second)
    set_groups(rig, "ann", "vision")
    assert "only of 'ml'" in rig.why(second) and default_role(rig, "ann") == "ml"
    set_groups(rig, "ann")
    assert rig.running(second)


def test_retry_passes_no_rule_but_an_operator_may_move_a_job(rig):
    job = rig.submit()
    rig.cancel(job)
    set_policy(rig, "ml", members=["bob"])
    set_policy(rig, "default", max_seconds=HOUR)
    for options, cause in [
        ({"role": "ml"}, "not a member"),
        ({"role": "other"}, "no role 'other'"),
        ({"time": "2h"}, "maximum time"),
    ]:
        with pytest.raises(Refusal, match=cause):
            rig.retry(job, **options)
    rig.begin(type(rig.core).retry, api.Retry(job=str(job), options=Options(role="ml")), OPERATOR)
    assert rig.running(job)
    rig.cancel(job)
    with pytest.raises(Refusal, match="not a member"):
        rig.retry(job)


@pytest.mark.parametrize(
    ("role", "meant"),
    [
        ("visoin", "vision"),
        ("Vision", "vision"),
        ("visoin/dev", "vision"),
        ("lm", "ml"),
        ("mll", "ml"),
        ("bio/lab3", "bio/lab1"),
        ("defualt", "default"),
        *((role, None) for role in ("dl", "physics", "vision/dev", "default/dev", "bio")),
    ],
)
def test_a_mistyped_role_is_refused_with_the_nearest(rig, role, meant):
    rig.world.quota("vision", limits={"cpus": 1})
    rig.world.quota("bio/lab1", limits={"cpus": 1})
    rig.world.operate("UPDATE_WEIGHTS", weight_infos=[{"role": "ml", "weight": 2}])
    if meant:
        with pytest.raises(Refusal, match=f"the nearest is '{meant}'"):
            rig.submit(role=role, force=True)
    else:
        assert rig.running(rig.submit(role=role))


def test_with_members_a_role_must_be_defined_as_by_a_reservation():
    rig = Rig("cpus(db):1;mem:1024")
    set_policy(rig, "ml", members=["bob"])
    with pytest.raises(Refusal, match="no role 'physics'"):
        rig.submit(role="physics", force=True)
    assert rig.running(rig.submit(role="db/main"))


@pytest.mark.parametrize(
    ("parent", "child", "options", "hours"),
    [
        ({}, {}, {}, None),
        ({"max_seconds": 9 * HOUR}, {}, {}, 9),
        ({"max_seconds": 9 * HOUR}, {"max_seconds": 20 * HOUR}, {}, 9),
        ({"max_seconds": 9 * HOUR}, {"default_seconds": 20 * HOUR}, {}, 9),
        ({"default_seconds": 4 * HOUR}, {"max_seconds": 2 * HOUR}, {}, 2),
        ({"default_seconds": 4 * HOUR}, {"default_seconds": 5 * HOUR}, {}, 5),
        ({"default_seconds": 4 * HOUR}, {}, {"time": "30h"}, 30),
        ({"max_seconds": 9 * HOUR}, {}, {"time": "9h"}, 9),
        ({"max_seconds": 9 * HOUR}, {}, {"service": True}, None),
    ],
)
def test_the_time_limit_that_a_task_gets(rig, parent, child, options, hours):
    set_policy(rig, "ml", **parent)
    set_policy(rig, "ml/dev", **child)
    job = rig.submit(role="ml/dev", **options)
    assert limit_of(rig, job) == rig.job(job).time_seconds == (hours and hours * HOUR)


def test_time_limits_reach_waiting_jobs_and_spare_running_ones(rig):
    running, long, plain = rig.submit(), rig.submit(time="2h"), rig.submit()
    set_policy(rig, "default", max_seconds=HOUR)
    with pytest.raises(
        Refusal, match="asks for 1h1m, and the maximum time in role 'default' is 1h"
    ):
        rig.submit(time="61m", force=True)
    assert rig.job(running).time_seconds is None
    rig.finish(running)
    assert limit_of(rig, plain) == HOUR
    rig.finish(plain)
    assert not rig.running() and "maximum time" in rig.why(long)
    set_policy(rig, "default")
    assert limit_of(rig, long) == 2 * HOUR


def test_an_operators_priority_does_not_outlast_the_owners_retry(rig):
    first, his, hers = rig.submit(), rig.submit(user="bob"), rig.submit()
    raised = api.Retry(job=str(hers), options=Options(priority=9))
    rig.begin(type(rig.core).retry, raised, OPERATOR)
    rig.finish(first)
    (task,) = rig.running(hers)
    later = rig.submit(user="cy")
    rig.exit(task, 1)
    rig.retry(hers, mem="1G")
    rig.finish(his)
    assert rig.running(later) and rig.job(hers).priority == 9

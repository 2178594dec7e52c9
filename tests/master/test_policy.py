"""A role's policy: changing it, and how its members and time limits bind frameworks."""

import asyncio

import pytest

from runrig._internal.auth.acls import ANYONE
from runrig._internal.base.errors import Refusal
from runrig._internal.master.api import explain
from runrig._internal.net.link import messages
from runrig._internal.scheduling.policy import NO_POLICY
from runrig.wire import master
from tests.master.world import ModelFramework, World, decode, plain, raising, want
from tests.support.builders import duration, ident, launch, launch_group, quota, scalars, tagged

DAY = 86400


class UsersFramework(ModelFramework):
    @property
    def caller(self):
        return ANYONE.acls.caller(self.info["principal"])


@pytest.fixture
def world():
    world = World()
    world.agent("cpus:4;mem:1024;disk:8;licence:1", "gpu_model:a100")
    return world


def subscribe(world, user, *roles):
    world.frameworks.append(framework := UsersFramework(world, roles, (), {"principal": user}))
    framework.subscribe()
    world.settle()
    return framework


def amounts(**named):
    return {name: {"value": value} for name, value in named.items()}


def policy_of(world, role="ml"):
    return world.owners.quotas.of(role).policy


def update(world, weight=None, role="ml", **fields):
    body = {key: fields.pop(key) for key in ("force", "expected_configs") if key in fields}
    infos = [{"role": role, "weight": weight}] if weight is not None else []
    configs = [{"role": role} | fields]
    return world.operate("UPDATE_ROLES", quota_configs=configs, weight_infos=infos, **body)


def test_a_policy_outlasts_a_restart_and_mesoss_quota_calls(world):
    update(world, policy={"members": ["ann"], "budget": amounts(gpus=3600), "max_seconds": 60})
    policy = policy_of(world)
    assert policy.budget == {"gpus": 3_600_000}
    world.operate("SET_QUOTA", quota_request={"role": "ml", "guarantee": scalars(cpus=1)})
    world.quota("ml", limits={"cpus": 2})
    world.operate("REMOVE_QUOTA", role="ml")
    world.restart()
    assert policy_of(world) == policy
    update(world, policy={})
    assert policy_of(world) == NO_POLICY and "quotas/ml" not in world.disk


@pytest.mark.parametrize(
    ("weight", "fields", "cause"),
    [
        (0, {"policy": {"max_seconds": 60}}, "weight"),
        (2, {"policy": {"max_seconds": 0}}, "max_seconds must be above 0"),
        (2, {"policy": {"max_seconds": 60, "default_seconds": 61}}, "1m1s, would be above"),
        (2, {"policy": {"members": ["@"]}}, "no name of a user"),
        (2, {"policy": {"budget": amounts(gpus=-1)}}, "must be a number"),
        (2, {"policy": {"user_limits": amounts(license=1)}}, "nearest is 'licence'"),
        (2, {"policy": {"user_budget": amounts(fpgas=1)}}, "named 'fpgas'"),
        (2, {"limits": amounts(gpu=1)}, "nearest is 'gpus'"),
        (2, {"limits": amounts(**{"gpus:a10": 1})}, "nearest is 'gpus:a100'"),
        (2, {"limits": amounts(**{"gpus:mi3": 1})}, "model 'mi3'; they have 'gpus:a100'"),
        (2, {"limits": amounts(**{"gpus:A100": 1}), "force": True}, "as 'gpus:a100'"),
        (2, {"guarantees": amounts(**{"gpus:a100": 1}), "force": True}, "takes no GPU model"),
        (2, {"expected_configs": [quota("ml", limits={"cpus": 1})]}, "changed meanwhile"),
    ],
)
def test_a_refused_change_changes_nothing(world, weight, fields, cause):
    disk = dict(world.disk)
    with pytest.raises(Refusal, match=cause):
        update(world, weight, **fields)
    assert world.disk == disk and not world.ledger.roles.by_name


def test_a_failed_write_changes_neither_weight_nor_policy(world):
    world.disk_failure = "full"
    (refusal,) = update(world, 2, policy={"max_seconds": 60})
    assert "not made" in str(refusal) and not world.ledger.roles.by_name


def test_a_name_that_was_forced_hinders_no_later_change(world):
    policy = {"user_limits": amounts(fpgas=1)}
    update(world, policy=policy, force=True)
    assert update(world, policy=policy | {"max_seconds": 60}) == [None]


def test_a_removed_weight_leaves_no_role(world):
    update(world, 2)
    world.operate("UPDATE_ROLES", unweighted=["ml", "never"])
    assert not world.ledger.roles.by_name and "weights/ml" not in world.disk


def test_only_an_operator_changes_a_policy(world):
    def by_a_user(**config):
        call = decode(master.Call, tagged("UPDATE_ROLES", quota_configs=[{"role": "ml"} | config]))
        raising(world.master.operator_call, ANYONE.acls.caller("ann"), call)
        world.settle()

    update(world, policy={"budget": amounts(cpus=60)})
    by_a_user(limits=amounts(cpus=1), policy=plain(policy_of(world).to_wire()))
    assert world.ledger.roles.quotas["ml"].limits == {"cpus": 1000}
    with pytest.raises(Refusal, match="Only an operator"):
        by_a_user(policy={})


def test_the_period_begins_with_the_first_budget_and_goes_on_through_changes(world):
    start = world.master.now
    update(world, policy={"budget": amounts(cpus=60), "budget_start": 5})
    world.agents[0].disconnect()
    world.master.set_time(start + 31 * DAY)
    update(world, policy={"user_budget": amounts(cpus=90)})
    assert policy_of(world).budget_start == start
    update(world, policy={"user_budget": amounts(cpus=90), "budget_period_seconds": 7 * DAY})
    assert policy_of(world).period_start(world.master.now) == start + 30 * DAY


def test_a_framework_takes_only_roles_that_admit_its_owner(world):
    update(world, policy={"members": ["ann"]})
    assert "admits only its members" in subscribe(world, "bob", "ml/x").events[-1].error.message
    assert "only of 'ml'" in subscribe(world, "ann", "ml", "*").events[-1].error.message
    member = subscribe(world, "ann", "ml")
    assert member.amount("cpus") == 4
    with pytest.raises(Refusal, match="only of 'ml'"):
        member.call("UPDATE_FRAMEWORK", framework_info=member.info | {"roles": ["ml", "bio"]})
    assert world.framework("ml").stream.is_subscribed  # An operator's.


def test_a_framework_that_is_no_longer_admitted_keeps_its_tasks_and_gets_no_more(world):
    framework = subscribe(world, "ann", "ml")
    (task,) = framework.launch()
    update(world, policy={"members": ["@vision"]})
    world.master.set_groups({"ann": frozenset()})
    framework.call("REVIVE")
    framework.subscribe()
    world.advance(10)
    assert not framework.offers and framework.statuses[task].state == "TASK_RUNNING"
    call = decode(master.Call.Explain, {"framework_id": ident(framework.id), "request": want()})
    (reason,) = asyncio.run(explain.explain(world.view, call))["reasons"]
    assert reason.type == "NOT_A_MEMBER"
    world.master.set_groups({"ann": frozenset({"vision"})})
    world.advance(10)
    assert framework.amount("cpus") == 3


def test_a_frameworks_tasks_get_the_time_limit_and_no_longer_one(world):
    update(world, policy={"max_seconds": 60, "default_seconds": 10})
    framework = subscribe(world, "ann", "ml/dev")
    offer = framework.held()[0]
    small = scalars(cpus=0.5, mem=64)
    untimed, own, grouped, long = (
        framework.task(offer, small, **({"max_completion_time": duration(n)} if n else {}))
        for n in (None, 60, None, 61)
    )
    executor = {"type": "DEFAULT", "executor_id": ident("e")}
    executor["resources"] = scalars(cpus=0.5, mem=64, disk=1)
    executor["framework_id"] = ident(framework.id)
    framework.answer([offer], launch(untimed, own, long), launch_group(executor, grouped))
    launches = (messages.LaunchTasks, messages.LaunchGroup)
    infos = [i for o in world.agents[0].obeyed if isinstance(o, launches) for i in o.tasks]
    assert [info.max_completion_time.nanoseconds / 1e9 for info in infos] == [10, 60, 10]
    assert all(info.enforce_completion_time for info in infos)
    status = framework.statuses[long["name"]]
    assert status.state == "TASK_ERROR" and "maximum time in role 'ml' is 1m" in status.message

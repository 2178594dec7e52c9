"""How rules decide, and which files are refused."""

import json

import pytest

from runrig._internal.auth.acls import QUEUE_PRINCIPAL, document
from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import authorization
from runrig._internal.resources import NOTHING, from_wire
from runrig.wire import codec, mesos
from runrig.wire._redaction import without_secrets
from tests.support.builders import b64, reserved, scalar, task_info
from tests.support.secure import ANY, NONE, SELF, created_by, only

Operation = mesos.Offer.Operation


def acls(permissive=True, **rules):
    listed = {
        action: [{"principals": who, document.OBJECT_FIELD[action]: what} for who, what in pairs]
        for action, pairs in rules.items()
    }
    return document.parse(json.dumps({"permissive": permissive, **listed}))


@pytest.mark.parametrize("permissive", [True, False])
@pytest.mark.parametrize(
    ("queue_rules", "hidden"),
    [
        ([], "b c z"),
        ([(ANY, ANY)], ""),
        ([(ANY, only("b"))], "c z"),
        ([(NONE, only("b")), (ANY, ANY)], "b"),
        ([(only("b"), ANY)], "b c z"),
    ],
)
def test_only_a_rule_opens_the_queue(queue_rules, hidden, permissive):
    given = acls(permissive, view_tasks=[(ANY, only("d")), (ANY, NONE)], view_queue=queue_rules)
    kept = given.caller("a").others_kept_from("view_tasks", "view_queue")
    private = given.caller("a").others_kept_from("view_tasks")
    assert [user for user in "abcdz" if user in kept] == hidden.split()
    assert [user for user in "abcdz" if user in private] == ["b", "c", "z"]


def test_a_local_user_sees_the_queue_only_by_a_rule():
    for rules, is_hidden in (({}, True), ({"view_queue": [(ANY, ANY)]}, False)):
        caller = acls(**rules).local_user("a")
        assert ("b" in caller.others_kept_from("view_tasks", "view_queue")) == is_hidden
        assert "b" in caller.others_kept_from("view_tasks")


def message(kind, fields):
    return codec.decode(kind, json.dumps(fields).encode())


@pytest.mark.parametrize(
    ("rules", "permissive", "allowed"),
    [
        ([], True, "a:x a:y b:x b:y -:x"),
        ([], False, ""),
        ([(only("a"), only("x"))], False, "a:x"),
        ([(only("a"), only("x")), (only("a"), NONE)], True, "a:x b:x b:y -:x"),
        ([(only("a"), only("x")), (NONE, only("x"))], True, "a:x a:y b:y"),
        ([(NONE, only("x")), (only("a"), only("x"))], True, "a:y b:y"),
        ([(ANY, only("x"))], False, "a:x b:x -:x"),
        ([(only("a", "b"), ANY)], False, "a:x a:y b:x b:y"),
        ([(ANY, NONE)], True, ""),
    ],
)
def test_the_first_rule_that_matches_decides(rules, permissive, allowed):
    given = acls(permissive, run_tasks=rules)
    for case in ["a:x", "a:y", "b:x", "b:y", "-:x"]:
        caller = given.caller(None if case[0] == "-" else case[0])
        assert caller.may("run_tasks", case[2]) == (case in allowed), case
        assert not caller.may_all("run_tasks") or case in allowed


def test_a_percent_sign_stands_for_the_roles_beneath():
    caller = acls(False, view_roles=[(ANY, only("eng/%"))]).caller("a")
    roles = ["eng", "eng/web", "eng/web/blue", "engine/x", "x/eng/y"]
    assert [role for role in roles if caller.may("view_roles", role)] == roles[1:3]


def test_self_is_the_principals_own_name():
    given = acls(False, run_tasks=[(ANY, SELF)])
    assert given.caller("a").may("run_tasks", "a")
    assert not given.caller("a").may("run_tasks", "b")
    assert not given.caller(None).may("run_tasks", None)
    assert given.caller(QUEUE_PRINCIPAL).may("run_tasks", "b")


def test_an_operator_is_named_by_a_rule_unless_nobody_has_a_name():
    given = acls(teardown_frameworks=[(only("ops"), ANY), (ANY, SELF)])
    assert [given.caller(name).is_operator for name in ("ops", "bob")] == [True, False]
    assert [acls().caller(name).is_operator for name in (None, "bob")] == [True, False]


def test_the_shown_form_reads_back_the_same():
    given = acls(False, run_tasks=[(only("a", "b"), SELF), (NONE, ANY)])
    assert document.parse(document.show(given)) == given


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"run_task": []}', "did you mean run_tasks?"),
        ('{"run_tasks": [], "run_tasks": []}', "given twice"),
        ('{"run_tasks": {}}', "must be a list"),
        ('{"run_tasks": [{"principals": {}, "roles": {}}]}', "run_tasks[0]: a rule has exactly"),
        ('{"run_tasks": [{"principals": {"value": ["a"]}, "users": {}}]}', "principals must be"),
        ('{"run_tasks": [{"principals": {"values": "a"}, "users": {}}]}', "principals must be"),
        (
            '{"view_flags": [{"principals": {"type": "ANY"}, "flags": {"values": ["a"]}}]}',
            "ANY or NONE",
        ),
        (
            '{"get_endpoints": [{"principals": {"type": "ANY"}, "paths": {"values": ["/x"]}}]}',
            "not one of",
        ),
        ('{"run_tasks": [{"principals": {}, "users": {"type": "NONE"}}]}', "principals must be"),
        ('{"run_tasks": [{"principals": {"values": ["a "]}, "users": {}}]}', "with a space"),
        ('{"permissive": "no"}', "true or false"),
        ("[]", "write a JSON object"),
        ("{\n,}", "line 2"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_mistake_is_refused_by_name(text, cause):
    with pytest.raises(ValueError) as refusal:
        document.parse(text)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "fields",
    [
        {"command": {"value": "true"}},
        {"command": {"value": "true", "user": "root"}},
        {"command": {"user": "bob"}, "health_check": {"command": {"user": "root"}}},
        {"command": {"user": "bob"}, "check": {"command": {"command": {"user": "root"}}}},
        {"command": {"user": "bob"}, "executor": {"executor_id": {"value": "e"}}},
    ],
)
def test_no_way_of_naming_a_user_gets_past_run_tasks(fields):
    given = acls(False, run_tasks=[(ANY, SELF)])
    framework = mesos.FrameworkInfo("root", "f", principal="bob")
    own = message(mesos.TaskInfo, task_info("a", {"user": "bob"}))
    authorization.check_task(given, framework, own)
    with pytest.raises(Refusal, match="run_tasks for 'root'"):
        authorization.check_task(given, framework, message(mesos.TaskInfo, task_info("a") | fields))


def test_a_volumes_creator_is_taken_from_the_agent_and_not_from_the_call():
    disk = reserved(scalar("disk", 8))
    real, forged = (message(mesos.Resource, created_by(p, disk)) for p in ("alice", "bob"))
    given, total = acls(False, destroy_volumes=[(ANY, SELF)]), from_wire((real,))
    authorization.check_operation(given.caller("alice"), Operation.Destroy((real,)), total)
    with pytest.raises(Refusal, match="destroy_volumes for 'alice'"):
        authorization.check_operation(given.caller("bob"), Operation.Destroy((forged,)), total)


def test_moving_a_reservation_needs_leave_to_undo_the_old_one():
    old = message(mesos.Resource, reserved(scalar("cpus", 1), "a", principal="alice"))
    new = message(mesos.Resource, reserved(scalar("cpus", 1), "b", principal="bob"))
    bob = acls(False, reserve_resources=[(ANY, ANY)], unreserve_resources=[(ANY, SELF)]).caller(
        "bob"
    )
    authorization.check_operation(bob, Operation.Reserve((), (new,)), NOTHING)
    with pytest.raises(Refusal, match="unreserve_resources for 'alice'"):
        authorization.check_operation(bob, Operation.Reserve((old,), (new,)), NOTHING)


def test_secrets_are_blanked_wherever_a_message_holds_them():
    secret = {"type": "VALUE", "value": {"data": b64(b"hunter2")}}
    variables = [{"name": "KEY", "type": "SECRET", "secret": secret}]
    docker = {"name": "i", "config": secret, "credential": {"principal": "p", "secret": "hunter2"}}
    volumes = [
        {"mode": "RO", "container_path": "s", "source": {"type": "SECRET", "secret": secret}}
    ]
    container = {
        "type": "MESOS",
        "volumes": volumes,
        "mesos": {"image": {"type": "DOCKER", "docker": docker}},
    }
    task = task_info("a", {"environment": {"variables": variables}}, container=container)
    shown = codec.encode(without_secrets(message(mesos.TaskInfo, task))).decode()
    assert ("KEY" in shown, "hunter2" in shown, b64(b"hunter2") in shown) == (True, False, False)

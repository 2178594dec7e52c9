"""The ACLs that a new cluster starts with. No rule names a user, so adding one changes none."""

from typing import Any

from runrig._internal.auth.acls.actions import OBJECT_FIELD, Action

AGENT_PRINCIPAL = "runrig-agent"

Document = dict[str, Any]
_ANY, _NONE, _SELF = ({"type": name} for name in ("ANY", "NONE", "SELF"))
_AGENTS = {"values": [AGENT_PRINCIPAL]}

_FOR_EVERYONE: tuple[Action, ...] = (
    "register_frameworks",
    "view_frameworks",
    "view_queue",
    "view_roles",
    "get_quotas",
    "get_maintenance_schedules",
    "get_maintenance_statuses",
)
_FOR_OWNERS: tuple[Action, ...] = ("view_tasks", "view_executors", "teardown_frameworks")
_FOR_OPERATORS: tuple[Action, ...] = (
    *_FOR_OWNERS,
    "reserve_resources",
    "unreserve_resources",
    "create_volumes",
    "destroy_volumes",
    "resize_volumes",
    "update_weights",
    "update_quotas",
    "update_maintenance_schedules",
    "start_maintenances",
    "stop_maintenances",
    "drain_agents",
    "deactivate_agents",
    "reactivate_agents",
    "mark_agents_gone",
    "get_endpoints",
    "view_flags",
    "access_mesos_logs",
    "set_log_level",
)
_WAYS_TO_RUN_CODE: tuple[Action, ...] = (
    "launch_nested_containers_as_user",
    "launch_nested_containers_under_parent_with_user",
    "launch_nested_container_sessions_as_user",
    "launch_nested_container_sessions_under_parent_with_user",
    "attach_containers_input",
)


def for_masters(operator: str) -> Document:
    """Return the masters' ACLs.

    Users see the queue, and read and end only their own work. `operator` may do all.
    """
    document: Document = {"permissive": False}

    def add(actions: tuple[Action, ...], principals: Document, objects: Document) -> None:
        for action in actions:
            document.setdefault(action, []).append(_rule(action, principals, objects))

    add(("register_agents", "reserve_resources"), _AGENTS, _ANY)
    add(("register_frameworks", "run_tasks", "view_queue"), _AGENTS, _NONE)
    add(("run_tasks",), _ANY, _SELF)
    add(_FOR_EVERYONE, _ANY, _ANY)
    add(_FOR_OPERATORS, {"values": [operator]}, _ANY)
    add(_FOR_OWNERS, _ANY, _SELF)
    add(("get_endpoints",), _ANY, {"values": ["/metrics/snapshot"]})
    return document


def add_operator(document: Document, name: str) -> None:
    """Add `name` to the operators' rule for each action.

    That is the last rule which names some principals, for any object.
    """
    for action in _FOR_OPERATORS:
        rules = document.setdefault(action, [])
        named = [
            rule["principals"]["values"]
            for rule in rules
            if "values" in rule["principals"] and rule[OBJECT_FIELD[action]] == _ANY
            if rule["principals"] != _AGENTS
        ]
        if not named:
            rules.insert(0, _rule(action, {"values": [name]}, _ANY))
        elif name not in named[-1]:
            named[-1].append(name)


def for_agents() -> Document:
    """Return the agents' ACLs, which restrict only the ways to run code.

    Callers come through the master, so all but operators are confined to their own work already.
    """
    document: Document = {
        action: [_rule(action, _ANY, _SELF), _rule(action, _ANY, _NONE)]
        for action in _WAYS_TO_RUN_CODE
    }
    standalone: Action = "launch_standalone_containers"
    return {"permissive": True, **document, standalone: [_rule(standalone, _ANY, _NONE)]}


def _rule(action: Action, principals: Document, objects: Document) -> Document:
    return {"principals": principals, OBJECT_FIELD[action]: objects}

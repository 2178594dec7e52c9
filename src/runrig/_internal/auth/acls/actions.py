"""The actions that ACLs govern, named as in the file, and what each is done to."""

from typing import Literal

Action = Literal[
    "register_frameworks",
    "reserve_resources",
    "create_volumes",
    "resize_volumes",
    "update_weights",
    "get_quotas",
    "update_quotas",
    "view_roles",
    "run_tasks",
    "view_frameworks",
    "view_tasks",
    "view_queue",
    "view_executors",
    "view_containers",
    "access_sandboxes",
    "launch_nested_containers_as_user",
    "launch_nested_containers_under_parent_with_user",
    "launch_nested_container_sessions_as_user",
    "launch_nested_container_sessions_under_parent_with_user",
    "kill_nested_containers",
    "wait_nested_containers",
    "remove_nested_containers",
    "attach_containers_input",
    "attach_containers_output",
    "launch_standalone_containers",
    "kill_standalone_containers",
    "wait_standalone_containers",
    "remove_standalone_containers",
    "view_standalone_containers",
    "teardown_frameworks",
    "unreserve_resources",
    "destroy_volumes",
    "get_endpoints",
    "register_agents",
    "drain_agents",
    "deactivate_agents",
    "reactivate_agents",
    "mark_agents_gone",
    "get_maintenance_schedules",
    "update_maintenance_schedules",
    "get_maintenance_statuses",
    "start_maintenances",
    "stop_maintenances",
    "view_flags",
    "access_mesos_logs",
    "set_log_level",
    "prune_images",
]

_BY_OBJECT: dict[str, tuple[Action, ...]] = {
    "roles": (
        "register_frameworks",
        "reserve_resources",
        "create_volumes",
        "resize_volumes",
        "update_weights",
        "get_quotas",
        "update_quotas",
        "view_roles",
    ),
    "users": (
        "run_tasks",
        "view_frameworks",
        "view_tasks",
        "view_queue",
        "view_executors",
        "view_containers",
        "access_sandboxes",
        "launch_nested_containers_as_user",
        "launch_nested_containers_under_parent_with_user",
        "launch_nested_container_sessions_as_user",
        "launch_nested_container_sessions_under_parent_with_user",
        "kill_nested_containers",
        "wait_nested_containers",
        "remove_nested_containers",
        "attach_containers_input",
        "attach_containers_output",
        "launch_standalone_containers",
        "kill_standalone_containers",
        "wait_standalone_containers",
        "remove_standalone_containers",
        "view_standalone_containers",
    ),
    "framework_principals": ("teardown_frameworks",),
    "reserver_principals": ("unreserve_resources",),
    "creator_principals": ("destroy_volumes",),
    "paths": ("get_endpoints",),
    "agents": (
        "register_agents",
        "drain_agents",
        "deactivate_agents",
        "reactivate_agents",
        "mark_agents_gone",
    ),
    "machines": (
        "get_maintenance_schedules",
        "update_maintenance_schedules",
        "get_maintenance_statuses",
        "start_maintenances",
        "stop_maintenances",
    ),
    "flags": ("view_flags",),
    "logs": ("access_mesos_logs",),
    "level": ("set_log_level",),
    "images": ("prune_images",),
}
OBJECT_FIELD = {action: field for field, actions in _BY_OBJECT.items() for action in actions}

# Only a rule allows these, and `permissive` does not. Mesos has no such actions, so ACLs that were
# written for it, or for an earlier release, go on hiding what they hid.
NEEDS_A_RULE: frozenset[Action] = frozenset({"view_queue"})

# These are allowed on everything or on nothing, so a rule cannot list values.
INDIVISIBLE = frozenset(
    action
    for action, field in OBJECT_FIELD.items()
    if field in ("agents", "machines", "flags", "logs", "level", "images") or "standalone" in action
)

"""Checks of fields that several kinds of call have. Each raises `Refusal`, naming the field."""

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.resources import ResourceError, Resources, from_wire
from runrig._internal.resources.conversions import mount_problem
from runrig._internal.resources.names import role_problem
from runrig._internal.resources.wire_format import Messages
from runrig.wire import mesos


def is_listed(settings: MasterSettings, role: str) -> bool:
    """Return whether --roles allows the role."""
    return settings.roles is None or role == "*" or role in settings.roles


def check_role(settings: MasterSettings, role: str) -> None:
    if problem := role_problem(role):
        raise Refusal(problem)
    if not is_listed(settings, role):
        raise Refusal(f"role {role!r} is not in the master's --roles")


def check_duration(duration: mesos.DurationInfo | None, field: str) -> None:
    if duration and duration.nanoseconds < 0:
        raise Refusal(f"{field} must not be negative")


def check_allocation_role(resources: Messages, role: str, field: str) -> None:
    """Check that no resource is marked as allocated to another role than `role`."""
    for resource in resources:
        if (stamp := resource.allocation_info) and stamp.role not in (role, None):
            raise Refusal(
                f"{field}: allocation_info.role is {stamp.role!r}, but the offer is for {role!r}"
            )


def checked_resources(messages: Messages, role: str, field: str) -> Resources:
    """Return the resources that a framework asks for in `role`."""
    check_allocation_role(messages, role, field)
    try:
        resources = from_wire(messages)
    except ResourceError as error:
        raise Refusal(f"{field}: {error}") from None
    if resources.scalars.get("gpus", 0) % 1000:
        raise Refusal(f"{field}: gpus must be a whole number")
    if not resources.plain:
        for kind in resources:
            if kind.volume_id and (problem := mount_problem(kind)):
                raise Refusal(f"{field}: {problem}")
    return resources

"""Checking the operator API's calls about containers, and who makes them."""

from runrig._internal.agent.core.process_tree import ProcessTree
from runrig._internal.agent.core.requested import Requested
from runrig._internal.auth.acls import Caller
from runrig._internal.auth.acls.actions import Action
from runrig._internal.base.errors import Refusal
from runrig._internal.resources import ResourceError, from_wire
from runrig._internal.resources.names import id_problem
from runrig._internal.validation.command import check_command
from runrig._internal.validation.container import names_image
from runrig.wire import mesos
from runrig.wire.agent import Call

MAX_DEPTH = 8
MAX_NAME_BYTES = 200  # With those of its ancestors, since it names a cgroup.


def name_of(container_id: mesos.ContainerID, must_be_nested: bool = False) -> str:
    """PARENT.CHILD"""
    parts: list[str] = []
    level: mesos.ContainerID | None = container_id
    while level and len(parts) <= MAX_DEPTH:
        if problem := id_problem(level.value, "container_id"):
            raise Refusal(problem)
        if "." in level.value or " " in level.value:
            raise Refusal(f"container_id {level.value!r} contains a dot or a space")
        parts.insert(0, level.value)
        level = level.parent
    if len(parts) > MAX_DEPTH or len((name := ".".join(parts)).encode()) > MAX_NAME_BYTES:
        raise Refusal(f"container_id may have {MAX_DEPTH} levels and {MAX_NAME_BYTES} bytes in all")
    if must_be_nested and len(parts) == 1:
        raise Refusal("container_id.parent is missing")
    return name


def check_launch(call: Call.LaunchContainer, is_session: bool) -> None:
    container, parent = call.container, call.container_id.parent
    has_image = names_image(container)
    if call.command:
        check_command(call.command, "command", has_image=has_image)
    elif not has_image:
        raise Refusal("command is missing, and there is no image with an entrypoint")
    try:
        resources = from_wire(call.resources)
    except ResourceError as error:
        raise Refusal(f"resources: {error}") from None
    if not parent and any(kind.role or kind.volume_id for kind in resources):
        raise Refusal("A standalone container's resources must be unreserved, with no volume")
    for name, limit in (call.limits or {}).items():
        if name not in ("cpus", "mem") or not limit.value * 1000 >= resources.scalars.get(name, 1):
            raise Refusal("limits may have only cpus and mem, each at least its request")
    shares = container.linux_info.share_cgroups if container and container.linux_info else None
    if shares and not parent:
        raise Refusal("A standalone container cannot have share_cgroups")
    if parent and (parent.parent or is_session) and (shares is False or resources or call.limits):
        raise Refusal(
            "A session, or a container nested twice, can have no cgroups, resources or limits"
        )


def owner_of(container: ProcessTree) -> str | None:
    """The user of the executor that it is, or is nested in. None if it is standalone."""
    if isinstance(container, Requested):
        return container.request.owner
    return owner_of(container.parent) if container.parent else container.sandbox.user


def authorize(caller: Caller, container: ProcessTree, nested: Action, standalone: Action) -> None:
    """One that runs as another user than its executor needs the right for both."""
    if (owner := owner_of(container)) is None:
        caller.require(standalone)
        return
    caller.require_in(container.id.partition(".")[0], nested, owner)
    if container.sandbox.user != owner:
        caller.require(nested, container.sandbox.user)


def authorize_launch(
    caller: Caller, parent: ProcessTree | None, user: str, is_session: bool
) -> None:
    under: Action = "launch_nested_containers_under_parent_with_user"
    as_user: Action = "launch_nested_containers_as_user"
    if is_session:
        under = "launch_nested_container_sessions_under_parent_with_user"
        as_user = "launch_nested_container_sessions_as_user"
    if parent is None or (owner := owner_of(parent)) is None:
        caller.require("launch_standalone_containers")
        return
    authorize(caller, parent, under, "launch_standalone_containers")
    if user == owner:
        caller.require_in(parent.id.partition(".")[0], as_user, user)
    else:
        caller.require(as_user, user)

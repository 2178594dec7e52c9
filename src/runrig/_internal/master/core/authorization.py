"""Who may do what to frameworks, tasks, reservations and volumes. A check raises `Refusal`.

There are three kinds of caller. One who authenticated is held to the ACLs for their principal. An
anonymous framework is taken at its word, as in Mesos, and held to the ACLs for the principal that
it names. A local user, whom only the kernel named, is treated as anonymous and is also confined to
their own frameworks, and to tasks that run as themselves.
"""

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL, Acls, Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.state.records import Framework, is_queue, roles_of
from runrig._internal.resources import ResourceError, ResourceKind, Resources, from_wire
from runrig._internal.resources.conversions import is_reserved_for_volume
from runrig._internal.resources.kind import Reservations
from runrig._internal.resources.wire_format import Messages
from runrig.wire import mesos
from runrig.wire.master import Call

Operation = mesos.Offer.Operation


def local_user_of(caller: Caller) -> str:
    """Return the name of a local user, or "" for a caller who is trusted or has credentials."""
    return str(caller.principal) if caller.is_local else ""


def with_identity(caller: Caller, info: mesos.FrameworkInfo) -> mesos.FrameworkInfo:
    """Return the info with the caller's principal, or a local user's name as its default user."""
    if caller.authenticated is None:
        if info.principal == QUEUE_PRINCIPAL:
            raise Refusal(f"framework_info.principal: {QUEUE_PRINCIPAL} is the job queue's")
        return replace(info, user=info.user or local_user_of(caller))
    if info.principal not in (None, caller.principal):
        raise Refusal(f"framework_info.principal must be the caller's own, {caller.principal!r}")
    return replace(info, principal=caller.principal)


def check_sender(caller: Caller, framework: Framework) -> None:
    """Check that the caller may make calls for the framework."""
    if caller.is_local:
        check_owner(local_user_of(caller), framework)
    elif (principal := caller.principal) and principal != framework.info.principal:
        raise Refusal(f"The framework's principal is not {principal!r}, who sent this call")


def check_teardown(caller: Caller, framework: Framework) -> None:
    """Check that the caller may remove the framework through the operator API."""
    if caller.is_local:
        check_owner(local_user_of(caller), framework)
        caller = caller.acls.caller(None)
    caller.require("teardown_frameworks", framework.info.principal)


def check_framework(acls: Acls, caller: Caller, info: mesos.FrameworkInfo) -> None:
    """Check that the caller may have a framework with this user and these roles."""
    if caller.is_local:
        _confined(caller.principal).require("run_tasks", info.user)
    if caller.authenticated is None:
        caller = acls.caller(info.principal)
    check_roles(caller, info)


def check_roles(caller: Caller, info: mesos.FrameworkInfo) -> None:
    """Check the right to register in each of the roles, or in some role if there are none."""
    if not (roles := roles_of(info)) and not caller.may_some("register_frameworks"):
        caller.require("register_frameworks")
    for role in roles:
        caller.require("register_frameworks", role)


def check_task(
    acls: Acls,
    framework: mesos.FrameworkInfo,
    task: mesos.TaskInfo,
    group_executor: mesos.ExecutorInfo | None = None,
    local_user: str | None = None,
) -> None:
    """Check that the framework may run the task. `local_user` is as in `Framework`."""
    executor = group_executor or task.executor
    if local_user:
        caller = _confined(local_user)
        _check_users(caller, framework, task, executor)
        _check_volumes(caller, (*task.resources, *(executor.resources if executor else ())))
    if not acls.permissive or "run_tasks" in acls.rules:
        _check_users(acls.caller(framework.principal), framework, task, executor)


def check_owner(local_user: str, framework: Framework) -> None:
    """Check that a local user may drive, take over or end the framework."""
    if framework.local_user is not None:
        is_own = framework.local_user == local_user
    else:  # Nothing says who subscribed it, so it is theirs if all of it runs as them.
        commands = (each.info.command for each in framework.executors)
        users = {task.message.user for task in framework.tasks.values()}
        users |= {task.user for task in framework.unreachable_tasks.values()}
        users |= {command.user for command in commands if command}
        is_own = framework.info.user == local_user and users <= {None, "", local_user}
    if not is_own or is_queue(framework.info):
        raise _confined(local_user).lacking_trust("act on another user's framework")


def check_frameworks_operation(
    acls: Acls, framework: Framework, body: object, total: Resources
) -> None:
    """Check a framework's operation, for its local user and for its principal."""
    if framework.local_user:
        check_operation(_confined(framework.local_user), body, total)
    check_operation(acls.caller(framework.info.principal), body, total)


def _confined(user: str | None) -> Caller:
    """Return a local user's caller, without ACLs: those apply to the framework's principal."""
    return ANYONE.acls.local_user(user)


def _check_volumes(caller: Caller, resources: Messages) -> None:
    """Refuse a local user any volume but those of `runrig volume create`.

    An agent gives a framework's volume to any framework, and a local user can have made none.
    """
    for kind in _kinds(tuple(each for each in resources if each.disk and each.disk.persistence)):
        if not is_reserved_for_volume(kind, str(kind.volume_id)):
            raise caller.lacking_trust(
                f"give a framework the volume {kind.volume_id!r},"
                " which `runrig volume create` did not reserve"
            )


def _check_users(
    caller: Caller,
    framework: mesos.FrameworkInfo,
    task: mesos.TaskInfo,
    executor: mesos.ExecutorInfo | None,
) -> None:
    """Check every user that the task names, so that none can hide behind another."""
    main = executor.command if executor else task.command
    check = task.check and task.check.command and task.check.command.command
    others = (task.command, check, task.health_check and task.health_check.command)
    # With no user at all, an agent would run it as its own.
    caller.require("run_tasks", (main and main.user) or framework.user or "root")
    for command in others:
        if command and command.user:
            caller.require("run_tasks", command.user)


def check_operation(caller: Caller, body: object, total: Resources) -> None:
    """Check the body of a framework's operation or an operator's call, on an agent with `total`."""
    match body:
        case Operation.Reserve() | Call.ReserveResources():
            _check_reserve(caller, body.source, body.resources)
        case Operation.Unreserve() | Call.UnreserveResources():
            for kind in _kinds(body.resources):
                reserver = kind.reservations[-1].principal if kind.reservations else None
                caller.require("unreserve_resources", reserver)
        case Operation.Create() | Call.CreateVolumes():
            for kind in _kinds(body.volumes):
                if kind.volume_id:
                    _check_own_principal(caller, _creator(kind), "disk.persistence.principal")
                caller.require("create_volumes", kind.role or "*")
        case Operation.Destroy() | Call.DestroyVolumes():
            # A volume is found by its id, so the creator that the call names proves nothing.
            real = {kind.identity(): kind for kind in total if kind.volume_id}
            for kind in _kinds(body.volumes):
                caller.require("destroy_volumes", _creator(real.get(kind.identity(), kind)))
        case (
            Operation.GrowVolume()
            | Operation.ShrinkVolume()
            | Call.GrowVolume()
            | Call.ShrinkVolume()
        ):
            for kind in _kinds((body.volume,)):
                caller.require("resize_volumes", kind.role or "*")
        case _:
            raise AssertionError(f"no ACL governs {type(body).__name__}")


def check_static_reservations(caller: Caller, info: mesos.AgentInfo) -> None:
    """Check that an agent's principal may reserve for each role that its flags name."""
    for kind in _kinds(info.resources):
        if kind.role:
            caller.require("reserve_resources", kind.role)


def _check_reserve(caller: Caller, source: Messages, resources: Messages) -> None:
    """Check each reservation that is put on, and each that is taken off a `source` first."""
    sources = {kind.reservations for kind in _kinds(source)}
    for after in {kind.reservations: None for kind in _kinds(resources)}:
        for before in sources or [after[:-1]]:
            shared = _shared_depth(before, after)
            for added in after[shared:]:
                _check_own_principal(caller, added.principal, "the reservation's principal")
                caller.require("reserve_resources", added.role)
            for removed in before[shared:]:
                caller.require("unreserve_resources", removed.principal)


def _shared_depth(one: Reservations, other: Reservations) -> int:
    """Return how many reservations both stacks begin with."""
    differences = (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _check_own_principal(caller: Caller, principal: str | None, field: str) -> None:
    if caller.authenticated is not None and principal != caller.principal:
        raise Refusal(f"{field} must be {caller.principal!r}")


def _creator(kind: ResourceKind) -> str | None:
    return kind.disk.persistence.principal if kind.disk and kind.disk.persistence else None


def _kinds(messages: Messages) -> list[ResourceKind]:
    """Parse resources one by one, since a sum could merge what differs only in its principal."""
    try:
        return [kind for message in messages for kind in from_wire((message,))]
    except ResourceError as error:
        raise Refusal(f"resources: {error}") from None

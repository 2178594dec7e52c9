"""The ACLs that govern frameworks, tasks, reservations and volumes."""

from runrig._internal.auth.acls import ANYONE, Acls, Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.records import Framework, is_queue, roles_of
from runrig._internal.resources import ResourceError, ResourceKind, Resources, from_wire
from runrig._internal.resources.conversions import is_reserved_for_volume
from runrig._internal.resources.kind import Reservations
from runrig._internal.resources.wire_format import Messages
from runrig.wire import mesos
from runrig.wire.master import Call

Operation = mesos.Offer.Operation


def check_roles(caller: Caller, info: mesos.FrameworkInfo) -> None:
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
    """`local_user` is the ordinary user who subscribed the framework, without credentials."""
    executor = group_executor or task.executor
    if local_user:
        caller = _local(local_user)
        _check_users(caller, framework, task, executor)
        _check_volumes(caller, (*task.resources, *(executor.resources if executor else ())))
    if not acls.permissive or "run_tasks" in acls.rules:
        _check_users(acls.caller(framework.principal), framework, task, executor)


def check_owner(local_user: str, framework: Framework) -> None:
    """That an ordinary user may drive, take over or end it."""
    if framework.local_user is not None:
        is_own = framework.local_user == local_user
    else:  # Nothing says who subscribed it, so it is theirs if all of it runs as them.
        commands = (each.info.command for each in framework.executors)
        users = {task.message.user for task in framework.tasks.values()}
        users |= {task.user for task in framework.unreachable_tasks.values()}
        users |= {command.user for command in commands if command}
        is_own = framework.info.user == local_user and users <= {None, "", local_user}
    if not is_own or is_queue(framework.info):
        raise _local(local_user).lacking_trust("act on another user's framework")


def check_frameworks_operation(
    acls: Acls, framework: Framework, body: object, total: Resources
) -> None:
    if framework.local_user:
        check_operation(_local(framework.local_user), body, total)
    check_operation(acls.caller(framework.info.principal), body, total)


def _local(user: str) -> Caller:
    """Only confined. The ACLs go by the principal that the framework names."""
    return ANYONE.acls.local_user(user)


def _check_volumes(caller: Caller, resources: Messages) -> None:
    """An agent gives a framework's volume to any framework, and a local user can have made none."""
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
    """Each user that the task names needs leave, so that none can hide behind another."""
    main = executor.command if executor else task.command
    check = task.check and task.check.command and task.check.command.command
    others = (task.command, check, task.health_check and task.health_check.command)
    # With no user at all, an agent would run it as its own.
    caller.require("run_tasks", (main and main.user) or framework.user or "root")
    for command in others:
        if command and command.user:
            caller.require("run_tasks", command.user)


def check_operation(caller: Caller, body: object, total: Resources) -> None:
    """`body` is that of a framework's operation or an operator's call. The agent has `total`."""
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
                    _check_signed(caller, _creator(kind), "disk.persistence.principal")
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
    for kind in _kinds(info.resources):
        if kind.role:
            caller.require("reserve_resources", kind.role)


def _check_reserve(caller: Caller, source: Messages, resources: Messages) -> None:
    """With a source, reservations are taken off down to what both share, and others put on."""
    sources = {kind.reservations for kind in _kinds(source)}
    for after in {kind.reservations: None for kind in _kinds(resources)}:
        for before in sources or [after[:-1]]:
            shared = _shared_depth(before, after)
            for added in after[shared:]:
                _check_signed(caller, added.principal, "the reservation's principal")
                caller.require("reserve_resources", added.role)
            for removed in before[shared:]:
                caller.require("unreserve_resources", removed.principal)


def _shared_depth(one: Reservations, other: Reservations) -> int:
    differences = (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _check_signed(caller: Caller, principal: str | None, field: str) -> None:
    if caller.authenticated is not None and principal != caller.principal:
        raise Refusal(f"{field} must be {caller.principal!r}")


def _creator(kind: ResourceKind) -> str | None:
    return kind.disk.persistence.principal if kind.disk and kind.disk.persistence else None


def _kinds(messages: Messages) -> list[ResourceKind]:
    """One at a time, since a sum could merge what differs only in its principal."""
    try:
        return [kind for message in messages for kind in from_wire((message,))]
    except ResourceError as error:
        raise Refusal(f"resources: {error}") from None

"""The calls of a subscribed framework that take effect at once."""

from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import (
    demand,
    inverse_offers,
    offers,
    operations,
    reconciliation,
    tasks,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.effects import SchedulerSession
from runrig._internal.master.core.records import Framework
from runrig._internal.master.core.task_validation import check_duration
from runrig._internal.net.link import messages
from runrig._internal.scheduling.model import FrameworkRole
from runrig.wire.scheduler import Call

_log = Logger(__name__)


def caller(cluster: Cluster, call: Call, stream: SchedulerSession | None) -> Framework:
    framework_id = required(call.framework_id, "framework_id").value
    if (framework := cluster.frameworks.get(framework_id)) is None:
        raise Refusal(f"framework_id: no framework has the id {framework_id[:300]!r}")
    if framework.stream is None:
        raise Refusal("The framework is not subscribed", ErrorCode.FORBIDDEN)
    if stream != framework.stream:
        raise Refusal("The header Mesos-Stream-Id must be that of the latest SUBSCRIBE's answer")
    return framework


def perform(cluster: Cluster, framework: Framework, call: Call) -> None:
    framework.tally.calls[call.type] += 1
    match call.type:
        case "ACKNOWLEDGE":
            _acknowledge(cluster, framework, required(call.acknowledge, "acknowledge"))
        case "ACCEPT":
            offers.accept(cluster, framework, required(call.accept, "accept"))
        case "DECLINE":
            offers.decline(cluster, framework, required(call.decline, "decline"))
        case "REVIVE":
            _revive(cluster, framework, call.revive or Call.Revive())
        case "SUPPRESS":
            _suppress(cluster, framework, call.suppress or Call.Suppress())
        case "UNSUPPRESS":
            for framework_role in _framework_roles(
                cluster, framework, (call.unsuppress or Call.Unsuppress()).roles
            ):
                cluster.allocator.unsuppress(framework_role)
        case "CLEAR_FILTER":
            _clear_filter(cluster, framework, call.clear_filter or Call.ClearFilter())
        case "KILL":
            _kill(cluster, framework, required(call.kill, "kill"))
        case "RECONCILE":
            asked = required(call.reconcile, "reconcile").tasks
            reconciliation.reconcile_tasks(cluster, framework, asked)
        case "RECONCILE_OPERATIONS":
            named = required(call.reconcile_operations, "reconcile_operations").operations
            reconciliation.reconcile_operations(cluster, framework, named)
        case "ACKNOWLEDGE_OPERATION_STATUS":
            status = required(call.acknowledge_operation_status, "acknowledge_operation_status")
            _check_uuid(status.uuid, "acknowledge_operation_status.uuid")
            required(status.agent_id, "acknowledge_operation_status.agent_id")
            operations.acknowledge(cluster, framework, status)
        case "ACCEPT_INVERSE_OFFERS":
            accepted = required(call.accept_inverse_offers, "accept_inverse_offers")
            inverse_offers.answer(cluster, framework, accepted)
        case "DECLINE_INVERSE_OFFERS":
            declined = required(call.decline_inverse_offers, "decline_inverse_offers")
            inverse_offers.answer(cluster, framework, declined)
        case "MESSAGE":
            message = required(call.message, "message")
            order = messages.ExecutorMessage(framework.id, message.executor_id.value, message.data)
            _order(cluster, message.agent_id.value, order)
        case "SHUTDOWN":
            shutdown = required(call.shutdown, "shutdown")
            _order(
                cluster,
                shutdown.agent_id.value,
                messages.ShutdownExecutor(framework.id, shutdown.executor_id.value),
            )
        case "REQUEST":
            demand.restate(cluster, framework, (call.request or Call.Request()).requests)
        case _:
            raise Refusal("The call needs a known type", ErrorCode.UNSUPPORTED)


def _acknowledge(cluster: Cluster, framework: Framework, first: Call.Acknowledge) -> None:
    _check_uuid(first.uuid, "acknowledge.uuid")
    for other in first.others:
        _check_uuid(other.uuid, "acknowledge.others.uuid")
        if other.others:
            raise Refusal("acknowledge.others cannot have others of their own")
    for receipt in (first, *first.others):
        tasks.acknowledge(cluster, framework, receipt)


def _check_uuid(uuid: bytes, field: str) -> None:
    if len(uuid) != 16:
        raise Refusal(f"{field} must have 16 bytes, not {len(uuid)}")


def _order(cluster: Cluster, agent_id: str, order: messages.ToAgent) -> None:
    if agent := cluster.agents.get(agent_id):
        cluster.outbox.order(agent, order)


def _framework_roles(
    cluster: Cluster, framework: Framework, roles: tuple[str, ...]
) -> list[FrameworkRole]:
    """With no roles named, all."""
    subscribed = cluster.allocator.subscribed(framework.id)
    for role in roles:
        if role not in subscribed:
            raise Refusal(f"roles: the framework is not subscribed to {role[:300]!r}")
    return [subscribed[role] for role in dict.fromkeys(roles or subscribed)]


def _framework_roles_or_none(
    cluster: Cluster, framework: Framework, roles: tuple[str, ...]
) -> list[FrameworkRole]:
    """Mesos drops such a call, but answers 202 all the same."""
    try:
        return _framework_roles(cluster, framework, roles)
    except Refusal as refusal:
        _log.warning(
            "Dropping a call of framework {framework_id}: {}", refusal, framework_id=framework.id
        )
        return []


def _suppress(cluster: Cluster, framework: Framework, call: Call.Suppress) -> None:
    for framework_role in _framework_roles_or_none(cluster, framework, call.roles):
        cluster.allocator.suppress(framework_role)


def _revive(cluster: Cluster, framework: Framework, call: Call.Revive) -> None:
    framework_roles = _framework_roles_or_none(cluster, framework, call.roles)
    for framework_role in framework_roles:
        cluster.allocator.forget_declines(framework_role)
        cluster.allocator.clear_filters(framework_role)
        cluster.allocator.unsuppress(framework_role)
    if framework_roles:
        inverse_offers.clear_filters(cluster, framework)


def _clear_filter(cluster: Cluster, framework: Framework, call: Call.ClearFilter) -> None:
    agents = [cluster.agents[name.value] for name in call.agent_ids if name.value in cluster.agents]
    ledgers = [agent.ledger for agent in agents] if call.agent_ids else None
    for framework_role in _framework_roles(cluster, framework, call.roles):
        cluster.allocator.clear_filters(framework_role, ledgers)
    inverse_offers.clear_filters(cluster, framework, agents if call.agent_ids else None)


def _kill(cluster: Cluster, framework: Framework, call: Call.Kill) -> None:
    if call.kill_policy:
        check_duration(call.kill_policy.grace_period, "kill.kill_policy.grace_period")
    if (task := framework.tasks.get(call.task_id.value)) is None:
        unknown = Call.Reconcile.Task(call.task_id, call.agent_id)
        reconciliation.reconcile_tasks(cluster, framework, [unknown])
    elif call.agent_id and call.agent_id.value != task.agent.id:
        _log.warning("Dropping a KILL of {!r}, which is on another agent", call.task_id.value)
    else:
        tasks.kill(cluster, task, call.kill_policy)

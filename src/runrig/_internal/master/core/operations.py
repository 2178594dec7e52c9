"""Reservations and volumes: changing what an agent has, and following the change to its end."""

import uuid

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.conditions import NOT_UPGRADED
from runrig._internal.master.core.records import Agent, Answer, Framework, Operation
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceError, unshared
from runrig._internal.resources.conversions import RESIZES, Conversion, conversion_of
from runrig.wire import mesos
from runrig.wire.scheduler import Call
from runrig.wire.states import TERMINAL_OPERATION_STATES


def checked_conversion(
    cluster: Cluster, agent: Agent, operation: mesos.Offer.Operation
) -> Conversion:
    try:
        conversion = conversion_of(operation, agent.ledger.total)
    except ResourceError as error:
        raise Refusal(f"{operation.type or 'operation'}: {error}") from None
    for kind in conversion.after if operation.type == "RESERVE" else ():
        if kind.role and cluster.config.roles is not None and kind.role not in cluster.config.roles:
            raise Refusal(f"RESERVE: the role {kind.role!r} is not in the master's --roles")
    if operation.create and operation.create.ownership and agent.condition == NOT_UPGRADED:
        raise Refusal("CREATE: the agent is too old to keep a volume's owner; upgrade it")
    for kind in conversion.before if operation.type == "DESTROY" else ():
        if kind not in agent.ledger.total:
            raise Refusal(f"DESTROY: the agent has no volume {kind.volume_id!r} like {kind}")
        if any(
            kind in held for held in (*agent.ledger.allocated.values(), *agent.leaving.values())
        ):
            raise Refusal(f"DESTROY: the volume {kind.volume_id!r} is in use")
    return conversion


def apply(
    cluster: Cluster,
    agent: Agent,
    info: mesos.Offer.Operation,
    conversion: Conversion,
    framework: Framework | None = None,
    answer: Answer | None = None,
) -> None:
    """What the conversion uses up must be available."""
    shared = [kind for kind in conversion.before if kind.shared]
    for offer in list(agent.ledger.offers) if shared else ():
        if any(kind in offer.resources for kind in shared):
            cluster.rescind(offer)
    name = f"{cluster.info.id}/{cluster.next_serial('operation')}"
    pending = mesos.OperationStatus("OPERATION_PENDING", info.id, agent_id=agent.info.id)
    message = mesos.Operation(
        info,
        pending,
        mesos.UUID(uuid.uuid5(uuid.NAMESPACE_OID, name).bytes),
        framework_id=framework.info.id if framework else None,
        agent_id=agent.info.id,
    )
    operation = Operation(message, framework, agent, answer=answer)
    if info.type in RESIZES:
        operation.withheld = conversion
        cluster.allocator.withhold(agent.ledger, conversion.before)
    else:
        cluster.allocator.convert(agent.ledger, conversion)
    add(operation)
    cluster.outbox.changes.agents[agent.id] = None
    order = messages.ApplyOperation(message.uuid.value, info, framework.id if framework else None)
    cluster.outbox.order(agent, order)


def apply_for_operator(
    cluster: Cluster, agent_id: str, info: mesos.Offer.Operation, answer: Answer
) -> None:
    """Answers once the agent has the change on disk."""
    if (agent := cluster.agents.get(agent_id)) is None:
        raise Refusal(f"agent_id: no agent has the id {agent_id!r}")
    conversion, ledger = checked_conversion(cluster, agent, info), agent.ledger
    if agent.link is None:
        raise Refusal(
            f"The agent {agent.id} is disconnected, so nothing was changed", ErrorCode.UNAVAILABLE
        )
    missing = conversion.before.without(ledger.available).without(ledger.shared)
    in_the_way = []
    for offer in ledger.offers:
        if (less := missing.without(unshared(offer.resources))) != missing:
            in_the_way.append(offer)
            missing = less
    if missing:
        cause = "is in use on" if ledger.total.contains(conversion.before) else "is missing from"
        raise Refusal(
            f"{info.type}: {missing} {cause} the agent, which has {ledger.total}",
            ErrorCode.CONFLICT,
        )
    for offer in in_the_way:
        cluster.rescind(offer)
    apply(cluster, agent, info, conversion, answer=answer)


def add(operation: Operation) -> None:
    message = operation.message
    operation.agent.operations[message.uuid.value] = operation
    if operation.framework and message.info.id:
        operation.framework.operations.setdefault(message.info.id.value, operation)


def receive_update(cluster: Cluster, agent: Agent, update: messages.OperationUpdate) -> None:
    status = update.status
    operation = agent.operations.get(update.uuid)
    if operation:
        _settle(cluster, operation, status)
    if operation and operation.framework and status.uuid:
        cluster.outbox.tell_operation_status(operation.framework, status)
        return
    if status.uuid:
        cluster.outbox.order(agent, messages.AcknowledgeOperation(update.uuid))
    if operation:
        forget(cluster, operation)


def _settle(cluster: Cluster, operation: Operation, status: mesos.OperationStatus) -> None:
    operation.message = replace(operation.message, latest_status=status, statuses=(status,))
    finished = status.state == "OPERATION_FINISHED"
    if conversion := operation.withheld:
        stop_withholding(cluster, operation)
        if finished:
            cluster.allocator.convert(operation.agent.ledger, conversion)
    _answer(
        operation, None if finished else Refusal(status.message or status.state, ErrorCode.CONFLICT)
    )


def stop_withholding(cluster: Cluster, operation: Operation) -> None:
    if operation.withheld:
        cluster.allocator.stop_withholding(operation.agent.ledger, operation.withheld.before)
        operation.withheld = None


def acknowledge(
    cluster: Cluster, framework: Framework, call: Call.AcknowledgeOperationStatus
) -> None:
    operation = framework.operations.get(call.operation_id.value)
    acknowledged = mesos.UUID(call.uuid)
    if (
        operation
        and operation.message.latest_status.uuid == acknowledged
        and operation.agent.link is not None
    ):
        _release(cluster, operation)


def disown(cluster: Cluster, operation: Operation) -> None:
    """Its framework is gone, so the master acknowledges in its place."""
    if operation.message.latest_status.uuid:
        _release(cluster, operation)
    operation.framework = None


def _release(cluster: Cluster, operation: Operation) -> None:
    cluster.outbox.order(
        operation.agent, messages.AcknowledgeOperation(operation.message.uuid.value)
    )
    forget(cluster, operation)


def lose_contact(agent: Agent) -> None:
    for operation in agent.operations.values():
        _answer(
            operation,
            Refusal(
                f"The agent {agent.id} was lost, so the outcome is unknown", ErrorCode.UNAVAILABLE
            ),
        )


def give_up(cluster: Cluster, operation: Operation, state: mesos.OperationState, text: str) -> None:
    message = operation.message
    if operation.framework and message.info.id:
        status = mesos.OperationStatus(state, message.info.id, text, agent_id=message.agent_id)
        if message.latest_status.state in TERMINAL_OPERATION_STATES:
            status = replace(message.latest_status, uuid=None)
        cluster.outbox.tell_operation_status(operation.framework, status)
    forget(cluster, operation)


def forget(cluster: Cluster, operation: Operation) -> None:
    message, framework = operation.message, operation.framework
    stop_withholding(cluster, operation)
    del operation.agent.operations[message.uuid.value]
    if (
        framework
        and message.info.id
        and framework.operations.get(message.info.id.value) is operation
    ):
        del framework.operations[message.info.id.value]
    cluster.workload_changed(operation.agent)


def _answer(operation: Operation, refusal: Refusal | None) -> None:
    if answer := operation.answer:
        operation.answer = None
        answer(refusal)

"""Reservations and volumes: changing what an agent has, and following the change to its end.

An operation counts at once in the master's ledger, and the agent is then told to apply it. Only a
resize can fail there, so that alone is withheld from offers until the agent has confirmed it.
"""

import uuid

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent, Framework, Operation
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceError, unshared
from runrig._internal.resources.conversions import RESIZES, Conversion, conversion_of
from runrig._internal.scheduling.allocator import Allocator
from runrig.wire import mesos
from runrig.wire.scheduler import Call
from runrig.wire.states import TERMINAL_OPERATION_STATES

# The condition that the master gives an agent which does not say that it runs jobs.
NOT_UPGRADED = messages.AgentCondition("it runs an earlier release, and must be upgraded")


class Operations:
    """Owns the operations of every agent and framework."""

    def __init__(self, context: Context, allocator: Allocator, offers: Offers) -> None:
        self._context = context
        self._allocator = allocator
        self._offers = offers

    def checked_conversion(self, agent: Agent, operation: mesos.Offer.Operation) -> Conversion:
        """Return what the operation would turn into what on the agent, or raise `Refusal`."""
        try:
            conversion = conversion_of(operation, agent.ledger.total)
        except ResourceError as error:
            raise Refusal(f"{operation.type or 'operation'}: {error}") from None
        if operation.type == "RESERVE" and (roles := self._context.settings.roles) is not None:
            for kind in conversion.after:
                if kind.role and kind.role not in roles:
                    raise Refusal(f"RESERVE: the role {kind.role!r} is not in the master's --roles")
        if operation.create and operation.create.ownership and agent.condition == NOT_UPGRADED:
            raise Refusal("CREATE: the agent is too old to keep a volume's owner; upgrade it")
        if operation.type == "DESTROY":
            in_use = (*agent.ledger.allocated.values(), *agent.terminating.values())
            for kind in conversion.before:
                if kind not in agent.ledger.total:
                    raise Refusal(
                        f"DESTROY: the agent has no volume {kind.volume_id!r} like {kind}"
                    )
                if any(kind in held for held in in_use):
                    raise Refusal(f"DESTROY: the volume {kind.volume_id!r} is in use")
        return conversion

    def apply(
        self,
        agent: Agent,
        info: mesos.Offer.Operation,
        conversion: Conversion,
        framework: Framework | None = None,
        answer: Answer | None = None,
    ) -> None:
        """Apply an operation, and send it to the agent. What it uses up must be available."""
        context = self._context
        if shared := [kind for kind in conversion.before if kind.shared]:
            for offer in list(agent.ledger.offers):
                if any(kind in offer.resources for kind in shared):
                    self._offers.rescind(offer)
        name = f"{context.info.id}/{context.next_serial('operation')}"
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
            self._allocator.withhold(agent.ledger, conversion.before)
        else:
            self.convert(agent, conversion)
        self.add(operation)
        framework_id = framework.id if framework else None
        context.order(agent, messages.ApplyOperation(message.uuid.value, info, framework_id))

    def apply_for_operator(self, agent: Agent, info: mesos.Offer.Operation, answer: Answer) -> None:
        """Apply an operation, rescinding offers in its way. Answer once the agent has stored it."""
        conversion, ledger = self.checked_conversion(agent, info), agent.ledger
        if agent.link is None:
            text = f"The agent {agent.id} is disconnected, so nothing was changed"
            raise Refusal(text, ErrorCode.UNAVAILABLE)
        missing = conversion.before.without(ledger.available).without(ledger.shared)
        in_the_way = []
        for offer in ledger.offers:
            if (less := missing.without(unshared(offer.resources))) != missing:
                in_the_way.append(offer)
                missing = less
        if missing:
            cause = (
                "is in use on" if ledger.total.contains(conversion.before) else "is missing from"
            )
            text = f"{info.type}: {missing} {cause} the agent, which has {ledger.total}"
            raise Refusal(text, ErrorCode.CONFLICT)
        for offer in in_the_way:
            self._offers.rescind(offer)
        self.apply(agent, info, conversion, answer=answer)

    def convert(self, agent: Agent, conversion: Conversion) -> None:
        """Change the agent's total resources."""
        self._allocator.convert(agent.ledger, conversion)
        self._context.outbox.changes.agents[agent.id] = None

    def add(self, operation: Operation) -> None:
        """List an operation with its agent and framework."""
        message = operation.message
        operation.agent.operations[message.uuid.value] = operation
        if operation.framework and message.info.id:
            operation.framework.operations.setdefault(message.info.id.value, operation)

    def receive_update(self, agent: Agent, update: messages.OperationUpdate) -> None:
        """Record an operation's outcome, and pass it to the framework or acknowledge it."""
        status = update.status
        operation = agent.operations.get(update.uuid)
        if operation:
            self._settle(operation, status)
        if operation and operation.framework and status.uuid:
            self._context.tell_operation_status(operation.framework, status)
            return
        if status.uuid:
            self._context.order(agent, messages.AcknowledgeOperation(update.uuid))
        if operation:
            self.forget(operation)

    def _settle(self, operation: Operation, status: mesos.OperationStatus) -> None:
        operation.message = replace(operation.message, latest_status=status, statuses=(status,))
        finished = status.state == "OPERATION_FINISHED"
        if conversion := operation.withheld:
            self._stop_withholding(operation)
            if finished:
                self.convert(operation.agent, conversion)
        failure = None if finished else Refusal(status.message or status.state, ErrorCode.CONFLICT)
        _answer_operator(operation, failure)

    def _stop_withholding(self, operation: Operation) -> None:
        if operation.withheld:
            self._allocator.stop_withholding(operation.agent.ledger, operation.withheld.before)
            operation.withheld = None

    def acknowledge(self, framework: Framework, call: Call.AcknowledgeOperationStatus) -> None:
        operation = framework.operations.get(call.operation_id.value)
        if (
            operation
            and operation.message.latest_status.uuid == mesos.UUID(call.uuid)
            and operation.agent.link is not None
        ):
            self._acknowledge_to_agent(operation)

    def _acknowledge_to_agent(self, operation: Operation) -> None:
        order = messages.AcknowledgeOperation(operation.message.uuid.value)
        self._context.order(operation.agent, order)
        self.forget(operation)

    def orphan(self, framework: Framework) -> None:
        """Take over a removed framework's operations. The master acknowledges in its place."""
        for operation in list(framework.operations.values()):
            if operation.message.latest_status.uuid:
                self._acknowledge_to_agent(operation)
            operation.framework = None
        framework.operations.clear()

    def agent_disconnected(self, agent: Agent) -> None:
        """Tell the operators who wait for the agent that no answer will come."""
        for operation in agent.operations.values():
            text = f"The agent {agent.id} was lost, so the outcome is unknown"
            _answer_operator(operation, Refusal(text, ErrorCode.UNAVAILABLE))

    def give_up(self, operation: Operation, state: mesos.OperationState, text: str) -> None:
        """End an operation on which its agent will not report. A known outcome is kept."""
        message = operation.message
        if operation.framework and message.info.id:
            status = mesos.OperationStatus(state, message.info.id, text, agent_id=message.agent_id)
            if message.latest_status.state in TERMINAL_OPERATION_STATES:
                status = replace(message.latest_status, uuid=None)
            self._context.tell_operation_status(operation.framework, status)
        self.forget(operation)

    def forget(self, operation: Operation) -> None:
        message, framework = operation.message, operation.framework
        self._stop_withholding(operation)
        del operation.agent.operations[message.uuid.value]
        if (
            framework
            and message.info.id
            and framework.operations.get(message.info.id.value) is operation
        ):
            del framework.operations[message.info.id.value]
        self._offers.workload_changed(operation.agent)


def _answer_operator(operation: Operation, refusal: Refusal | None) -> None:
    if answer := operation.answer:
        operation.answer = None
        answer(refusal)

"""Taking an agent out of the cluster, and telling frameworks what they lost with it."""

from typing import NamedTuple

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import Context, ignore_answer
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Agent, is_queue
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.scheduling.allocator import Allocator
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

_log = Logger(__name__)


class RemovalCause(NamedTuple):
    """Why an agent is removed, and what becomes of it and of its work."""

    text: str
    metric: str
    agent_state: AgentState = AgentState.UNKNOWN
    task_state: mesos.TaskState = "TASK_LOST"
    reason: mesos.TaskStatusReason = "REASON_AGENT_REMOVED"
    operation_state: mesos.OperationState = "OPERATION_UNREACHABLE"


NOT_ANSWERING = RemovalCause(
    "it stopped answering", "reason_unhealthy", AgentState.UNREACHABLE, "TASK_UNREACHABLE"
)
UNREGISTERED = RemovalCause("it left", "reason_unregistered")
REPLACED = RemovalCause("a new agent has its address", "reason_registered")
MACHINE_DOWN = RemovalCause("its machine is down for maintenance", "reason_unregistered")
MARKED_GONE = RemovalCause(
    "it was marked gone",
    "reason_unregistered",
    AgentState.GONE,
    "TASK_GONE_BY_OPERATOR",
    "REASON_AGENT_REMOVED_BY_OPERATOR",
    "OPERATION_GONE_BY_OPERATOR",
)


class AgentRemoval:
    """Carries out the moves away from CONNECTED, whoever decided on them."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        offers: Offers,
        inverse_offers: InverseOffers,
        tasks: Tasks,
        operations: Operations,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._frameworks = frameworks
        self._offers = offers
        self._inverse_offers = inverse_offers
        self._tasks = tasks
        self._operations = operations

    def disconnect(self, agent: Agent) -> None:
        """Move a connected agent to DISCONNECTED, and rescind its offers."""
        self._agents.disconnect(agent)
        self._operations.agent_disconnected(agent)
        self._offers.update_openness(agent)

    def hang_up(self, agent: Agent) -> None:
        """Close the agent's link, if it has one."""
        if agent.link is not None:
            self._context.outbox.closed_links.append(agent.link)
            self.disconnect(agent)

    def mark_gone(self, agent_id: str, answer: Answer) -> None:
        state = self._agents.state_of(agent_id)
        if state is AgentState.UNKNOWN:
            raise Refusal(f"agent_id: no agent has the id {agent_id!r}", ErrorCode.NOT_FOUND)
        if state is AgentState.GONE:
            answer(None)
        else:
            self.remove(agent_id, MARKED_GONE, answer)

    def displace(self, agent: Agent) -> None:
        """Remove a disconnected agent whose location a new one has taken.

        If it may still run jobs under its lease, only other frameworks' tasks are lost now, and it
        is removed when it has missed its pings.
        """
        if self._agents.is_registering(agent.id):  # It is back, and is about to get a lease.
            return
        others = [task for task in agent.tasks.values() if not is_queue(task.framework.info)]
        if agent.has_lease and len(others) < len(agent.tasks):
            text = _removal_text(agent, REPLACED)
            for task in others:
                self._tasks.give_up(task, REPLACED.task_state, REPLACED.reason, text)
        else:
            self.remove(agent.id, REPLACED, ignore_answer)

    def remove(self, agent_id: str, cause: RemovalCause, answer: Answer) -> None:
        """Store a removal, and then apply it. Meanwhile the agent gets no new lease."""

        def written(refusal: Refusal | None) -> None:
            if agent:
                agent.pending_removals -= 1
            answer(refusal)

        if agent := self._agents.registered.get(agent_id):
            agent.pending_removals += 1
        writes = self._agents.removal_writes(agent_id, cause.agent_state)
        self._context.commit(writes, lambda: self.apply(agent_id, cause), written)

    def apply(self, agent_id: str, cause: RemovalCause) -> None:
        """Apply a removal that is on disk, unless another came first."""
        context, before = self._context, self._agents.state_of(agent_id)
        if before is cause.agent_state or not self._agents.is_known(agent_id):
            return
        _log.warning("Agent {agent_id} is removed: {}", cause.text, agent_id=agent_id)
        if agent := self._agents.registered.get(agent_id):
            self._end_work(agent, cause)
        elif before is AgentState.UNREACHABLE:
            self._end_unreachable_tasks(agent_id, cause)
        self._agents.remove(agent_id, cause.agent_state)
        context.stats.counters["slave_removals"] += 1
        context.stats.counters[f"slave_removals/{cause.metric}"] += 1
        failure = Event(type="FAILURE", failure=Event.Failure(mesos.AgentID(agent_id)))
        for framework in self._frameworks.registered.values():
            context.tell(framework, failure)

    def _end_work(self, agent: Agent, cause: RemovalCause) -> None:
        """Give up all that is on a registered agent, and take it from the allocator."""
        if cause.agent_state is not AgentState.UNREACHABLE:
            self._context.order(agent, messages.Shutdown(cause.text))
        self.hang_up(agent)
        self._context.stats.note_removed(agent.id, agent.info.hostname)
        text = _removal_text(agent, cause)
        for task in list(agent.tasks.values()):
            self._tasks.give_up(task, cause.task_state, cause.reason, text)
        for executor in list(agent.executors.values()):
            self._tasks.forget_executor(executor)
        for operation in list(agent.operations.values()):
            self._operations.give_up(operation, cause.operation_state, text)
        for framework_id in list(agent.terminating):
            self._tasks.framework_ended(agent, framework_id)
        self._inverse_offers.reset_agent(agent)
        self._allocator.remove_agent(agent.ledger)
        removed = master.Event.AgentRemoved(mesos.AgentID(agent.id))
        self._context.announce(lambda: master.Event(type="AGENT_REMOVED", agent_removed=removed))

    def _end_unreachable_tasks(self, agent_id: str, cause: RemovalCause) -> None:
        text = f"Its agent was removed: {cause.text}"
        for framework, task_id in self._tasks.unreachable_on(agent_id):
            status = self._tasks.end_unreachable(
                framework, task_id, cause.task_state, cause.reason, text
            )
            self._context.tell_status(framework, status)


def _removal_text(agent: Agent, cause: RemovalCause) -> str:
    """Return the message for the last status of a task that was on the agent."""
    return f"Its agent {agent.info.hostname} was removed: {cause.text}"

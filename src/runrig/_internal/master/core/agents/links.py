"""The links that agents dial: what comes in on them, and who may open a channel through one."""

from collections.abc import Callable, Collection

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.agents.admission import Admission, Registration
from runrig._internal.master.core.agents.conditions import Conditions
from runrig._internal.master.core.agents.liveness import Liveness
from runrig._internal.master.core.agents.removal import UNREGISTERED, AgentRemoval
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context, ignore_answer
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import Agent, is_queue
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.master.core.work.use import UseReports
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.scheduler import Event

MAX_CHANNELS = 256  # On one link.

_log = Logger(__name__)


class AgentLinks:
    """Numbers the open links, and passes each message to whoever owns its subject."""

    def __init__(
        self,
        context: Context,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        offers: Offers,
        tasks: Tasks,
        operations: Operations,
        conditions: Conditions,
        liveness: Liveness,
        removal: AgentRemoval,
        admission: Admission,
        use: UseReports,
    ) -> None:
        self._context = context
        self._use = use
        self._agents = agents
        self._frameworks = frameworks
        self._offers = offers
        self._tasks = tasks
        self._operations = operations
        self._conditions = conditions
        self._liveness = liveness
        self._removal = removal
        self._admission = admission
        self._callers: dict[int, Caller] = {}  # Who dialled each open link.

    def opened(self, caller: Caller) -> int:
        caller.require("register_agents")
        link = 1 + self._context.next_serial("link")
        self._callers[link] = caller
        return link

    def closed(self, link: int) -> None:
        self._callers.pop(link, None)
        self._admission.link_closed(link)
        if agent := self._agents.by_link.get(link):
            _log.info("Agent {agent_id} disconnected", agent_id=agent.id)
            self._removal.disconnect(agent)
            self._liveness.link_closed(agent)

    def set_backed_up(self, link: int, is_backed_up: bool) -> None:
        """Hold back offers while the link is behind, or large tasks could make it overflow."""
        if agent := self._agents.by_link.get(link):
            agent.is_backed_up = is_backed_up
            self._offers.update_openness(agent)

    def receive(self, link: int, batch: list[messages.ToMaster]) -> None:
        for message in batch:
            if agent := self._agents.by_link.get(link):
                agent.missed_pings, agent.heard_at = 0, self._context.now
                self._handle(agent, link, message)
            elif registration := self._admission.pending.get(link):
                registration.backlog.append(message)
            elif isinstance(message, messages.Register):
                self._register(link, message)

    def _register(self, link: int, register: messages.Register) -> None:
        if caller := self._callers.get(link):  # A backlog can outlast its link.
            self._admission.enqueue(Registration(link, caller, register, self._admitted))

    def _admitted(self, registration: Registration) -> None:
        """Catch up on what happened to the link while the agent waited."""
        if agent := self._agents.by_link.get(registration.link):
            self._use.adopt(agent, registration.register.reported_use)
        self.receive(registration.link, registration.backlog)
        if registration.link not in self._callers:
            self.closed(registration.link)

    def _handle(self, agent: Agent, link: int, message: messages.ToMaster) -> None:
        match message:
            case messages.StatusUpdate():
                self._tasks.receive_update(agent, message)
            case messages.TaskAmended(framework_id, in_force):
                task = agent.tasks.get((framework_id, in_force.task_id.value))
                if task and is_queue(task.framework.info):
                    self._context.tell(task.framework, Event(type="AMENDED", amended=in_force))
            case messages.Pong():
                self._liveness.renew_lease(agent, message.sent_at)
            case messages.UseReport():
                self._use.receive(agent, message)
            case messages.AgentCondition():
                self._conditions.report(agent, message)
                self._offers.update_openness(agent)
            case messages.OperationUpdate():
                self._operations.receive_update(agent, message)
            case messages.ExecutorExited():
                self._tasks.executor_exited(agent, message)
            case messages.FrameworkEnded():
                self._tasks.framework_ended(agent, message.framework_id)
            case messages.ExecutorMessage():
                if framework := self._frameworks.registered.get(message.framework_id):
                    sender = mesos.AgentID(agent.id), mesos.ExecutorID(message.executor_id)
                    event = Event(type="MESSAGE", message=Event.Message(*sender, message.data))
                    self._context.tell(framework, event)
            case messages.ChannelData() | messages.ChannelCredit() | messages.CloseChannel():
                self._context.outbox.channel_traffic.append((link, message))
            case messages.Unregister():
                self._removal.remove(agent.id, UNREGISTERED, ignore_answer)
            case messages.Register():  # Its picture of itself has changed.
                self._removal.disconnect(agent)
                self._register(link, message)

    def open_channel(
        self, caller: Caller, agent_id: str, owners_on: Callable[[int], Collection[str | None]]
    ) -> tuple[int, messages.OpenChannel]:
        """Grant a channel, as `Master.open_channel` describes."""
        if (agent := self._agents.agent_for(agent_id)) is None:
            if self._agents.is_known(agent_id):
                info = self._agents.info_of(agent_id)
                name = f"on {info.hostname}" if info else agent_id
                raise Refusal(f"The agent {name} cannot be reached", ErrorCode.UNAVAILABLE)
            raise Refusal(f"No agent has the id {agent_id[:300]!r}", ErrorCode.NOT_FOUND)
        if agent.link is None:
            text = f"The agent on {agent.info.hostname} is disconnected"
            raise Refusal(text, ErrorCode.UNAVAILABLE)
        owners = owners_on(agent.link)
        if (free := MAX_CHANNELS - len(owners)) <= 0:
            text = f"The agent already serves {MAX_CHANNELS} callers through the master"
            raise Refusal(text, ErrorCode.TOO_MANY)
        # One who holds as many as are free must leave those for others.
        if not caller.is_operator and sum(owner == caller.principal for owner in owners) >= free:
            text = "You have too many requests open to this agent; close some"
            raise Refusal(text, ErrorCode.TOO_MANY)
        number = self._context.next_serial("channel")
        return agent.link, messages.OpenChannel(number, caller.principal, caller.is_operator)

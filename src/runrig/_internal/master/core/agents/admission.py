"""Admitting agents, a few at a time, so that thousands that return at once stall no one.

A registration waits in a queue, is checked, is written to the registry, and is then checked again
and applied, since anything may have happened during the write. What the agent sends meanwhile is
kept, and is handled once it is in.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import authorization
from runrig._internal.master.core.agents.conditions import Conditions
from runrig._internal.master.core.agents.drains import Drains
from runrig._internal.master.core.agents.liveness import Liveness
from runrig._internal.master.core.agents.maintenance import Maintenance
from runrig._internal.master.core.agents.removal import AgentRemoval
from runrig._internal.master.core.agents.reports import Adopter, AgentReport, read_report
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentRegistry, AgentState
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent
from runrig._internal.master.core.state.snapshots import AgentSnapshot
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import NOT_UPGRADED
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, ResourceError
from runrig._internal.resources.names import id_problem
from runrig._internal.scheduling.allocator import Allocator
from runrig.wire import master, mesos

# Work is counted in tasks, and an agent itself is worth a few.
_MOST_WORK_UNDER_WAY = 800
_WORK_FOR_AN_AGENT = 4

_Rejection = (
    messages.RegistrationRefused | messages.Shutdown
)  # After the first, the agent tries again.
_log = Logger(__name__)


@dataclass(eq=False, slots=True)
class Registration:
    """An agent that waits to be admitted, and what it has sent since."""

    link: int
    caller: Caller
    register: messages.Register
    on_admitted: Callable[["Registration"], None]
    backlog: list[messages.ToMaster] = field(default_factory=list)


class Admission:
    """Decides which agents move to CONNECTED, and sets each up."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        offers: Offers,
        inverse_offers: InverseOffers,
        adopter: Adopter,
        conditions: Conditions,
        liveness: Liveness,
        removal: AgentRemoval,
        drains: Drains,
        maintenance: Maintenance,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._offers = offers
        self._inverse_offers = inverse_offers
        self._adopter = adopter
        self._conditions = conditions
        self._liveness = liveness
        self._removal = removal
        self._drains = drains
        self._maintenance = maintenance
        self.pending: dict[int, Registration] = {}  # By link, while that is open.
        self._waiting: deque[Registration] = deque()  # Those that have not begun.
        self._work_under_way = 0

    def enqueue(self, registration: Registration) -> None:
        self.pending[registration.link] = registration
        self._waiting.append(registration)
        if agent_id := registration.register.info.id:
            self._agents.begin_registration(agent_id.value)

    def link_closed(self, link: int) -> None:
        """Drop the link's registration, unless it is already being written."""
        self.pending.pop(link, None)

    def begin_waiting(self) -> None:
        """Begin as many of the waiting registrations as there is room for."""
        while self._waiting and self._work_under_way < _MOST_WORK_UNDER_WAY:
            self._begin(self._waiting.popleft())

    def _begin(self, registration: Registration) -> None:
        register = registration.register
        work = _WORK_FOR_AN_AGENT + len(register.tasks)

        def finished(refusal: Refusal | None) -> None:
            self._work_under_way -= work
            if refusal:
                self._reject(registration, messages.RegistrationRefused(str(refusal)))
            if register.info.id:
                self._agents.end_registration(register.info.id.value)

        self._work_under_way += work
        if self.pending.get(registration.link) is not registration:
            finished(None)
        elif rejection := self._objection(register):
            self._reject(registration, rejection)
            finished(None)
        else:
            try:
                authorization.check_static_reservations(registration.caller, register.info)
                report = read_report(register)
            except Refusal as refusal:
                finished(refusal)
            except ResourceError as error:
                finished(Refusal(f"its report does not add up: {error}"))
            else:
                self._commit(registration, report, finished)

    def _commit(self, registration: Registration, report: AgentReport, finished: Answer) -> None:
        register = registration.register
        agent_id = register.info.id.value if register.info.id else self._new_id()
        info = replace(register.info, id=mesos.AgentID(agent_id), port=register.info.port or 5051)
        # One that is on record writes nothing, so it can return although the disk is full.
        was_on_record = self._agents.is_admitted_as(agent_id, info)
        writes = {} if was_on_record else self._agents.admission_writes(agent_id, info)
        for framework_id, stored in self._adopter.unknown_frameworks(report).items():
            writes |= registry.FRAMEWORKS.put(framework_id, stored)

        def apply() -> None:
            if rejection := self._objection(register):
                self._reject(registration, rejection)
            elif was_on_record and not self._agents.is_admitted_as(agent_id, info):
                rejection = messages.RegistrationRefused("its record changed while it registered")
                self._reject(registration, rejection)
            else:
                self.pending.pop(registration.link, None)
                self._admit(registration, info, report)
                registration.on_admitted(registration)

        self._context.commit(writes, apply, finished)

    def _new_id(self) -> str:
        while True:
            agent_id = f"{self._context.info.id}-S{self._context.next_serial('agent')}"
            if agent_id not in self._agents.records:  # An agent may have named it for itself.
                return agent_id

    def _reject(self, registration: Registration, order: _Rejection) -> None:
        hostname, link = registration.register.info.hostname, registration.link
        _log.warning("Turning away the agent on {!r}: {}", hostname, order.reason)
        self.pending.pop(link, None)
        self._context.outbox.orders[link].append(order)
        self._context.outbox.closed_links.append(link)

    def _objection(self, register: messages.Register) -> _Rejection | None:
        """Return why the agent cannot be admitted, if it cannot."""
        info = register.info
        if info.id and (problem := id_problem(info.id.value, "its id")):
            return messages.RegistrationRefused(problem)
        if info.id and self._agents.state_of(info.id.value) is AgentState.GONE:
            return messages.Shutdown("it was marked gone")
        if self._maintenance.is_down(info.hostname, register.ip):
            return messages.Shutdown("its machine is down for maintenance")
        if info.domain and not self._context.info.domain:
            return messages.RegistrationRefused("it has a --domain, but the master has none")
        if self._context.settings.require_agent_domain and not info.domain:
            return messages.RegistrationRefused("the master requires it to have a --domain")
        return self._id_in_use(register)

    def _id_in_use(self, register: messages.Register) -> _Rejection | None:
        """Keep a copy of a connected agent's work directory from taking that agent's place.

        A link can outlast its machine, so the newcomer is a copy only if the other answers later.
        """
        agent = self._agents.registered.get(register.info.id.value) if register.info.id else None
        if not agent or agent.link is None or register.instance in (None, agent.instance):
            return None
        assert register.instance
        in_use = f"its id is in use by the agent on {agent.info.hostname}"
        if agent.heard_at > agent.duplicates.setdefault(register.instance, self._context.now):
            del agent.duplicates[register.instance]
            return messages.Shutdown(
                f"{in_use}, of whose work directory it has a copy;"
                " start it again for an id of its own",
                is_failure=True,
            )
        self._context.order(agent, messages.Ping())
        return messages.RegistrationRefused(in_use)

    def _admit(
        self, registration: Registration, info: mesos.AgentInfo, report: AgentReport
    ) -> None:
        assert info.id
        context, register, agent_id = self._context, registration.register, info.id.value
        was_recovered = agent_id in self._agents.by_state[AgentState.RECOVERED]
        is_new = agent_id not in self._agents.registered
        agent = self._connect(registration, info)
        metric = "slave_reregistrations" if register.info.id else "slave_registrations"
        context.stats.counters[metric] += 1

        settings = context.settings
        silence = settings.agent_ping_timeout * (settings.max_agent_ping_timeouts + 1)
        context.order(agent, messages.Registered(agent_id, context.info, silence))
        self._liveness.connected(agent, register.sent_at)
        self._maintenance.agent_admitted(agent)
        self._conditions.report(agent, register.condition if register.runs_jobs else NOT_UPGRADED)
        self._agents.set_former_ids(agent, register.former_ids)
        self._adopter.adopt(agent, report, was_recovered=was_recovered)
        self._drains.tell_agent(agent)
        self._offers.update_openness(agent)
        self._offers.workload_changed(agent)
        _log.info("Agent {agent_id} on {!r} registered", info.hostname, agent_id=agent_id)
        if is_new:
            context.announce(lambda: self._added_event(agent))

    def _connect(self, registration: Registration, info: mesos.AgentInfo) -> Agent:
        """Make or renew the `Agent`, displace any predecessor, and move it to CONNECTED."""
        assert info.id and info.port
        register, agent_id, now = registration.register, info.id.value, self._context.now
        scheme = "https" if self._context.settings.uses_tls else "http"
        url = mesos.URL(scheme, mesos.Address(info.port, info.hostname, register.ip), "/slave(1)")
        if agent := self._agents.registered.get(agent_id):
            self._end_last_registration(agent, info)
        else:
            ledger = self._allocator.add_agent(agent_id, info, NOTHING)
            agent = Agent(agent_id, info, url, ledger, now)
        agent.info = agent.ledger.info = info
        agent.url, agent.reregistered_at = url, now if register.info.id else None
        agent.instance, agent.is_copy, agent.duplicates = register.instance, register.is_copy, {}
        predecessor = self._agents.by_location.get(agent.location)
        if predecessor and predecessor.link is None:
            self._removal.displace(predecessor)
        self._agents.connect(agent, registration.link)
        return agent

    def _end_last_registration(self, agent: Agent, info: mesos.AgentInfo) -> None:
        """Undo what a registered agent's new registration outdates."""
        self._removal.hang_up(agent)
        self._agents.vacate_location(agent)
        old = agent.info
        if (info.attributes, info.hostname, info.domain) != (
            old.attributes,
            old.hostname,
            old.domain,
        ):
            self._allocator.clear_filters_on(agent.ledger)
            self._inverse_offers.reset_agent(agent)

    def _added_event(self, agent: Agent) -> master.Event:
        added = master.Event.AgentAdded(AgentSnapshot.of(agent, self._agents).message())
        return master.Event(type="AGENT_ADDED", agent_added=added)

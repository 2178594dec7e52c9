"""The master's whole state."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from runrig._internal.auth.acls import Caller
from runrig._internal.base.deadlines import Deadlines
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.effects import Commit, SchedulerSession
from runrig._internal.master.core.outbox import Outbox
from runrig._internal.master.core.records import Agent, Answer, Arrival, Framework, Hold, Place
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.core.tallies import Tallies
from runrig._internal.resources.constraints import region_of
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig._internal.store.interface import Writes
from runrig.wire import allocator, maintenance, master, mesos
from runrig.wire.scheduler import Event

_log = Logger(__name__)

# When it falls due, the function is called with the cluster and the value beside it.
Timer = tuple[Callable[["Cluster", Any], None], Any]


@dataclass(slots=True)
class Maintenance:
    schedule: maintenance.Schedule = field(default_factory=maintenance.Schedule)
    windows: dict[mesos.MachineID, mesos.Unavailability] = field(default_factory=dict)
    down: dict[mesos.MachineID, None] = field(default_factory=dict)
    # By agent, then by framework: the outstanding inverse offer, and the latest answer.
    asked: dict[Agent, dict[Framework, str]] = field(default_factory=dict)
    answers: dict[Agent, dict[Framework, allocator.InverseOfferStatus]] = field(
        default_factory=dict
    )
    agents_to_ask_about: dict[Agent, None] = field(default_factory=dict)


class Cluster:
    """`now` is in seconds since the epoch. The shell moves it forward before each event."""

    def __init__(self, config: MasterSettings, info: mesos.MasterInfo, now: float) -> None:
        self.config = config
        self.info = info
        self.now = self.started_at = now
        self.outbox = Outbox()
        self.timers: Deadlines[Timer] = Deadlines()
        self.allocator = Allocator(_policy(config, info), f"{info.id}-O")
        self.preemptor = Preemptor(self.allocator, config.preemption)
        self.asked: list[Framework] = []  # Those whose latest PREEMPTION had victims.
        self.serials: Counter[str] = Counter()
        self.counters: Counter[str] = Counter()
        self.task_states: Counter[str] = (
            Counter()
        )  # Tasks now in each state, or ever, if it is final.
        self.tallies = Tallies()
        self.watched = 0  # How many follow the operator events.

        self.frameworks: dict[str, Framework] = {}
        self.streams: dict[
            SchedulerSession, Framework | None
        ] = {}  # None until the subscription is on disk.
        self.completed_frameworks: deque[Framework] = deque(maxlen=config.max_completed_frameworks)
        self.removed_frameworks: OrderedDict[str, float] = OrderedDict()

        self.agents: dict[str, Agent] = {}
        self.links: dict[int, Agent | Arrival] = {}
        self.arrivals: deque[Arrival] = deque()  # Those whose admission has not begun.
        self.admission_work = 0
        self.masters: tuple[str, ...] = ()  # HOST:PORT of each in the election, for `Heard`.
        self.link_callers: dict[int, Caller] = {}
        self.agents_by_place: dict[Place, Agent] = {}
        self.heirs: dict[str, dict[Agent, None]] = {}  # By an id that they had before.
        self.expected_agents: dict[str, mesos.AgentInfo] = {}  # Admitted before the restart.
        self.agents_at_start = 0
        self.awaits_agents = False  # Offers wait until most of those have returned.
        self.arriving_agents: Counter[str] = Counter()  # By id, until admitted or refused.
        self.removal_queue: OrderedDict[str, None] = OrderedDict()
        self.whitelist: frozenset[str] | None = None  # Of host names, in lower case.
        self.unreachable_agents: OrderedDict[str, float] = OrderedDict()
        self.unreachable_infos: dict[str, mesos.AgentInfo] = {}  # The first release kept none.
        # By agent id: the framework and the id of each task that became unreachable with it.
        self.unreachable_tasks: dict[str, dict[tuple[Framework, str], None]] = {}
        self.gone_agents: OrderedDict[str, float] = OrderedDict()
        self.holds: dict[str, Hold] = {}
        self.drain_deadlines: dict[str, float] = {}  # Those still to come, by agent id.
        self.with_failed_gpus: dict[Agent, None] = {}  # Those whose total has yet to show it.
        self.maybe_drained: dict[Agent, None] = {}
        self.maintenance = Maintenance()

    def next_serial(self, kind: str) -> int:
        self.serials[kind] += 1
        return self.serials[kind] - 1

    def count_task(self, framework: Framework, state: str, change: int = 1) -> None:
        self.task_states[state] += change
        framework.tally.task_states[state] += change

    def commit(self, writes: Writes, apply: Callable[[], None], answer: Answer) -> None:
        """Apply a change only once it is on disk, so that a failed write changes nothing."""

        def done(failure: str | None) -> None:
            if failure is not None:
                _log.error("Refusing a change: {}", failure)
                answer(Refusal(f"The change was not made: {failure}", ErrorCode.UNAVAILABLE))
                return
            try:
                apply()
            except Exception:  # Our mistake, but its caller holds up every later change.
                answer(
                    Refusal(
                        "The master failed to apply the change; its log has the cause",
                        ErrorCode.INTERNAL,
                    )
                )
                raise
            answer(None)

        self.outbox.commits.append(Commit(writes, done))

    def announce(self, event: Callable[[], master.Event]) -> None:
        if self.watched:
            self.outbox.announced.append(event())

    def rescind(self, offer: Offer) -> None:
        self.allocator.withdraw(offer)
        self.tell_rescinded(offer)

    def tell_rescinded(self, offer: Offer) -> None:
        rescind = Event(type="RESCIND", rescind=Event.Rescind(mesos.OfferID(offer.id)))
        framework = self.frameworks[offer.framework_role.framework_id]
        framework.tally.offers["rescinded"] += 1
        self.outbox.tell(framework, rescind)

    def rescind_all_on(self, agent: Agent) -> None:
        for offer in list(agent.ledger.offers):
            self.rescind(offer)

    def is_active(self, agent: Agent) -> bool:
        return agent.link is not None and agent.id not in self.holds

    def recorded_info(self, agent_id: str) -> mesos.AgentInfo | None:
        """Of an agent that is admitted, or is awaited after a restart."""
        agent = self.agents.get(agent_id)
        return agent.info if agent else self.expected_agents.get(agent_id)

    def last_info(self, agent_id: str) -> mesos.AgentInfo | None:
        """As `recorded_info`, or else of an agent that is unreachable."""
        return self.recorded_info(agent_id) or self.unreachable_infos.get(agent_id)

    def update_openness(self, agent: Agent) -> None:
        """Offer the agent's resources if nothing stands against it."""
        self.outbox.changes.agents[agent.id] = None
        is_listed = self.whitelist is None or agent.info.hostname.lower() in self.whitelist
        is_open = is_listed and self.is_active(agent) and not agent.condition.outage
        if not is_open:
            self.rescind_all_on(agent)
        elif agent.is_backed_up:
            is_open = False
        elif most := self.config.max_executors_per_agent:
            commands = sum(not task.message.executor_id for task in agent.tasks.values())
            is_open = len(agent.executors) + commands < most
        if is_open != agent.ledger.open:
            self.allocator.set_open(agent.ledger, is_open)

    def set_whitelist(self, hostnames: frozenset[str]) -> None:
        self.whitelist = hostnames
        for agent in self.agents.values():
            self.update_openness(agent)

    def workload_changed(self, agent: Agent) -> None:
        self.outbox.changes.allocations[agent.id] = None
        if agent.id in self.holds:
            self.maybe_drained[agent] = None
        elif self.config.max_executors_per_agent:
            self.update_openness(agent)


def _policy(config: MasterSettings, info: mesos.MasterInfo) -> AllocatorSettings:
    return AllocatorSettings(
        interval=config.allocation_interval,
        offer_hold=config.offer_hold,
        offer_timeout=config.offer_timeout,
        minimum=config.min_allocatable_resources,
        keep_gpu_agents_for_gpu_frameworks=config.filter_gpu_resources,
        excluded_from_shares=config.fair_sharing_excluded_resource_names,
        region=region_of(info),
    )

"""Warning tasks that they are to be preempted or drained, and preempting them at the deadline.

The preemptor chooses the victims, in rounds. A victim's agent is told once, so that it can signal
the task. A PREEMPTION_AWARE framework is told in every round, and each PREEMPTION event lists all
its victims, so a missed event costs nothing. An event with no victims follows the last.

A drain with a deadline warns its tasks the same way, but the agent itself does the killing.
"""

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.framework_messages import resources_for
from runrig._internal.master.core.state.records import Agent, Framework, Task
from runrig._internal.master.core.state.snapshots import Eviction
from runrig._internal.master.core.state.stats import PreemptedTask
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.scheduling.preemption.preemptor import PreemptionNotice, Preemptor
from runrig._internal.scheduling.preemption.workload import Work
from runrig.wire import mesos
from runrig.wire.scheduler import Event

_VALID_ROUNDS = 3  # For how long a PREEMPTION event stands.
_NOTICE_SLACK_SECONDS = 5.0  # For the kill that follows at the deadline to reach the agent.
_log = Logger(__name__)


class Evictions:
    """Carries out the preemptor's rounds, and owns the deadlines of drains."""

    def __init__(
        self,
        context: Context,
        preemptor: Preemptor,
        agents: AgentRegistry,
        offers: Offers,
        tasks: Tasks,
    ) -> None:
        self._context = context
        self._preemptor = preemptor
        self._agents = agents
        self._offers = offers
        self._tasks = tasks
        self.drain_deadlines: dict[str, float] = {}  # Those still to come, by agent id.
        self._with_victims: list[Framework] = []  # Those whose latest PREEMPTION had any.

    def run_round(self) -> None:
        preemptor = self._preemptor
        had_notices = bool(preemptor.notices)
        outcome = preemptor.run_round(self._context.now)
        for offer in outcome.rescinded:
            self._offers.tell_rescinded(offer)
        for work in outcome.newly_notified:
            notice = outcome.due.get(work) or preemptor.notices[work]
            for task in self._tasks_of(work):
                self.warn(task, notice.deadline, is_drain=False)
        # Executors last, so that their tasks end as preempted.
        for work in sorted(outcome.due, key=lambda work: work.tasks is not None):
            self._preempt(work, outcome.due[work])
        if had_notices or preemptor.notices:
            self._tell_frameworks()

    def warn(self, task: Task, deadline: float, *, is_drain: bool) -> None:
        """Send the task's agent a notice.

        It stands until just past the deadline, so it needs no repeat and outlasts a broken link.
        """
        seconds = max(0.0, deadline - self._context.now) + _NOTICE_SLACK_SECONDS
        notice = messages.Notice(task.framework.id, task.message.task_id.value, seconds, is_drain)
        self._context.order(task.agent, notice)

    def set_drain_deadline(self, agent_id: str, deadline: float | None) -> None:
        """Set or clear the time until which a draining agent's tasks run on."""
        if deadline is not None:
            self.drain_deadlines[agent_id] = deadline
        elif self.drain_deadlines.pop(agent_id, None) is None:
            return
        self._context.timers.set(self._context.now, self._tell_frameworks)

    def pending(self, *, observed_too: bool = False) -> list[Eviction]:
        """Return the tasks that have a deadline.

        With `observed_too`, include those that --preemption=observe would have chosen.
        """
        found = {}
        if observed_too or self._context.settings.preemption.lends:
            for work, notice in self._preemptor.notices.items():
                reason = f"Role {notice.claimant!r} claims its room"
                if notice.is_displaced:
                    reason = "Its user's own work of higher priority needs its room"
                for task in self._tasks_of(work):
                    found[task] = Eviction(task, notice.deadline, reason, is_drain=False)
        for agent_id, deadline in self.drain_deadlines.items():
            if (agent := self._agents.registered.get(agent_id)) is None:
                continue
            for task in agent.tasks.values():
                if task.resources:
                    soonest = min(deadline, found[task].deadline) if task in found else deadline
                    reason = "Its agent is being drained"
                    found[task] = Eviction(task, soonest, reason, is_drain=True)
        return list(found.values())

    def tell_framework(self, framework: Framework) -> None:
        """Tell a framework that has just subscribed of its victims."""
        if "PREEMPTION_AWARE" in framework.capabilities:
            self._tell(framework, [e for e in self.pending() if e.task.framework is framework])

    def _preempt(self, work: Work, notice: PreemptionNotice) -> None:
        now, claimant = self._context.now, notice.claimant
        taker = (
            "its user's own work of higher priority"
            if notice.is_displaced
            else f"role {claimant!r}"
        )
        for task in self._tasks_of(work):
            self._tasks.preempt(task, f"Preempted to make room for {taker}")
            framework, message = task.framework, task.message
            held, seconds = task.resources.scalars, now - task.started_at
            self._context.stats.note_preempted(
                PreemptedTask(now, message, framework.info, task.role, claimant, held, seconds)
            )
            _log.info(
                "Preempting task {task_id!r} of framework {framework_id} on agent {agent_id} "
                "for role {role!r}",
                task_id=message.task_id.value,
                framework_id=framework.id,
                agent_id=task.agent.id,
                role=claimant,
            )
        if work.tasks is not None:  # It is an executor.
            for part in work.parts:
                order = messages.ShutdownExecutor(work.framework_role.framework_id, part.name)
                self._context.order(self._agents.registered[part.agent.id], order)

    def _tasks_of(self, work: Work) -> list[Task]:
        """Return the tasks that the work consists of: none, if it is an executor."""
        if work.tasks is not None:
            return []
        agents, framework_id = self._agents.registered, work.framework_role.framework_id
        return [agents[part.agent.id].tasks[framework_id, part.name] for part in work.parts]

    def _tell_frameworks(self) -> None:
        context = self._context
        by_framework: dict[Framework, list[Eviction]] = {each: [] for each in self._with_victims}
        for eviction in self.pending():
            by_framework.setdefault(eviction.task.framework, []).append(eviction)
        self._with_victims = [framework for framework, found in by_framework.items() if found]
        for framework, evictions in by_framework.items():
            self._tell(framework, evictions)
        if self.drain_deadlines and not self._preemptor.notices:  # No round will repeat it.
            interval = context.settings.preemption.interval
            context.timers.set(context.now + interval, self._tell_frameworks)
        else:
            context.timers.cancel(self._tell_frameworks)

    def _tell(self, framework: Framework, evictions: list[Eviction]) -> None:
        if framework.session is None or "PREEMPTION_AWARE" not in framework.capabilities:
            return
        context = self._context
        negotiable = [eviction for eviction in evictions if not eviction.is_drain]
        preemption = Event.Preemption(
            tuple([eviction.message(context.now) for eviction in evictions if eviction.is_drain]),
            tuple([eviction.message(context.now) for eviction in negotiable]),
            self._needed(framework, [eviction.task for eviction in negotiable]),
            _VALID_ROUNDS * context.settings.preemption.interval,
        )
        context.tell(framework, Event(type="PREEMPTION", preemption=preemption))

    def _needed(self, framework: Framework, tasks: list[Task]) -> tuple[mesos.Request, ...]:
        """Return what the victims hold on each agent, less what their claims will not use."""
        held: dict[Agent, Resources] = {}
        for task in tasks:
            held[task.agent] = held.get(task.agent, NOTHING) + task.resources
        surplus = self._preemptor.surplus
        needed = {
            agent: part.without(surplus.get(agent.ledger, NOTHING)) for agent, part in held.items()
        }
        if not any(needed.values()):  # It is room under a limit that is wanted.
            needed = held
        return tuple(
            mesos.Request(agent.info.id, resources_for(framework, part, None))
            for agent, part in needed.items()
            if part
        )

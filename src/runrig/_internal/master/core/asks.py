"""Telling frameworks what is asked of them, again and again, and killing at the deadline."""

from collections.abc import Iterator
from typing import NamedTuple

from runrig._internal.base.logs import Logger
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.outbox import resources_for
from runrig._internal.master.core.records import Agent, Framework, Task
from runrig._internal.master.core.tallies import Kill
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources
from runrig._internal.scheduling.preemption.preemptor import PreemptionNotice
from runrig._internal.scheduling.preemption.workload import Work
from runrig.wire import mesos
from runrig.wire.scheduler import Event, Victim

_VALID_ROUNDS = 3
_NOTICE_SLACK_SECONDS = 5.0  # For the kill that follows at the deadline to reach the agent.
_log = Logger(__name__)


class Asked(NamedTuple):
    task: Task
    deadline: float
    reason: str
    strict: bool

    def message(self, now: float, *, for_operator: bool = False) -> Victim:
        task = self.task
        return Victim(
            task.message.task_id,
            task.message.agent_id,
            task.role,
            task.message.resources
            if for_operator
            else resources_for(task.framework, task.resources, task.role),
            max(0.0, self.deadline - now),
            self.reason,
            task.message.framework_id if for_operator else None,
        )


def run_round(cluster: Cluster) -> None:
    had_asks = bool(cluster.preemptor.notices)
    outcome = cluster.preemptor.run_round(cluster.now)
    for offer in outcome.rescinded:
        cluster.tell_rescinded(offer)
    for work in outcome.newly_notified:
        ask = outcome.due.get(work) or cluster.preemptor.notices[work]
        for task in _tasks_of(cluster, work):
            give_notice(cluster, task, ask.deadline, is_drain=False)
    # Executors last, so that their tasks end as preempted.
    for work in sorted(outcome.due, key=lambda work: work.tasks is not None):
        _preempt(cluster, work, outcome.due[work])
    if had_asks or cluster.preemptor.notices:
        announce(cluster)


def give_notice(cluster: Cluster, task: Task, deadline: float, *, is_drain: bool) -> None:
    """It stands until just past the deadline, so it needs no repeat and outlasts a broken link."""
    seconds = max(0.0, deadline - cluster.now) + _NOTICE_SLACK_SECONDS
    notice = messages.Notice(task.framework.id, task.message.task_id.value, seconds, is_drain)
    cluster.outbox.order(task.agent, notice)


def _preempt(cluster: Cluster, work: Work, ask: PreemptionNotice) -> None:
    framework_id, max_grace = (
        work.framework_role.framework_id,
        cluster.config.preemption.max_kill_grace,
    )
    for task in _tasks_of(cluster, work):
        text = f"Preempted to make room for role {ask.claimant!r}"
        task.kill = messages.Preempt(framework_id, task.message.task_id.value, text, max_grace)
        cluster.outbox.order(task.agent, task.kill)
        _note_kill(cluster, task, ask.claimant)
    for part in work.parts if work.tasks is not None else ():
        cluster.outbox.order(
            cluster.agents[part.agent.id], messages.ShutdownExecutor(framework_id, part.name)
        )


def _note_kill(cluster: Cluster, task: Task, claimant: str) -> None:
    now, framework, message = cluster.now, task.framework, task.message
    held, seconds = task.resources.scalars, now - task.started_at
    cluster.counters["tasks_preempted"] += 1
    cluster.tallies.note_kill(
        Kill(now, message, framework.info, task.role, claimant, held, seconds)
    )
    _log.info(
        "Preempting task {task_id!r} of framework {framework_id} on agent {agent_id} "
        "for role {role!r}",
        task_id=message.task_id.value,
        framework_id=framework.id,
        agent_id=task.agent.id,
        role=claimant,
    )


def _tasks_of(cluster: Cluster, work: Work) -> Iterator[Task]:
    for part in work.parts if work.tasks is None else ():
        yield cluster.agents[part.agent.id].tasks[work.framework_role.framework_id, part.name]


def present(cluster: Cluster, *, observed_too: bool = False) -> list[Asked]:
    found = {}
    if observed_too or cluster.preemptor.settings.lends:
        for work, ask in cluster.preemptor.notices.items():
            for task in _tasks_of(cluster, work):
                found[task] = Asked(
                    task, ask.deadline, f"Role {ask.claimant!r} claims its room", False
                )
    for agent_id, deadline in cluster.drain_deadlines.items():
        for task in cluster.agents[agent_id].tasks.values() if agent_id in cluster.agents else ():
            if task.resources:
                soonest = min(deadline, found[task].deadline) if task in found else deadline
                found[task] = Asked(task, soonest, "Its agent is being drained", True)
    return list(found.values())


def announce(cluster: Cluster, _: None = None) -> None:
    """Each event is the whole present ask. One with no victims follows the last."""
    by_framework: dict[Framework, list[Asked]] = {framework: [] for framework in cluster.asked}
    for asked in present(cluster):
        by_framework.setdefault(asked.task.framework, []).append(asked)
    cluster.asked = [framework for framework, asks in by_framework.items() if asks]
    for framework, asks in by_framework.items():
        _tell(cluster, framework, asks)
    if (
        cluster.drain_deadlines and not cluster.preemptor.notices
    ):  # No round will come to repeat it.
        cluster.timers.set((announce, None), cluster.now + cluster.config.preemption.interval)
    else:
        cluster.timers.cancel((announce, None))


def announce_to(cluster: Cluster, framework: Framework) -> None:
    if "PREEMPTION_AWARE" in framework.capabilities:
        _tell(cluster, framework, [a for a in present(cluster) if a.task.framework is framework])


def _tell(cluster: Cluster, framework: Framework, asks: list[Asked]) -> None:
    if framework.stream and "PREEMPTION_AWARE" in framework.capabilities:
        preemption = Event.Preemption(
            tuple([asked.message(cluster.now) for asked in asks if asked.strict]),
            tuple([asked.message(cluster.now) for asked in asks if not asked.strict]),
            _needed(cluster, framework, [asked.task for asked in asks if not asked.strict]),
            _VALID_ROUNDS * cluster.config.preemption.interval,
        )
        cluster.outbox.tell(framework, Event(type="PREEMPTION", preemption=preemption))


def _needed(cluster: Cluster, framework: Framework, tasks: list[Task]) -> tuple[mesos.Request, ...]:
    """What the victims hold on each agent, less what their claims will not use."""
    held: dict[Agent, Resources] = {}
    for task in tasks:
        held[task.agent] = held.get(task.agent, NOTHING) + task.resources
    surplus = cluster.preemptor.surplus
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

"""Deactivating, draining and reactivating an agent."""

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import agent_removal, asks, registry
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.frameworks import RETRY_SECONDS
from runrig._internal.master.core.records import Agent, Answer, Hold
from runrig._internal.master.core.task_validation import check_duration
from runrig._internal.net.link import messages
from runrig.wire import mesos
from runrig.wire.master import Call

MAX_REASON_CHARACTERS = 500
_LONGEST_GRACE_NANOSECONDS = 2**63 - 1


def deactivate(cluster: Cluster, call: Call.DeactivateAgent, answer: Answer) -> None:
    hold = cluster.holds.get(agent_id := call.agent_id.value, Hold())
    _set_hold(cluster, agent_id, replace(hold, reason=_reason(cluster, call)), answer)


def _reason(cluster: Cluster, call: Call.DeactivateAgent | Call.DrainAgent) -> str | None:
    """The earlier one stays unless the call has one. An empty one removes it."""
    if call.reason is None:
        return cluster.holds.get(call.agent_id.value, Hold()).reason
    if len(call.reason) > MAX_REASON_CHARACTERS:
        raise Refusal(f"reason: it may have at most {MAX_REASON_CHARACTERS} characters")
    return call.reason or None


def drain(cluster: Cluster, call: Call.DrainAgent, answer: Answer) -> None:
    grace = None
    if period := call.max_grace_period:
        nanoseconds = (period.seconds or 0) * 10**9 + (period.nanos or 0)
        if nanoseconds < 0:
            raise Refusal("drain_agent.max_grace_period must not be negative")
        grace = mesos.DurationInfo(min(nanoseconds, _LONGEST_GRACE_NANOSECONDS))
    check_duration(call.deadline, "drain_agent.deadline")
    deadline = cluster.now + call.deadline.nanoseconds / 1e9 if call.deadline else None
    config = mesos.DrainConfig(grace, bool(call.mark_gone))
    hold = Hold(config, cluster.now, deadline, _reason(cluster, call))
    _set_hold(cluster, call.agent_id.value, hold, answer)


def reactivate(cluster: Cluster, agent_id: str, answer: Answer) -> None:
    if (hold := cluster.holds.get(agent_id)) is None:
        raise Refusal(f"agent_id: no deactivated agent has the id {agent_id!r}")
    is_killing = hold.drain and agent_id not in cluster.drain_deadlines
    if is_killing and (agent := cluster.agents.get(agent_id)) and not agent.is_empty:
        raise Refusal(
            "The agent is still DRAINING: not all of its tasks have ended and been acknowledged"
        )
    _set_hold(cluster, agent_id, None, answer)


def _set_hold(cluster: Cluster, agent_id: str, hold: Hold | None, answer: Answer) -> None:
    if not agent_removal.is_known(cluster, agent_id):
        raise Refusal(f"agent_id: no agent has the id {agent_id!r}")

    def apply() -> None:
        if hold:
            cluster.holds[agent_id] = hold
        else:
            cluster.holds.pop(agent_id, None)
        watch_deadline(cluster, agent_id)
        if agent := cluster.agents.get(agent_id):
            cluster.update_openness(agent)
            cluster.workload_changed(agent)
            if hold is None:
                cluster.outbox.order(agent, messages.Reactivate())
            tell_agent(cluster, agent)

    writes = registry.HOLDS.put(agent_id, hold) if hold else registry.HOLDS.delete(agent_id)
    cluster.commit(writes, apply, answer)


def watch_deadline(cluster: Cluster, agent_id: str) -> None:
    hold = cluster.holds.get(agent_id)
    if hold and hold.deadline and hold.deadline > cluster.now:
        cluster.drain_deadlines[agent_id] = hold.deadline
        cluster.timers.set((_deadline_reached, agent_id), hold.deadline)
    elif cluster.drain_deadlines.pop(agent_id, None):
        cluster.timers.cancel((_deadline_reached, agent_id))
    else:
        return
    cluster.timers.set((asks.announce, None), cluster.now)


def _deadline_reached(cluster: Cluster, agent_id: str) -> None:
    watch_deadline(cluster, agent_id)
    if agent := cluster.agents.get(agent_id):
        tell_agent(cluster, agent)


def tell_agent(cluster: Cluster, agent: Agent) -> None:
    if deadline := cluster.drain_deadlines.get(agent.id):
        for task in agent.tasks.values():
            asks.give_notice(cluster, task, deadline, is_drain=True)
    elif (hold := cluster.holds.get(agent.id)) and hold.drain:
        cluster.outbox.order(agent, messages.Drain(hold.drain))


def remove_drained(cluster: Cluster) -> None:
    for agent in cluster.maybe_drained:
        _remove_if_drained(cluster, agent)
    cluster.maybe_drained.clear()


def _remove_if_drained(cluster: Cluster, agent: Agent) -> None:
    def retry(refusal: Refusal | None) -> None:
        if refusal:
            cluster.timers.set((_remove_if_drained, agent), cluster.now + RETRY_SECONDS)

    hold = cluster.holds.get(agent.id)
    if hold and hold.drain and hold.drain.mark_gone and agent.is_empty:
        agent_removal.remove(cluster, [agent.id], agent_removal.GONE, retry)

"""The maintenance schedule, and taking machines down and up."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core import agent_removal, inverse_offers, registry
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.machines import checked_machines, describe, machine_of
from runrig._internal.master.core.records import Agent, Answer
from runrig._internal.master.core.task_validation import check_duration
from runrig.wire import allocator, mesos
from runrig.wire.maintenance import ClusterStatus, Schedule


def update_schedule(cluster: Cluster, schedule: Schedule, answer: Answer) -> None:
    for window in schedule.windows:
        if not window.machine_ids:
            raise Refusal("schedule: a window has no machine_ids")
        check_duration(window.unavailability.duration, "schedule: unavailability.duration")
    scheduled = checked_machines((m for w in schedule.windows for m in w.machine_ids), "schedule")
    for machine in cluster.maintenance.down:
        if machine not in scheduled:
            raise Refusal(f"schedule: {describe(machine)} is down, and must be brought up first")
    _change(cluster, schedule, cluster.maintenance.down, answer)


def start(cluster: Cluster, given: tuple[mesos.MachineID, ...], answer: Answer) -> None:
    state = cluster.maintenance
    machines = _chosen(cluster, given, lambda machine: machine not in state.down, "is already down")
    _change(cluster, state.schedule, state.down | machines, answer)


def stop(cluster: Cluster, given: tuple[mesos.MachineID, ...], answer: Answer) -> None:
    state = cluster.maintenance
    machines = _chosen(cluster, given, state.down.__contains__, "is not down")
    windows = [
        replace(window, machine_ids=staying)
        for window in state.schedule.windows
        if (
            staying := tuple(
                m for m in window.machine_ids if machine_of(m.hostname, m.ip) not in machines
            )
        )
    ]
    _change(cluster, Schedule(tuple(windows)), [m for m in state.down if m not in machines], answer)


def _chosen(
    cluster: Cluster,
    given: tuple[mesos.MachineID, ...],
    is_ready: Callable[[mesos.MachineID], bool],
    otherwise: str,
) -> dict[mesos.MachineID, None]:
    if not (machines := checked_machines(given, "machines")):
        raise Refusal("machines is empty")
    for machine in machines:
        if machine not in cluster.maintenance.windows:
            raise Refusal(f"machines: {describe(machine)} is not in the maintenance schedule")
        if not is_ready(machine):
            raise Refusal(f"machines: {describe(machine)} {otherwise}")
    return machines


def _change(
    cluster: Cluster, schedule: Schedule, down: Iterable[mesos.MachineID], answer: Answer
) -> None:
    stored = registry.StoredMaintenance(schedule, tuple(down))
    cause = agent_removal.MACHINE_DOWN

    def agents_down() -> list[str]:
        machines = set(stored.down)
        return [agent.id for agent in cluster.agents.values() if _machine(agent) in machines]

    def apply() -> None:
        agent_removal.apply_removal(cluster, agents_down(), cause)
        adopt(cluster, stored)

    writes = registry.MAINTENANCE.put("", stored) | agent_removal.removal_writes(
        cluster, agents_down(), cause
    )
    cluster.commit(writes, apply, answer)


def adopt(cluster: Cluster, stored: registry.StoredMaintenance) -> None:
    state = cluster.maintenance
    state.schedule, state.down = stored.schedule, dict.fromkeys(stored.down)
    state.windows = {
        machine_of(machine.hostname, machine.ip): window.unavailability
        for window in stored.schedule.windows
        for machine in window.machine_ids
    }
    for agent in cluster.agents.values():
        if (unavailability := state.windows.get(_machine(agent))) != agent.unavailability:
            agent.unavailability = unavailability
            cluster.rescind_all_on(agent)  # Fresh offers will show the change.
            cluster.allocator.clear_filters_on(agent.ledger)
            inverse_offers.reset_agent(cluster, agent)
            state.agents_to_ask_about[agent] = None


def status(cluster: Cluster) -> ClusterStatus:
    state = cluster.maintenance
    answers: dict[mesos.MachineID, list[allocator.InverseOfferStatus]] = {
        machine: [] for machine in state.windows if machine not in state.down
    }
    for agent, by_framework in state.answers.items():
        answers.get(_machine(agent), []).extend(by_framework.values())
    draining = [
        ClusterStatus.DrainingMachine(machine, tuple(given)) for machine, given in answers.items()
    ]
    return ClusterStatus(tuple(draining), tuple(state.down))


def _machine(agent: Agent) -> mesos.MachineID:
    return machine_of(agent.info.hostname, agent.url.address.ip)

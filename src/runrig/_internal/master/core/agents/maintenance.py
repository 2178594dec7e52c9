"""The maintenance schedule, and taking machines down and up.

A machine is a host name and an address, and every agent that has both is on it. While a machine is
scheduled, its agents' offers show the window and frameworks get inverse offers. When it goes down,
its agents are removed, and are not admitted until it is up again.
"""

import ipaddress
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.agents.removal import MACHINE_DOWN, AgentRemoval
from runrig._internal.master.core.effects import Answer
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent
from runrig._internal.master.core.state.registry import StoredMaintenance
from runrig._internal.master.core.validation import check_duration
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.scheduling.allocator import Allocator
from runrig.wire import mesos
from runrig.wire.allocator import InverseOfferStatus
from runrig.wire.maintenance import ClusterStatus, Schedule


class Maintenance:
    """Owns the schedule, the machines that are down, and each agent's `unavailability`."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        offers: Offers,
        inverse_offers: InverseOffers,
        removal: AgentRemoval,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._offers = offers
        self._inverse_offers = inverse_offers
        self._removal = removal
        self.schedule = Schedule()
        self._windows: dict[mesos.MachineID, mesos.Unavailability] = {}
        self._down: dict[mesos.MachineID, None] = {}

    def recover(self, stored: Mapping[str, bytes]) -> None:
        for found in registry.MAINTENANCE.read(stored).values():
            self._adopt(found)

    def is_down(self, hostname: str, ip: str) -> bool:
        return bool(self._down) and _machine(hostname, ip) in self._down

    def agent_admitted(self, agent: Agent) -> None:
        """Give the agent its machine's window, if there is one."""
        agent.unavailability = self._windows.get(_machine_of(agent)) if self._windows else None
        if agent.unavailability:
            self._inverse_offers.consider(agent)

    def status(self) -> ClusterStatus:
        """Return the scheduled machines with the answers to inverse offers, and those down."""
        answers: dict[mesos.MachineID, list[InverseOfferStatus]] = {
            machine: [] for machine in self._windows if machine not in self._down
        }
        for agent, by_framework in self._inverse_offers.answers.items():
            answers.get(_machine_of(agent), []).extend(by_framework.values())
        draining = [
            ClusterStatus.DrainingMachine(machine, tuple(given))
            for machine, given in answers.items()
        ]
        return ClusterStatus(tuple(draining), tuple(self._down))

    def update_schedule(self, schedule: Schedule, answer: Answer) -> None:
        for window in schedule.windows:
            if not window.machine_ids:
                raise Refusal("schedule: a window has no machine_ids")
            check_duration(window.unavailability.duration, "schedule: unavailability.duration")
        named = (machine for window in schedule.windows for machine in window.machine_ids)
        scheduled = _checked_machines(named, "schedule")
        for machine in self._down:
            if machine not in scheduled:
                raise Refusal(
                    f"schedule: {_describe(machine)} is down, and must be brought up first"
                )
        self._commit(schedule, self._down, answer)

    def start(self, given: tuple[mesos.MachineID, ...], answer: Answer) -> None:
        """Take machines down."""
        machines = self._scheduled_machines(given, must_be_down=False)
        self._commit(self.schedule, self._down | machines, answer)

    def stop(self, given: tuple[mesos.MachineID, ...], answer: Answer) -> None:
        """Bring machines up, and take them off the schedule."""
        machines, windows = self._scheduled_machines(given, must_be_down=True), []
        for window in self.schedule.windows:
            staying = [m for m in window.machine_ids if _machine(m.hostname, m.ip) not in machines]
            if staying:
                windows.append(replace(window, machine_ids=tuple(staying)))
        self._commit(Schedule(tuple(windows)), [m for m in self._down if m not in machines], answer)

    def _scheduled_machines(
        self, given: tuple[mesos.MachineID, ...], *, must_be_down: bool
    ) -> dict[mesos.MachineID, None]:
        if not (machines := _checked_machines(given, "machines")):
            raise Refusal("machines is empty")
        for machine in machines:
            if machine not in self._windows:
                raise Refusal(f"machines: {_describe(machine)} is not in the maintenance schedule")
            if must_be_down and machine not in self._down:
                raise Refusal(f"machines: {_describe(machine)} is not down")
            if not must_be_down and machine in self._down:
                raise Refusal(f"machines: {_describe(machine)} is already down")
        return machines

    def _commit(self, schedule: Schedule, down: Iterable[mesos.MachineID], answer: Answer) -> None:
        """Store the new state, together with the removal of the agents that go down."""
        stored = StoredMaintenance(schedule, tuple(down))

        def agents_down() -> list[str]:
            machines, agents = set(stored.down), self._agents.registered.values()
            return [agent.id for agent in agents if _machine_of(agent) in machines]

        def apply() -> None:
            for agent_id in agents_down():
                self._removal.apply(agent_id, MACHINE_DOWN)
            self._adopt(stored)

        writes = registry.MAINTENANCE.put("", stored)
        for agent_id in agents_down():
            writes |= self._agents.removal_writes(agent_id, MACHINE_DOWN.agent_state)
        self._context.commit(writes, apply, answer)

    def _adopt(self, stored: StoredMaintenance) -> None:
        self.schedule, self._down = stored.schedule, dict.fromkeys(stored.down)
        self._windows = {
            _machine(machine.hostname, machine.ip): window.unavailability
            for window in stored.schedule.windows
            for machine in window.machine_ids
        }
        for agent in self._agents.registered.values():
            if (unavailability := self._windows.get(_machine_of(agent))) != agent.unavailability:
                agent.unavailability = unavailability
                self._offers.rescind_all_on(agent)  # Fresh offers will show the change.
                self._allocator.clear_filters_on(agent.ledger)
                self._inverse_offers.reset_agent(agent)
                self._inverse_offers.consider(agent)


def _machine(hostname: str | None, ip: str | None) -> mesos.MachineID:
    """Return a machine's id in the form in which ids are compared."""
    return mesos.MachineID(hostname.lower() if hostname else None, ip or None)


def _machine_of(agent: Agent) -> mesos.MachineID:
    return _machine(agent.info.hostname, agent.url.address.ip)


def _checked_machines(given: Iterable[mesos.MachineID], field: str) -> dict[mesos.MachineID, None]:
    machines: dict[mesos.MachineID, None] = {}
    for machine in (_machine(entry.hostname, entry.ip) for entry in given):
        if not (machine.hostname or machine.ip):
            raise Refusal(f"{field}: a machine needs a hostname or an ip")
        try:
            ipaddress.IPv4Address(machine.ip or 0)
        except ValueError:
            raise Refusal(f"{field}: {machine.ip!r} is not an IPv4 address") from None
        if machine in machines:
            raise Refusal(f"{field}: {_describe(machine)} appears twice")
        machines[machine] = None
    return machines


def _describe(machine: mesos.MachineID) -> str:
    return f"the machine with hostname {machine.hostname!r} and ip {machine.ip!r}"

"""The invariants that must hold whatever fails.

The checker only looks, and shares no logic with what it checks.
"""

from collections import Counter

from runrig._internal.agent.core import stored_state
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import FrameworkState
from runrig._internal.master.core.views import ClusterView
from runrig._internal.resources import Resources
from runrig._internal.scheduling import audit
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.oracle import Oracle, TaskFacts
from runrig.wire.states import TERMINAL_TASK_STATES


class Violation(Exception):
    """An invariant was broken. The text says which."""


def require(holds: object, broken: str) -> None:
    if not holds:
        raise Violation(broken)


class Checker:
    """Compares the masters and agents with each other, and with what clients were promised."""

    def __init__(self, masters: MasterGroup, machines: list[Machine], oracle: Oracle) -> None:
        self._masters = masters
        self._machines = {machine.host: machine for machine in machines}
        self._oracle = oracle

    def check_processes(self, machine: Machine) -> None:
        """Check what runs on a machine. Call whenever a process starts there."""
        tasks = {p.task_id: p.order for p in machine.supervisor.running() if p.task_id}
        for name, capacity in machine.total.scalars.items():
            used = sum(order.resources.scalars.get(name, 0) for order in tasks.values())
            require(used <= capacity, f"{machine.host} is overcommitted in {name} by {[*tasks]}")
        for task_id, order in tasks.items():
            require(self._oracle.tasks[task_id].starts == 1, f"task {task_id} ran twice")
            for volume in order.volumes:
                has_data = volume.volume_id in machine.volumes
                require(has_data, f"volume {volume.volume_id} is lost under task {task_id}")

    def check_now(self) -> None:
        """Check what must hold at any moment."""
        cluster = self._masters.leader.cluster
        self._check_accounts(cluster)
        self._check_states(cluster)
        for (kind, *names), setting in self._oracle.settings.items():
            possible = setting.possible
            if kind == "volume":
                has_data = names[1] in self._machines[names[0]].volumes
                require(has_data or None in possible, f"the data of volume {names[1]} is lost")
            elif self._masters.leader.incarnation.is_alive:
                value = _setting_in(cluster, kind, names[0])
                is_moot = kind == "hold" and names[0] not in cluster.agents
                require(
                    value in possible or is_moot,
                    f"an acknowledged change is lost: {kind} of {names[0]} is {value},"
                    f" not one of {possible}",
                )

    def check_at_rest(self, removed_frameworks: set[str]) -> None:
        """Check what must hold once all is healed and all work is done."""
        self.check_now()
        cluster = self._masters.leader.cluster
        by_host = {agent.info.hostname: agent for agent in cluster.agents.values()}
        require(len(by_host) == len(cluster.agents), "a machine is listed twice")
        for host, machine in self._machines.items():
            stored = stored_state.load(machine.disk.records)
            require(by_host[host].ledger.total == stored.total, f"the master is wrong about {host}")
            self._check_volume_sizes(host, stored.total)
            require(not stored.checkpointed.tasks, f"{host} has ended tasks left in its store")
        for task_id, facts in self._oracle.tasks.items():
            if task_id.rpartition("-")[0] not in removed_frameworks:
                _check_task_facts(task_id, facts)

    def unfinished_work(self) -> str | None:
        """Return what the servers still have to finish, if anything."""
        cluster = self._masters.leader.cluster
        for host, machine in self._machines.items():
            if left := [p.task_id or "a group" for p in machine.supervisor.processes.values()]:
                return f"{host} still has the processes of {left}"
            if machine.agent.core.frameworks:
                return f"the agent on {host} still has tasks of {[*machine.agent.core.frameworks]}"
            agent = cluster.agents.get(machine.agent.core.context.agent_id)
            if agent is None or not cluster.is_active(agent):
                return f"{host} is not active"
        for agent in cluster.agents.values():
            if agent.link is None or not agent.is_empty:
                return f"the master still awaits something from agent {agent.id}"
        return None

    def _check_accounts(self, cluster: ClusterView) -> None:
        try:
            audit.check(cluster.ledger)
        except AssertionError as error:
            raise Violation(f"the accounts differ from a recount: {error}") from None
        states: Counter[str] = Counter()
        for agent in cluster.agents.values():
            held = [task.resources for task in agent.tasks.values()]
            held += [executor.resources for executor in agent.executors.values()]
            require(
                Resources.sum(held) == Resources.sum(agent.ledger.allocated.values()),
                f"the accounts of agent {agent.id} differ from what its tasks hold",
            )
            states.update(task.message.state for task in agent.tasks.values())
        for state in ("TASK_STAGING", "TASK_RUNNING"):
            require(
                cluster.stats.task_states[state] == states[state], f"the count of {state} is off"
            )

    def _check_states(self, cluster: ClusterView) -> None:
        """Check that each agent's and framework's state agrees with all else that is known."""
        listed = Counter[AgentState]()
        for agent_id, record in cluster.agent_records.items():
            state, agent = record.state, cluster.agents.get(agent_id)
            listed[state] += 1
            require(agent_id in cluster.agents_in(state), f"agent {agent_id} is in no index")
            if agent is None:
                possible = {AgentState.RECOVERED, AgentState.UNREACHABLE, AgentState.GONE}
            else:
                possible = {AgentState.DISCONNECTED if agent.link is None else AgentState.CONNECTED}
            require(state in possible, f"agent {agent_id} is wrongly {state.name}")
            if agent and agent.ledger.offers:
                require(cluster.is_active(agent), f"agent {agent_id} is offered, but not active")
        for state in set(AgentState) - {AgentState.UNKNOWN}:
            require(len(cluster.agents_in(state)) == listed[state], f"{state.name} has a stray")
        registered = listed[AgentState.CONNECTED] + listed[AgentState.DISCONNECTED]
        require(
            len(cluster.agents) == registered
            and cluster.agents.keys() == cluster.ledger.agents.keys(),
            "the allocator and the registry differ on which agents are registered",
        )
        for framework in cluster.frameworks.values():
            is_connected = framework.state is FrameworkState.CONNECTED
            require(
                is_connected == (framework.session is not None)
                and framework.state is not FrameworkState.REMOVED
                and framework.id not in cluster.removed_framework_ids,
                f"framework {framework.id} is wrongly {framework.state.name}",
            )
            for task in framework.unreachable_tasks.values():
                require(
                    task.agent_id.value not in cluster.agents,
                    f"task {task.task_id.value} is unreachable, but its agent is registered",
                )
        for offer in cluster.offers.values():
            holder = cluster.frameworks[offer.framework_role.framework_id]
            require(holder.session is not None, f"{holder.id} has an offer, but no session")

    def _check_volume_sizes(self, host: str, total: Resources) -> None:
        sizes = {kind.volume_id: kind.size // 1000 for kind in total if kind.volume_id}
        for (kind, *names), setting in self._oracle.settings.items():
            if kind == "volume" and names[0] == host:
                size = sizes.get(names[1])
                require(
                    size in setting.possible,
                    f"volume {names[1]} has the size {size}, not one of {setting.possible}",
                )


def _setting_in(cluster: ClusterView, kind: str, name: str) -> object:
    roles = cluster.ledger.roles
    match kind:
        case "weight":
            return roles.weights.get(name)
        case "guarantee":
            return roles.quotas[name].guarantees["cpus"] // 1000 if name in roles.quotas else None
        case "hold":
            return name in cluster.cordons or None
        case "gone":
            return cluster.agent_state(name) is AgentState.GONE or None
        case _:
            return (
                name in cluster.removed_framework_ids and name not in cluster.frameworks
            ) or None


def _check_task_facts(task_id: str, facts: TaskFacts) -> None:
    endings = {s.state for s in facts.heard if s.uuid and s.state in TERMINAL_TASK_STATES}
    require(len(endings) < 2, f"task {task_id} ended in two ways: {sorted(endings)}")
    may_be_killed = facts.was_told_to_end and not facts.is_of_job  # What a job's is owed is exact.
    if "TASK_FINISHED" in endings and not may_be_killed:
        require(facts.outcome == "TASK_FINISHED", f"task {task_id} did not really finish")
    if facts.is_owed and not facts.is_given_up:
        allowed = {facts.outcome, "TASK_KILLED"} if may_be_killed else {facts.outcome}
        require(
            endings & allowed,
            f"the terminal status of task {task_id} is lost: it was {facts.outcome},"
            f" and its framework heard {[status.state for status in facts.heard]}",
        )

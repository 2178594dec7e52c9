"""A model operator, who changes settings and volumes and remembers what was acknowledged."""

from collections.abc import Collection

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import Agent
from runrig._internal.resources import Resources, to_wire
from runrig._internal.simulation.faults.builders import reserved_disk, volume
from runrig._internal.simulation.faults.clock import Life
from runrig._internal.simulation.faults.masters import Masters
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.promises import Promises
from runrig.wire import mesos
from runrig.wire.master import Call
from runrig.wire.quota import QuotaConfig


class ModelOperator:
    """An operator who changes settings and volumes, and records what was acknowledged."""

    def __init__(
        self, network: Network, masters: Masters, promises: Promises, roles: list[str]
    ) -> None:
        self._network = network
        self._masters = masters
        self._promises = promises
        self._roles = roles
        self._clock = network.clock
        self._random = network.clock.random
        self._life = Life(network.clock, "operator")

    def act(self) -> None:
        """Make one random change."""
        agents = list(self._masters.leader.cluster.agents.values())
        role, choice = self._random.choice(self._roles), self._random.random()
        if choice < 0.2 or not agents:
            self._set_weight(role)
        elif choice < 0.4:
            self.set_guarantee(role, self._random.randint(1, 5))
        elif choice < 0.43:
            self._drain(self._random.choice(agents))
        elif choice < 0.5:
            self.reactivate_all()
        else:
            self._change_volume(self._random.choice(agents), role)

    def set_guarantee(self, role: str, cpus: int) -> None:
        config = QuotaConfig(role, {"cpus": mesos.Value.Scalar(cpus)})
        call = Call(type="UPDATE_QUOTA", update_quota=Call.UpdateQuota(True, (config,)))
        self._send(call, ("guarantee", role), cpus)

    def reactivate_all(self) -> None:
        for agent_id in self._masters.leader.cluster.cordons:
            body = Call.ReactivateAgent(mesos.AgentID(agent_id))
            self._send(Call(type="REACTIVATE_AGENT", reactivate_agent=body), ("hold", agent_id))

    def give_up_idle_guarantees(self) -> None:
        """Lower the guarantees, so that all work can finish.

        Unless all may borrow, they hold room for ever, and the rest may not fit a gang.
        """
        cluster = self._masters.leader.cluster
        for role in cluster.ledger.roles.by_name.values():
            if cluster.settings.preemption.mode != "on" and role.guarantees.get("cpus", 0) > 1000:
                self.set_guarantee(role.name, 1)

    def mark_one_gone(self) -> None:
        cluster = self._masters.leader.cluster
        if known := [*cluster.agents, *cluster.agents_in(AgentState.UNREACHABLE)]:
            self._mark_gone(self._random.choice(known))

    def mark_abandoned_ids_gone(self, in_use: Collection[str]) -> None:
        """Mark gone the unreachable agents whose ids no machine uses.

        An agent that crashed before it could store its id never returns under that id.
        """
        for agent_id in self._masters.leader.cluster.agents_in(AgentState.UNREACHABLE):
            if agent_id not in in_use:
                self._mark_gone(agent_id)

    def _mark_gone(self, agent_id: str) -> None:
        body = Call.MarkAgentGone(mesos.AgentID(agent_id))
        self._send(Call(type="MARK_AGENT_GONE", mark_agent_gone=body), ("gone", agent_id), True)

    def tear_down(self, framework_id: mesos.FrameworkID | None) -> None:
        if framework_id:
            call = Call(type="TEARDOWN", teardown=Call.Teardown(framework_id))
            self._send(call, ("removed", framework_id.value), True)

    def _set_weight(self, role: str) -> None:
        weight = self._random.randint(2, 9)
        body = Call.UpdateWeights((mesos.WeightInfo(weight, role),))
        self._send(Call(type="UPDATE_WEIGHTS", update_weights=body), ("weight", role), weight)

    def _drain(self, agent: Agent) -> None:
        deadline = self._random.choice((None, mesos.DurationInfo(3 * 10**9)))
        body = Call.DrainAgent(mesos.AgentID(agent.id), deadline=deadline)
        self._send(Call(type="DRAIN_AGENT", drain_agent=body), ("hold", agent.id), True)

    def _change_volume(self, agent: Agent, role: str) -> None:
        agent_id, host, total = mesos.AgentID(agent.id), agent.info.hostname, agent.ledger.total
        spare = total.where(lambda kind: kind.role and not kind.volume_id)
        volumes = [kind for kind in total if kind.volume_id]
        if not spare:
            reserve = Call.ReserveResources(agent_id, resources=(reserved_disk(role, 30),))
            self._send(Call(type="RESERVE_RESOURCES", reserve_resources=reserve), None)
            return
        if not volumes or self._clock.chance(0.3):
            name, owner = f"volume{self._clock.serial()}", next(iter(spare)).role
            create = Call.CreateVolumes(agent_id, (volume(str(owner), name, 10),))
            call = Call(type="CREATE_VOLUMES", create_volumes=create)
            self._send(call, ("volume", host, name), 10)
            return
        kind = self._random.choice(volumes)
        (message,), name = to_wire(Resources({kind: kind.size})), str(kind.volume_id)
        size = kind.size // 1000 + self._random.choice((-2, 3))
        target = volume(str(kind.role), name, size)
        if size < 1 or self._clock.chance(0.2):
            destroy = Call.DestroyVolumes(agent_id, (message,))
            self._send(
                Call(type="DESTROY_VOLUMES", destroy_volumes=destroy), ("volume", host, name)
            )
            return
        if size * 1000 > kind.size:
            grow = Call.GrowVolume(message, agent_id, target=target)
            call = Call(type="GROW_VOLUME", grow_volume=grow)
        else:
            shrink = Call.ShrinkVolume(message, agent_id, target=target)
            call = Call(type="SHRINK_VOLUME", shrink_volume=shrink)
        self._send(call, ("volume", host, name), size)

    def _send(self, call: Call, subject: tuple[str, ...] | None, value: object = None) -> None:
        """Post a call that sets `subject` to `value`.

        The attempt is recorded as it arrives, since a call may be overtaken.
        """
        leader = self._masters.leader

        def arrive() -> None:
            setting = self._promises.settings[subject] if subject else None
            attempt = setting.attempt(value) if setting else 0

            def answered(refusal: Refusal | None) -> None:
                self._clock.tell("operator", call.type, subject, value, refusal or "is done")
                if setting and not refusal:
                    setting.acknowledge(attempt)

            leader.operate(call, answered)

        self._network.post(self._life, leader.life, arrive)

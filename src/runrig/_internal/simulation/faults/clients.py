"""The model clients of the master: frameworks with work to run, and an operator."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.state.agent_registry import AgentState
from runrig._internal.master.core.state.records import Agent
from runrig._internal.resources import Resources, from_wire, to_wire
from runrig._internal.simulation.faults.clock import Action, Incarnation
from runrig._internal.simulation.faults.masters import MasterGroup
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.oracle import Oracle
from runrig._internal.simulation.faults.sessions import FrameworkSession
from runrig.wire import master, mesos
from runrig.wire.quota import QuotaConfig
from runrig.wire.scheduler import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

_Operation = mesos.Offer.Operation
_Disk = mesos.Resource.DiskInfo
_REPEAT_SECONDS = 4.0
_MEM = 64
_VOLUME_SIZE = 10
_MOST_VOLUMES = 3


@dataclass
class _LaunchedTask:
    cpus: int
    agent_id: mesos.AgentID
    launched_at: float
    is_unwanted: bool = False


class ModelFramework:
    """A framework that runs each of its jobs until one attempt ends by itself.

    It also makes volumes and task groups now and then, and reports what it hears to the oracle.
    """

    def __init__(
        self, network: Network, masters: MasterGroup, oracle: Oracle, info: mesos.FrameworkInfo
    ) -> None:
        self.info = info
        self.incarnation = Incarnation(network.clock, info.name)
        self.waiting: list[int] = []  # Each job's CPUs.
        self.attempts: dict[str, _LaunchedTask] = {}
        self.session = FrameworkSession(
            network, masters, self.incarnation, self._subscription, self._receive
        )
        self._clock = network.clock
        self._oracle = oracle
        self._role = info.roles[0]
        self._states_demand = any(each.type == "DEMAND_DRIVEN" for each in info.capabilities)
        self._creations: dict[str, Action] = {}  # By operation id: notes its acknowledgement.
        self._repeat_calls()

    @property
    def is_removed(self) -> bool:
        return self.session.is_removed

    @property
    def is_done(self) -> bool:
        return self.is_removed or not (self.waiting or self.attempts)

    def submit(self, cpus: int) -> None:
        self.waiting.append(cpus)
        if self._states_demand or len(self.waiting) == 1:
            self._request_offers()

    def kill_one(self) -> None:
        if self.attempts:
            self._kill(self._clock.random.choice(list(self.attempts)))

    def _subscription(self) -> Call.Subscribe | None:
        return None if self.is_removed else Call.Subscribe(self.info)

    def _receive(self, event: Event) -> None:
        if event.update:
            self._on_status(event.update.status)
        elif event.offers:
            for offer in event.offers.offers:
                self._use_offer(offer)
        elif event.update_operation_status:
            self._on_operation_status(event.update_operation_status.status)
        elif event.subscribed:
            self.info = replace(self.info, id=event.subscribed.framework_id)
            self._request_offers()

    def _repeat_calls(self) -> None:
        """Reconcile and ask for offers again, periodically, since any call may have been lost."""
        self.incarnation.after(_REPEAT_SECONDS, self._repeat_calls)
        old = [
            Call.Reconcile.Task(mesos.TaskID(name), attempt.agent_id)
            for name, attempt in self.attempts.items()
            if attempt.launched_at < self._clock.now - _REPEAT_SECONDS
        ]
        if old:
            self.session.call(Call(type="RECONCILE", reconcile=Call.Reconcile(tuple(old))))
        if self.waiting:
            self._request_offers()

    def _request_offers(self) -> None:
        if not self._states_demand:
            self.session.call(Call(type="REVIVE"))
            return
        requests = [
            mesos.Request(resources=_shape(cpus), count=self.waiting.count(cpus))
            for cpus in sorted(set(self.waiting))
        ]
        self.session.call(Call(type="REQUEST", request=Call.Request(tuple(requests))))

    def _use_offer(self, offer: mesos.Offer) -> None:
        offered = from_wire(offer.resources)
        free = offered.where(lambda kind: not kind.role).scalars
        cpus, mem = free.get("cpus", 0) / 1000, free.get("mem", 0) / 1000
        volumes = [resource for resource in offer.resources if resource.disk]
        operations: list[_Operation] = []
        if free.get("disk", 0) >= 2 * _VOLUME_SIZE * 1000:
            operations += self._create_volume(offer)
        tasks = []
        while self.waiting and self.waiting[0] <= cpus and mem >= _MEM:
            cpus, mem = cpus - self.waiting[0], mem - _MEM
            mounted = (volumes.pop(),) if volumes and self._clock.chance(0.5) else ()
            tasks.append(self._task(offer, self.waiting.pop(0), mounted))
        if len(tasks) > 1 and cpus >= 0.1 and mem >= _MEM and "disk" in free:
            operations.append(self._as_group(tasks))
        elif tasks:
            operations.append(_Operation("LAUNCH", launch=_Operation.Launch(tuple(tasks))))
        accept = Call.Accept((offer.id,), tuple(operations), mesos.Filters(_REPEAT_SECONDS))
        self.session.call(
            Call(type="ACCEPT", accept=accept),
            functools.partial(self._decline_if_unanswered, offer),
        )
        if not (self.waiting or self._states_demand):
            self.session.call(Call(type="SUPPRESS"))

    def _decline_if_unanswered(self, offer: mesos.Offer, refusal: Refusal | None) -> None:
        """Decline an offer whose ACCEPT may have been lost, or it would stay outstanding."""
        if refusal and self.session.subscribed:
            decline = Call(type="DECLINE", decline=Call.Decline((offer.id,)))
            self.session.call(decline, functools.partial(self._decline_if_unanswered, offer))

    def _task(
        self, offer: mesos.Offer, cpus: int, volumes: tuple[mesos.Resource, ...]
    ) -> mesos.TaskInfo:
        name = f"{self.info.name}-{self._clock.serial()}"
        self.attempts[name] = _LaunchedTask(cpus, offer.agent_id, self._clock.now)
        self._clock.log(self.incarnation.host, "launches", name, "on", offer.hostname)
        command = mesos.CommandInfo(value=name)
        resources = (*_shape(cpus), *volumes)
        return mesos.TaskInfo(name, mesos.TaskID(name), offer.agent_id, resources, command=command)

    def _as_group(self, tasks: list[mesos.TaskInfo]) -> _Operation:
        executor = mesos.ExecutorInfo(
            type="DEFAULT",
            executor_id=mesos.ExecutorID(f"pod-{tasks[0].name}"),
            resources=(*_shape(0.1), _scalar("disk", 1)),
        )
        group = _Operation.LaunchGroup(executor, mesos.TaskGroupInfo(tuple(tasks)))
        return _Operation("LAUNCH_GROUP", launch_group=group)

    def _create_volume(self, offer: mesos.Offer) -> list[_Operation]:
        if len(self._creations) >= _MOST_VOLUMES or not self._clock.chance(0.1):
            return []
        name = f"{self.info.name}-volume{len(self._creations)}"
        setting = self._oracle.settings["volume", offer.hostname, name]
        attempt = setting.attempt(_VOLUME_SIZE)
        self._creations[name] = functools.partial(setting.acknowledge, attempt)
        self._clock.log(self.incarnation.host, "creates", name, "on", offer.hostname)
        reserve = _Operation.Reserve(resources=(_reserved_disk(self._role, _VOLUME_SIZE),))
        create = _Operation.Create((_volume(self._role, name, _VOLUME_SIZE),))
        return [
            _Operation("RESERVE", reserve=reserve),
            _Operation("CREATE", mesos.OperationID(name), create=create),
        ]

    def _on_operation_status(self, status: mesos.OperationStatus) -> None:
        assert status.operation_id
        if status.state == "OPERATION_FINISHED":
            self._creations[status.operation_id.value]()
        if status.uuid:
            receipt = Call.AcknowledgeOperationStatus(
                status.uuid.value, status.operation_id, status.agent_id
            )
            self.session.call(
                Call(type="ACKNOWLEDGE_OPERATION_STATUS", acknowledge_operation_status=receipt)
            )

    def _on_status(self, status: mesos.TaskStatus) -> None:
        name = status.task_id.value
        self._clock.log(self.incarnation.host, "hears", name, status.state, status.reason or "")
        self._oracle.tasks[name].heard.append(status)
        if status.uuid and status.agent_id:
            receipt = Call.Acknowledge(status.agent_id, status.task_id, status.uuid)
            self.session.call(Call(type="ACKNOWLEDGE", acknowledge=receipt))
        attempt = self.attempts.get(name)
        if status.state in TERMINAL_TASK_STATES or status.state == "TASK_UNKNOWN":
            self.attempts.pop(name, None)
            if attempt and status.state not in ("TASK_FINISHED", "TASK_FAILED"):
                self.submit(attempt.cpus)
        elif attempt is None or attempt.is_unwanted:
            self._kill(name)

    def _kill(self, name: str) -> None:
        if attempt := self.attempts.get(name):
            attempt.is_unwanted = True
        self.session.call(Call(type="KILL", kill=Call.Kill(mesos.TaskID(name))))


def _shape(cpus: float) -> tuple[mesos.Resource, ...]:
    return _scalar("cpus", cpus), _scalar("mem", _MEM)


class ModelOperator:
    """An operator who changes settings and volumes, and records what was acknowledged."""

    def __init__(
        self, network: Network, masters: MasterGroup, oracle: Oracle, roles: list[str]
    ) -> None:
        self._network = network
        self._masters = masters
        self._oracle = oracle
        self._roles = roles
        self._clock = network.clock
        self._random = network.clock.random
        self._incarnation = Incarnation(network.clock, "operator")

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
        call = master.Call(
            type="UPDATE_QUOTA", update_quota=master.Call.UpdateQuota(True, (config,))
        )
        self._send(call, ("guarantee", role), cpus)

    def reactivate_all(self) -> None:
        for agent_id in self._masters.leader.cluster.cordons:
            body = master.Call.ReactivateAgent(mesos.AgentID(agent_id))
            self._send(
                master.Call(type="REACTIVATE_AGENT", reactivate_agent=body), ("hold", agent_id)
            )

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
        body = master.Call.MarkAgentGone(mesos.AgentID(agent_id))
        self._send(
            master.Call(type="MARK_AGENT_GONE", mark_agent_gone=body), ("gone", agent_id), True
        )

    def tear_down(self, framework_id: mesos.FrameworkID | None) -> None:
        if framework_id:
            call = master.Call(type="TEARDOWN", teardown=master.Call.Teardown(framework_id))
            self._send(call, ("removed", framework_id.value), True)

    def _set_weight(self, role: str) -> None:
        weight = self._random.randint(2, 9)
        body = master.Call.UpdateWeights((mesos.WeightInfo(weight, role),))
        self._send(
            master.Call(type="UPDATE_WEIGHTS", update_weights=body), ("weight", role), weight
        )

    def _drain(self, agent: Agent) -> None:
        deadline = self._random.choice((None, mesos.DurationInfo(3 * 10**9)))
        body = master.Call.DrainAgent(mesos.AgentID(agent.id), deadline=deadline)
        self._send(master.Call(type="DRAIN_AGENT", drain_agent=body), ("hold", agent.id), True)

    def _change_volume(self, agent: Agent, role: str) -> None:
        agent_id, host, total = mesos.AgentID(agent.id), agent.info.hostname, agent.ledger.total
        spare = total.where(lambda kind: kind.role and not kind.volume_id)
        volumes = [kind for kind in total if kind.volume_id]
        if not spare:
            reserve = master.Call.ReserveResources(agent_id, resources=(_reserved_disk(role, 30),))
            self._send(master.Call(type="RESERVE_RESOURCES", reserve_resources=reserve), None)
            return
        if not volumes or self._clock.chance(0.3):
            name, owner = f"volume{self._clock.serial()}", next(iter(spare)).role
            create = master.Call.CreateVolumes(agent_id, (_volume(str(owner), name, 10),))
            call = master.Call(type="CREATE_VOLUMES", create_volumes=create)
            self._send(call, ("volume", host, name), 10)
            return
        kind = self._random.choice(volumes)
        (message,), name = to_wire(Resources({kind: kind.size})), str(kind.volume_id)
        size = kind.size // 1000 + self._random.choice((-2, 3))
        target = _volume(str(kind.role), name, size)
        if size < 1 or self._clock.chance(0.2):
            destroy = master.Call.DestroyVolumes(agent_id, (message,))
            self._send(
                master.Call(type="DESTROY_VOLUMES", destroy_volumes=destroy), ("volume", host, name)
            )
            return
        if size * 1000 > kind.size:
            grow = master.Call.GrowVolume(message, agent_id, target=target)
            call = master.Call(type="GROW_VOLUME", grow_volume=grow)
        else:
            shrink = master.Call.ShrinkVolume(message, agent_id, target=target)
            call = master.Call(type="SHRINK_VOLUME", shrink_volume=shrink)
        self._send(call, ("volume", host, name), size)

    def _send(
        self, call: master.Call, subject: tuple[str, ...] | None, value: object = None
    ) -> None:
        """Post a call that sets `subject` to `value`.

        The attempt is recorded as it arrives, since a call may be overtaken.
        """
        leader = self._masters.leader

        def arrive() -> None:
            setting = self._oracle.settings[subject] if subject else None
            attempt = setting.attempt(value) if setting else 0

            def answered(refusal: Refusal | None) -> None:
                self._clock.log("operator", call.type, subject, value, refusal or "is done")
                if setting and not refusal:
                    setting.acknowledge(attempt)

            leader.operate(call, answered)

        self._network.post(self._incarnation, leader.incarnation, arrive)


def _scalar(name: str, amount: float) -> mesos.Resource:
    return mesos.Resource(name, "SCALAR", scalar=mesos.Value.Scalar(amount))


def _reserved_disk(role: str, size: float) -> mesos.Resource:
    reservation = mesos.Resource.ReservationInfo("DYNAMIC", role)
    return replace(_scalar("disk", size), reservations=(reservation,))


def _volume(role: str, name: str, size: float) -> mesos.Resource:
    disk = _Disk(_Disk.Persistence(name), mesos.Volume(mode="RW", container_path=name))
    return replace(_reserved_disk(role, size), disk=disk)

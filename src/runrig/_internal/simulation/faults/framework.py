"""A model framework, which runs each of its jobs until one attempt ends by itself."""

import functools
from dataclasses import dataclass

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.resources import from_wire
from runrig._internal.simulation.faults.builders import reserved_disk, scalar, volume
from runrig._internal.simulation.faults.clock import Action, Life
from runrig._internal.simulation.faults.masters import Masters
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.promises import Promises
from runrig._internal.simulation.faults.sessions import FrameworkSession
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event
from runrig.wire.states import TERMINAL_TASK_STATES

_Operation = mesos.Offer.Operation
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
        self, network: Network, masters: Masters, promises: Promises, info: mesos.FrameworkInfo
    ) -> None:
        self.info = info
        self.life = Life(network.clock, info.name)
        self.waiting: list[int] = []  # Each job's CPUs.
        self.attempts: dict[str, _LaunchedTask] = {}
        self.is_removed = False
        self.session = FrameworkSession(
            network, masters, self.life, self._subscription, self._receive
        )
        self._clock = network.clock
        self._promises = promises
        self._role = info.roles[0]
        self._states_demand = any(each.type == "DEMAND_DRIVEN" for each in info.capabilities)
        self._creations: dict[str, Action] = {}  # By operation id: notes its acknowledgement.
        self._repeat_calls()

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
        elif event.error and "has been removed" in event.error.message:
            self.is_removed = True

    def _repeat_calls(self) -> None:
        """Reconcile and ask for offers again, periodically, since any call may have been lost."""
        self.life.after(_REPEAT_SECONDS, self._repeat_calls)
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
        self._clock.tell(self.life.host, "launches", name, "on", offer.hostname)
        command = mesos.CommandInfo(value=name)
        resources = (*_shape(cpus), *volumes)
        return mesos.TaskInfo(name, mesos.TaskID(name), offer.agent_id, resources, command=command)

    def _as_group(self, tasks: list[mesos.TaskInfo]) -> _Operation:
        executor = mesos.ExecutorInfo(
            type="DEFAULT",
            executor_id=mesos.ExecutorID(f"pod-{tasks[0].name}"),
            resources=(*_shape(0.1), scalar("disk", 1)),
        )
        group = _Operation.LaunchGroup(executor, mesos.TaskGroupInfo(tuple(tasks)))
        return _Operation("LAUNCH_GROUP", launch_group=group)

    def _create_volume(self, offer: mesos.Offer) -> list[_Operation]:
        if len(self._creations) >= _MOST_VOLUMES or not self._clock.chance(0.1):
            return []
        name = f"{self.info.name}-volume{len(self._creations)}"
        setting = self._promises.settings["volume", offer.hostname, name]
        attempt = setting.attempt(_VOLUME_SIZE)
        self._creations[name] = functools.partial(setting.acknowledge, attempt)
        self._clock.tell(self.life.host, "creates", name, "on", offer.hostname)
        reserve = _Operation.Reserve(resources=(reserved_disk(self._role, _VOLUME_SIZE),))
        create = _Operation.Create((volume(self._role, name, _VOLUME_SIZE),))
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
        self._clock.tell(self.life.host, "hears", name, status.state, status.reason or "")
        self._promises.tasks[name].heard.append(status)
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
    return scalar("cpus", cpus), scalar("mem", _MEM)

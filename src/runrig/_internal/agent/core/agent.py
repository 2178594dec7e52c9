"""The agent as a function from an event and the time to effects."""

from collections import deque

from msgspec.structs import replace

from runrig._internal.agent.core import events, stored_state
from runrig._internal.agent.core.container import Executor
from runrig._internal.agent.core.context import AgentSettings, Context, RandomBits
from runrig._internal.agent.core.effects import Effect, HangUp, Stopped
from runrig._internal.agent.core.executors.custom import CustomExecutor, check_call
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.core.framework import DropCause, Framework
from runrig._internal.agent.core.grace import seconds
from runrig._internal.agent.core.operations import Operations
from runrig._internal.agent.core.operator_containers import OperatorContainers
from runrig._internal.agent.core.process_tree import Container
from runrig._internal.agent.core.recovery import Recovery
from runrig._internal.agent.core.statuses import KillCause, drained, lost_or, task_priorities
from runrig._internal.agent.core.task import Task
from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceKind, to_wire
from runrig.wire import mesos
from runrig.wire.executor import Call

MAX_COMPLETED_FRAMEWORKS = 50
MAX_WAITING_MESSAGES = 100_000
_LAUNCHES = (messages.Launch, messages.LaunchGroup)

_log = Logger(__name__)


class Agent:
    def __init__(
        self, settings: AgentSettings, stored: stored_state.StoredState, random_bits: RandomBits
    ) -> None:
        self.context = Context(settings, stored, random_bits)
        self.operations = Operations(self.context, stored, self._is_in_use, self._hang_up)
        self.frameworks: dict[str, Framework] = {}
        self.completed_frameworks: dict[str, Framework] = {}
        self.master: mesos.MasterInfo | None = None
        self.drain: tuple[mesos.DrainConfig, float] | None = None  # With its Unix time.
        self._waiting: deque[messages.ToAgent] = deque()  # Behind an operation.
        self._must_register = False
        self._told_condition = self.context.condition
        self._master_runs_jobs = False  # An older one cannot decode `Condition`.
        self._stop_reason: str | None = None
        self._must_unregister = self._stopped = self._leaves_checkpointed = False
        self._requested = OperatorContainers(self.context)
        self._recovery = Recovery(
            self.context, stored.checkpointed, self._framework, self._requested
        )

    @property
    def running(self) -> dict[str, Executor]:
        """The containers of executors, and of command tasks."""
        containers = self.context.containers.items()
        return {key: c for key, c in containers if isinstance(c, Executor) and "." not in key}

    @property
    def info(self) -> mesos.AgentInfo:
        agent_id = self.context.agent_id
        return replace(self.context.settings.info, id=mesos.AgentID(agent_id) if agent_id else None)

    @property
    def takes_containers(self) -> bool:
        return bool(self.context.agent_id) and self._stop_reason is None

    def find_container(self, container_id: str) -> Container | None:
        """It may have ended."""
        live, ended = self.context.containers, self._requested.ended
        if found := live.get(container_id) or ended.get(container_id):
            return found
        owners = (*self.frameworks.values(), *self.completed_frameworks.values())
        known = (container for owner in owners for container in owner.known_containers())
        return next((container for container in known if container.id == container_id), None)

    def handle(self, event: events.Event, now: float, unix_time: float) -> list[Effect]:
        """Deadlines go by `now`, which never runs backwards. `Tick` is due at `next_deadline`."""
        context = self.context
        context.timers.now, context.unix_time = now, unix_time
        self._react(event)
        self._catch_up()
        context.timers.run_due()
        context.checkpoints.flush()
        if not self.operations.queue:
            self._register_or_stop()
        effects, context.effects = context.effects, []
        return effects

    def next_deadline(self) -> float:
        return self.context.timers.earliest()

    def admit(self, call: Call) -> str:
        """The container of the executor that makes a valid call. Changes nothing."""
        check_call(call)
        framework_id, executor_id = call.framework_id.value, call.executor_id.value
        if (framework := self.frameworks.get(framework_id)) is None:
            raise Refusal(f"framework_id {framework_id!r} has nothing on this agent")
        if not isinstance(executor := framework.executors.get(executor_id), CustomExecutor):
            raise Refusal(f"executor_id {executor_id!r} is not running on this agent")
        executor.admit(call)
        return executor.id

    def _react(self, event: events.Event) -> None:
        match event:
            case events.Tick():
                pass
            case events.ProcessStarted() | events.ProcessEnded() | events.ProcessNotStarted():
                self._recovery.on_report(event)
            case events.ContainersRecovered():
                self._recovery.survey(event)
                for framework in list(self.frameworks.values()):
                    framework.leave_if_idle()
                self.context.lease.begin()
            case events.ProcessPaused(container_id, since):
                if isinstance(command := self.context.containers.get(container_id), JobExecutor):
                    command.on_paused(since)
            case events.ConditionChanged(condition):
                if self._stop_reason is None:
                    self.context.condition = condition
                    self._tell_condition()
            case messages.Heard():  # It waits behind no operation.
                self.context.lease.on_heard(event)
                self._master_runs_jobs = True
                self._tell_condition()
            case events.MastersAnswered(answered, leadership):
                answered(leadership)
            case events.LimitExceeded(container_id, limitation):
                if container := self.context.containers.get(container_id):
                    container.on_overstepped(limitation)
            case events.ExecutorCalled(container_id, call):
                if isinstance(
                    executor := self.context.containers.get(container_id), CustomExecutor
                ):
                    executor.on_call(call)
            case events.ExecutorDisconnected(container_id):
                if isinstance(
                    executor := self.context.containers.get(container_id), CustomExecutor
                ):
                    executor.on_disconnected()
            case (
                events.ContainerRequested()
                | events.ContainerSignalled()
                | events.ContainerRemoved()
            ):
                self._requested.obey(event)
            case events.EffectDone(then, failure):
                then(failure)
            case events.LinkOpened():
                self._must_register = True
            case events.LinkClosed():
                self._lose_link()
            case events.Stop(for_good, leave_checkpointed, reason):
                self._must_unregister |= for_good
                self._stop(reason, for_good, leave_checkpointed)
            case _ if len(self._waiting) + len(self.operations.queue) < MAX_WAITING_MESSAGES:
                self._waiting.append(event)
            case _:
                self._hang_up()

    def _catch_up(self) -> None:
        waiting, operations = self._waiting, self.operations
        while waiting and not (type(waiting[0]) in _LAUNCHES and operations.ahead_of_disk):
            self._obey(waiting.popleft())

    def _register_or_stop(self) -> None:
        if self._stop_reason is None:
            if self._must_register and self._recovery.done:
                self._register()
        elif self.context.checkpoints.settled and not (self._stopped or self._doomed()):
            self._stopped = True
            if self._must_unregister:
                self.context.send(messages.Unregister())
            self.context.emit(Stopped(self._stop_reason))

    def _obey(self, message: messages.ToAgent) -> None:
        match message:
            case messages.Acknowledge(framework_id, task_id, uuid, resume):
                if framework := self.frameworks.get(framework_id):
                    framework.acknowledge(task_id, uuid, resume)
            case messages.Launch() | messages.LaunchGroup():
                self._launch(message)
            case messages.Kill():
                self._kill(message)
            case messages.Notice(framework_id, task_id):
                if (task := self._task(framework_id, task_id)) and task.container:
                    task.container.give_notice(task, message)
            case messages.Preempt(framework_id, task_id, text, max_grace):
                if (task := self._task(framework_id, task_id)) and task.container:
                    task.container.preempt(task, text, max_grace)
            case messages.ExecutorMessage(framework_id, executor_id, data):
                framework = self.frameworks.get(framework_id)
                executor = framework.executors.get(executor_id) if framework else None
                if isinstance(executor, CustomExecutor):
                    executor.deliver(data)
            case messages.ShutdownExecutor(framework_id, executor_id):
                if framework := self.frameworks.get(framework_id):
                    framework.shut_down_executor(executor_id)
            case messages.ShutdownFramework(framework_id):
                self._shut_down_framework(framework_id)
            case messages.UpdateFramework(info):
                self._update_framework(info)
            case messages.ApplyOperation() if self._stop_reason is None:
                self.operations.submit(message)
            case messages.AcknowledgeOperation(uuid):
                self.operations.forget([uuid])
            case messages.Registered():
                self._on_registered(message)
            case messages.Drain(config):
                self._drain(config)
            case messages.Reactivate():
                self.drain = None
                for container in self.context.containers.values():
                    if isinstance(container, JobExecutor):
                        container.on_reactivated()
            case messages.Shutdown(reason):
                _log.warning("The master has shut this agent down: {}", reason)
                self._stop(f"The agent was shut down: {reason}", for_good=True)

    # The link

    def _register(self) -> None:
        self._must_register = False
        self.context.news = []
        frameworks = self.frameworks.values()
        register = messages.Register(
            self.info,
            self.context.settings.ip,
            to_wire(self.operations.total),
            frameworks=tuple(framework.info for framework in frameworks),
            executors=tuple(e.info for f in frameworks for e in f.executors.values()),
            tasks=tuple(task.record() for task in self._tasks()),
            operations=tuple(self.operations.feedback.unacknowledged.values()),
            standings=task_priorities((task.framework.id, task.info) for task in self._tasks()),
            runs_jobs=True,
            former_ids=self.context.settings.former_ids,
            condition=self.context.condition,
            is_copy=self.context.settings.is_copy,
            instance=self.context.settings.instance,
            sent_at=self.context.timers.now,
        )
        self._told_condition = register.condition
        self.context.emit(register)

    def _on_registered(self, message: messages.Registered) -> None:
        context = self.context
        _log.info("Registered with the master as agent {agent_id}", agent_id=message.agent_id)
        if message.agent_id != context.agent_id and self._stop_reason is None:
            context.take_id(message.agent_id)
        self.master, self.drain = message.master, None
        news, context.news, context.registered = context.news or [], None, True
        for framework in self.frameworks.values():
            framework.repeat_updates()
        self.operations.feedback.repeat()
        context.effects += news
        for container in list(context.containers.values()):
            if isinstance(container, JobExecutor):
                container.say_if_paused()
        self._tell_condition()

    def _tell_condition(self) -> None:
        context = self.context
        is_news = context.condition != self._told_condition
        if is_news and context.registered and self._master_runs_jobs:
            self._told_condition = context.condition
            context.send(context.condition)

    def _lose_link(self) -> None:
        self.context.registered, self.context.news, self._must_register = False, None, False
        self._master_runs_jobs = False
        # The master decided these on what it then knew. `Register` will tell it what was done.
        self.operations.drop_waiting()
        self._waiting.clear()

    def _hang_up(self) -> None:
        if self.context.registered:
            self._lose_link()
            self.context.emit(HangUp())

    # Tasks

    def _tasks(self) -> list[Task]:
        return [task for owner in self.frameworks.values() for task in owner.tasks.values()]

    def _task(self, framework_id: str, task_id: str) -> Task | None:
        framework = self.frameworks.get(framework_id)
        return framework.tasks.get(task_id) if framework else None

    def _is_in_use(self, volume: ResourceKind) -> bool:
        held = (kind for container in self.running.values() for kind in container.volumes)
        return any((kind.role, kind.volume_id) == (volume.role, volume.volume_id) for kind in held)

    def _launch(self, launch: messages.Launch | messages.LaunchGroup) -> None:
        framework = self._framework(launch.framework)
        framework.update(launch.framework)
        if framework.shutting_down:
            for info in launch.tasks:
                self._disown(framework.id, info.task_id, "The framework is being shut down")
            for executor_id in sorted(framework.unstarted_executors(launch)):
                self.context.send(messages.ExecutorExited(framework.id, executor_id))
        else:
            framework.launch(launch, self._obstacle())

    def _obstacle(self) -> DropCause | None:
        if self._stop_reason is not None:
            return "REASON_AGENT_DISCONNECTED", "The agent is stopping"
        return ("REASON_AGENT_DRAINING", "The agent is draining") if self.drain else None

    def _kill(self, kill: messages.Kill) -> None:
        if task := self._task(kill.framework_id, kill.task_id):
            task.kill(kill.kill_policy)
        else:
            task_id = mesos.TaskID(kill.task_id)
            self._disown(kill.framework_id, task_id, "The agent does not have this task")

    def _disown(self, framework_id: str, task_id: mesos.TaskID, message: str) -> None:
        """With no uuid, since nobody might be there to acknowledge it."""
        status = mesos.TaskStatus(
            task_id,
            "TASK_LOST",
            message,
            "SOURCE_AGENT",
            "REASON_TASK_UNKNOWN",
            agent_id=self.info.id,
            timestamp=self.context.unix_time,
        )
        self.context.send(messages.StatusUpdate(framework_id, status, status.state))

    def _drain(self, config: mesos.DrainConfig) -> None:
        self.drain = (config, self.context.unix_time)
        longest = seconds(config.max_grace_period) if config.max_grace_period else None
        for task in self._tasks():
            if task.container and not task.ended:
                task.container.drain(task, longest, drained(task.framework.info, config))

    def _stop(self, reason: str, for_good: bool, leave_checkpointed: bool = False) -> None:
        if self._stop_reason is None or not leave_checkpointed:
            self._leaves_checkpointed = leave_checkpointed
        self._stop_reason = self._stop_reason or reason
        self.context.stopping = True
        if for_good:
            self.context.give_up_id()
            self.operations.forget(list(self.operations.feedback.unacknowledged))
        for task in self._tasks():
            if not (self._leaves_checkpointed and task.framework.durable):
                state = lost_or(task.framework.info, "TASK_GONE")
                task.expect(KillCause(state, "REASON_AGENT_DISCONNECTED", reason))
        if self._doomed():  # Or the room that they free would be offered, and each launch dropped.
            self.context.condition = replace(self.context.condition, outage="it is stopping")
            self._tell_condition()
        for container in self._doomed():
            container.shut_down(self.context.settings.executor_shutdown_grace_period)
        self.context.checkpoints.hurry()

    def _doomed(self) -> list[Container]:
        containers = self.context.containers.values()
        return [c for c in containers if not (self._leaves_checkpointed and c.durable)]

    # Frameworks

    def _framework(self, info: mesos.FrameworkInfo) -> Framework:
        assert info.id
        key = info.id.value
        if key not in self.frameworks:
            earlier = self.completed_frameworks.pop(key, None)
            self.frameworks[key] = earlier or Framework(self.context, info, self._retire)
        return self.frameworks[key]

    def _update_framework(self, info: mesos.FrameworkInfo) -> None:
        if info.id and (framework := self.frameworks.get(info.id.value)):
            framework.update(info)
            framework.repeat_updates()
        self.operations.feedback.repeat()

    def _shut_down_framework(self, framework_id: str) -> None:
        self.operations.forget(self.operations.feedback.of_framework(framework_id))
        if framework := self.frameworks.get(framework_id):
            framework.shut_down()
        else:
            self.context.tell(messages.FrameworkEnded(framework_id))

    def _retire(self, framework: Framework) -> None:
        if self.frameworks.get(framework.id) is not framework:
            return
        if framework.shutting_down:
            framework.shutting_down = False
            self.context.tell(messages.FrameworkEnded(framework.id))
        self.completed_frameworks[framework.id] = self.frameworks.pop(framework.id)
        if len(self.completed_frameworks) > MAX_COMPLETED_FRAMEWORKS:
            del self.completed_frameworks[next(iter(self.completed_frameworks))]

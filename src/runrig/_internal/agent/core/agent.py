"""The entrance to the agent's core: a function from an event and the time to effects.

`Agent.handle` does the same for every event: it reacts, runs the timers that are due, begins a
checkpoint if one is wanted, and returns the effects that have gathered.

The master's messages are handled in order. A launch may need a reservation or a volume that the
master has only just ordered, so it waits, with all that follows it, until the operations before it
are on disk. Whatever waits is dropped with the link, since the next `Register` tells the master the
whole truth and it decides afresh.
"""

from collections import deque

from msgspec.structs import replace

from runrig._internal.agent.core import events, launcher, stored_state
from runrig._internal.agent.core.container import Container
from runrig._internal.agent.core.context import AgentSettings, Context, RandomBits
from runrig._internal.agent.core.effects import Effect, HangUp, Stopped
from runrig._internal.agent.core.executors.custom import CustomExecutor, check_call
from runrig._internal.agent.core.executors.job import JobExecutor
from runrig._internal.agent.core.framework import Executor, Framework, Task
from runrig._internal.agent.core.kill_policy import seconds
from runrig._internal.agent.core.lease import Lease
from runrig._internal.agent.core.operations import Operations
from runrig._internal.agent.core.operator_containers import OperatorContainers
from runrig._internal.agent.core.recovery import Recovery
from runrig._internal.agent.core.statuses import (
    DRAINED,
    IDLE_GPUS,
    PREEMPTED,
    KillCause,
    drained,
    lost_or,
    preempted,
    task_priorities,
)
from runrig._internal.agent.core.use import UseReporter, reported_use
from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.net.link import messages
from runrig._internal.resources import ResourceKind, to_wire
from runrig.wire import mesos
from runrig.wire.executor import Call

MAX_COMPLETED_FRAMEWORKS = 50
MAX_WAITING_MESSAGES = 100_000
_LAUNCHES = (messages.LaunchTasks, messages.LaunchGroup)

_log = Logger(__name__)


class Agent:
    """All of an agent's state and decisions."""

    def __init__(
        self, settings: AgentSettings, stored: stored_state.StoredState, random_bits: RandomBits
    ) -> None:
        self.context = Context(settings, stored, random_bits)
        self.containers: dict[str, Container] = {}  # Those that have not ended, nested or not.
        self.lease = Lease(self.context, stored.lease)
        self.use = UseReporter(self.context, self.containers)
        self.operations = Operations(self.context, stored, self._is_in_use, self._hang_up)
        self.frameworks: dict[str, Framework] = {}
        self.completed_frameworks: dict[str, Framework] = {}
        self.master: mesos.MasterInfo | None = None
        self.drain: tuple[mesos.DrainConfig, float] | None = None  # With its Unix time.
        self._waiting: deque[messages.ToAgent] = deque()  # Behind an operation.
        self._must_register = False
        self._sent_condition = self.context.condition
        self._master_runs_jobs = False  # An older one cannot decode `AgentCondition`.
        self._stop_reason: str | None = None
        self._must_unregister = self._stopped = self._leaves_checkpointed = False
        self._operator_containers = OperatorContainers(self.context, self.containers)
        self._recovery = Recovery(
            self.context,
            self.containers,
            stored.checkpointed,
            self._framework,
            self._operator_containers,
        )

    @property
    def running(self) -> dict[str, Executor]:
        """The executors that have not ended, by container id, without the members of groups."""
        containers = self.containers.items()
        return {key: c for key, c in containers if isinstance(c, Executor) and "." not in key}

    @property
    def info(self) -> mesos.AgentInfo:
        agent_id = self.context.agent_id
        return replace(self.context.settings.info, id=mesos.AgentID(agent_id) if agent_id else None)

    @property
    def takes_containers(self) -> bool:
        """Whether an operator may launch a container now."""
        return bool(self.context.agent_id) and self._stop_reason is None

    def find_container(self, container_id: str) -> Container | None:
        """Return a container that is still on record, even one that has ended."""
        live, ended = self.containers, self._operator_containers.ended
        if found := live.get(container_id) or ended.get(container_id):
            return found
        owners = (*self.frameworks.values(), *self.completed_frameworks.values())
        known = (container for owner in owners for container in owner.known_executors())
        return next((container for container in known if container.id == container_id), None)

    def handle(self, event: events.Event, now: float, unix_time: float) -> list[Effect]:
        """Take an event, and return the effects to carry out, in order.

        Deadlines go by `now`, which never runs backwards. A `Tick` is due at `next_deadline`.
        """
        context = self.context
        context.timers.now, context.unix_time = now, unix_time
        self._on_event(event)
        self._handle_waiting()
        context.timers.run_due()
        context.checkpoints.flush()
        if not self.operations.queue:
            self._register_or_stop()
        effects, context.effects = context.effects, []
        return effects

    def next_deadline(self) -> float:
        return self.context.timers.earliest()

    def admit(self, call: Call) -> str:
        """Check a custom executor's call, and return its container's id. It changes nothing.

        Raises Refusal.
        """
        check_call(call)
        framework_id, executor_id = call.framework_id.value, call.executor_id.value
        if (framework := self.frameworks.get(framework_id)) is None:
            raise Refusal(f"framework_id {framework_id!r} has nothing on this agent")
        if not isinstance(executor := framework.named_executors.get(executor_id), CustomExecutor):
            raise Refusal(f"executor_id {executor_id!r} is not running on this agent")
        executor.admit(call)
        return executor.id

    def _on_event(self, event: events.Event) -> None:
        """Handle an event. Most messages from the master only join `_waiting` here."""
        match event:
            case events.Tick():
                pass
            case events.ProcessStarted() | events.ProcessEnded() | events.ProcessNotStarted():
                self._recovery.on_report(event)
            case events.ContainersRecovered():
                self._recovery.reconcile(event)
                for framework in list(self.frameworks.values()):
                    framework.leave_if_idle()
                self.lease.begin()
            case events.ProcessPaused(container_id, since):
                if isinstance(command := self.containers.get(container_id), JobExecutor):
                    command.on_paused(since)
            case events.ConditionChanged(condition):
                if self._stop_reason is None:
                    self.context.condition = condition
                    self._send_condition()
            case events.ContainersMeasured(measurements, at):
                self.use.on_measured(measurements, at)
            case messages.LeaseRenewal():  # It waits behind no operation.
                self.lease.on_renewal(event)
                self.use.interval = event.use_interval
                self._master_runs_jobs = True
                self._send_condition()
            case events.MastersAnswered(leadership):
                self.lease.on_masters_answered(leadership)
            case events.LimitExceeded(container_id, limitation):
                if container := self.containers.get(container_id):
                    container.on_limit_exceeded(limitation)
            case events.ExecutorCalled(container_id, call):
                if isinstance(executor := self.containers.get(container_id), CustomExecutor):
                    executor.on_call(call)
            case events.ExecutorDisconnected(container_id):
                if isinstance(executor := self.containers.get(container_id), CustomExecutor):
                    executor.on_disconnected()
            case (
                events.ContainerRequested()
                | events.ExecRequested()
                | events.ContainerSignalled()
                | events.ContainerRemoved()
            ):
                self._operator_containers.handle(event)
            case events.EffectDone(effect_id, failure):
                self.context.on_answer(effect_id, failure)
            case events.ProbeAnswered(effect_id, code, failure):
                self.context.on_answer(effect_id, code, failure)
            case events.LinkOpened():
                self._must_register = True
            case events.LinkClosed():
                self._on_link_lost()
            case events.Stop(for_good, leave_checkpointed, reason):
                self._must_unregister |= for_good
                self._stop(reason, for_good, leave_checkpointed)
            case _ if len(self._waiting) + len(self.operations.queue) < MAX_WAITING_MESSAGES:
                self._waiting.append(event)
            case _:
                self._hang_up()

    def _handle_waiting(self) -> None:
        """Handle the master's messages, up to a launch that must wait for an operation."""
        waiting, operations = self._waiting, self.operations
        while waiting:
            if type(waiting[0]) in _LAUNCHES and operations.ahead_of_disk:
                return
            self._on_message(waiting.popleft())

    def _register_or_stop(self) -> None:
        """Register if that is due, or finish stopping if nothing is left to wait for."""
        if self._stop_reason is None:
            if self._must_register and self._recovery.done:
                self._register()
        elif self.context.checkpoints.settled and not (self._stopped or self._containers_to_end()):
            self._stopped = True
            if self._must_unregister:
                self.context.send(messages.Unregister())
            self.context.emit(Stopped(self._stop_reason))

    def _on_message(self, message: messages.ToAgent) -> None:
        """Handle the next message from the master."""
        match message:
            case messages.Acknowledge(framework_id, task_id, uuid, resume):
                if framework := self.frameworks.get(framework_id):
                    framework.acknowledge(task_id, uuid, resume and self.lease.is_valid)
            case messages.LaunchTasks() | messages.LaunchGroup():
                self._launch(message)
            case messages.Kill():
                self._kill(message)
            case messages.Amend(framework_id, amendment):
                task = self._task(framework_id, amendment.task_id.value)
                if task and isinstance(task.executor, JobExecutor):
                    task.executor.amend(amendment)
            case messages.Notice():
                self._give_notice(message, DRAINED if message.is_drain else PREEMPTED)
            case messages.IdleGpuNotice():
                self._give_notice(message, IDLE_GPUS)
            case messages.Preempt():
                self._evict(message, preempted(message.message))
            case messages.EndIdleTask():
                self._evict(message, IDLE_GPUS)
            case messages.ExecutorMessage(framework_id, executor_id, data):
                framework = self.frameworks.get(framework_id)
                executor = framework.named_executors.get(executor_id) if framework else None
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
                for container in self.containers.values():
                    if isinstance(container, JobExecutor):
                        container.on_reactivated()
            case messages.Shutdown(reason):
                _log.warning("The master has shut this agent down: {}", reason)
                self._stop(f"The agent was shut down: {reason}", for_good=True)

    # The link

    def _register(self) -> None:
        """Send `Register`, with all that the agent has."""
        self._must_register = False
        self.context.held_back = []
        frameworks = self.frameworks.values()
        executors = [each for f in frameworks for each in f.named_executors.values()]
        held_spans = [executor.held_span() for executor in executors]
        held_spans += [task.early_span() for task in self._tasks()]
        register = messages.Register(
            self.info,
            self.context.settings.ip,
            to_wire(self.operations.total),
            frameworks=tuple(framework.info for framework in frameworks),
            executors=tuple(executor.info for executor in executors),
            tasks=tuple(task.record() for task in self._tasks()),
            operations=tuple(self.operations.updates.unacknowledged.values()),
            task_priorities=task_priorities(
                (task.framework.id, task.info) for task in self._tasks()
            ),
            runs_jobs=True,
            former_ids=self.context.settings.former_ids,
            condition=self.context.condition,
            is_copy=self.context.settings.is_copy,
            instance=self.context.settings.instance,
            sent_at=self.context.timers.now,
            held_spans=(*self.context.ended_spans, *filter(None, held_spans)),
            reported_use=reported_use(self._tasks()),
        )
        self._sent_condition = register.condition
        self.context.emit(register)

    def _on_registered(self, message: messages.Registered) -> None:
        """Take the id, and send all that the master has not acknowledged or not yet been told."""
        context = self.context
        _log.info("Registered with the master as agent {agent_id}", agent_id=message.agent_id)
        if message.agent_id != context.agent_id and self._stop_reason is None:
            context.take_id(message.agent_id)
        self.master, self.drain = message.master, None
        held_back = context.held_back or []
        context.held_back, context.registered = None, True
        context.ended_spans.registered_at = context.timers.now
        for framework in self.frameworks.values():
            framework.repeat_updates()
        self.operations.updates.repeat()
        context.effects += held_back
        for container in list(self.containers.values()):
            if isinstance(container, JobExecutor):
                container.report_if_paused()
        self._send_condition()

    def _send_condition(self) -> None:
        context = self.context
        has_changed = context.condition != self._sent_condition
        if has_changed and context.registered and self._master_runs_jobs:
            self._sent_condition = context.condition
            context.send(context.condition)

    def _on_link_lost(self) -> None:
        self.context.registered, self.context.held_back, self._must_register = False, None, False
        self._master_runs_jobs, self.use.interval = False, None
        # The master decided these on what it then knew. `Register` will tell it what was done.
        self.operations.drop_waiting()
        self._waiting.clear()

    def _hang_up(self) -> None:
        """Close the link, so that the agent registers again."""
        if self.context.registered:
            self._on_link_lost()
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

    def _launch(self, launch: messages.LaunchTasks | messages.LaunchGroup) -> None:
        framework = self._framework(launch.framework)
        framework.update(launch.framework)
        if framework.shutting_down:
            for info in launch.tasks:
                self._report_unknown(framework.id, info.task_id, "The framework is being shut down")
            for executor_id in sorted(launcher.unstarted_executors(framework, launch)):
                self.context.send(messages.ExecutorExited(framework.id, executor_id))
        else:
            launcher.launch_tasks(framework, launch, self._drop_cause())

    def _drop_cause(self) -> launcher.DropCause | None:
        if self._stop_reason is not None:
            return "REASON_AGENT_DISCONNECTED", "The agent is stopping"
        return ("REASON_AGENT_DRAINING", "The agent is draining") if self.drain else None

    def _kill(self, kill: messages.Kill) -> None:
        if task := self._task(kill.framework_id, kill.task_id):
            task.kill(kill.kill_policy)
        else:
            task_id = mesos.TaskID(kill.task_id)
            self._report_unknown(kill.framework_id, task_id, "The agent does not have this task")

    def _give_notice(
        self, notice: messages.Notice | messages.IdleGpuNotice, kill_cause: KillCause
    ) -> None:
        if (task := self._task(notice.framework_id, notice.task_id)) and task.executor:
            task.executor.give_notice(task, kill_cause, notice.seconds)

    def _evict(self, order: messages.Preempt | messages.EndIdleTask, kill_cause: KillCause) -> None:
        if (task := self._task(order.framework_id, order.task_id)) and task.executor:
            task.executor.evict(task, kill_cause, order.max_grace)

    def _report_unknown(self, framework_id: str, task_id: mesos.TaskID, message: str) -> None:
        """Report as lost a task that is not here. It has no uuid, so it is not acknowledged."""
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
            if task.executor and not task.ended:
                task.executor.drain(task, longest, drained(task.framework.info, config))

    def _stop(self, reason: str, for_good: bool, leave_checkpointed: bool = False) -> None:
        """Begin to stop, by ending the containers. `_register_or_stop` finishes it."""
        if self._stop_reason is None or not leave_checkpointed:
            self._leaves_checkpointed = leave_checkpointed
        self._stop_reason = self._stop_reason or reason
        self.context.stopping = True
        if for_good:
            self.context.give_up_id()
            self.operations.forget(list(self.operations.updates.unacknowledged))
        for task in self._tasks():
            if not (self._leaves_checkpointed and task.framework.durable):
                state = lost_or(task.framework.info, "TASK_GONE")
                task.expect(KillCause(state, "REASON_AGENT_DISCONNECTED", reason))
        if (
            self._containers_to_end()
        ):  # Or the room that they free would be offered, and each launch dropped.
            self.context.condition = replace(self.context.condition, outage="it is stopping")
            self._send_condition()
        for container in self._containers_to_end():
            container.shut_down(self.context.settings.executor_shutdown_grace_period)
        self.context.checkpoints.hurry()

    def _containers_to_end(self) -> list[Container]:
        containers = self.containers.values()
        return [c for c in containers if not (self._leaves_checkpointed and c.durable)]

    # Frameworks

    def _framework(self, info: mesos.FrameworkInfo) -> Framework:
        """Return the framework of this id, which is made or revived if it is not in the table."""
        assert info.id
        key = info.id.value
        if key not in self.frameworks:
            earlier = self.completed_frameworks.pop(key, None)
            self.frameworks[key] = earlier or Framework(
                self.context, self.containers, info, self._retire
            )
        return self.frameworks[key]

    def _update_framework(self, info: mesos.FrameworkInfo) -> None:
        if info.id and (framework := self.frameworks.get(info.id.value)):
            framework.update(info)
            framework.repeat_updates()
        self.operations.updates.repeat()

    def _shut_down_framework(self, framework_id: str) -> None:
        self.operations.forget(self.operations.updates.of_framework(framework_id))
        if framework := self.frameworks.get(framework_id):
            framework.shut_down()
        else:
            self.context.send_reliably(messages.FrameworkEnded(framework_id))

    def _retire(self, framework: Framework) -> None:
        """Move an idle framework to the completed ones."""
        if self.frameworks.get(framework.id) is not framework:
            return
        if framework.shutting_down:
            framework.shutting_down = False
            self.context.send_reliably(messages.FrameworkEnded(framework.id))
        self.completed_frameworks[framework.id] = self.frameworks.pop(framework.id)
        if len(self.completed_frameworks) > MAX_COMPLETED_FRAMEWORKS:
            del self.completed_frameworks[next(iter(self.completed_frameworks))]

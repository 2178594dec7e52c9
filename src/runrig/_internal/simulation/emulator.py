"""`runrig emulate`: many agents in one process, each with a real link to a real master.

A task starts no process. Its command must be `sleep S`, and it ends after S seconds. Status updates
and operations use the real agent's streams, so the master sees the same retries.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import re
import resource
import signal
import time
import uuid

from msgspec.structs import replace

from runrig._internal.agent.core.operations import OperationUpdates, finished_operation
from runrig._internal.agent.core.statuses import (
    KILLED,
    NO_SANDBOX,
    KillCause,
    UpdateStream,
    drained,
    lost_or,
    preempted,
    task_priorities,
)
from runrig._internal.agent.core.timers import Timers
from runrig._internal.base.alarm import Alarm
from runrig._internal.base.errors import StartupError
from runrig._internal.base.logs import Logger
from runrig._internal.jobs import agent_api
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.link import messages
from runrig._internal.net.link.dialer import Dialer
from runrig._internal.net.link.leader_watcher import LeaderWatcher
from runrig._internal.resources import ResourceError, Resources, to_wire
from runrig._internal.resources.conversions import RESIZES, conversion_of
from runrig.wire import mesos

_REGISTERING_AT_ONCE = 512
_SPARE_FILES = 64
_LOOK_UP = f"POST {agent_api.RESOLVE_IMAGE_PATH} ".encode()
_DIGEST = b'{"finding":"found","digest":"sha256:%064d"}' % 0  # Of any image, since none is pulled.
_FOUND = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(_DIGEST), _DIGEST)
_SLEEP = re.compile(r"\s*sleep\s+(\d+\.?\d*|\.\d+)\s*")
_SUCCEEDED = mesos.JobTaskEnd(0, output=NO_SANDBOX)
_TERMINATED = mesos.JobTaskEnd(signal.SIGTERM.value, output=NO_SANDBOX)
_NEVER_RAN = mesos.JobTaskEnd(output=NO_SANDBOX)
_log = Logger(__name__)


async def emulate(
    master: str, count: int, resources: Resources, attributes: tuple[mesos.Attribute, ...] = ()
) -> None:
    """Run `count` agents until cancelled, or until the master has shut down every one."""
    try:
        leader = LeaderWatcher(Masters(master))
    except ValueError as error:
        raise StartupError(f"--master: {error}") from None
    _raise_file_limit(count + _SPARE_FILES)
    fleet = _Fleet(leader)
    prefix = f"emulated-{uuid.uuid4().hex[:8]}"
    try:
        async with asyncio.TaskGroup() as group:
            for number in range(count):
                info = mesos.AgentInfo(f"{prefix}-{number}", 5051, to_wire(resources), attributes)
                agent = _Agent(fleet, info, resources)
                agent.connection_task = group.create_task(agent.dialer.run())
                if number % _REGISTERING_AT_ONCE == 0:
                    await asyncio.sleep(0)  # Lets the master start on these.
    finally:
        fleet.alarm.cancel()


def _raise_file_limit(needed: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < needed:
        raise StartupError(
            f"each emulated agent needs an open file, and the limit is {hard}; "
            "lower --count, or raise `ulimit -Hn`"
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@functools.lru_cache(256)
def _seconds_of(command: str | None) -> float | None:
    """Return the S of `sleep S`, or None for any other command."""
    match = _SLEEP.fullmatch(command or "")
    return float(match[1]) if match else None


class _Fleet:
    """What the agents share: the leader's address, the timers, and one log."""

    def __init__(self, leader: LeaderWatcher) -> None:
        self.leader = leader
        self.registration_slots = asyncio.Semaphore(_REGISTERING_AT_ONCE)
        self.timers = Timers()
        self.alarm = Alarm(self._ring)
        self._uuids = itertools.count(uuid.uuid4().int >> 48 << 48)
        self._warning = ("", 0.0)

    def new_uuid(self) -> bytes:
        return next(self._uuids).to_bytes(16)

    def warn(self, text: str) -> None:
        """Log a warning, unless it was just logged: thousands of agents have the same to say."""
        last_text, quiet_until = self._warning
        if text != last_text or time.monotonic() > quiet_until:
            self._warning = (text, time.monotonic() + 10)
            _log.warning("{}", text)

    def _ring(self) -> None:
        self.timers.now = time.monotonic()
        self.timers.run_due()
        self.alarm.ring_by(self.timers.earliest())


class _Task:
    """An emulated task, until its last update is acknowledged."""

    __slots__ = ("agent", "framework", "info", "updates")

    def __init__(self, agent: _Agent, framework: mesos.FrameworkInfo, info: mesos.TaskInfo) -> None:
        assert framework.id
        self.agent, self.framework, self.info = agent, framework, info
        self.updates = UpdateStream(framework.id.value, agent.fleet.timers, agent.send)

    def run(self) -> None:
        seconds = _seconds_of(self.info.command.value if self.info.command else None)
        if seconds is None:
            message = "An emulated agent runs only the command `sleep SECONDS`"
            self.end(KillCause("TASK_FAILED", "REASON_CONTAINER_LAUNCH_FAILED", message))
        elif seconds:
            self.updates.add(self._status("TASK_RUNNING"))
            self.agent.fleet.timers.after(seconds, self._finish)
        else:
            self.updates.add(self._status("TASK_RUNNING"), self._status("TASK_FINISHED"))

    def end(self, ending: KillCause) -> None:
        if not self.updates.ended:
            self.agent.fleet.timers.cancel(self._finish)
            self.updates.add(self._status(*ending))

    def discard(self) -> None:
        self.agent.fleet.timers.cancel(self._finish)
        self.updates.discard()

    def record(self) -> mesos.Task:
        """Return the task as `Register` reports it."""
        assert self.framework.id
        info, oldest = self.info, self.updates.oldest
        return mesos.Task(
            info.name,
            info.task_id,
            self.framework.id,
            info.agent_id,
            self.updates.latest_state,
            resources=info.resources,
            status_update_state=oldest.state if oldest else None,
            status_update_uuid=oldest.uuid if oldest else None,
            labels=info.labels,
            discovery=info.discovery,
        )

    def _finish(self) -> None:
        self.updates.add(self._status("TASK_FINISHED"))

    def _status(
        self,
        state: mesos.TaskState,
        reason: mesos.TaskStatusReason | None = None,
        message: str | None = None,
    ) -> mesos.TaskStatus:
        return mesos.TaskStatus(
            self.info.task_id,
            state,
            message,
            "SOURCE_EXECUTOR",
            reason,
            agent_id=self.info.agent_id,
            timestamp=time.time(),
            uuid=self.agent.fleet.new_uuid(),
            job_end=self._job_end(state) if self.info.job and state != "TASK_RUNNING" else None,
        )

    def _job_end(self, state: mesos.TaskState) -> mesos.JobTaskEnd:
        if state == "TASK_FINISHED":
            return _SUCCEEDED
        return _TERMINATED if self.updates.latest_state == "TASK_RUNNING" else _NEVER_RAN


class _Agent:
    """One emulated agent. It keeps nothing on disk."""

    connection_task: asyncio.Task[None]

    def __init__(self, fleet: _Fleet, info: mesos.AgentInfo, total: Resources) -> None:
        self.fleet = fleet
        self.dialer = Dialer(fleet.leader, self, fleet.registration_slots, fleet.warn)
        self._info, self._total = info, total
        self._registered = self._draining = False
        self._tasks: dict[tuple[str, str], _Task] = {}
        self._frameworks: dict[str, mesos.FrameworkInfo] = {}
        self._feedback = OperationUpdates(fleet.timers, self.send)

    def send(self, message: messages.ToMaster) -> None:
        if self._registered:
            self.dialer.send(message)

    def link_opened(self) -> None:
        in_use = {framework_id for framework_id, _ in self._tasks}
        self._frameworks = {key: info for key, info in self._frameworks.items() if key in in_use}
        register = messages.Register(
            self._info,
            "127.0.0.1",
            to_wire(self._total),
            frameworks=tuple(self._frameworks.values()),
            tasks=tuple([task.record() for task in self._tasks.values()]),
            operations=tuple(self._feedback.unacknowledged.values()),
            task_priorities=task_priorities(
                (key[0], task.info) for key, task in self._tasks.items()
            ),
            runs_jobs=True,
            sent_at=time.monotonic(),
        )
        self.dialer.send(register)

    def link_closed(self) -> None:
        self._registered = False

    def link_received(self, message: messages.ToAgent) -> None:
        timers = self.fleet.timers
        timers.now = time.monotonic()
        if type(message) is messages.Acknowledge:
            self._acknowledge(message)
        elif type(message) is messages.LaunchTasks:
            self._launch(message)
        else:
            self._handle(message)
        self.fleet.alarm.ring_by(timers.earliest())

    def _handle(self, message: messages.ToAgent) -> None:
        match message:
            case messages.Registered(agent_id):
                self._on_registered(agent_id)
            case messages.LaunchGroup(framework, executor, tasks, is_new):
                new_executors = (executor.executor_id.value,) if is_new else ()
                self._launch(messages.LaunchTasks(framework, tasks, new_executors))
            case messages.Kill(framework_id, task_id):
                if task := self._tasks.get((framework_id, task_id)):
                    task.end(KILLED)
            case messages.Preempt(framework_id, task_id, text):
                if task := self._tasks.get((framework_id, task_id)):
                    task.end(preempted(text))
            case messages.ShutdownFramework(framework_id):
                self._shut_down_framework(framework_id)
            case messages.UpdateFramework(info) if info.id and info.id.value in self._frameworks:
                self._frameworks[info.id.value] = info
                self._repeat([task for key, task in self._tasks.items() if key[0] == info.id.value])
            case messages.UpdateFramework():
                self._feedback.repeat()
            case messages.ApplyOperation():
                self._apply(message)
            case messages.AcknowledgeOperation(operation_uuid):
                self._feedback.forget([operation_uuid])
            case messages.Drain(config):
                self._draining = True
                for (framework_id, _), task in self._tasks.items():
                    task.end(drained(self._frameworks[framework_id], config))
            case messages.ChannelData(number, data) if data.startswith(_LOOK_UP):
                self.send(messages.ChannelData(number, _FOUND))
                self.send(messages.CloseChannel(number))
            case messages.Reactivate():
                self._draining = False
            case messages.Shutdown(reason):
                self.fleet.warn(f"The master has shut down an emulated agent: {reason}")
                self._feedback.forget(self._feedback.unacknowledged)
                for framework_id in list(self._frameworks):
                    self._discard_tasks(framework_id)
                self.connection_task.cancel()

    def _on_registered(self, agent_id: str) -> None:
        self._info = replace(self._info, id=mesos.AgentID(agent_id))
        self._registered, self._draining = True, False
        self._repeat(list(self._tasks.values()))

    def _repeat(self, tasks: list[_Task]) -> None:
        """Send the unacknowledged updates of these tasks, and of all operations, again."""
        for task in tasks:
            task.updates.repeat()
        self._feedback.repeat()

    def _launch(self, launch: messages.LaunchTasks) -> None:
        framework = launch.framework
        assert framework.id
        self._frameworks[framework.id.value] = framework
        for info in launch.tasks:
            key = (framework.id.value, info.task_id.value)
            if earlier := self._tasks.get(key):
                earlier.discard()
            task = self._tasks[key] = _Task(self, framework, info)
            if self._draining:
                task.end(KillCause(lost_or(framework, "TASK_DROPPED"), "REASON_AGENT_DRAINING"))
            else:
                task.run()
        for executor_id in launch.new_executors:
            self.send(messages.ExecutorExited(framework.id.value, executor_id))

    def _acknowledge(self, message: messages.Acknowledge) -> None:
        key = (message.framework_id, message.task_id)
        if task := self._tasks.get(key):
            task.updates.acknowledge(message.uuid)
            if task.updates.complete:
                del self._tasks[key]

    def _shut_down_framework(self, framework_id: str) -> None:
        self._discard_tasks(framework_id)
        self._feedback.forget(self._feedback.of_framework(framework_id))
        self.send(messages.FrameworkEnded(framework_id))

    def _discard_tasks(self, framework_id: str) -> None:
        self._frameworks.pop(framework_id, None)
        for key in [key for key in self._tasks if key[0] == framework_id]:
            self._tasks.pop(key).discard()

    def _apply(self, order: messages.ApplyOperation) -> None:
        assert self._info.id
        failure = None
        try:
            self._total = conversion_of(order.operation, self._total).applied_to(self._total)
        except ResourceError as error:
            failure = str(error)
        outcome = finished_operation(order, self._info.id.value, self.fleet.new_uuid(), failure)
        self._feedback.report(outcome)
        self._feedback.forget(self._feedback.over_the_limit())
        if failure and order.operation.type not in RESIZES:
            self.dialer.hang_up()

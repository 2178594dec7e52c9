"""Asking a task the same question again and again: by a command, by HTTP or by TCP."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core import environment
from runrig._internal.agent.core.effects import ProbeNetwork, StartProcess
from runrig._internal.agent.core.process_tree import Container
from runrig._internal.agent.core.statuses import KillCause
from runrig._internal.agent.core.stored_state import Termination
from runrig._internal.resources import NOTHING
from runrig.wire import mesos

SHORTEST_INTERVAL_SECONDS = 0.05
DOUBT_SECONDS = 2.0
_LONGEST_SECONDS = 1e9  # The clocks take no infinity.

Definition = mesos.HealthCheck | mesos.CheckInfo


class ProbeResult(NamedTuple):
    """An exit code, an HTTP status, or 0 for a TCP connection; otherwise why there is none."""

    code: int | None
    failure: str | None = None
    timed_out: bool = False


def seconds_or(given: float | None, default: float) -> float:
    return default if given is None else min(given, _LONGEST_SECONDS)


class Prober:
    """One probe runs at a time, and the interval counts from its end."""

    def __init__(
        self, target: Container, definition: Definition, on_answer: Callable[[ProbeResult], None]
    ) -> None:
        self._target = target
        self._definition = definition
        self._on_answer = on_answer
        self._timers = target.context.timers
        self._timeout = seconds_or(definition.timeout_seconds, 20) or _LONGEST_SECONDS
        self._process: _CommandProbe | None = None
        self._doubted: ProbeResult | None = None
        self._started = self._has_timed_out = self._stopped = False

    def start(self, task_started_at: float) -> None:
        if not self._started:  # A new supervisor reports the task's start again.
            self._started = True
            delay = seconds_or(self._definition.delay_seconds, 15)
            self._timers.at(task_started_at + delay, self._probe)

    def stop(self) -> None:
        self._stopped = True
        for action in (self._probe, self._time_out, self._believe):
            self._timers.cancel(action)
        if self._process:
            self._process.destroy_after(0)

    def _probe(self) -> None:
        target, definition = self._target, self._definition
        if target.terminating or target.context.stopping:
            return
        if definition.type != "COMMAND":
            url = _url_of(definition)
            target.context.emit(ProbeNetwork(target.id, url, self._timeout, self._on_reply))
            return
        assert definition.command
        given = definition.command
        command = given if isinstance(given, mesos.CommandInfo) else given.command
        self._process, self._has_timed_out = _CommandProbe(target, command, self._on_exit), False
        self._process.start()
        self._timers.after(self._timeout, self._time_out)

    def _time_out(self) -> None:
        assert self._process
        self._has_timed_out = True
        self._process.destroy_after(0)

    def _on_reply(self, code: int | None, failure: str | None) -> None:
        self._conclude(
            self._too_late() if code is None and not failure else ProbeResult(code, failure)
        )

    def _on_exit(self, termination: Termination) -> None:
        assert self._process
        process, self._process = self._process, None
        self._timers.cancel(self._time_out)
        if self._has_timed_out:
            self._conclude(self._too_late())
        elif process.terminating or (
            termination.reason is None and termination.wait_status is None
        ):
            self._conclude(None)  # The agent ended or lost it, which says nothing of the task.
        elif termination.wait_status is None:
            self._doubt(ProbeResult(None, termination.cause))
        else:
            code = os.waitstatus_to_exitcode(termination.wait_status)
            answer = ProbeResult(code if code >= 0 else 128 - code)
            (self._doubt if answer.code == 128 + signal.SIGKILL else self._conclude)(answer)

    def _doubt(self, answer: ProbeResult) -> None:
        """A task that ends takes its probe with it, and the probe's end is reported first."""
        if not self._stopped:
            self._doubted = answer
            self._timers.after(DOUBT_SECONDS, self._believe)

    def _believe(self) -> None:
        self._conclude(self._doubted)

    def _too_late(self) -> ProbeResult:
        return ProbeResult(None, f"no answer in {self._timeout:g} s", timed_out=True)

    def _conclude(self, answer: ProbeResult | None) -> None:
        if self._stopped or self._target.terminating:
            return
        interval = seconds_or(self._definition.interval_seconds, 10)
        self._timers.after(max(interval, SHORTEST_INTERVAL_SECONDS), self._probe)
        if answer:
            self._on_answer(answer)


def _url_of(definition: Definition) -> str:
    part = definition.http if definition.type == "HTTP" else definition.tcp
    assert part
    host = "[::1]" if getattr(part, "protocol", None) == "IPv6" else "127.0.0.1"
    if definition.type == "TCP":
        return f"tcp://{host}:{part.port}"
    scheme, path = getattr(part, "scheme", None), getattr(part, "path", None)
    return f"{scheme or 'http'}://{host}:{part.port}{path or '/'}"


class _CommandProbe(Container):
    """It has the task's user, directory, surroundings and variables, and then its own variables."""

    kind: ContainerKind = "inside"

    def __init__(
        self, target: Container, command: mesos.CommandInfo, on_exit: Callable[[Termination], None]
    ) -> None:
        name = f"{target.id}.check-{target.context.new_uuid()}"
        super().__init__(target.context, name, target.sandbox, durable=False)
        self._target, self._command, self._on_exit = target, command, on_exit

    def start_effect(self) -> StartProcess:
        outer = self._target.start_effect()
        own = environment.command_variables(self._command, self.sandbox.directory)
        directory = self._command.working_directory or outer.command.working_directory
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            replace(self._command, working_directory=directory),
            None,
            outer.environment | own,
            NOTHING,
            {},
            streams="none",
        )

    def _conclude(self, termination: Termination) -> None:
        self._on_exit(termination)

    def _is_kept(self) -> bool:
        return False


if TYPE_CHECKING:
    from runrig._internal.agent.core.process_tree import Container
    from runrig._internal.agent.core.task import Task

UNHEALTHY = KillCause(message="The task was killed because its health check kept failing")
MAX_WAITING_RESULTS = 100  # Then results are held back until the framework catches up.


class Checks:
    def __init__(self, task: Task, container: Container) -> None:
        self._task = task
        self._container = container
        self._probers: list[Prober] = []
        self._failures = 0
        if health_check := task.info.health_check:
            self._probers.append(Prober(container, health_check, self._on_health))
        if check := task.info.check:
            self._probers.append(Prober(container, check, self._on_check))

    def start(self) -> None:
        assert self._container.started_at is not None
        for prober in self._probers:
            prober.start(self._container.started_at)

    def stop(self) -> None:
        for prober in self._probers:
            prober.stop()

    def added_to(self, status: mesos.TaskStatus) -> mesos.TaskStatus:
        if (check := self._task.info.check) and not status.check_status:
            status = replace(
                status, check_status=_result_of(check, ProbeResult(None, timed_out=True))
            )
        return replace(status, healthy=False) if self._task.kill_cause == UNHEALTHY else status

    @property
    def _latest(self) -> mesos.TaskStatus:
        return self._task.statuses[-1]

    def _on_check(self, answer: ProbeResult) -> None:
        assert self._task.info.check
        if self._container.paused:
            return
        result = _result_of(self._task.info.check, answer)
        if result != self._latest.check_status:
            self._report("REASON_TASK_CHECK_STATUS_UPDATED", None, self._latest.healthy, result)

    def _on_health(self, answer: ProbeResult) -> None:
        definition, latest = self._task.info.health_check, self._latest
        assert definition
        if self._container.paused:  # It cannot answer, and is not to be killed for that.
            return
        reason: mesos.TaskStatusReason = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
        if (problem := _problem_with(definition, answer)) is None:
            self._failures = 0
            if not latest.healthy:
                self._report(reason, None, True, latest.check_status)
        elif latest.healthy is not None or not self._is_in_grace(definition):
            self._failures += 1
            message = f"The health check failed: {problem}"
            self._report(reason, message, False, latest.check_status)
            allowed = definition.consecutive_failures
            if self._failures >= (3 if allowed is None else allowed):
                self._task.kill(kill_cause=UNHEALTHY)

    def _is_in_grace(self, definition: mesos.HealthCheck) -> bool:
        container = self._container
        assert container.started_at is not None
        grace = seconds_or(definition.grace_period_seconds, 10)
        return container.context.timers.now < container.started_at + grace

    def _report(
        self,
        reason: mesos.TaskStatusReason,
        message: str | None,
        healthy: bool | None,
        result: mesos.CheckStatusInfo | None,
    ) -> None:
        if len(self._task.updates.waiting) < MAX_WAITING_RESULTS:
            fields = {"healthy": healthy, "check_status": result}
            self._task.report("TASK_RUNNING", reason, message, "SOURCE_EXECUTOR", **fields)


def _problem_with(definition: mesos.HealthCheck, answer: ProbeResult) -> str | None:
    if answer.code is None:
        return answer.failure
    if definition.type == "HTTP":
        return None if 200 <= answer.code < 400 else f"HTTP status {answer.code}"
    return f"its command exited with status {answer.code}" if answer.code else None


def _result_of(check: mesos.CheckInfo, answer: ProbeResult) -> mesos.CheckStatusInfo:
    result = mesos.CheckStatusInfo
    if check.type == "COMMAND":
        return result("COMMAND", command=result.Command(answer.code))
    if check.type == "HTTP":
        return result("HTTP", http=result.Http(answer.code))
    return result("TCP", tcp=result.Tcp(None if answer.timed_out else answer.code is not None))

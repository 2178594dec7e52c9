"""A task's check, which only reports, and its health check, which can kill it.

A `Prober` asks the task again and again, by a command, by HTTP or by TCP, and `Checks` turns the
results into statuses. All that they need after a restart is in the task's latest status.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core.container import (
    Container,
    command_variables,
)
from runrig._internal.agent.core.effects import ProbeNetwork, StartProcess
from runrig._internal.agent.core.framework import Task
from runrig._internal.agent.core.statuses import KillCause
from runrig._internal.agent.core.stored_state import Termination
from runrig._internal.resources import NOTHING
from runrig.wire import mesos

SHORTEST_INTERVAL_SECONDS = 0.05
DOUBT_SECONDS = 2.0
_LONGEST_SECONDS = 1e9  # The clocks take no infinity.
UNHEALTHY = KillCause(message="The task was killed because its health check kept failing")
MAX_WAITING_RESULTS = 100  # Then results are held back until the framework catches up.

Definition = mesos.HealthCheck | mesos.CheckInfo


class ProbeResult(NamedTuple):
    """An exit code, an HTTP status, or 0 for a TCP connection; otherwise why there is none."""

    code: int | None
    failure: str | None = None
    timed_out: bool = False


def seconds_or(given: float | None, default: float) -> float:
    return default if given is None else min(given, _LONGEST_SECONDS)


class Prober:
    """Runs the probes of one check, one at a time. The interval counts from the end of each."""

    def __init__(
        self, target: Container, definition: Definition, on_result: Callable[[ProbeResult], None]
    ) -> None:
        self._target = target
        self._definition = definition
        self._on_result = on_result
        self._timers = target.context.timers
        self._timeout = seconds_or(definition.timeout_seconds, 20) or _LONGEST_SECONDS
        self._process: _CommandProbe | None = None
        self._effect_id = 0  # Of its latest network probe.
        self._doubted: ProbeResult | None = None
        self._started = self._has_timed_out = self._stopped = False

    def start(self, task_started_at: float) -> None:
        if not self._started:  # A new supervisor reports the task's start again.
            self._started = True
            delay = seconds_or(self._definition.delay_seconds, 15)
            self._timers.at(task_started_at + delay, self._probe)

    def stop(self) -> None:
        self._stopped = True
        self._target.context.stop_awaiting(self._effect_id)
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
            self._effect_id = target.context.await_answer(self._on_reply)
            target.context.emit(ProbeNetwork(target.id, url, self._timeout, self._effect_id))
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
        """Turn the end of a COMMAND probe into a result."""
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
            result = ProbeResult(code if code >= 0 else 128 - code)
            if result.code == 128 + signal.SIGKILL:
                self._doubt(result)
            else:
                self._conclude(result)

    def _doubt(self, result: ProbeResult) -> None:
        """Hold back a failure for a moment, in case it is only that the task has ended.

        A task that ends takes its probe with it, and the probe's end is reported first.
        """
        if not self._stopped:
            self._doubted = result
            self._timers.after(DOUBT_SECONDS, self._believe)

    def _believe(self) -> None:
        self._conclude(self._doubted)

    def _too_late(self) -> ProbeResult:
        return ProbeResult(None, f"no answer in {self._timeout:g} s", timed_out=True)

    def _conclude(self, result: ProbeResult | None) -> None:
        """Pass on a probe's result, if it has one, and schedule the next."""
        if self._stopped or self._target.terminating:
            return
        interval = seconds_or(self._definition.interval_seconds, 10)
        self._timers.after(max(interval, SHORTEST_INTERVAL_SECONDS), self._probe)
        if result:
            self._on_result(result)


def _url_of(definition: Definition) -> str:
    part = definition.http if definition.type == "HTTP" else definition.tcp
    assert part
    host = "[::1]" if getattr(part, "protocol", None) == "IPv6" else "127.0.0.1"
    if definition.type == "TCP":
        return f"tcp://{host}:{part.port}"
    scheme, path = getattr(part, "scheme", None), getattr(part, "path", None)
    return f"{scheme or 'http'}://{host}:{part.port}{path or '/'}"


class _CommandProbe(Container):
    """The container of one COMMAND probe.

    It has the task's user, directory, surroundings and variables, and then its own variables.
    """

    kind: ContainerKind = "inside"

    def __init__(
        self, target: Container, command: mesos.CommandInfo, on_exit: Callable[[Termination], None]
    ) -> None:
        name = f"{target.id}.check-{target.context.new_uuid()}"
        super().__init__(
            target.context, target.live_containers, name, target.sandbox, durable=False
        )
        self._target, self._command, self._on_exit = target, command, on_exit

    def start_effect(self) -> StartProcess:
        outer = self._target.start_effect()
        own = command_variables(self._command, self.sandbox.directory)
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

    def _on_end(self, termination: Termination) -> None:
        self._on_exit(termination)

    def _is_kept(self) -> bool:
        return False


class Checks:
    """The check and the health check of one task."""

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
        """Return a status with the fields that every status of a checked task has."""
        if (check := self._task.info.check) and not status.check_status:
            status = replace(
                status, check_status=_check_status(check, ProbeResult(None, timed_out=True))
            )
        return replace(status, healthy=False) if self._task.kill_cause == UNHEALTHY else status

    @property
    def _latest(self) -> mesos.TaskStatus:
        return self._task.statuses[-1]

    def _on_check(self, result: ProbeResult) -> None:
        assert self._task.info.check
        if self._container.paused:
            return
        check_status = _check_status(self._task.info.check, result)
        if check_status != self._latest.check_status:
            self._report(
                "REASON_TASK_CHECK_STATUS_UPDATED", None, self._latest.healthy, check_status
            )

    def _on_health(self, result: ProbeResult) -> None:
        """Report a change of health or a failure, and kill the task after too many in a row."""
        definition, latest = self._task.info.health_check, self._latest
        assert definition
        if self._container.paused:  # It cannot answer, and is not to be killed for that.
            return
        reason: mesos.TaskStatusReason = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
        if (problem := _problem_with(definition, result)) is None:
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
        check_status: mesos.CheckStatusInfo | None,
    ) -> None:
        if len(self._task.updates.waiting) < MAX_WAITING_RESULTS:
            fields = {"healthy": healthy, "check_status": check_status}
            self._task.report("TASK_RUNNING", reason, message, "SOURCE_EXECUTOR", **fields)


def _problem_with(definition: mesos.HealthCheck, result: ProbeResult) -> str | None:
    """Return why a health check's probe failed, or None if it passed."""
    if result.code is None:
        return result.failure
    if definition.type == "HTTP":
        return None if 200 <= result.code < 400 else f"HTTP status {result.code}"
    return f"its command exited with status {result.code}" if result.code else None


def _check_status(check: mesos.CheckInfo, result: ProbeResult) -> mesos.CheckStatusInfo:
    info = mesos.CheckStatusInfo
    if check.type == "COMMAND":
        return info("COMMAND", command=info.Command(result.code))
    if check.type == "HTTP":
        return info("HTTP", http=info.Http(result.code))
    return info("TCP", tcp=info.Tcp(None if result.timed_out else result.code is not None))

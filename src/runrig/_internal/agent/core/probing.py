"""Asking a task the same question again and again: by a command, by HTTP or by TCP."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from runrig._internal.agent.core import environment
from runrig._internal.agent.core.effects import ProbeNetwork, StartProcess
from runrig._internal.agent.core.process_tree import ProcessTree
from runrig._internal.agent.core.saved import Outcome
from runrig._internal.agent.isolators.interface import LaunchKind
from runrig._internal.resources import NOTHING
from runrig.wire import mesos

SHORTEST_INTERVAL_SECONDS = 0.05
DOUBT_SECONDS = 2.0
_LONGEST_SECONDS = 1e9  # The clocks take no infinity.

Definition = mesos.HealthCheck | mesos.CheckInfo


class Answer(NamedTuple):
    """An exit code, an HTTP status, or 0 for a TCP connection; otherwise why there is none."""

    code: int | None
    failure: str | None = None
    timed_out: bool = False


def seconds_or(given: float | None, default: float) -> float:
    return default if given is None else min(given, _LONGEST_SECONDS)


class Prober:
    """One probe runs at a time, and the interval counts from its end."""

    def __init__(
        self, target: ProcessTree, definition: Definition, on_answer: Callable[[Answer], None]
    ) -> None:
        self._target = target
        self._definition = definition
        self._on_answer = on_answer
        self._timers = target.context.timers
        self._timeout = seconds_or(definition.timeout_seconds, 20) or _LONGEST_SECONDS
        self._process: _CommandProbe | None = None
        self._doubted: Answer | None = None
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
        self._conclude(self._too_late() if code is None and not failure else Answer(code, failure))

    def _on_exit(self, outcome: Outcome) -> None:
        assert self._process
        process, self._process = self._process, None
        self._timers.cancel(self._time_out)
        if self._has_timed_out:
            self._conclude(self._too_late())
        elif process.terminating or (outcome.reason is None and outcome.wait_status is None):
            self._conclude(None)  # The agent ended or lost it, which says nothing of the task.
        elif outcome.wait_status is None:
            self._doubt(Answer(None, outcome.cause))
        else:
            code = os.waitstatus_to_exitcode(outcome.wait_status)
            answer = Answer(code if code >= 0 else 128 - code)
            (self._doubt if answer.code == 128 + signal.SIGKILL else self._conclude)(answer)

    def _doubt(self, answer: Answer) -> None:
        """A task that ends takes its probe with it, and the probe's end is reported first."""
        if not self._stopped:
            self._doubted = answer
            self._timers.after(DOUBT_SECONDS, self._believe)

    def _believe(self) -> None:
        self._conclude(self._doubted)

    def _too_late(self) -> Answer:
        return Answer(None, f"no answer in {self._timeout:g} s", timed_out=True)

    def _conclude(self, answer: Answer | None) -> None:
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


class _CommandProbe(ProcessTree):
    """It has the task's user, directory, surroundings and variables, and then its own variables."""

    kind: LaunchKind = "inside"

    def __init__(
        self, target: ProcessTree, command: mesos.CommandInfo, on_exit: Callable[[Outcome], None]
    ) -> None:
        name = f"{target.id}.check-{target.context.new_uuid()}"
        super().__init__(target.context, name, target.sandbox, durable=False)
        self._target, self._command, self._on_exit = target, command, on_exit

    def order(self) -> StartProcess:
        outer = self._target.order()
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

    def _conclude(self, outcome: Outcome) -> None:
        self._on_exit(outcome)

    def _is_kept(self) -> bool:
        return False

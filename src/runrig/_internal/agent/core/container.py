"""What every kind of container has in the core: a life from start to end, and a checkpoint.

The core only asks for processes, with effects, and hears of them as events. A durable container's
start, and each signal to it, waits until the store has been written, so that after a crash no
process is unknown and no kill is unexplained. Its end stays with the supervisor until the store has
it too.
"""

from __future__ import annotations

import abc
import functools
import math
import os
import signal
from collections.abc import Callable

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind, Limitation
from runrig._internal.agent.core import events
from runrig._internal.agent.core.checkpoints import Records
from runrig._internal.agent.core.context import AgentSettings, Context
from runrig._internal.agent.core.effects import (
    Effect,
    ForgetProcess,
    Sandbox,
    SignalProcess,
    StartProcess,
)
from runrig._internal.agent.core.statuses import NO_SANDBOX
from runrig._internal.agent.core.stored_state import (
    CONTAINER,
    SavedContainer,
    Termination,
    parent_of,
)
from runrig._internal.agent.core.timers import Action
from runrig._internal.base.units import duration_text
from runrig.wire import mesos

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LONGEST_BACKOFF_SECONDS = 2.0  # Between an executor's tries to subscribe again.
LOST = Termination(
    reason="REASON_AGENT_RESTARTED",
    cause="The agent restarted and found no process, as after a reboot or a crash during launch",
)


def describe_exit(wait_status: int | None) -> str:
    """Return how a process ended, in Mesos's words, which frameworks parse."""
    if wait_status is None:
        return "ended after the agent's supervisor was killed, so its exit status is lost"
    if os.WIFEXITED(wait_status):
        return f"exited with status {os.WEXITSTATUS(wait_status)}"
    number = os.WTERMSIG(wait_status)
    core = " (core dumped)" if os.WCOREDUMP(wait_status) else ""
    return f"terminated with signal {signal.strsignal(number) or number}{core}"


def wire_id(container_id: str) -> mesos.ContainerID:
    """Return an id of the form PARENT.CHILD as Mesos's nested `ContainerID`."""
    parent, _, name = container_id.rpartition(".")
    return mesos.ContainerID(name, wire_id(parent) if parent else None)


class Container(abc.ABC):
    """Processes in a sandbox, perhaps within another container.

    It is either started, or restored and then resumed. `watchers` hear of its start and its end.
    """

    kind: ContainerKind

    def __init__(
        self,
        context: Context,
        live_containers: dict[str, Container],
        container_id: str,
        sandbox: Sandbox,
        durable: bool,
    ) -> None:
        self.context = context
        self.live_containers = live_containers  # The agent's: all that have not ended, by id.
        self.id = container_id
        self.sandbox = sandbox
        self.durable = durable
        self.parent = live_containers.get(parent_of(container_id))
        self.children: dict[str, Container] = {}  # Those that have not ended.
        self.pid: int | None = None
        self.networks: tuple[mesos.NetworkInfo, ...] = ()
        self.started_at: float | None = None
        self.was_restored = False  # An earlier agent started it.
        self.limitation: Limitation | None = None
        self.termination: Termination | None = None  # Set once it has ended.
        self.watchers: list[Callable[[], None]] = []
        self._stop_asked_at: float | None = None
        self._destroy_at = math.inf  # When it gets SIGKILL.

    @abc.abstractmethod
    def start_effect(self) -> StartProcess:
        """Return the effect that starts it, which also describes it after a restart."""

    @abc.abstractmethod
    def _on_end(self, termination: Termination) -> None:
        """Do what this kind of container does once it has ended."""

    @property
    def exited(self) -> bool:
        return self.termination is not None

    @property
    def paused(self) -> bool:
        return False

    @property
    def terminating(self) -> bool:
        """Whether it has been told to end."""
        return self._destroy_at < math.inf

    def start(self) -> None:
        """Start it, once the store knows of it. Otherwise it could be run a second time."""
        self._enter_table()
        self.note_change()
        if self.durable:
            self.context.checkpoints.after_attempt(self._start_if_recorded)
        else:
            self.context.emit(self.start_effect())

    def shut_down(self, longest_grace: float | None = None) -> None:
        """End it, with the grace that its kind has, but at most `longest_grace`."""
        self.destroy_after(0)

    def destroy_after(self, grace: float) -> None:
        """Have it killed in this many seconds, unless that is due sooner already."""
        self._destroy_by(self.context.timers.now + grace)

    def on_started(self, event: events.ProcessStarted) -> None:
        self.pid, self.networks = event.pid, event.networks or self.networks
        if self.started_at is None:
            self.started_at = self.context.timers.now
            self.note_change()
        self._tell_watchers()

    def on_limit_exceeded(self, limitation: Limitation) -> None:
        self.limitation = self.limitation or limitation
        for child in self.children.values():
            child.on_limit_exceeded(limitation)
        self.destroy_after(0)

    def end(self, termination: Termination) -> None:
        """Record its end, kill its children, and have it forgotten once that is stored."""
        context = self.context
        self.termination = termination
        del self.live_containers[self.id]
        if self.parent:
            del self.parent.children[self.id]
        context.timers.cancel(self._destroy)
        for child in self.children.values():
            child.destroy_after(0)
        self.note_change()
        self._on_end(termination)
        forget = functools.partial(context.emit, ForgetProcess(self.id))
        if self.durable:
            context.checkpoints.when_durable(self, forget)
        else:
            forget()
        self._tell_watchers()

    def status_with(self, given: mesos.ContainerStatus | None) -> mesos.ContainerStatus:
        """Return what an executor said of the container, with what the agent knows added."""
        given = given or mesos.ContainerStatus()
        return replace(
            given,
            container_id=wire_id(self.id),
            network_infos=given.network_infos or self._addresses(),
            executor_pid=self.pid,
        )

    def _addresses(self) -> tuple[mesos.NetworkInfo, ...]:
        if self.networks or not self.parent:
            address = mesos.NetworkInfo.IPAddress("IPv4", self.context.settings.ip)
            return self.networks or (mesos.NetworkInfo((address,)),)
        return self.parent._addresses()

    # Checkpoints

    def note_change(self) -> None:
        """Have its records written with the next checkpoint."""
        if self.durable:
            self.context.checkpoints.note_change(self)

    def records(self) -> Records:
        """Return what the store is to hold of it."""
        return {CONTAINER + self.id: self._saved()} if self.durable and self._is_kept() else {}

    def restore(self, saved: SavedContainer) -> None:
        """Take up its checkpoint. Its times stay Unix times until `set_clock`."""
        self.networks, self.termination = saved.networks, saved.termination
        self.limitation, self.was_restored = saved.limitation, True
        self.started_at, self._stop_asked_at = saved.started_at, saved.asked_at
        self._destroy_at = math.inf if saved.destroy_at is None else saved.destroy_at
        if not self.exited:
            self._enter_table()

    def set_clock(self) -> None:
        """Turn its restored times into those of the core's clock."""
        offset = self.context.unix_offset
        self.started_at = _shifted(self.started_at, -offset)
        self._stop_asked_at = _shifted(self._stop_asked_at, -offset)
        self._destroy_at -= offset

    def resume(self) -> None:
        """Set its timers again, since it has survived the agent's restart."""
        if self._destroy_at < math.inf:
            self.context.timers.at(self._destroy_at, self._destroy)

    @abc.abstractmethod
    def _is_kept(self) -> bool:
        """Return whether the store is still to hold it."""

    def _saved(self) -> SavedContainer:
        offset = self.context.unix_offset
        return SavedContainer(
            self.sandbox.user,
            networks=self.networks,
            started_at=_shifted(self.started_at, offset),
            asked_at=_shifted(self._stop_asked_at, offset),
            destroy_at=self._destroy_at + offset if self._destroy_at < math.inf else None,
            limitation=self.limitation,
            termination=self.termination,
        )

    def _emit_after_saving(self, effect: Effect) -> None:
        self._after_saving(functools.partial(self.context.emit, effect))

    def _after_saving(self, action: Action) -> None:
        """Run an action after an attempt to checkpoint, so that its cause is known after a crash.

        The attempt need not succeed, since a full disk must not prevent a kill.
        """
        if self.durable:
            self.context.checkpoints.after_attempt(lambda _: None if self.exited else action())
        else:
            action()

    def _signal(self, force: bool) -> None:
        self.context.emit(SignalProcess(self.id, force))

    def _start_if_recorded(self, failure: str | None) -> None:
        if failure:
            self.durable = False
        if self.exited:
            return
        if failure:
            self.end(unrecorded(failure))
        else:
            self.context.emit(self.start_effect())

    def _enter_table(self) -> None:
        self.live_containers[self.id] = self
        if self.parent:
            self.parent.children[self.id] = self

    def _destroy_by(self, deadline: float) -> None:
        if deadline < self._destroy_at and not self.exited:
            self._destroy_at = deadline
            self.note_change()
            self.context.timers.at(deadline, self._destroy)

    def _destroy(self) -> None:
        self._after_saving(lambda: self._signal(force=True))

    def _tell_watchers(self) -> None:
        for watcher in list(self.watchers):
            watcher()


def unrecorded(failure: str) -> Termination:
    """Return the end of a container that was not started, because it could not be checkpointed."""
    cause = f"Cannot record the launch: {failure}"
    end = mesos.JobTaskEnd(output=NO_SANDBOX, machine_fault=True)
    return Termination(None, "REASON_CONTAINER_LAUNCH_FAILED", cause, job_end=end)


def _shifted(time: float | None, offset: float) -> float | None:
    return None if time is None else time + offset


def agent_variables(settings: AgentSettings) -> dict[str, str]:
    """Return the environment that every container's first process starts from."""
    return {"PATH": DEFAULT_PATH, "LIBPROCESS_IP": settings.ip, **settings.environment}


def command_variables(command: mesos.CommandInfo | None, sandbox: str) -> dict[str, str]:
    """Return a command's own variables, and those that name its sandbox."""
    given = command.environment.variables if command and command.environment else ()
    own = {variable.name: _value_of(variable, sandbox) for variable in given}
    return own | {"MESOS_DIRECTORY": sandbox, "MESOS_SANDBOX": sandbox}


def recovery_variables(settings: AgentSettings) -> dict[str, str]:
    """Return the variables that tell an executor how to outlast the agent's restart."""
    return {
        "MESOS_RECOVERY_TIMEOUT": duration_text(settings.recovery_timeout),
        "MESOS_SUBSCRIPTION_BACKOFF_MAX": duration_text(LONGEST_BACKOFF_SECONDS),
    }


def _value_of(variable: mesos.Environment.Variable, sandbox: str) -> str:
    if variable.secret and variable.secret.value:
        return variable.secret.value.data.decode(errors="surrogateescape")
    if variable.sandbox_directory:
        return f"{sandbox}/{variable.value}"
    return variable.value or ""

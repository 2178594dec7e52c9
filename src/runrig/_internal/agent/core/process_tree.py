"""What every kind of container is: processes in a sandbox, perhaps within another container."""

from __future__ import annotations

import abc
import functools
import math
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from runrig._internal.agent.container_types import ContainerKind, Limitation
from runrig._internal.agent.core import events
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
from runrig.wire import mesos

if TYPE_CHECKING:
    from runrig._internal.agent.core.checkpoints import Records
    from runrig._internal.agent.core.context import Context

LOST = Termination(
    reason="REASON_AGENT_RESTARTED",
    cause="The agent restarted and found no process, as after a reboot or a crash during launch",
)


def describe_exit(wait_status: int | None) -> str:
    """In Mesos's words, which clients parse."""
    if wait_status is None:
        return "ended after the agent's supervisor was killed, so its exit status is lost"
    if os.WIFEXITED(wait_status):
        return f"exited with status {os.WEXITSTATUS(wait_status)}"
    number = os.WTERMSIG(wait_status)
    core = " (core dumped)" if os.WCOREDUMP(wait_status) else ""
    return f"terminated with signal {signal.strsignal(number) or number}{core}"


def wire_id(container_id: str) -> mesos.ContainerID:
    parent, _, name = container_id.rpartition(".")
    return mesos.ContainerID(name, wire_id(parent) if parent else None)


class Container(abc.ABC):
    """It is either started, or restored and then resumed. `watchers` hear of its start and end."""

    kind: ContainerKind

    def __init__(
        self, context: Context, container_id: str, sandbox: Sandbox, durable: bool
    ) -> None:
        self.context = context
        self.id = container_id
        self.sandbox = sandbox
        self.durable = durable
        self.parent = context.containers.get(parent_of(container_id))
        self.children: dict[str, Container] = {}  # Those that have not ended.
        self.pid: int | None = None
        self.networks: tuple[mesos.NetworkInfo, ...] = ()
        self.started_at: float | None = None
        self.limitation: Limitation | None = None
        self.termination: Termination | None = None
        self.watchers: list[Callable[[], None]] = []
        self._asked_at: float | None = None
        self._destroy_at = math.inf

    @abc.abstractmethod
    def start_effect(self) -> StartProcess: ...

    @abc.abstractmethod
    def _conclude(self, termination: Termination) -> None: ...

    @property
    def exited(self) -> bool:
        return self.termination is not None

    @property
    def paused(self) -> bool:
        return False

    @property
    def terminating(self) -> bool:
        return self._destroy_at < math.inf

    def start(self) -> None:
        """A process that the store does not know of could be run a second time."""
        self._join()
        self.note_change()
        if self.durable:
            self.context.checkpoints.after_attempt(self._start_if_recorded)
        else:
            self.context.emit(self.start_effect())

    def shut_down(self, longest_grace: float | None = None) -> None:
        self.destroy_after(0)

    def destroy_after(self, grace: float) -> None:
        self._destroy_by(self.context.timers.now + grace)

    def on_started(self, event: events.ProcessStarted) -> None:
        self.pid, self.networks = event.pid, event.networks or self.networks
        if self.started_at is None:
            self.started_at = self.context.timers.now
            self.note_change()
        self._tell_watchers()

    def on_overstepped(self, limitation: Limitation) -> None:
        self.limitation = self.limitation or limitation
        for child in self.children.values():
            child.on_overstepped(limitation)
        self.destroy_after(0)

    def end(self, termination: Termination) -> None:
        context = self.context
        self.termination = termination
        del context.containers[self.id]
        if self.parent:
            del self.parent.children[self.id]
        context.timers.cancel(self._destroy)
        for child in self.children.values():
            child.destroy_after(0)
        self.note_change()
        self._conclude(termination)
        forget = functools.partial(context.emit, ForgetProcess(self.id))
        if self.durable:
            context.checkpoints.when_durable(self, forget)
        else:
            forget()
        self._tell_watchers()

    def status_with(self, given: mesos.ContainerStatus | None) -> mesos.ContainerStatus:
        """What the agent knows, added to what an executor said."""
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
        if self.durable:
            self.context.checkpoints.note_change(self)

    def records(self) -> Records:
        return {CONTAINER + self.id: self._saved()} if self.durable and self._is_kept() else {}

    def restore(self, saved: SavedContainer) -> None:
        """Its times stay Unix times until `set_clock`."""
        self.networks, self.termination = saved.networks, saved.termination
        self.limitation = saved.limitation
        self.started_at, self._asked_at = saved.started_at, saved.asked_at
        self._destroy_at = math.inf if saved.destroy_at is None else saved.destroy_at
        if not self.exited:
            self._join()

    def set_clock(self) -> None:
        offset = self.context.unix_offset
        self.started_at = _shifted(self.started_at, -offset)
        self._asked_at = _shifted(self._asked_at, -offset)
        self._destroy_at -= offset

    def resume(self) -> None:
        """It has survived the agent's restart."""
        if self._destroy_at < math.inf:
            self.context.timers.at(self._destroy_at, self._destroy)

    @abc.abstractmethod
    def _is_kept(self) -> bool: ...

    def _saved(self) -> SavedContainer:
        offset = self.context.unix_offset
        return SavedContainer(
            self.sandbox.user,
            networks=self.networks,
            started_at=_shifted(self.started_at, offset),
            asked_at=_shifted(self._asked_at, offset),
            destroy_at=self._destroy_at + offset if self._destroy_at < math.inf else None,
            limitation=self.limitation,
            termination=self.termination,
        )

    def _emit_after_saving(self, effect: Effect) -> None:
        self._after_saving(functools.partial(self.context.emit, effect))

    def _after_saving(self, action: Action) -> None:
        """So that its cause is known after a crash. A full disk must not prevent a kill, though."""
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

    def _join(self) -> None:
        self.context.containers[self.id] = self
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
    cause = f"Cannot record the launch: {failure}"
    end = mesos.JobTaskEnd(output=NO_SANDBOX, machine_fault=True)
    return Termination(None, "REASON_CONTAINER_LAUNCH_FAILED", cause, job_end=end)


def _shifted(time: float | None, offset: float) -> float | None:
    return None if time is None else time + offset

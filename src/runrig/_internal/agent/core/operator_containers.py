"""Containers that are launched through the agent's API: nested ones, sessions and standalone ones.

No master or framework hears of them.
"""

from __future__ import annotations

import posixpath
import signal

from msgspec.structs import replace

from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import (
    Container,
    agent_variables,
    command_variables,
)
from runrig._internal.agent.core.context import Context
from runrig._internal.agent.core.effects import Sandbox, SignalGroup, StartProcess
from runrig._internal.agent.core.exec_session import ExecSession
from runrig._internal.agent.core.stored_state import (
    ContainerRequest,
    SavedContainer,
    Termination,
    parent_of,
)
from runrig._internal.resources import NOTHING, from_wire
from runrig.wire import mesos

MAX_ENDED = 1000


class OperatorContainer(Container):
    """A container that was launched through the agent's operator API."""

    def __init__(
        self,
        registry: OperatorContainers,
        container_id: str,
        request: ContainerRequest,
        durable: bool,
    ) -> None:
        sandbox = Sandbox(request.directory, request.user)
        super().__init__(registry.context, registry.live_containers, container_id, sandbox, durable)
        if request.is_session:
            self.kind = "inside"
        else:
            self.kind = "nested" if "." in container_id else "executor"
        self.request = request
        self._registry = registry

    def start_effect(self) -> StartProcess:
        call = self.request.call
        command = call.command or mesos.CommandInfo(shell=False)
        if self.parent and self.request.is_session:
            return self._start_inside(self.parent.start_effect(), command)
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            command,
            call.container,
            agent_variables(self.context.settings)
            | command_variables(command, self.sandbox.directory),
            from_wire(call.resources),
            {name: limit.value for name, limit in (call.limits or {}).items()},
            durable=self.durable,
        )

    def _start_inside(self, outer: StartProcess, command: mesos.CommandInfo) -> StartProcess:
        """Return the start of a session, with its parent's variables and working directory."""
        sandbox = outer.environment["MESOS_SANDBOX"]
        directory = command.working_directory or outer.command.working_directory or ""
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            replace(command, working_directory=posixpath.join(sandbox, directory)),
            self.request.call.container,
            outer.environment | command_variables(command, sandbox),
            NOTHING,
            {},
            streams="session",
        )

    def _on_end(self, termination: Termination) -> None:
        self._registry.keep_ended(self)

    def _is_kept(self) -> bool:
        return not self.exited or self._registry.ended.get(self.id) is self

    def _saved(self) -> SavedContainer:
        return replace(super()._saved(), request=self.request)


class OperatorContainers:
    """Launches and signals such containers, and keeps the ended ones for WAIT_CONTAINER."""

    def __init__(self, context: Context, live_containers: dict[str, Container]) -> None:
        self.context, self.live_containers = context, live_containers
        self.ended: dict[str, OperatorContainer] = {}  # Until they are removed.

    def handle(self, event: events.ContainerCall) -> None:
        match event:
            case events.ContainerRequested(name, request):
                self._launch(name, request)
            case events.ExecRequested(name):
                ExecSession(self.live_containers[parent_of(name)], event).start()
            case events.ContainerSignalled(name, number):
                self._signal(name, number)
            case events.ContainerRemoved(name):
                self._forget(name)

    def restore(self, container_id: str, saved: SavedContainer) -> OperatorContainer:
        assert saved.request
        container = OperatorContainer(self, container_id, saved.request, durable=True)
        container.restore(saved)
        if container.exited:
            self.ended[container_id] = container
        return container

    def keep_ended(self, container: OperatorContainer) -> None:
        self.ended[container.id] = container
        if len(self.ended) > MAX_ENDED:
            self._forget(next(iter(self.ended)))

    def _launch(self, name: str, request: ContainerRequest) -> None:
        parent = self.live_containers.get(parent_of(name))
        self._forget(name)
        durable = parent is None or (parent.durable and not request.is_session)
        OperatorContainer(self, name, request, durable).start()

    def _signal(self, name: str, number: int) -> None:
        if container := self.live_containers.get(name):
            if number == signal.SIGKILL or container.pid is None:
                container.destroy_after(0)
            else:
                self.context.emit(SignalGroup(name, number))

    def _forget(self, name: str) -> None:
        if container := self.ended.pop(name, None):
            container.note_change()

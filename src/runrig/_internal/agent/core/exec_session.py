"""The container of one `runrig exec`."""

from runrig._internal.agent.container_types import ContainerKind
from runrig._internal.agent.core import events
from runrig._internal.agent.core.container import Container
from runrig._internal.agent.core.effects import StartProcess
from runrig._internal.agent.core.stored_state import Termination
from runrig._internal.resources import NOTHING
from runrig.wire import mesos


class ExecSession(Container):
    """A command that runs inside a job's task, on streams that the agent's shell holds.

    Nothing of it is stored, and it ends with its task or with this agent.
    """

    kind: ContainerKind = "inside"

    def __init__(self, task: Container, request: events.ExecRequested) -> None:
        super().__init__(
            task.context, task.live_containers, request.container_id, task.sandbox, durable=False
        )
        self._task, self._request = task, request

    def start_effect(self) -> StartProcess:
        request, outer = self._request, self._task.start_effect()
        variables = tuple(
            mesos.Environment.Variable(name, value=value)
            for name, value in request.environment.items()
        )
        command = mesos.CommandInfo(
            environment=mesos.Environment(variables),
            shell=False,
            value=request.arguments[0],
            arguments=request.arguments,
            working_directory=outer.command.working_directory,
        )
        size = mesos.TTYInfo.WindowSize(*request.window) if request.window else None
        return StartProcess(
            self.id,
            self.kind,
            self.sandbox,
            command,
            mesos.ContainerInfo("MESOS", tty_info=mesos.TTYInfo(size)) if size else None,
            request.environment,
            NOTHING,
            {},
            streams="none",
            exec_streams=request.streams,
        )

    def _on_end(self, termination: Termination) -> None:
        pass

    def _is_kept(self) -> bool:
        return False

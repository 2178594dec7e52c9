"""The operator API's calls that launch, wait for, kill, remove and attach to containers."""

import asyncio
import functools
import signal
from collections.abc import AsyncIterator, Callable
from typing import Any, Final

from runrig._internal.agent.api import attach
from runrig._internal.agent.containerizer.containerizer import Containerizer
from runrig._internal.agent.core import events, stored_state
from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.core.container import Container, describe_exit
from runrig._internal.agent.core.operator_containers import OperatorContainer
from runrig._internal.agent.storage.sandboxes import Sandboxes
from runrig._internal.auth.acls import Caller
from runrig._internal.auth.acls.actions import Action
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.net.http_server.messages import ACCEPTED, OK, HttpRequest, Reply
from runrig._internal.resources import ResourceError, from_wire
from runrig._internal.resources.names import id_problem
from runrig._internal.server.api.calls import answer_type
from runrig._internal.server.api.documents import v1_reply
from runrig._internal.supervisor.messages import BreakInput
from runrig._internal.validation.command import check_command
from runrig._internal.validation.container import names_image
from runrig.wire import mesos
from runrig.wire.agent import Call, Response

CALLS = frozenset(
    {
        *(
            f"{verb}_{kind}CONTAINER"
            for verb in ("LAUNCH", "WAIT", "KILL", "REMOVE")
            for kind in ("", "NESTED_")
        ),
        "LAUNCH_NESTED_CONTAINER_SESSION",
        "ATTACH_CONTAINER_OUTPUT",
        "ATTACH_CONTAINER_INPUT",
        "PRUNE_IMAGES",
    }
)
_ATTACH_TO_STANDALONE: Final = "launch_standalone_containers"  # Attaching is as good as launching.
MAX_CONTAINERS = 10_000  # Beyond this many of any kind, the API launches no more.


class ContainerApi:
    """Answers the calls in `CALLS`, about nested and standalone containers."""

    def __init__(
        self,
        core: Agent,
        feed: Callable[[events.Event], None],
        sandboxes: Sandboxes,
        containerizer: Containerizer,
    ) -> None:
        self._core, self._feed = core, feed
        self._sandboxes, self._containerizer = sandboxes, containerizer
        self._pipeline = containerizer.pipeline
        self._being_removed: set[str] = set()
        self._with_input: set[Container] = set()

    async def answer(self, request: HttpRequest, call: Call) -> Reply:
        kind, caller = str(call.type), request.caller
        if kind == "PRUNE_IMAGES":
            return await self._prune_images(caller, call.prune_images or Call.PruneImages())
        if kind == "ATTACH_CONTAINER_INPUT":
            raise Refusal(
                f"{kind} needs the Content-Type {attach.RECORDIO}", ErrorCode.WRONG_CONTENT_TYPE
            )
        if (body := getattr(call, kind.lower())) is None:
            raise Refusal(f"The call needs the field {kind.lower()!r}")
        name = name_of(body.container_id, must_be_nested="NESTED" in kind)
        match kind.split("_"):
            case [*_, "SESSION"]:
                return await self._open_session(request, name, _as_launch(body))
            case ["LAUNCH", *_]:
                return OK if await self._launch(caller, name, _as_launch(body)) else ACCEPTED
            case ["WAIT", *_]:
                return await self._wait(request, kind, name)
            case ["KILL", *_]:
                return self._kill(caller, name, body.signal)
            case ["REMOVE", *_]:
                return await self._remove(caller, name)
            case _:
                container = self._find(name)
                authorize(caller, container, "attach_containers_output", _ATTACH_TO_STANDALONE)
                return attach.output_of(container, self._sandboxes, attach.output_format(request))

    async def answer_stream(self, request: HttpRequest) -> Reply:
        """Answer ATTACH_CONTAINER_INPUT, the one call that arrives as a stream."""
        calls = attach.calls_in(request)
        first = await anext(calls, None)
        if first is None:
            raise Refusal("The request has no record")
        if first.type != "ATTACH_CONTAINER_INPUT":
            raise Refusal(
                f"Only ATTACH_CONTAINER_INPUT may be sent as {attach.RECORDIO}",
                ErrorCode.WRONG_CONTENT_TYPE,
            )
        opening = first.attach_container_input
        if not (opening and opening.type == "CONTAINER_ID" and opening.container_id):
            raise Refusal("The first record needs the type CONTAINER_ID, and a container_id")
        container = self._find(name_of(opening.container_id), must_run=True)
        authorize(request.caller, container, "attach_containers_input", _ATTACH_TO_STANDALONE)
        await self._pass_input(container, calls)
        return OK

    async def _prune_images(self, caller: Caller, body: Call.PruneImages) -> Reply:
        caller.require("prune_images")
        await self._pipeline.prune_images(body.excluded_images)
        return OK

    def _find(self, name: str, must_run: bool = False) -> Container:
        container = self._core.find_container(name)
        if container is None or (must_run and container.exited):
            raise Refusal(
                f"Container {name!r} {'has ended' if container else 'is unknown'}",
                ErrorCode.NOT_FOUND,
            )
        return container

    async def _launch(
        self, caller: Caller, name: str, call: Call.LaunchContainer, is_session: bool = False
    ) -> Container | None:
        """Launch a container, and return it once it has started, or None if it runs already.

        An ended one of the same id is removed first.
        """
        check_launch(call, is_session)
        request = self._request_for(caller, name, call, is_session)
        if name not in self._core.containers:
            await self._remove_sandbox(caller, name, request.directory)
            request = self._request_for(caller, name, call, is_session)  # Time has passed.
        if name in self._core.containers:
            return None
        self._feed(events.ContainerRequested(name, request))
        container = self._find(name)
        await attach.until(container, lambda: container.started_at is not None or container.exited)
        if container.termination and container.termination.reason:
            raise Refusal(str(container.termination.cause))
        return container

    def _request_for(
        self, caller: Caller, name: str, call: Call.LaunchContainer, is_session: bool
    ) -> stored_state.ContainerRequest:
        """Authorize a launch, and return the core's record of it."""
        context, (parent_name, _, own_name) = self._core.context, name.rpartition(".")
        parent = self._core.containers.get(parent_name)
        if parent_name and parent is None:
            raise Refusal(f"The parent container {parent_name!r} is not running")
        user = (call.command and call.command.user) or (parent.sandbox.user if parent else "")
        authorize_launch(caller, parent, user, is_session)
        if not self._core.takes_containers or len(self._core.containers) >= MAX_CONTAINERS:
            raise Refusal(
                "The agent is stopping, has no id yet, or has too many containers",
                ErrorCode.UNAVAILABLE,
            )
        outer = parent.sandbox.directory if parent else context.settings.work_dir
        owner = owner_of(parent) if parent else None
        return stored_state.ContainerRequest(
            call, f"{outer}/containers/{own_name}", user, owner, is_session
        )

    async def _open_session(
        self, request: HttpRequest, name: str, call: Call.LaunchContainer
    ) -> Reply:
        """Launch a container and stream its output. It is killed when the caller hangs up."""
        output_format = attach.output_format(request)
        kill = functools.partial(self._feed, events.ContainerSignalled(name, signal.SIGKILL))
        try:
            container = await self._launch(request.caller, name, call, is_session=True)
        except asyncio.CancelledError:
            kill()
            raise
        if container is None:
            return ACCEPTED

        def on_close() -> None:
            if not container.exited:
                kill()

        return attach.output_of(container, self._sandboxes, output_format, on_close)

    async def _wait(self, request: HttpRequest, kind: str, name: str) -> Reply:
        container, media_type = self._find(name), answer_type(request)
        authorize(request.caller, container, "wait_nested_containers", "wait_standalone_containers")
        await attach.until(container, lambda: container.exited)
        return v1_reply(Response, {"type": kind, kind.lower(): _termination(container)}, media_type)

    def _kill(self, caller: Caller, name: str, number: int | None) -> Reply:
        if number is not None and not 0 < number < signal.NSIG:
            raise Refusal(f"signal must be from 1 to {signal.NSIG - 1}")
        container = self._find(name, must_run=True)
        authorize(caller, container, "kill_nested_containers", "kill_standalone_containers")
        self._feed(events.ContainerSignalled(name, number or signal.SIGKILL))
        return OK

    async def _remove(self, caller: Caller, name: str) -> Reply:
        container = self._find(name)
        await self._remove_sandbox(caller, name, container.sandbox.directory)
        return OK

    async def _remove_sandbox(self, caller: Caller, name: str, directory: str) -> None:
        """Remove an ended container and its sandbox. Refuse one that runs, or is a task's."""
        if container := self._core.find_container(name):
            authorize(caller, container, "remove_nested_containers", "remove_standalone_containers")
            if not isinstance(container, OperatorContainer):
                raise Refusal(
                    f"Container {name!r} is a task's or an executor's", ErrorCode.CONFLICT
                )
            if not container.exited:
                raise Refusal(
                    f"Container {name!r} is still running; kill it first", ErrorCode.CONFLICT
                )
        if name in self._being_removed:
            raise Refusal(
                f"Another call is launching or removing container {name!r}", ErrorCode.CONFLICT
            )
        self._being_removed.add(name)
        try:
            await asyncio.to_thread(self._sandboxes.remove, directory)
        except OSError as error:
            raise Refusal(
                f"Cannot remove the sandbox of container {name!r}: {error}", ErrorCode.INTERNAL
            ) from None
        finally:
            self._being_removed.discard(name)
        self._feed(events.ContainerRemoved(name))

    async def _pass_input(self, container: Container, calls: AsyncIterator[Call]) -> None:
        order = container.start_effect()
        is_piped = order.streams == "session" or (order.job and order.job.stdin)
        if not (is_piped or (order.container and order.container.tty_info)):
            raise Refusal("Only a session, or a container with tty_info, has an input to attach to")
        if container in self._with_input:
            raise Refusal(
                "Another caller is attached to this container's input", ErrorCode.CONFLICT
            )
        self._with_input.add(container)
        try:
            await attach.pass_input(container, calls, self._containerizer)
        finally:
            self._with_input.discard(container)
            if order.job:  # This means nothing once the input has had its end.
                self._containerizer.supervisor.send(BreakInput(container.id))


def _as_launch(body: Any) -> Call.LaunchContainer:
    """Return any of the launching calls in the form of LAUNCH_CONTAINER."""
    if isinstance(body, Call.LaunchContainer):
        return body
    return Call.LaunchContainer(body.container_id, body.command, container=body.container)


def _termination(container: Container) -> dict[str, object]:
    """Return the fields of the answer to WAIT_CONTAINER, for a container that has ended."""
    termination, fields = container.termination, dict[str, object]()
    assert termination
    if limitation := container.limitation:
        exceeded = mesos.TaskResourceLimitation(limitation.resources)
        fields = {"state": "TASK_FAILED", "reason": limitation.reason, "limitation": exceeded}
        fields["message"] = limitation.message
    elif termination.reason:
        fields = {
            "state": "TASK_FAILED",
            "reason": termination.reason,
            "message": termination.cause,
        }
    elif termination.wait_status is None and container.kind != "group":
        fields = {"message": f"Container {describe_exit(None)}"}
    return (
        fields
        if termination.wait_status is None
        else fields | {"exit_status": termination.wait_status}
    )


MAX_DEPTH = 8
MAX_NAME_BYTES = 200  # With those of its ancestors, since it names a cgroup.


def name_of(container_id: mesos.ContainerID, must_be_nested: bool = False) -> str:
    """Check a container's id, and return it as the agent writes it: PARENT.CHILD."""
    parts: list[str] = []
    level: mesos.ContainerID | None = container_id
    while level and len(parts) <= MAX_DEPTH:
        if problem := id_problem(level.value, "container_id"):
            raise Refusal(problem)
        if "." in level.value or " " in level.value:
            raise Refusal(f"container_id {level.value!r} contains a dot or a space")
        parts.insert(0, level.value)
        level = level.parent
    if len(parts) > MAX_DEPTH or len((name := ".".join(parts)).encode()) > MAX_NAME_BYTES:
        raise Refusal(f"container_id may have {MAX_DEPTH} levels and {MAX_NAME_BYTES} bytes in all")
    if must_be_nested and len(parts) == 1:
        raise Refusal("container_id.parent is missing")
    return name


def check_launch(call: Call.LaunchContainer, is_session: bool) -> None:
    """Refuse a launch whose command, resources or limits are not valid."""
    container, parent = call.container, call.container_id.parent
    has_image = names_image(container)
    if call.command:
        check_command(call.command, "command", has_image=has_image)
    elif not has_image:
        raise Refusal("command is missing, and there is no image with an entrypoint")
    try:
        resources = from_wire(call.resources)
    except ResourceError as error:
        raise Refusal(f"resources: {error}") from None
    if not parent and any(kind.role or kind.volume_id for kind in resources):
        raise Refusal("A standalone container's resources must be unreserved, with no volume")
    for name, limit in (call.limits or {}).items():
        if name not in ("cpus", "mem") or not limit.value * 1000 >= resources.scalars.get(name, 1):
            raise Refusal("limits may have only cpus and mem, each at least its request")
    shares = container.linux_info.share_cgroups if container and container.linux_info else None
    if shares and not parent:
        raise Refusal("A standalone container cannot have share_cgroups")
    if parent and (parent.parent or is_session) and (shares is False or resources or call.limits):
        raise Refusal(
            "A session, or a container nested twice, can have no cgroups, resources or limits"
        )


def owner_of(container: Container) -> str | None:
    """Return the user of the executor that it is, or is nested in. None if it is standalone."""
    if isinstance(container, OperatorContainer):
        return container.request.owner
    return owner_of(container.parent) if container.parent else container.sandbox.user


def authorize(caller: Caller, container: Container, nested: Action, standalone: Action) -> None:
    """Require the right `nested` over a container's owner, or `standalone` if it has none.

    For a container that runs as another user than its executor, the caller needs it over both.
    """
    if (owner := owner_of(container)) is None:
        caller.require(standalone)
        return
    caller.require_in(container.id.partition(".")[0], nested, owner)
    if container.sandbox.user != owner:
        caller.require(nested, container.sandbox.user)


def authorize_launch(caller: Caller, parent: Container | None, user: str, is_session: bool) -> None:
    """Require the rights to launch a container under `parent`, and as `user`."""
    under_parent: Action = "launch_nested_containers_under_parent_with_user"
    as_user: Action = "launch_nested_containers_as_user"
    if is_session:
        under_parent = "launch_nested_container_sessions_under_parent_with_user"
        as_user = "launch_nested_container_sessions_as_user"
    if parent is None or (owner := owner_of(parent)) is None:
        caller.require("launch_standalone_containers")
        return
    authorize(caller, parent, under_parent, "launch_standalone_containers")
    if user == owner:
        caller.require_in(parent.id.partition(".")[0], as_user, user)
    else:
        caller.require(as_user, user)

"""The routes that the job queue calls on an agent. `jobs.agent_api` has their messages.

The queue calls as an operator. All but the query about a volume are for operators alone.
"""

import asyncio
import contextlib
import dataclasses
from asyncio.subprocess import PIPE
from collections.abc import Callable
from typing import TypeVar

import msgspec

from runrig._internal.agent.host import programs
from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.agent.isolators.images.resolver import TagResolver
from runrig._internal.agent.isolators.job_output.removal import OutputRemover
from runrig._internal.agent.storage.volume_owners import VolumeOwners
from runrig._internal.agent.storage.volumes import VolumeError, VolumeRefused
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import agent_api
from runrig._internal.jobs.agent_api import StartCheck, VolumeAccess, VolumeQuery
from runrig._internal.net.http_server.guard import Access
from runrig._internal.net.http_server.messages import HttpRequest, HttpResponse, Reply
from runrig._internal.net.http_server.routes import POST, Router
from runrig._internal.resources import Resources
from runrig.wire.codec import JSON

_START_CHECK_WORKER = "runrig._internal.agent.api.start_check_worker"
_START_CHECK_TIMEOUT = 3.0
_MAX_START_CHECKS = 8  # At one time.

_Message = TypeVar("_Message")


class QueueApi:
    """Checks and decodes the queue's requests, and passes each to the part that can answer it."""

    def __init__(
        self,
        resolver: TagResolver,
        remover: OutputRemover,
        volume_owners: VolumeOwners,
        total_resources: Callable[[], Resources],
        switch_user: bool,
    ) -> None:
        self._resolver, self._remover, self._volume_owners = resolver, remover, volume_owners
        self._total_resources, self._switch_user = total_resources, switch_user
        self._start_checks = asyncio.Semaphore(_MAX_START_CHECKS)

    def add_routes(self, router: Router) -> None:
        router.add(agent_api.START_CHECK_PATH, self._check_start, POST, access=Access.WRITE)
        router.add(agent_api.RESOLVE_IMAGE_PATH, self._resolve_image, POST, access=Access.WRITE)
        router.add(agent_api.REMOVE_OUTPUT_PATH, self._remove_output, POST, access=Access.WRITE)
        router.add(agent_api.VOLUME_PATH, self._query_volume, POST, access=Access.READ)

    async def _check_start(self, request: HttpRequest) -> Reply:
        check = _operator_message(request, StartCheck, "ask whether a task can start")
        async with self._start_checks:
            return _reply(await self._can_start(check))

    async def _resolve_image(self, request: HttpRequest) -> Reply:
        message = _operator_message(request, agent_api.ResolveImage, "have an image looked up")
        return _reply(await self._resolver.resolve(message.image))

    async def _remove_output(self, request: HttpRequest) -> Reply:
        message = _operator_message(request, agent_api.RemoveOutput, "remove output; use runrig rm")
        return _reply(agent_api.OutputRemoval(await self._remover.remove(message.jobs)))

    def _query_volume(self, request: HttpRequest) -> Reply:
        # Whoever may see a volume may see whose it is, though it is not their own.
        caller = dataclasses.replace(request.caller, own_only=False)
        try:
            query = _decode(request, VolumeQuery)
        except Refusal:
            caller.require("view_roles")
            raise
        caller.require("view_roles", query.role)
        try:
            return _reply(self._volume_access(query))
        except VolumeError as error:
            raise Refusal(str(error), ErrorCode.INTERNAL) from None

    async def _can_start(self, check: StartCheck) -> bool:
        """Return whether the task could start here.

        A process of the task's user looks, since that user chose the paths, and a file system can
        hang. For the same reason it is not waited for once it has been killed.
        """
        try:
            account = account_for(check.user, self._switch_user)
            worker = await programs.start_worker(_START_CHECK_WORKER, stdin=PIPE)
        except (UserError, OSError):
            return False
        try:
            async with asyncio.timeout(_START_CHECK_TIMEOUT):
                await worker.communicate(msgspec.json.encode((account, check)))
        except TimeoutError:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
        return worker.returncode == 0

    def _volume_access(self, query: VolumeQuery) -> VolumeAccess:
        wanted, refusal = (query.role, query.name), None
        total, owners = self._total_resources(), self._volume_owners
        volume = next((kind for kind in total if (kind.role, kind.volume_id) == wanted), None)
        try:
            account = account_for(query.user or "", self._switch_user)
            if volume and query.user:
                owners.admit(volume, query.user, account, is_job=True)
        except UserError:
            refusal = f"This agent cannot run tasks as {query.user!r}"
        except VolumeRefused as error:
            refusal = str(error)
        if volume is None:
            return VolumeAccess(refusal=refusal)
        return VolumeAccess(owners.owner(volume), owners.policy(volume).open_to == "role", refusal)


def _operator_message(request: HttpRequest, kind: type[_Message], action: str) -> _Message:
    """Return the request's message, or refuse a caller who is no operator."""
    if not request.caller.is_operator:
        raise Refusal(f"Only the job queue or an operator may {action}", ErrorCode.FORBIDDEN)
    return _decode(request, kind)


def _decode(request: HttpRequest, kind: type[_Message]) -> _Message:
    try:
        return msgspec.json.decode(request.body, type=kind)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"The request is not valid: {error}") from None


def _reply(message: object) -> Reply:
    return HttpResponse(200, msgspec.json.encode(message), JSON)

"""`POST /internal/volumes`: whose a volume is, for `runrig volume` and the job queue."""

import dataclasses

import msgspec

from runrig._internal.agent.core.agent import Agent
from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.agent.storage.volume_owners import VolumeOwners
from runrig._internal.agent.storage.volumes import VolumeError, VolumeRefused
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.agent_api import VOLUME_PATH, VolumeAccess, VolumeQuery
from runrig._internal.server.guard import Access
from runrig._internal.server.messages import Reply, Request, Response
from runrig._internal.server.routes import POST, Router
from runrig.wire.codec import JSON


class VolumeApi:
    def __init__(self, core: Agent, owners: VolumeOwners, switch_user: bool) -> None:
        self._core, self._owners, self._switch_user = core, owners, switch_user

    def add_routes(self, router: Router) -> None:
        router.add(VOLUME_PATH, self._answer, POST, access=Access.READ)

    def _answer(self, request: Request) -> Reply:
        # Whoever may see a volume may see whose it is, though it is not their own.
        caller = dataclasses.replace(request.caller, own_only=False)
        try:
            question = msgspec.json.decode(request.body, type=VolumeQuery)
        except (ValueError, RecursionError) as error:
            caller.require("view_roles")
            raise Refusal(f"This is no question about a volume: {error}") from None
        caller.require("view_roles", question.role)
        try:
            return Response(200, msgspec.json.encode(self._look_up(question)), JSON)
        except VolumeError as error:
            raise Refusal(str(error), ErrorCode.INTERNAL) from None

    def _look_up(self, question: VolumeQuery) -> VolumeAccess:
        wanted, refusal = (question.role, question.name), None
        total = self._core.operations.total
        volume = next((kind for kind in total if (kind.role, kind.volume_id) == wanted), None)
        try:
            account = account_for(question.user or "", self._switch_user)
            if volume and question.user:
                self._owners.admit(volume, question.user, account, is_job=True)
        except UserError:
            refusal = f"This agent cannot run tasks as {question.user!r}"
        except VolumeRefused as error:
            refusal = str(error)
        if volume is None:
            return VolumeAccess(refusal=refusal)
        for_role = self._owners.terms(volume).open_to == "role"
        return VolumeAccess(self._owners.owner(volume), for_role, refusal)

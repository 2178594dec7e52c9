"""`POST /internal/start-check`: whether a job's task could start here, without starting it.

A process of the task's user looks, since the user chose the paths and a file system can hang.
"""

import asyncio
import contextlib
import sys
from asyncio.subprocess import PIPE

import msgspec

from runrig._internal.agent.host.users import UserError, account_for
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs.agent_api import START_CHECK_PATH, StartCheck
from runrig._internal.server.guard import Access
from runrig._internal.server.messages import Reply, Request, Response
from runrig._internal.server.routes import POST, Router

_SECONDS = 3.0
_MOST_AT_ONCE = 8


class StartCheckApi:
    def __init__(self, switch_user: bool) -> None:
        self._switch_user = switch_user
        self._turns = asyncio.Semaphore(_MOST_AT_ONCE)

    def add_routes(self, router: Router) -> None:
        router.add(START_CHECK_PATH, self._answer, POST, access=Access.WRITE)

    async def _answer(self, request: Request) -> Reply:
        if not request.caller.is_operator:  # As the queue is.
            raise Refusal(
                "Only the job queue or an operator may ask whether a task can start",
                ErrorCode.FORBIDDEN,
            )
        try:
            needs = msgspec.json.decode(request.body, type=StartCheck)
        except ValueError as error:
            raise Refusal(f"The task's needs are not valid: {error}") from None
        async with self._turns:
            return Response(200, msgspec.json.encode(await self._has(needs)), "application/json")

    async def _has(self, needs: StartCheck) -> bool:
        try:
            account = account_for(needs.user, self._switch_user)
            worker = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", f"{__name__}_worker", stdin=PIPE, start_new_session=True
            )
        except (UserError, OSError):
            return False
        try:
            async with asyncio.timeout(_SECONDS):
                await worker.communicate(msgspec.json.encode((account, needs)))
        except TimeoutError:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                worker.kill()
        return worker.returncode == 0

"""The routes under /jobs."""

import asyncio
import contextlib
import getpass
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal, TypeVar

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.agent_api import VolumeQuery
from runrig._internal.jobs.options.table import DEFAULT_ROLE
from runrig._internal.jobs.volume_owners import query_volume
from runrig._internal.queue import channel, queries
from runrig._internal.queue.core.model.inventory import is_open_to, reserved_for
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Volume
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import control, lookup, retention, submissions, views, why
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.scheduling.feasibility import Unfit
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.queue.shell import QueueShell
from runrig._internal.queue.uploads import Uploads
from runrig.client import ClientError
from runrig.wire import mesos
from runrig.wire.master import Response

Change = Callable[[QueueState, submissions.JobsCallback], None]
_Result = TypeVar("_Result")
_FRESH_ENOUGH_SECONDS = 5.0  # For agents that say yes. A no is always asked again.
_MOST_CELLS = 2000


class Routes:
    def __init__(
        self,
        shell: QueueShell,
        uploads: Uploads,
        check: Callable[[channel.Authorize], Awaitable[channel.Authorized]],
    ) -> None:
        self._shell, self._uploads, self._check = shell, uploads, check
        self._quota_version = -1  # The limits in the inventory are at least this new.
        self._handlers: dict[
            str, tuple[str, Callable[[channel.UserRequest], Awaitable[object]]]
        ] = {
            "": ("GET", self._list),
            "submit": ("POST", self._submit),
            "cancel": ("POST", self._cancel),
            "retry": ("POST", self._retry),
            "remove": ("POST", self._remove),
            "uploads": ("POST", self._upload),
            "tasks": ("GET", self._tasks),
            "wait": ("GET", self._wait),
            "changes": ("GET", self._changes),
            "glance": ("GET", self._glance),
            "why": ("GET", self._why),
            "usage": ("GET", self._usage),
        }

    async def answer(self, request: channel.UserRequest) -> object:
        if request.route not in self._handlers:
            raise Refusal(f"There is no endpoint /jobs/{request.route[:200]}", ErrorCode.NOT_FOUND)
        method, handler = self._handlers[request.route]
        if request.method != method:
            raise Refusal(f"Use {method}, not {request.method}", ErrorCode.WRONG_METHOD)
        return await handler(request)

    # Changes

    async def _submit(self, request: channel.UserRequest) -> api.Jobs:
        submission = queries.body(request, api.Submission)
        user = request.principal or submission.user or getpass.getuser()
        submissions.check_size(submission)
        roles = [DEFAULT_ROLE if spec.role is None else spec.role for spec in submission.jobs]
        await self._require(request, user, roles)
        await self._secure_uploads({spec.send for spec in submission.jobs if spec.send})
        await self._require_volumes(
            user,
            [(spec.volume or (), role) for spec, role in zip(submission.jobs, roles, strict=True)],
        )
        names_others = any(spec.after or spec.after_any for spec in submission.jobs)
        hidden = (await self._caller(request)).hidden if names_others else frozenset()
        return await self._change_if_it_fits(
            request,
            lambda queue, answer: submissions.submit(queue, submission, user, answer, hidden),
            fresh=any(spec.volume for spec in submission.jobs),
        )

    async def _cancel(self, request: channel.UserRequest) -> api.Jobs:
        order = queries.body(request, api.Cancellation)
        caller = await self._caller(request, order.user)
        return await self._change(
            lambda queue, answer: control.cancel(queue, order, caller, answer)
        )

    async def _retry(self, request: channel.UserRequest) -> api.Jobs:
        order = queries.body(request, api.Retry)
        caller = await self._caller(request, order.user)
        plan = lookup.find_own(self._shell.enter(), order.job, caller).job.spec
        role = plan.role if order.options.role is None else order.options.role
        if not request.is_operator:
            await self._require(request, plan.user, [role])
        elif role != plan.role:  # It runs as its owner, with the rights that it was submitted with.
            await self._require(request, None, [role])
        kept = [f"{volume.name}:{volume.path}" for volume in plan.shape.volumes]
        await self._require_volumes(plan.user, [(order.options.volume or kept, role)])
        if upload_id := order.options.send or plan.send:
            await self._secure_uploads({upload_id})
        return await self._change_if_it_fits(
            request,
            lambda queue, answer: control.retry(queue, order, caller, answer),
            fresh=bool(order.options.volume),
        )

    async def _remove(self, request: channel.UserRequest) -> api.Removed:
        order = queries.body(request, api.Removal)
        caller = await self._caller(request, order.user)
        await self._refresh_inventory(request)
        removed: api.Removed = await self._answer_of(
            lambda queue, answer: retention.remove(queue, order, caller, answer)
        )
        await self._shell.remover.catch_up()
        return removed

    async def _require_volumes(self, user: str, jobs: list[tuple[Sequence[str], str]]) -> None:
        """Refuse another user's volume now, and not once it is free. Each job has its `volume`
        option and its role. An agent that does not answer decides at the launch.
        """
        positions: dict[tuple[str, str], int] = {}
        for position, (texts, role) in enumerate(jobs):
            for text in texts:
                positions.setdefault((text.rpartition(":")[0], role), position)
        if not positions:
            return
        await self._shell.take_inventory()
        for (name, role), position in positions.items():
            if cause := await self._volume_refusal(user, name, role):
                refusal = BadOption("volume", cause, ErrorCode.FORBIDDEN)
                refusal.position = position
                raise refusal

    async def _volume_refusal(self, user: str, name: str, role: str) -> str | None:
        """Only if every volume of that name is refused, since the job may choose among them."""
        cause = None
        for agent in list(self._shell.enter().inventory.agents.values()):
            found = agent.volume(Volume(name, ""))
            if not (found and is_open_to(found, role)):
                continue
            question = VolumeQuery(reserved_for(found) or role, name, user)
            try:
                answer = await asyncio.to_thread(
                    query_volume, self._shell.operator, agent.id, question
                )
            except ClientError:
                return None
            if (cause := answer.refusal) is None:
                return None
        return cause

    async def _secure_uploads(self, upload_ids: set[str]) -> None:
        """A job's id is given only once its upload would survive a fail-over."""
        for upload_id in upload_ids:
            await self._uploads.seal(upload_id)
        if upload_ids and (failure := await self._shell.replicate()):
            raise Refusal(f"the upload cannot be kept safe: {failure}", ErrorCode.UNAVAILABLE)

    async def _upload(self, request: channel.UserRequest) -> api.Upload:
        offset = queries.number(request, "offset", 0)
        if request.principal:
            await self._require(request, request.principal, [])
        user = request.principal or request.query.get("user") or ""
        upload_id = request.query.get("id") or await self._uploads.begin(user)
        return await self._uploads.write(upload_id, offset, request.body)

    async def _change_if_it_fits(
        self, request: channel.UserRequest, change: Change, *, fresh: bool
    ) -> api.Jobs:
        if not fresh:
            await self._refresh_inventory(request)
            with contextlib.suppress(Unfit):
                return await self._change(change)
        await self._shell.take_inventory()
        return await self._change(change)

    async def _refresh_inventory(self, request: channel.UserRequest) -> None:
        queue = self._shell.enter()
        seconds = _FRESH_ENOUGH_SECONDS + queue.inventory.shelf_life
        is_old = queue.now >= queue.inventory.taken_at + seconds
        if is_old or self._quota_version < request.quota_version:
            await self._shell.take_inventory(agents_older_than=seconds)
            self._quota_version = request.quota_version

    async def _change(self, change: Change) -> api.Jobs:
        jobs: list[Job] = await self._answer_of(change)
        return views.jobs_view(self._shell.enter(), jobs, len(jobs))

    async def _answer_of(
        self, change: Callable[[QueueState, Callable[[_Result | Refusal], None]], None]
    ) -> _Result:
        answer: asyncio.Future[_Result | Refusal] = asyncio.get_running_loop().create_future()
        change(self._shell.enter(), lambda it: None if answer.done() else answer.set_result(it))
        if isinstance(result := await answer, Refusal):
            raise result
        return result

    # Reads

    async def _list(self, request: channel.UserRequest) -> api.Jobs:
        states, page, first = queries.states(request), queries.page(request), queries.first(request)
        caller = await self._caller(request)
        owner, role = request.query.get("owner") or None, request.query.get("role") or None
        return views.listing(self._shell.enter(), caller, states, owner, role, page, first)

    async def _tasks(self, request: channel.UserRequest) -> api.Tasks:
        states, page, first = queries.states(request), queries.page(request), queries.first(request)
        target = await self._target(request)
        if target.job.startable:  # So that it says at once if the job cannot fit.
            await self._refresh_inventory(request)
        attempt = queries.number(request, "attempt", 0, 0, 2**31) or None
        return views.tasks(self._shell.enter(), target, states, page, first, attempt)

    async def _wait(self, request: channel.UserRequest) -> api.Waited:
        target, others = await self._target(request), list[Job]()
        if queries.number(request, "unfinished", 0, 0, 1):
            queue = self._shell.enter()
            target, others = lookup.prefer_unfinished(queue, target, request.query["job"])
        await self._shell.until(target.job, lambda: views.has_ended(target), queries.wait(request))
        namesakes = tuple(str(job.id) for job in others)
        return replace(views.waited(self._shell.enter(), target), namesakes=namesakes)

    async def _changes(self, request: channel.UserRequest) -> api.Changes:
        cursor, limit = queries.number(request, "cursor", 0), queries.limit(request)
        only_ended = bool(queries.number(request, "ended", 0, 0, 1))
        target, queue = await self._target(request), self._shell.enter()

        def has_news() -> bool:
            changed = views.changed_since(queue, target, cursor, only_ended)
            return views.has_ended(target) or any(changed)

        await self._shell.until(target.job, has_news, queries.wait(request))
        return views.changes(self._shell.enter(), target, cursor, only_ended, limit)

    async def _glance(self, request: channel.UserRequest) -> api.Glance:
        cells = queries.number(request, "cells", 500, 1, _MOST_CELLS)
        return views.glance((await self._target(request)).job, cells)

    async def _why(self, request: channel.UserRequest) -> api.Why:
        caller, shell = await self._caller(request), self._shell
        target = lookup.find(shell.enter(), request.query.get("job", ""), caller)
        reasons: tuple[Response.Explain.Reason, ...] = ()
        if target.job.indexes["waiting"]:
            await shell.take_inventory(agents_older_than=shell.enter().inventory.shelf_life)
        if question := why.question(queue := shell.enter(), target.job):
            with contextlib.suppress(ClientError):  # As while it subscribes.
                framework_id = mesos.FrameworkID(queue.meta.framework_id)
                reasons = await asyncio.to_thread(shell.operator.explain, framework_id, question)
        text = why.answer(shell.enter(), caller, target, reasons)
        return api.Why(job=views.job_view(queue, target.job), text=text)

    async def _usage(self, request: channel.UserRequest) -> api.Usage:
        groupings: tuple[Literal["role", "user"], ...] = ("role", "user")
        by, seconds = queries.choice(request, "by", groupings), queries.since(request)
        caller = await self._caller(request)
        return views.usage(self._shell.enter(), seconds, by, caller.hidden)

    # Who may do what

    async def _target(self, request: channel.UserRequest) -> Target:
        caller = await self._caller(request)
        return lookup.find(self._shell.enter(), request.query.get("job", ""), caller)

    async def _caller(self, request: channel.UserRequest, named: str | None = None) -> Requester:
        user = request.principal or named or request.query.get("user")
        if request.sees_all:
            return Requester(user, request.is_operator)
        queue = self._shell.enter()
        owners = (job.spec.user for job in queue.jobs.values())
        users = list({*owners, *queue.usage.users(), *queue.history.users()})
        checked = await self._check(
            channel.Authorize(request.number, [("view_tasks", u) for u in users])
        )
        hidden = frozenset(itertools.compress(users, checked.refusals))
        return Requester(user, request.is_operator, hidden - {request.principal})

    async def _require(
        self, request: channel.UserRequest, user: str | None, roles: list[str]
    ) -> None:
        """That the sender may run tasks in each job's role, and as the user if one is given."""
        if request.runs_all and set(roles) <= (self._shell.enter().connection.roles or set()):
            return
        questions: list[channel.Permission] = [("register_frameworks", role) for role in roles]
        questions += [] if user is None else [("run_tasks", user)]
        checked = await self._check(channel.Authorize(request.number, questions))
        if user is not None and (refused := checked.refusals[-1]):
            raise Refusal(refused[1], refused[0])
        for position, refused in enumerate(checked.refusals):
            if refused:
                refusal = BadOption("role", refused[1], refused[0])
                refusal.position = position
                raise refusal

"""The routes under /jobs."""

import asyncio
import contextlib
import getpass
import itertools
from collections.abc import Awaitable, Callable
from typing import Literal

from runrig._errors import Refusal
from runrig.client import ClientError
from runrig.jobs import _api
from runrig.jobs._queue import link, queries
from runrig.jobs._queue.core import lookup, revisions, submissions, views, why
from runrig.jobs._queue.core.feasibility import Unfit
from runrig.jobs._queue.core.job import Job
from runrig.jobs._queue.core.lookup import Caller, Target
from runrig.jobs._queue.core.planning import DEFAULT_ROLE, BadOption
from runrig.jobs._queue.core.state import Queue
from runrig.jobs._queue.shell import Shell
from runrig.jobs._queue.snapshots import Snapshots
from runrig.wire import mesos
from runrig.wire.master import Response

Change = Callable[[Queue, submissions.Answer], None]
_FRESH_ENOUGH_SECONDS = 5.0  # For agents that say yes. A no is always asked again.
_MOST_CELLS = 2000


class Routes:
    def __init__(
        self,
        shell: Shell,
        snapshots: Snapshots,
        check: Callable[[link.Check], Awaitable[link.Checked]],
    ) -> None:
        self._shell, self._snapshots, self._check = shell, snapshots, check
        self._quota_version = -1  # The limits in the inventory are at least this new.
        self._handlers: dict[str, tuple[str, Callable[[link.Request], Awaitable[object]]]] = {
            "": ("GET", self._list),
            "submit": ("POST", self._submit),
            "cancel": ("POST", self._cancel),
            "retry": ("POST", self._retry),
            "uploads": ("POST", self._upload),
            "tasks": ("GET", self._tasks),
            "wait": ("GET", self._wait),
            "changes": ("GET", self._changes),
            "glance": ("GET", self._glance),
            "why": ("GET", self._why),
            "usage": ("GET", self._usage),
        }

    async def answer(self, request: link.Request) -> object:
        if request.route not in self._handlers:
            raise Refusal(f"There is no endpoint /jobs/{request.route[:200]}", 404)
        method, handler = self._handlers[request.route]
        if request.method != method:
            raise Refusal(f"Use {method}, not {request.method}", 405)
        return await handler(request)

    # Changes

    async def _submit(self, request: link.Request) -> _api.Jobs:
        submission = queries.body(request, _api.Submission)
        user = request.principal or submission.user or getpass.getuser()
        submissions.check_size(submission)
        roles = [DEFAULT_ROLE if spec.role is None else spec.role for spec in submission.jobs]
        await self._require(request, user, roles)
        for upload_id in {spec.send for spec in submission.jobs if spec.send}:
            await self._snapshots.seal(upload_id)
        names_others = any(spec.after or spec.after_any for spec in submission.jobs)
        hidden = (await self._caller(request)).hidden if names_others else frozenset()
        return await self._change_if_it_fits(
            request,
            lambda queue, answer: submissions.submit(queue, submission, user, answer, hidden),
            fresh=any(spec.volume for spec in submission.jobs),
        )

    async def _cancel(self, request: link.Request) -> _api.Jobs:
        order = queries.body(request, _api.Cancellation)
        caller = await self._caller(request, order.user)
        return await self._change(
            lambda queue, answer: revisions.cancel(queue, order, caller, answer)
        )

    async def _retry(self, request: link.Request) -> _api.Jobs:
        order = queries.body(request, _api.Retry)
        caller = await self._caller(request, order.user)
        plan = lookup.find_own(self._shell.enter(), order.job, caller).job.plan
        role = plan.role if order.options.role is None else order.options.role
        await self._require(request, plan.user, [role])
        if upload_id := order.options.send or plan.send:
            await self._snapshots.seal(upload_id)
        return await self._change_if_it_fits(
            request,
            lambda queue, answer: revisions.retry(queue, order, caller, answer),
            fresh=bool(order.options.volume),
        )

    async def _upload(self, request: link.Request) -> _api.Upload:
        offset = queries.number(request, "offset", 0)
        if request.principal:
            await self._require(request, request.principal, [])
        needed = {job.plan.send for job in self._shell.enter().unfinished.values() if job.plan.send}
        upload_id = request.query.get("id") or await self._snapshots.begin(needed)
        return await self._snapshots.write(upload_id, offset, request.body)

    async def _change_if_it_fits(
        self, request: link.Request, change: Change, *, fresh: bool
    ) -> _api.Jobs:
        if not fresh:
            await self._refresh_inventory(request)
            with contextlib.suppress(Unfit):
                return await self._change(change)
        await self._shell.take_inventory()
        return await self._change(change)

    async def _refresh_inventory(self, request: link.Request) -> None:
        queue = self._shell.enter()
        seconds = _FRESH_ENOUGH_SECONDS + queue.inventory.shelf_life
        is_old = queue.now >= queue.inventory.taken_at + seconds
        if is_old or self._quota_version < request.quota_version:
            await self._shell.take_inventory(agents_older_than=seconds)
            self._quota_version = request.quota_version

    async def _change(self, change: Change) -> _api.Jobs:
        answer: asyncio.Future[list[Job] | Refusal] = asyncio.get_running_loop().create_future()
        change(self._shell.enter(), lambda jobs: None if answer.done() else answer.set_result(jobs))
        if isinstance(jobs := await answer, Refusal):
            raise jobs
        return views.jobs_view(self._shell.enter(), jobs, len(jobs))

    # Reads

    async def _list(self, request: link.Request) -> _api.Jobs:
        states, page, first = queries.states(request), queries.page(request), queries.first(request)
        caller = await self._caller(request)
        owner, role = request.query.get("owner") or None, request.query.get("role") or None
        return views.listing(self._shell.enter(), caller, states, owner, role, page, first)

    async def _tasks(self, request: link.Request) -> _api.Tasks:
        states, page, first = queries.states(request), queries.page(request), queries.first(request)
        target = await self._target(request)
        if target.job.lane:  # So that it says at once if the job cannot fit.
            await self._refresh_inventory(request)
        return views.tasks(self._shell.enter(), target, states, page, first)

    async def _wait(self, request: link.Request) -> _api.Waited:
        target = await self._target(request)
        await self._shell.until(target.job, lambda: views.has_ended(target), queries.wait(request))
        return views.waited(self._shell.enter(), target)

    async def _changes(self, request: link.Request) -> _api.Changes:
        cursor, limit = queries.number(request, "cursor", 0), queries.limit(request)
        only_ended = bool(queries.number(request, "ended", 0, 0, 1))
        target = await self._target(request)

        def has_news() -> bool:
            return views.has_ended(target) or bool(views.changed_since(target, cursor, only_ended))

        await self._shell.until(target.job, has_news, queries.wait(request))
        return views.changes(self._shell.enter(), target, cursor, only_ended, limit)

    async def _glance(self, request: link.Request) -> _api.Glance:
        cells = queries.number(request, "cells", 500, 1, _MOST_CELLS)
        return views.glance((await self._target(request)).job, cells)

    async def _why(self, request: link.Request) -> _api.Why:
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
        return _api.Why(job=views.job_view(queue, target.job), text=text)

    async def _usage(self, request: link.Request) -> _api.Usage:
        groupings: tuple[Literal["role", "user"], ...] = ("role", "user")
        by, seconds = queries.choice(request, "by", groupings), queries.since(request)
        caller, queue = await self._caller(request), self._shell.enter()
        return queue.usage.report(
            queue.runs.values(), queue.now - seconds, queue.now, by, caller.hidden
        )

    # Who may do what

    async def _target(self, request: link.Request) -> Target:
        caller = await self._caller(request)
        return lookup.find(self._shell.enter(), request.query.get("job", ""), caller)

    async def _caller(self, request: link.Request, named: str | None = None) -> Caller:
        user = request.principal or named or request.query.get("user")
        if request.sees_all:
            return Caller(user, request.is_operator)
        queue = self._shell.enter()
        users = list(queue.usage.users() | {job.plan.user for job in queue.jobs.values()})
        checked = await self._check(link.Check(request.number, [("view_tasks", u) for u in users]))
        hidden = frozenset(itertools.compress(users, checked.refusals))
        return Caller(user, request.is_operator, hidden - {request.principal})

    async def _require(self, request: link.Request, user: str, roles: list[str]) -> None:
        """That the sender may run tasks as the user, in each job's role."""
        if request.runs_all and set(roles) <= (self._shell.enter().connection.roles or set()):
            return
        questions: list[link.Question] = [("register_frameworks", role) for role in roles]
        checked = await self._check(link.Check(request.number, [("run_tasks", user), *questions]))
        if refused := checked.refusals[0]:
            raise Refusal(refused[1], refused[0])
        for position, refused in enumerate(checked.refusals[1:]):
            if refused:
                refusal = BadOption("role", refused[1], refused[0])
                refusal.position = position
                raise refusal

"""The routes under /jobs. docs/queue.md has what each takes and answers.

A handler first does whatever may have to wait: asking the master about the sender's rights, making
an upload durable, asking an agent about a volume. Then it makes its change in the core, in one
step. It answers in full, and `answer` then reduces others' jobs to their outlines.
"""

import getpass
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.agent_api import VolumeAccess, VolumeQuery
from runrig._internal.jobs.constants import MAX_PAGE
from runrig._internal.jobs.options.table import DEFAULT_ROLE
from runrig._internal.queue import channel, queries
from runrig._internal.queue.core.execution import amendments
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.messages import AgentAnswer
from runrig._internal.queue.core.model.records import Volume
from runrig._internal.queue.core.requests import (
    admission,
    estimates,
    lookup,
    outlines,
    submissions,
    updates,
    views,
    why,
)
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.queue.core.spec.building import BadOption
from runrig._internal.queue.shell import MasterClient, QueueShell
from runrig._internal.queue.uploads import Uploads
from runrig._internal.resources import fitting

_Handler = Callable[[channel.UserRequest], Awaitable[object]]
_Order = TypeVar("_Order", api.Cancellation, api.Holding)
_MOST_CELLS = 2000
_VOLUME_ANSWER_SECONDS = 5.0
_CONFIRMATION_SECONDS = 5.0  # For how long `update` waits for the agents of running tasks.
_STOP_SECONDS = 10.0  # For how long `requeue` waits for the old attempts to end.
_DELETION_SECONDS = 10.0  # For how long `remove` waits for agents to delete output.


class Routes:
    """Answers users' requests. Each handler returns what is to be sent as JSON, or refuses."""

    def __init__(self, shell: QueueShell, uploads: Uploads, master: MasterClient) -> None:
        self._shell, self._uploads, self._master = shell, uploads, master
        self._handlers: dict[str, tuple[str, _Handler]] = {
            "": ("GET", self._list),
            "submit": ("POST", self._submit),
            "cancel": ("POST", partial(self._change_selected, api.Cancellation, JobQueue.cancel)),
            "retry": ("POST", self._retry),
            "update": ("POST", self._update),
            "requeue": ("POST", self._requeue),
            "hold": ("POST", partial(self._change_selected, api.Holding, JobQueue.hold)),
            "release": ("POST", partial(self._change_selected, api.Holding, JobQueue.release)),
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
        return outlines.censored(await handler(request), request.private)

    # Changes

    async def _submit(self, request: channel.UserRequest) -> api.Jobs:
        submission = queries.body(request, api.Submission)
        user = request.principal or submission.user or getpass.getuser()
        submissions.check_size(submission)
        await self._shell.look_up_groups(user)
        submission = admission.with_roles(
            self._shell.state(), submission, user, by_operator=request.is_operator
        )
        roles = [DEFAULT_ROLE if spec.role is None else spec.role for spec in submission.jobs]
        await self._require(request, user, roles)
        await self._secure_uploads({spec.send for spec in submission.jobs if spec.send})
        await self._require_volumes(
            user,
            [(spec.volume or (), role) for spec, role in zip(submission.jobs, roles, strict=True)],
        )
        requester = self._requester(request, user)
        return await self._change(
            lambda core, answer, now: core.submit(submission, user, answer, now, requester)
        )

    async def _change_selected(
        self,
        kind: type[_Order],
        apply: Callable[[JobQueue, _Order, Requester, submissions.JobsCallback, float], None],
        request: channel.UserRequest,
    ) -> api.Jobs:
        """Carry out an order that names its jobs, or selects them by filters."""
        order = queries.body(request, kind)
        requester = self._requester(request, order.user)
        return await self._change(
            lambda core, answer, now: apply(core, order, requester, answer, now), order.select
        )

    async def _retry(self, request: channel.UserRequest) -> api.Jobs:
        order = queries.body(request, api.Retry)
        requester = self._requester(request, order.user)
        await self._prepare_change(request, order, requester)
        retried = await self._change(
            lambda core, answer, now: core.retry(order, requester, answer, now)
        )
        # The dependents that it has revived may be anyone's.
        shown = tuple(job for job in retried.jobs if job.user not in requester.hidden)
        return api.Jobs(jobs=shown, total=len(shown))

    async def _update(self, request: channel.UserRequest) -> api.Updated:
        order = queries.body(request, api.Update)
        requester = self._requester(request, order.user)
        await self._prepare_change(request, order, requester)
        before = updates.before(self._shell.state(), order, requester)
        job, runs = before.target.job, [run for run, _ in before.limits]
        await self._change(lambda core, answer, now: core.update(order, requester, answer, now))
        unconfirmed = await self._until_none(
            job, runs, lambda run: run.attempt.is_unconfirmed, _CONFIRMATION_SECONDS
        )
        if updates.was_in_vain(order, before):
            await self._change(
                lambda core, answer, now: core.undo_update(order, before, answer, now)
            )
            text = f"{before.target} was being stopped when its agent heard of the new --time"
            raise Refusal(f"{text}, so nothing has changed", ErrorCode.CONFLICT)
        late = [run for run in runs if amendments.came_too_late(run.attempt)]
        was_ranked = before.spec.priority_by_operator
        return api.Updated(
            jobs=(views.job_view(self._shell.state(), job),),
            total=1,
            unconfirmed=unconfirmed,
            too_late=0 if order.options.time is None else len(late),
            lost_rank=was_ranked and job.spec.priority > 0 and not job.spec.priority_by_operator,
        )

    async def _requeue(self, request: channel.UserRequest) -> api.Jobs:
        """Answer once the old attempts have ended, so that a task's own exit cannot come first."""
        order = queries.body(request, api.Requeue)
        requester = self._requester(request, order.user)
        jobs: list[Job] = await self._shell.call(
            lambda core, answer, now: core.requeue(order, requester, answer, now)
        )
        deadline = self._shell.state().now + _STOP_SECONDS
        for job in jobs:
            runs, left = updates.running(Target(job)), deadline - self._shell.state().now
            await self._until_none(job, runs, lambda run: bool(run.attempt.stop), max(left, 0))
        return views.jobs_view(self._shell.state(), jobs, len(jobs))

    async def _prepare_change(
        self, request: channel.UserRequest, order: api.Retry | api.Update, requester: Requester
    ) -> None:
        """Check the rights that a job's new options need, and make its upload safe."""
        spec = lookup.find_own(self._shell.state(), order.job, requester).job.spec
        await self._shell.look_up_groups(spec.user)
        role = spec.role if order.options.role is None else order.options.role
        if not request.is_operator:
            await self._require(request, spec.user, [role])
        elif role != spec.role:  # It runs as its owner, with the rights that it was submitted with.
            await self._require(request, None, [role])
        kept = [f"{volume.name}:{volume.path}" for volume in spec.shape.volumes]
        await self._require_volumes(spec.user, [(order.options.volume or kept, role)])
        if upload_id := order.options.send or spec.send:
            await self._secure_uploads({upload_id})

    async def _until_none(
        self, job: Job, runs: list[Run], is_awaited: Callable[[Run], bool], seconds: float
    ) -> int:
        """Wait until none of these attempts is both live and awaited. Return how many still are."""
        left = list(runs)

        def is_done() -> bool:
            while left and (left[-1].attempt.outcome or not is_awaited(left[-1])):
                left.pop()
            return not left

        await self._shell.until(job, is_done, seconds)
        return sum(is_awaited(run) and not run.attempt.outcome for run in left)

    async def _remove(self, request: channel.UserRequest) -> api.Removed:
        order = queries.body(request, api.Removal)
        requester = self._requester(request, order.user)
        removed: api.Removed = await self._shell.call(
            lambda core, answer, now: core.remove(order, requester, answer, now)
        )
        await self._shell.until_deleted(_DELETION_SECONDS)
        return removed

    async def _require_volumes(self, user: str, jobs: list[tuple[Sequence[str], str]]) -> None:
        """Refuse another user's volume now, and not once it is free.

        Each of `jobs` is a `volume` option and a role. An agent that does not answer decides at the
        launch.
        """
        positions: dict[tuple[str, str], int] = {}
        for position, (texts, role) in enumerate(jobs):
            for text in texts:
                positions.setdefault((text.rpartition(":")[0], role), position)
        for (name, role), position in positions.items():
            if cause := await self._volume_refusal(user, name, role):
                refusal = BadOption("volume", cause, ErrorCode.FORBIDDEN)
                refusal.position = position
                raise refusal

    async def _volume_refusal(self, user: str, name: str, role: str) -> str | None:
        """Return why the user may have no volume of that name. The job may choose among several."""
        cause = None
        for agent in list(self._shell.state().inventory.agents.values()):
            found = agent.volume(Volume(name, ""))
            if not (found and fitting.is_open_to(role, found)):
                continue
            access = await self._volume_access(
                agent.id, VolumeQuery(found.role or role, name, user)
            )
            if access is None or (cause := access.refusal) is None:
                return None
        return cause

    async def _volume_access(self, agent_id: str, query: VolumeQuery) -> VolumeAccess | None:
        reply: AgentAnswer = await self._shell.call(
            lambda core, answer, now: core.ask_agent(
                agent_id, query, _VOLUME_ANSWER_SECONDS, answer, now
            )
        )
        return reply.volume

    async def _secure_uploads(self, upload_ids: set[str]) -> None:
        """Make uploads survive a fail-over, which must come before their job's id is given."""
        for upload_id in upload_ids:
            await self._uploads.seal(upload_id)
        if upload_ids and (failure := await self._master.replicate()):
            raise Refusal(f"the upload cannot be kept safe: {failure}", ErrorCode.UNAVAILABLE)

    async def _upload(self, request: channel.UserRequest) -> api.Upload:
        offset = queries.number(request, "offset", 0)
        if request.principal:
            await self._require(request, request.principal, [])
        user = request.principal or request.query.get("user") or ""
        upload_id = request.query.get("id") or await self._uploads.begin(user)
        return await self._uploads.write(upload_id, offset, request.body)

    async def _change(
        self,
        begin: Callable[[JobQueue, submissions.JobsCallback, float], None],
        selection: api.Selection | None = None,
    ) -> api.Jobs:
        """Make a change, and return the jobs that it concerns once it is stored.

        A `selection` may match any number of jobs, so of those only one page is given in full.
        """
        jobs: list[Job] = await self._shell.call(begin)
        shown = len(jobs) if selection is None else MAX_PAGE
        page = views.jobs_view(self._shell.state(), jobs[:shown], len(jobs))
        return replace(page, rest=tuple(str(job.id) for job in jobs[shown:]))

    # Reads

    async def _list(self, request: channel.UserRequest) -> api.Jobs:
        page, first = queries.page(request), queries.first(request)
        requester = self._requester(request)
        if not queries.number(request, "outlines", 1, 0, 1):
            requester = requester._replace(hidden=requester.private)
        selection = queries.selection(request)
        queue = self._shell.state()
        return estimates.with_estimates(
            queue, views.listing(queue, requester, selection, page, first)
        )

    async def _tasks(self, request: channel.UserRequest) -> api.Tasks:
        states, page, first = queries.states(request), queries.page(request), queries.first(request)
        target = self._target(request)
        attempt = queries.number(request, "attempt", 0, 0, 2**31) or None
        queue = self._shell.state()
        found = views.tasks(queue, target, states, page, first, attempt)
        if target.task is not None and target.job.state_of(target.task) != "waiting":
            return found  # As when its output is fetched, which is not worth a plan.
        return replace(found, job=estimates.with_estimate(queue, found.job))

    async def _wait(self, request: channel.UserRequest) -> api.Waited:
        target, others = self._target(request), list[Job]()
        if queries.number(request, "unfinished", 0, 0, 1):
            queue = self._shell.state()
            target, others = lookup.prefer_unfinished(queue, target, request.query["job"])
        await self._shell.until(target.job, lambda: views.has_ended(target), queries.wait(request))
        namesakes = tuple(str(job.id) for job in others)
        return replace(views.waited(self._shell.state(), target), namesakes=namesakes)

    async def _changes(self, request: channel.UserRequest) -> api.Changes:
        cursor, limit = queries.number(request, "cursor", 0), queries.limit(request)
        only_ended = bool(queries.number(request, "ended", 0, 0, 1))
        target, queue = self._target(request), self._shell.state()

        def has_news() -> bool:
            changed = views.changed_since(queue, target, cursor, only_ended)
            return views.has_ended(target) or any(changed)

        await self._shell.until(target.job, has_news, queries.wait(request))
        return views.changes(self._shell.state(), target, cursor, only_ended, limit)

    async def _glance(self, request: channel.UserRequest) -> api.Glance:
        cells = queries.number(request, "cells", 500, 1, _MOST_CELLS)
        return views.glance(self._target(request).job, cells)

    async def _why(self, request: channel.UserRequest) -> api.Why:
        requester, queue = self._requester(request), self._shell.state()
        target = lookup.find(queue, request.query.get("job", ""), requester)
        reasons = []
        if question := why.question(queue, target.job):
            reasons = await self._master.explain(queue.meta.framework_id, question)
        text = why.answer(self._shell.state(), requester, target, reasons)
        view = estimates.with_estimate(queue, views.job_view(queue, target.job))
        return api.Why(job=view, text=text)

    async def _usage(self, request: channel.UserRequest) -> api.Usage:
        query = queries.usage(request, self._shell.state().now)
        report = await self._master.usage(request, query)
        return views.with_kept(self._shell.state(), report, query, request.hidden)

    # Who may do what

    def _target(self, request: channel.UserRequest) -> Target:
        job = request.query.get("job", "")
        return lookup.find(self._shell.state(), job, self._requester(request))

    @staticmethod
    def _requester(request: channel.UserRequest, named: str | None = None) -> Requester:
        """Return who sent the request. Without authentication, that is whoever it names."""
        user = request.principal or named or request.query.get("user")
        return Requester(user, request.is_operator, request.hidden, request.private, request.task)

    async def _require(
        self, request: channel.UserRequest, user: str | None, roles: list[str]
    ) -> None:
        """Refuse a sender who may not run tasks in each job's role, or as `user` if given."""
        if request.runs_all and set(roles) <= (self._shell.state().subscription.roles or set()):
            return
        permissions: list[channel.Permission] = [("register_frameworks", role) for role in roles]
        permissions += [] if user is None else [("run_tasks", user)]
        refusals = await self._master.authorize(request, permissions)
        if user is not None and (refused := refusals[-1]):
            raise Refusal(refused[1], refused[0])
        for position, refused in enumerate(refusals):
            if refused:
                refusal = BadOption("role", refused[1], refused[0])
                refusal.position = position
                raise refusal

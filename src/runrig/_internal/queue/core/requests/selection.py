"""Finding the jobs that match an `api.Selection`, in memory and in the history.

A change looks its selection up in the step in which it is made, so no job can change in between.
A selection asks only about what an outline shows, so its matches give nothing private away.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.moments import parse_moment
from runrig._internal.jobs.api import Selection
from runrig._internal.jobs.constants import EVERY_USER, UNFINISHED
from runrig._internal.jobs.options.checks import MAX_NAME_CHARACTERS
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.model.history_rows import HistoryFilter
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests import lookup
from runrig._internal.queue.core.requests.lookup import Requester, Target
from runrig._internal.resources.names import is_within


class Search:
    """A selection that has been checked, over the jobs that one requester may know of."""

    def __init__(self, queue: QueueState, selection: Selection, requester: Requester) -> None:
        for field in ("owner", "role", "within", "name"):
            if getattr(selection, field) == "":  # As from an unset variable. It must not mean all.
                raise Refusal(f"{field}: it is empty")
        self._queue, self._selection, self._requester = queue, selection, requester
        self._owner = None if selection.owner == EVERY_USER else selection.owner
        self._is_name = None if selection.name is None else _matcher(selection.name)
        try:
            since = None if selection.since is None else parse_moment(selection.since, queue.now)
        except ValueError as error:
            raise Refusal(f"since: {error}") from None
        self._since = since

    def unfinished(self) -> list[Job]:
        return self._among(self._queue.unfinished.values())

    def ended(self) -> list[Job]:
        """Return the ended jobs that are in memory. `in_history` is for the others."""
        return self._among(self._queue.ended.values())

    def in_history(self) -> HistoryFilter | None:
        """Return the filter for a search of the history, or None if no job there can match."""
        states = self._selection.states
        if states and all(state in (*UNFINISHED, "held") for state in states):
            return None
        return HistoryFilter(
            user=self._owner,
            role=self._selection.role,
            within=self._selection.within,
            states=states,
            hidden=lookup.hidden_in_history(self._queue, self._requester),
            excluded=history.outdated(self._queue),
            is_name=self._is_name,
            ended_since=self._since,
        )

    def _among(self, jobs: Iterable[Job]) -> list[Job]:
        owner, hidden, since, is_name = (
            self._owner,
            self._requester.hidden,
            self._since,
            self._is_name,
        )
        role, within, states = self._selection.role, self._selection.within, self._selection.states
        return [
            job
            for job in jobs
            if owner in (None, job.spec.user)
            and job.spec.user not in hidden
            and role in (None, job.spec.role)
            and (within is None or is_within(job.spec.role, within))
            and (since is None or (job.progress.ended_at or job.spec.submitted_at) >= since)
            and (is_name is None or is_name(job.spec.name))
            and (not states or job.state in states or ("held" in states and job.hold))
        ]


def to_change(queue: QueueState, selection: Selection, requester: Requester) -> Search:
    """Return the search for a change, which without an owner is for the requester's own jobs."""
    owner = requester.user if selection.owner is None else selection.owner
    if owner is None:
        raise Refusal("a selection means your own jobs, so say who you are with user")
    if owner != requester.user and not requester.is_operator:
        whose = "every user" if owner == EVERY_USER else repr(owner[:200])
        raise Refusal(f"only an operator can change the jobs of {whose}", ErrorCode.FORBIDDEN)
    return Search(queue, replace(selection, owner=owner), requester)


def targets(
    queue: QueueState, references: Sequence[str], selection: Selection | None, requester: Requester
) -> list[Target]:
    """Return what a change is for: what is named, or else the unfinished jobs that match.

    One job that is unknown, or that the requester may not change, refuses them all.
    """
    if selection is None:
        return [_changeable(queue, reference, requester) for reference in references]
    if references:
        raise Refusal("name jobs or give select, and not both")
    jobs = to_change(queue, selection, requester).unfinished()
    return [Target(job) for job in sorted(jobs, key=lambda job: job.id) if job.accepted]


def _changeable(queue: QueueState, reference: str, requester: Requester) -> Target:
    target = lookup.find_own(queue, reference, requester)
    if not target.job.accepted:
        raise lookup.unknown(reference)
    return target


def _matcher(glob: str) -> Callable[[str], object]:
    """Return a test of whether a name matches. `fnmatch` does not backtrack over its stars."""
    if len(glob) > MAX_NAME_CHARACTERS:
        raise Refusal(f"name: write at most {MAX_NAME_CHARACTERS} characters")
    return re.compile(fnmatch.translate(glob)).match

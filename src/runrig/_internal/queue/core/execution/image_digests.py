"""Resolving a job's image tag once, so that all its attempts run one digest.

It happens as soon as the job waits for no other job, which may be the one that builds the image.
Agents that could run the job are asked, since they have the registries' logins. One is asked first.
Its failure is not believed, since others may have other logins, routes and caches, so more are then
asked, several at a time. The digest is stored before any task is launched.
"""

import functools
import re
from dataclasses import dataclass, field

from runrig._internal.base.backoff import backoff_delay
from runrig._internal.jobs.agent_api import DIGEST, ImageResolution, ResolutionStatus, ResolveImage
from runrig._internal.queue.core.execution import lifecycle, outcomes
from runrig._internal.queue.core.model.digest_lookups import LookupKey, lookup_key
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.messages import AgentAnswer
from runrig._internal.queue.core.model.records import Failure
from runrig._internal.queue.core.model.state import QueueState

REGISTRY_TIMEOUT_SECONDS = 30.0  # For how long an unreachable registry is tried again.
_ANSWER_SECONDS = 60.0
_AGENTS_AT_ONCE = 8
_AWAY_RETRY_SECONDS = 2.0
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 60.0
_MAX_CAUSE_CHARACTERS = 500
_NAMED_DIGEST = re.compile(rf"@({DIGEST})\s*\Z")
_MOST_TELLING_FIRST: tuple[ResolutionStatus, ...] = (
    *("found", "cached", "refused"),
    *("unreachable", "away", "unable"),
)


@dataclass
class _Survey:
    """One round of asking agents about an image, for the jobs that waited when it began.

    A job that comes later needs a survey of its own, since the tag may have moved meanwhile.
    """

    image: str
    agents: list[Agent]
    jobs: dict[LookupKey, list[Job]] = field(default_factory=dict)
    asked: int = 0  # How many of `agents`, from the first.
    answers: dict[int, ImageResolution] = field(default_factory=dict)  # By position in `agents`.


def begin_lookups(queue: QueueState) -> None:
    """Begin the lookups that are due. Those for the same image and agents share a survey."""
    lookups = queue.digest_lookups
    surveys: dict[tuple[str, ...], _Survey] = {}
    due, lookups.due = lookups.due, {}
    for key in due:
        if not (jobs := list(lookups.by_key[key].jobs)):
            del lookups.by_key[key]
        elif named := _NAMED_DIGEST.search(key.image):
            _apply(queue, key, jobs, ImageResolution("found", named[1]), "")
        elif agents := [a for a in queue.inventory.feasible(key.shape, key.role) if a.is_open]:
            shared = (key.image, *(agent.id for agent in agents))
            surveys.setdefault(shared, _Survey(key.image, agents)).jobs[key] = jobs
        else:
            lookups.without_agent[key] = None
    for survey in surveys.values():
        _ask(queue, survey, 1)


def waiting_reason(queue: QueueState, job: Job) -> str | None:
    """Return what `why` says of a job that waits for its digest, or None for any other."""
    if not (key := lookup_key(job)):
        return None
    text = f"waits for an agent to look up the image {key.image}"
    if not any(agent.is_open for agent in queue.inventory.feasible(key.shape, key.role)):
        return f"{text}, but the agents that could hold it are drained or disconnected."
    lookup = queue.digest_lookups.by_key.get(key)
    return f"{text}: {lookup.cause}." if lookup and lookup.cause else f"{text}."


def _ask(queue: QueueState, survey: _Survey, count: int) -> None:
    """Ask so many more of the survey's agents."""
    first, survey.asked = survey.asked, min(survey.asked + count, len(survey.agents))
    for position in range(first, survey.asked):
        queue.ask_agent(
            survey.agents[position].id,
            ResolveImage(survey.image),
            _ANSWER_SECONDS,
            functools.partial(_on_answer, queue, survey, position),
        )


def _on_answer(queue: QueueState, survey: _Survey, position: int, answer: AgentAnswer) -> None:
    survey.answers[position] = answer.resolve_image or ImageResolution(
        "unable" if answer.failure == "forbidden" else "away", cause=answer.cause
    )
    if len(survey.answers) < survey.asked:
        return
    answers = [survey.answers[each] for each in range(survey.asked)]
    findings = [each.finding for each in answers]
    is_settled = "found" in findings or {"cached", "refused", "unreachable"} & {*findings[1:]}
    if not is_settled and survey.asked < len(survey.agents):
        _ask(queue, survey, _AGENTS_AT_ONCE)
        return
    agent, best = min(
        zip(survey.agents, answers, strict=False),
        key=lambda pair: (_MOST_TELLING_FIRST.index(pair[1].finding), -pair[1].seen_at),
    )
    for key, jobs in survey.jobs.items():
        _apply(queue, key, [job for job in jobs if lookup_key(job) == key], best, agent.host)


def _apply(
    queue: QueueState, key: LookupKey, jobs: list[Job], answer: ImageResolution, host: str
) -> None:
    """Give the jobs the digest that the agent on `host` found, or else its failure."""
    if not answer.digest:
        _note_failure(queue, key, jobs, answer, host)
        return
    for job in jobs:
        job.progress.image_digest = answer.digest
        job.progress.image_cached_on = host if answer.finding == "cached" else None
        queue.save_progress(job)
        lifecycle.advance(queue, job)
    lookup = queue.digest_lookups.by_key[key]
    lookup.failures, lookup.failing_since, lookup.cause = 0, None, None
    _make_due(queue, key)  # For jobs that have come since. With none, it is then dropped.


def _note_failure(
    queue: QueueState, key: LookupKey, jobs: list[Job], answer: ImageResolution, host: str
) -> None:
    """Try again later if the failure may pass, or for a service. Otherwise fail the jobs."""
    lookup = queue.digest_lookups.by_key[key]
    cause = answer.cause[:_MAX_CAUSE_CHARACTERS]
    lookup.cause = cause = f"{cause[:1].lower()}{cause[1:]} (on {host})"
    if answer.finding == "away":
        queue.timers.set((_make_due, key), queue.now + _AWAY_RETRY_SECONDS)
        return
    if lookup.failing_since is None:
        lookup.failing_since = queue.now
    may_pass = queue.now < lookup.failing_since + REGISTRY_TIMEOUT_SECONDS
    if not (key.service or (answer.finding == "unreachable" and may_pass)):
        lookup.failures, lookup.failing_since = 0, None  # For jobs that have come since.
        for job in jobs:
            job.progress.image_failure = cause
            job.progress.failure = Failure(outcomes.RUNRIG_ERROR, cause)
            lifecycle.set_states(queue, job, ("waiting",), "failed")
            lifecycle.advance(queue, job)
    if lookup.jobs:
        lookup.failures += 1
        delay = backoff_delay(lookup.failures, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        queue.timers.set((_make_due, key), queue.now + delay)
    else:
        del queue.digest_lookups.by_key[key]


def _make_due(queue: QueueState, key: LookupKey) -> None:
    queue.digest_lookups.due[key] = None

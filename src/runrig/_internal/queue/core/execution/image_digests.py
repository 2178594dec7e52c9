"""Resolving a job's image tag once, so that all its attempts run one digest.

It happens as soon as the job waits for no other job, which may be the one that builds the image.
Agents that could run the job are asked, since they have the registries' logins. The digest is
stored before any task is launched.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from runrig._internal.jobs.agent_api import DIGEST, ImageResolution, ResolutionStatus
from runrig._internal.queue.core.execution import lifecycle, outcomes
from runrig._internal.queue.core.model.digest_lookups import Need, need_of
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import Failure
from runrig._internal.queue.core.model.state import QueueState

REGISTRY_TIMEOUT_SECONDS = 30.0  # With a registry that cannot be reached.
_AGENTS_AT_ONCE = 8
_PAUSE_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 60.0
_MAX_CAUSE_CHARACTERS = 500
_NAMED_DIGEST = re.compile(rf"@({DIGEST})\s*\Z")
# The most telling first.
_FINDINGS: tuple[ResolutionStatus, ...] = (
    "found",
    "cached",
    "refused",
    "unreachable",
    "away",
    "unable",
)


class Question(NamedTuple):
    image: str
    agents: list[Agent]
    # A job that comes later needs a question of its own, since the tag may have moved meanwhile.
    jobs: dict[Need, list[Job]]


def questions(queue: QueueState) -> list[Question]:
    """Those to put now. Call it after each turn, and `answered` for each in the end."""
    unresolved = queue.unresolved
    found: dict[tuple[str, ...], Question] = {}
    due, unresolved.due = unresolved.due, {}
    for need in due:
        if not (jobs := list(unresolved.searches[need].jobs)):
            del unresolved.searches[need]
        elif _NAMED_DIGEST.search(need.image):
            question = found.setdefault((need.image,), Question(need.image, [], {}))
            question.jobs[need] = jobs
        elif agents := [each for each in queue.inventory.able(need.shape, need.role) if each.open]:
            key = (need.image, *(agent.id for agent in agents))
            found.setdefault(key, Question(need.image, agents, {})).jobs[need] = jobs
        else:
            _pause(queue, need, _PAUSE_SECONDS if queue.inventory.version else 0.1)
    return list(found.values())


def whom_to_ask(question: Question, answers: Sequence[ImageResolution]) -> list[Agent]:
    """After these answers, which are in the order of its agents. Nobody, once there are enough.

    One agent's failure is not believed, since others may have other logins, routes and caches.
    """
    if not answers:
        return question.agents[:1]
    findings = [answer.finding for answer in answers]
    if "found" in findings or {"cached", "refused", "unreachable"} & {*findings[1:]}:
        return []
    return question.agents[len(answers) : len(answers) + _AGENTS_AT_ONCE]


def answered(queue: QueueState, question: Question, answers: Sequence[ImageResolution]) -> None:
    if named := _NAMED_DIGEST.search(question.image):
        host, answer = "", ImageResolution("found", named[1])
    else:
        host, answer = min(
            zip((agent.host for agent in question.agents), answers, strict=False),
            key=lambda pair: (_FINDINGS.index(pair[1].finding), -pair[1].seen_at),
        )
    for need, jobs in question.jobs.items():
        jobs = [job for job in jobs if need_of(job) == need]
        if answer.digest:
            for job in jobs:
                _pin(queue, job, answer.digest, host if answer.finding == "cached" else None)
            search = queue.unresolved.searches[need]
            search.failures, search.failing_since, search.cause = 0, None, None
            queue.unresolved.due[need] = None
        else:
            _note_failure(queue, need, jobs, answer, host)


def waiting_reason(queue: QueueState, job: Job) -> str | None:
    """For `why`."""
    if not (need := need_of(job)):
        return None
    text = f"waits for an agent to look up the image {need.image}"
    if not any(agent.open for agent in queue.inventory.able(need.shape, need.role)):
        return f"{text}, but the agents that could hold it are drained or disconnected."
    search = queue.unresolved.searches.get(need)
    return f"{text}: {search.cause}." if search and search.cause else f"{text}."


def _pin(queue: QueueState, job: Job, digest: str, cached_on: str | None) -> None:
    job.progress.image_digest, job.progress.image_cached_on = digest, cached_on
    queue.save_progress(job)
    lifecycle.advance(queue, job)


def _note_failure(
    queue: QueueState, need: Need, jobs: list[Job], answer: ImageResolution, host: str
) -> None:
    search = queue.unresolved.searches[need]
    cause = answer.cause[:_MAX_CAUSE_CHARACTERS]
    search.cause = cause = f"{cause[:1].lower()}{cause[1:]} (on {host})"
    if answer.finding == "away":
        _pause(queue, need, _PAUSE_SECONDS)
        return
    if search.failing_since is None:
        search.failing_since = queue.now
    may_pass = queue.now < search.failing_since + REGISTRY_TIMEOUT_SECONDS
    if not (need.service or (answer.finding == "unreachable" and may_pass)):
        search.failures, search.failing_since = 0, None  # For jobs that have come since.
        for job in jobs:
            job.progress.image_failure = cause
            job.progress.failure = Failure(outcomes.RUNRIG_ERROR, cause)
            lifecycle.set_states(queue, job, ("waiting",), "failed")
            lifecycle.advance(queue, job)
    if search.jobs:
        search.failures += 1
        _pause(queue, need, min(2.0 ** min(search.failures - 1, 16), _LONGEST_PAUSE_SECONDS))
    else:
        del queue.unresolved.searches[need]


def _pause(queue: QueueState, need: Need, seconds: float) -> None:
    queue.timers.set((_resume, need), queue.now + seconds)


def _resume(queue: QueueState, need: Need) -> None:
    queue.unresolved.due[need] = None
    if queue.now >= queue.inventory.taken_at + queue.inventory.shelf_life:
        queue.effects.take_inventory = True

"""Who holds what a waiting job lacks, and the phrases in which `why` names them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from runrig._internal.base.spelling import in_a_row
from runrig._internal.queue.core.model.inventory import Agent
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.resources import gpus, quantities
from runrig._internal.resources.names import is_within

MOST_NAMED = 3


class Holders(NamedTuple):
    """Those who have something, and how much of it each job has."""

    jobs: Counter[Job]
    framework_users: frozenset[str] = frozenset()  # Whose frameworks have some too.

    def __bool__(self) -> bool:
        return bool(self.jobs or self.framework_users)

    def in_roles(self, roles: Sequence[str]) -> "Holders":
        """Return only the jobs in these roles."""
        return Holders(Counter({job: n for job, n in self.jobs.items() if job.spec.role in roles}))

    def phrase(self, requester: Requester, waiting: Job) -> str:
        """Name the holders: those of the `waiting` job's role first, and the largest first."""
        others = [job for job, _ in self.jobs.most_common() if job is not waiting]
        others.sort(key=lambda job: job.spec.role != waiting.spec.role)
        parts = ["its own tasks"] if waiting in self.jobs else []
        parts += [names(requester, others)] if others else []
        parts += [_frameworks(requester, self.framework_users)] if self.framework_users else []
        return " and by ".join(parts)


def _frameworks(requester: Requester, users: frozenset[str]) -> str:
    shown = sorted(user for user in users if user and user not in requester.hidden)[:MOST_NAMED]
    if not shown:
        return "other frameworks"
    return f"frameworks of {in_a_row([*shown, 'others'] if len(shown) < len(users) else shown)}"


def of_room(queue: QueueState, job: Job) -> Holders:
    """Return who has what the job lacks, on the agents where it could start."""
    shape, role = job.spec.shape, job.spec.role
    jobs, users = Counter[Job](), set[str]()
    leaves_margin = queue.inventory.leaves_margin(
        shape, role, job.excluded_agents, is_service=job.spec.service
    )
    for agent in open_agents(queue, job):
        if leaves_margin and not agent.could_hold_beside_margin(shape, role):
            continue  # It would not start there if all else ended.
        runs = queue.runs_on.get(agent.id, {}).values()
        if lacking := quantities.excess(shape.quantities, agent.free(role)):
            name = max(lacking, key=lambda name: lacking[name] / shape.quantities[name])
            for run in runs:
                if not lacking.keys().isdisjoint(run.attempt.quantities):
                    share = run.attempt.quantities.get(name, 0) * 1000 // shape.quantities[name]
                    jobs[run.job] += share
            users.update(user for user, held in agent.foreign_parts if lacking.keys() & held)
        elif shape.volumes or shape.ports:
            rivals = [run.job for run in runs if _needs_the_same(job, run.job)]
            jobs.update(rivals)
            users.update(user for user, _ in agent.foreign_parts if not rivals)
    return Holders(jobs, frozenset(users))


def _needs_the_same(job: Job, other: Job) -> bool:
    """Return whether both jobs use one volume, or both use ports."""
    shape, theirs = job.spec.shape, other.spec.shape
    volumes = {volume.name for volume in shape.volumes}
    return any(each.name in volumes for each in theirs.volumes) or bool(
        shape.ports and theirs.ports
    )


def open_agents(queue: QueueState, job: Job) -> list[Agent]:
    """Return the agents on which the job could start, were nothing running there."""
    feasible = queue.inventory.feasible(job.spec.shape, job.spec.role)
    return [agent for agent in feasible if agent.is_open and agent.id not in job.excluded_agents]


def within(queue: QueueState, role: str, name: str, user: str | None = None) -> Holders:
    """Return the jobs that hold a resource in a role and its sub-roles: all, or one user's."""
    jobs = Counter[Job]()
    for run in queue.runs.values():
        counts = user in (None, run.job.spec.user) and is_within(run.attempt.role, role)
        if counts and (amount := _held(queue, run, name)):
            jobs[run.job] += amount
    return Holders(jobs)


def _held(queue: QueueState, run: Run, name: str) -> int:
    """Return how much an attempt holds of a resource, or of a model of GPU."""
    if (model := gpus.model_in(name)) is None:
        return run.attempt.quantities.get(name, 0)
    agent = queue.inventory.agents.get(run.attempt.agent_id)
    return run.attempt.amounts.gpus if agent and model in gpus.models_of(agent.info) else 0


def names(requester: Requester, jobs: Iterable[Job]) -> str:
    """Return a phrase that names a few of the jobs, and counts the rest."""
    jobs = list(jobs)
    words = [name_of(requester, job) for job in jobs[:MOST_NAMED]]
    if len(jobs) > MOST_NAMED:
        words.append(f"{len(jobs) - MOST_NAMED:,} more")
    return in_a_row(words)


def name_of(requester: Requester, job: Job) -> str:
    if (owner := job.spec.user) in requester.hidden:
        return "another user's job"
    return f"job {job.id} ({job.spec.name}{'' if owner == requester.user else f', of {owner}'})"

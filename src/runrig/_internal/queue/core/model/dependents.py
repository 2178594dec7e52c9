"""Which jobs in memory depend on each job and task, so that an end concerns only those."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Literal

from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.records import JobSpec, Reference

# What of a job is depended on: one task, each task in turn, its results, or the whole.
_Part = int | Literal["each", "results"] | None


def split(reference: Reference) -> tuple[int, int | None]:
    """Return the job's id, and the task's index or None."""
    return (reference, None) if isinstance(reference, int) else reference


def text_of(reference: Reference) -> str:
    """Return it as users write it: `42` or `42.7`."""
    return str(reference) if isinstance(reference, int) else "{}.{}".format(*reference)


def ids_of(*references: Iterable[Reference]) -> list[int]:
    """Return the ids of the jobs in the references, each once."""
    return list(dict.fromkeys(split(each)[0] for each in chain(*references)))


def sources_of(spec: JobSpec) -> list[int]:
    """Return the ids of the jobs whose results a job's tasks are given."""
    return ids_of(spec.after_each, spec.results_of)


def named_by(spec: JobSpec) -> list[int]:
    """Return the ids of all the jobs that a job runs after."""
    named = spec.after + spec.after_any + spec.after_fail + spec.after_each + spec.results_of
    return ids_of(named) if named else []


class Dependents:
    """The jobs that await each job or task, and the followers of each job: its `after_each`."""

    def __init__(self) -> None:
        self.by_job: dict[int, dict[_Part, dict[Job, None]]] = {}
        # How many unfinished followers each job has. One that has any stays in memory.
        self.followed: Counter[int] = Counter()

    def add(self, job: Job) -> None:
        for job_id, part in _links(job):
            self.by_job.setdefault(job_id, {}).setdefault(part, {})[job] = None

    def remove(self, job: Job) -> None:
        for job_id, part in _links(job):
            self._unlink(job, job_id, part)

    def drop(self, job: Job, reference: Reference) -> None:
        """Let a job await a job or a task no longer."""
        job.progress.awaits.remove(reference)
        self._unlink(job, *split(reference))

    def awaiting(self, reference: Reference) -> list[Job]:
        job_id, index = split(reference)
        return list(self.by_job.get(job_id, {}).get(index, ()))

    def awaited_tasks(self, job_id: int) -> list[int]:
        """Return the indexes of those of a job's tasks that are awaited by themselves."""
        return [part for part in self.by_job.get(job_id, ()) if isinstance(part, int)]

    def followers(self, job_id: int) -> list[Job]:
        return list(self.by_job.get(job_id, {}).get("each", ()))

    def all_of(self, job_id: int) -> list[Job]:
        """Return the jobs that depend on a job, or on any of its tasks."""
        return list(dict.fromkeys(chain(*self.by_job.get(job_id, {}).values())))

    def _unlink(self, job: Job, job_id: int, part: _Part) -> None:
        parts = self.by_job[job_id]
        del parts[part][job]
        if not parts[part]:
            del parts[part]
        if not parts:
            del self.by_job[job_id]


def _links(job: Job) -> list[tuple[int, _Part]]:
    links: list[tuple[int, _Part]] = list(map(split, job.progress.awaits))
    links += ((each, "each") for each in job.spec.after_each)
    links += ((each, "results") for each in ids_of(job.spec.results_of))
    return links

"""Which running tasks have submitted jobs, and which of those jobs are ready to start.

Such a task is a *parent*, and the jobs are its *children*, through any number of generations.
`scheduling/waivers.py` says why the scheduler must know them.
"""

from collections.abc import Iterator, Mapping

from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.records import TaskRef

MOST_ANCESTORS = 32


class Families:
    """The parents, with their ready children. It costs nothing while no task submits jobs."""

    def __init__(self, jobs: Mapping[int, Job]) -> None:
        self._jobs = jobs
        # A task stays here until it has neither an attempt running nor a child that is ready.
        self._children: dict[TaskRef, dict[Job, None]] = {}

    def __bool__(self) -> bool:
        return bool(self._children)

    def is_parent(self, run: Run) -> bool:
        return (run.job.id, run.rank) in self._children

    def is_child(self, job: Job) -> bool:
        """Return whether a task that it descends from is running."""
        return any(map(self._run_of, job.spec.ancestors))

    def ancestors_under(self, parent: Run) -> tuple[TaskRef, ...]:
        """Return the ancestors of a job that this attempt submits, oldest first."""
        running = [task for task in parent.job.spec.ancestors if self._run_of(task)]
        return (*running[: MOST_ANCESTORS - 1], (parent.job.id, parent.rank))

    def waiting_parents(self) -> Iterator[Run]:
        """Yield each parent that has a child which is ready to start."""
        for task, children in self._children.items():
            if children and (run := self._run_of(task)):
                yield run

    def update(self, job: Job, *, is_ready: bool) -> None:
        """Record whether a job that has ancestors is ready to start."""
        for task in job.spec.ancestors:
            if is_ready:
                self._children.setdefault(task, {})[job] = None
            elif task in self._children:
                self._children[task].pop(job, None)
                self._forget_if_done(task)

    def on_run_changed(self, run: Run) -> list[Job]:
        """Return the ready children of a task whose attempt has begun or ended."""
        if (task := (run.job.id, run.rank)) not in self._children:
            return []
        children = list(self._children[task])
        self._forget_if_done(task)
        return children

    def _forget_if_done(self, task: TaskRef) -> None:
        if not (self._children[task] or self._run_of(task)):
            del self._children[task]

    def _run_of(self, task: TaskRef) -> Run | None:
        job_id, index = task
        if (job := self._jobs.get(job_id)) and (record := job.tasks.get(index)):
            attempt = record.attempts[-1]
            return Run(job, index, attempt) if attempt.outcome is None else None
        return None

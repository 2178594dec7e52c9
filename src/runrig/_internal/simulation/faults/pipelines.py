"""A user who runs pipelines, retries and cancels their tasks, and what must hold of those.

No task runs before what it needs has really succeeded. A task is skipped exactly while something
that it needs has ended without success.
"""

import contextlib
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.api import Cancellation, Retry, Submission
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model import dependents
from runrig._internal.queue.core.model.job import UNSUCCESSFUL, Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.simulation.faults.checker import require
from runrig._internal.simulation.faults.clock import Clock
from runrig._internal.simulation.faults.job_queue import ROLE
from runrig._internal.simulation.faults.job_rules import task_of
from runrig._internal.simulation.faults.machine import Machine
from runrig._internal.simulation.faults.oracle import Oracle

_USER = "pipelines"
_SAMPLES = 3
_REPEAT_SECONDS = 3.0
_STAGE = Spec(command=("work",), role=ROLE, mem="64M", array=f"1-{_SAMPLES}")
_PIPELINE = Submission(
    jobs=(
        replace(_STAGE, name="first"),
        replace(_STAGE, name="second", after_each=("first",), retries=1),
        replace(_STAGE, name="third", after_each=("second",)),
        replace(_STAGE, name="report", after=("second.2",), array=None),
    ),
    key="pipeline",
    force=True,
)


class PipelineWorkload:
    """Submits a pipeline, meddles with it, and checks the order in which its tasks run."""

    def __init__(
        self,
        clock: Clock,
        core: Callable[[], JobQueue | None],
        machines: list[Machine],
        oracle: Oracle,
    ) -> None:
        self._clock, self._core, self._oracle = clock, core, oracle
        # What each task needs, by job and index. It is empty until the submission is answered.
        self._needs: dict[tuple[int, int], list[tuple[int, int]]] = {}
        self._first_starts: dict[str, float] = {}
        for machine in machines:
            machine.supervisor.run_watchers.append(self._note_run)

    # The user

    def submit(self) -> None:
        """Submit three stages and a job that waits for one task, until that is answered."""
        if self._needs:
            return
        if core := self._core():
            core.submit(_PIPELINE, _USER, self._take_answer, self._clock.now)
        self._clock.after(_REPEAT_SECONDS, self.submit)

    def _take_answer(self, jobs: list[Job] | Refusal) -> None:
        if isinstance(jobs, Refusal):
            return
        first, second, third, report = (job.id for job in jobs)
        self._clock.log("queue", "takes a pipeline from job", first)
        self._needs[report, 0] = [(second, 2)]
        for index in range(1, _SAMPLES + 1):
            self._needs[first, index] = []
            self._needs[second, index] = [(first, index)]
            self._needs[third, index] = [(second, index)]

    def meddle(self) -> None:
        """Cancel a task, or retry a task or its whole job."""
        if not (self._needs and (core := self._core())):
            return
        clock, who = self._clock, Requester(_USER)
        task = clock.random.choice(list(self._needs))
        if clock.chance(0.25):
            clock.log("user", "cancels", name := dependents.text_of(task))
            core.cancel(Cancellation(jobs=(name,)), who, lambda _: None, clock.now)
            return
        name = dependents.text_of(task if clock.chance(0.5) else task[0])
        clock.log("user", "retries", name)
        with contextlib.suppress(Refusal):  # An earlier stage must be retried first.
            core.retry(Retry(job=name), who, lambda _: None, clock.now)

    # What must hold

    def check_now(self) -> None:
        if not (core := self._core()):
            return
        for task, needs in self._needs.items():
            name, state = dependents.text_of(task), _state(core.state, task)
            is_obstructed = any(_state(core.state, each) in UNSUCCESSFUL for each in needs)
            require(state != "skipped" or is_obstructed, f"task {name} is skipped for no cause")
            require(state != "waiting" or not is_obstructed, f"task {name} waits in vain")
            if (started_at := self._first_starts.get(name)) is not None:
                for needed in map(dependents.text_of, needs):
                    require(
                        any(at <= started_at for at in self._successes(needed)),
                        f"task {name} ran before {needed} had succeeded",
                    )

    def unfinished_work(self) -> str | None:
        return None if self._needs else "the queue has not taken the pipeline"

    def _note_run(self, attempt_id: str) -> None:
        self._first_starts.setdefault(task_of(attempt_id), self._clock.now)

    def _successes(self, task: str) -> Iterator[float]:
        """Yield when each of a task's processes really succeeded."""
        for attempt_id, facts in self._oracle.tasks.items():
            if task_of(attempt_id) == task and facts.outcome == "TASK_FINISHED":
                yield facts.ended_at


def _state(queue: QueueState, task: tuple[int, int]) -> str | None:
    job = history.find_job(queue, task[0])
    require(job, f"job {task[0]} is lost")
    return job.state_of(task[1]) if job else None

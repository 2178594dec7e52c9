"""Users who update, hold, release and requeue their jobs, and what must hold of that.

Each order is repeated until an answer arrives, as a client does. A job has one order under way at a
time, so that what it should come to is known.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import api
from runrig._internal.jobs.options.structs import UpdateOptions
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueState
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.core.requests.submissions import JobsCallback
from runrig._internal.simulation.faults.checker import require
from runrig._internal.simulation.faults.clock import Clock
from runrig._internal.simulation.faults.oracle import Deferral, Oracle

_OWNER, _OPERATOR = Requester("user"), Requester("operator", is_operator=True)
_REPEAT_SECONDS = 1.5
_Order = TypeVar("_Order")


class JobChanges:
    """Changes the queue's jobs at random. `core` gives the queue, if one is running."""

    def __init__(self, clock: Clock, oracle: Oracle, core: Callable[[], JobQueue | None]) -> None:
        self._clock, self._oracle, self._core = clock, oracle, core
        self.busy: set[int] = set()  # The jobs that have an order under way.
        self._limits: dict[int, float | None] = {}  # What each updated job's time must now be.
        self._requeues: Counter[int] = Counter()

    def change_one(self) -> None:
        """Change an unfinished job, and as a rule one that is running."""
        jobs = core.state.unfinished.values() if (core := self._core()) else ()
        free = [job for job in jobs if job.accepted and job.id not in self.busy]
        if self._clock.chance(0.7):
            free = [job for job in free if job.indexes["running"]]
        if free:
            job = self._clock.random.choice(free)
            self.busy.add(job.id)
            self._clock.random.choice((self._update, self._update, self._hold, self._requeue))(job)

    def _update(self, job: Job) -> None:
        choice, old = self._clock.random.choice, self._limits.setdefault(job.id, job.spec.seconds)
        time, new = choice((("+9s", (old or 0) + 9), ("+9s", (old or 0) + 9), ("7s", 7)))
        options = UpdateOptions(time=time, priority=choice((None, None, 1, -1)))
        order = api.Update(job=str(job.id), options=options, key=self._key())

        def done(is_taken: bool) -> None:
            self._limits[job.id] = new if is_taken else old
            self.busy.remove(job.id)

        self._send(JobQueue.update, order, choice((_OWNER, _OPERATOR)), done)

    def _requeue(self, job: Job) -> None:
        def done(is_taken: bool) -> None:
            self._requeues[job.id] += is_taken
            self.busy.remove(job.id)

        self._send(
            JobQueue.requeue, api.Requeue(jobs=(str(job.id),), key=self._key()), _OWNER, done
        )

    def _hold(self, job: Job) -> None:
        """Have an operator hold the job for a while, in which its owner tries to release it."""
        clock, order = self._clock, api.Holding(jobs=(str(job.id),))
        deferral = Deferral("held", math.inf, math.inf)
        self._oracle.deferrals[job.id].append(deferral)

        def held(is_taken: bool) -> None:
            deferral.since = clock.now if is_taken else math.inf
            self._send(JobQueue.release, order, _OWNER, lambda _: clock.after(8, release))

        def release() -> None:
            deferral.until = clock.now
            self._send(JobQueue.release, order, _OPERATOR, lambda _: self.busy.remove(job.id))

        self._send(JobQueue.hold, order, _OPERATOR, held)

    def _send(
        self,
        change: Callable[[JobQueue, _Order, Requester, JobsCallback, float], None],
        order: _Order,
        sender: Requester,
        done: Callable[[bool], object],
    ) -> None:
        """Repeat an order until it is taken or refused, and then tell `done` which."""
        clock, is_answered = self._clock, False

        def answer(result: list[Job] | Refusal) -> None:
            nonlocal is_answered
            is_refused = isinstance(result, Refusal)
            is_open = isinstance(result, Refusal) and result.code is ErrorCode.STORAGE_FAILED
            if not (is_answered or is_open) and clock.chance(0.7):  # Or the answer is lost.
                is_answered = True
                clock.log("queue", "refuses" if is_refused else "takes", change.__name__, order)
                done(not is_refused)

        def attempt() -> None:
            if not is_answered:
                clock.after(_REPEAT_SECONDS, attempt)
                try:
                    if core := self._core():
                        change(core, order, sender, answer, clock.now)
                except Refusal as refusal:
                    answer(refusal)

        attempt()

    def _key(self) -> str:
        return f"change{self._clock.serial()}"

    # What must hold

    def check_at_rest(self, queue: QueueState, job: Job) -> None:
        """Check that each of an ended job's changes counted once, and reached its processes."""
        limit = self._limits.get(job.id, job.spec.seconds)
        require(
            job.spec.seconds == limit,
            f"job {job.id} has a time limit of {job.spec.seconds}, and its updates make {limit}",
        )
        for index in job.all_indexes():
            task = history.find_task(queue, job, index)
            numbers = range(1, task.attempts[-1].number + 1) if task else ()
            attempts = [a for n in numbers if (a := history.find_attempt(queue, job, index, n))]
            require(
                sum(attempt.stop == "requeued" for attempt in attempts) <= self._requeues[job.id],
                f"task {job.id}.{index} was requeued more often than was asked",
            )
            for attempt in attempts:
                facts = self._oracle.tasks[name := f"{job.id}.{index}.{attempt.number}"]
                if attempt.outcome == "time_limit" and not attempt.is_unconfirmed:
                    lasted = facts.ended_at - facts.started_at
                    require(
                        job.spec.notice or lasted >= (attempt.seconds or math.inf) - 0.001,
                        f"{name} was stopped before the time limit that its agent had confirmed",
                    )

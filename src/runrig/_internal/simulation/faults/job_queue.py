"""The job queue, which each leader starts anew, and the users of its jobs."""

import functools

from runrig._internal.base.errors import Refusal
from runrig._internal.jobs.api import Cancellation, Submission
from runrig._internal.jobs.options.structs import Spec
from runrig._internal.queue.core import audit
from runrig._internal.queue.core.execution import history
from runrig._internal.queue.core.job_queue import JobQueue
from runrig._internal.queue.core.model.job import Job
from runrig._internal.queue.core.model.state import QueueBounds, QueueState
from runrig._internal.queue.core.requests import views
from runrig._internal.queue.core.requests.lookup import Requester
from runrig._internal.queue.history_store import HistoryStore
from runrig._internal.simulation.faults.changes import JobChanges
from runrig._internal.simulation.faults.checker import Violation, require
from runrig._internal.simulation.faults.disk import DiskWriter, SimulatedDisk
from runrig._internal.simulation.faults.masters import MasterGroup, SimulatedMaster
from runrig._internal.simulation.faults.network import Network
from runrig._internal.simulation.faults.oracle import ONCE_ONLY, Deferral, Oracle
from runrig._internal.simulation.faults.queue_process import QueueProcess, QueueStorage

ROLE = "jobs"
_REPEAT_SECONDS = 3.0
_SMALL_BOUNDS = QueueBounds(ended_jobs=2, ended_tasks=3, attempts=2)  # Records move to the history.
_OWN_FAILURES = ("exited", "signalled", "error", "time_limit")


class QueueWorkload:
    """Submits and changes jobs, injects the queue's faults, and checks what became of the jobs."""

    def __init__(self, network: Network, masters: MasterGroup, oracle: Oracle) -> None:
        self.disk = SimulatedDisk()
        self._network, self._masters, self._oracle = network, masters, oracle
        self._clock = network.clock
        bounds = _SMALL_BOUNDS if self._clock.chance(0.5) else QueueBounds()
        self.storage = QueueStorage(self.disk, HistoryStore(None), bounds)
        self._process: QueueProcess | None = None
        self._ids: dict[str, int | None] = {}  # What each submission was told, by its key.
        self._cancelled: set[int] = set()
        self.changes = JobChanges(self._clock, oracle, self.core)
        self._follow(masters.leader)
        masters.on_elected.append(self._follow)

    # Faults

    def crash(self, seconds: float) -> None:
        """Kill the queue, and start the next after so many seconds."""
        if self._process:
            self._process.kill()
            self._process = None
            leader = self._masters.leader
            leader.incarnation.after(seconds, functools.partial(self._start, leader, self._writer))

    def crash_at_a_write(self, seconds: float) -> None:
        self.disk.on_next_write = lambda: self.crash(seconds)

    def fill_disk(self, seconds: float) -> None:
        self.disk.full_until = max(self.disk.full_until, self._clock.now + seconds)

    # Users

    def submit(self) -> None:
        choice, known = self._clock.random.choice, [each for each in self._ids.values() if each]
        kind = choice(("single", "array", "array", "gang"))
        is_once_only = self._clock.chance(0.2)
        limit = choice((None, None, "6s", "20s"))
        delay = choice((0, 0, 0, 0, 10))
        spec = Spec(
            command=(ONCE_ONLY if is_once_only else "work",),
            role=ROLE,
            mem="64M",
            cpus=choice((1, 1, 2)),
            retries=0 if is_once_only else choice((0, 1)),
            no_requeue=is_once_only,
            time=limit,
            begin=f"{delay}s" if delay else None,
            notice=choice((None, "USR1", "USR1@4s" if limit else "USR2")),
            array="1-4" if kind == "array" else None,
            nodes=2 if kind == "gang" else None,
            after_any=(choice(known),) if known and self._clock.chance(0.3) else (),
        )
        key = f"key{len(self._ids)}"
        self._ids[key] = None
        self._oracle.deferrals[key].append(Deferral("early", 0, self._clock.now + delay))
        self._submit_until_answered(Submission(jobs=(spec,), key=key, force=True))

    def cancel_one(self) -> None:
        if (core := self.core()) and (known := [each for each in self._ids.values() if each]):
            self._cancelled.add(job_id := self._clock.random.choice(known))
            order = Cancellation(jobs=(str(job_id),))
            core.cancel(order, Requester("user"), lambda _: None, self._clock.now)

    def _submit_until_answered(self, submission: Submission) -> None:
        key = submission.key or ""

        def answer(jobs: list[Job] | Refusal) -> None:
            if not isinstance(jobs, Refusal) and self._clock.chance(0.8):  # Or the answer is lost.
                self._clock.log("queue", "takes job", jobs[0].id)
                self._ids[key] = jobs[0].id

        if self._ids[key] is None:
            if core := self.core():
                core.submit(submission, "user", answer, self._clock.now)
            self._clock.after(_REPEAT_SECONDS, lambda: self._submit_until_answered(submission))

    # What must hold

    def check_now(self) -> None:
        """Check that the accounts are right, and that no job is lost or taken twice."""
        if queue := self._state():
            try:
                audit.check(queue)
            except AssertionError:
                raise Violation("the queue's accounts differ from a recount") from None
            for key, job_id in self._ids.items():
                made = [job.id for job in queue.by_key.get(("user", key), ())]
                require(len(made) <= 1, f"one submission made the jobs {made}")
                if job_id is not None:
                    found = history.find_job(queue, job_id)
                    require(found and found.spec.key == key, f"job {job_id} is lost")

    def unfinished_work(self) -> str | None:
        """Return what is still under way, or None if all is done."""
        if (queue := self._state()) is None or None in self._ids.values() or self.changes.busy:
            return "the queue has not answered"
        return f"the queue has the jobs {[*queue.unfinished]}" if queue.unfinished else None

    def check_at_rest(self) -> None:
        """Check each ended task's record against what its processes really did."""
        self.check_now()
        queue = self._state()
        assert queue
        jobs = (history.find_job(queue, job_id) for job_id in range(1, queue.meta.next_job))
        for job in (job for job in jobs if job and job.spec.key in self._ids):
            require(
                job.id in self._cancelled or job.state != "cancelled", f"job {job.id} is cancelled"
            )
            for index in job.all_indexes(("succeeded", "failed")):
                self._check_task(queue, job, index)
            self.changes.check_at_rest(queue, job)

    def _check_task(self, queue: QueueState, job: Job, index: int) -> None:
        task, name = views.task_view(queue, job, index), f"task {job.id}.{index}"
        require(task.attempts, f"the record of {name} is lost")
        attempts = [
            attempt
            for number in range(1, task.attempts[-1].number + 1)
            for attempt in views.task_view(queue, job, index, number).attempts
        ]
        require(len(attempts) == task.attempts[-1].number, f"an attempt of {name} is lost")
        all_facts = [self._oracle.tasks[attempt.task_id] for attempt in attempts]
        successes = [facts for facts in all_facts if facts.outcome == "TASK_FINISHED"]
        if task.state == "succeeded":
            require(successes, f"{name} did not really succeed")
        elif not job.spec.shape.nodes:
            is_lost = any(facts.is_owed and not facts.is_given_up for facts in successes)
            require(not is_lost, f"{name} has failed, though it had succeeded")
            failures = sum(attempt.outcome in _OWN_FAILURES for attempt in attempts)
            require(
                failures == job.spec.retries + 1 or not job.spec.requeues,
                f"{name} had {failures} failures",
            )

    def _state(self) -> QueueState | None:
        return core.state if (core := self.core()) else None

    def core(self) -> JobQueue | None:
        """Return the queue's core, if one is running."""
        return (
            self._process.enter()
            if self._process and self._masters.leader.incarnation.is_alive
            else None
        )

    def _follow(self, leader: SimulatedMaster) -> None:
        """Start a new leader's queue. The last one's may run on, but can write nothing."""
        self._process, self._writer = None, DiskWriter(self.disk, leader.incarnation)
        self._start(leader, self._writer)

    def _start(self, leader: SimulatedMaster, writer: DiskWriter) -> None:
        def load(_: str | None) -> None:
            if leader is self._masters.leader:
                self._process = QueueProcess(
                    self._network, leader, self.storage, writer, self._oracle
                )

        writer.submit({}, load)

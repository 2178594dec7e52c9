"""The job queue's core in a simulated shell, one for each leader, and the users of its jobs."""

import functools
from collections import deque

from msgspec.structs import replace

from runrig._acls import ANYONE
from runrig._errors import Refusal
from runrig._master.core.views import AgentView
from runrig._master.sight import ClusterSight
from runrig._simulation.faults.checker import Violation, require
from runrig._simulation.faults.clock import Alarm, Life
from runrig._simulation.faults.disk import Disk, Writer
from runrig._simulation.faults.masters import Master, Masters
from runrig._simulation.faults.network import End, Network
from runrig._simulation.faults.promises import Promises
from runrig.jobs._api import Cancellation, Spec, Submission
from runrig.jobs._queue.core import audit, recovery, revisions, submissions, turns
from runrig.jobs._queue.core.job import Job, Run
from runrig.jobs._queue.core.lookup import Caller
from runrig.jobs._queue.core.state import Queue, Settings
from runrig.wire import mesos
from runrig.wire.master import Response
from runrig.wire.scheduler import Call, Event

ROLE = "jobs"
_LOOPBACK_SECONDS = 0.002
_REPEAT_SECONDS = 3.0


class _Process:
    """It speaks only to its own master, over loopback, one call after another."""

    def __init__(
        self, network: Network, master: Master, disk: Disk, writer: Writer, promises: Promises
    ) -> None:
        clock = network.clock
        self.life = Life(clock, master.life.host)
        self.core = recovery.recover(
            Settings(clock.random.getrandbits(32) | 1), disk.records, clock.now
        )
        self._network, self._master, self._writer, self._promises = (
            network,
            master,
            writer,
            promises,
        )
        self._alarm = Alarm(self.life, self._take_turn)
        self._info: mesos.FrameworkInfo | None = None
        self._end: End | None = None
        self._stream: str | None = None  # From SUBSCRIBED on.
        self._calls: deque[Call] = deque()  # The first is under way.
        self.enter()

    def enter(self) -> Queue:
        self.core.now = self.life.clock.now
        self._alarm.ring_by(self.core.now)
        return self.core

    def take_inventory(self) -> None:
        cluster = self._master.cluster
        agents = map(AgentView.message, ClusterSight(cluster, ANYONE).agents())
        answer = Response.GetAgents(tuple(agents), tuple(cluster.expected_agents.values()))
        turns.inventory_taken(self.enter(), answer, ())

    def _take_turn(self) -> None:
        if not self._master.life.is_alive:
            self._network.end_life(self.life)
            return
        self.core.now = self.life.clock.now
        effects = turns.take_turn(self.core)
        if effects.writes:
            self._writer.submit(effects.writes, self._stored)
        if effects.subscribe:
            self._info = effects.subscribe
            self._subscribe()
        if effects.take_inventory:
            self.take_inventory()
        for call in effects.calls:
            self._calls.append(call)
            if len(self._calls) == 1:
                self.life.after(0, self._send)
        self._alarm.ring_by(turns.next_deadline(self.core))

    def _stored(self, failure: str | None) -> None:
        self.life.after(0, lambda: turns.stored(self.enter(), failure))

    def _subscribe(self) -> None:
        if self._info and self._end is None and self._master.life.is_alive:
            self._end, theirs = self._network.connect(self.life, self._master.life)
            stream = self._master.accept_framework(theirs)
            self._end.on_message = functools.partial(self._receive, stream)
            self._end.on_close = self._closed
            self._end.send(Call.Subscribe(self._info))

    def _closed(self) -> None:
        if self._stream:
            turns.disconnected(self.enter())
        self._end = self._stream = None
        self.life.after(0.1, self._subscribe)

    def _receive(self, stream: str, event: Event) -> None:
        if event.subscribed:
            self._stream = stream
        elif event.update:
            status = event.update.status
            self.life.clock.tell("queue", "hears", status.task_id.value, status.state)
            self._promises.tasks[status.task_id.value].heard.append(status)
        if event.error:
            self._info = None
            turns.subscription_refused(self.enter(), event.error.message)
        else:
            turns.on_event(self.enter(), event)

    def _send(self) -> None:
        if not (self._stream and self._info):
            self._answered(None)
            return
        call = replace(self._calls[0], framework_id=self._info.id)

        def answer(refusal: Refusal | None) -> None:
            self.life.after(_LOOPBACK_SECONDS, lambda: self._answered(refusal))

        arrive = functools.partial(self._master.schedule, self._stream, call, answer)
        self._master.life.after(_LOOPBACK_SECONDS, arrive)

    def _answered(self, refusal: Refusal | None) -> None:
        """As in the client, a call that may not have been made ends the subscription."""
        call = self._calls.popleft()
        if refusal and self._end:
            require(refusal.status != 400, f"the queue's {call.type} is refused: {refusal}")
            self._end.close()
        if self._calls:
            self.life.after(0, self._send)


class JobQueue:
    def __init__(self, network: Network, masters: Masters, promises: Promises) -> None:
        self.disk = Disk()
        self._network, self._masters, self._promises = network, masters, promises
        self._clock = network.clock
        self._process: _Process | None = None
        self._ids: dict[str, int | None] = {}  # What each submission was told, by its key.
        self._cancelled: set[int] = set()
        self._follow(masters.leader)
        masters.on_elected.append(self._follow)

    # Faults

    def crash(self, seconds: float) -> None:
        if self._process:
            self._network.end_life(self._process.life)
            self._process = None
            leader = self._masters.leader
            leader.life.after(seconds, functools.partial(self._start, leader, self._writer))

    def crash_at_a_write(self, seconds: float) -> None:
        self.disk.on_next_write = lambda: self.crash(seconds)

    def fill_disk(self, seconds: float) -> None:
        self.disk.full_until = max(self.disk.full_until, self._clock.now + seconds)

    # Users

    def submit(self) -> None:
        choice, known = self._clock.random.choice, [each for each in self._ids.values() if each]
        kind = choice(("single", "array", "array", "gang"))
        spec = Spec(
            command=("work",),
            role=ROLE,
            mem="64M",
            cpus=choice((1, 1, 2)),
            retries=choice((0, 1)),
            array="1-4" if kind == "array" else None,
            nodes=2 if kind == "gang" else None,
            after_any=(choice(known),) if known and self._clock.chance(0.3) else (),
        )
        key = f"key{len(self._ids)}"
        self._ids[key] = None
        self._submit_until_answered(Submission(jobs=(spec,), key=key, force=True))

    def cancel_one(self) -> None:
        if (core := self._core()) and (known := [each for each in self._ids.values() if each]):
            self._cancelled.add(job_id := self._clock.random.choice(known))
            revisions.cancel(
                core, Cancellation(jobs=(str(job_id),)), Caller("user"), lambda _: None
            )

    def _submit_until_answered(self, submission: Submission) -> None:
        key = submission.key or ""

        def answer(jobs: list[Job] | Refusal) -> None:
            if not isinstance(jobs, Refusal) and self._clock.chance(0.8):  # Or the answer is lost.
                self._clock.tell("queue", "takes job", jobs[0].id)
                self._ids[key] = jobs[0].id

        if self._ids[key] is None:
            if core := self._core():
                submissions.submit(core, submission, "user", answer)
            self._clock.after(_REPEAT_SECONDS, lambda: self._submit_until_answered(submission))

    # What must hold

    def check_now(self) -> None:
        if core := self._core():
            try:
                audit.check(core)
            except AssertionError:
                raise Violation("the queue's accounts differ from a recount") from None
            for key, job_id in self._ids.items():
                made = [job.id for job in core.by_key.get(("user", key), ())]
                require(len(made) <= 1, f"one submission made the jobs {made}")
                require(job_id is None or made == [job_id], f"job {job_id} is lost")

    def unrest(self) -> str | None:
        if (core := self._core()) is None or None in self._ids.values():
            return "the queue has not answered"
        return f"the queue has the jobs {[*core.unfinished]}" if core.unfinished else None

    def check_at_rest(self) -> None:
        self.check_now()
        core = self._core()
        assert core
        for job in core.jobs.values():
            require(
                job.id in self._cancelled or job.state != "cancelled", f"job {job.id} is cancelled"
            )
            for index in job.all_indexes(("succeeded", "failed")):
                self._check_task(job, index)

    def _check_task(self, job: Job, index: int) -> None:
        task = job.tasks[index]
        runs = [Run(job, index, attempt) for attempt in task.attempts]
        ends = [self._promises.tasks[run.task_id].outcome for run in runs]
        name = f"task {job.id}.{index}"
        if task.state == "succeeded":
            require(ends[-1] == "TASK_FINISHED", f"{name} did not really succeed")
        if not job.plan.shape.nodes:
            failures = sum(run.attempt.outcome in ("exited", "error") for run in runs)
            require(
                task.state == "succeeded" or failures == job.plan.retries + 1,
                f"{name} had {failures} failures",
            )
            for run, end in zip(runs[:-1], ends, strict=False):
                story = self._promises.tasks[run.task_id]
                excused = (
                    run.attempt.outcome == "lost" or story.was_told_to_end or not story.is_owed
                )
                require(
                    end != "TASK_FINISHED" or excused, f"{name} ran again after it had succeeded"
                )

    def _core(self) -> Queue | None:
        return (
            self._process.enter() if self._process and self._masters.leader.life.is_alive else None
        )

    def _follow(self, leader: Master) -> None:
        """The last leader's queue may run on for a while, but can write nothing."""
        self._process, self._writer = None, Writer(self.disk, leader.life)
        self._start(leader, self._writer)

    def _start(self, leader: Master, writer: Writer) -> None:
        def load(_: str | None) -> None:
            if leader is self._masters.leader:
                self._process = _Process(self._network, leader, self.disk, writer, self._promises)

        writer.submit({}, load)

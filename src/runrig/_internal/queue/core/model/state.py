"""All that the queue knows, and the few ways in which its rules act on the outside world.

A rule changes memory at once, and marks the record for the journal with a `save_` method. Whatever
must not happen before that record is safe goes through `journal.then` or `send_once_stored`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.jobs.agent_api import RemoveOutput, ResolveImage, StartCheck, VolumeQuery
from runrig._internal.queue.core.model.dependents import Dependents
from runrig._internal.queue.core.model.digest_lookups import DigestLookups
from runrig._internal.queue.core.model.exclusions import Exclusions
from runrig._internal.queue.core.model.history_rows import HistoryReader, HistoryRow
from runrig._internal.queue.core.model.inventory import Inventory
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.journal import QueueJournal
from runrig._internal.queue.core.model.limits import Limits
from runrig._internal.queue.core.model.messages import AgentAnswer, AgentQuestion, QueueEffects
from runrig._internal.queue.core.model.outbox import Outbox, Receiver
from runrig._internal.queue.core.model.pending import PendingJobs, SchedulingClass
from runrig._internal.queue.core.model.plan import Plan
from runrig._internal.queue.core.model.records import ArrayTotals, Meta, RemovedJob, Task
from runrig._internal.queue.core.model.role_rules import RoleRules
from runrig.wire import mesos
from runrig.wire.scheduler import Call

META_KEY = "meta"

# When it falls due, the function is called with the state and the value beside it.
Timer = tuple[Callable[["QueueState", Any], None], Any]
AgentQuery = StartCheck | ResolveImage | RemoveOutput | VolumeQuery


class QueueBounds(NamedTuple):
    """How much the queue holds in memory and in the store."""

    unfinished_jobs: int = 100_000
    spec_bytes: int = 256 * 2**20  # Of all jobs in memory. Ended ones may fill half.
    # Records beyond these move to the history.
    ended_jobs: int = 10_000
    ended_tasks: int = 100_000
    attempts: int = 10  # Of one task.
    notifications: int = 100_000  # Undelivered ones.


class QueueSettings(NamedTuple):
    """What the core is given at its start."""

    seed: int  # Random, and new at each start.
    principal: str | None = None
    bounds: QueueBounds = QueueBounds()
    lease_seconds: float = 0.0  # The longest that an agent's tasks run on unheard.
    task_key: bytes = b""  # As in `Meta`.
    receivers: tuple[Receiver, ...] = ()  # Of notifications.
    cluster: str | None = None  # Its name, for those.


@dataclass
class DemandRotation:
    """Which scheduling classes are stated to the master, while there are too many for all."""

    steps: int = 0
    quiet_steps: int = 0  # In a row, with no other change between them.
    is_only_change: bool = False  # Nothing but a step has happened since demand was last stated.
    is_slowed: bool = False


@dataclass
class Subscription:
    """The queue's subscription as a framework. Each new one begins with a new record."""

    is_requested: bool = False  # SUBSCRIBE has been sent, or waits for a timer.
    is_active: bool = False
    refusal: str | None = None  # The master's latest, for `why`.
    roles: frozenset[str] | None = None  # As the master has them, if that is known.
    demand: list[mesos.Request] | None = None  # Likewise.
    rotation: DemandRotation = field(default_factory=DemandRotation)
    offers: dict[str, mesos.Offer] = field(default_factory=dict)  # Those not yet answered.
    unreconciled: dict[str, None] = field(default_factory=dict)  # Task ids.
    substituted: set[str] = field(default_factory=set)  # Victims for which another task went.
    quiet_since: float = -math.inf  # When anything last happened that may change what starts.
    # The classes for whose backfill reservations offers have been declined until further notice.
    filtered_for: set[SchedulingClass] = field(default_factory=set)


@dataclass(eq=False)
class Diagnosis:
    """The start checks that follow a failed launch: which agents have what the task needs?"""

    job_id: int
    agent_ids: tuple[str, ...]  # The first is where it failed.
    answers: dict[str, bool | None] = field(default_factory=dict)  # None if it could not say.
    statuses: dict[str, mesos.TaskStatus] = field(default_factory=dict)  # These wait, by task id.
    at_fault: Literal["machine", "task", "unknown"] | None = None  # Once all have answered.


@dataclass
class Archiving:
    """What is on its way to the history. One write is under way at a time."""

    once_written: list[Callable[[], None]] | None = None  # Set while one is.
    failure: str | None = None
    long_tasks: dict[tuple[Job, int], None] = field(default_factory=dict)  # Of many attempts.
    orders_done: list[HistoryRow] = field(default_factory=list)


@dataclass
class DeletionRound:
    """One pass over the agents that have orders to delete output."""

    agents: deque[str]  # Those still to be asked.
    unanswered: int = 0
    has_work_left: bool = False
    waiters: list[Callable[[], None]] = field(default_factory=list)


@dataclass
class Deletions:
    """The state of `execution/outputs.py`'s rounds."""

    is_due: bool = True
    round: DeletionRound | None = None
    agents_with_orders: int = 0  # As the last round began.
    waiters: list[Callable[[], None]] = field(default_factory=list)  # For a round yet to begin.


class QueueState:
    """The queue's memory. `now` is in seconds since the epoch, and `JobQueue` moves it."""

    def __init__(self, settings: QueueSettings, now: float, history: HistoryReader) -> None:
        self.settings = settings
        self.now = self.started_at = now
        self.timers: Deadlines[Timer] = Deadlines()
        self.effects = QueueEffects()

        # Storage
        self.meta = Meta(self.new_framework_id(""))
        self.journal = QueueJournal()
        self.history = history
        self.archiving = Archiving()
        self.outbox = Outbox(settings.receivers)
        self.changed: set[Job] = set()  # Since the last tick.
        self.changes = 0  # The number of the latest change.

        # Jobs. `catalog.py` keeps these tables.
        self.jobs: dict[int, Job] = {}  # All but those that only the history has.
        self.unfinished: dict[int, Job] = {}
        self.ended: dict[int, Job] = {}  # In the order of their ends.
        self.by_name: dict[str, dict[int, Job]] = {}
        self.by_key: dict[tuple[str, str], list[Job]] = {}  # By user and key.
        self.dependents = Dependents()
        self.overridden: set[int] = set()  # The history may list these, but is out of date.
        self.roles: Counter[str] = Counter()  # Of unfinished jobs, and of running attempts.
        self.spec_bytes = 0
        self.ended_tasks = 0  # How many have a record in memory.

        # Attempts that have not ended. `execution/attempts.py` keeps these.
        self.runs: dict[str, Run] = {}  # By task id.
        self.runs_on: dict[str, dict[str, Run]] = {}  # The same, by agent.
        self.amending: dict[str, Run] = {}  # Those with an amendment on its way to their agent.
        self.ports: Counter[int] = Counter()  # Those that they use.

        # Scheduling
        self.subscription = Subscription()
        self.inventory = Inventory()
        self.role_rules = RoleRules()
        self.limits = Limits(self.inventory)
        self.pending = PendingJobs(self.jobs)
        self.plan: Plan | None = None
        self.exclusions = Exclusions()
        self.digest_lookups = DigestLookups()
        self.port_searches = 0
        self.diagnoses: dict[int, Diagnosis] = {}  # By job.
        self.diagnosed_statuses: list[mesos.TaskStatus] = []  # To be handled again.

        # Output on agents
        self.holders: set[str] = set()  # All agents that have ever kept output.
        self.keep: dict[str, float] = {}  # For how many seconds, by each role that says.
        self.kept_for_retry: dict[int, float] = {}  # Until when, by the id of each source.
        self.removed: dict[int, RemovedJob] = {}  # Until the history has their orders.
        self.deletions = Deletions()

        self._question_numbers = itertools.count()
        self._awaited_answers: dict[int, Callable[[AgentAnswer], None]] = {}

    def new_framework_id(self, old: str) -> str:
        """Return an id for the queue's framework that differs from `old`.

        The queue names itself, so that a crash while it subscribes leaves no stray framework.
        """
        number = self.settings.seed + int(old.rpartition("-")[2] or "0", 16)
        return f"jobs-{number % 2**32:08x}"

    # Speaking to the master and to agents

    def send_once_stored(self, call: Call) -> None:
        """Make a scheduler call once all changes so far are stored."""
        self.journal.then(lambda: self.effects.calls.append(call))

    def ask_agent(
        self,
        agent_id: str,
        query: AgentQuery,
        timeout: float,
        on_answer: Callable[[AgentAnswer], None],
    ) -> None:
        """Put a question to an agent. `on_answer` is called once, at the latest after `timeout`."""
        question = AgentQuestion(
            next(self._question_numbers),
            agent_id,
            timeout,
            start_check=query if isinstance(query, StartCheck) else None,
            resolve_image=query if isinstance(query, ResolveImage) else None,
            remove_output=query if isinstance(query, RemoveOutput) else None,
            volume=query if isinstance(query, VolumeQuery) else None,
        )
        self.effects.questions.append(question)
        self._awaited_answers[question.number] = on_answer
        self.timers.set((_time_out, question.number), self.now + timeout)

    def take_answer(self, answer: AgentAnswer) -> None:
        """Pass an agent's answer to whoever asked, unless it comes too late."""
        if on_answer := self._awaited_answers.pop(answer.number, None):
            self.timers.cancel((_time_out, answer.number))
            on_answer(answer)

    # Marking records for the next commit

    def save_meta(self) -> None:
        self.journal.put(META_KEY, lambda: self.meta)

    def save_progress(self, job: Job) -> None:
        self.journal.put(progress_key(job.id), job.stored_progress)
        job.revision += 1
        self.changed.add(job)

    def save_totals(self, job: Job) -> None:
        """Store the job's kept bytes and killed processes, for an array without its ranges."""
        if not job.spec.is_array:
            self.save_progress(job)
            return
        totals = ArrayTotals(job.progress.kept_bytes, job.progress.killed_processes)
        self.journal.put(totals_key(job.id), lambda: totals)

    def save_task(self, job: Job, index: int, task: Task) -> None:
        self.journal.put(task_key(job.id, index), lambda: task)
        self.publish(job, index, task)

    def publish(self, job: Job, index: int, task: Task) -> None:
        """Show a task's change to those who follow its job, without storing it."""
        task.change = self.next_change()
        job.revision += 1
        job.tasks.pop(index, None)
        job.tasks[index] = task
        self.changed.add(job)

    def next_change(self) -> int:
        """Return a number above all earlier ones, also those from before a restart."""
        self.changes += 1
        return self.changes


def _time_out(queue: QueueState, number: int) -> None:
    queue.take_answer(AgentAnswer(number, failure="failed", cause="The agent did not answer"))


# The keys of the store. They are on disk, so they keep their spelling.


def spec_key(job_id: int) -> str:
    return f"plan/{job_id}"


def progress_key(job_id: int) -> str:
    return f"progress/{job_id}"


def totals_key(job_id: int) -> str:
    return f"tally/{job_id}"


def task_key(job_id: int, index: int) -> str:
    return f"task/{job_id}/{index}"


def holder_key(agent_id: str) -> str:
    return f"holder/{agent_id}"


def notification_key(event_id: str) -> str:
    return f"notification/{event_id}"


def removed_key(job_id: int) -> str:
    return f"removed/{job_id}"

"""All that the queue knows, and what it has yet to tell its shell."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.jobs.agent_api import StartCheck
from runrig._internal.queue.core.model.digest_lookups import Unresolved
from runrig._internal.queue.core.model.exclusions import Avoidance
from runrig._internal.queue.core.model.history_rows import HistoryReader, HistoryRow
from runrig._internal.queue.core.model.inventory import Inventory
from runrig._internal.queue.core.model.job import Job, Run
from runrig._internal.queue.core.model.journal import Journal, Writes
from runrig._internal.queue.core.model.pending import PendingJobs
from runrig._internal.queue.core.model.records import ArrayTotals, Meta, RemovedJob, Task
from runrig._internal.queue.core.model.usage import Usage
from runrig.wire import mesos
from runrig.wire.scheduler import Call

META_KEY = "meta"

Timer = tuple[Callable[["QueueState", Any], None], Any]


class QueueBounds(NamedTuple):
    unfinished_jobs: int = 100_000
    spec_bytes: int = 256 * 2**20  # Of all jobs in memory. Ended ones may fill half.
    # Records beyond these move to the history.
    ended_jobs: int = 10_000
    ended_tasks: int = 100_000
    attempts: int = 10  # Of one task.


class QueueSettings(NamedTuple):
    seed: int  # Random, and new at each start.
    principal: str | None = None
    bounds: QueueBounds = QueueBounds()
    lease_seconds: float = 0.0  # The longest that an agent's tasks run on unheard.


@dataclass(eq=False)
class Inquiry:
    """A question to agents after a failed launch: who has what the task needs?"""

    job_id: int
    needs: StartCheck
    agent_ids: tuple[str, ...]  # The first is where it failed.
    statuses: dict[str, mesos.TaskStatus] = field(default_factory=dict)  # These wait, by task id.
    culprit: Literal["machine", "task", "unknown"] | None = None  # Once they have answered.


@dataclass
class Effects:
    """`subscribe` replaces any subscription. Send `calls` in order; they have no framework id."""

    subscribe: mesos.FrameworkInfo | None = None
    calls: list[Call] = field(default_factory=list)
    writes: Writes | None = None  # Report the outcome to `turns.stored`.
    take_inventory: bool = False  # Report it to `turns.inventory_taken`.
    history_rows: list[HistoryRow] | None = None  # Report the outcome to `turns.history_written`.
    inquiries: list[Inquiry] = field(default_factory=list)  # Report each to `turns.answered`.
    changed: set[Job] = field(default_factory=set)


@dataclass
class Connection:
    wanted: bool = False  # The shell has been told to subscribe.
    up: bool = False
    refusal: str | None = None
    roles: frozenset[str] | None = None  # As the master has them, if that is known.
    demand: list[mesos.Request] | None = None  # Likewise.
    offers: dict[str, mesos.Offer] = field(default_factory=dict)
    unheard: dict[str, None] = field(default_factory=dict)  # Tasks that are being reconciled.
    stood_in_for: set[str] = field(default_factory=set)  # Victims for which another task went.


@dataclass
class Transfer:
    """What is on its way to the history. One write is under way at a time."""

    once_written: list[Callable[[], None]] | None = None  # Set while one is.
    failure: str | None = None
    long_tasks: dict[tuple[Job, int], None] = field(default_factory=dict)  # Of many attempts.
    orders_done: list[HistoryRow] = field(default_factory=list)


class QueueState:
    def __init__(self, settings: QueueSettings, now: float, history: HistoryReader) -> None:
        self.settings = settings
        self.now = self.started_at = now
        self.history = history
        self.transfer = Transfer()
        self.meta = Meta(self.new_framework_id(""))
        self.journal = Journal()
        self.effects = Effects()
        self.timers: Deadlines[Timer] = Deadlines()
        self.connection = Connection()
        self.inventory = Inventory()
        self.pending = PendingJobs()
        self.exclusions = Avoidance()
        self.inquiries: dict[int, Inquiry] = {}  # By job.
        # Failed launches, by task id, that wait for a fresh inventory to show other agents.
        self.unjudged: dict[str, mesos.TaskStatus] = {}
        self.judges_on_inventory_until = -math.inf
        self.unresolved = Unresolved()
        self.usage = Usage(self.journal)
        self.jobs: dict[int, Job] = {}  # All but those that only the history has.
        self.unfinished: dict[int, Job] = {}
        self.ended: dict[int, Job] = {}  # In the order of their ends.
        self.by_name: dict[str, dict[int, Job]] = {}
        self.by_key: dict[tuple[str, str], list[Job]] = {}  # By user and key.
        self.dependents: dict[int, dict[Job, None]] = {}  # Those that await each job.
        self.overridden: set[int] = set()  # The history may list these, but is out of date.
        self.removed: dict[int, RemovedJob] = {}
        self.holders: set[str] = set()  # All agents that have ever kept output.
        self.keep: dict[str, float] = {}  # For how many seconds, by each role that says.
        self.roles: Counter[str] = Counter()  # Of unfinished jobs, and of running attempts.
        self.spec_bytes = 0
        self.runs: dict[str, Run] = {}  # Attempts that have not ended, by task id.
        self.runs_on: dict[str, dict[str, Run]] = {}  # The same, by agent.
        self.ports: Counter[int] = Counter()  # Those that they use.
        self.ports_drawn = 0
        self.ended_tasks = 0  # How many have a record in memory.
        self.changed: set[Job] = set()
        self.changes = 0

    def new_framework_id(self, old: str) -> str:
        """The queue names itself, so that a crash while it subscribes leaves no stray framework."""
        number = self.settings.seed + int(old.rpartition("-")[2] or "0", 16)
        return f"jobs-{number % 2**32:08x}"

    def send_once_stored(self, call: Call) -> None:
        self.journal.then(lambda: self.effects.calls.append(call))

    def save_meta(self) -> None:
        self.journal.put(META_KEY, lambda: self.meta)

    def save_progress(self, job: Job) -> None:
        self.journal.put(progress_key(job.id), job.stored_progress)
        job.revision += 1
        self.changed.add(job)

    def save_tally(self, job: Job) -> None:
        if not job.spec.is_array:
            self.save_progress(job)
            return
        tally = ArrayTotals(job.progress.kept_bytes, job.progress.killed_processes)
        self.journal.put(tally_key(job.id), lambda: tally)

    def save_task(self, job: Job, index: int, task: Task) -> None:
        self.journal.put(task_key(job.id, index), lambda: task)
        self.publish(job, index, task)

    def next_change(self) -> int:
        """A number above all earlier ones, also those from before a restart."""
        self.changes += 1
        return self.changes

    def publish(self, job: Job, index: int, task: Task) -> None:
        """Put it at the end of the job's changes."""
        task.change = self.next_change()
        job.revision += 1
        job.tasks.pop(index, None)
        job.tasks[index] = task
        self.changed.add(job)


def spec_key(job_id: int) -> str:
    return f"plan/{job_id}"


def progress_key(job_id: int) -> str:
    return f"progress/{job_id}"


def removed_key(job_id: int) -> str:
    return f"removed/{job_id}"


def tally_key(job_id: int) -> str:
    return f"tally/{job_id}"


def task_key(job_id: int, index: int) -> str:
    return f"task/{job_id}/{index}"

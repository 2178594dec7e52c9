"""All that the queue knows, and what it has yet to tell its shell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from runrig._deadlines import Deadlines
from runrig.jobs._queue.core.inventory import Inventory
from runrig.jobs._queue.core.job import Job, Run
from runrig.jobs._queue.core.journal import Journal, Writes
from runrig.jobs._queue.core.lanes import Lanes
from runrig.jobs._queue.core.records import Meta, Task
from runrig.jobs._queue.core.usage import Usage
from runrig.wire import mesos
from runrig.wire.scheduler import Call

META_KEY = "meta"

Timer = tuple[Callable[["Queue", Any], None], Any]


class Bounds(NamedTuple):
    unfinished_jobs: int = 100_000
    ended_jobs: int = 10_000
    ended_tasks: int = 100_000  # Older ones keep only their state.
    plan_bytes: int = 256 * 2**20  # Of all jobs. Ended ones may fill half.
    attempts: int = 10  # Of one task.


class Settings(NamedTuple):
    seed: int  # Random, and new at each start.
    snapshots_url: str = ""
    principal: str | None = None
    bounds: Bounds = Bounds()


@dataclass
class Effects:
    """`subscribe` replaces any subscription. Send `calls` in order; they have no framework id."""

    subscribe: mesos.FrameworkInfo | None = None
    calls: list[Call] = field(default_factory=list)
    writes: Writes | None = None  # Report the outcome to `turns.stored`.
    take_inventory: bool = False  # Report it to `turns.inventory_taken`.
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


class Queue:
    def __init__(self, settings: Settings, now: float) -> None:
        self.settings = settings
        self.now = now
        self.meta = Meta(self.new_framework_id(""))
        self.journal = Journal()
        self.effects = Effects()
        self.timers: Deadlines[Timer] = Deadlines()
        self.connection = Connection()
        self.inventory = Inventory()
        self.lanes = Lanes()
        self.usage = Usage(self.journal)
        self.jobs: dict[int, Job] = {}
        self.unfinished: dict[int, Job] = {}
        self.ended: dict[int, Job] = {}  # In the order of their ends.
        self.by_name: dict[str, dict[int, Job]] = {}
        self.by_key: dict[tuple[str, str], list[Job]] = {}  # By user and key.
        self.roles: Counter[str] = Counter()  # Of unfinished jobs, and of running attempts.
        self.plan_bytes = 0
        self.runs: dict[str, Run] = {}  # Attempts that have not ended, by task id.
        self.runs_on: dict[str, dict[str, Run]] = {}  # The same, by agent.
        self.ports: Counter[int] = Counter()  # Those that they use.
        self.ports_drawn = 0
        self.ended_tasks = 0  # How many have a record.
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
        self.changed.add(job)

    def save_task(self, job: Job, index: int, task: Task) -> None:
        self.journal.put(task_key(job.id, index), lambda: task)
        self.publish(job, index, task)

    def publish(self, job: Job, index: int, task: Task) -> None:
        """Put it at the end of the job's changes."""
        self.changes += 1
        task.change = self.changes
        job.tasks.pop(index, None)
        job.tasks[index] = task
        self.changed.add(job)


def plan_key(job_id: int) -> str:
    return f"plan/{job_id}"


def progress_key(job_id: int) -> str:
    return f"progress/{job_id}"


def task_key(job_id: int, index: int) -> str:
    return f"task/{job_id}/{index}"

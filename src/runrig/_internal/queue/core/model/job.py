"""A job in memory, and one attempt at one of its tasks.

A task is only an index in the set for its state until it is first launched. So an array of a
million tasks is a few small records.
"""

from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple, get_args

from msgspec.structs import replace

from runrig._internal.jobs.api import Hold, State
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.records import Attempt, JobSpec, Progress, Task
from runrig._internal.resources import Quantities, quantities
from runrig._internal.resources.use import UseSum
from runrig.wire import mesos

STATES: tuple[State, ...] = get_args(State)
UNSUCCESSFUL: tuple[State, ...] = ("failed", "cancelled", "skipped")
_MOST_PASSED_OVER = 100
_NO_FAILURES = ("succeeded", "cancelled", "preempted", "drained", "requeued", "lost")
_PRECEDENCE: tuple[State, ...] = ("running", "waiting", *UNSUCCESSFUL, "succeeded")


class Job:
    """A job's spec, the indexes of its tasks in each state, and the tasks that were launched."""

    def __init__(self, job_id: int, spec: JobSpec, progress: Progress, size: int) -> None:
        self.id = job_id
        self.spec = spec
        self.size = size  # Of its stored spec, in bytes.
        self.indexes = {state: IndexSet(progress.edges.get(state, ())) for state in STATES}
        self.progress = replace(progress, edges={})
        self.tasks: dict[int, Task] = {}  # In the order of their latest changes.
        self.backing_off: set[int] = set()  # Waiting tasks that may not start yet.
        # By who holds them, the tasks that are held singly. `set_task_holds` changes this.
        self.task_holds = {hold: IndexSet(edges) for hold, edges in progress.task_holds.items()}
        self.revision = 0  # Rises with each change.
        self.accepted = False  # It is on disk.
        self.is_early = spec.begin_at is not None  # Its `begin` is to come. `advance` keeps this.
        self.excluded_agents: frozenset[str] = frozenset()  # Those that it is kept off for now.
        # `execution/lifecycle.py` keeps these three.
        self.needs_review = not self.ended  # All its dependencies must be looked at afresh.
        self.untold: list[int | None] = []  # Tasks of whose ends its dependents have yet to hear.
        self.ready_to_follow = IndexSet() if spec.after_each else None  # See `ready`.
        # `RoleRules` keeps these two.
        self.time_limit = spec.seconds  # For a task that starts now: its own, or its role's.
        self.barred: str | None = None  # Why its role lets none of its tasks start.
        # Of its running tasks that have been measured, by index. `execution/use.py` keeps these.
        self.live_use: dict[int, mesos.TaskUse] = {}
        self.idle_gpus: dict[int, mesos.IdleGpus] = {}  # The flags of some of them.
        self.use: UseSum | None = None  # Of them all.

    @property
    def key(self) -> str:
        """What tells it from a job of the same id in another cluster, or before a restore."""
        return f"{self.id}-{int(self.spec.submitted_at * 1000):x}"

    @property
    def state(self) -> State:
        """The first of `_PRECEDENCE` that any of its tasks is in."""
        return next(state for state in _PRECEDENCE if self.indexes[state])

    @property
    def ended(self) -> bool:
        return not (self.indexes["waiting"] or self.indexes["running"])

    @property
    def is_deferred(self) -> bool:
        """Whether it is held, or waits for its `begin`."""
        return self.is_early or self.progress.hold is not None

    @property
    def ready(self) -> IndexSet:
        """Its waiting tasks, but for those that `after_each` still holds back."""
        return self.indexes["waiting"] if self.ready_to_follow is None else self.ready_to_follow

    @property
    def hold(self) -> Hold | None:
        """Who holds it until its end, as a whole or by each of its waiting tasks."""
        if self.ended:
            return None
        waiting = self.indexes["waiting"]
        if self.progress.hold or not (self.task_holds and waiting) or self.unheld(waiting):
            return self.progress.hold
        return "operator" if waiting & self.task_holds.get("operator", IndexSet()) else "owner"

    @property
    def held(self) -> IndexSet:
        """Its waiting tasks that a hold keeps from starting."""
        waiting = self.indexes["waiting"]
        if self.progress.hold:
            return waiting
        return waiting - self.unheld(waiting) if self.task_holds else IndexSet()

    def hold_on(self, index: int) -> Hold | None:
        """Return who holds a task, singly or with its job. An operator counts before the owner."""
        holds = [hold for hold, tasks in self.task_holds.items() if index in tasks]
        holds += filter(None, [self.progress.hold])
        return "operator" if "operator" in holds else next(iter(holds), None)

    def set_task_holds(self, hold: Hold, tasks: IndexSet) -> None:
        """Replace the tasks that the owner, or operators, hold singly."""
        self.task_holds = {who: s for who, s in (self.task_holds | {hold: tasks}).items() if s}
        self.progress.task_holds = {who: each.edges for who, each in self.task_holds.items()}

    def unheld(self, tasks: IndexSet) -> IndexSet:
        """Return those of the tasks that are not held singly."""
        for held in self.task_holds.values():
            tasks -= held
        return tasks

    @property
    def needs_digest(self) -> bool:
        """Whether it is time to resolve its image's tag."""
        if not self.spec.image or self.progress.image_digest is not None or self.is_deferred:
            return False
        return self.accepted and not self.progress.awaits and bool(self.ready)

    @property
    def image(self) -> str | None:
        """The name by which agents get its image, with the digest once that is known."""
        name, digest = self.spec.image, self.progress.image_digest
        return f"{name.strip()}@{digest}" if name and digest and "@" not in name else name

    @property
    def startable(self) -> int:
        """How many tasks could start now, given room."""
        if not self.accepted or self.progress.awaits or self.needs_digest or self.barred:
            return 0
        if self.is_early or self.progress.hold:
            return 0
        waiting, parallel = len(self.ready), self.spec.parallel
        if self.spec.shape.nodes and self.backing_off:
            return 0
        if self.task_holds:  # One that also backs off is taken away below.
            waiting = len(self.unheld(self.ready)) + sum(
                1 for i in self.backing_off if self.hold_on(i)
            )
        room = parallel - len(self.indexes["running"]) if parallel else waiting
        return max(0, min(waiting - len(self.backing_off), room))

    def counted_attempt(self, task: Task) -> Attempt:
        """Return the attempt whose result and output count.

        It need not be the last, since a replacement may follow a success that came late.
        """
        if task.state != "succeeded" or self.spec.service:
            return task.attempts[-1]
        if number := self.progress.gang_attempt:
            return next(each for each in task.attempts if each.number == number)
        return next(each for each in reversed(task.attempts) if each.outcome == "succeeded")

    def next_group(self, agent_id: str | None = None, *, is_failing: bool = False) -> range:
        """Return the tasks to start next on an agent: the first that are ready.

        A task that has failed lets others go first on the agent where it did, and on any agent that
        `is_failing` the job's program.
        """
        ready = (index for index in self.unheld(self.ready) if index not in self.backing_off)
        for index in chain([first := next(ready)], islice(ready, _MOST_PASSED_OVER)):
            last = task.attempts[-1] if (task := self.tasks.get(index)) else None
            has_failed = last and last.outcome not in _NO_FAILURES
            if not (last and has_failed and (is_failing or last.agent_id == agent_id)):
                return self.group(index)
        return self.group(first)

    def group(self, index: int) -> range:
        """Return the tasks that start, fail and retry together with this one."""
        return range(self.spec.shape.nodes) if self.spec.shape.nodes else range(index, index + 1)

    def state_of(self, index: int) -> State | None:
        """Return a task's state, or None if the job has no such index."""
        if task := self.tasks.get(index):
            return task.state
        return next((state for state in STATES if index in self.indexes[state]), None)

    def all_indexes(self, states: tuple[State, ...] = STATES) -> IndexSet:
        return union(chain.from_iterable(self.indexes[state].spans() for state in states))

    def move(self, index: int, old: State, new: State) -> None:
        """Move an index between the sets of two states."""
        self.indexes[old].remove(index, index + 1)
        self.indexes[new].add(index, index + 1)
        if self.ready_to_follow is not None:
            self.ready_to_follow.remove(index, index + 1)
            if (old, new) == ("running", "waiting"):
                self.ready_to_follow.add(index, index + 1)

    def stored_progress(self) -> Progress:
        """Return the progress as it is stored, with the index sets in it."""
        edges = {state: ranges.edges for state, ranges in self.indexes.items() if ranges}
        return replace(self.progress, edges=edges)


class Run(NamedTuple):
    """One attempt at one task, with its job."""

    job: Job
    rank: int  # The task's index.
    attempt: Attempt

    @property
    def task_id(self) -> str:
        return f"{self.job.id}.{self.rank}.{self.attempt.number}"

    @property
    def priority(self) -> tuple[int, bool]:
        """Its priority, and whether an operator gave that."""
        source = self.attempt.amendment or self.job.spec
        return source.priority, source.priority_by_operator

    @property
    def due_at(self) -> float:
        """When its time limit will have ended it."""
        attempt = self.attempt
        return (attempt.started_at or attempt.launched_at) + (attempt.seconds or float("inf"))


def held_by(runs: Iterable[Run]) -> Quantities:
    """Return the scalars that these attempts hold together."""
    return quantities.total(*(run.attempt.quantities for run in runs))


class GangHost(NamedTuple):
    """Where one rank of a gang runs."""

    host: str
    address: str  # At which the other ranks reach it.

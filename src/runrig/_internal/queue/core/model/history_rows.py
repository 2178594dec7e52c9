"""What the history holds, and how the core reads it. `HistoryStore` keeps it in SQLite."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, Protocol

# The kinds of row, and what `item` and `value` are in each.
JOB = 0  # A `JobSummary`.
SPEC = 1
PROGRESS = 2
TASK = 3  # By index. Its version is the number of the task's latest change.
ATTEMPT = 4  # By `INDEX.NUMBER`: one that its task's record has no more room for.
REMOVED = 5  # Its last state. This deletes the job's other rows for good, but for orders.
ORDER = 6  # By agent: to delete the job's output there. It has no value once that is done.


class HistoryRow(NamedTuple):
    """One record. Of two with the same job, kind and item, the higher version counts."""

    job: int
    kind: int
    item: str
    version: int
    value: bytes | None


class JobSummary(NamedTuple):
    """What ended jobs are searched by."""

    name: str
    user: str
    role: str
    state: str
    ended_at: float
    kept_bytes: int
    awaits: list[int]


class HistoryFilter(NamedTuple):
    """Which jobs a search is for. A field that is left out rules out none."""

    name: str | None = None
    user: str | None = None
    role: str | None = None
    first_id: int | None = None
    ended_by: float | None = None
    states: Collection[str] = ()
    hidden: Collection[str] = ()  # Users.
    excluded: Collection[int] = ()
    ended_since: float | None = None
    is_name: Callable[[str], object] | None = None  # A test that the job's name must pass.
    within: str | None = None  # A role, with its sub-roles.


class HistoryReader(Protocol):
    """The history as the core reads it. Its methods block briefly, and change nothing."""

    def value(self, job: int, kind: int, item: str = "") -> bytes | None: ...

    def last_job(self) -> int: ...

    def users(self) -> list[str]: ...

    def roles(self) -> list[str]: ...

    def changed_tasks(self, job: int, cursor: int, limit: int) -> list[tuple[int, int]]:
        """Return the first changes after the cursor, each with its task's index."""

    def job_ids(
        self, wanted: HistoryFilter, limit: int, *, newest_first: bool = False
    ) -> list[int]: ...

    def count_jobs(self, wanted: HistoryFilter) -> int: ...

    def totals(self, excluded: Iterable[int]) -> list[tuple[str, str, int, int]]:
        """Return each user and role, with their number of jobs and the bytes that those keep."""

    def dependents(self, job: int) -> list[int]:
        """Return the jobs that did not succeed, and still await it or would read its results."""

    def agents_with_orders(self) -> list[str]: ...

    def orders(self, agent_id: str, limit: int) -> list[HistoryRow]:
        """Return some of the orders that an agent has yet to carry out."""

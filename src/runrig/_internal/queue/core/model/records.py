"""What the queue stores, as MessagePack. Fields may be added at the end, with defaults."""

from typing import Literal

from msgspec import Struct, field

from runrig._internal.jobs.api import AttemptOutcome, Hold, State
from runrig._internal.jobs.options.structs import StoredOptions
from runrig._internal.queue.core.model.amounts import Amounts, OtherScalars, quantities_of
from runrig._internal.resources import Quantities
from runrig.wire.mesos import TaskUse

StopReason = Literal["cancelled", "gang_ended", "preempted", "requeued", "superseded"]
TaskRef = tuple[int, int]  # A job's id, and the index of one of its tasks.
Reference = int | TaskRef  # A whole job by its id, or one task.
Paths = tuple[str | None, str | None, str | None]  # Of stdout, stderr and the results.


class Meta(Struct):
    """The queue's own record: its framework's id, and its counters."""

    framework_id: str
    next_job: int = 1
    starts: int = 0  # How often a queue has started on these records.
    task_key: bytes = b""  # Signs tasks' tokens. The master reads it too.


class Volume(Struct, frozen=True):
    """A persistent volume that a job uses, and its path in the task."""

    name: str
    path: str
    host: str | None = None  # Where it was when the job was submitted.


class Mount(Struct, frozen=True):
    """A directory of the agent, and its path in the task."""

    host_path: str
    path: str
    read_only: bool


class Shape(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What each task of a job needs, which is all that decides where it can go."""

    amounts: Amounts
    on: tuple[tuple[str, str], ...] = ()
    volumes: tuple[Volume, ...] = ()
    ports: int = 0
    nodes: int = 0  # 0 unless it is a gang.
    scalars: OtherScalars = ()  # Any others than `amounts` has.
    gpu_models: tuple[str, ...] = ()  # In lower case. With none, any will do.
    gpu_mem: int = 0  # The least for each GPU, in MiB.

    @property
    def is_selective(self) -> bool:
        """Whether it asks anything of an agent's attributes."""
        return bool(self.on or self.gpu_models or self.gpu_mem)

    @property
    def width(self) -> int:
        """How many tasks start together."""
        return self.nodes or 1

    @property
    def quantities(self) -> Quantities:
        """Every scalar that one task needs. The result is shared, and must not be changed."""
        return quantities_of(self.amounts, self.scalars)


class JobSpec(StoredOptions, frozen=True, kw_only=True):
    """A job's checked options, and what it takes from its submitter.

    The base class has a field for each plain option of `jobs/options/table.py`. Those here hold the
    table's custom options, and what is no option.
    """

    name: str
    user: str
    role: str
    command: tuple[str, ...] | str  # `sh` reads a string.
    shape: Shape
    submitted_at: float
    key: str | None = None  # The submission's, by which a repeat of it is known.
    is_array: bool = False  # It has `array`, `each` or `grid`.
    after: tuple[Reference, ...] = ()
    after_any: tuple[Reference, ...] = ()
    after_fail: tuple[Reference, ...] = ()
    after_each: tuple[int, ...] = ()
    results_of: tuple[Reference, ...] = ()
    replaces: tuple[int, ...] = ()  # The unfinished services that had its name.
    notice: int | None = None  # A signal's number.
    notice_lead: float | None = None  # Seconds before the time limit.
    mounts: tuple[Mount, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    directory: str | None = None  # These three are the submitter's.
    umask: int | None = None
    stack_limit: int | None = None
    by_operator: bool = False  # An operator submitted it, so every role admits it.
    priority_by_operator: bool = False  # An operator gave its priority, at first or later.
    begin_at: float | None = None  # No task starts before then.
    ancestors: tuple[TaskRef, ...] = ()  # The task that submitted it, last, and those above that.
    input_directories: dict[int, str] = field(default_factory=dict)  # By source, if several.

    @property
    def has_inputs(self) -> bool:
        """Whether its tasks are given the results of other jobs."""
        return bool(self.after_each or self.results_of)

    @property
    def requeues(self) -> bool:
        """Whether a task runs again after preemption, a drain or the loss of its agent."""
        return not (self.no_requeue or self.stdin)


class Failure(Struct, frozen=True):
    """An exit code and its cause, as a job or a task shows them."""

    exit_code: int | None
    cause: str | None


class Progress(Struct, omit_defaults=True):
    """What changes about a job as a whole."""

    edges: dict[State, list[int]] = {}  # As of the last write. A task's own record overrides it.
    awaits: list[Reference] = []  # What must still end before any of its tasks starts.
    started_at: float | None = None
    ended_at: float | None = None
    failure: Failure | None = None  # The first.
    peak_memory: int | None = None
    forgotten_attempts: int = 0  # The most that any task had whose record format 1 dropped.
    first_attempt: int = 1  # For a task with no record.
    retry_key: str | None = None
    kept_bytes: int = 0
    killed_processes: int = 0
    holders: list[str] = []  # The agents that have its output,
    many_holders: bool = False  # unless they are too many to list, or not all known.
    framework_ids: list[str] = []  # Under which format 1 left its sandboxes.
    gang_attempt: int | None = None  # The one in which the gang succeeded.
    tasks_in_history: bool = False  # A task without a record here may have one there.
    in_history: bool = False  # The history may list the job too, but this record overrides that.
    image_digest: str | None = None  # What its tag was resolved to.
    image_cached_on: str | None = None  # The host whose cache stood in for the registry.
    image_failure: str | None = None  # Why its tasks once failed without a digest.
    announced: State | None = None  # What `notify` last saw: that it has started, or how it ended.
    hold: Hold | None = None  # On the whole job.
    change_keys: tuple[str, ...] = ()  # Of its latest updates and requeues, to know a repeat.
    task_holds: dict[Hold, list[int]] = {}  # The edges of the tasks that are held singly.


class ArrayTotals(Struct):
    """An array's sums, which change far more often than its ranges are worth storing."""

    kept_bytes: int
    killed_processes: int


class Amendment(Struct, frozen=True):
    """An update of a running attempt: its priority now, and whether its agent has the news."""

    revision: int  # From 1.
    priority: int
    priority_by_operator: bool
    answer: Literal["taken", "too_late"] | None = None  # Its agent's.


class Attempt(Struct, array_like=True, gc=False):
    """One run of a task on one agent. It is stored as an array, so the order of fields is fixed."""

    number: int
    framework_id: str
    agent_id: str
    host: str
    role: str
    amounts: Amounts
    launched_at: float
    seconds: float | None = None
    ports: tuple[int, ...] = ()  # A gang's MASTER_PORT comes last.
    container_id: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    outcome: AttemptOutcome | None = None
    exit_code: int | None = None
    cause: str | None = None
    peak_memory: int | None = None
    healthy: bool | None = None
    stop: StopReason | None = None  # Why the queue is killing it.
    requeue_reason: Literal["preempted", "drained", "lost"] | None = None  # Makes a failure free.
    in_job_directory: bool = False  # Format 1's attempts ran in a framework's usual sandbox.
    never_ran: bool = False  # Its launch was dropped.
    paused_by: float | None = None  # It was lost, and until then it may still be running.
    killed_processes: int = 0
    kept_bytes: int | None = None  # These three are None until its agent has said.
    log_bytes: int | None = None
    result_files: int | None = None
    paths: Paths | None = None
    was_refused: bool = False  # By its agent, which would refuse another attempt too.
    scalars: OtherScalars = ()  # Any others than `amounts` has.
    use: TaskUse | None = None  # The latest, or from its last status.
    amendment: Amendment | None = None  # The latest.
    is_ending: bool = False  # Its agent has begun to stop it.
    port_was_taken: bool = False  # By another program, so that it could not start.

    @property
    def quantities(self) -> Quantities:
        """Every scalar that it holds. The result is shared, and must not be changed."""
        return quantities_of(self.amounts, self.scalars)

    @property
    def is_unconfirmed(self) -> bool:
        """Whether it has an amendment that its agent has not answered."""
        return self.amendment is not None and self.amendment.answer is None


class Task(Struct, array_like=True, gc=False):
    """A task's state and its latest attempts. Only one that was launched has this record."""

    state: State
    attempts: list[Attempt]
    change: int = 0
    failures: int = 0  # Those that count against its retries, or a service's in a row.
    backoff_until: float | None = None


class RemovedJob(Struct):
    """A job that is gone, until the history has the orders to delete its output."""

    state: State
    key: str
    agents: list[str]
    framework_ids: list[str]

"""The JSON bodies of the routes under /jobs. Times are Unix seconds, and `_mb` sizes are MiB.

The fields for a job's options come from `options/table.py`. `make reference` generates the page's
types from the answers here.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from runrig._internal.jobs.options.structs import Options, ShownOptions, Spec, UpdateOptions

State = Literal["waiting", "running", "succeeded", "failed", "cancelled", "skipped"]
JobKind = Literal["single", "array", "gang", "service"]
Hold = Literal["owner", "operator"]  # Who has held a job or a task.
StateFilter = Literal[State, "held"]  # What is held is also waiting or running.
AttemptOutcome = Literal[
    "succeeded",
    "exited",  # With a status other than 0.
    "signalled",
    "time_limit",
    "out_of_memory",
    "out_of_disk",
    "idle_gpus",  # Its role's --idle-gpu-limit ended it.
    "unhealthy",
    "error",  # It could not start, or its exit status is lost.
    "no_inputs",  # It could not start, since results for its $RUNRIG_IN are gone.
    "cancelled",
    "preempted",
    "drained",
    "requeued",  # By `runrig requeue`.
    "lost",
    "machine_fault",  # It could not start on that agent, or lost its GPU, and goes to another.
    "gang_ended",  # Another rank ended it.
]

FORMAT_VERSION = 2  # Of the queue's records in the master's store.
FIELD_HEADER = "Runrig-Field"  # On a refusal: the job's position and the option, as in `0/mem`.


class Submission(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/submit: jobs that are taken all or none, and their submitter's settings."""

    jobs: tuple[Spec, ...]
    key: str | None = None  # A repeat with the same key makes no new jobs.
    user: str | None = None  # Counts only without authentication.
    directory: str | None = None  # The submitter's.
    environment: dict[str, str] = {}  # The submitter's variables that are carried.
    umask: Annotated[int, Meta(ge=0, le=0o777)] | None = None
    stack_limit: Annotated[int, Meta(ge=-1, le=2**63 - 1)] | None = None  # -1 is unlimited.
    force: bool = False


class Selection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Filters, all of which a job must match. In a change, no `owner` means the caller."""

    owner: str | None = None  # "*" is every user.
    role: str | None = None  # That very role.
    within: str | None = None  # A role, with its sub-roles.
    states: tuple[StateFilter, ...] = ()  # The job's is one of these.
    name: str | None = None  # A glob.
    since: str | None = None  # Such as "2h", or a date: for its end, or else its submission.


class Cancellation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/cancel."""

    jobs: tuple[str, ...] = ()  # Each is JOB or JOB.INDEX.
    select: Selection | None = None  # In place of `jobs`.
    user: str | None = None
    grace_seconds: float | None = None  # From SIGTERM to SIGKILL. A second call can shorten it.


class Retry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/retry."""

    job: str  # JOB or JOB.INDEX.
    options: Options = Options()
    key: str | None = None
    user: str | None = None
    force: bool = False


class Update(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/update. A `time` that begins with + adds to the limit."""

    job: str  # JOB or JOB.INDEX.
    options: UpdateOptions = UpdateOptions()
    key: str | None = None  # A repeat with the same key changes nothing more.
    user: str | None = None
    force: bool = False


class Requeue(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/requeue."""

    jobs: tuple[str, ...]  # Each is JOB or JOB.INDEX.
    key: str | None = None  # A repeat with the same key stops nothing more.
    user: str | None = None


class Holding(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/hold and /jobs/release."""

    jobs: tuple[str, ...] = ()
    select: Selection | None = None  # In place of `jobs`.
    user: str | None = None


class Removal(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The body of /jobs/remove. It means the named jobs, or else the ended ones that match."""

    jobs: tuple[str, ...] = ()
    older_than: str | None = None  # Such as "30d".
    select: Selection | None = None
    user: str | None = None


class Removed(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/remove."""

    jobs: tuple[str, ...]  # Ids.
    kept_mb: float  # What they kept.
    needed: tuple[str, ...]  # Those that match, and are spared since another job needs them.
    stranded: tuple[str, ...]  # Jobs that read their results, and can no longer be retried.
    more: bool  # Repeat the call for the rest.


class Use(Struct, frozen=True, kw_only=True):
    """What is really used. A figure that could not be measured is null.

    While an attempt runs these are the latest figures. Once it has ended, `cpus` and
    `gpu_utilization` are means over its run, and the two memories are peaks.
    """

    cpus: float | None
    mem_mb: float | None
    gpu_utilization: float | None  # In percent: the mean over the GPUs.
    gpu_mem_mb: float | None  # On all the GPUs.
    cpu_seconds: float | None  # Since its start. Only an attempt has this.


class IdleGpus(Struct, frozen=True, kw_only=True):
    """The flag on running tasks that have long left their GPUs unused."""

    tasks: int  # How many. The times are the earliest of theirs.
    since: float
    ends_at: float | None  # When the role's --idle-gpu-limit ends it, unless it uses them.


class Attempt(Struct, frozen=True, kw_only=True):
    """One run of a task, on one agent."""

    number: int  # From 1.
    task_id: str
    agent_id: str
    host: str
    sandbox: str  # For /agents/AGENT_ID/files/...; it holds `stdout`, `stderr` and `out/`.
    container_id: str | None
    launched_at: float
    started_at: float | None  # None until the command runs.
    ended_at: float | None
    time_seconds: float | None  # Its time limit.
    outcome: AttemptOutcome | None
    exit_code: int | None  # As a shell's, with 124 for the time limit and 125 for our errors.
    cause: str | None  # A plain phrase, unless it succeeded.
    peak_memory_mb: float | None
    use: Use | None
    idle_gpus: IdleGpus | None
    ports: dict[str, int]
    healthy: bool | None
    killed_processes: int  # Those that outlived its command for too long.
    # What it wrote, if its agent has said. With 0 there is nothing to read, and perhaps no sandbox.
    log_bytes: int | None
    result_files: int | None
    # Where its output is, if that is on the user's own file system.
    stdout_path: str | None
    stderr_path: str | None
    results_path: str | None


class Task(Struct, frozen=True, kw_only=True):
    """One task of a job, with its latest attempts."""

    index: int
    state: State
    hold: Hold | None  # On it, or on its job. None once it has ended.
    item: str | None  # Its line of `each`, or its combination of `grid`.
    parameters: dict[str, str]  # That combination by key, or its row by column.
    exit_code: int | None  # These three are the last attempt's, once the task has ended.
    cause: str | None
    peak_memory_mb: float | None
    attempts: tuple[Attempt, ...]  # The latest few, oldest first.
    attempt: int | None  # The one whose output counts: the last that succeeded, or else the last.
    record_missing: bool  # It may have run, but where its output is cannot be told.


class SetAside(Struct, frozen=True, kw_only=True):
    """An agent that takes no more of a job for now, since it fails what others run."""

    agent_id: str
    host: str
    failures: int  # In a row.
    cause: str  # Of the last.
    until: float


class Job(ShownOptions, frozen=True, kw_only=True):
    """A job's options and its progress. The fields for plain options are in the base class."""

    id: str
    name: str
    user: str
    role: str
    state: State
    kind: JobKind
    command: tuple[str, ...]
    tasks: int
    counts: dict[State, int]  # All six.
    exit_code: int | None  # Once it has ended: 0, or that of the first failure.
    cause: str | None  # That of the first failure, or why it was skipped.
    submitted_at: float
    started_at: float | None
    ended_at: float | None
    hold: Hold | None  # On the job, or on all of its waiting tasks. None once it has ended.
    held_tasks: int  # How many of its waiting tasks are held.
    begin_at: float | None  # No task starts before then.
    cpus: float
    mem_mb: float
    gpus: int
    gpu_models: tuple[str, ...]  # Those that will do. With none, any will.
    gpu_mem_mb: int | None  # The least that each GPU must have.
    resources: dict[str, float]  # Any other scalars that each task holds. `disk` is in MiB.
    sent: bool  # Whether it runs in a copy of an upload.
    cwd: str | None
    env: tuple[str, ...]  # Names only.
    after: tuple[str, ...]  # In these five, each is an id, or ID.INDEX.
    after_any: tuple[str, ...]
    after_fail: tuple[str, ...]
    after_each: tuple[str, ...]
    results_of: tuple[str, ...]
    peak_memory_mb: float | None  # The largest of any attempt.
    use: Use | None  # Of its running tasks together.
    idle_gpus: IdleGpus | None
    key: str  # Unlike the id, no job of any other cluster has it.
    kept_mb: float  # Of logs and results on the agents.
    expires_at: float | None  # When its role's `keep` will remove it.
    killed_processes: int  # In all of its attempts.
    set_aside: tuple[SetAside, ...]  # Up to 20.
    image_digest: str | None  # What its tasks run, once the tag is resolved.
    image_cached_on: str | None  # The host whose cache gave that, if the registry was unreachable.
    # When time limits say that its next task will start. Only /jobs, /tasks and /why give it.
    estimated_start: float | None = None
    outline: bool = False  # It is another user's, and all that is private is left blank.


class Jobs(Struct, frozen=True, kw_only=True):
    """A page of jobs: the answer of /jobs, and of a submission, a cancellation or a retry."""

    jobs: tuple[Job, ...]
    total: int  # How many match, on all pages.
    rest: tuple[str, ...] = ()  # Of a change by a selection: the ids of the jobs beyond one page.


class Updated(Jobs, frozen=True, kw_only=True):
    """The answer of /jobs/update: the job, and what fell short."""

    unconfirmed: int  # Running tasks whose agents have not answered. They are told again.
    too_late: int  # Running tasks that were being stopped when their new time limit came.
    lost_rank: bool  # The priority that an operator gave it is now only its owner's.


class Tasks(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/tasks: a page of one job's tasks."""

    job: Job
    index: int | None  # Set if the query named one task.
    tasks: tuple[Task, ...]
    total: int


class Changes(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/changes: the tasks that have changed since a cursor."""

    job: Job
    index: int | None
    tasks: tuple[Task, ...]  # Each as it is now, in the order of their latest changes.
    cursor: int
    more: bool


class Waited(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/wait: how a job, or one of its tasks, stands."""

    job: Job
    index: int | None
    state: State  # The task's, if the query named one.
    exit_code: int | None
    namesakes: tuple[str, ...] = ()  # With `unfinished=1`: other unfinished jobs of that name.


class Glance(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/glance: a whole array in a bounded number of cells."""

    class Cell(Struct, frozen=True):
        """The states of the tasks from index `first` to index `last`."""

        first: int
        last: int
        counts: dict[State, int]  # Only those above 0.

    cells: tuple[Cell, ...]


class Why(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/why: what a job waits for."""

    job: Job
    text: str  # One or two plain sentences.


class Usage(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/usage: what was allocated and used, what is kept, and the budgets."""

    class Row(Struct, frozen=True):
        """The sums for one user, or for one role with its sub-roles."""

        name: str  # A role or a user.
        cpu_hours: float
        mem_gb_hours: float
        gpu_hours: float
        kept_jobs: int = 0  # These two are as of now, whatever the period.
        kept_mb: float = 0
        # Of any other scalars, and of `gpus:MODEL`, by name. Disk is in MiB.
        resource_hours: dict[str, float] = {}
        # What tasks really used, or None if none was measured.
        cpu_hours_used: float | None = None
        mem_gb_hours_used: float | None = None
        gpu_hours_used: float | None = None
        gpu_mem_gb_hours_used: float | None = None

    class Budget(Struct, frozen=True):
        """A budget of one resource, in its present period. Memory and disk are in MiB."""

        role: str
        user: str | None  # None for the role itself, and "*" for each who has spent nothing.
        resource: str
        hours: float
        spent_hours: float  # It passes `hours` when running tasks finish.
        left_hours: float
        began_at: float
        turns_at: float

    by: Literal["role", "user"]
    rows: tuple[Row, ...]
    since: float = 0.0
    until: float = 0.0
    budgets: tuple[Budget, ...] = ()


class Upload(Struct, frozen=True, kw_only=True):
    """The answer of /jobs/uploads: an upload's id, and how many bytes of it have come."""

    id: str
    size: int

"""Every message between an agent, its supervisor and the supervisor's own processes.

The supervisor speaks first, with `Hello` or `StartupRefused`, and the agent answers `Configure`.
From then on the agent sends an `Order` and the supervisor a `Report` whenever it has one. Each
`StartContainer` leads to exactly one `ContainerEnded`, which is repeated in every `Hello` until
`ForgetContainer`. An order for a container that has ended is ignored.

To add a message, declare it here, add it to its union, and handle it where that union is matched.
`Record` reads the annotations at run time, so they are not postponed here.
"""

from runrig._internal.supervisor.protocol import Record

Account = tuple[int, int, list[int]]  # The uid, the gid and the supplementary groups.
Window = tuple[int, int]  # A terminal's rows and columns.


# The parts of `StartContainer`


class Bind(Record):
    """Something that a container under runc is to see at the absolute path `target`."""

    # A path on the host, "." for the sandbox, an image's layers, a secret file's content, or None
    # for a tmpfs.
    source: str | tuple[str, ...] | bytes | None
    target: str
    read_only: bool = False
    chosen_by_task: bool = False  # Then the source is opened with the rights of the task's user.
    create: bool = False  # A missing source becomes a directory.
    bidirectional: bool = False
    no_exec: bool = False
    options: str = ""  # Of a tmpfs.

    @property
    def is_left_to_runc(self) -> bool:
        """Whether the target lies in a file system that runc mounts, so runc must bind it."""
        return f"{self.target}/".startswith(("/dev/", "/sys/"))


class RootFileSystem(Record):
    """The root and the volumes that `start.mounts` puts together for runc."""

    layers: tuple[str, ...]  # The image's directories, topmost first; none for the host's root.
    binds: list[Bind]  # Outer ones first.
    working_directory: str
    owns_directory: bool  # The user is given the working directory, if that is the image's.
    user_tables: dict[str, bytes]  # Files to replace in the image's /etc.
    owner: tuple[int, int]  # The uid and gid of secret files.
    rootless: bool


class RuncCommand(Record):
    """How `start.keeper` is to run runc."""

    workspace: str  # Holds runc's bundle, its log and its pid file.
    arguments: list[str]
    file_system: RootFileSystem | None = None  # None to join a container that already runs.
    init: str | None = None  # The path of `sleep`, if that is to be process 1.
    user_namespace: str | None = None  # The one to join, under an agent that is not root.
    # For an exec: the container's root and its working directory, in which to seek the program.
    checked_in: tuple[str, str] | None = None


class ProcessSetup(Record):
    """What the isolators want done between the fork and the program."""

    cgroups: tuple[str, ...] = ()  # The files that the process writes to, to join each.
    rlimits: tuple[tuple[str, int, int], ...] = ()  # The name, the soft and the hard limit.
    no_new_privileges: bool = False
    links: tuple[tuple[str, str], ...] = ()  # A volume's directory, and its link in the sandbox.
    # Unless None, it gets its own /dev/shm, in which what these paths name stays in view.
    own_shm: tuple[str, ...] | None = None
    runc: RuncCommand | None = None


class JobTaskSettings(Record):
    """What a job's task needs for as long as it runs. The journal holds these fields by name."""

    directory: str  # Its sandbox.
    account: Account | None
    umask: int
    logs: dict[str, str | None]  # By stream, the user's own file, or None for the sandbox's.
    results: str | None = None  # The user's own directory.
    key: str = ""  # The job's, which marks that directory as taken.
    is_pausable: bool = False
    has_input: bool = False
    is_enclosed: bool = False  # It runs under runc.

    @property
    def has_user_files(self) -> bool:
        """Whether any of its output goes to the user's own file system."""
        return any(self.logs.values()) or bool(self.results)


class ExecSettings(Record):
    """What a `runrig exec` has that other containers lack."""

    # For each of stdin, stdout and stderr: a descriptor of the agent's, in /proc, and its inode.
    streams: tuple[tuple[str, int], ...]
    umask: int
    task_pid: int | None = None  # Of its task's first process. The supervisor sets it.


# From the agent to the supervisor


class Configure(Record):
    """How long durable containers run on without an agent, and their grace after that."""

    recovery_timeout: float
    grace_seconds: float


class RenewLease(Record):
    """Pause the pausable tasks of jobs at this time, unless another of these comes first."""

    until: float  # By `time.monotonic`.


class StartContainer(Record):
    """Start a container's first process. The forked child is passed this same message."""

    id: str
    sandbox: str
    program: str
    arguments: tuple[str, ...]
    environment: dict[str, str]
    setup: ProcessSetup
    account: Account | None = None  # None for the agent's own.
    working_directory: str | None = None  # Absolute, or relative to the sandbox.
    durable: bool = False  # It is to outlive the agent.
    terminal: Window | None = None
    has_stdin: bool = False  # It reads what `WriteInput` sends.
    discards_output: bool = False
    exec: ExecSettings | None = None
    stack_limits: tuple[int, int] | None = None  # For that, and for a job's task.
    # The rest is for a job's task.
    job: JobTaskSettings | None = None
    script: tuple[str, bytes] | None = None  # The name and the text, to store in the sandbox.


class TerminateContainer(Record):
    """Send SIGTERM to all its processes. A repeat does nothing."""

    id: str


class KillContainer(Record):
    """Send SIGKILL to all its processes."""

    id: str


class SignalContainer(Record):
    """Send a signal to the process group of its first process."""

    id: str
    number: int


class NotifyContainer(Record):
    """Send a signal to each process of a job's task that is ready for it, or soon becomes so."""

    id: str
    number: int
    seconds: float | None = None  # How long the notice stands. None is for good.


class ResumeContainer(Record):
    """Let a paused task run again. If the lease has run out, `ContainerPaused` is repeated."""

    id: str


class WriteInput(Record):
    """Write to its standard input, or with no data end that. Answered by `InputWritten`."""

    id: str
    data: bytes


class BreakInput(Record):
    """The rest of the input of a job's task will never come."""

    id: str


class ResizeTerminal(Record):
    """Change the size of its terminal, if it has one."""

    id: str
    window: Window


class ForgetContainer(Record):
    """The agent has its end on record, so the journal may drop it."""

    id: str


ContainerOrder = (
    TerminateContainer
    | KillContainer
    | SignalContainer
    | NotifyContainer
    | ResumeContainer
    | WriteInput
    | BreakInput
    | ResizeTerminal
)
Order = Configure | RenewLease | StartContainer | ForgetContainer | ContainerOrder


# From the supervisor to the agent


class ContainerStarted(Record):
    """A report that the container's program has been executed."""

    id: str
    pid: int


class ContainerPaused(Record):
    """A job's task has been stopped, because the lease ran out."""

    id: str
    since: float  # A Unix time.


class InputWritten(Record):
    """All input that was sent so far has been written, or discarded."""

    id: str


class ContainerEnded(Record):
    """All its processes have gone, or it never started. The journal holds these fields by name.

    Times are Unix times.
    """

    id: str
    wait_status: int | None  # None if it never ran, or if that is lost.
    peak_memory: int | None = None  # Of its largest process, in bytes.
    cpu_seconds: float | None = None  # Of its first process, and all that were waited for.
    adopted: bool = False  # An earlier supervisor started it, so some processes may be left.
    expired: bool = False  # It was ended because no agent came within the recovery timeout.
    # If it could not start, the fields of `StartFailed`.
    failure: str | None = None
    start_failure: int | None = None
    errno: int | None = None
    # For `journal.ended_by_shutdown`: when it was last seen running with no agent there, and
    # whether any of its processes then had a handler for SIGTERM.
    unattended_at: float | None = None
    catches_sigterm: bool = False
    # The rest is of a job's task.
    exited_at: float | None = None  # When its command ended.
    is_done: bool = False  # It created the file $RUNRIG_DONE.
    killed_processes: int | None = None  # Those that outlived the command for too long.
    fault: tuple[str, str] | None = None  # `LOG_FAULT` or `INPUT_FAULT`, and the cause in words.
    was_terminated: bool = False  # Its command was sent SIGTERM.
    noticed_at: float | None = None  # When it had its last notice.


LOG_FAULT, INPUT_FAULT = "log", "input"
Report = ContainerStarted | ContainerPaused | InputWritten | ContainerEnded


class RunningContainer(Record):
    """A container that has not ended, as `Hello` lists it."""

    id: str
    pid: int
    is_starting: bool = False  # Its first report is still to come.
    paused_at: float | None = None
    job_sandbox: str | None = None  # Only of a job's task.


class Hello(Record):
    """The first message to each agent, with every container that has not been forgotten."""

    version: int
    running: list[RunningContainer]
    ended: list[ContainerEnded]


class StartupRefused(Record):
    """Sent in place of `Hello` by a supervisor that cannot start, and exits."""

    version: int
    reason: str


# From a forked child to the supervisor. A child whose program runs just closes its socket.


class StartFailed(Record):
    """Why a container's program could not be run."""

    message: str  # For the task's owner.
    exit_code: int | None = None  # A shell's 126 or 127, if the program is at fault.
    errno: int | None = None  # If a system call failed.


# Between the supervisor and a log relay


class CopyLogs(Record):
    """Copy a task's output to its files. A pipe for each of `settings.logs` comes with it."""

    id: str
    settings: JobTaskSettings
    is_taken_over: bool = False  # An earlier relay may have copied a part.


class FinishLogs(Record):
    """The task has ended: copy what is left, close the files and answer with `LogsClosed`."""

    id: str


class LogsClosed(Record):
    """The relay has done with a task's logs. After a lasting failure it is sent unasked."""

    id: str
    failure: str | None = None  # None if all was written.


RelayOrder = CopyLogs | FinishLogs

"""The table of job options, from which everything else that lists them follows.

A value passes through these stages, and an option's `ValueType` has a function for each:

1. On the submitter's machine, `read` turns what a command line, a job file or a program gave into
   JSON, and `resolve` makes its paths absolute (`jobs/client/specs.py`).
2. The queue decodes that into `api.Spec`, or `api.Options` for a retry. `check` then judges the
   value, and gives the form that the job's `JobSpec` stores (`queue/core/spec/building.py`).
3. `api.Job` shows the stored value to `runrig status`, `--json` and the page.

The command line, job files, the Python client and the queue read this table as they run. Type
checkers need real classes, so `make reference` also generates `structs.py` from it, along with the
page's types and the tables in the docs. A test fails while any of those is out of date.

To add a plain option, add its entry, run `make reference`, and use `job.spec.NAME`.

`runrig submit` imports this module, so it must stay cheap: it names types as text for that reason.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from runrig._internal.jobs.options import begin, checks, readers

DEFAULT_ROLE = "default"
MAX_NODES = 4096

_INT32 = 2**31 - 1
_SAME_NAME = "="


class ValueType(NamedTuple):
    """The forms that an option's value takes, and the parsers that lead from each to the next."""

    accepted: str | None  # Its annotation in a request's body. None if a job's body lacks it.
    checked: str  # The annotation of what `check` returns.
    check: Callable[[Any], object] | None = None  # Without one, whatever decodes is taken.
    read: Callable[[Any], object] = readers.text
    resolve: Callable[[Any, str], object] | None = None  # Also takes the base directory.
    repeats: bool = False  # Its flag may be given again, and adds to a job file's value.
    nullable: bool = True  # A body may give null, which counts as leaving it out.


class Option(NamedTuple):
    """The declaration of one job option. `name` is its key in job files, in Python and in JSON."""

    name: str
    type: ValueType
    metavar: str  # Empty for a switch.
    help: str
    details: str = ""  # Markdown, which takes the place of `help` in docs/jobs.md.
    default: object = None  # In checked form.
    # Those that have its flag. Job files and the Python client take what `submit` does.
    commands: tuple[str, ...] = ("submit", "run")
    # "waiting" lets `update` and `retry` change it for the tasks that have yet to start. With
    # "running", `update` also changes it for those that run, or for a job that has only such.
    changes: Literal["never", "waiting", "running"] = "never"
    in_retry: bool = True  # If not, only `update` changes it.
    stored_as: str = _SAME_NAME  # Its field in `JobSpec`. That name is on disk, so it stays.
    shown_as: str | None = _SAME_NAME  # Its field in `api.Job`, if it has one.
    # It is not plain: `JobSpec` and `api.Job` get no generated field for it, and `building.py` and
    # `views.py` place its value by hand.
    custom: bool = False

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def usage(self) -> str:
        return f"{self.flag} {self.metavar}".rstrip()

    @property
    def spec_field(self) -> str:
        return self.name if self.stored_as == _SAME_NAME else self.stored_as

    @property
    def view_field(self) -> str | None:
        return self.name if self.shown_as == _SAME_NAME else self.shown_as


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def integer(least: int, most: int) -> ValueType:
    """Return the type of a whole number within these bounds."""
    return ValueType("int | str", "int", partial(checks.whole_number, least=least, most=most))


def text(check: Callable[[str], str] = checks.word) -> ValueType:
    """Return the type of a string, which by default need only fit in a command's argument."""
    return ValueType("str", "str", check)


def texts(checked: str, check: Callable[[Any], object]) -> ValueType:
    """Return the type of a flag that is given once for each string."""
    return ValueType("tuple[str, ...]", checked, check, readers.texts, repeats=True)


SWITCH = ValueType("bool", "bool", read=readers.switch)
# These two decode a bare number, so that `check` can say that it lacks a unit.
SIZE = ValueType("str | int | float", "int", checks.memory)  # In thousandths of a MiB.
DURATION = ValueType("str | int | float", "float", checks.seconds, readers.duration)
GPU_SIZE = SIZE._replace(check=checks.gpu_memory)  # In MiB.
PATH = ValueType("str", "str", checks.word, resolve=readers.absolute)
LOG_PATTERN = ValueType("str", "str", checks.path_pattern, resolve=readers.log_pattern)
# Names or ids. The Python client also takes a `Job`, and a job file the names of its tables.
JOBS = ValueType(
    "tuple[str | int, ...]",
    "tuple[str | int, ...]",
    None,
    readers.texts,
    repeats=True,
    nullable=False,
)
RESOURCES = ValueType(
    "dict[str, float | str]", "dict[str, int]", checks.resources, readers.resources, repeats=True
)

# In the order of `--help`, and of the options that `runrig status JOB` shows.
_TABLE = (
    # What to run. The command line gives these without a flag.
    Option(
        "command",
        ValueType(
            "tuple[str, ...] | str",
            "tuple[str, ...] | str",
            checks.command,
            readers.command,
            nullable=False,
        ),
        "CMD",
        "a list of arguments, or a string for sh; with a script, its name and arguments",
        commands=(),
        custom=True,
    ),
    Option(
        "script",
        ValueType("bytes", "bytes", checks.script),
        "SCRIPT",
        "a file that is stored with the job, and runs in place of a command",
        commands=(),
        shown_as=None,
    ),
    Option(
        "args",
        ValueType(None, "tuple[str, ...]", read=readers.texts),
        "ARG",
        "the script's arguments",
        commands=(),
        shown_as=None,
        custom=True,
    ),
    Option(
        "tty",
        ValueType(
            "bool | tuple[TerminalCells, TerminalCells]",  # Rows and columns, if they are known.
            "bool | tuple[int, int]",
            read=readers.switch,
            nullable=False,
        ),
        "",
        "with a terminal, joined to this one",
        default=False,
        commands=("run",),
        shown_as=None,
    ),
    Option(
        "stdin",  # An input is read once, so such a job cannot run a second time.
        SWITCH._replace(nullable=False),
        "",
        "pass stdin on to the task",
        default=False,
        commands=("run",),
        shown_as=None,
    ),
    # Whose it is
    Option(
        "name",
        text(checks.name),
        "NAME",
        "stands for the job's id in other commands",
        changes="running",
        in_retry=False,
        custom=True,
    ),
    Option(
        "role",
        text(),
        "ROLE",
        "whose share it uses; default: $RUNRIG_ROLE, else your one role, else 'default'",
        "Whose [share](sharing.md) it uses: `RUNRIG_ROLE`, else the one role of which"
        " you are a [member](lab.md#members), else `default`."
        " A role's users share it equally",
        default=DEFAULT_ROLE,
        changes="waiting",
        custom=True,
    ),
    # What each task needs
    Option(
        "cpus",
        ValueType("float | str", "int", checks.cpus),
        "N",
        "for each task, such as 0.5; default: 1",
        default=1000,
        changes="waiting",
        custom=True,
    ),
    Option(
        "mem",
        SIZE,
        "SIZE",
        "for each task, such as 1.5G; default: 1G per CPU",
        "For each task, such as `1.5G`. The default is 1G per CPU, but at least 128M",
        changes="waiting",
        shown_as="mem_mb",
        custom=True,
    ),
    Option(
        "time",
        DURATION,
        "TIME",
        "a limit for each attempt, such as 1h30m or 01:30:00",
        "A limit for each attempt: SIGTERM, and SIGKILL 10 s later."
        " It also lets the job start ahead of a larger one that it will not delay",
        changes="running",
        stored_as="seconds",
        shown_as="time_seconds",
    ),
    Option(
        "gpus",
        ValueType("int | str", "tuple[int, tuple[str, ...]]", checks.gpus),
        "[MODEL:]N",
        "for each task, such as 2, a100:2, or a100,h100:2 for either",
        "For each task: `2`, or [by model](gpus.md#asking-for-a-model-or-for-memory),"
        " as in `a100:2` or `a100,h100:2` for either",
        changes="waiting",
        custom=True,
    ),
    Option(
        "gpu_mem",
        GPU_SIZE,
        "SIZE",
        "only GPUs with at least this much memory each, such as 40G",
        "Only GPUs with at least this much memory each, such as `40G`",
        changes="waiting",
        shown_as="gpu_mem_mb",
        custom=True,
    ),
    Option(
        "resource",
        RESOURCES,
        "NAME=AMOUNT",
        "any other scalar resource for each task, such as licence=1 or disk=10G",
        "Any [other scalar resource](#other-resources) for each task, such as `licence=1`",
        changes="waiting",
        shown_as="resources",
        custom=True,
    ),
    Option(
        "on",
        ValueType(
            "dict[str, str | int | float]",
            "tuple[tuple[str, str], ...]",
            checks.attributes,
            readers.attributes,
            repeats=True,
        ),
        "KEY=VALUE",
        "only on agents with this attribute, or host; KEY=A,B is either, and KEY!=A excludes",
        "Only on agents with this attribute, or with this `host`. `KEY=A,B` is either, and"
        " `KEY!=A,B` is neither, which an agent without KEY also is",
        changes="waiting",
        shown_as=None,
        custom=True,
    ),
    # How its tasks start and stop
    Option(
        "retries",
        integer(0, 1_000_000),
        "N",
        "run a failed task up to N more times",
        "Run a failed task up to N more times, on another agent if one has room. Preemption,"
        " drains, and lost or [sick](machines.md#a-sick-machine) agents spend none",
        default=0,
        changes="waiting",
    ),
    Option(
        "priority",
        integer(-_INT32, _INT32),
        "N",
        "higher starts first and is preempted last, among your jobs (an operator's: in the role)",
        default=0,
        changes="running",
    ),
    Option(
        "notice",
        ValueType("str | int", "tuple[int, float | None]", checks.notice),
        "SIGNAL[@TIME]",
        "sent ahead of a stop; TIME before the time limit",
        "A signal ahead of preemption, a drain or the time limit, such as `USR1` or `USR1@5m`:"
        " [the time to checkpoint](#being-told-to-stop)",
        changes="waiting",
        shown_as=None,
        custom=True,
    ),
    Option(
        "notify",
        texts("tuple[str, ...]", checks.occasions),
        "WHEN",
        "send a message at its start, fail or end, such as fail,end; or none",
        "Send [a message](notifications.md) at the job's `start`, `fail` or `end`, such as"
        " `fail,end`; or `none`",
        default=(),
        changes="running",
        in_retry=False,
    ),
    # Which tasks it has
    Option(
        "array",
        ValueType("str | int", "list[range]", checks.indexes, readers.indexes),
        "RANGE",
        "a task per number, such as 1-500; fills {index}",
        "A task per number, such as `1-500`, `0-90:10` or `1,4,7-9`. Fills `{index}` in CMD."
        " `1-500%50` adds `--parallel 50`",
        shown_as=None,
        custom=True,
    ),
    Option(
        "each",
        ValueType("tuple[str, ...]", "tuple[str, ...]", checks.items, readers.items, readers.lines),
        "FILE",
        "a task per line (- is stdin); fills {item}",
        "A task per line that is not blank, counted from 1; `-` is stdin."
        " Fills `{item}`, spaces and all",
        default=(),
        stored_as="items",
        shown_as=None,
    ),
    Option(
        "columns",  # A switch, for which the client sends the names in the sheet's header.
        ValueType("tuple[str, ...]", "tuple[str, ...]", checks.column_names, readers.switch),
        "",
        "the file of --each is CSV or TSV with a header; fills {COLUMN}",
        "The file of `--each` is a [sample sheet](sample-sheets.md), whose header names each"
        " `{COLUMN}`",
        default=(),
        shown_as=None,
    ),
    Option(
        "grid",
        ValueType(
            "dict[str, tuple[str | int | float | bool, ...]]",
            "tuple[tuple[str, tuple[str, ...]], ...]",
            checks.grid,
            readers.grid,
            repeats=True,
        ),
        "KEY=A,B",
        "a task per combination; fills {KEY}",
        "A task per combination of all `--grid` options, counted from 1."
        " `lr=0.1,0.01` fills `{lr}`",
        default=(),
        shown_as=None,
    ),
    Option("parallel", integer(1, _INT32), "N", "at most N tasks at once", changes="waiting"),
    Option(
        "nodes",
        integer(1, MAX_NODES),
        "N",
        "a gang on N agents, which starts and fails together",
        "A [gang](#gangs) on N agents",
        default=0,
        shown_as=None,
        custom=True,
    ),
    Option(
        "until_rank",
        integer(0, MAX_NODES - 1),
        "RANK",
        "end the gang when this rank ends, with its outcome",
        "End the [gang](#gangs) when this rank ends, with its outcome",
    ),
    Option(
        "service",
        SWITCH._replace(nullable=False),
        "",
        "keep it running; submitting its name again replaces it",
        "Keep it running, as a [service](#services)",
        default=False,
        shown_as=None,
    ),
    Option(
        "port",
        texts("tuple[str, ...]", checks.ports)._replace(nullable=False),
        "NAME",
        "a free port, in $RUNRIG_PORT_NAME",
        default=(),
        stored_as="ports",
        shown_as=None,
    ),
    Option(
        "check",
        text(checks.url_path),
        "/PATH",
        "an HTTP health check, on the first port",
        shown_as=None,
    ),
    Option(
        "check_grace",
        DURATION,
        "TIME",
        "how long the check may fail before its first success; default: 30s",
        changes="waiting",
        shown_as="check_grace_seconds",
    ),
    # Its container
    Option(
        "image",
        text(checks.image),
        "REF",
        "run in this container image",
        "A container image, whose tag is [resolved once for the job](containers.md#a-jobs-image)",
        changes="waiting",
    ),
    Option(
        "mount",
        texts("list[tuple[str, str, bool]]", checks.mounts)._replace(resolve=readers.mounts),
        "HOST:PATH[:ro]",
        "a directory of the agent, seen at PATH",
        changes="waiting",
        shown_as=None,
        custom=True,
    ),
    Option(
        "volume",
        texts("dict[str, str]", checks.volumes),
        "NAME:PATH",
        "a persistent volume, which pins the job",
        "A [persistent volume](volumes.md) of yours or your role's,"
        " which pins the job to its agent",
        changes="waiting",
        shown_as=None,
        custom=True,
    ),
    # What it waits for
    Option(
        "begin",
        ValueType("str", "float", begin.check, begin.read),
        "WHEN",
        "start no sooner; such as 2h, 22:00 or 2027-03-01T08:00",
        "[Start no sooner](changing-jobs.md#start-later): `2h`, `22:00` or `2027-03-01T08:00`",
        changes="waiting",
        in_retry=False,
        shown_as="begin_at",
        custom=True,
    ),
    Option(
        "hold",
        SWITCH._replace(nullable=False),
        "",
        "start nothing until `runrig release`",
        "Start nothing until it is [released](changing-jobs.md#hold-and-release)",
        default=False,
        commands=("submit",),
        custom=True,
    ),
    Option(
        "after",
        JOBS,
        "JOB",
        "start once JOB, or its task JOB.7, has succeeded; else be skipped",
        default=(),
        custom=True,
    ),
    Option("after_any", JOBS, "JOB", "start once JOB has ended", default=(), custom=True),
    Option(
        "after_fail",
        JOBS,
        "JOB",
        "start once JOB has failed; else be skipped",
        default=(),
        custom=True,
    ),
    Option(
        "after_each",
        JOBS,
        "JOB",
        "start task i once JOB's task i has succeeded, with its results in $RUNRIG_IN",
        "[Start task i](pipelines.md) once JOB's task i has succeeded, with its results in"
        " `$RUNRIG_IN`; else skip that task",
        default=(),
        custom=True,
    ),
    Option(
        "results_of",
        JOBS,
        "JOB",
        "start once JOB has succeeded, with its results in $RUNRIG_IN/INDEX/",
        "Start once JOB has succeeded, with [its results](pipelines.md#reading-earlier-results) in"
        " `$RUNRIG_IN/INDEX/`",
        default=(),
        custom=True,
    ),
    # Its environment and files
    Option(
        "env",
        ValueType(
            "dict[str, str]", "dict[str, str]", checks.variables, readers.variables, repeats=True
        ),
        "K[=V]",
        "set a variable; K or 'K_*' takes it from here",
        "A variable. `K` takes its value from here, and `'K_*'` all that match."
        " Values are never shown",
        changes="waiting",
        custom=True,
    ),
    Option(
        "env_all",  # A switch, for which the client sends the submitter's whole environment.
        ValueType("dict[str, str]", "dict[str, str]", checks.carried, readers.switch),
        "",
        "take all variables from here, not only those of tools",
        default={},
        changes="waiting",
        stored_as="inherited",
        shown_as=None,
    ),
    Option(
        "cwd",
        PATH,
        "DIR",
        "where to run; default: this directory",
        "[Where it runs](#where-a-task-runs)",
        changes="waiting",
        shown_as=None,  # The view's `cwd` is where it runs, whether or not this was given.
    ),
    Option(
        "send",  # A directory, for which the client sends the id of its upload.
        PATH,
        "DIR",
        "upload DIR, less what git ignores, and run in a copy",
        "Upload DIR, less what git ignores, and [run in a copy](#where-a-task-runs)",
        changes="waiting",
        shown_as=None,
    ),
    Option(
        "output",
        LOG_PATTERN,
        "PATTERN",
        "write output here; fills {job} {name} {index} {attempt}",
        "Write its output [to your own files](#output)",
        changes="waiting",
    ),
    Option(
        "error",
        LOG_PATTERN,
        "PATTERN",
        "write stderr here; default: where --output goes",
        changes="waiting",
    ),
    Option(
        "results",
        LOG_PATTERN._replace(resolve=readers.pattern),
        "DIR",
        "make DIR/INDEX each task's $RUNRIG_OUT",
        changes="waiting",
    ),
    # Exceptions to the usual rules
    Option(
        "no_requeue",
        SWITCH,
        "",
        "never start a second attempt unasked",
        "After preemption, a drain, or a lost or sick agent, fail rather than run a second time",
        default=False,
        changes="waiting",
    ),
    Option(
        "force",  # It travels as a field of the submission or the retry, and is not stored.
        SWITCH._replace(accepted=None),
        "",
        "accept a job that no known agent or role limit could hold",
        "Accept a job that no known agent or role limit could hold."
        " Otherwise it is refused, with the largest",
        changes="waiting",
        shown_as=None,
        custom=True,
    ),
)

OPTIONS = {option.name: option for option in _TABLE}
WHAT_TO_RUN = [option.name for option in _TABLE if not option.commands]


def options_of(command: str) -> list[Option]:
    """Return the options for which this command has a flag."""
    if command == "update":
        return [option for option in _TABLE if option.changes != "never"]
    if command == "retry":
        return [option for option in options_of("update") if option.in_retry]
    return [option for option in _TABLE if command in option.commands]


def keywords() -> list[Option]:
    """Return the options that a job file and `Client.submit` take."""
    return [*(OPTIONS[name] for name in WHAT_TO_RUN), *options_of("submit")]

"""Building a job's stored `JobSpec` from its options, as its owner wrote them.

Each option is first judged alone, by its entry in `jobs/options/table.py`. A plain one then goes to
its own field, with no code here. The table's custom ones are placed by hand, mostly in the `Shape`.
Last come the rules that concern several options at once. A retry goes the same way, and starts from
the spec that the job has.
"""

import posixpath
import re
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.jobs import placeholders
from runrig._internal.jobs.api import Submission
from runrig._internal.jobs.options import checks
from runrig._internal.jobs.options.structs import Options, Spec
from runrig._internal.jobs.options.table import DEFAULT_ROLE, OPTIONS
from runrig._internal.queue.core.model.amounts import Amounts
from runrig._internal.queue.core.model.index_set import IndexSet, union
from runrig._internal.queue.core.model.records import JobSpec, Mount, Shape, Volume
from runrig._internal.queue.core.spec import sweeps

# A plain path that follows any plain assignments, and ends where a shell's word does.
_PROGRAM = re.compile(r"\s*(?:\w+=[\w./:,+-]*\s+)*([\w./~$@+,{}-]+)(?:$|[\s;&|<>])")
_MIB_PER_CPU = 1024
_LEAST_DEFAULT_MEM = 128_000  # In thousandths of a MiB.

_Checked = dict[str, Any]  # The checked value of each option that was given, by its name.
_Value = TypeVar("_Value")


class BadOption(Refusal):
    """A refusal that names the option at fault, so that a client can point at its line."""

    def __init__(self, option: str, message: str, code: ErrorCode = ErrorCode.INVALID) -> None:
        super().__init__(message, code)
        self.option = option
        self.position = 0  # Of its job in the submission.


def new_spec(
    given: Spec, submission: Submission, user: str, now: float
) -> tuple[JobSpec, IndexSet]:
    """Return a new job's spec, still without its dependencies, and the indexes of its tasks."""
    checked = _check_each(given)
    command, cpus = checked["command"], checked.get("cpus", OPTIONS["cpus"].default)
    amounts = Amounts(cpus, max(cpus * _MIB_PER_CPU, _LEAST_DEFAULT_MEM))
    directory = submission.directory
    defaults = JobSpec(
        name=checked.get("name") or _default_name(command, is_script="script" in checked),
        user=user,
        role=DEFAULT_ROLE,
        command=command,
        shape=Shape(amounts, ports=len(given.port), nodes=checked.get("nodes", 0)),
        submitted_at=now,
        key=submission.key,
        is_array=_is_array(checked),
        inherited=_check("environment", checks.carried_unasked, submission.environment),
        directory=None if directory is None else _check("directory", checks.word, directory),
        umask=submission.umask,
        stack_limit=submission.stack_limit,
    )
    if "script" in checked and isinstance(command, str):
        raise BadOption("command", "with a script, command is a list: its name, then its arguments")
    spec = _apply(defaults, checked, now)
    _check("command", lambda _: sweeps.check_command(spec), command)
    _check_together(spec)
    return spec, _indexes(spec, checked.get("array"))


def with_options(spec: JobSpec, options: Options, now: float) -> JobSpec:
    """Return the spec as a retry or an update with these options leaves it."""
    spec = _apply(spec, _check_each(options), now)
    _check_together(spec)
    return spec


def _check_each(given: Options) -> _Checked:
    checked = {}
    for name in given.__struct_fields__:
        if (value := getattr(given, name)) is not None:
            checked[name] = checked_value(name, value)
    return checked


def checked_value(option: str, value: object) -> Any:
    """Return an option's value in its checked form, or raise BadOption."""
    check = OPTIONS[option].type.check
    return _check(option, check, value) if check else value


def _check(option: str, check: Callable[[Any], _Value], value: object) -> _Value:
    """Return what `check` makes of the value, or raise its complaint as a BadOption."""
    try:
        return check(value)
    except ValueError as error:
        shown = f" {str(value)[:60]!r}" if isinstance(value, str | int | float) else ""
        raise BadOption(option, f"{option}{shown}: {error}") from None


def _apply(spec: JobSpec, checked: _Checked, now: float) -> JobSpec:
    """Return the spec with these options. `env` adds to what it has, and the others replace."""
    fields = {
        OPTIONS[name].spec_field: value
        for name, value in checked.items()
        if not OPTIONS[name].custom
    }
    fields |= {name: checked[name] for name in ("name", "role") if name in checked}
    if "begin" in checked:
        fields["begin_at"] = checked["begin"].at(now)
    if "notice" in checked:
        fields["notice"], fields["notice_lead"] = checked["notice"]
    if "mount" in checked:
        fields["mounts"] = tuple(Mount(*mount) for mount in checked["mount"])
    if "env" in checked:
        fields["env"] = _check("env", checks.variables, spec.env | checked["env"])
    return replace(spec, shape=_reshaped(spec.shape, checked), **fields)


def _reshaped(shape: Shape, checked: _Checked) -> Shape:
    """Return the shape with these options. A resource that they do not name keeps its amount."""
    gpus, models = checked.get("gpus", (shape.amounts.gpus // 1000, shape.gpu_models))
    gpu_mem = checked.get("gpu_mem", shape.gpu_mem if gpus else 0)
    if gpu_mem and not gpus:
        raise BadOption("gpu_mem", "gpu_mem says which GPUs will do; give their number as gpus too")
    amounts = Amounts(
        checked.get("cpus", shape.amounts.cpus), checked.get("mem", shape.amounts.mem), 1000 * gpus
    )
    merged = dict(shape.scalars) | checked.get("resource", {})
    scalars = tuple(sorted((name, amount) for name, amount in merged.items() if amount))
    if len(scalars) > checks.MAX_ENTRIES:
        raise BadOption("resource", f"resource: a job may have at most {checks.MAX_ENTRIES}")
    volumes = shape.volumes
    if "volume" in checked:
        volumes = tuple(Volume(name, path) for name, path in checked["volume"].items())
    return replace(
        shape,
        amounts=amounts,
        scalars=scalars,
        on=checked.get("on", shape.on),
        volumes=volumes,
        gpu_models=models,
        gpu_mem=gpu_mem,
    )


def _default_name(command: tuple[str, ...] | str, *, is_script: bool) -> str:
    """Return the name of the command's program.

    Everyone may see a job's name, so it has nothing of an argument or a variable, even where a
    whole command line was given as the program.
    """
    program = command if isinstance(command, str) else command[0]
    if not is_script:
        program = found[1] if (found := _PROGRAM.match(program)) else ""
    try:
        return checks.name(posixpath.basename(program))
    except ValueError:
        return "job"


def _is_array(checked: _Checked) -> bool:
    """Return whether its tasks are independent ones. Only one option may say what they are."""
    given = [name for name in ("array", "each", "grid", "nodes") if name in checked]
    if len(given) > 1:
        raise BadOption(given[1], f"{given[0]} and {given[1]} do not go together; give one")
    return bool(given) and "nodes" not in given


def _indexes(spec: JobSpec, array: list[range] | None) -> IndexSet:
    """Return the tasks' indexes. Lists and grids count from 1, and ranks and a lone task from 0."""
    if spec.items or spec.grid:
        return IndexSet((1, 1 + (len(spec.items) or sweeps.grid_size(spec))))
    if array is None:
        return IndexSet((0, spec.shape.width))
    singles = (range(index, index + 1) for part in array if part.step > 1 for index in part)
    return union([*(part for part in array if part.step == 1), *singles])


def _check_together(spec: JobSpec) -> None:
    """Refuse options that are each valid, but contradict one another."""
    _check_kind_of_job(spec)
    _check_stops_and_input(spec)
    _check_log_paths(spec)


def _check_kind_of_job(spec: JobSpec) -> None:
    shape, cwd = spec.shape, posixpath.normpath(spec.cwd or ".")
    if spec.check and not spec.ports:
        raise BadOption("check", "check needs a port to ask; add one, such as http")
    if spec.check_grace and not spec.check:
        raise BadOption("check_grace", "check_grace is the time to pass a check; give check too")
    if spec.until_rank is not None and not shape.nodes:
        raise BadOption("until_rank", "until_rank names a rank of a gang; give nodes too")
    if spec.until_rank is not None and spec.until_rank >= shape.nodes:
        ranks = f"the gang's ranks are 0 to {shape.nodes - 1}"
        raise BadOption("until_rank", f"until_rank {spec.until_rank}: {ranks}")
    if spec.service and spec.until_rank is not None:
        raise BadOption("until_rank", "a service restarts when any rank ends; leave out until_rank")
    if spec.service and spec.retries:
        raise BadOption("retries", "a service always restarts; leave out retries")
    if shape.nodes and spec.parallel:
        raise BadOption("parallel", "a gang's tasks all run at once; leave out parallel")
    if shape.nodes > 1 and shape.volumes:
        raise BadOption("volume", "a volume is on one agent, so a gang over several cannot use it")
    if spec.tty and (spec.is_array or shape.nodes > 1 or spec.service):
        raise BadOption(
            "tty", "a terminal can be attached only to a job with one attempt at a time"
        )
    if spec.send and cwd.partition("/")[0] in ("", ".."):
        raise BadOption("cwd", "with send, cwd must be a relative path within what is sent")
    if spec.cwd and not spec.send and not cwd.startswith("/"):
        raise BadOption("cwd", f"cwd {spec.cwd[:60]!r}: write an absolute path")


def _check_stops_and_input(spec: JobSpec) -> None:
    if spec.notice_lead and spec.seconds and spec.notice_lead >= spec.seconds:
        raise BadOption("notice", "the notice would come before the task has run; shorten its lead")
    if spec.notice_lead and not spec.seconds:
        raise BadOption("notice", "a notice's lead counts back from the time limit; give time too")
    if spec.service and spec.no_requeue:
        raise BadOption("no_requeue", "a service always restarts; leave out no_requeue")
    if spec.stdin and (spec.is_array or spec.shape.nodes > 1 or spec.service or spec.retries):
        raise BadOption("stdin", "input can be read only once, so it needs one task and no retries")
    if spec.stdin and spec.tty:
        raise BadOption("stdin", "a terminal already has the input; leave out stdin")


def _check_log_paths(spec: JobSpec) -> None:
    for option, pattern in (("output", spec.output), ("error", spec.error)):
        if pattern is None:
            continue
        if spec.tty:
            raise BadOption(option, f"a terminal takes the output; leave out {option}")
        if pattern.endswith("/"):
            raise BadOption(option, f"{option} names a directory; add a file's name")
        filling = dict.fromkeys(placeholders.PATH_KEYS, "x")
        paths = {placeholders.fill_path(pattern, filling | {"index": index}) for index in "01"}
        is_shared = len(set(map(posixpath.normpath, paths))) == 1 and pattern != "/dev/null"
        if is_shared and (spec.is_array or spec.shape.nodes > 1):
            raise BadOption(option, f"{option} needs {{index}}, or all tasks would write one file")

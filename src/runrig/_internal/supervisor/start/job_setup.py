"""What the first process of a job's task does for itself before its program runs."""

from __future__ import annotations

import os
import resource
from contextlib import suppress

from runrig._internal.jobs import job_layout
from runrig._internal.supervisor.linux.kernel import RLIMIT_NUMBERS
from runrig._internal.supervisor.linux.privileges import doing
from runrig._internal.supervisor.output import user_files
from runrig._internal.supervisor.start import programs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from runrig._internal.supervisor.messages import JobTaskSettings, StartContainer


def _usual_limits() -> dict[int, tuple[int, int]]:
    """Return the limits that the agent's start has changed, as they would otherwise be.

    Two are left out: the agent has raised that of open files, and the stack's is the submitter's.
    """
    limits = {}
    for which in set(RLIMIT_NUMBERS.values()) - {resource.RLIMIT_NOFILE, resource.RLIMIT_STACK}:
        soft, hard = resource.getrlimit(which)
        if soft != (usual := 0 if which == resource.RLIMIT_CORE else hard):
            limits[which] = usual, hard
    return limits


_LIMITS = _usual_limits()


def reset_inherited_limits() -> None:
    """Undo the soft limits and the niceness that the agent happened to be started with."""
    for which, limits in _LIMITS.items():
        with suppress(ValueError):  # The hard limit has been lowered since.
            resource.setrlimit(which, limits)
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)


def prepare_files(job: JobTaskSettings, script: tuple[str, bytes] | None) -> None:
    """Store the script, and make the user's own logs and results.

    It runs as the user, in the sandbox, and leaves the process with the job's umask.
    """
    os.umask(0o022)
    with doing(f"make {job_layout.METADATA} in the sandbox"):
        os.mkdir(job_layout.METADATA)
    if script:
        name, text = script
        with doing("store its script"):
            os.mkdir(job_layout.SCRIPTS)
            path = f"{job_layout.SCRIPTS}/{name}"
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
                file.write(text)
    os.umask(job.umask)
    user_files.prepare(job)


def check_program(order: StartContainer) -> None:
    """Raise `StartFailure` if the program cannot run. runc would report that as its exit."""
    programs.check_format(order.program, _find_program(order))


def execute(order: StartContainer) -> NoReturn:
    """Run the program, or raise a `StartFailure` that explains why it cannot run."""
    path = _find_program(order)
    if order.stack_limits:
        with doing("set the stack limit"):
            resource.setrlimit(resource.RLIMIT_STACK, order.stack_limits)
    with doing(f"run {order.program[:200]!r}"):
        try:
            os.execve(path, order.arguments, order.environment)
        except OSError as error:
            programs.explain(order.program, path, error)


def _find_program(order: StartContainer) -> str:
    program, search_path = order.program, order.environment.get("PATH", os.defpath)
    with doing(f"run {program[:200]!r}"):
        if order.script:
            programs.check_script(*order.script, search_path)
        path = programs.find(program, search_path)
        programs.check_start(program, path, search_path)
    return path

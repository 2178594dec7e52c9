"""What the launch of a job's task has that others lack: its script, variables and limits."""

import os
import resource

from runrig._internal.agent.isolators.interface import Launch
from runrig._internal.jobs import job_layout
from runrig._internal.supervisor.messages import Bind
from runrig._internal.supervisor.start.programs import interpreter_line
from runrig.wire import mesos

_USUAL_UMASK = 0o022
_USUAL_STACK_BYTES = 8 * 2**20
_LONGEST_NAME_BYTES = 255


def settle(launch: Launch, job: mesos.JobInfo) -> None:
    """Set the task's variables and its script's command line, with paths as it will see them.

    It is called again if the task gets an image.
    """
    sandbox = launch.inner_sandbox
    launch.environment["RUNRIG_DONE"] = f"{sandbox}/{job_layout.DONE}"
    if job.inputs:
        launch.environment["RUNRIG_IN"] = f"{sandbox}/{job_layout.INPUTS}"
    if job.results_path and launch.has_image:
        inner = launch.environment["RUNRIG_OUT"] = f"{sandbox}/{job_layout.RESULTS}"
        launch.require_runc().binds.append(Bind(job.results_path, inner, chosen_by_task=True))
    elif job.results_path:
        launch.environment["RUNRIG_OUT"] = job.results_path
    if job.script is not None:  # Its interpreter is run, since the sandbox may be noexec.
        words = interpreter_line(job.script) or ["/bin/sh"]
        path = f"{sandbox}/{job_layout.SCRIPTS}/{script_name(launch)}"
        launch.program, launch.arguments = words[0], (*words, path, *launch.command.arguments[1:])


def umask_of(job: mesos.JobInfo) -> int:
    return _USUAL_UMASK if job.umask is None else job.umask & 0o777


def stack_limits(job: mesos.JobInfo) -> tuple[int, int]:
    """Return the task's soft and hard limit of the stack. A negative one is unlimited."""
    asked = _USUAL_STACK_BYTES if job.stack_limit is None else job.stack_limit
    hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
    return hard if asked < 0 or 0 <= hard < asked else asked, hard


def script_name(launch: Launch) -> str:
    """Return the name under which the task's script is stored in its sandbox."""
    name = os.path.basename(next(iter(launch.command.arguments), ""))
    is_legal = name not in ("", ".", "..", "-") and len(os.fsencode(name)) <= _LONGEST_NAME_BYTES
    return name if is_legal else "script"

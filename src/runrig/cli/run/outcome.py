"""From a task's last status to an exit code."""

import re
import signal

from runrig.cli.arguments import CommandError
from runrig.wire import mesos

TIME_LIMIT = 124
SIGNALLED = 128


def exit_code(status: mesos.TaskStatus) -> int:
    """Raises CommandError unless the command ended by itself."""
    message = (status.message or "").removesuffix(" (core dumped)")
    if status.state == "TASK_FINISHED":
        return 0
    if status.reason == "REASON_MAX_COMPLETION_TIME_REACHED":
        raise CommandError("the task was ended at its --time limit", TIME_LIMIT)
    if exited := re.fullmatch(r"Command exited with status (\d+)", message):
        return int(exited[1])
    for number in signal.valid_signals():
        if message == f"Command terminated with signal {signal.strsignal(number) or number}":
            return SIGNALLED + number
    raise CommandError(f"the task ended as {status.state}: {message}")

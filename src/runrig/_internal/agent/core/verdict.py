"""What the exit of a job's task counts as, given what the task had been told by then."""

import os
import signal
from collections.abc import Sequence

from runrig._internal.agent.core.saved import Notice, Outcome
from runrig._internal.agent.core.statuses import Ending

_SHELL_OFFSET = 128  # A shell exits with this much more than the signal that ended its command.
_UNRECORDED = Ending(message="Its agent told it to stop, and restarted before it could record why")


def cause_of_exit(
    outcome: Outcome,
    exited_at: float,
    kill: tuple[Ending, float] | None,
    notices: Sequence[Notice],
    notice_signal: int | None,
) -> tuple[Ending | None, bool]:
    """The stop that the exit counts as, if any; and otherwise whether it is a success.

    `kill` comes with the time of its signal. `notices` are those that were sent, in order.
    """
    standing = [notice.ending for notice in _standing(notices, exited_at)]
    if not standing and outcome.noticed_at:
        standing = _standing_since(outcome.noticed_at, notices, exited_at)
    ours = {notice_signal} if standing else set()
    stop = standing[-1] if standing else None
    if outcome.was_terminated or (kill and kill[1] <= exited_at):
        stop = kill[0] if kill else _UNRECORDED
        ours |= {signal.SIGTERM, signal.SIGKILL}
    if stop and not (outcome.is_done and outcome.wait_status is not None):
        return stop, False
    return None, outcome.wait_status == 0 or _signal_behind(outcome.wait_status) in ours


def _standing(notices: Sequence[Notice], time: float) -> list[Notice]:
    return [notice for notice in notices if notice.since <= time and notice.stands_at(time)]


def _standing_since(noticed_at: float, notices: Sequence[Notice], time: float) -> list[Ending]:
    """However late the supervisor sent a notice, it has the whole of its time from then."""
    if not (heard := _standing(notices, noticed_at)):
        return [_UNRECORDED]
    return [each.ending for each in heard if each.stands_at(each.since + time - noticed_at)]


def _signal_behind(wait_status: int | None) -> int:
    if wait_status is None:
        return 0
    if os.WIFSIGNALED(wait_status):
        return os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status) - _SHELL_OFFSET

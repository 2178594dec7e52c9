"""The notices of a job's task, and what its exit counts as, given what it had been told.

Times are Unix times, since they are stored, and compared with the time of the task's exit.
"""

import os
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from runrig._internal.agent.core.statuses import KillCause
from runrig._internal.agent.core.stored_state import JobNotice, Termination

_MOST_KEPT = 8  # An exit is reported late, so one that has lapsed may still explain it.
_SHELL_OFFSET = 128  # A shell exits with this much more than the signal that ended its command.
_UNRECORDED = KillCause(
    message="Its agent told it to stop, and restarted before it could record why"
)


class Notices:
    """The notices of one task, of which each cause has one standing at a time.

    A notice is first wanted, then due while it is being checkpointed, and then sent.
    """

    def __init__(self, stored: tuple[JobNotice, ...] = ()) -> None:
        self.all = list(stored)
        # The agent may have crashed before or after their signal, so they count and are repeated.
        self._in_doubt = {notice.kill_cause for notice in stored if notice.stage == "due"}

    @property
    def given(self) -> list[JobNotice]:
        """The notices that may have reached the task, in order."""
        given = (n for n in self.all if n.stage == "sent" or n.kill_cause in self._in_doubt)
        return sorted(given, key=lambda notice: notice.since)

    def request(self, kill_cause: KillCause, until: float | None, now: float) -> bool:
        """Want a notice, and return whether it is new. A repeat can only make one stand longer."""
        for index, notice in enumerate(self.all):
            if notice.kill_cause == kill_cause and notice.stands_at(now):
                if notice.until is not None and (until is None or until > notice.until):
                    self.all[index] = replace(notice, until=until)
                return False
        if len(self.all) >= _MOST_KEPT:
            self.all.remove(next(notice for notice in self.all if not notice.stands_at(now)))
        self.all.append(JobNotice(kill_cause, now, until))
        return True

    def shorten(self, kill_cause: KillCause, until: float) -> None:
        """End a withdrawn notice by `until`. One that stands for good has a kill behind it."""
        self.all = [
            replace(notice, until=min(notice.until, until))
            if notice.kill_cause == kill_cause and notice.until is not None
            else notice
            for notice in self.all
        ]

    def withdraw(self, kill_cause: KillCause, until: float) -> None:
        """End a notice that stood for good by `until`, since its kill has been called off."""
        self.all = [
            replace(notice, until=until)
            if notice.kill_cause == kill_cause and notice.until is None
            else notice
            for notice in self.all
        ]

    def make_due(self, now: float) -> bool:
        """Make the wanted notices due, and return whether any is due.

        What lapsed before the task could take it is dropped.
        """
        self.all = [
            _moved(notice, now, "due") if notice.stage == "wanted" else notice
            for notice in self.all
            if notice.stage != "wanted" or notice.stands_at(now)
        ]
        return any(notice.stage == "due" for notice in self.all)

    def mark_sent(self, now: float) -> list[JobNotice]:
        """Mark the due notices as sent, and return them."""
        due = [index for index, notice in enumerate(self.all) if notice.stage == "due"]
        for index in due:
            notice = self.all[index]
            since = notice.since if notice.kill_cause in self._in_doubt else now
            self.all[index] = replace(_moved(notice, now, "sent"), since=since)
        self._in_doubt.clear()
        return [self.all[index] for index in due]

    def prolong(self, paused_at: float, seconds: float) -> None:
        """Extend the notices by the length of a pause, in which the task could not act on them."""
        self.all = [
            replace(notice, until=notice.until + seconds)
            if notice.until is not None and notice.stage != "wanted" and notice.stands_at(paused_at)
            else notice
            for notice in self.all
        ]


def _moved(notice: JobNotice, now: float, stage: str) -> JobNotice:
    """Return a notice at its next stage, from `now`. It stands as long as asked, however late."""
    until = None if notice.until is None else notice.until + max(now - notice.since, 0)
    return replace(notice, since=now, until=until, stage=stage)


def classify_exit(
    termination: Termination,
    exited_at: float,
    kill: tuple[KillCause, float] | None,
    notices: Sequence[JobNotice],
    notice_signal: int | None,
) -> tuple[KillCause | None, bool]:
    """Return the kill that an exit counts as, if any; and otherwise whether it is a success.

    An exit after SIGTERM, or while a notice stands, counts as that kill unless the task made
    $RUNRIG_DONE. `kill` comes with the time of its signal, and `notices` are those that were sent,
    in order.
    """
    standing = [notice.kill_cause for notice in _standing(notices, exited_at)]
    if not standing and termination.noticed_at:
        standing = _standing_since(termination.noticed_at, notices, exited_at)
    ours = {notice_signal} if standing else set()
    stop = standing[-1] if standing else None
    if termination.was_terminated or (kill and kill[1] <= exited_at):
        stop = kill[0] if kill else _UNRECORDED
        ours |= {signal.SIGTERM, signal.SIGKILL}
    if stop and not (termination.is_done and termination.wait_status is not None):
        return stop, False
    return None, termination.wait_status == 0 or _signal_behind(termination.wait_status) in ours


def _standing(notices: Sequence[JobNotice], time: float) -> list[JobNotice]:
    return [notice for notice in notices if notice.since <= time and notice.stands_at(time)]


def _standing_since(
    noticed_at: float, notices: Sequence[JobNotice], time: float
) -> list[KillCause]:
    """Return the causes of the notices that stand, counting from when the supervisor sent them.

    However late that was, a notice has the whole of its time from then.
    """
    if not (heard := _standing(notices, noticed_at)):
        return [_UNRECORDED]
    return [each.kill_cause for each in heard if each.stands_at(each.since + time - noticed_at)]


def _signal_behind(wait_status: int | None) -> int:
    """Return the signal that ended a process, or that ended the command of a shell."""
    if wait_status is None:
        return 0
    if os.WIFSIGNALED(wait_status):
        return os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status) - _SHELL_OFFSET

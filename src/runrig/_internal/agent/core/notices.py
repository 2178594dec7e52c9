"""The notices of a job's task: which are to be signalled, and for how long each stands.

Times are Unix times, since they are stored, and compared with the time of the task's exit.
"""

from msgspec.structs import replace

from runrig._internal.agent.core.saved import Notice
from runrig._internal.agent.core.statuses import Ending

_MOST_KEPT = 8  # An exit is reported late, so one that has lapsed may still explain it.


class Notices:
    """Each cause has one at a time. It is wanted, then due while it is stored, and then sent."""

    def __init__(self, stored: tuple[Notice, ...] = ()) -> None:
        self.all = list(stored)
        # The agent may have crashed before or after their signal, so they count and are repeated.
        self._in_doubt = {notice.ending for notice in stored if notice.stage == "due"}

    @property
    def given(self) -> list[Notice]:
        """Those that may have reached the task, in order."""
        given = (n for n in self.all if n.stage == "sent" or n.ending in self._in_doubt)
        return sorted(given, key=lambda notice: notice.since)

    def ask(self, ending: Ending, until: float | None, now: float) -> bool:
        """Return whether it is a new notice. A repeat can only make one stand longer."""
        for place, notice in enumerate(self.all):
            if notice.ending == ending and notice.stands_at(now):
                if notice.until is not None and (until is None or until > notice.until):
                    self.all[place] = replace(notice, until=until)
                return False
        if len(self.all) >= _MOST_KEPT:
            self.all.remove(next(notice for notice in self.all if not notice.stands_at(now)))
        self.all.append(Notice(ending, now, until))
        return True

    def shorten(self, ending: Ending, until: float) -> None:
        """Its cause is withdrawn. One that was to stand for good has a kill behind it."""
        self.all = [
            replace(notice, until=min(notice.until, until))
            if notice.ending == ending and notice.until is not None
            else notice
            for notice in self.all
        ]

    def make_due(self, now: float) -> bool:
        """Return whether a signal is due. What lapsed before the task could hear it is dropped."""
        self.all = [
            _moved(notice, now, "due") if notice.stage == "wanted" else notice
            for notice in self.all
            if notice.stage != "wanted" or notice.stands_at(now)
        ]
        return any(notice.stage == "due" for notice in self.all)

    def mark_sent(self, now: float) -> list[Notice]:
        """Return those that were due."""
        due = [place for place, notice in enumerate(self.all) if notice.stage == "due"]
        for place in due:
            notice = self.all[place]
            since = notice.since if notice.ending in self._in_doubt else now
            self.all[place] = replace(_moved(notice, now, "sent"), since=since)
        self._in_doubt.clear()
        return [self.all[place] for place in due]

    def prolong(self, paused_at: float, seconds: float) -> None:
        """A task cannot act on a notice while it is paused."""
        self.all = [
            replace(notice, until=notice.until + seconds)
            if notice.until is not None and notice.stage != "wanted" and notice.stands_at(paused_at)
            else notice
            for notice in self.all
        ]


def _moved(notice: Notice, now: float, stage: str) -> Notice:
    """However late its signal is, it stands for as long as was asked."""
    until = None if notice.until is None else notice.until + max(now - notice.since, 0)
    return replace(notice, since=now, until=until, stage=stage)

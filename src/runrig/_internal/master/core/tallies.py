"""What the core counts for the metrics and the page. No decision depends on it."""

from collections import defaultdict, deque
from typing import NamedTuple

from runrig._internal.base.histogram import LONG, Histogram
from runrig._internal.resources import Quantities
from runrig.wire import mesos

_KILLS_KEPT = 200
_LOST_HOSTS_KEPT = 1000


class FrameworkTally:
    __slots__ = ("calls", "events", "offers", "operations", "task_states")

    def __init__(self) -> None:
        self.calls: defaultdict[str | None, int] = defaultdict(int)
        self.events: defaultdict[str | None, int] = defaultdict(int)
        self.operations: defaultdict[str | None, int] = defaultdict(int)
        self.offers = dict.fromkeys(("sent", "accepted", "declined", "rescinded"), 0)
        self.task_states: defaultdict[str, int] = defaultdict(int)  # Now, or ever if it is final.


class Kill(NamedTuple):
    at: float
    task: mesos.Task
    framework: mesos.FrameworkInfo
    role: str
    claimant: str
    held: Quantities
    seconds_run: float


class Tallies:
    def __init__(self) -> None:
        self.offers_sent = 0
        self.offer_answers = Histogram(LONG)
        self.kills: deque[Kill] = deque(maxlen=_KILLS_KEPT)
        self.work_lost: defaultdict[str, float] = defaultdict(float)  # Amount times seconds.
        self.lost_hosts: dict[str, str] = {}  # The names of removed agents, by id.

    def note_lost(self, agent_id: str, hostname: str) -> None:
        self.lost_hosts[agent_id] = hostname
        if len(self.lost_hosts) > _LOST_HOSTS_KEPT:
            del self.lost_hosts[next(iter(self.lost_hosts))]

    def note_kill(self, kill: Kill) -> None:
        self.kills.append(kill)
        for name, amount in kill.held.items():
            self.work_lost[name] += amount / 1000 * kill.seconds_run

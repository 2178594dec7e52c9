"""What the core counts for the metrics and the page. No decision depends on it."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

from runrig._internal.base.histogram import LONG, Histogram
from runrig._internal.resources import Quantities
from runrig.wire import mesos

_PREEMPTED_TASKS_KEPT = 200
_REMOVED_HOSTS_KEPT = 1000


class FrameworkStats:
    """One framework's counts, each by the type of the thing counted."""

    __slots__ = ("calls", "events", "offers", "operations", "task_states")

    def __init__(self) -> None:
        self.calls: defaultdict[str | None, int] = defaultdict(int)
        self.events: defaultdict[str | None, int] = defaultdict(int)
        self.operations: defaultdict[str | None, int] = defaultdict(int)
        self.offers = dict.fromkeys(("sent", "accepted", "declined", "rescinded"), 0)
        self.task_states: defaultdict[str, int] = defaultdict(int)  # Now, or ever if it is final.


class PreemptedTask(NamedTuple):
    """A record of a task that was killed to make room for the role `claimant`."""

    at: float
    task: mesos.Task
    framework: mesos.FrameworkInfo
    role: str
    claimant: str
    held: Quantities
    seconds_run: float


class ClusterStats:
    """The counts for the whole cluster, since this master began to lead."""

    def __init__(self) -> None:
        self.counters: Counter[str] = Counter()  # Under the names of Mesos's metrics.
        self.task_states: defaultdict[str, int] = defaultdict(int)  # Now, or ever if it is final.
        self.offers_sent = 0
        self.offer_answers = Histogram(LONG)
        self.preempted: deque[PreemptedTask] = deque(maxlen=_PREEMPTED_TASKS_KEPT)
        self.work_lost: defaultdict[str, float] = defaultdict(float)  # Amount times seconds.
        self.removed_hosts: dict[str, str] = {}  # The names of removed agents, by id.

    def note_removed(self, agent_id: str, hostname: str) -> None:
        self.removed_hosts[agent_id] = hostname
        if len(self.removed_hosts) > _REMOVED_HOSTS_KEPT:
            del self.removed_hosts[next(iter(self.removed_hosts))]

    def note_preempted(self, task: PreemptedTask) -> None:
        self.counters["tasks_preempted"] += 1
        self.preempted.append(task)
        for name, amount in task.held.items():
            self.work_lost[name] += amount / 1000 * task.seconds_run

"""What every part of the core needs: the settings, the time, timers, and ways to have an effect."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVarTuple

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.base.errors import ErrorCode, Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.master.core.effects import Answer, Batch, Commit, Outbox, SchedulerSession
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.core.state.framework_messages import status_event
from runrig._internal.master.core.state.records import Agent, Framework
from runrig._internal.master.core.state.stats import ClusterStats
from runrig._internal.net.link import messages
from runrig._internal.store.interface import Writes
from runrig.wire import master, mesos
from runrig.wire.scheduler import Event

RETRY_SECONDS = 5.0  # After a failed write that no caller is waiting for.

_Arguments = TypeVarTuple("_Arguments")
_log = Logger(__name__)


def ignore_answer(_: Refusal | None) -> None:
    """The `Answer` of a change that nobody waits for."""


class Timers:
    """Calls to be made later. A function has at most one timer for the same arguments."""

    def __init__(self) -> None:
        self._deadlines: Deadlines[tuple[Any, ...]] = Deadlines()

    def set(
        self, when: float, function: Callable[[*_Arguments], None], *arguments: *_Arguments
    ) -> None:
        self._deadlines.set((function, *arguments), when)

    def cancel(self, function: Callable[[*_Arguments], None], *arguments: *_Arguments) -> None:
        self._deadlines.cancel((function, *arguments))

    def is_set(self, function: Callable[[*_Arguments], None], *arguments: *_Arguments) -> bool:
        return (function, *arguments) in self._deadlines

    def earliest(self) -> float:
        return self._deadlines.earliest()

    def run_due(self, now: float, most: int) -> None:
        """Make up to `most` of the calls that are due."""
        for function, *arguments in itertools.islice(self._deadlines.pop_due(now), most):
            function(*arguments)


class Context:
    """The services that all owners share. It knows nothing of who is in the cluster."""

    def __init__(self, settings: MasterSettings, info: mesos.MasterInfo, now: float) -> None:
        self.settings = settings
        self.info = info
        self.now = self.started_at = now  # In seconds since the epoch.
        self.timers = Timers()
        self.stats = ClusterStats()
        self.outbox = Outbox()
        # Operator events, not yet filtered for their readers. None while nobody subscribes.
        self.announcements: list[master.Event] | None = None
        self._serials: Counter[str] = Counter()

    def next_serial(self, series: str) -> int:
        """Return the next number of a series, from 0 up."""
        self._serials[series] += 1
        return self._serials[series] - 1

    def commit(self, writes: Writes, apply: Callable[[], None], answer: Answer) -> None:
        """Write to the registry, then call `apply` and `answer`. A failed write changes nothing.

        Other events happen meanwhile, so `apply` must look again at whatever it relies on.
        """

        def done(failure: str | None) -> None:
            if failure is not None:
                _log.error("Refusing a change: {}", failure)
                answer(Refusal(f"The change was not made: {failure}", ErrorCode.UNAVAILABLE))
                return
            try:
                apply()
            except Exception:  # Our mistake, but an unanswered change holds up every later one.
                answer(internal_error())
                raise
            answer(None)

        self.outbox.commits.append(Commit(writes, done))

    def order(self, agent: Agent, message: messages.ToAgent) -> None:
        """Send a message to an agent, if it is connected."""
        if agent.link is not None:
            self.outbox.orders[agent.link].append(message)

    def tell(self, framework: Framework, event: Event | Batch) -> None:
        """Send an event to a framework, if it is connected."""
        if framework.session is not None:
            self.outbox.events[framework.session].append(event)
            if isinstance(event, Batch):
                framework.stats.events["UPDATE"] += len(event.items)
            else:
                framework.stats.events[event.type] += 1

    def tell_status(self, framework: Framework, status: mesos.TaskStatus) -> None:
        self.tell(framework, status_event(framework, status))

    def tell_operation_status(self, framework: Framework, status: mesos.OperationStatus) -> None:
        update = Event.UpdateOperationStatus(status)
        self.tell(framework, Event(type="UPDATE_OPERATION_STATUS", update_operation_status=update))

    def reject(self, session: SchedulerSession, refusal: Refusal) -> None:
        """End a session with an ERROR event."""
        self.outbox.events[session].append(Event(type="ERROR", error=Event.Error(str(refusal))))
        self.outbox.closed_sessions.append((session, refusal))

    def announce(self, event: Callable[[], master.Event]) -> None:
        """Make and publish an operator event, if anyone subscribes to them."""
        if self.announcements is not None:
            self.announcements.append(event())


def internal_error() -> Refusal:
    """Return the answer to a change that failed through a bug in the master."""
    text = "The master failed to apply the change; its log has the cause"
    return Refusal(text, ErrorCode.INTERNAL)

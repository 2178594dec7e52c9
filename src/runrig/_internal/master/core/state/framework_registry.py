"""A framework's life: one record, one state, and one table of the moves between states.

    RECOVERED --> CONNECTED <--> DISCONNECTED --> REMOVED

A framework starts as RECOVERED, whether the disk, an agent or its own SUBSCRIBE first tells of it.
A subscription that replaces another, and a teardown, both pass through DISCONNECTED. Every change
of state goes through `FrameworkRegistry._move`, which raises for a move that is not in `_MOVES`.
`frameworks.subscriptions` decides on the moves, and sees to what follows from them.
"""

from collections import OrderedDict, deque
from collections.abc import Mapping

from runrig._internal.master.core.effects import SchedulerSession
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import (
    Framework,
    FrameworkState,
    capabilities_of,
    owner_of,
)
from runrig._internal.master.core.state.registry import Changeset, StoredFramework
from runrig.wire import mesos

MAX_REMOVED_FRAMEWORKS = 100_000

_MOVES: Mapping[FrameworkState, set[FrameworkState]] = {
    FrameworkState.RECOVERED: {
        FrameworkState.CONNECTED,
        FrameworkState.DISCONNECTED,  # It subscribed, and hung up before that was on disk.
        FrameworkState.REMOVED,
    },
    FrameworkState.CONNECTED: {FrameworkState.DISCONNECTED},
    FrameworkState.DISCONNECTED: {FrameworkState.CONNECTED, FrameworkState.REMOVED},
    FrameworkState.REMOVED: set(),
}


class FrameworkRegistry:
    """Every framework that the master knows of. Its indexes are for others to read."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.registered: dict[str, Framework] = {}  # All that are not REMOVED.
        # The latest that are REMOVED, to be shown.
        self.completed: deque[Framework] = deque(maxlen=context.settings.max_completed_frameworks)
        self.removed_ids: OrderedDict[str, float] = OrderedDict()  # Never to be used again.
        # The open sessions. Each has None until its subscription is on disk.
        self.by_session: dict[SchedulerSession, Framework | None] = {}

    def recover(self, stored: Mapping[str, bytes]) -> list[StoredFramework]:
        """Load the removed ids, and return the frameworks that are to be added.

        A write that crossed with a removal leaves both records, and the removal stands.
        """
        self.removed_ids.update(registry.REMOVED_FRAMEWORKS.read_oldest_first(stored))
        found = registry.FRAMEWORKS.read(stored)
        return [each for name, each in found.items() if name not in self.removed_ids]

    def stored_form(
        self, info: mesos.FrameworkInfo, local_user: str | None, by_operator: bool
    ) -> StoredFramework:
        """Return what the disk is to hold of a framework, new or known, that has this info."""
        assert info.id
        known = self.registered.get(info.id.value)
        registered_at = known.registered_at if known else self._context.now
        has_requested = bool(known and known.has_requested)
        return StoredFramework(info, registered_at, has_requested, local_user, by_operator)

    def add(self, stored: StoredFramework) -> Framework:
        """Make the record of a framework, as RECOVERED."""
        assert stored.info.id
        framework = self.registered[stored.info.id.value] = Framework(
            stored.info.id.value,
            stored.info,
            stored.registered_at,
            deque(maxlen=self._context.settings.max_completed_tasks_per_framework),
            capabilities_of(stored.info),
            has_requested=stored.has_requested,
            local_user=stored.local_user,
            by_operator=stored.by_operator,
            owner=owner_of(stored.info, stored.local_user),
        )
        return framework

    def open_session(self, session: SchedulerSession) -> None:
        self.by_session[session] = None

    def forget_session(self, session: SchedulerSession) -> None:
        """Drop a session to which no framework is connected."""
        self.by_session.pop(session, None)

    def connect(self, framework: Framework, session: SchedulerSession) -> None:
        """Move a framework to CONNECTED, or to DISCONNECTED if the session has closed meanwhile."""
        if session in self.by_session:
            self._move(framework, FrameworkState.CONNECTED)
            framework.session, self.by_session[session] = session, framework
        elif framework.state is not FrameworkState.DISCONNECTED:
            self._move(framework, FrameworkState.DISCONNECTED)
        framework.reregistered_at = self._context.now

    def disconnect(self, framework: Framework) -> None:
        """Move a framework to DISCONNECTED."""
        assert framework.session is not None
        self._move(framework, FrameworkState.DISCONNECTED)
        del self.by_session[framework.session]
        framework.session = None

    def removal_writes(self, framework: Framework) -> Changeset:
        """Return the writes that must precede `remove`. At the limit, the oldest id is dropped."""
        writes = registry.FRAMEWORKS.delete(framework.id)
        for oldest in registry.to_evict(self.removed_ids, MAX_REMOVED_FRAMEWORKS):
            del self.removed_ids[oldest]
            writes |= registry.REMOVED_FRAMEWORKS.delete(oldest)
        return writes | registry.REMOVED_FRAMEWORKS.put(framework.id, self._context.now)

    def remove(self, framework: Framework) -> None:
        """Move a framework to REMOVED."""
        self._move(framework, FrameworkState.REMOVED)
        framework.removed_at = self.removed_ids[framework.id] = self._context.now
        del self.registered[framework.id]
        self.completed.append(framework)

    def _move(self, framework: Framework, state: FrameworkState) -> None:
        if state not in _MOVES[framework.state]:
            raise AssertionError(
                f"framework {framework.id} cannot go from {framework.state.name} to {state.name}"
            )
        framework.state = state

"""Filters: what frameworks have asked not to be offered again for a while, as in Mesos."""

from collections.abc import Iterable, Iterator

from runrig._internal.base.deadlines import Deadlines
from runrig._internal.scheduling.model import AgentLedger, Filter, FrameworkRole
from runrig.wire import mesos

DEFAULT_SECONDS = 5.0
LONGEST_SECONDS = 365 * 86400.0


def refusal_seconds(filters: mesos.Filters | None) -> float:
    """Return how long a call's filters last. A missing, negative or NaN time means the default."""
    seconds = filters.refuse_seconds if filters else None
    if seconds is not None and seconds >= 0:
        return min(seconds, LONGEST_SECONDS)
    return DEFAULT_SECONDS


class Filters:
    """Adds and ends the entries of each `FrameworkRole.filters`, and keeps their deadlines."""

    def __init__(self) -> None:
        self._expiries: Deadlines[Filter] = Deadlines()
        self._framework_roles: dict[AgentLedger, dict[FrameworkRole, None]] = {}

    def add(self, added: Filter) -> None:
        """Add a filter in place of those that it makes needless, or each ACCEPT would leave one."""
        kept = [added]
        for earlier in added.framework_role.filters.get(added.agent, ()):
            if earlier.until <= added.until and added.resources.contains(earlier.resources):
                self._expiries.cancel(earlier)
            else:
                kept.append(earlier)
        added.framework_role.filters[added.agent] = kept
        self._framework_roles.setdefault(added.agent, {})[added.framework_role] = None
        self._expiries.set(added, added.until)

    def clear(
        self, framework_role: FrameworkRole, agents: Iterable[AgentLedger]
    ) -> list[AgentLedger]:
        """End its filters on these agents. Return the agents on which there were any."""
        cleared = [agent for agent in dict.fromkeys(agents) if agent in framework_role.filters]
        for agent in cleared:
            for gone in framework_role.filters[agent]:
                self._expiries.cancel(gone)
            self._unlink(framework_role, agent)
        return cleared

    def clear_agent(self, agent: AgentLedger) -> None:
        """End every framework's filters on the agent."""
        for framework_role in list(self._framework_roles.get(agent, ())):
            self.clear(framework_role, [agent])

    def next_expiry(self) -> float:
        return self._expiries.earliest()

    def expire(self, now: float) -> Iterator[Filter]:
        """End and yield the filters whose time is up."""
        for gone in self._expiries.pop_due(now):
            remaining = gone.framework_role.filters[gone.agent]
            remaining.remove(gone)
            if not remaining:
                self._unlink(gone.framework_role, gone.agent)
            yield gone

    def _unlink(self, framework_role: FrameworkRole, agent: AgentLedger) -> None:
        del framework_role.filters[agent], self._framework_roles[agent][framework_role]
        if not self._framework_roles[agent]:
            del self._framework_roles[agent]

"""The one entrance to the master's core.

A shell drives it in a loop: `set_time`, then any events, then `tick`, then `take_effects`, which
it carries out; and again at `next_deadline`. The server's shell is `master.runtime`, and the
simulators and tests have their own.

An event comes with the `Caller` that the transport authenticated. All that follows from who that
is, and every other rule, lies behind these methods, so a transport can only decode and encode.
"""

from collections.abc import Callable, Collection, Mapping

from runrig._internal.auth.acls import Action, Caller
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.effects import (
    Answer,
    ClusterChanges,
    Commit,
    OperatorSession,
    Outbox,
    SchedulerSession,
)
from runrig._internal.master.core.frameworks.calls import checked_subscribe
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.core.validation import check_role
from runrig._internal.master.core.views import AuthorizedCluster, ClusterView
from runrig._internal.net.link import messages
from runrig.wire import master, mesos, scheduler


class Master:
    """A leading master, without its clock, sockets and disk. It starts from the registry."""

    def __init__(
        self,
        settings: MasterSettings,
        info: mesos.MasterInfo,
        records: Mapping[str, bytes],
        now: float,
    ) -> None:
        self._cluster = Cluster(settings, info, now)
        self._context = self._cluster.context
        self._watchers: dict[OperatorSession, Caller] = {}
        # The whole state, for what shows no one's own data, such as the metrics.
        self.cluster = ClusterView(self._cluster, self._watchers)
        # `Outbox.deliver` calls each with what has changed, before it sends any event.
        self.change_listeners: list[Callable[[ClusterChanges], None]] = []
        self._cluster.recover(records)

    # Time and effects

    @property
    def now(self) -> float:
        return self._context.now

    def set_time(self, now: float) -> None:
        """Move the clock forward, in seconds since the epoch. Timers run only in `tick`."""
        self._context.now = now
        self._cluster.meter.set_time(now)

    def tick(self) -> None:
        """Run timers, make offers and preempt. Call after a batch of events, and when due."""
        self._cluster.tick()

    def next_deadline(self) -> float:
        """Return when `tick` is next due, if no event comes first."""
        return self._cluster.next_deadline()

    def take_effects(self) -> Outbox:
        """Return the effects of all events since the last call, for the shell to carry out."""
        self._route_announcements()
        outbox, self._context.outbox = self._context.outbox, Outbox()
        outbox.change_listeners = self.change_listeners
        return outbox

    def commit_done(self, commit: Commit, failure: str | None) -> None:
        """Report that a commit is durable, or why it certainly is not."""
        commit.done(failure)

    def usage_checkpoint(self) -> Commit | None:
        """Return any commit that must be made with or before the job queue's next.

        Once the queue has stored a task's end, the agent is free to forget the task.
        """
        return self._cluster.charges.checkpoint_if_news()

    # Schedulers

    def subscribe(self, session: SchedulerSession, caller: Caller, call: scheduler.Call) -> None:
        """Handle a SUBSCRIBE. The session gets SUBSCRIBED, or else ERROR and is closed."""
        self._cluster.scheduler_calls.subscribe(session, caller, call)

    def check_subscribe(self, caller: Caller, call: scheduler.Call) -> None:
        """Raise `Refusal` for a SUBSCRIBE that is malformed, or names another's principal.

        A transport may so refuse it before it opens a session. `subscribe` checks again.
        """
        checked_subscribe(caller, call)

    def scheduler_call(
        self, session: SchedulerSession | None, caller: Caller, call: scheduler.Call, answer: Answer
    ) -> None:
        """Handle any other call, and answer it: at once, or when its change is on disk.

        `session` is the one that the call came in or names, or None if there is no such session.
        """
        self._cluster.scheduler_calls.handle(session, caller, call, answer)

    def session_closed(self, session: SchedulerSession) -> None:
        """Report that a session has ended, whichever side ended it."""
        self._cluster.subscriptions.session_closed(session)

    def authorize(self, caller: Caller, action: Action, target: str) -> None:
        """Raise `Refusal` unless the caller has a right that the job queue is to use for them.

        To submit in a role takes "register_frameworks", and the role must also be in --roles.
        """
        if action == "register_frameworks":
            check_role(self._context.settings, target)
        caller.require(action, target)

    # Operators and readers

    def operator_call(self, caller: Caller, call: master.Call, answer: Answer) -> None:
        """Handle a call that changes something, and answer it once the change is durable."""
        self._cluster.operator_calls.handle(caller, call, answer)

    def view(self, caller: Caller) -> AuthorizedCluster:
        """Return the state as the caller may see it, for one answer."""
        return AuthorizedCluster(self.cluster, caller)

    def watch(self, session: OperatorSession, caller: Caller) -> None:
        """Send the session those operator events from now on that the caller may see.

        Beyond --max_operator_event_stream_subscribers, the oldest session is closed.
        """
        self._route_announcements()
        self._watchers[session] = caller
        self._context.announcements = []
        if len(self._watchers) > self._context.settings.max_operator_event_stream_subscribers:
            oldest = next(iter(self._watchers))
            self.unwatch(oldest)
            self._context.outbox.closed_sessions.append((oldest, None))

    def unwatch(self, session: OperatorSession) -> None:
        self._watchers.pop(session, None)
        if not self._watchers:
            self._context.announcements = None

    def _route_announcements(self) -> None:
        """Put the new operator events in the outbox, filtered once for each principal."""
        if not (events := self._context.announcements):
            return
        self._context.announcements = []
        by_principal: dict[str | None, list[OperatorSession]] = {}
        for session, caller in self._watchers.items():
            by_principal.setdefault(caller.principal, []).append(session)
        for sessions in by_principal.values():
            shown = self.view(self._watchers[sessions[0]]).events(events)
            self._context.outbox.operator_events += [(session, shown) for session in sessions]

    # Agents

    def link_opened(self, caller: Caller) -> int:
        """Return the number of a new link from an agent, or raise `Refusal`."""
        return self._cluster.links.opened(caller)

    def agent_messages(self, link: int, batch: list[messages.ToMaster]) -> None:
        self._cluster.links.receive(link, batch)

    def link_backed_up(self, link: int, is_backed_up: bool) -> None:
        """Report whether much that was sent on the link has not left yet."""
        self._cluster.links.set_backed_up(link, is_backed_up)

    def link_closed(self, link: int) -> None:
        """Report that a link has ended, whichever side ended it."""
        self._cluster.links.closed(link)

    def open_channel(
        self, caller: Caller, agent_id: str, owners_on: Callable[[int], Collection[str | None]]
    ) -> tuple[int, messages.OpenChannel]:
        """Grant a channel to an agent's HTTP server, or raise `Refusal`.

        Returns the link, and the message that the shell must send on it ahead of any data. The
        shell keeps the channels, so `owners_on(link)` must give the principal of each that is open.
        """
        return self._cluster.links.open_channel(caller, agent_id, owners_on)

    # What the shell learns elsewhere

    def set_masters(self, masters: tuple[str, ...]) -> None:
        """Name each master in the election, as HOST:PORT. Agents learn them with their leases."""
        self._cluster.liveness.masters = masters

    @property
    def member_groups(self) -> frozenset[str]:
        """The Unix groups that are members of roles."""
        return self._cluster.members.membership.groups

    def framework_owners(self) -> set[str]:
        """Return the users whose groups decide which roles their frameworks may use."""
        return self._cluster.members.owners()

    def set_groups(self, by_user: dict[str, frozenset[str]]) -> None:
        """Say which of `member_groups` some users are in. A SUBSCRIBE needs it for its owner."""
        self._cluster.members.set_groups(by_user)

    def set_whitelist(self, hostnames: frozenset[str]) -> None:
        """Offer only the agents on these hosts, named in lower case."""
        self._cluster.offers.set_whitelist(hostnames)

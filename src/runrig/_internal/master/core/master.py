"""The one entrance to the master's core."""

from collections import deque
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from runrig._internal.auth.acls import ANYONE, QUEUE_PRINCIPAL, Action, Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.core import (
    agent_removal,
    agents,
    authorization,
    former_ids,
    frameworks,
    operator_calls,
    permissions,
    scheduler_calls,
    ticks,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.effects import (
    Answer,
    Changes,
    Commit,
    OperatorSession,
    Outbox,
    SchedulerSession,
)
from runrig._internal.master.core.framework_validation import check_role
from runrig._internal.master.core.outbox import Outbox as Pending
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.net.link import messages
from runrig._internal.net.link.channels import MAX_CHANNELS
from runrig.wire import master, mesos, scheduler


class Master:
    """A leading master, without its clock, sockets and disk."""

    def __init__(
        self,
        settings: MasterSettings,
        info: mesos.MasterInfo,
        records: Mapping[str, bytes],
        now: float,
    ) -> None:
        self.cluster = Cluster(settings, info, now)
        self._changes: deque[tuple[Caller, master.Call, Answer]] = deque()
        self._is_changing = False
        self.change_listeners: list[Callable[[Changes], None]] = []
        self._watchers: dict[OperatorSession, Caller] = {}
        ticks.recover(self.cluster, records)

    @property
    def now(self) -> float:
        return self.cluster.now

    def set_time(self, now: float) -> None:
        self.cluster.now = now

    def tick(self) -> None:
        while self._changes and not self._is_changing:
            self._change(*self._changes.popleft())
        ticks.tick(self.cluster)

    def next_deadline(self) -> float:
        if self._changes and not self._is_changing:
            return self.now
        return ticks.next_deadline(self.cluster)

    def take_effects(self) -> Outbox:
        self._route_announcements()
        outbox, self.cluster.outbox = self.cluster.outbox, Pending()
        outbox.change_listeners = tuple(self.change_listeners)
        return Outbox(**{name: getattr(outbox, name) for name in Outbox.__dataclass_fields__})

    def commit_done(self, commit: Commit, failure: str | None) -> None:
        commit.done(failure)

    def check_subscribe(self, caller: Caller, call: scheduler.Call) -> scheduler.Call.Subscribe:
        subscribe = required(call.subscribe, "subscribe")
        ids = (call.framework_id, subscribe.framework_info.id)
        if len({given.value if given else "" for given in ids}) > 1:
            raise Refusal("framework_id and subscribe.framework_info.id must be the same")
        return replace(subscribe, framework_info=_signed(caller, subscribe.framework_info))

    def subscribe(self, session: SchedulerSession, caller: Caller, call: scheduler.Call) -> None:
        try:
            subscribe = self.check_subscribe(caller, call)
            self._authorize(caller, subscribe.framework_info)
        except Refusal as refusal:
            self.cluster.outbox.reject(session, refusal)
        else:
            frameworks.subscribe(self.cluster, session, subscribe, _local_user(caller))

    def scheduler_call(
        self, session: SchedulerSession | None, caller: Caller, call: scheduler.Call, answer: Answer
    ) -> None:
        cluster = self.cluster
        try:
            if call.type is None:
                raise Refusal("The call needs a known type")
            framework = scheduler_calls.caller(cluster, call, session)
            if local_user := _local_user(caller):
                authorization.check_owner(local_user, framework)
            elif (principal := caller.principal) and principal != framework.info.principal:
                raise Refusal(f"The framework's principal is not {principal!r}, who sent this call")
            if call.type == "TEARDOWN":
                frameworks.remove(cluster, framework, answer)
                return
            if call.type == "UPDATE_FRAMEWORK":
                update = required(call.update_framework, "update_framework")
                update = replace(update, framework_info=_signed(caller, update.framework_info))
                self._authorize(caller, update.framework_info)
                frameworks.update(cluster, framework, update, answer)
                return
            scheduler_calls.perform(cluster, framework, call)
        except Refusal as refusal:
            answer(refusal)
        else:
            answer(None)

    def session_closed(self, session: SchedulerSession) -> None:
        frameworks.stream_closed(self.cluster, session)

    def _authorize(self, caller: Caller, info: mesos.FrameworkInfo) -> None:
        if caller.is_local:
            ANYONE.acls.local_user(caller.principal).require("run_tasks", info.user)
        if caller.authenticated is None:  # As in Mesos, the framework is then taken at its word.
            caller = self.cluster.config.acls.caller(info.principal)
        authorization.check_roles(caller, info)

    def authorize(self, caller: Caller, action: Action, target: str) -> None:
        if action == "register_frameworks":
            check_role(self.cluster.config, target)
        caller.require(action, target)

    def operator_call(self, caller: Caller, call: master.Call, answer: Answer) -> None:
        try:
            permissions.check_change(self.cluster, caller, call)
            if call.type in operator_calls.ON_AN_AGENT:
                operator_calls.change_agent(self.cluster, call, answer)
            elif self._is_changing or self._changes:
                self._changes.append((caller, call, answer))
            else:
                self._change(caller, call, answer)
        except Refusal as refusal:
            answer(refusal)

    def _change(self, caller: Caller, call: master.Call, answer: Answer) -> None:
        def answered(refusal: Refusal | None) -> None:
            self._is_changing = False
            answer(refusal)

        self._is_changing = True
        try:
            operator_calls.change_registry(self.cluster, call, answered)
        except Refusal as refusal:
            answered(refusal)

    def view(self, caller: Caller) -> AuthorizedCluster:
        return AuthorizedCluster(self.cluster, caller)

    def watch(self, session: OperatorSession, caller: Caller) -> None:
        self._route_announcements()
        self._watchers[session] = caller
        if len(self._watchers) > self.cluster.config.max_operator_event_stream_subscribers:
            del self._watchers[oldest := next(iter(self._watchers))]
            self.cluster.outbox.closed_sessions.append((oldest, None))
        self.cluster.watched = len(self._watchers)

    def unwatch(self, session: OperatorSession) -> None:
        self._watchers.pop(session, None)
        self.cluster.watched = len(self._watchers)

    def _route_announcements(self) -> None:
        outbox = self.cluster.outbox
        shown: dict[str | None, list[master.Event]] = {}
        for session, caller in self._watchers.items() if outbox.announced else ():
            if caller.principal not in shown:
                shown[caller.principal] = self.view(caller).events(outbox.announced)
            outbox.operator_events.append((session, shown[caller.principal]))
        outbox.announced = []

    def link_opened(self, caller: Caller) -> int:
        caller.require("register_agents")
        link = self.cluster.next_serial("link") + 1
        self.cluster.link_callers[link] = caller
        return link

    def agent_messages(self, link: int, batch: list[messages.ToMaster]) -> None:
        agents.receive(self.cluster, link, batch)

    def link_backed_up(self, link: int, is_backed_up: bool) -> None:
        agents.set_backed_up(self.cluster, link, is_backed_up)

    def link_closed(self, link: int) -> None:
        del self.cluster.link_callers[link]
        agents.link_closed(self.cluster, link)

    def open_channel(
        self, caller: Caller, agent_id: str, owners_on: Callable[[int], Collection[str | None]]
    ) -> tuple[int, messages.OpenChannel]:
        cluster = self.cluster
        if (agent := former_ids.agent_for(cluster, agent_id)) is None:
            if agent_removal.is_known(cluster, agent_id):
                info = cluster.last_info(agent_id)
                name = f"on {info.hostname}" if info else agent_id
                raise Refusal(f"The agent {name} cannot be reached", ErrorCode.UNAVAILABLE)
            raise Refusal(f"No agent has the id {agent_id[:300]!r}", ErrorCode.NOT_FOUND)
        if agent.link is None:
            raise Refusal(
                f"The agent on {agent.info.hostname} is disconnected", ErrorCode.UNAVAILABLE
            )
        owners = owners_on(agent.link)
        if (free := MAX_CHANNELS - len(owners)) <= 0:
            raise Refusal(
                f"The agent already serves {MAX_CHANNELS} callers through the master",
                ErrorCode.TOO_MANY,
            )
        if not caller.is_operator and sum(each == caller.principal for each in owners) >= free:
            raise Refusal(
                "You have too many requests open to this agent; close some", ErrorCode.TOO_MANY
            )
        number = cluster.next_serial("channel")
        return agent.link, messages.OpenChannel(number, caller.principal, caller.is_operator)

    def set_masters(self, masters: tuple[str, ...]) -> None:
        self.cluster.masters = masters

    def set_whitelist(self, hostnames: frozenset[str]) -> None:
        self.cluster.set_whitelist(hostnames)

    def load(self) -> int:
        tasks = sum(1 + len(each.tasks) for each in self.cluster.frameworks.values())
        return len(self.cluster.agents) + tasks

    @property
    def offers_sent(self) -> int:
        return self.cluster.tallies.offers_sent


def _local_user(caller: Caller) -> str:
    """Empty for one who is trusted, or has credentials."""
    return str(caller.principal) if caller.is_local else ""


def _signed(caller: Caller, info: mesos.FrameworkInfo) -> mesos.FrameworkInfo:
    if caller.authenticated is None:
        if info.principal == QUEUE_PRINCIPAL:
            raise Refusal(f"framework_info.principal: {QUEUE_PRINCIPAL} is the job queue's")
        return replace(info, user=info.user or _local_user(caller))
    if info.principal not in (None, caller.principal):
        raise Refusal(f"framework_info.principal must be the caller's own, {caller.principal!r}")
    return replace(info, principal=caller.principal)

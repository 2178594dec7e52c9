"""A framework's subscription: beginning, changing, failing over and ending.

A framework is on disk before it is told SUBSCRIBED, so that a later master waits for it and does
not take its tasks for orphans. When its session closes it loses its offers but keeps its tasks,
for its `failover_timeout`. After that, or at a TEARDOWN, it is removed for good.
`state.framework_registry` has the states.
"""

from collections.abc import Callable

from msgspec.structs import replace

from runrig._internal.auth.acls import Caller
from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.ids import QUEUE_FRAMEWORK
from runrig._internal.master.core import authorization
from runrig._internal.master.core.effects import (
    HEARTBEAT_SECONDS,
    Answer,
    FrameworkRemoved,
    SchedulerSession,
)
from runrig._internal.master.core.frameworks.demand import checked_demand, parents_in
from runrig._internal.master.core.frameworks.reconciliation import Reconciler
from runrig._internal.master.core.frameworks.validation import checked_roles
from runrig._internal.master.core.state import registry
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import RETRY_SECONDS, Context, ignore_answer
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.state.records import (
    Agent,
    Framework,
    FrameworkState,
    capabilities_of,
    is_queue,
    owner_of,
    roles_of,
)
from runrig._internal.master.core.state.registry import StoredFramework
from runrig._internal.master.core.state.snapshots import FrameworkSnapshot
from runrig._internal.master.core.work.evictions import Evictions
from runrig._internal.master.core.work.inverse_offers import InverseOffers
from runrig._internal.master.core.work.members import Members
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import Preferences
from runrig._internal.scheduling.preemption.preemptor import Preemptor
from runrig.wire import master, mesos
from runrig.wire.scheduler import Call, Event

_log = Logger(__name__)


class Subscriptions:
    """Moves frameworks between their states. Each call has been authorized already."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        preemptor: Preemptor,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        offers: Offers,
        inverse_offers: InverseOffers,
        tasks: Tasks,
        operations: Operations,
        evictions: Evictions,
        reconciler: Reconciler,
        members: Members,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._preemptor = preemptor
        self._agents = agents
        self._frameworks = frameworks
        self._offers = offers
        self._inverse_offers = inverse_offers
        self._tasks = tasks
        self._operations = operations
        self._evictions = evictions
        self._reconciler = reconciler
        self._members = members

    # Beginning

    def recover(self, stored: StoredFramework) -> None:
        """Take in a framework that the disk or an agent knows of, and wait for it to subscribe."""
        context, framework = self._context, self._add(stored)
        self._allocator.set_roles(framework.id, dict.fromkeys(roles_of(stored.info), Preferences()))
        timeout = max(stored.info.failover_timeout or 0, context.settings.agent_reregister_timeout)
        self._expire_after(framework, timeout)
        self._announce(framework, added=True)

    def subscribe(self, session: SchedulerSession, call: Call.Subscribe, caller: Caller) -> None:
        """Store the framework and connect it, or raise `Refusal`. A later failure is an ERROR."""
        local_user = authorization.local_user_of(caller)
        if call.framework_info.id and not call.framework_info.id.value:
            call = replace(call, framework_info=replace(call.framework_info, id=None))
        roles = checked_roles(self._context.settings, call)
        info = self._info_to_store(call.framework_info, local_user)
        assert info.id
        framework_id = info.id.value
        stored = self._frameworks.stored_form(info, local_user, caller.is_operator)
        self._check_new_roles(stored)

        def reject(refusal: Refusal) -> None:
            self._frameworks.forget_session(session)
            self._context.reject(session, refusal)

        def apply() -> None:
            if framework_id in self._frameworks.removed_ids:
                reject(_removed(framework_id))
            else:
                self._connect(session, stored, call, roles)

        def written(refusal: Refusal | None) -> None:
            if known:
                known.pending_subscriptions -= 1
            if refusal:
                reject(refusal)

        if known := self._frameworks.registered.get(framework_id):
            known.pending_subscriptions += 1
        self._frameworks.open_session(session)
        self._context.commit(registry.FRAMEWORKS.put(framework_id, stored), apply, written)

    def _info_to_store(self, info: mesos.FrameworkInfo, local_user: str) -> mesos.FrameworkInfo:
        """Check the use of the id, or give one. A known framework keeps what cannot change."""
        context = self._context
        if info.id is None:
            serial = context.next_serial("framework")
            return replace(info, id=mesos.FrameworkID(f"{context.info.id}-{serial:04}"))
        if info.id.value in self._frameworks.removed_ids:
            raise _removed(info.id.value)
        if known := self._frameworks.registered.get(info.id.value):
            if local_user:
                authorization.check_owner(local_user, known)
            if info.principal != known.info.principal:
                raise Refusal(f"framework_info.principal must stay {known.info.principal!r}")
            if (info.user, bool(info.checkpoint)) != (known.info.user, bool(known.info.checkpoint)):
                _log.warning(
                    "Framework {framework_id} keeps its user and checkpoint, which cannot change",
                    framework_id=known.id,
                )
            return replace(info, user=known.info.user, checkpoint=known.info.checkpoint)
        if QUEUE_FRAMEWORK.fullmatch(info.id.value) and not is_queue(info):
            raise Refusal("framework_info.id: ids of the form jobs-XXXXXXXX are the job queue's")
        if local_user and info.id.value.startswith(context.info.id):  # Another may yet get it.
            raise Refusal("framework_info.id: this master has not given out that id")
        return info

    def _check_new_roles(self, stored: StoredFramework) -> None:
        """Refuse a role that the framework does not have yet, unless its owner is admitted."""
        assert stored.info.id
        if not stored.by_operator:
            known = self._frameworks.registered.get(stored.info.id.value)
            owner = known.owner if known else owner_of(stored.info, stored.local_user)
            kept = set(roles_of(known.info) if known else ())
            self._members.check(owner, (role for role in roles_of(stored.info) if role not in kept))

    def _add(self, stored: StoredFramework) -> Framework:
        framework = self._frameworks.add(stored)
        self._allocator.set_owner(framework.id, framework.owner)
        self._preemptor.set_aware(framework.id, "PREEMPTION_AWARE" in framework.capabilities)
        return framework

    def _connect(
        self,
        session: SchedulerSession,
        stored: StoredFramework,
        call: Call.Subscribe,
        roles: dict[str, Preferences],
    ) -> None:
        assert stored.info.id
        context, known = self._context, self._frameworks.registered.get(stored.info.id.value)
        framework = known or self._add(stored)
        if framework.session is not None:
            context.reject(framework.session, Refusal("Framework failed over"))
            self._disconnect(framework)
        context.timers.cancel(self._failover_expired, framework)
        self._frameworks.connect(framework, session)
        framework.stats.calls["SUBSCRIBE"] += 1
        framework.local_user, framework.by_operator = stored.local_user, stored.by_operator
        framework.acknowledged_up_to = framework.updates_sent  # It may have missed any of them.
        subscribed = Event.Subscribed(stored.info.id, HEARTBEAT_SECONDS, context.info)
        context.tell(framework, Event(type="SUBSCRIBED", subscribed=subscribed))
        self._reconciler.repeat_final_statuses(framework)
        self._configure(framework, stored.info, call, roles)
        self._evictions.tell_framework(framework)
        context.tell(framework, Event(type="HEARTBEAT"))
        self._announce(framework, added=not known)
        name = framework.info.name
        _log.info("Framework {framework_id} ({!r}) subscribed", name, framework_id=framework.id)
        if framework.session is None:  # It hung up while the registry was being written.
            self._expire_after(framework, framework.info.failover_timeout or 0)

    # Changing

    def update(self, framework: Framework, call: Call.UpdateFramework, answer: Answer) -> None:
        framework.stats.calls["UPDATE_FRAMEWORK"] += 1
        info = call.framework_info
        for field in ("id", "principal", "user", "checkpoint"):
            if (getattr(info, field) or None) != (getattr(framework.info, field) or None):
                raise Refusal(f"framework_info.{field} cannot change")
        roles, session = checked_roles(self._context.settings, call), framework.session
        self._check_new_roles(
            self._frameworks.stored_form(info, framework.local_user, framework.by_operator)
        )

        def apply() -> None:
            is_outdated = framework.session not in (session, None)  # By a later SUBSCRIBE.
            if not is_outdated and framework.state is not FrameworkState.REMOVED:
                self._configure(framework, info, call, roles)
                self._announce(framework)

        self._store(framework, info, apply, answer)

    def set_demand(self, framework: Framework, requests: tuple[mesos.Request, ...]) -> None:
        """Replace all that the framework has requested."""
        wanted = checked_demand(framework, self._allocator.subscribed(framework.id), requests)
        for framework_role, needs in wanted.items():
            self._allocator.set_demand(framework_role, needs, self._context.now)
        if is_queue(framework.info):
            self._allocator.set_parents(parents_in(framework, requests, self._context.now))
        if not framework.has_requested:
            framework.has_requested = True
            # If this is lost, a later master only lends less until the next REQUEST.
            self._store(framework, framework.info, lambda: None, ignore_answer)

    def _store(
        self,
        framework: Framework,
        info: mesos.FrameworkInfo,
        apply: Callable[[], None],
        answer: Answer,
    ) -> None:
        stored = self._frameworks.stored_form(info, framework.local_user, framework.by_operator)
        self._context.commit(registry.FRAMEWORKS.put(framework.id, stored), apply, answer)

    def _configure(
        self,
        framework: Framework,
        info: mesos.FrameworkInfo,
        call: Call.Subscribe | Call.UpdateFramework,
        roles: dict[str, Preferences],
    ) -> None:
        """Give the framework's new info and roles to the allocator, and to its agents."""
        allocator, suppressed = self._allocator, set(call.suppressed_roles)
        for role, framework_role in allocator.subscribed(framework.id).items():
            if role not in roles:
                for offer in list(framework_role.offers):
                    self._offers.rescind(offer)
        framework.info, framework.capabilities = info, capabilities_of(info)
        framework.constraints = call.offer_constraints
        self._preemptor.set_aware(framework.id, "PREEMPTION_AWARE" in framework.capabilities)
        allocator.set_roles(framework.id, roles)
        self._members.review(framework)
        for role, framework_role in allocator.subscribed(framework.id).items():
            if framework.has_requested and (
                isinstance(call, Call.Subscribe) or not framework_role.demand.stated
            ):
                allocator.set_demand(framework_role, [], self._context.now)
            if role in suppressed or framework.session is None:
                allocator.suppress(framework_role)
            elif framework_role.suppressed:
                allocator.clear_filters(framework_role)
                allocator.unsuppress(framework_role)
        self._inverse_offers.clear_filters(framework)
        self._inverse_offers.consider_agents_of(framework)
        for agent in self._agents_of(framework):
            self._context.order(agent, messages.UpdateFramework(info))

    def _agents_of(self, framework: Framework) -> dict[Agent, None]:
        """Return the agents on which the framework has anything."""
        framework_roles = self._allocator.ledger.framework_roles.get(framework.id, {}).values()
        return dict.fromkeys(
            [
                self._agents.registered[ledger.id]
                for framework_role in framework_roles
                for ledger in framework_role.allocated_on
            ]
            + [task.agent for task in framework.tasks.values()]
            + [executor.agent for executor in framework.executors]
            + [operation.agent for operation in framework.operations.values()]
        )

    # Ending

    def session_closed(self, session: SchedulerSession) -> None:
        if framework := self._frameworks.by_session.get(session):
            _log.info("Framework {framework_id} disconnected", framework_id=framework.id)
            self._disconnect(framework)
            self._announce(framework)
            self._expire_after(framework, framework.info.failover_timeout or 0)
        else:
            self._frameworks.forget_session(session)

    def _disconnect(self, framework: Framework) -> None:
        """Move it to DISCONNECTED, and take back its offers without a word."""
        self._frameworks.disconnect(framework)
        for framework_role in self._allocator.subscribed(framework.id).values():
            self._allocator.suppress(framework_role)
            self._allocator.clear_filters(framework_role)
            for offer in list(framework_role.offers):
                self._allocator.withdraw(offer)
        self._inverse_offers.reset_framework(framework)

    def _expire_after(self, framework: Framework, seconds: float) -> None:
        self._context.timers.set(self._context.now + seconds, self._failover_expired, framework)

    def _failover_expired(self, framework: Framework) -> None:
        def retry(refusal: Refusal | None) -> None:
            if refusal and framework.session is None:
                self._expire_after(framework, RETRY_SECONDS)

        if framework.pending_subscriptions:  # It came back in time, and only the disk is late.
            self._expire_after(framework, RETRY_SECONDS)
        else:
            self.remove(framework, retry)

    def remove(self, framework: Framework, answer: Answer) -> None:
        """Remove a framework for good, and end its tasks."""
        writes = self._frameworks.removal_writes(framework)
        self._context.commit(writes, lambda: self._apply_removal(framework), answer)

    def _apply_removal(self, framework: Framework) -> None:
        if framework.state is FrameworkState.REMOVED:
            return
        context, name = self._context, framework.info.name
        _log.info("Framework {framework_id} ({!r}) is removed", name, framework_id=framework.id)
        if framework.session is not None:
            context.outbox.closed_sessions.append((framework.session, None))
            self._disconnect(framework)
        context.timers.cancel(self._failover_expired, framework)
        self._inverse_offers.forget_answers(framework)
        self._end_work(framework)
        self._allocator.set_roles(framework.id, {})
        self._allocator.set_owner(framework.id, "")
        self._preemptor.set_aware(framework.id, False)
        self._frameworks.remove(framework)
        removed = master.Event.FrameworkRemoved(framework.info)
        context.announce(lambda: master.Event(type="FRAMEWORK_REMOVED", framework_removed=removed))

    def _end_work(self, framework: Framework) -> None:
        """Give up its tasks, executors and operations, and have its agents shut it down."""
        tasks, held = self._tasks, dict.fromkeys(self._agents_of(framework), NOTHING)
        for executor in list(framework.executors):
            held[executor.agent] += executor.resources
            tasks.forget_executor(executor)
        ending: tuple[mesos.TaskState, mesos.TaskStatusReason, str]
        ending = "TASK_KILLED", "REASON_FRAMEWORK_REMOVED", "Its framework was removed"
        for agent in held:
            for task in [task for task in agent.tasks.values() if task.framework is framework]:
                held[agent] += task.resources
                tasks.give_up(task, *ending)
        for task_id in list(framework.unreachable_tasks):
            tasks.end_unreachable(framework, task_id, *ending)
        self._operations.orphan(framework)
        for agent, resources in held.items():
            tasks.shut_down_framework(agent, framework.id, resources)

    def _announce(self, framework: Framework, *, added: bool = False) -> None:
        def event() -> master.Event:
            ledger, agents = self._allocator.ledger, self._agents.registered
            message = FrameworkSnapshot.of(framework, ledger, agents).message()
            if added:
                return master.Event(
                    type="FRAMEWORK_ADDED", framework_added=master.Event.FrameworkAdded(message)
                )
            return master.Event(
                type="FRAMEWORK_UPDATED", framework_updated=master.Event.FrameworkUpdated(message)
            )

        self._context.announce(event)


def _removed(framework_id: str) -> Refusal:
    text = f"Framework has been removed: the id {framework_id} cannot be used again"
    return FrameworkRemoved(text)

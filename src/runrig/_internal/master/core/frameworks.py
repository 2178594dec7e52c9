"""A framework's life: subscribing, changing, failing over and leaving."""

from collections import deque

from msgspec.structs import replace

from runrig._internal.base.errors import Refusal
from runrig._internal.base.logs import Logger
from runrig._internal.jobs.ids import QUEUE_FRAMEWORK
from runrig._internal.master.core import (
    asks,
    authorization,
    inverse_offers,
    operations,
    reconciliation,
    registry,
    tasks,
)
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.effects import (
    HEARTBEAT_SECONDS,
    FrameworkRemoved,
    SchedulerSession,
)
from runrig._internal.master.core.framework_validation import checked_roles
from runrig._internal.master.core.records import (
    Agent,
    Answer,
    Framework,
    capabilities_of,
    is_queue,
    roles_of,
)
from runrig._internal.master.core.views import FrameworkView
from runrig._internal.net.link import messages
from runrig._internal.resources import NOTHING, Resources, unshared
from runrig._internal.scheduling.model import Preferences
from runrig.wire import master, mesos
from runrig.wire.scheduler import Call, Event

MAX_REMOVED_FRAMEWORKS = 100_000
RETRY_SECONDS = 5.0  # After a failed write that no caller is waiting for.

_log = Logger(__name__)


def subscribe(
    cluster: Cluster, stream: SchedulerSession, call: Call.Subscribe, local_user: str = ""
) -> None:
    """Whatever the outcome, it is an event on `stream`. `local_user` is as in `Framework`."""

    def answer(refusal: Refusal | None) -> None:
        if refusal:
            cluster.streams.pop(stream, None)
            cluster.outbox.reject(stream, refusal)

    cluster.streams[stream] = None
    try:
        if call.framework_info.id and not call.framework_info.id.value:
            call = replace(call, framework_info=replace(call.framework_info, id=None))
        roles = checked_roles(cluster.config, call)
        stored = _to_store(cluster, call.framework_info, local_user)
    except Refusal as refusal:
        answer(refusal)
        return
    assert stored.info.id
    framework_id = stored.info.id.value

    def admit() -> None:
        if framework_id in cluster.removed_frameworks:
            answer(_removed(framework_id))
        else:
            _connect(cluster, stream, stored, call, roles)

    def written(refusal: Refusal | None) -> None:
        if known:
            known.subscribing -= 1
        answer(refusal)

    if known := cluster.frameworks.get(framework_id):
        known.subscribing += 1
    cluster.commit(registry.FRAMEWORKS.put(framework_id, stored), admit, written)


def _removed(framework_id: str) -> Refusal:
    return FrameworkRemoved(
        f"Framework has been removed: the id {framework_id} cannot be used again"
    )


def _to_store(
    cluster: Cluster, info: mesos.FrameworkInfo, local_user: str
) -> registry.StoredFramework:
    if info.id is None:
        serial = cluster.next_serial("framework")
        info = replace(info, id=mesos.FrameworkID(f"{cluster.info.id}-{serial:04}"))
    elif info.id.value in cluster.removed_frameworks:
        raise _removed(info.id.value)
    elif known := cluster.frameworks.get(info.id.value):
        if local_user:
            authorization.check_owner(local_user, known)
        if info.principal != known.info.principal:
            raise Refusal(f"framework_info.principal must stay {known.info.principal!r}")
        if (info.user, bool(info.checkpoint)) != (known.info.user, bool(known.info.checkpoint)):
            _log.warning(
                "Framework {framework_id} keeps its user and checkpoint, which cannot change",
                framework_id=known.id,
            )
        kept = replace(info, user=known.info.user, checkpoint=known.info.checkpoint)
        return registry.StoredFramework(kept, known.registered_at, known.has_requested, local_user)
    elif QUEUE_FRAMEWORK.fullmatch(info.id.value) and not is_queue(info):
        raise Refusal("framework_info.id: ids of the form jobs-XXXXXXXX are the job queue's")
    elif local_user and info.id.value.startswith(cluster.info.id):  # Another may yet get it.
        raise Refusal("framework_info.id: this master has not given out that id")
    return registry.StoredFramework(info, cluster.now, local_user=local_user)


def _connect(
    cluster: Cluster,
    stream: SchedulerSession,
    stored: registry.StoredFramework,
    call: Call.Subscribe,
    roles: dict[str, Preferences],
) -> None:
    assert stored.info.id
    known = cluster.frameworks.get(stored.info.id.value)
    framework = known or _add(cluster, stored)
    if framework.stream:
        cluster.outbox.reject(framework.stream, Refusal("Framework failed over"))
        _deactivate(cluster, framework)
    cluster.timers.cancel((_failover_expired, framework))
    framework.tally.calls["SUBSCRIBE"] += 1
    framework.local_user = stored.local_user
    framework.recovered, framework.reregistered_at = False, cluster.now
    framework.acknowledged_up_to = framework.updates_sent  # It may have missed any of them.
    if stream in cluster.streams:
        framework.stream, cluster.streams[stream] = stream, framework
    subscribed = Event.Subscribed(stored.info.id, HEARTBEAT_SECONDS, cluster.info)
    cluster.outbox.tell(framework, Event(type="SUBSCRIBED", subscribed=subscribed))
    reconciliation.tell_ends(cluster, framework)
    _configure(cluster, framework, stored.info, call, roles)
    asks.announce_to(cluster, framework)
    cluster.outbox.tell(framework, Event(type="HEARTBEAT"))
    _announce(cluster, framework, added=not known)
    _log.info(
        "Framework {framework_id} ({!r}) subscribed", framework.info.name, framework_id=framework.id
    )
    if not framework.stream:  # It hung up while the registry was being written.
        _await_return(cluster, framework)


def _add(cluster: Cluster, stored: registry.StoredFramework) -> Framework:
    assert stored.info.id
    framework = cluster.frameworks[stored.info.id.value] = Framework(
        stored.info.id.value,
        stored.info,
        stored.registered_at,
        deque(maxlen=cluster.config.max_completed_tasks_per_framework),
        capabilities_of(stored.info),
        has_requested=stored.has_requested,
        local_user=stored.local_user,
    )
    cluster.preemptor.set_aware(framework.id, "PREEMPTION_AWARE" in framework.capabilities)
    return framework


def recover(cluster: Cluster, stored: registry.StoredFramework) -> Framework:
    """Take in a framework that the registry or an agent knows of, and wait for it to subscribe."""
    framework = _add(cluster, stored)
    cluster.allocator.set_roles(framework.id, dict.fromkeys(roles_of(stored.info), Preferences()))
    patience = max(stored.info.failover_timeout or 0, cluster.config.agent_reregister_timeout)
    cluster.timers.set((_failover_expired, framework), cluster.now + patience)
    _announce(cluster, framework, added=True)
    return framework


def update(
    cluster: Cluster, framework: Framework, call: Call.UpdateFramework, answer: Answer
) -> None:
    framework.tally.calls["UPDATE_FRAMEWORK"] += 1
    info, old = call.framework_info, framework.info
    for field in ("id", "principal", "user", "checkpoint"):
        if (getattr(info, field) or None) != (getattr(old, field) or None):
            raise Refusal(f"framework_info.{field} cannot change")
    roles, stream = checked_roles(cluster.config, call), framework.stream

    def apply() -> None:
        # A later SUBSCRIBE has said it all again.
        if framework.stream in (stream, None) and not framework.removed_at:
            _configure(cluster, framework, info, call, roles)
            _announce(cluster, framework)

    stored = registry.StoredFramework(
        info, framework.registered_at, framework.has_requested, framework.local_user
    )
    cluster.commit(registry.FRAMEWORKS.put(framework.id, stored), apply, answer)


def _configure(
    cluster: Cluster,
    framework: Framework,
    info: mesos.FrameworkInfo,
    call: Call.Subscribe | Call.UpdateFramework,
    roles: dict[str, Preferences],
) -> None:
    allocator, suppressed = cluster.allocator, set(call.suppressed_roles)
    for role, framework_role in allocator.subscribed(framework.id).items():
        for offer in list(framework_role.offers) if role not in roles else ():
            cluster.rescind(offer)
    framework.info, framework.capabilities = info, capabilities_of(info)
    framework.constraints = call.offer_constraints
    cluster.preemptor.set_aware(framework.id, "PREEMPTION_AWARE" in framework.capabilities)
    allocator.set_roles(framework.id, roles)
    for role, framework_role in allocator.subscribed(framework.id).items():
        if framework.has_requested and (
            isinstance(call, Call.Subscribe) or not framework_role.demand.stated
        ):
            allocator.set_demand(framework_role, [], cluster.now)
        if role in suppressed or not framework.stream:
            allocator.suppress(framework_role)
        elif framework_role.suppressed:
            allocator.clear_filters(framework_role)
            allocator.unsuppress(framework_role)
    inverse_offers.clear_filters(cluster, framework)
    inverse_offers.ask_anew(cluster, framework)
    for agent in _agents_of(cluster, framework):
        cluster.outbox.order(agent, messages.UpdateFramework(info))


def _agents_of(cluster: Cluster, framework: Framework) -> dict[Agent, None]:
    framework_roles = cluster.allocator.ledger.framework_roles.get(framework.id, {}).values()
    return dict.fromkeys(
        [
            cluster.agents[ledger.id]
            for framework_role in framework_roles
            for ledger in framework_role.allocated_on
        ]
        + [task.agent for task in framework.tasks.values()]
        + [executor.agent for executor in framework.executors]
        + [operation.agent for operation in framework.operations.values()]
    )


def stream_closed(cluster: Cluster, stream: SchedulerSession) -> None:
    if framework := cluster.streams.get(stream):
        _log.info("Framework {framework_id} disconnected", framework_id=framework.id)
        _deactivate(cluster, framework)
        _announce(cluster, framework)
        _await_return(cluster, framework)
    cluster.streams.pop(stream, None)


def _deactivate(cluster: Cluster, framework: Framework) -> None:
    if framework.stream:
        cluster.streams.pop(framework.stream, None)
    framework.stream = None
    allocator = cluster.allocator
    for framework_role in allocator.subscribed(framework.id).values():
        allocator.suppress(framework_role)
        allocator.clear_filters(framework_role)
        for offer in list(framework_role.offers):
            allocator.withdraw(offer)
    inverse_offers.reset_framework(cluster, framework)


def _await_return(cluster: Cluster, framework: Framework) -> None:
    timeout = framework.info.failover_timeout or 0
    cluster.timers.set((_failover_expired, framework), cluster.now + timeout)


def _failover_expired(cluster: Cluster, framework: Framework) -> None:
    def postpone() -> None:
        cluster.timers.set((_failover_expired, framework), cluster.now + RETRY_SECONDS)

    def retry(refusal: Refusal | None) -> None:
        if refusal and not framework.stream:
            postpone()

    if framework.subscribing:  # It came back in time, and only the disk is late.
        postpone()
    else:
        remove(cluster, framework, retry)


def remove(cluster: Cluster, framework: Framework, answer: Answer) -> None:
    writes = registry.REMOVED_FRAMEWORKS.make_room(
        cluster.removed_frameworks, MAX_REMOVED_FRAMEWORKS
    )
    writes |= registry.REMOVED_FRAMEWORKS.put(framework.id, cluster.now)
    writes |= registry.FRAMEWORKS.delete(framework.id)
    cluster.commit(writes, lambda: _remove(cluster, framework), answer)


def _remove(cluster: Cluster, framework: Framework) -> None:
    if framework.removed_at:
        return
    _log.info(
        "Framework {framework_id} ({!r}) is removed", framework.info.name, framework_id=framework.id
    )
    framework.removed_at = cluster.removed_frameworks[framework.id] = cluster.now
    if framework.stream:
        cluster.outbox.closed_sessions.append((framework.stream, None))
    _deactivate(cluster, framework)
    cluster.timers.cancel((_failover_expired, framework))
    held = dict.fromkeys(_agents_of(cluster, framework), NOTHING)
    for executor in list(framework.executors):
        held[executor.agent] += executor.resources
        tasks.forget_executor(cluster, executor)
    ending: tuple[mesos.TaskState, mesos.TaskStatusReason, str]
    ending = "TASK_KILLED", "REASON_FRAMEWORK_REMOVED", "Its framework was removed"
    for agent in held:
        for task in [task for task in agent.tasks.values() if task.framework is framework]:
            held[agent] += task.resources
            tasks.end(cluster, task, *ending)
    for task_id in list(framework.unreachable_tasks):
        tasks.end_unreachable(cluster, framework, task_id, *ending)
    for operation in list(framework.operations.values()):
        operations.disown(cluster, operation)
    for agent, resources in held.items():
        shut_down_on(cluster, agent, framework.id, resources)
    framework.operations.clear()
    cluster.allocator.set_roles(framework.id, {})
    cluster.preemptor.set_aware(framework.id, False)
    del cluster.frameworks[framework.id]
    cluster.completed_frameworks.append(framework)
    removed = master.Event.FrameworkRemoved(framework.info)
    cluster.announce(lambda: master.Event(type="FRAMEWORK_REMOVED", framework_removed=removed))


def shut_down_on(cluster: Cluster, agent: Agent, framework_id: str, held: Resources) -> None:
    """What it holds there is offered again only once its processes are gone."""
    agent.leaving[framework_id] = held
    cluster.allocator.withhold(agent.ledger, unshared(held))
    cluster.outbox.order(agent, messages.ShutdownFramework(framework_id))


def ended_on(cluster: Cluster, agent: Agent, framework_id: str) -> None:
    if (held := agent.leaving.pop(framework_id, None)) is not None:
        cluster.allocator.stop_withholding(agent.ledger, unshared(held))
        cluster.workload_changed(agent)


def _announce(cluster: Cluster, framework: Framework, *, added: bool = False) -> None:
    def event() -> master.Event:
        message = FrameworkView.of(cluster, framework).message()
        if added:
            return master.Event(
                type="FRAMEWORK_ADDED", framework_added=master.Event.FrameworkAdded(message)
            )
        return master.Event(
            type="FRAMEWORK_UPDATED", framework_updated=master.Event.FrameworkUpdated(message)
        )

    cluster.announce(event)

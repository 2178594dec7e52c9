"""The queue as a framework: subscribing, keeping its roles up to date, and taking refusals.

It subscribes once it has had a job, in the roles of its unfinished jobs. It is demand-driven, so it
is offered only what `demand.py` asks for.
"""

from runrig._internal.base.logs import Logger
from runrig._internal.queue.core.execution import attempts, outcomes, status_updates
from runrig._internal.queue.core.model.messages import CallRefused, SubscriptionEnded
from runrig._internal.queue.core.model.state import QueueState, Subscription
from runrig.wire import mesos
from runrig.wire.scheduler import Call

FRAMEWORK_NAME = "runrig-jobs"
_FOR_EVER = 100 * 365 * 86400.0
_IDLE_ROLE_SECONDS = 2.0
_AFTER_A_BREAK_SECONDS, _AFTER_A_REFUSAL_SECONDS = 0.1, 5.0  # Until it subscribes again.
_CAPABILITIES: tuple[mesos.FrameworkCapabilityType, ...] = (
    "MULTI_ROLE",
    "PARTITION_AWARE",
    "DEMAND_DRIVEN",
    "PREEMPTION_AWARE",
    "GPU_RESOURCES",
    "SHARED_RESOURCES",
    "RESERVATION_REFINEMENT",
)
_log = Logger(__name__)


def subscribe_if_needed(queue: QueueState) -> None:
    """Subscribe if there is work, or if an earlier queue may have left tasks."""
    is_needed = queue.pending.by_role or queue.runs or queue.meta.starts
    if queue.subscription.is_requested or not is_needed:
        return
    queue.subscription.is_requested = True
    info = _framework_info(queue, frozenset(queue.roles))

    def subscribe() -> None:
        queue.effects.subscribe = info

    queue.journal.then(subscribe)  # The framework's id must be stored first.


def on_subscribed(queue: QueueState) -> None:
    queue.subscription = Subscription(is_requested=True, is_active=True)
    status_updates.reconcile_all(queue)


def on_ended(queue: QueueState, ended: SubscriptionEnded) -> None:
    """Plan the next subscription, under a new id if the framework was torn down."""
    queue.subscription = Subscription(is_requested=True, refusal=ended.refusal)
    delay = _AFTER_A_BREAK_SECONDS
    if ended.refusal:
        _log.warning("The master refused the queue's subscription: {}", ended.refusal)
        delay = _AFTER_A_REFUSAL_SECONDS
    if ended.is_framework_removed:  # The teardown has ended its tasks.
        queue.meta.framework_id = queue.new_framework_id(queue.meta.framework_id)
        queue.save_meta()
        delay = 0
    queue.timers.set((_subscribe_again, None), queue.now + delay)


def on_call_refused(queue: QueueState, refused: CallRefused) -> None:
    """Fail the attempts of a refused ACCEPT. Of any other call, keep the cause for `why`."""
    accept = refused.call.accept
    _log.warning("The master refused the queue's {}: {}", refused.call.type, refused.cause)
    if accept is None:
        queue.subscription.refusal = refused.cause
        return
    queue.subscription.demand = None
    cause = f"the master refused it: {refused.cause}"
    launches = (operation.launch for operation in accept.operations if operation.launch)
    for info in (info for launch in launches for info in launch.task_infos):
        if run := queue.runs.get(info.task_id.value):
            run.attempt.never_ran = True
            result = outcomes.AttemptResult("error", outcomes.RUNRIG_ERROR, cause)
            attempts.end(queue, run, result, queue.now, None)
    queue.effects.calls.append(Call(type="DECLINE", decline=Call.Decline(accept.offer_ids)))


def state_roles(queue: QueueState) -> None:
    """Join new roles at once, and leave idle ones after a pause.

    Without the pause, a run of short jobs would rejoin its role for each.
    """
    stated = queue.subscription.roles
    if stated is None or not stated.issuperset(queue.roles):
        _update_roles(queue)
    elif len(stated) > len(queue.roles):
        queue.timers.set((_update_roles, None), queue.now + _IDLE_ROLE_SECONDS)


def _update_roles(queue: QueueState, _: None = None) -> None:
    subscription, roles = queue.subscription, frozenset(queue.roles)
    if subscription.is_active and subscription.roles != roles:
        subscription.roles, subscription.demand = roles, None
        queue.pending.changed = True
        body = Call.UpdateFramework(_framework_info(queue, roles))
        queue.send_once_stored(Call(type="UPDATE_FRAMEWORK", update_framework=body))


def _subscribe_again(queue: QueueState, _: None) -> None:
    queue.subscription.is_requested = False


def _framework_info(queue: QueueState, roles: frozenset[str]) -> mesos.FrameworkInfo:
    return mesos.FrameworkInfo(
        "nobody",  # Each task names its own user.
        FRAMEWORK_NAME,
        mesos.FrameworkID(queue.meta.framework_id),
        failover_timeout=_FOR_EVER,
        checkpoint=True,
        roles=tuple(sorted(roles)),
        principal=queue.settings.principal,
        capabilities=tuple(map(mesos.FrameworkInfo.Capability, _CAPABILITIES)),
    )

"""Sending offers, and acting on the answers to them."""

import functools
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from runrig._internal.base.errors import Refusal, required
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import authorization, launches, operations
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.master.core.outbox import offer_message
from runrig._internal.master.core.records import Agent, Framework
from runrig._internal.master.core.task_validation import check_stamps
from runrig._internal.resources import Format, Resources, pooled
from runrig._internal.resources.conversions import RESIZES, Conversion
from runrig._internal.resources.wire_format import restyle
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.offers.filters import refusal_seconds
from runrig.wire import mesos
from runrig.wire.scheduler import Call, Event

Operation = mesos.Offer.Operation
_log = Logger(__name__)


def send(cluster: Cluster) -> None:
    decisions = cluster.allocator.decide(cluster.now)
    for offer in decisions.rescinded:
        cluster.tell_rescinded(offer)
    made: dict[Framework, list[mesos.Offer]] = {}
    for offer in decisions.made:
        framework, agent = (
            cluster.frameworks[offer.framework_role.framework_id],
            cluster.agents[offer.agent.id],
        )
        made.setdefault(framework, []).append(offer_message(framework, agent, offer))
        if agent.unavailability:
            cluster.maintenance.agents_to_ask_about[agent] = None
    cluster.tallies.offers_sent += len(decisions.made)
    for framework, messages in made.items():
        framework.tally.offers["sent"] += len(messages)
        cluster.outbox.tell(framework, Event("OFFERS", offers=Event.Offers(tuple(messages))))


def decline(cluster: Cluster, framework: Framework, call: Call.Decline | Call.Accept) -> None:
    seconds = refusal_seconds(call.filters)
    for offer in _held(cluster, framework, call.offer_ids):
        framework.tally.offers["declined"] += 1
        cluster.allocator.decline(offer, seconds, cluster.now)


def accept(cluster: Cluster, framework: Framework, call: Call.Accept) -> None:
    if all(
        op.type == "LAUNCH" and op.launch and not op.launch.task_infos for op in call.operations
    ):
        decline(cluster, framework, call)  # Drivers decline by launching nothing.
        return
    allocator, offers = cluster.allocator, []
    for offer in _held(cluster, framework, call.offer_ids):
        allocator.withdraw(offer)
        offers.append(offer)
    framework.tally.offers["accepted"] += len(offers)
    if problem := _offers_problem(offers, call.offer_ids):
        for operation in call.operations:
            _refuse(cluster, framework, operation, problem, "REASON_INVALID_OFFERS")
        return
    framework_role, agent = offers[0].framework_role, cluster.agents[offers[0].agent.id]
    left = offered = functools.reduce(pooled, [offer.resources for offer in offers])
    for operation in call.operations:
        framework.tally.operations[operation.type] += 1
        try:
            left = _perform(cluster, framework, agent, offers, operation, left)
        except Refusal as refusal:
            _refuse(cluster, framework, operation, str(refusal))
    allocator.forget_declines(framework_role)
    if seconds := refusal_seconds(call.filters):
        unconverted = left.without(left.without(offered))
        allocator.refuse(framework_role, agent.ledger, unconverted, seconds, cluster.now)


def _held(
    cluster: Cluster, framework: Framework, ids: tuple[mesos.OfferID, ...]
) -> Iterator[Offer]:
    for offer_id in ids:
        offer = cluster.allocator.offers.get(offer_id.value)
        if offer and offer.framework_role.framework_id == framework.id:
            cluster.tallies.offer_answers.observe(cluster.now - offer.made_at)
            yield offer


def _offers_problem(offers: list[Offer], ids: tuple[mesos.OfferID, ...]) -> str | None:
    if not ids:
        return "offer_ids is empty"
    if len(offers) < len(ids):
        held = {offer.id for offer in offers}
        stale = next((offer_id.value for offer_id in ids if offer_id.value not in held), None)
        return (
            "offer_ids has an id twice"
            if stale is None
            else f"offer_ids: {stale!r} is no longer valid"
        )
    for offer in offers[1:]:
        if (
            offer.agent is not offers[0].agent
            or offer.framework_role is not offers[0].framework_role
        ):
            return "offer_ids: offers can be accepted together only if for one agent and one role"
    return None


def _perform(
    cluster: Cluster,
    framework: Framework,
    agent: Agent,
    offers: list[Offer],
    operation: Operation,
    left: Resources,
) -> Resources:
    """Return what later operations may use."""
    if operation.type in ("LAUNCH", "LAUNCH_GROUP"):
        if operation.id:
            raise Refusal(
                f"A {operation.type} must have no id; its tasks' statuses are its feedback"
            )
        launcher = launches.Launcher(cluster, framework, agent, offers, left)
        if operation.type == "LAUNCH":
            launcher.launch(required(operation.launch, "launch").task_infos)
        else:
            launcher.launch_group(required(operation.launch_group, "launch_group"))
        return launcher.left
    if operation.id and operation.id.value in framework.operations:
        raise Refusal(f"The operation id {operation.id.value!r} is in use until it is acknowledged")
    conversion = operations.checked_conversion(cluster, agent, operation)
    role = offers[0].framework_role.role.name
    _check_rights(framework, role, operation, conversion)
    body = getattr(operation, str(operation.type).lower())
    authorization.check_frameworks_operation(
        cluster.config.acls, framework, body, agent.ledger.total
    )
    if not left.contains(conversion.before):
        raise Refusal(
            f"{operation.type} needs {conversion.before}, but what is left of the offer is {left}"
        )
    operations.apply(cluster, agent, _stamped(operation, role), conversion, framework)
    return left - conversion.before if operation.type in RESIZES else conversion.applied_to(left)


def _stamped(operation: Operation, role: str) -> Operation:
    """With every resource in the refined format, and with `allocation_info`."""
    field = str(operation.type).lower()
    body = getattr(operation, field)
    changes: dict[str, object] = {}
    for name, value in asdict(body).items():
        if isinstance(value, tuple):
            changes[name] = restyle(value, Format.REFINED, role)
        elif isinstance(value, mesos.Resource):
            (changes[name],) = restyle((value,), Format.REFINED, role)
    return replace(operation, **{field: replace(body, **changes)})


def _check_rights(
    framework: Framework, role: str, operation: Operation, conversion: Conversion
) -> None:
    if operation.type == "RESERVE" and operation.reserve:
        check_stamps(operation.reserve.resources, role, "RESERVE")
        if operation.reserve.source:
            raise Refusal("RESERVE: only an operator may give a source")
        for kind in conversion.after:
            if kind.role != role:
                raise Refusal(
                    f"RESERVE: an offer for {role!r} cannot be reserved for {kind.role!r}"
                )
            if (
                len(kind.reservations) > 1
                and "RESERVATION_REFINEMENT" not in framework.capabilities
            ):
                raise Refusal("RESERVE: refining needs the capability RESERVATION_REFINEMENT")
    for kind in conversion.after if operation.type == "CREATE" else ():
        if kind.shared and "SHARED_RESOURCES" not in framework.capabilities:
            raise Refusal("CREATE: a shared volume needs the capability SHARED_RESOURCES")


def _refuse(
    cluster: Cluster,
    framework: Framework,
    operation: Operation,
    cause: str,
    reason: mesos.TaskStatusReason | None = None,
) -> None:
    state: mesos.TaskState = "TASK_DROPPED" if reason else "TASK_ERROR"
    if operation.type == "LAUNCH" and operation.launch:
        infos = operation.launch.task_infos
        launches.refuse(cluster, framework, infos, state, reason or "REASON_TASK_INVALID", cause)
    elif operation.type == "LAUNCH_GROUP" and operation.launch_group:
        infos = operation.launch_group.task_group.tasks
        launches.refuse(
            cluster, framework, infos, state, reason or "REASON_TASK_GROUP_INVALID", cause
        )
    elif operation.id:
        status = mesos.OperationStatus("OPERATION_ERROR", operation.id, cause)
        cluster.outbox.tell_operation_status(framework, status)
    else:
        _log.warning(
            "Dropping an operation of framework {framework_id}: {}",
            cause,
            framework_id=framework.id,
        )

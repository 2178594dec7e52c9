"""The ACCEPT call: pooling offers, and carrying out operations on them in order.

What is wrong with an operation is reported in a status, and the call itself succeeds. What is left
of the offers afterwards counts as declined.
"""

import functools

from msgspec.structs import asdict, replace

from runrig._internal.base.errors import Refusal, required
from runrig._internal.base.logs import Logger
from runrig._internal.master.core import authorization
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import Context
from runrig._internal.master.core.state.records import Agent, Framework
from runrig._internal.master.core.validation import check_allocation_role
from runrig._internal.master.core.work.launches import Launcher
from runrig._internal.master.core.work.offers import Offers
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.tasks import Tasks
from runrig._internal.resources import Format, Resources, pooled
from runrig._internal.resources.conversions import RESIZES, Conversion
from runrig._internal.resources.wire_format import restyle
from runrig._internal.scheduling.allocator import Allocator
from runrig._internal.scheduling.model import Offer
from runrig._internal.scheduling.offers.filters import refusal_seconds
from runrig.wire import mesos
from runrig.wire.scheduler import Call

_OfferOperation = mesos.Offer.Operation
_log = Logger(__name__)


class Acceptor:
    """Handles ACCEPT."""

    def __init__(
        self,
        context: Context,
        allocator: Allocator,
        agents: AgentRegistry,
        offers: Offers,
        tasks: Tasks,
        operations: Operations,
    ) -> None:
        self._context = context
        self._allocator = allocator
        self._agents = agents
        self._offers = offers
        self._tasks = tasks
        self._operations = operations

    def accept(self, framework: Framework, call: Call.Accept) -> None:
        if all(
            op.type == "LAUNCH" and op.launch and not op.launch.task_infos for op in call.operations
        ):
            self._offers.decline(framework, call)  # Drivers decline by launching nothing.
            return
        offers = self._offers.take(framework, call.offer_ids)
        if problem := _offers_problem(offers, call.offer_ids):
            for operation in call.operations:
                self._refuse(framework, operation, problem, "REASON_INVALID_OFFERS")
            return
        framework_role, agent = (
            offers[0].framework_role,
            self._agents.registered[offers[0].agent.id],
        )
        left = offered = functools.reduce(pooled, [offer.resources for offer in offers])
        for operation in call.operations:
            framework.stats.operations[operation.type] += 1
            try:
                if operation.type in ("LAUNCH", "LAUNCH_GROUP"):
                    left = self._launch(framework, agent, offers, operation, left)
                else:
                    left = self._convert(
                        framework, agent, framework_role.role.name, operation, left
                    )
            except Refusal as refusal:
                self._refuse(framework, operation, str(refusal))
        self._allocator.forget_declines(framework_role)
        if seconds := refusal_seconds(call.filters):
            unconverted = left.without(left.without(offered))
            now = self._context.now
            self._allocator.refuse(framework_role, agent.ledger, unconverted, seconds, now)

    def _launch(
        self,
        framework: Framework,
        agent: Agent,
        offers: list[Offer],
        operation: _OfferOperation,
        left: Resources,
    ) -> Resources:
        """Launch tasks, and return what later operations may use."""
        if operation.id:
            raise Refusal(
                f"A {operation.type} must have no id; its tasks' statuses are its feedback"
            )
        launcher = Launcher(
            self._context, self._allocator, self._tasks, framework, agent, offers, left
        )
        if operation.type == "LAUNCH":
            launcher.launch(required(operation.launch, "launch").task_infos)
        else:
            launcher.launch_group(required(operation.launch_group, "launch_group"))
        return launcher.left

    def _convert(
        self,
        framework: Framework,
        agent: Agent,
        role: str,
        operation: _OfferOperation,
        left: Resources,
    ) -> Resources:
        """Change a reservation or a volume, and return what later operations may use."""
        if operation.id and (name := operation.id.value) in framework.operations:
            raise Refusal(f"The operation id {name!r} is in use until it is acknowledged")
        conversion = self._operations.checked_conversion(agent, operation)
        if operation.type == "RESERVE" and operation.reserve:
            _check_reserve(framework, role, operation.reserve, conversion)
        creates_shared = operation.type == "CREATE" and any(k.shared for k in conversion.after)
        if creates_shared and "SHARED_RESOURCES" not in framework.capabilities:
            raise Refusal("CREATE: a shared volume needs the capability SHARED_RESOURCES")
        body = getattr(operation, str(operation.type).lower())
        acls = self._context.settings.acls
        authorization.check_frameworks_operation(acls, framework, body, agent.ledger.total)
        if not left.contains(conversion.before):
            raise Refusal(
                f"{operation.type} needs {conversion.before},"
                f" but what is left of the offer is {left}"
            )
        self._operations.apply(agent, _for_agent(operation, role), conversion, framework)
        if operation.type in RESIZES:
            return left - conversion.before
        return conversion.applied_to(left)

    def _refuse(
        self,
        framework: Framework,
        operation: _OfferOperation,
        cause: str,
        reason: mesos.TaskStatusReason | None = None,
    ) -> None:
        """Report that an operation was not carried out. With a `reason`, it was not at fault."""
        state: mesos.TaskState = "TASK_DROPPED" if reason else "TASK_ERROR"
        if operation.type == "LAUNCH" and operation.launch:
            infos = operation.launch.task_infos
            self._tasks.refuse(framework, infos, state, reason or "REASON_TASK_INVALID", cause)
        elif operation.type == "LAUNCH_GROUP" and operation.launch_group:
            infos = operation.launch_group.task_group.tasks
            self._tasks.refuse(
                framework, infos, state, reason or "REASON_TASK_GROUP_INVALID", cause
            )
        elif operation.id:
            status = mesos.OperationStatus("OPERATION_ERROR", operation.id, cause)
            self._context.tell_operation_status(framework, status)
        else:
            _log.warning(
                "Dropping an operation of framework {framework_id}: {}",
                cause,
                framework_id=framework.id,
            )


def _offers_problem(offers: list[Offer], ids: tuple[mesos.OfferID, ...]) -> str | None:
    """Return why the offers that were found for `ids` cannot be used together, if they cannot."""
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


def _check_reserve(
    framework: Framework, role: str, reserve: _OfferOperation.Reserve, conversion: Conversion
) -> None:
    """Check what binds a framework's reservation, and not an operator's."""
    check_allocation_role(reserve.resources, role, "RESERVE")
    if reserve.source:
        raise Refusal("RESERVE: only an operator may give a source")
    for kind in conversion.after:
        if kind.role != role:
            raise Refusal(f"RESERVE: an offer for {role!r} cannot be reserved for {kind.role!r}")
        if len(kind.reservations) > 1 and "RESERVATION_REFINEMENT" not in framework.capabilities:
            raise Refusal("RESERVE: refining needs the capability RESERVATION_REFINEMENT")


def _for_agent(operation: _OfferOperation, role: str) -> _OfferOperation:
    """Return the operation with every resource in the refined format, and `allocation_info`."""
    field = str(operation.type).lower()
    body = getattr(operation, field)
    changes: dict[str, object] = {}
    for name, value in asdict(body).items():
        if isinstance(value, tuple):
            changes[name] = restyle(value, Format.REFINED, role)
        elif isinstance(value, mesos.Resource):
            (changes[name],) = restyle((value,), Format.REFINED, role)
    return replace(operation, **{field: replace(body, **changes)})

"""Agents, frameworks and roles as the v0 endpoints show them."""

from collections.abc import Callable
from typing import Any

from runrig._internal.master.api.accounts import RoleView
from runrig._internal.master.authorized_view import AuthorizedCluster
from runrig._internal.master.core.records import Executor, Framework, roles_of
from runrig._internal.master.core.views import AgentView, FrameworkView, OfferView
from runrig._internal.net.link.messages import AGENT_CAPABILITIES
from runrig._internal.resources import Format, Resources, quantities, to_wire, unreserved
from runrig._internal.resources.summary import by_reservation, summarise, summarise_attributes
from runrig._internal.server.api import v0_models
from runrig._internal.server.api.documents import Document, Rows
from runrig.wire import MESOS_VERSION, mesos
from runrig.wire._redaction import without_secrets


def agent_info(info: mesos.AgentInfo) -> Document:
    return _present(
        id=info.id and info.id.value,
        hostname=info.hostname,
        port=info.port,
        attributes=summarise_attributes(info.attributes),
        domain=info.domain,
    )


def agent(view: AgentView) -> Document:
    return agent_info(view.info) | _present(
        pid=view.agent.pid,
        registered_time=view.agent.registered_at,
        reregistered_time=view.reregistered_at,
        resources=summarise(view.total),
        used_resources=summarise(Resources.sum(view.allocated.values())),
        offered_resources=summarise(Resources.sum(offer.resources for offer in view.offers)),
        reserved_resources={
            role: summarise(part) for role, part in by_reservation(view.total).items()
        },
        unreserved_resources=summarise(unreserved(view.total)),
        active=view.active,
        deactivated=view.hold is not None,
        version=MESOS_VERSION,
        capabilities=AGENT_CAPABILITIES,
        drain_info=view.drain_info,
        estimated_drain_start_time_seconds=view.hold and view.hold.since,
    )


def agent_in_full(view: AgentView) -> Document:
    message, reserved = view.message(), by_reservation(view.total)
    return agent(view) | {
        "reserved_resources_full": {
            role: to_wire(part, Format.ENDPOINT) for role, part in reserved.items()
        },
        "unreserved_resources_full": to_wire(unreserved(view.total), Format.ENDPOINT),
        "used_resources_full": message.allocated_resources,
        "offered_resources_full": message.offered_resources,
    }


def framework_summary(view: FrameworkView) -> Document:
    info = view.info
    return {
        "id": view.framework.id,
        "name": info.name,
        "used_resources": summarise(_allocated(view)),
        "offered_resources": summarise(_offered(view)),
        "capabilities": [capability.type or "UNKNOWN" for capability in info.capabilities],
        "hostname": info.hostname or "",
        "webui_url": info.webui_url or "",
        "active": view.connected,
        "connected": view.connected,
        "recovered": view.recovered,
    }


def framework_snapshot(sight: AuthorizedCluster, framework: Framework) -> Callable[[], Document]:
    """Take the picture now. The function renders it."""
    view = FrameworkView.of(sight.cluster, framework)
    lists = {
        **{
            name: Rows(tasks, v0_models.task)
            for name, tasks in sight.task_lists([framework]).items()
        },
        "offers": Rows(view.offers, _offer),
        "executors": Rows(sight.executors(framework), _executor),
    }
    return lambda: framework_summary(view) | _framework_details(view) | lists


def _framework_details(view: FrameworkView) -> Document:
    info, registered_at = view.info, view.framework.registered_at
    multi_role = "MULTI_ROLE" in view.framework.capabilities
    return _present(
        user=info.user,
        failover_timeout=info.failover_timeout or 0.0,
        checkpoint=bool(info.checkpoint),
        registered_time=registered_at,
        reregistered_time=view.reregistered_at,
        unregistered_time=view.removed_at or 0.0,
        principal=info.principal,
        resources=summarise(_allocated(view) + _offered(view)),
        roles=info.roles if multi_role else None,
        role=None if multi_role else next(iter(roles_of(info)), None),
        labels=info.labels and info.labels.labels,
        offer_constraints=view.constraints,
    )


def _allocated(view: FrameworkView) -> Resources:
    return Resources.sum(part for parts in view.allocated.values() for part in parts)


def _offered(view: FrameworkView) -> Resources:
    return Resources.sum(entry.offer.resources for entry in view.offers)


def _offer(view: OfferView) -> Document:
    offer = view.offer
    return {
        "id": offer.id,
        "framework_id": offer.framework_role.framework_id,
        "allocation_info": {"role": offer.framework_role.role.name},
        "slave_id": view.agent.id,
        "resources": summarise(offer.resources),
    }


def _executor(executor: Executor) -> Document:
    info = without_secrets(executor.info)
    command = info.command or mesos.CommandInfo()
    return _present(
        executor_id=info.executor_id.value,
        name=info.name or "",
        framework_id=executor.framework.id,
        command=_present(
            shell=command.shell,
            value=command.value,
            argv=command.arguments,
            environment=command.environment,
            uris=command.uris,
        ),
        resources=summarise(executor.resources),
        role=executor.role,
        labels=info.labels and info.labels.labels,
        type=info.type,
        slave_id=executor.agent.id,
    )


def role(view: RoleView) -> Document:
    shown = {name: quantities.to_numbers(amounts) for name, amounts in view.accounts.items()}
    offered_or_allocated = quantities.total(view.accounts["offered"], view.accounts["allocated"])
    quota = {
        "role": view.name,
        "guarantee": quantities.to_numbers(view.guarantees),
        "limit": quantities.to_numbers(view.limits),
        "consumed": shown.pop("consumed"),
    }
    return shown | {
        "name": view.name,
        "weight": view.weight,
        "quota": quota,
        "resources": quantities.to_numbers(offered_or_allocated),
        "frameworks": view.frameworks,
    }


def _present(**fields: Any) -> Document:
    return {name: value for name, value in fields.items() if value is not None}

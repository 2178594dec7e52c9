"""Agents, frameworks and roles as the v0 endpoints show them."""

from collections.abc import Callable
from typing import Any

from runrig._internal.master.api.figures import RoleSnapshot
from runrig._internal.master.core.state.records import Executor, Framework, roles_of
from runrig._internal.master.core.state.snapshots import (
    AgentSnapshot,
    FrameworkSnapshot,
    OfferSnapshot,
)
from runrig._internal.master.core.views import AuthorizedCluster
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


def agent(snapshot: AgentSnapshot) -> Document:
    return agent_info(snapshot.info) | _present(
        pid=snapshot.agent.pid,
        registered_time=snapshot.agent.registered_at,
        reregistered_time=snapshot.reregistered_at,
        resources=summarise(snapshot.total),
        used_resources=summarise(Resources.sum(snapshot.allocated.values())),
        offered_resources=summarise(Resources.sum(offer.resources for offer in snapshot.offers)),
        reserved_resources={
            role: summarise(part) for role, part in by_reservation(snapshot.total).items()
        },
        unreserved_resources=summarise(unreserved(snapshot.total)),
        active=snapshot.active,
        deactivated=snapshot.cordon is not None,
        version=MESOS_VERSION,
        capabilities=AGENT_CAPABILITIES,
        drain_info=snapshot.drain_info,
        estimated_drain_start_time_seconds=snapshot.cordon and snapshot.cordon.since,
    )


def agent_in_full(snapshot: AgentSnapshot) -> Document:
    """Return an agent with each of its resources spelled out, as /slaves has it."""
    message, reserved = snapshot.message(), by_reservation(snapshot.total)
    return agent(snapshot) | {
        "reserved_resources_full": {
            role: to_wire(part, Format.ENDPOINT) for role, part in reserved.items()
        },
        "unreserved_resources_full": to_wire(unreserved(snapshot.total), Format.ENDPOINT),
        "used_resources_full": message.allocated_resources,
        "offered_resources_full": message.offered_resources,
    }


def framework_summary(snapshot: FrameworkSnapshot) -> Document:
    info = snapshot.info
    return {
        "id": snapshot.framework.id,
        "name": info.name,
        "used_resources": summarise(_allocated(snapshot)),
        "offered_resources": summarise(_offered(snapshot)),
        "capabilities": [capability.type or "UNKNOWN" for capability in info.capabilities],
        "hostname": info.hostname or "",
        "webui_url": info.webui_url or "",
        "active": snapshot.connected,
        "connected": snapshot.connected,
        "recovered": snapshot.recovered,
    }


def framework_snapshot(view: AuthorizedCluster, framework: Framework) -> Callable[[], Document]:
    """Take a snapshot of a framework and its tasks, and return the function that renders it."""
    snapshot = view.cluster.framework_snapshot(framework)
    lists = {
        **{
            name: Rows(tasks, v0_models.task)
            for name, tasks in view.task_lists([framework]).items()
        },
        "offers": Rows(snapshot.offers, _offer),
        "executors": Rows(view.executors(framework), _executor),
    }
    return lambda: framework_summary(snapshot) | _framework_details(snapshot) | lists


def _framework_details(snapshot: FrameworkSnapshot) -> Document:
    info, registered_at = snapshot.info, snapshot.framework.registered_at
    multi_role = "MULTI_ROLE" in snapshot.framework.capabilities
    return _present(
        user=info.user,
        failover_timeout=info.failover_timeout or 0.0,
        checkpoint=bool(info.checkpoint),
        registered_time=registered_at,
        reregistered_time=snapshot.reregistered_at,
        unregistered_time=snapshot.removed_at or 0.0,
        principal=info.principal,
        resources=summarise(_allocated(snapshot) + _offered(snapshot)),
        roles=info.roles if multi_role else None,
        role=None if multi_role else next(iter(roles_of(info)), None),
        labels=info.labels and info.labels.labels,
        offer_constraints=snapshot.constraints,
    )


def _allocated(snapshot: FrameworkSnapshot) -> Resources:
    return Resources.sum(part for parts in snapshot.allocated.values() for part in parts)


def _offered(snapshot: FrameworkSnapshot) -> Resources:
    return Resources.sum(entry.offer.resources for entry in snapshot.offers)


def _offer(snapshot: OfferSnapshot) -> Document:
    offer = snapshot.offer
    return {
        "id": offer.id,
        "framework_id": offer.framework_role.framework_id,
        "allocation_info": {"role": offer.framework_role.role.name},
        "slave_id": snapshot.agent.id,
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


def role(snapshot: RoleSnapshot) -> Document:
    shown = {name: quantities.to_numbers(amounts) for name, amounts in snapshot.accounts.items()}
    offered_or_allocated = quantities.total(
        snapshot.accounts["offered"], snapshot.accounts["allocated"]
    )
    quota = {
        "role": snapshot.name,
        "guarantee": quantities.to_numbers(snapshot.guarantees),
        "limit": quantities.to_numbers(snapshot.limits),
        "consumed": shown.pop("consumed"),
    }
    return shown | {
        "name": snapshot.name,
        "weight": snapshot.weight,
        "quota": quota,
        "resources": quantities.to_numbers(offered_or_allocated),
        "frameworks": snapshot.frameworks,
    }


def _present(**fields: Any) -> Document:
    """Return the fields that are not None."""
    return {name: value for name, value in fields.items() if value is not None}

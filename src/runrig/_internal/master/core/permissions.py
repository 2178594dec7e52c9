"""The ACLs that govern the operator's changes."""

from runrig._internal.auth.acls import Action, Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.core import authorization, operator_calls, shares
from runrig._internal.master.core.cluster import Cluster
from runrig._internal.resources import NOTHING
from runrig.wire.master import Call

_INDIVISIBLE: dict[str | None, Action] = {
    "UPDATE_MAINTENANCE_SCHEDULE": "update_maintenance_schedules",
    "START_MAINTENANCE": "start_maintenances",
    "STOP_MAINTENANCE": "stop_maintenances",
    "DRAIN_AGENT": "drain_agents",
    "DEACTIVATE_AGENT": "deactivate_agents",
    "REACTIVATE_AGENT": "reactivate_agents",
    "MARK_AGENT_GONE": "mark_agents_gone",
}


def check_change(cluster: Cluster, caller: Caller, call: Call) -> None:
    """A call that is not listed here is refused, so a new one cannot be left open."""
    if action := _INDIVISIBLE.get(call.type):
        caller.require(action)
        return
    field = str(call.type).lower()
    body = required(getattr(call, field), field)
    if call.type in operator_calls.ON_AN_AGENT:
        agent = cluster.agents.get(required(body.agent_id, f"{field}.agent_id").value)
        authorization.check_operation(caller, body, agent.ledger.total if agent else NOTHING)
        return
    match body:
        case Call.UpdateWeights(weight_infos=infos):
            _check_each(caller, "update_weights", [info.role for info in infos])
        case Call.UpdateQuota(quota_configs=configs):
            _check_each(caller, "update_quotas", [config.role for config in configs])
            for config in () if caller.is_operator else configs:
                if config.keep_seconds != shares.keep_of(cluster, config.role):
                    raise Refusal(
                        f"Only an operator may change how long role {config.role[:300]!r} keeps"
                        " its jobs' output",
                        ErrorCode.FORBIDDEN,
                    )
        case Call.SetQuota(quota_request=request):
            caller.require("update_quotas", request.role)
        case Call.RemoveQuota(role=role):
            caller.require("update_quotas", role)
        case Call.Teardown(framework_id=framework_id):
            if framework := cluster.frameworks.get(framework_id.value):
                if caller.is_local:
                    authorization.check_owner(str(caller.principal), framework)
                    caller = caller.acls.caller(None)
                caller.require("teardown_frameworks", framework.info.principal)
        case _:
            raise Refusal(f"{call.type} is not supported", ErrorCode.UNSUPPORTED)


def _check_each(caller: Caller, action: Action, roles: list[str | None]) -> None:
    for role in roles or [None]:
        caller.require(action, role)

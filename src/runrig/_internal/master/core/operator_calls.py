"""The operator's calls that change something: authorizing them, and making them one at a time.

A change is checked against the present state, and applied once it is on disk. So that it is applied
to the state that it was checked against, the next change begins only when it has been answered.
Operations on an agent's resources need no such wait, since they count at once.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any

from runrig._internal.auth.acls import Action, Caller
from runrig._internal.base.errors import ErrorCode, Refusal, required
from runrig._internal.master.core import authorization
from runrig._internal.master.core.agents.drains import Drains
from runrig._internal.master.core.agents.maintenance import Maintenance
from runrig._internal.master.core.agents.removal import AgentRemoval
from runrig._internal.master.core.effects import AGENT_OPERATIONS, Answer
from runrig._internal.master.core.frameworks.subscriptions import Subscriptions
from runrig._internal.master.core.state.agent_registry import AgentRegistry
from runrig._internal.master.core.state.context import internal_error
from runrig._internal.master.core.state.framework_registry import FrameworkRegistry
from runrig._internal.master.core.work.operations import Operations
from runrig._internal.master.core.work.quotas import Quotas
from runrig._internal.resources import NOTHING
from runrig.wire import mesos
from runrig.wire.master import Call
from runrig.wire.quota import QuotaConfig

_OfferOperation = mesos.Offer.Operation

# The calls that the ACLs allow or refuse whatever they are about.
_ACTION_BY_CALL: dict[str | None, Action] = {
    "UPDATE_MAINTENANCE_SCHEDULE": "update_maintenance_schedules",
    "START_MAINTENANCE": "start_maintenances",
    "STOP_MAINTENANCE": "stop_maintenances",
    "DRAIN_AGENT": "drain_agents",
    "DEACTIVATE_AGENT": "deactivate_agents",
    "REACTIVATE_AGENT": "reactivate_agents",
    "MARK_AGENT_GONE": "mark_agents_gone",
}


class OperatorCalls:
    """Authorizes each change, and passes it to whoever owns its subject."""

    def __init__(
        self,
        agents: AgentRegistry,
        frameworks: FrameworkRegistry,
        subscriptions: Subscriptions,
        operations: Operations,
        quotas: Quotas,
        removal: AgentRemoval,
        drains: Drains,
        maintenance: Maintenance,
    ) -> None:
        self._agents = agents
        self._frameworks = frameworks
        self._subscriptions = subscriptions
        self._operations = operations
        self._quotas = quotas
        self._removal = removal
        self._drains = drains
        self._maintenance = maintenance
        self._waiting: deque[tuple[Caller, Call, Answer]] = deque()
        self._is_changing = False

    def handle(self, caller: Caller, call: Call, answer: Answer) -> None:
        """Carry out a call, now or after those before it, and answer it."""
        try:
            self._authorize(caller, call)
            if call.type in AGENT_OPERATIONS:
                self._operate_on_agent(call, answer)
                return
        except Refusal as refusal:
            answer(refusal)
            return
        self._waiting.append((caller, call, answer))
        self.begin_next()

    def can_begin_next(self) -> bool:
        return bool(self._waiting) and not self._is_changing

    def begin_next(self) -> None:
        """Begin the waiting changes in order, until one has to wait for the disk."""
        while self.can_begin_next():
            self._begin(*self._waiting.popleft())

    def _begin(self, caller: Caller, call: Call, answer: Answer) -> None:
        def answered(refusal: Refusal | None) -> None:
            self._is_changing = False
            answer(refusal)

        self._is_changing = True
        try:
            self._authorize(caller, call)  # Again, since some rights depend on the state.
            self._change(call, answered)
        except Refusal as refusal:
            answered(refusal)
        except Exception:  # Our mistake, but it must not hold up every later change.
            answered(internal_error())
            raise

    def _authorize(self, caller: Caller, call: Call) -> None:
        """Check the ACLs. A call that is not listed is refused, so a new one is not left open."""
        if action := _ACTION_BY_CALL.get(call.type):
            caller.require(action)
            return
        body = _body(call)
        if call.type in AGENT_OPERATIONS:
            agent = self._agents.registered.get(_agent_id(call))
            authorization.check_operation(caller, body, agent.ledger.total if agent else NOTHING)
            return
        match body:
            case Call.UpdateWeights(weight_infos=infos):
                _require_for_each(caller, "update_weights", [info.role for info in infos])
            case Call.UpdateQuota(quota_configs=configs):
                _require_for_each(caller, "update_quotas", [config.role for config in configs])
                self._check_operators_settings(caller, configs)
            case Call.UpdateRoles(quota_configs=configs, weight_infos=infos, unweighted=unweighted):
                weighed = [*(info.role for info in infos), *unweighted]
                if weighed:
                    _require_for_each(caller, "update_weights", weighed)
                if (named := (*configs, *body.expected_configs)) or not weighed:
                    _require_for_each(caller, "update_quotas", [config.role for config in named])
                self._check_operators_settings(caller, configs)
            case Call.SetQuota(quota_request=request):
                caller.require("update_quotas", request.role)
            case Call.RemoveQuota(role=role):
                caller.require("update_quotas", role)
            case Call.Teardown(framework_id=framework_id):
                if framework := self._frameworks.registered.get(framework_id.value):
                    authorization.check_teardown(caller, framework)
            case _:
                raise Refusal(f"{call.type} is not supported", ErrorCode.UNSUPPORTED)

    def _check_operators_settings(self, caller: Caller, configs: Iterable[QuotaConfig]) -> None:
        """Refuse anyone but an operator the settings that the right to set a quota leaves out."""
        for config in () if caller.is_operator else configs:
            old, role = self._quotas.of(config.role), repr(config.role[:300])
            if config.keep_seconds != old.keep:
                setting = f"how long role {role} keeps its jobs' output"
            elif self._quotas.policy_from(config) != old.policy:
                setting = f"the members, user limits, times and budgets of role {role}"
            else:
                continue
            raise Refusal(f"Only an operator may change {setting}", ErrorCode.FORBIDDEN)

    def _change(self, call: Call, answer: Answer) -> None:
        match _body(call):
            case Call.UpdateWeights(weight_infos=infos):
                self._quotas.update_weights(infos, answer)
            case Call.UpdateQuota(quota_configs=configs, force=force):
                self._quotas.update_quota(configs, bool(force), answer)
            case Call.UpdateRoles() as update:
                self._quotas.update_roles(update, answer)
            case Call.SetQuota(quota_request=request):
                self._quotas.set_quota(request, answer)
            case Call.RemoveQuota(role=role):
                self._quotas.remove_quota(role, answer)
            case Call.UpdateMaintenanceSchedule(schedule=schedule):
                self._maintenance.update_schedule(schedule, answer)
            case Call.StartMaintenance(machines=machines):
                self._maintenance.start(machines, answer)
            case Call.StopMaintenance(machines=machines):
                self._maintenance.stop(machines, answer)
            case Call.DrainAgent() as drain:
                self._drains.drain(drain, answer)
            case Call.DeactivateAgent() as deactivation:
                self._drains.deactivate(deactivation, answer)
            case Call.ReactivateAgent(agent_id=agent_id):
                self._drains.reactivate(agent_id.value, answer)
            case Call.MarkAgentGone(agent_id=agent_id):
                self._removal.mark_gone(agent_id.value, answer)
            case Call.Teardown(framework_id=framework_id):
                if (framework := self._frameworks.registered.get(framework_id.value)) is None:
                    raise Refusal(f"framework_id: no framework has the id {framework_id.value!r}")
                self._subscriptions.remove(framework, answer)
            case _:
                raise Refusal(f"{call.type} is not supported", ErrorCode.UNSUPPORTED)

    def _operate_on_agent(self, call: Call, answer: Answer) -> None:
        operation, agent_id = _as_operation(call), _agent_id(call)
        if (agent := self._agents.registered.get(agent_id)) is None:
            raise Refusal(f"agent_id: no agent has the id {agent_id!r}")
        self._operations.apply_for_operator(agent, operation, answer)


def _body(call: Call) -> Any:
    """Return the field that is named after the call's type."""
    field = str(call.type).lower()
    return required(getattr(call, field, None), field)


def _agent_id(call: Call) -> str:
    agent_id: mesos.AgentID = required(_body(call).agent_id, f"{str(call.type).lower()}.agent_id")
    return agent_id.value


def _as_operation(call: Call) -> _OfferOperation:
    """Return the operation by which a framework would do what the call asks."""
    match _body(call):
        case Call.ReserveResources(source=source, resources=resources):
            if any(resource.allocation_info for resource in resources):
                raise Refusal("resources: an operator's reservation must have no allocation_info")
            return _OfferOperation("RESERVE", reserve=_OfferOperation.Reserve(source, resources))
        case Call.UnreserveResources(resources=resources):
            return _OfferOperation("UNRESERVE", unreserve=_OfferOperation.Unreserve(resources))
        case Call.CreateVolumes(volumes=volumes, ownership=ownership):
            return _OfferOperation("CREATE", create=_OfferOperation.Create(volumes, ownership))
        case Call.DestroyVolumes(volumes=volumes):
            return _OfferOperation("DESTROY", destroy=_OfferOperation.Destroy(volumes))
        case Call.GrowVolume(volume=volume, addition=addition, target=target):
            grow = _OfferOperation.GrowVolume(volume, addition, target)
            return _OfferOperation("GROW_VOLUME", grow_volume=grow)
        case Call.ShrinkVolume(volume=volume, subtract=subtract, target=target):
            shrink = _OfferOperation.ShrinkVolume(volume, subtract, target)
            return _OfferOperation("SHRINK_VOLUME", shrink_volume=shrink)
    raise AssertionError(f"{call.type} is no operation on an agent")


def _require_for_each(caller: Caller, action: Action, roles: list[str | None]) -> None:
    """Require the action for each role. A call that names none needs it for all."""
    for role in roles or [None]:
        caller.require(action, role)

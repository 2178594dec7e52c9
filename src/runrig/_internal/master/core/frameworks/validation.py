"""What a framework may say about itself in SUBSCRIBE and UPDATE_FRAMEWORK."""

import math

from runrig._internal.base.errors import Refusal
from runrig._internal.master.core.settings import MasterSettings
from runrig._internal.master.core.state.records import capabilities_of, is_queue, roles_of
from runrig._internal.master.core.validation import check_role, is_listed
from runrig._internal.resources import Quantities, ResourceError, quantities
from runrig._internal.resources.constraints import Constraints
from runrig._internal.resources.names import id_problem, role_problem
from runrig._internal.scheduling.model import Preferences
from runrig.wire import mesos
from runrig.wire.scheduler import Call

MAX_ROLES = 10_000


def checked_roles(
    settings: MasterSettings, call: Call.Subscribe | Call.UpdateFramework
) -> dict[str, Preferences]:
    """Check the call, and return what the framework wants in each of its roles."""
    info = call.framework_info
    _check_info(settings, info)
    roles = dict.fromkeys(roles_of(info))
    constraints = (call.offer_constraints and call.offer_constraints.role_constraints) or {}
    named = {"suppressed_roles": call.suppressed_roles, "offer_constraints": tuple(constraints)}
    for field, names in named.items():
        for name in names:
            if name not in roles:
                raise Refusal(f"{field} names {name!r}, which is not one of the framework's roles")
    capabilities, filters = capabilities_of(info), info.offer_filters or {}
    minimums = {role: _minimum(role, given) for role, given in filters.items()}
    compiled = {
        role: Constraints.of(group.attribute_constraints for group in given.groups)
        for role, given in constraints.items()
    }
    return {
        role: Preferences(
            gpus="GPU_RESOURCES" in capabilities,
            shared_volumes="SHARED_RESOURCES" in capabilities,
            refined_reservations="RESERVATION_REFINEMENT" in capabilities,
            other_regions="REGION_AWARE" in capabilities,
            demand_driven="DEMAND_DRIVEN" in capabilities,
            runs_jobs=is_queue(info),
            constraints=compiled.get(role),
            minimum=minimums.get(role),
        )
        for role in roles
        if is_listed(settings, role)
    }


def _check_info(settings: MasterSettings, info: mesos.FrameworkInfo) -> None:
    if "MULTI_ROLE" in capabilities_of(info):
        if info.role is not None:
            raise Refusal("With MULTI_ROLE, give framework_info.roles and not framework_info.role")
    elif info.roles:
        raise Refusal("framework_info.roles needs the capability MULTI_ROLE")
    if len(info.roles) > MAX_ROLES:
        raise Refusal(f"framework_info.roles has more than the limit of {MAX_ROLES}")
    if len(set(info.roles)) < len(info.roles):
        raise Refusal("framework_info.roles has a role twice")
    for role in roles_of(info):
        # A job whose role has since been taken off --roles must not stop everyone's.
        if role_problem(role) or not is_queue(info):
            check_role(settings, role)
    if info.id and (problem := id_problem(info.id.value, "framework_info.id")):
        raise Refusal(problem)
    if not math.isfinite(info.failover_timeout or 0):
        raise Refusal("framework_info.failover_timeout must be a finite number of seconds")
    if info.user == "root" and not settings.root_submissions:
        raise Refusal("The user 'root' may not run frameworks, because of --no-root_submissions")


def _minimum(role: str, filters: mesos.OfferFilters) -> tuple[Quantities, ...] | None:
    """Return the framework's own --min_allocatable_resources for the role, if it sets any."""
    if filters.min_allocatable_resources is None:
        return None
    field = f"framework_info.offer_filters[{role!r}]"
    try:
        options = filters.min_allocatable_resources.quantities
        return tuple(quantities.from_scalars(option.quantities, field) for option in options)
    except ResourceError as error:
        raise Refusal(str(error)) from None

"""From the options and the roles file to a scenario, refusing what a master would refuse."""

from collections.abc import Mapping

from runrig._internal.base.errors import Refusal
from runrig._internal.cli.amounts import Amounts, amount_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.role_settings import (
    RoleSettings,
    changes_between,
    guarantee_warnings,
    read_role_file,
)
from runrig._internal.cli.output import printable, warn
from runrig._internal.cli.simulate.options import Options
from runrig._internal.resources import Quantities, to_thousandths
from runrig._internal.resources.names import is_within
from runrig._internal.scheduling.roles import NO_QUOTA, Quota, guaranteed_in_all
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig._internal.simulation.scenario import Scenario
from runrig._internal.simulation.traces import Trace


def scenario_of(options: Options) -> Scenario:
    resources = options.resources.resources()
    if resources.scalars.get("cpus", 0) < 1000:
        raise CommandError("--resources must give each agent a CPU or more, as in cpus:32")
    if not resources.plain:
        raise CommandError("--resources cannot reserve for a role here; use a guarantee in --roles")
    roles = read_role_file(options.roles) if options.roles else {}
    scenario = Scenario(
        agents=options.agents,
        resources=resources,
        weights={role: settings.weight for role, settings in roles.items()},
        quotas={role: _quota(settings) for role, settings in roles.items()},
        honours_guarantees=options.guarantees,
        load=options.load,
        policy=AllocatorSettings(offer_hold=options.offer_hold),
        preemption=options.preemption_settings,
    )
    if scenario.quotas.get("*", NO_QUOTA) != NO_QUOTA:
        raise CommandError("--roles: the role '*' cannot have quota")
    _check_guarantees(scenario)
    _warn_of_names(scenario, roles)
    return scenario


def warn_of_idle_roles(scenario: Scenario, trace: Trace) -> None:
    used = {job.role for job in trace.jobs}
    for role in scenario.quotas:
        if not any(is_within(each, role) for each in used):
            warn(f"--roles names {role!r}, but no job has that role")


def _quota(settings: RoleSettings) -> Quota:
    guarantees, limits = _quantities(settings.guarantee), _quantities(settings.limit)
    return Quota(guarantees, limits, settings.preemptible, settings.grace, settings.min_run)


def _quantities(amounts: Amounts) -> Quantities:
    return {name: to_thousandths(amount, name) for name, amount in amounts.items()}


def _check_guarantees(scenario: Scenario) -> None:
    try:
        guaranteed = guaranteed_in_all(scenario.quotas)
    except Refusal as refusal:
        raise CommandError(printable(f"--roles: {refusal}")) from None
    for name, amount in guaranteed.items():
        if 0 < (total := scenario.total(name)) < amount:
            warn(
                f"the guarantees of {name} add up to {amount_text(name, amount / 1000)}, but the"
                f" cluster has {amount_text(name, total / 1000)}; a master would need --force"
            )


def _warn_of_names(scenario: Scenario, roles: Mapping[str, RoleSettings]) -> None:
    named = {name for each in roles.values() for name in (*each.guarantee, *each.limit)}
    used = {"cpus", "mem"} & scenario.resources.scalars.keys()
    for name in sorted(named - used):
        warn(f"--roles names {name!r}, which no replayed job uses")
    for warning in guarantee_warnings(roles, changes_between({}, roles)):
        warn(warning)

"""The command line of a replay, and the scenario that it and the roles file describe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from runrig._internal.base.errors import Refusal
from runrig._internal.base.group_watch import groups_by_user
from runrig._internal.cli.amounts import Amounts, amount_text
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.role_settings import (
    AMOUNTS,
    RoleSettings,
    changes_between,
    guarantee_warnings,
    read_role_file,
)
from runrig._internal.cli.output import printable, warn
from runrig._internal.cli.servers import startup
from runrig._internal.flags import flag, required_flag
from runrig._internal.flags.catalog import Catalog
from runrig._internal.flags.fields import flags_of
from runrig._internal.flags.parsers import (
    BOOLEAN,
    DURATION_OR_ZERO,
    PATH,
    POSITIVE_DURATION,
    choice,
    integer,
    number,
)
from runrig._internal.flags.resources import RESOURCES, ROLE
from runrig._internal.flags.settings import canonical_name
from runrig._internal.master.preemption_flags import PreemptionConfig
from runrig._internal.resources import Quantities, to_thousandths
from runrig._internal.resources.names import is_within
from runrig._internal.resources.text import DeclaredResources
from runrig._internal.scheduling.policy import Policy
from runrig._internal.scheduling.roles import NO_QUOTA, Quota, guaranteed_in_all
from runrig._internal.scheduling.settings import AllocatorSettings
from runrig._internal.simulation.replay.scenario import Scenario
from runrig._internal.simulation.traces import MEMORY_UNITS, Trace

_DESCRIPTION = (
    "Replay a trace of jobs through the real job queue and master, on a virtual clock."
    " TRACE is in the Standard Workload Format, or is a .csv file with the columns submit_time,"
    " run_time, cpus and user; either may be gzipped (.gz). By default each user is a role."
    " For the fault simulator, see runrig simulate --faults --help."
)


@dataclass(frozen=True, kw_only=True)
class _TraceFlags:
    agents: int = required_flag(integer(1, 100_000), "How many agents the cluster has.")
    resources: DeclaredResources = required_flag(
        RESOURCES, "What each agent has, such as cpus:32. Jobs' memory counts only if mem is named."
    )
    roles: Path | None = flag(None, PATH, "Roles' settings, as for `runrig role apply`.")
    default_role: str | None = flag(
        None, ROLE, "The role of jobs for which the trace names none, in place of their user's."
    )
    guarantees: bool = flag(
        True,
        BOOLEAN,
        "Honour the guarantees in --roles. If not, the work that they would cover is still"
        " reported, for comparison.",
    )
    load: float = flag(1.0, number(0.001, 10**9), "Make arrivals this many times as dense.")
    swf_memory: str = flag(
        MEMORY_UNITS[0], choice(*MEMORY_UNITS), "The unit of an SWF trace's column 10."
    )
    json: bool = flag(False, BOOLEAN, "Print one JSON document in place of the table.")
    plot: Path | None = flag(None, PATH, "Chart use and waits in this .png, .svg or .pdf file.")
    offer_hold: float = flag(
        AllocatorSettings.offer_hold,
        POSITIVE_DURATION,
        "How long a job can be overtaken before room is gathered for it.",
    )
    usage_half_life: float = flag(
        AllocatorSettings.usage_half_life,
        DURATION_OR_ZERO,
        "How long past usage takes to count half as much in fair share. 0 ignores the past.",
    )


@dataclass(frozen=True, kw_only=True)
class ReplayOptions(PreemptionConfig, _TraceFlags):
    """All flags of a replay: its own, and the master's for preemption."""


_CATALOG = Catalog(flags_of(ReplayOptions), {})


def parse_options(arguments: list[str]) -> tuple[Path, ReplayOptions]:
    """Return the trace's path, and the flags."""
    startup.exit_on_help_or_version("simulate TRACE", _DESCRIPTION, _CATALOG, arguments)
    traces, flag_words = _split(arguments)
    settings = _CATALOG.from_command_line(flag_words)
    if not traces and not settings:
        raise CommandError("write runrig simulate TRACE --agents N --resources cpus:32, or --help")
    values, warnings = _CATALOG.resolve(settings)
    if len(traces) != 1:
        raise CommandError(f"name one trace file, not {len(traces)}")
    if "preemption_max_kill_grace" in values:
        warnings.append("--preemption_max_kill_grace has no effect: a replayed job ends at once")
    for warning in warnings:
        warn(warning)
    return Path(traces[0]), ReplayOptions(**values)


def _split(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Return the words that stand alone, and the flags with their values."""
    alone: list[str] = []
    flag_words: list[str] = []
    value_is_due = False
    for word in arguments:
        is_flag = word.startswith("--")
        (flag_words if is_flag or value_is_due else alone).append(word)
        known = _CATALOG.flags.get(canonical_name(word[2:])) if is_flag else None
        value_is_due = known is not None and known.parser is not BOOLEAN
    return alone, flag_words


def scenario_of(options: ReplayOptions) -> Scenario:
    """Return the scenario. Refuse roles that a master would refuse, and warn of doubtful ones."""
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
        quotas={role: _quota(role, settings) for role, settings in roles.items()},
        honours_guarantees=options.guarantees,
        load=options.load,
        offer_hold=options.offer_hold,
        usage_half_life=options.usage_half_life,
        preemption=options.preemption_settings,
    )
    if scenario.quotas.get("*", NO_QUOTA).bears_on_sharing:
        raise CommandError("--roles: the role '*' cannot have quota")
    _check_guarantees(scenario)
    _warn_of_names(scenario, roles)
    return scenario


def warn_of_idle_roles(scenario: Scenario, trace: Trace) -> None:
    used = {job.role for job in trace.jobs}
    for role in scenario.quotas:
        if not any(is_within(each, role) for each in used):
            warn(f"--roles names {role!r}, but no job has that role")


def with_groups_members(scenario: Scenario, trace: Trace) -> Scenario:
    """Return the scenario with the trace's users as members where this machine's groups say so.

    Warn of members who have no job.
    """
    users = {job.user for job in trace.jobs}
    named = {member for quota in scenario.quotas.values() for member in quota.policy.members}
    users_in: dict[str, list[str]] = {}
    if groups := frozenset(member[1:] for member in named if member.startswith("@")):
        for user, found in groups_by_user(sorted(users), groups).items():
            for group in found:
                users_in.setdefault(f"@{group}", []).append(user)
    for member in sorted(named - users - users_in.keys()):
        whose = "by a user in that group on this machine" if member[0] == "@" else "by that user"
        warn(f"--roles has the member {member!r}, but no job is {whose}")

    def expanded(quota: Quota) -> Quota:
        members = tuple(u for each in quota.policy.members for u in users_in.get(each, [each]))
        return quota._replace(policy=msgspec.structs.replace(quota.policy, members=members))

    return replace(scenario, quotas={role: expanded(q) for role, q in scenario.quotas.items()})


def _quota(role: str, settings: RoleSettings) -> Quota:
    guarantees, limits = _quantities(settings.guarantee), _quantities(settings.limit)
    try:
        policy = Policy.from_wire(settings.policy())
    except Refusal as refusal:
        raise CommandError(printable(f"--roles: role {role!r}: {refusal}")) from None
    times = settings.grace, settings.min_run
    return Quota(guarantees, limits, settings.preemptible, *times, policy=policy)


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
    named = {name for each in roles.values() for key in AMOUNTS for name in getattr(each, key)}
    used = {"cpus", "mem"} & scenario.resources.scalars.keys()
    for name in sorted(named - used):
        warn(f"--roles names {name!r}, which no replayed job uses")
    if any(each.idle_gpu_limit for each in roles.values()):
        warn("idle_gpu_limit in --roles has no effect: no replayed job uses GPUs")
    for warning in guarantee_warnings(roles, changes_between({}, roles)):
        warn(warning)

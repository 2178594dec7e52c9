"""`runrig share`: each role's and user's usage, share and rank."""

from collections.abc import Mapping

from runrig._internal.base.spelling import suggestion
from runrig._internal.base.units import exact_duration_text
from runrig._internal.cli.amounts import SIZES, amount_text, from_scalars, usual_order
from runrig._internal.cli.arguments import ArgumentParser, CommandError
from runrig._internal.cli.cluster.operator import open_operator
from runrig._internal.cli.connection import add_master_option
from runrig._internal.cli.output import add_json_option, print_json, say, table
from runrig._internal.resources.names import is_within
from runrig.wire import mesos
from runrig.wire.master import Response

Role = Response.GetShares.Role
User = Response.GetShares.User
_Usage = Mapping[str, mesos.Value.Scalar] | None

_ROLE_HEADER = ["ROLE", "RANK", "SHARE", "WEIGHT", "OF WEIGHTS", "OF USAGE", "EFFECTIVE", "USAGE"]
_USER_HEADER = ["ROLE", "USER", "RANK", "SHARE", "PAST", "PRESENT", "USAGE"]


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="runrig share",
        description="Show each role's and user's usage, share and rank. Rank 1 goes first, among"
        " sibling roles and among a role's users.",
    )
    parser.add_argument("role", nargs="?", help="show only this role and its sub-roles")
    add_master_option(parser)
    add_json_option(parser)
    options = parser.parse_args(arguments)
    with open_operator(options) as operator:
        shares = operator.shares()
    roles = _within(shares.roles, options.role) if options.role else shares.roles
    if options.json:
        documents = [_role_document(role) for role in roles]
        print_json({"usage_half_life_s": shares.half_life_seconds, "roles": documents})
    elif roles:
        _print_tables(roles, shares.half_life_seconds or 0)
    else:
        say("No role has work, usage or a setting yet.")
    return 0


def _within(roles: tuple[Role, ...], name: str) -> tuple[Role, ...]:
    if found := tuple(role for role in roles if is_within(role.name, name)):
        return found
    hint = suggestion(name, [role.name for role in roles], "", "see `runrig share`")
    raise CommandError(f"no role {name!r} has work, usage or a setting; {hint}")


def _print_tables(roles: tuple[Role, ...], half_life: float) -> None:
    print(table(_ROLE_HEADER, map(_role_row, roles)), end="\n\n")
    if rows := [_user_row(role, user) for role in roles for user in role.users]:
        print(table(_USER_HEADER, rows), end="\n\n")
    if not half_life:
        say("Past usage is ignored (the master's --usage_half_life is 0).")
        return
    say(f"Usage counts half as much after each {exact_duration_text(half_life)}.")
    if not all(role.usage_counts for role in roles):
        say("It shifts sibling roles' weights once they have used an hour of the whole cluster.")


def _role_row(role: Role) -> list[str]:
    fractions = (role.weight_fraction, role.usage_fraction, role.effective_weight)
    return [
        role.name,
        str(role.rank),
        _percent(role.share),
        f"{role.weight:.15g}",
        *map(_percent, fractions),
        _usage_text(role.usage),
    ]


def _user_row(role: Role, user: User) -> list[str]:
    shares = map(_percent, (user.share, user.past_share, user.present_share))
    return [role.name, user.name, str(user.rank), *shares, _usage_text(user.usage)]


def _percent(fraction: float) -> str:
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def _usage_text(usage: _Usage) -> str:
    """Return usage in the units of a budget: `cpus=12.5h,mem=50Gh`."""
    return ",".join(f"{name}={_hours_text(name, hours)}" for name, hours in _hours(usage).items())


def _hours_text(name: str, hours: float) -> str:
    if hours < 0.1 and name not in SIZES:
        return f"{round(hours * 3600, 1):g}s"
    return f"{amount_text(name, round(hours, 1 if hours >= 1 else 3))}h"


def _hours(usage: _Usage) -> dict[str, float]:
    seconds = from_scalars(usage)
    return {name: seconds[name] / 3600 for name in sorted(seconds, key=usual_order)}


def _role_document(role: Role) -> dict[str, object]:
    return {
        "name": role.name,
        "rank": role.rank,
        "share": role.share,
        "usage": _hours(role.usage),
        "weight": role.weight,
        "weight_fraction": role.weight_fraction,
        "usage_fraction": role.usage_fraction,
        "effective_weight": role.effective_weight,
        "usage_counts": role.usage_counts,
        "users": [
            {
                "name": user.name,
                "rank": user.rank,
                "share": user.share,
                "usage": _hours(user.usage),
                "past_share": user.past_share,
                "present_share": user.present_share,
            }
            for user in role.users
        ],
    }

"""`runrig role`: listing and changing the settings of roles."""

import argparse
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

from runrig._internal.base.spelling import nearest_clause, suggestion
from runrig._internal.cli.amounts import Amounts, amounts_text, from_scalars
from runrig._internal.cli.arguments import ArgumentParser, CommandError, checked
from runrig._internal.cli.cluster.operator import open_operator
from runrig._internal.cli.cluster.role_settings import (
    AMOUNTS,
    INHERITED,
    VALUES,
    AmountsKind,
    PresentRoles,
    RoleChange,
    RoleSettings,
    guarantee_warnings,
    parse_members,
    parse_weight,
    read_role_file,
    resource_name,
)
from runrig._internal.cli.cluster.top import account_document
from runrig._internal.cli.connection import add_master_option
from runrig._internal.cli.output import add_json_option, print_json, say, table, warn
from runrig._internal.flags.parsers import TEXT
from runrig._internal.flags.resources import ROLE
from runrig.client import Operator, Refused

Roles = Mapping[str, RoleSettings]
Wanted = Mapping[str, RoleSettings | None]  # None removes a role.

_MOST_TRIES = 100
_ALWAYS_LISTED = ("weight", "guarantee", "limit", *INHERITED)
_MEANINGS = {
    "guarantee": "such as cpus=64,mem=256G; gpus=none removes one, and none removes all",
    "limit": "the most that it may hold, such as cpus=64,gpus:a100=4",
    "preemptible": "false spares its tasks, and lends it nothing",
    "grace": "from the first ask for one of its tasks to the kill",
    "min_run": "its younger tasks are spared",
    "keep": "remove its jobs, with their output, this long after they end",
    "members": "only they and operators may use it, and they may use no role but their own",
    "user_limit": "the most that each of its users may hold, such as gpus=2,cpus=32",
    "max_time": "the longest that a task may run, unless it is a service",
    "default_time": "for a task that gives no time; the maximum unless set",
    "budget": "what it may use in a period, such as gpus=500h,cpus=20000h",
    "user_budget": "what each of its users may use in a period",
    "budget_period": "after which the budgets are whole again; 30d unless set",
    "idle_gpu_limit": "end a task that has held GPUs unused for this long, after a warning",
}


@dataclass(frozen=True)
class _Edit:
    """One part of --guarantee or --limit. With no amount it removes one, with no name all."""

    name: str | None
    amount: float | None


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    options.action(options)
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="runrig role", description="Share the cluster among roles.")
    parser.set_defaults(dry_run=False, force=False)
    actions = parser.add_subparsers(required=True, metavar="{list,set,remove,apply}")

    def action(
        name: str, run: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=run)
        return added

    listing = action("list", _list, "show each role's settings and consumption")
    setting = action("set", _set, "change what is named, and keep the rest")
    setting.add_argument("role", type=checked(ROLE.parse))
    setting.add_argument("--weight", type=checked(parse_weight), help="above 0; at first 1")
    for name, meaning in _MEANINGS.items():
        setting.add_argument(f"--{name.replace('_', '-')}", help=meaning, **_option_form(name))
    for verb in ("add", "remove"):
        setting.add_argument(
            f"--{verb}-members",
            type=checked(parse_members),
            action="extend",
            default=[],
            metavar="USER,@GROUP",
            help=f"{verb} these, and keep the others",
        )
    removing = action("remove", _remove, "return every setting of these roles to its default")
    removing.add_argument("roles", nargs="+", metavar="role")
    applying = action("apply", _apply, "make the roles that a TOML file names as it says")
    applying.add_argument("file", type=Path)
    applying.add_argument("--dry-run", action="store_true", help="only print the changes")
    for each in (setting, applying):
        each.add_argument(
            "--force",
            action="store_true",
            help="allow guarantees beyond the cluster's size, limits below what is consumed,"
            " and users, groups, models and resources that are not known yet",
        )
    add_master_option(parser, listing, setting, removing, applying)
    add_json_option(listing, setting, removing, applying)
    return parser


def _option_form(name: str) -> dict[str, Any]:
    """Return how `role set` reads the option for a setting. One that is not given is left out."""
    form: dict[str, Any] = {"default": argparse.SUPPRESS}
    if name in AMOUNTS:
        parse = partial(_parse_edits, AMOUNTS[name])
        return form | {"type": checked(parse), "action": "extend", "metavar": "AMOUNTS"}
    if name == "members":
        return form | {"type": checked(_parse_members), "metavar": "USER,@GROUP|none"}
    metavar = f"{'true|false' if name == 'preemptible' else 'TIME'}|{_unset_word(name)}"
    return form | {"type": checked(partial(_parse_value, name)), "metavar": metavar}


def _list(options: argparse.Namespace) -> None:
    with open_operator(options) as operator:
        present = PresentRoles(operator)
    roles = [role for _, role in sorted(present.accounts.items())]
    settings = {role.name: present.settings[role.name] for role in roles}
    if options.json:
        documents = [asdict(settings[role.name]) | account_document(role) for role in roles]
        print_json({"roles": documents})
        return
    texts = {name: each.texts() for name, each in settings.items()}
    shown = [
        setting
        for setting in RoleSettings().texts()
        if setting in _ALWAYS_LISTED or any(each[setting] for each in texts.values())
    ]
    rows = [
        [
            role.name,
            *(texts[role.name][setting] for setting in shown),
            amounts_text(from_scalars(role.consumed)),
        ]
        for role in roles
    ]
    print(table(["ROLE", *map(str.upper, shown), "CONSUMED"], rows))


def _set(options: argparse.Namespace) -> None:
    given = {name: getattr(options, name) for name in _MEANINGS if name in options}
    if not (options.weight or given or options.add_members or options.remove_members):
        raise CommandError("say what to set, such as --weight, --guarantee or --limit; see --help")

    def wanted(present: Roles) -> Wanted:
        old = present.get(options.role, RoleSettings())
        new: dict[str, Any] = dict(given)
        new |= {name: _edited(getattr(old, name), given.get(name, [])) for name in AMOUNTS}
        new["guarantee"] = {name: amount for name, amount in new["guarantee"].items() if amount}
        new["members"] = _edited_members(given.get("members", old.members), options)
        settings = replace(old, weight=options.weight or old.weight, **new)
        if options.weight or settings != RoleSettings():
            return {options.role: settings}
        return {} if settings == old else {options.role: None}

    _change(options, wanted)


def _edited_members(members: tuple[str, ...], options: argparse.Namespace) -> tuple[str, ...]:
    for name in options.remove_members:
        if name not in members:
            hint = suggestion(name, members, "", "see `runrig role list`")
            raise CommandError(f"role {options.role!r} does not list {name!r} ({hint})")
    edited = {*members, *options.add_members} - {*options.remove_members}
    if members and not edited:
        raise CommandError("with no member the role would admit anyone; for that, --members none")
    return tuple(sorted(edited))


def _remove(options: argparse.Namespace) -> None:
    def wanted(present: Roles) -> Wanted:
        if unknown := [role for role in options.roles if role not in present]:
            hint = suggestion(unknown[0], present, "", "see `runrig role list`")
            raise CommandError(f"there is no role {unknown[0]!r}; {hint}")
        return dict.fromkeys(options.roles)

    _change(options, wanted)


def _apply(options: argparse.Namespace) -> None:
    roles = read_role_file(options.file)
    _change(options, lambda _: roles)


def _change(options: argparse.Namespace, wanted: Callable[[Roles], Wanted]) -> None:
    """Apply and print the changes. `wanted` maps the present settings to those that are to be."""
    with open_operator(options) as operator:
        present, changes = _make_changes(operator, options, wanted)
        for warning in _resource_warnings(operator, changes):
            warn(warning)
    for warning in guarantee_warnings(present | {c.role: c.after for c in changes}, changes):
        warn(warning)
    if options.json:
        print_json({"changes": [asdict(c) for c in changes], "applied": not options.dry_run})
        return
    for line in [line for change in changes for line in change.lines()] or ["No changes."]:
        say(line)
    if options.dry_run and changes:
        say("Dry run: nothing was changed.")


def _make_changes(
    operator: Operator, options: argparse.Namespace, wanted: Callable[[Roles], Wanted]
) -> tuple[dict[str, RoleSettings], list[RoleChange]]:
    """Return the settings as they were, and the changes. Begin again if another's came between.

    In a dry run the master checks a new policy, since only it knows the users and groups.
    """
    tries = itertools.count(1)
    while True:
        present = PresentRoles(operator)
        changes = present.changes_to(wanted(present.settings))
        has_policy = any(change.before.policy() != change.after.policy() for change in changes)
        try:
            if changes and (has_policy or not options.dry_run):
                present.apply(changes, force=options.force, check_only=options.dry_run)
        except Refused as refusal:
            if refusal.status != HTTPStatus.CONFLICT or next(tries) == _MOST_TRIES:
                raise
        else:
            return present.settings, changes


def _resource_warnings(operator: Operator, changes: list[RoleChange]) -> Iterator[str]:
    """Yield a warning for each resource in a guarantee or a limit that no agent has.

    A limit on `memory` or `ports` would otherwise bind nothing, unnoticed. The master refuses the
    unknown names of other settings, and unknown models.
    """
    names = {name for c in changes for name in (*c.after.guarantee, *c.after.limit)}
    known = {"cpus", "mem", "disk", "gpus"}
    if unusual := {name for name in names - known if not name.startswith("gpus:")}:
        known |= {r.name for a in operator.agents().agents for r in a.total_resources if r.scalar}
        for name in sorted(unusual - known):
            yield f"no agent has a scalar resource named {name!r}{nearest_clause(name, known)}"


def _unset_word(name: str) -> str:
    return "inherit" if name in INHERITED else "none"


def _parse_value(name: str, text: str) -> object:
    try:
        return None if text in ("inherit", _unset_word(name)) else VALUES[name].parse(text)
    except ValueError as error:
        raise ValueError(f"{error}, or {_unset_word(name)}") from None


def _parse_members(text: str) -> tuple[str, ...]:
    return () if text == "none" else parse_members(text)


def _parse_edits(kind: AmountsKind, text: str) -> list[_Edit]:
    if text == "none":
        return [_Edit(None, None)]
    edits: list[_Edit] = []
    for part in TEXT.parse(text).split(","):
        name, _, amount = (word.strip() for word in part.partition("="))
        if not (name and amount):
            raise ValueError(f"write NAME=AMOUNT with commas between, such as {kind.example}")
        name = resource_name(name)
        if any(edit.name == name for edit in edits):
            raise ValueError(f"{name} is given twice")
        try:
            edits.append(_Edit(name, None if amount == "none" else kind.parse(name, amount)))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return edits


def _edited(amounts: Amounts, edits: list[_Edit]) -> Amounts:
    amounts = dict(amounts)
    for edit in edits:
        if edit.name is None:
            amounts.clear()
        elif edit.amount is None:
            amounts.pop(edit.name, None)
        else:
            amounts[edit.name] = edit.amount
    return amounts

"""`runrig volume`: listing, creating, resizing and destroying persistent volumes."""

import argparse
import contextlib
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass

from runrig._internal.cli.amounts import amount_text, parse_amount
from runrig._internal.cli.arguments import ArgumentParser, CommandError, checked
from runrig._internal.cli.cluster import volume_operations
from runrig._internal.cli.cluster.operator import id_of, open_operator
from runrig._internal.cli.cluster.volume_operations import Disk, query_volume, size_text, volumes_on
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.output import add_json_option, note, print_json, say, table
from runrig._internal.flags.parsers import TEXT
from runrig._internal.flags.resources import ROLE
from runrig._internal.jobs.agent_api import VolumeAccess, VolumeQuery
from runrig._internal.net.discovery.masters import Masters
from runrig._internal.net.leader_client import LeaderClient
from runrig._internal.resources import from_wire
from runrig._internal.resources.names import id_problem
from runrig.client import Operator, Refused, Unreachable
from runrig.wire import mesos

Action = Callable[[Operator, argparse.Namespace], None]


@dataclass(frozen=True)
class _VolumeRow:
    """One volume in `volume list`. The fields are those of --json."""

    name: str
    role: str
    hostname: str
    agent_id: str
    size: float
    disk: str
    root: str | None
    shared: bool
    state: str
    owner: str | None  # None until it has had a user, and for a role's.
    for_role: bool | None  # None if its agent does not say whose it is.


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    with open_operator(options) as operator:
        options.action(operator, options)
    return 0


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="runrig volume", description="Keep data beyond a task's life.")
    add_master_option(parser)
    actions = parser.add_subparsers(required=True, metavar="{list,create,grow,shrink,destroy}")

    def action(name: str, run: Action, summary: str) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=run)
        added.add_argument("--agent", metavar="HOST", help="a host name or an agent id")
        add_master_option(added)
        return added

    listing = action("list", _list, "show every volume")
    listing.add_argument("--role", help="only this role's")
    add_json_option(listing)
    creating = action("create", _create, "reserve disk and make a volume of it")
    growing = action("grow", _grow, "make a volume larger, reserving what is missing")
    shrinking = action("shrink", _shrink, "make a volume smaller, but not below what it holds")
    destroying = action("destroy", _destroy, "delete a volume and its data")
    for each in (creating, growing, shrinking, destroying):
        each.add_argument("name", type=checked(_parse_name))
        each.add_argument(
            "--role",
            type=checked(_parse_role),
            default=os.environ.get("RUNRIG_ROLE") or ("default" if each is creating else None),
            help=f"by default RUNRIG_ROLE, else {'`default`' if each is creating else 'any'}",
        )
    for each in (creating, growing, shrinking):
        each.add_argument("size", type=checked(_parse_size), help="its whole size, such as 50G")
    owners = creating.add_mutually_exclusive_group()
    owners.add_argument(
        "--owner",
        metavar="USER",
        type=checked(_parse_user),
        help="the only user whose tasks get it; by default its first user",
    )
    owners.add_argument("--for-role", action="store_true", help="open it to all its role's users")
    return parser


def _list(operator: Operator, options: argparse.Namespace) -> None:
    silent: set[str] = set()
    volumes = sorted(
        (_row(v, _ownership(operator, v, silent)) for v in _volumes(operator, options)),
        key=lambda v: (v.name, v.role, v.hostname),
    )
    lost = () if options.agent else operator.lost_agents()
    if down := sum(bool(agent.unreachable_time) for agent in lost):
        note(f"the volumes of agents that are down ({down}) are not listed; see `runrig status`")
    if options.json:
        print_json({"volumes": [asdict(volume) for volume in volumes]})
        return
    rows = [
        [
            volume.name,
            volume.role,
            volume.hostname,
            amount_text("disk", volume.size),
            f"{volume.disk}:{volume.root}" if volume.root else volume.disk,
            volume.state + ", shared" * volume.shared,
            volume.owner or {True: "(role)", False: "(first user)", None: "?"}[volume.for_role],
        ]
        for volume in volumes
    ]
    print(table(["VOLUME", "ROLE", "AGENT", "SIZE", "DISK", "STATE", "OWNER"], rows))


def _ownership(operator: Operator, volume: Disk, silent: set[str]) -> VolumeAccess | None:
    """Ask the volume's agent who owns it. Return None if it does not say.

    An agent that has failed to answer joins `silent`, and is not waited for again.
    """
    agent_id, kind = id_of(volume.agent).value, volume.kind
    if agent_id not in silent:
        try:
            return query_volume(
                operator, agent_id, VolumeQuery(str(kind.role), str(kind.volume_id))
            )
        except Unreachable:
            silent.add(agent_id)
        except Refused:
            pass
    return None


def _create(operator: Operator, options: argparse.Namespace) -> None:
    name, role = options.name, options.role
    ownership = mesos.VolumeOwnership(options.owner, options.for_role or None)
    volume = volume_operations.create(
        operator, name, role, options.size, options.agent, _principal(options), ownership
    )
    whole = " (a whole MOUNT disk)" if volume.type == "MOUNT" else ""
    say(f"{name}: created on {volume.host} for role {role}, with {size_text(volume.size)}{whole}")


def _principal(options: argparse.Namespace) -> str | None:
    """Return the caller's principal, which a master that authenticates wants in new resources."""
    with contextlib.closing(Masters(master_of(options))) as masters:
        return LeaderClient(masters).retry(masters.login_at).principal


def _grow(operator: Operator, options: argparse.Namespace) -> None:
    volume = _the_unused_one(_matching(operator, options), options)
    volume_operations.grow(operator, volume, options.size)
    say(f"{options.name}: {size_text(volume.size)} -> {size_text(options.size)}")


def _shrink(operator: Operator, options: argparse.Namespace) -> None:
    volume = _the_unused_one(_matching(operator, options), options)
    volume_operations.shrink(operator, volume, options.size)
    say(f"{options.name}: {size_text(volume.size)} -> {size_text(options.size)}")


def _destroy(operator: Operator, options: argparse.Namespace) -> None:
    name, found = options.name, _matching(operator, options)
    if not found and (
        size := volume_operations.unreserve_spare(operator, name, options.role, options.agent)
    ):
        say(f"{name}: no such volume, but {size_text(size)} was reserved for it, and is now free")
        return
    volume = _the_unused_one(found, options)
    volume_operations.destroy(operator, volume)
    say(f"{name}: destroyed on {volume.host}")


def _volumes(operator: Operator, options: argparse.Namespace) -> list[Disk]:
    volumes = volumes_on(volume_operations.read_agents(operator, options.agent))
    return [volume for volume in volumes if options.role in (None, volume.kind.role)]


def _matching(operator: Operator, options: argparse.Namespace) -> list[Disk]:
    return [v for v in _volumes(operator, options) if v.kind.volume_id == options.name]


def _the_unused_one(found: list[Disk], options: argparse.Namespace) -> Disk:
    """Return the one volume that is meant. Refuse none, several, or one that a task is using."""
    if not found:
        role = f" in role {options.role!r}" if options.role else ""
        agent = f" on {options.agent!r}" if options.agent else ""
        raise CommandError(
            f"there is no volume {options.name!r}{role}{agent}; see `runrig volume list`"
        )
    if len(found) > 1:
        raise CommandError(
            f"{len(found)} volumes are named {options.name!r}; choose with {_choices(found)}"
        )
    if _row(found[0], None).state == "allocated":
        raise CommandError(f"{options.name!r} is in use; end the task that holds it first")
    return found[0]


def _choices(volumes: list[Disk]) -> str:
    """Return the options that would tell these volumes apart."""
    hosts_differ = len({v.host for v in volumes}) == len({id_of(v.agent) for v in volumes})
    choices = sorted(
        f"--role {v.kind.role} --agent {v.host if hosts_differ else id_of(v.agent).value}"
        for v in volumes
    )
    return " or ".join(map(repr, choices))


def _row(volume: Disk, ownership: VolumeAccess | None) -> _VolumeRow:
    kind, agent = volume.kind, volume.agent
    place = (kind.source.path or kind.source.mount) if kind.source else None

    def is_among(resources: tuple[mesos.Resource, ...]) -> bool:
        return any(held.identity() == kind.identity() for held in from_wire(resources))

    state = "offered" if is_among(agent.offered_resources) else "free"
    return _VolumeRow(
        kind.volume_id or "",
        kind.role or "",
        volume.host,
        id_of(agent).value,
        volume.size,
        volume.type,
        place.root if place else None,
        kind.shared,
        "allocated" if is_among(agent.allocated_resources) else state,
        ownership.owner if ownership else None,
        ownership.for_role if ownership else None,
    )


def _parse_name(text: str) -> str:
    if problem := id_problem(TEXT.parse(text), "a volume's name"):
        raise ValueError(problem)
    return text


def _parse_user(text: str) -> str:
    if problem := id_problem(TEXT.parse(text), "a user's name"):
        raise ValueError(problem)
    return text


def _parse_role(text: str) -> str:
    if text == "*":
        raise ValueError("a volume needs a role other than '*'")
    return ROLE.parse(text)


def _parse_size(text: str) -> float:
    if not (size := parse_amount("disk", text)):
        raise ValueError("write a size above 0")
    return size

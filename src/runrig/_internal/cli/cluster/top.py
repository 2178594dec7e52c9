"""`runrig top`: what each role is offered, allocated and reserved, and what it consumes.

With --jobs it shows `top_jobs` instead.
"""

import argparse
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from runrig._internal.base.units import parse_duration
from runrig._internal.cli.amounts import (
    Amounts,
    amount_text,
    amounts_text,
    from_scalars,
    usual_order,
)
from runrig._internal.cli.arguments import ArgumentParser, checked
from runrig._internal.cli.cluster.operator import open_operator
from runrig._internal.cli.connection import add_master_option, master_of
from runrig._internal.cli.output import add_json_option, print_json, printable, table
from runrig.client import Operator, Unreachable, totals
from runrig.wire.master import Call, Response

Role = Response.GetAccounts.Role

_SHORTEST_INTERVAL = 0.1
_LENDING_IS_OFF = "Lending is off, so unused guarantees stay idle (see the master's --preemption)"
# The alternate screen, without a cursor, and with long lines cut instead of wrapped.
_TAKE_SCREEN, _RESTORE_SCREEN = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"
_CLEAR_SCREEN = "\x1b[H\x1b[J"


@dataclass(frozen=True)
class _Snapshot:
    """One reading of the cluster's size and the roles' accounts."""

    agents: int
    total: Amounts
    roles: list[Role]
    lending: bool

    def text(self) -> str:
        cluster = f"Agents: {self.agents}  Total: {amounts_text(self.total) or 'nothing'}"
        note = "" if self.lending else f"\n{_LENDING_IS_OFF}"
        return f"{printable(cluster)}{note}\n\n{_accounts_table(self.roles)}"


def main(arguments: list[str]) -> int:
    parser = ArgumentParser(
        prog="runrig top",
        description="Show what each role is offered, allocated and reserved, and what it consumes."
        " Live on a terminal, until Ctrl-C; otherwise once.",
        examples=["", "--jobs"],
    )
    parser.add_argument(
        "--jobs",
        action="store_true",
        help="show what each running job and framework really uses, beside what it holds",
    )
    parser.add_argument(
        "--interval", type=checked(_parse_interval), default=2.0, help="between updates; 2s"
    )
    add_master_option(parser)
    add_json_option(parser)
    options = parser.parse_args(arguments)
    if options.jobs:
        _show_jobs(options)
    else:
        _show_roles(options)
    return 0


def _show_jobs(options: argparse.Namespace) -> None:
    from runrig._internal.cli.cluster import top_jobs
    from runrig._internal.cli.jobs.session import queue_at

    with open_operator(options) as operator, queue_at(master_of(options)) as queue:
        document = top_jobs.read(operator, queue)
        if options.json:
            print_json(document)
        else:
            _show(
                top_jobs.text(document),
                lambda: top_jobs.text(top_jobs.read(operator, queue)),
                options.interval,
            )


def _show_roles(options: argparse.Namespace) -> None:
    with open_operator(options) as operator:
        snapshot = _read(operator)
        if options.json:
            roles = [account_document(role) for role in snapshot.roles]
            cluster = {"agents": snapshot.agents, "total": snapshot.total}
            print_json(cluster | {"roles": roles, "lending": snapshot.lending})
        else:
            _show(snapshot.text(), lambda: _read(operator).text(), options.interval)


def _parse_interval(text: str) -> float:
    if (seconds := parse_duration(text)) < _SHORTEST_INTERVAL:
        raise ValueError("write a time of at least 100ms")
    return seconds


def _read(operator: Operator) -> _Snapshot:
    agents = operator.agents().agents
    total = totals(resource for agent in agents for resource in agent.total_resources)
    accounts = operator.call(Call("GET_ACCOUNTS")).get_accounts or Response.GetAccounts()
    roles = sorted(accounts.roles, key=lambda role: role.name)
    return _Snapshot(len(agents), total, roles, not accounts.lending_is_off)


def _show(text: str, refresh: Callable[[], str], interval: float) -> None:
    """Print the text. On a terminal, redraw it at each interval until Ctrl-C."""
    if not sys.stdout.isatty():
        print(text)
        return
    try:
        print(_TAKE_SCREEN, end="")
        while True:
            print(_CLEAR_SCREEN + _fitted(text), end="", flush=True)
            time.sleep(interval)
            try:
                text = refresh()
            except Unreachable as error:
                text = printable(f"Waiting for the master: {error}")
    finally:
        print(_RESTORE_SCREEN, end="", flush=True)


def _fitted(text: str) -> str:
    """Return the text cut to the terminal's height."""
    lines, room = text.split("\n"), shutil.get_terminal_size().lines
    if len(lines) > room:
        lines[room - 1 :] = [f"... and {len(lines) - room + 1} more: a pipe to `less` has all"]
    return "\n".join(lines)


def account_document(role: Role) -> dict[str, object]:
    """Return a role's accounts, as --json prints them."""
    return {"name": role.name, "weight": role.weight, **_columns(role)}


def _accounts_table(roles: Iterable[Role]) -> str:
    header = [
        "ROLE",
        "WEIGHT",
        "RESOURCE",
        "OFFERED",
        "ALLOCATED",
        "RESERVED",
        "CONSUMED",
        "GUARANTEE",
        "LIMIT",
    ]
    return table(header, [row for role in roles for row in _rows(role)])


def _columns(role: Role) -> dict[str, Amounts]:
    return {
        "offered": from_scalars(role.offered),
        "allocated": from_scalars(role.allocated),
        "reserved": from_scalars(role.reserved),
        "consumed": from_scalars(role.consumed),
        "guarantee": from_scalars(role.guarantees),
        "limit": from_scalars(role.limits),
    }


def _rows(role: Role) -> Iterator[list[str]]:
    columns = _columns(role).values()
    names = sorted({name for amounts in columns for name in amounts}, key=usual_order)
    for name in names or [""]:
        cells = [amount_text(name, column[name]) if name in column else "" for column in columns]
        yield [role.name, f"{role.weight:.15g}", name, *cells]

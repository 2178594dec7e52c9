"""The four accounts of roles, for people and for scripts."""

from collections.abc import Iterable, Iterator

from runrig._internal.cli.amounts import Amounts, amount_text, from_scalars, usual_order
from runrig._internal.cli.tables import table
from runrig.wire.master import Response

Role = Response.GetAccounts.Role


def account_document(role: Role) -> dict[str, object]:
    return {"name": role.name, "weight": role.weight, **_columns(role)}


def accounts_table(roles: Iterable[Role]) -> str:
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

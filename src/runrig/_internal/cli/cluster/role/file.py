"""The file that `role apply` reads."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from runrig._internal.cli.amounts import Amounts, amount_text, parse_amount
from runrig._internal.cli.arguments import CommandError
from runrig._internal.cli.cluster.role.settings import INHERITED, Settings, parse_weight
from runrig._internal.cli.toml_file import Key, TomlFile
from runrig._internal.flags.resources import ROLE

_Parsed = TypeVar("_Parsed")


def read_role_file(path: Path) -> dict[str, Settings]:
    file = TomlFile(path)
    file.table((), known=["roles"])
    if not (roles := file.table(("roles",))):
        raise CommandError(f"{path} names no role; begin one with a line such as [roles.vision]")
    return {role: _settings(file, ("roles", role)) for role in roles}


def _settings(file: TomlFile, key: Key) -> Settings:
    _parsed(file, key, ROLE.parse, key[-1])
    table = file.table(key, known=["weight", "guarantee", "limit", *INHERITED])
    weight = _parsed(file, (*key, "weight"), parse_weight, table.get("weight", 1))
    guarantee, limit = _amounts(file, (*key, "guarantee")), _amounts(file, (*key, "limit"))
    for name, most in limit.items():
        if guarantee.get(name, 0) > most:
            problem = f"is above the limit of {amount_text(name, most, exact=True)}"
            raise file.mistake((*key, "guarantee", name), problem)
    guarantee = {name: amount for name, amount in guarantee.items() if amount}
    inheritable = {
        name: _parsed(file, (*key, name), parser.parse, table[name])
        for name, parser in INHERITED.items()
        if name in table
    }
    return Settings(weight, guarantee, limit, **inheritable)


def _amounts(file: TomlFile, key: Key) -> Amounts:
    return {
        name: _parsed(file, (*key, name), partial(parse_amount, name), value)
        for name, value in file.table(key).items()
    }


def _parsed(file: TomlFile, key: Key, parse: Callable[[str], _Parsed], value: object) -> _Parsed:
    try:
        return parse(str(value).lower() if isinstance(value, bool) else str(value))
    except ValueError as error:
        raise file.mistake(key, f"{value!r} will not do: {error}") from None

"""Declaring a flag as a dataclass field, and finding the declarations again."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

from runrig._internal.flags.parsers import Parser

T = TypeVar("T")


class Flag(NamedTuple):
    default: Any
    parser: Parser[Any]
    help: str

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def flag(default: T, parser: Parser[T], help: str) -> T:
    return dataclasses.field(
        default_factory=lambda: default, metadata={Flag: Flag(default, parser, help)}
    )


def required_flag(parser: Parser[T], help: str) -> T:
    field: T = dataclasses.field(metadata={Flag: Flag(dataclasses.MISSING, parser, help)})
    return field


def flags_of(config_type: Any) -> dict[str, Flag]:
    fields = dataclasses.fields(config_type)
    return {field.name: field.metadata[Flag] for field in fields if Flag in field.metadata}

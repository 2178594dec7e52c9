"""Declaring a flag as a dataclass field, and finding the declarations again."""

import dataclasses
from typing import Any, NamedTuple, TypeVar

from runrig._internal.flags.parsers import Parser

T = TypeVar("T")


class Flag(NamedTuple):
    """The declaration of a flag."""

    default: Any
    parser: Parser[Any]
    help: str

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING


def flag(default: T, parser: Parser[T], help: str) -> T:
    """Return a dataclass field that is a flag with a default."""
    return dataclasses.field(
        default_factory=lambda: default, metadata={Flag: Flag(default, parser, help)}
    )


def required_flag(parser: Parser[T], help: str) -> T:
    """Return a dataclass field that is a flag which must be given."""
    field: T = dataclasses.field(metadata={Flag: Flag(dataclasses.MISSING, parser, help)})
    return field


def flags_of(config_type: Any) -> dict[str, Flag]:
    """Return the flags of a config, or of its class, by name."""
    fields = dataclasses.fields(config_type)
    return {field.name: field.metadata[Flag] for field in fields if Flag in field.metadata}

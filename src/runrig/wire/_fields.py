"""Reads the schema back out of the message classes."""

import functools
import types
import typing
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from runrig.wire._schema import Default, Enum, OneOf, WireMessage

_PLAIN_TYPES = {str: "string", float: "double", bool: "bool", bytes: "bytes"}


@dataclass(frozen=True)
class EnumType:
    """A protobuf enum: its name within its package, and the numbers of its members."""

    name: str
    numbers: dict[str, int]
    marker: Enum


@dataclass(frozen=True)
class Field:
    """One field of a message, in protobuf's terms."""

    name: str
    number: int
    label: Literal["required", "optional", "repeated", "map"]
    # A scalar is given by its protobuf name. For a map, this is the type of its values.
    type: "str | EnumType | type[WireMessage]"
    default: Default | None
    oneof: OneOf | None


@functools.cache
def fields_of(message: type[WireMessage]) -> dict[str, Field]:
    """Return the fields of a message class, by name."""
    hints = typing.get_type_hints(message, include_extras=True)
    return {
        field.name: _field(field.name, hints[field.name], field.required)
        for field in msgspec.structs.fields(message)
    }


def enum_type(hint: Any) -> EnumType | None:
    """Return the enum that an annotation stands for, if it does."""
    if get_origin(hint) is not Annotated:
        return None
    literal, *notes = get_args(hint)
    marker = _first(notes, Enum)
    return EnumType(marker.name, marker.number(get_args(literal)), marker) if marker else None


def _field(name: str, hint: Any, required: bool) -> Field:
    inner, *notes = get_args(hint)
    label: Literal["required", "optional", "repeated", "map"] = "optional"
    if get_origin(inner) in (typing.Union, types.UnionType):
        inner = get_args(inner)[0]
    if required:
        label, inner = "required", hint  # Python has merged the notes of the type with these.
    elif get_origin(inner) is tuple:
        label, inner = "repeated", get_args(inner)[0]
    elif get_origin(inner) is dict:
        label, inner = "map", get_args(inner)[1]
    number = next(note for note in notes if isinstance(note, int))
    return Field(name, number, label, _type(inner), _first(notes, Default), _first(notes, OneOf))


def _type(hint: Any) -> "str | EnumType | type[WireMessage]":
    base, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    return enum_type(hint) or _first(notes, str) or _PLAIN_TYPES.get(base, base)


_Note = typing.TypeVar("_Note")


def _first(notes: list[Any], kind: type[_Note]) -> _Note | None:
    return next((note for note in notes if isinstance(note, kind)), None)

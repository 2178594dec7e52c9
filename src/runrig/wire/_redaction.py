"""Copies of messages without the secrets in them, for those who only read the state."""

import functools
from typing import Any, TypeVar

from msgspec.structs import replace

from runrig.wire import mesos
from runrig.wire._fields import fields_of
from runrig.wire._schema import WireMessage

_Message = TypeVar("_Message", bound=WireMessage)
_SECRET_FIELDS: dict[type[WireMessage], str] = {
    mesos.Secret: "value",
    mesos.Credential: "secret",
    mesos.JobInfo: "script",
}


def without_secrets(message: _Message) -> _Message:
    """Return a message with its secrets, credentials and scripts removed, at any depth."""
    kind = type(message)
    changes: dict[str, Any] = {_SECRET_FIELDS[kind]: None} if kind in _SECRET_FIELDS else {}
    for name in _ways_to_secrets(kind):
        if value := getattr(message, name):
            many = isinstance(value, tuple)
            changes[name] = tuple(map(without_secrets, value)) if many else without_secrets(value)
    return replace(message, **changes) if changes else message


@functools.cache
def _ways_to_secrets(kind: type[WireMessage]) -> tuple[str, ...]:
    """Return the fields that may lead to a secret. The schema tells, so a new one is covered."""
    return tuple(name for name, inner in _inner(kind).items() if _may_hold_secret(inner))


@functools.cache
def _may_hold_secret(kind: type[WireMessage]) -> bool:
    seen, waiting = {kind}, [kind]
    while waiting:
        waiting += (found := set(_inner(waiting.pop()).values()) - seen)
        seen |= found
    return not seen.isdisjoint(_SECRET_FIELDS)


def _inner(kind: type[WireMessage]) -> dict[str, type[WireMessage]]:
    """Return the fields that are messages themselves, with their classes."""
    fields = fields_of(kind).values()
    return {f.name: f.type for f in fields if isinstance(f.type, type) and f.label != "map"}

"""Binary protobuf, through the `protobuf` runtime."""

import functools
from typing import Any

import msgspec
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from runrig.wire import _descriptors
from runrig.wire._fields import EnumType, fields_of
from runrig.wire._json import MAX_NESTING
from runrig.wire._schema import WireMessage


@functools.cache
def _pool() -> descriptor_pool.DescriptorPool:
    # Our own, so that a program may also load Mesos's generated classes.
    pool = descriptor_pool.DescriptorPool()
    for file in _descriptors.files():
        pool.Add(file)
    return pool


@functools.cache
def _runtime_class(message: type[WireMessage]) -> type[Message]:
    descriptor = _pool().FindMessageTypeByName(_descriptors.full_name(message))
    return message_factory.GetMessageClass(descriptor)


def encode(message: type[WireMessage], content: object) -> bytes:
    """Encode an instance of `message`, or a dict with some of its fields."""
    plain = msgspec.to_builtins(content, builtin_types=(bytes,))
    return _runtime_class(message)(**plain).SerializePartialToString()


def decode(message: type[WireMessage], data: bytes) -> dict[str, Any]:
    """Return the fields in `data` as plain values, not yet checked."""
    parsed = _runtime_class(message)()
    try:
        parsed.MergeFromString(data)
    except DecodeError:
        name = _descriptors.full_name(message)
        raise ValueError(
            f"this is not a protobuf {name}, or is nested more than {MAX_NESTING} deep"
        ) from None
    return _plain(parsed, message)


def _plain(parsed: Message, message: type[WireMessage]) -> dict[str, Any]:
    fields, plain = fields_of(message), {}
    for descriptor, value in parsed.ListFields():
        field = fields[descriptor.name]
        if field.label == "repeated":
            value = [_value(item, field.type) for item in value]
        elif field.label == "map":
            value = {key: _value(item, field.type) for key, item in value.items()}
        else:
            value = _value(value, field.type)
        plain[field.name] = value
    return plain


def _value(value: Any, kind: str | EnumType | type[WireMessage]) -> Any:
    if isinstance(kind, str):
        return value
    if isinstance(kind, EnumType):
        return next(name for name, number in kind.numbers.items() if number == value)
    return _plain(value, kind)

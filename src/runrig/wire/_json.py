"""Mesos's JSON: 64-bit integers are numbers, enums are names, and bytes are base64."""

import functools
import itertools
import json
import re
from typing import Any

import msgspec

from runrig.wire._fields import EnumType, Field, fields_of
from runrig.wire._schema import WireMessage

MAX_NESTING = 100  # The same as protobuf's.

_encode = msgspec.json.Encoder().encode
_decode_untyped = msgspec.json.Decoder(float_hook=float).decode  # 1e999 is infinite, not an error.
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_NESTING_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[{]}"'))


def encode(content: object) -> bytes:
    """Return a message, or a dict or list of them, as JSON that is all ASCII."""
    data = _encode(content)
    if not data.isascii():  # Some clients count a record's length in characters.
        data = _NON_ASCII.sub(lambda run: json.dumps(run[0])[1:-1], data.decode()).encode()
    # A task's limit is the one scalar that may be infinite, which JSON has no number for.
    return data.replace(b'{"value":null}', b'{"value":"Infinity"}')


def decode(message: Any, data: bytes) -> Any:
    """Decode a message class, or a `tuple[Class, ...]` of them. Raises ValueError.

    JSON that fits the schema exactly is decoded in one step. Only the rest is first normalized.
    """
    _check_nesting(data)
    try:
        try:
            return _decoder(message).decode(data)
        except msgspec.ValidationError:
            return msgspec.convert(
                _normalized(_decode_untyped(data), message), message, strict=False
            )
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}{_surroundings(data, error)}") from None


@functools.cache
def _decoder(message: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(message, strict=False)


def _check_nesting(data: bytes) -> None:
    """Raise ValueError if JSON is nested too deep, without parsing it."""
    if len(data) <= 2 * MAX_NESTING or data.count(b"{") + data.count(b"[") <= MAX_NESTING:
        return
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = structure.translate(_NESTING_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    steps = memoryview(b"".join(structure.split(b'"')[::2])).cast("b")
    if MAX_NESTING + 1 in itertools.accumulate(steps):
        raise ValueError(f"JSON is nested more than {MAX_NESTING} deep")


def _surroundings(data: bytes, error: Exception) -> str:
    """Return a phrase that quotes the bytes around a syntax error, if its offset is known."""
    if not (found := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    at = int(found[1])
    return f", near {data[max(0, at - 60) : at + 20].decode(errors='replace')!r}"


def _normalized(value: Any, message: Any) -> Any:
    """Return JSON without what only Mesos allows: nulls, unknown enum names, a lone list item."""
    if not isinstance(message, type):
        return (
            [_normalized(item, message.__args__[0]) for item in value]
            if isinstance(value, list)
            else value
        )
    if not isinstance(value, dict):
        return value
    fields = fields_of(message)
    return {
        name: _normalized_field(item, fields[name])
        for name, item in value.items()
        if name in fields and not _is_absent(item, fields[name])
    }


def _is_absent(value: Any, field: Field) -> bool:
    if isinstance(field.type, EnumType) and field.label != "required" and isinstance(value, str):
        return value not in field.type.numbers
    return value is None


def _normalized_field(value: Any, field: Field) -> Any:
    kind = field.type

    def one(item: Any) -> Any:
        return (
            _normalized(item, kind)
            if isinstance(kind, type) and issubclass(kind, WireMessage)
            else item
        )

    if field.label == "repeated":
        items = value if isinstance(value, list) else [value]
        return [one(item) for item in items if not _is_absent(item, field)]
    if field.label == "map" and isinstance(value, dict):
        return {key: one(item) for key, item in value.items()}
    return one(value)

"""Every message class, and random instances of them."""

import random

from runrig.wire import agent, allocator, executor, maintenance, master, mesos, quota, scheduler
from runrig.wire._fields import EnumType, fields_of
from runrig.wire._schema import WireMessage

SCALARS = {
    "string": ["", "plain", 'quote" back\\slash', "line\nbreak\0", "café 世界 🦀", "null", "12"],
    "bytes": [b"", b"\0\xff\n", bytes(range(256))],
    "bool": [True, False],
    "double": [0.0, 0.1, -2.5, 1e-300, 1.7e308],
    "int32": [0, -(2**31), 2**31 - 1],
    "uint32": [0, 7, 2**32 - 1],
    "int64": [0, -(2**63), 2**63 - 1],
    "uint64": [0, 2**53 + 1, 2**63 - 1],
}


def _messages_in(scope):
    for value in vars(scope).values():
        if isinstance(value, type) and issubclass(value, WireMessage) and value is not WireMessage:
            yield value
            yield from _messages_in(value)


MODULES = (mesos, allocator, maintenance, quota, scheduler, executor, master, agent)
MESSAGES = {module: list(_messages_in(module)) for module in MODULES}


def examples(message, count=8):
    """The same instances on every run: from one with no optional field to one with them all."""
    source = random.Random(message.__qualname__)
    return [_instance(message, source, n / (count - 1)) for n in range(count)]


def _instance(message, source, density):
    fields = fields_of(message).values()
    chosen = [f for f in fields if f.label == "required" or source.random() < density]
    if alternatives := [field for field in chosen if field.oneof]:
        chosen = [*(field for field in chosen if not field.oneof), source.choice(alternatives)]
    return message(**{field.name: _field(field, source, density / 2) for field in chosen})


def _field(field, source, density):
    if field.label == "repeated":
        return tuple(_value(field.type, source, density) for _ in range(source.randint(1, 2)))
    if field.label == "map":
        keys = source.sample(SCALARS["string"], 2)
        return {key: _value(field.type, source, density) for key in keys}
    return _value(field.type, source, density)


def _value(kind, source, density):
    if isinstance(kind, str):
        return source.choice(SCALARS[kind])
    if isinstance(kind, EnumType):
        return source.choice(list(kind.numbers))
    return _instance(kind, source, density)

"""How the records of `messages` cross a socket, and how an agent finds its supervisor.

On the wire a message is a dict in format 4 of `marshal`: its class's name under "type", and the
fields that were set. On a stream it is framed by `base.framing`. A receiver looks the class up by
that tag, and never guesses from the other keys.

An agent meets supervisors of earlier releases, so a change that these would not follow needs a new
`VERSION`, and a translation beside `agent.containerizer.protocol_v1`. In every version the first
message is a dict with a "version", so that an agent can refuse a newer supervisor by name.
"""

from __future__ import annotations

import marshal
import socket
import struct

from runrig._internal.base.framing import HEADER_BYTES, frame_size

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


VERSION = 3  # No release spoke version 2.
SOCKET = "socket"
MODULE = "runrig._internal.supervisor.main"
# Every release's supervisor has this in its command line, whichever package it was in.
COMMAND_LINE_MARK = b".supervisor.main as m; m.main()"

_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(8)
_CLASSES: dict[str, type[Record]] = {}  # By tag.


@dataclass_transform()
class Record:
    """A message or a part of one, declared like a dataclass but far cheaper to import.

    A field holds what `marshal` can write, or another record, or a list of records. Defaults stay
    on the class, so they must be immutable, and are not sent.
    """

    field_names: ClassVar[tuple[str, ...]]
    _nested: ClassVar[dict[str, type[Record]]]  # The fields that hold records, and of what class.

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls
        cls.field_names = tuple(cls.__annotations__)
        cls._nested = {
            name: option
            for name, annotation in cls.__annotations__.items()
            for option in getattr(annotation, "__args__", (annotation,))
            if option in _CLASSES.values()
        }

    def __init__(self, *values: object, **fields: object) -> None:
        if values:
            fields.update(zip(self.field_names, values, strict=False))
        self.__dict__ = fields

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.__dict__.items())
        return f"{type(self).__name__}({fields})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            getattr(self, name) == getattr(other, name) for name in self.field_names
        )

    def replace(self, **changes: object) -> Self:
        """Return a copy with these fields changed."""
        return type(self)(**self.__dict__ | changes)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that were set, with nested records as dicts too."""
        fields = self.__dict__.copy()
        for name in self._nested:
            if isinstance(value := fields.get(name), Record):
                fields[name] = value.to_dict()
            elif value:
                fields[name] = [item.to_dict() for item in value]
        return fields

    @classmethod
    def from_dict(cls, fields: Any) -> Self:
        """Undo `to_dict`, for a dict that may have other keys too, as a journal's entry has."""
        return cls._from_fields({name: fields[name] for name in cls.field_names if name in fields})

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        """Make a record that takes over the dict. This runs in each forked child, so it is lean."""
        for name, nested in cls._nested.items():
            if isinstance(value := fields.get(name), dict):
                fields[name] = nested._from_fields(value)
            elif value:
                fields[name] = [nested._from_fields(item) for item in value]
        record = cls.__new__(cls)
        record.__dict__ = fields
        return record


def encode(message: Record) -> bytes:
    """Return a message's payload, without a frame."""
    fields = message.to_dict()
    fields["type"] = type(message).__name__
    return marshal.dumps(fields, 4)


def decode(payload: bytes | bytearray) -> Any:
    """Return the message in a payload. The caller knows which union of `messages` it is from."""
    fields = marshal.loads(payload)
    return _CLASSES[fields.pop("type")]._from_fields(fields)


def send_with_descriptors(connection: socket.socket, data: bytes, descriptors: list[int]) -> int:
    """Send data together with up to two open files. Return how many bytes were taken."""
    numbers = struct.pack(f"{len(descriptors)}i", *descriptors)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] if descriptors else []
    return connection.sendmsg([data], rights)


def receive_with_descriptors(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Return what has arrived, and the open files that came with it."""
    data, extras, _, _ = connection.recvmsg(2**16, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC)
    return data, [number for *_, numbers in extras for number in memoryview(numbers).cast("i")]


def receive_only_message(connection: socket.socket) -> tuple[Any, list[int]]:
    """Wait for the one framed message of a stream, and return it with its open files.

    Raises EOFError if the stream ends first.
    """
    data, descriptors = receive_with_descriptors(connection)
    while len(data) < frame_size(data):
        if not (more := connection.recv(max(len(data), 4096))):
            raise EOFError
        data += more
    return decode(data[HEADER_BYTES:]), descriptors

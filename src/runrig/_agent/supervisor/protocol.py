"""What an agent and its supervisor say to each other, over a Unix socket.

An agent meets supervisors of earlier releases, so a change that these would not follow needs a new
`VERSION`. Each message is a dict, in format 4 of `marshal`, after four bytes of length.

The supervisor begins with `version` and either `refusal`, or `containers`: the latest report on
each. The agent begins with `patience` and `grace`, the seconds that checkpointed containers run on
without it before SIGTERM and then SIGKILL. All other messages have a container's `id`:

    Orders   program ...      start it (see `child`); also `durable`, `terminal` and `stdin`
             force            SIGKILL if true, else SIGTERM, to all its processes
             signal           to its first process's group
             input, window    bytes for its standard input, none for the end; rows and columns
             forget           its end is on record
    Reports  pid              it has started
             wait_status      it has ended; also `failure`, `peak_memory`, `adopted`, `expired`
             consumed         its input so far is written
"""

from __future__ import annotations

import marshal
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 1
SOCKET = "socket"


def frame(message: dict[str, Any]) -> bytes:
    data = marshal.dumps(message, 4)
    return len(data).to_bytes(4) + data


def read_message(descriptor: int) -> dict[str, Any]:
    """The only one that will come. Raises EOFError."""
    data = b""
    while len(data) < 4 + int.from_bytes(data[:4]):
        if not (more := os.read(descriptor, max(len(data), 4096))):
            raise EOFError
        data += more
    message: dict[str, Any] = marshal.loads(data[4:])
    return message


def take_messages(received: bytearray) -> list[dict[str, Any]]:
    messages = []
    while len(received) >= (end := 4 + int.from_bytes(received[:4])):
        messages.append(marshal.loads(received[4:end]))
        del received[:end]
    return messages

"""What an agent and its supervisor say to each other, over a Unix socket.

An agent meets supervisors of earlier releases, so a change that these would not follow needs a new
`VERSION`. Version 1 lacks all that is marked *. Each message is a dict, in format 4 of `marshal`,
after four bytes of length.

The supervisor begins with `version` and either `refusal`, or `containers`: the latest report on
each. The agent begins with `patience` and `grace`, the seconds that checkpointed containers run on
without it before SIGTERM and then SIGKILL. It may send `lease`*, the monotonic time at which the
tasks of jobs are to be paused. All other messages have a container's `id`:

    Orders   program ...      start it (see `child`); also `durable`, `terminal`, `stdin`, `job`*
             force            SIGKILL if true, else SIGTERM, to all its processes
             signal           to its first process's group
             notice*          a signal for each process that is ready for it within `seconds`
             resume*          let it run again, unless the lease has run out
             input, window    bytes for its standard input, none for the end; rows and columns
             input_broke*     the rest of its input will never come
             forget           its end is on record
    Reports  pid              it has started
             paused*          the Unix time since which it is
             wait_status      it has ended; also `failure`, `peak_memory`, `adopted`, `expired`,
                              `unattended_at`*, `catches_sigterm`*,
                              and for a job* `start_failure`, `exited_at`, `is_done`,
                              `killed_processes`, `fault`, `was_terminated` and `noticed_at`
             consumed         its input so far is written
"""

from __future__ import annotations

import marshal
import socket
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VERSION = 2
OLDEST_VERSION = 1
SOCKET = "socket"
MODULE = "runrig._internal.supervisor.main"
# Every release's supervisor has this in its command line.
COMMAND_LINE_MARK = b".supervisor.main as m; m.main()"

_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(8)


def frame(message: dict[str, Any]) -> bytes:
    data = marshal.dumps(message, 4)
    return len(data).to_bytes(4) + data


def send_with_descriptors(line: socket.socket, data: bytes, descriptors: list[int]) -> int:
    numbers = struct.pack(f"{len(descriptors)}i", *descriptors)
    return line.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)] * bool(numbers))


def receive_with_descriptors(line: socket.socket) -> tuple[bytes, list[int]]:
    """Up to two."""
    data, extras, _, _ = line.recvmsg(2**16, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC)
    return data, [number for *_, numbers in extras for number in memoryview(numbers).cast("i")]


def read_message(line: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The only one that will come, and its descriptors. Raises EOFError."""
    data, descriptors = receive_with_descriptors(line)
    while len(data) < 4 + int.from_bytes(data[:4]):
        if not (more := line.recv(max(len(data), 4096))):
            raise EOFError
        data += more
    return marshal.loads(data[4:]), descriptors


def take_messages(received: bytearray) -> list[dict[str, Any]]:
    messages = []
    while len(received) >= (end := 4 + int.from_bytes(received[:4])):
        messages.append(marshal.loads(received[4:end]))
        del received[:end]
    return messages

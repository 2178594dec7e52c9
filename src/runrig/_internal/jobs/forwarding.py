"""The messages between `runrig forward` and an agent, as JSON on a duplex connection.

The client names the task's port, and hears how that stands. Then each TCP connection is a stream
with a number of its own. A stream that is closed before its end is a connection that was reset.
"""

import contextlib
import socket
import struct
from typing import Annotated

from msgspec import Meta, Struct

from runrig._internal.base.text_files import read_kernel_text

PATH = "/forward"
PROTOCOL = "runrig-forward/1"
MOST_CONNECTIONS = 512  # At one time, through one forward.
DRAIN_SECONDS = 5.0  # For what a task sent before its end to be delivered.
SLICE_BYTES = 256 * 2**10

_StreamNumber = Annotated[int, Meta(ge=0, lt=2**32)]


class Target(Struct, tag=True):
    """The client's first message."""

    port: Annotated[int, Meta(ge=1, lt=2**16)]


class Survey(Struct, tag=True):
    """The agent's answer to `Target`."""

    task_ports: list[int]  # Those on which the task listens.
    is_foreign: bool  # A process that is not the task's listens on the target.
    machine: str  # As `this_machine` gives it.


class Open(Struct, tag=True):
    """The client has accepted a connection."""

    number: _StreamNumber


class Abort(Struct, tag=True):
    """The client's end of a connection has failed."""

    number: _StreamNumber


class Closed(Struct, tag=True):
    """The agent has done with a connection. It says so once for each `Open`."""

    number: int
    refusal: str | None = None  # Why it was never made.


class TaskEnded(Struct, tag=True):
    """The attempt has ended, and no more connections can be made."""


def this_machine() -> str:
    """Return an id that all processes under this kernel share, and no others."""
    return read_kernel_text("/proc/sys/kernel/random/boot_id").strip()


def reset_on_close(connection: socket.socket) -> None:
    """Have closing reset the connection, so that half a transfer does not look like a whole one."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
